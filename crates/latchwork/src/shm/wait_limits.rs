//! When a process gives a wait up.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::os::blocking;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct WaitLimits {
    pub timeout: Option<Duration>,
    pub interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl WaitLimits {
    pub fn within(timeout: Duration) -> Self {
        Self { timeout: Some(timeout), interrupt: None }
    }

    pub fn is_interrupted(&self) -> bool {
        #[cfg(feature = "async")]
        if crate::os::helpers::is_cancelled() {
            return true;
        }
        self.interrupt.as_ref().is_some_and(|interrupt| interrupt())
    }

    /// Asks `is_done` ever more seldom, for a change that nobody announces, until it says yes.
    pub fn poll(
        &self,
        path: &Path,
        what: &'static str,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        const SHORTEST_NAP: Duration = Duration::from_micros(100);
        const LONGEST_NAP: Duration = Duration::from_millis(20);
        let began = Instant::now();
        while !is_done()? {
            let waited = began.elapsed();
            if self.timeout.is_some_and(|timeout| waited >= timeout) {
                return Err(Error::Timeout { path: path.into(), what, waited, holder: None });
            }
            if self.is_interrupted() {
                return Err(Error::Interrupted);
            }
            blocking::announce();
            std::thread::sleep((waited / 4).clamp(SHORTEST_NAP, LONGEST_NAP));
        }
        Ok(())
    }
}
