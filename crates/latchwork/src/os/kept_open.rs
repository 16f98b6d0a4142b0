//! Files that are kept open only to save opening them again, and are closed when descriptors run short.
//!
//! Rules:
//! 1. Each new descriptor in the last eighth of the process's limit closes the older half of them. Closing only
//!    one would let the next descriptor take its low number, and the count would go on growing.
//! 2. One that was opened as another user stays, since this one may be unable to open it again.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use rustix::process::{Resource, Uid, geteuid, getrlimit};

use super::fork::PerProcess;

trait Closable: Send + Sync {
    fn close(&self);
}

impl<T: Send + Sync> Closable for Mutex<Option<Arc<T>>> {
    fn close(&self) {
        let closed = lock(self).take();
        drop(closed);
    }
}

type Queue = VecDeque<(Weak<dyn Closable>, Uid)>;

/// A forked child makes a queue of its own, since it may have inherited this one locked.
static KEPT: OnceLock<PerProcess<Mutex<Queue>>> = OnceLock::new();

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it while no fork can come, since a child forked in the middle would wait for ever.
pub(super) fn prepare() {
    KEPT.get_or_init(|| PerProcess::new(Mutex::default()));
}

fn queue() -> Option<MutexGuard<'static, Queue>> {
    KEPT.get()?.get(|_| Ok(Mutex::default())).ok().map(lock)
}

/// A place for one such file. Whoever is using the file keeps it open meanwhile.
pub struct KeptOpen<T>(Arc<Mutex<Option<Arc<T>>>>);

impl<T> Default for KeptOpen<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Send + Sync + 'static> KeptOpen<T> {
    pub fn get(&self) -> Option<Arc<T>> {
        lock(&self.0).clone()
    }

    /// Keeps `file`, unless another is kept.
    pub fn keep(&self, file: &Arc<T>) {
        let mut kept = lock(&self.0);
        if kept.is_some() {
            return;
        }
        *kept = Some(Arc::clone(file));
        drop(kept);
        if let Some(mut queue) = queue() {
            queue.retain(|(place, _)| place.strong_count() > 0);
            queue.push_back((Arc::downgrade(&self.0) as Weak<dyn Closable>, geteuid()));
        }
    }
}

/// Applies the rules, after the descriptor `number` has been opened. The kernel gives out the lowest that is free.
pub(super) fn make_room_after(number: RawFd) {
    if getrlimit(Resource::Nofile).current.is_none_or(|limit| (number as u64) < limit - limit / 8) {
        return;
    }
    let (Some(mut queue), user) = (queue(), geteuid()) else { return };
    queue.retain(|(place, _)| place.strong_count() > 0);
    let older_half = queue.len().div_ceil(2);
    let (closed, staying): (Vec<_>, _) = queue.drain(..older_half).partition(|(_, opener)| *opener == user);
    queue.extend(staying);
    drop(queue);
    closed.into_iter().filter_map(|(place, _)| place.upgrade()).for_each(|place| place.close());
}
