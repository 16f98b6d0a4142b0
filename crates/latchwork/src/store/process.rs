//! What concerns all of a process's databases at once: its exit, and its forks.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::engine::Engine;
use crate::os::fork::PerProcess;
use crate::os::thread;
use crate::os::worker::Worker;

/// A forked child makes a list of its own, since it may have inherited this one locked.
static WRITERS: OnceLock<PerProcess<Mutex<Vec<Weak<Engine>>>>> = OnceLock::new();

fn with_writers<T>(work: impl FnOnce(&mut Vec<Weak<Engine>>) -> T) -> Option<T> {
    let list =
        WRITERS.get_or_init(|| PerProcess::new(Mutex::default())).get(|_| Ok(Mutex::default())).ok()?;
    Some(work(&mut list.lock().unwrap_or_else(PoisonError::into_inner)))
}

fn attached_writers() -> Vec<Arc<Engine>> {
    let mut engines: Vec<_> =
        with_writers(|list| list.iter().filter_map(Weak::upgrade).collect()).unwrap_or_default();
    engines.retain(|engine| engine.region.is_attached());
    engines
}

/// Lists a database that this process may write.
pub(super) fn register(engine: &Arc<Engine>) {
    static HAS_HOOK: AtomicBool = AtomicBool::new(false);
    extern "C" fn hook() {
        sync_before_exit();
    }
    with_writers(|list| {
        list.retain(|engine| engine.strong_count() > 0);
        list.push(Arc::downgrade(engine));
        // Relaxed: the list's mutex orders it.
        HAS_HOOK.store(HAS_HOOK.load(Relaxed) || thread::at_exit(hook), Relaxed);
    });
}

/// Syncs the `Relaxed` commits of every open database, as `exit` does. For a process that is about
/// to end with `_exit`, and may be the last one attached.
pub fn sync_before_exit() {
    for engine in attached_writers().iter().filter(|engine| engine.flusher.has_work()) {
        if let Err(error) = engine.with_spare_access(|access| engine.flusher.sync_now(access.client)) {
            tracing::warn!(%error, "syncing the log failed");
        }
    }
}

/// Ends the library's threads until [`resume_threads`], so that a runtime which counts threads at
/// `fork` finds none. One that is in the middle of long work is left running.
pub fn pause_threads() {
    const LONGEST: Duration = Duration::from_millis(200);
    let began = Instant::now();
    for_each_worker(|worker| worker.pause(LONGEST.saturating_sub(began.elapsed()).max(LONGEST / 20)));
}

/// Starts again the threads that [`pause_threads`] ended. In a forked child it does nothing.
pub fn resume_threads() {
    for_each_worker(Worker::resume);
}

fn for_each_worker(action: impl Fn(&Worker)) {
    // First, since they give the others work.
    #[cfg(feature = "async")]
    crate::os::helpers::workers().chain(super::sleepers::worker()).for_each(&action);
    attached_writers().iter().flat_map(|engine| engine.workers()).for_each(action);
}
