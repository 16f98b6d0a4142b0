//! A background thread that starts when it is first needed, and sleeps until it is needed again.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::engine::Engine;
use crate::os::blocking;
use crate::os::fork::{self, Generation};

/// One run of a worker's job. It gets the count of runs since the last request, and returns when
/// to run again.
pub type Job = fn(&Engine, u32) -> Option<Duration>;

pub struct Worker {
    name: &'static str,
    generation: Generation,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    plan: Mutex<Plan>,
    changed: Condvar,
    /// Relaxed: it is set under the mutex, and elsewhere only cuts long work short.
    stopping: AtomicBool,
}

#[derive(Default)]
struct Plan {
    due: Option<Instant>,
    runs: u32,
    thread: Option<JoinHandle<()>>,
}

impl Plan {
    /// True if that is sooner than was planned.
    fn run_within(&mut self, delay: Duration) -> bool {
        let due = Instant::now() + delay;
        let sooner = self.due.is_none_or(|planned| due < planned);
        self.due = if sooner { Some(due) } else { self.due };
        sooner
    }
}

impl Shared {
    fn plan(&self) -> MutexGuard<'_, Plan> {
        self.plan.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, engine: &Weak<Engine>, job: Job) {
        let mut plan = self.plan();
        while !self.stopping.load(Relaxed) {
            plan = match plan.due.map(|due| due.saturating_duration_since(Instant::now())) {
                None => self.changed.wait(plan).unwrap_or_else(PoisonError::into_inner),
                Some(Duration::ZERO) => {
                    let runs = plan.runs;
                    (plan.due, plan.runs) = (None, runs + 1);
                    drop(plan);
                    // A panic has been printed, and has left things as a death would. Later
                    // requests count on this thread.
                    let run = AssertUnwindSafe(|| engine.upgrade().and_then(|engine| job(&engine, runs)));
                    let again = panic::catch_unwind(run).unwrap_or(None);
                    let mut plan = self.plan();
                    again.map(|delay| plan.run_within(delay));
                    plan
                }
                Some(delay) => {
                    self.changed.wait_timeout(plan, delay).unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
    }
}

impl Worker {
    pub fn new(name: &'static str) -> Self {
        Self { name, generation: Generation::current(), shared: Arc::default() }
    }

    /// Has `job` run within `delay`. False if there is no thread to run it.
    pub fn request(&self, engine: &Engine, job: Job, delay: Duration) -> bool {
        let mut plan = self.shared.plan();
        if !engine.options.tuning.threads || self.is_stopping() {
            return false;
        }
        plan.runs = 0;
        if plan.run_within(delay) {
            self.shared.changed.notify_one();
        }
        if plan.thread.is_none() {
            let (shared, engine) = (Arc::clone(&self.shared), engine.this.clone());
            let builder = thread::Builder::new().name(self.name.into());
            plan.thread = fork::with_signals_blocked(|| builder.spawn(move || shared.run(&engine, job))).ok();
        }
        plan.thread.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.stopping.load(Relaxed)
    }

    /// Waits for the run under way, and ends the thread.
    pub fn stop(&self) {
        blocking::announce();
        let mut plan = self.shared.plan();
        self.shared.stopping.store(true, Relaxed);
        self.shared.changed.notify_one();
        let thread = plan.thread.take();
        drop(plan);
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A forked child has no such thread, and must not detach it.
        if self.generation.is_inherited() {
            std::mem::forget(Arc::clone(&self.shared));
        }
    }
}
