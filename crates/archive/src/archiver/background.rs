//! A job on a thread of its own, so that shipping need not wait for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use crate::Result;
use crate::store::Store;

/// Dropping it stops the job, and waits for that.
pub struct Background<T> {
    thread: Option<JoinHandle<Result<T>>>,
    /// Relaxed: it only cuts work short.
    is_dropped: Arc<AtomicBool>,
}

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self { thread: None, is_dropped: Arc::default() }
    }
}

impl<T: Send + 'static> Background<T> {
    /// True until its result has been taken.
    pub fn is_running(&self) -> bool {
        self.thread.is_some()
    }

    pub fn start(
        &mut self,
        store: &Store,
        job: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<()> {
        assert!(!self.is_running(), "a job is started over another");
        let is_dropped = Arc::clone(&self.is_dropped);
        let store = store.stopping_when(move || is_dropped.load(Relaxed));
        self.thread = Some(crate::spawn(move || job(&store))?);
        Ok(())
    }

    /// `None` unless it has just ended.
    pub fn take_result(&mut self) -> Result<Option<T>> {
        let ended = self.thread.take_if(|thread| thread.is_finished());
        ended.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).transpose()
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
        // Whatever it has left undone, the next term does.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
