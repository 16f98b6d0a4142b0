//! Waiting until a table changes, in any process.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Table;
use super::engine::Engine;
use crate::shm::{Rank, Wait, WaitGroup};
use crate::{Error, Result};

/// Never counted: waiting for a change holds nothing up.
const WATCH: WaitGroup = WaitGroup { index: 15, name: "a change", rank: Rank::NONE };

/// Sleeps until a table changes. Made by [`Table::watch`].
///
/// Make the watcher, then look at the table, then wait: no change is missed in between. A wait may
/// also end for a commit that was tried and came to nothing.
pub struct Watcher {
    table: Table,
    engine: Arc<Engine>,
    token: u32,
}

impl Watcher {
    pub(super) fn new(table: &Table) -> Result<Self> {
        let engine = Arc::clone(table.db().engine()?);
        let token = engine.watches.claim(table.id()).event_count.prepare_wait();
        Ok(Self { table: table.clone(), engine, token })
    }

    /// Sleeps until the table has changed since this was made, or since the last wait ended.
    pub fn wait(&mut self) -> Result<()> {
        self.sleep(None).map(drop)
    }

    /// [`wait`](Self::wait), for at most `timeout`. False if that ended first.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<bool> {
        self.sleep(Some(timeout))
    }

    /// [`wait`](Self::wait), as a future. If that is dropped, the next wait still sees the change.
    #[cfg(feature = "async")]
    pub async fn wait_async(&mut self) -> Result<()> {
        self.changed().await.map(|()| _ = self.take_change())
    }

    /// Ready once there is a change to [take](Self::take_change). For this project's bindings.
    #[cfg(feature = "async")]
    #[doc(hidden)]
    pub fn changed(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (engine, topic, token) = (Arc::clone(&self.engine), self.table.id(), self.token);
        async move {
            let mut sleeper = super::sleepers::Sleeper::new(&engine, topic, None, 0);
            loop {
                std::future::poll_fn(|context| sleeper.poll(context, token, u64::MAX)).await?;
                if engine.watches.claim(topic).event_count.has_advanced_since(token) {
                    return Ok(());
                }
            }
        }
    }

    /// Whether the table has changed since this was last true. For this project's bindings.
    #[doc(hidden)]
    pub fn take_change(&mut self) -> bool {
        let event_count = &self.engine.watches.claim(self.table.id()).event_count;
        let has_changed = event_count.has_advanced_since(self.token);
        if has_changed {
            self.token = event_count.prepare_wait();
        }
        has_changed
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if self.engine.region.is_inherited() {
            return Err(Error::Forked);
        }
        let access = self.engine.access()?;
        let event_count = &self.engine.watches.claim(self.table.id()).event_count;
        let mut wait = Wait::new(access.client, WATCH).idle().within(timeout);
        while !event_count.has_advanced_since(self.token) {
            match event_count.sleep(self.token, &mut wait, None) {
                Err(Error::Timeout { .. }) => return Ok(false),
                other => other?,
            };
        }
        drop(wait);
        Ok(self.take_change())
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watcher").field(&self.table).finish()
    }
}
