//! A background thread that starts when it is needed, and ends when it has had nothing to do for a while.

use std::ops::RangeInclusive;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::blocking;
use super::fork::Generation;
use super::thread::Thread;

/// What a worker does.
pub trait Job: Send + Sync {
    /// One run. It gets the count of runs since the last request, and returns when to run again.
    fn run(&self, runs: u32) -> Option<Duration>;

    /// Wakes a run that sleeps, so that it finds [`Worker::should_return`]. It may be called again.
    fn interrupt(&self) {}
}

pub struct Worker {
    name: &'static str,
    generation: Generation,
    shared: Arc<Shared>,
}

struct Shared {
    job: Weak<dyn Job>,
    longest_idle: Duration,
    plan: Mutex<Plan>,
    changed: Condvar,
    /// Whether the thread is to end. Relaxed: it is set under the mutex, and elsewhere only cuts a run short.
    should_return: AtomicBool,
}

#[derive(Default)]
struct Plan {
    due: Option<Instant>,
    runs: u32,
    thread: Option<Thread>,
    /// False once the thread has left its loop, though it may not have ended.
    is_running: bool,
    is_stopped: bool,
    is_in_users_code: bool,
}

impl Plan {
    /// True if that is sooner than was planned.
    fn run_within(&mut self, delay: Duration) -> bool {
        let due = Instant::now() + delay;
        let is_sooner = self.due.is_none_or(|planned| due < planned);
        if is_sooner {
            self.due = Some(due);
        }
        is_sooner
    }
}

impl Shared {
    fn plan(&self) -> MutexGuard<'_, Plan> {
        self.plan.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(&self, plan: MutexGuard<'a, Plan>, timeout: Duration) -> MutexGuard<'a, Plan> {
        self.changed.wait_timeout(plan, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    fn serve(&self) {
        let mut plan = self.plan();
        while !self.should_return.load(Relaxed) {
            plan = match plan.due.map(|due| due.saturating_duration_since(Instant::now())) {
                None => {
                    let is_idle = |plan: &mut Plan| plan.due.is_none() && !self.should_return.load(Relaxed);
                    let waited = self.changed.wait_timeout_while(plan, self.longest_idle, is_idle);
                    let (still_held, wait) = waited.unwrap_or_else(PoisonError::into_inner);
                    if wait.timed_out() {
                        plan = still_held;
                        break;
                    }
                    still_held
                }
                Some(Duration::ZERO) => self.run_once(plan),
                Some(delay) => self.wait(plan, delay),
            };
        }
        plan.is_running = false;
        self.changed.notify_all();
    }

    fn run_once<'a>(&'a self, mut plan: MutexGuard<'a, Plan>) -> MutexGuard<'a, Plan> {
        let runs = plan.runs;
        (plan.due, plan.runs) = (None, runs.saturating_add(1));
        drop(plan);
        // A panic has been printed, and has left things as a death would. Later requests count on
        // this thread.
        let run = AssertUnwindSafe(|| self.job.upgrade()?.run(runs));
        let again = panic::catch_unwind(run).unwrap_or(None);
        let mut plan = self.plan();
        again.map(|delay| plan.run_within(delay));
        plan
    }
}

impl Worker {
    /// Unless `is_enabled`, it never starts a thread.
    pub fn new(name: &'static str, job: Weak<dyn Job>, is_enabled: bool) -> Self {
        Self::with_longest_idle(name, job, is_enabled, Duration::from_secs(1))
    }

    /// One whose thread ends sooner, for work that comes seldom, or in bursts.
    pub fn brief(name: &'static str, job: Weak<dyn Job>, is_enabled: bool) -> Self {
        Self::with_longest_idle(name, job, is_enabled, Duration::from_millis(100))
    }

    fn with_longest_idle(
        name: &'static str,
        job: Weak<dyn Job>,
        is_enabled: bool,
        longest_idle: Duration,
    ) -> Self {
        let plan = Mutex::new(Plan { is_stopped: !is_enabled, ..Plan::default() });
        let shared = Shared {
            job,
            longest_idle,
            plan,
            changed: Condvar::new(),
            should_return: AtomicBool::new(false),
        };
        Self { name, generation: Generation::current(), shared: Arc::new(shared) }
    }

    /// Has the job run within `delay`. False if there is no thread to run it.
    pub fn request(&self, delay: Duration) -> bool {
        self.request_in(&mut self.shared.plan(), delay)
    }

    /// Has the job run now, or as a pause ends. False if it will not.
    pub fn request_soon(&self) -> bool {
        let mut plan = self.shared.plan();
        self.request_in(&mut plan, Duration::ZERO) || self.should_return() && !plan.is_stopped
    }

    fn request_in(&self, plan: &mut Plan, delay: Duration) -> bool {
        plan.runs = 0;
        if plan.run_within(delay) {
            self.shared.changed.notify_all();
        }
        self.start(plan)
    }

    fn start(&self, plan: &mut Plan) -> bool {
        if plan.is_stopped || self.should_return() {
            return false;
        }
        if !plan.is_running {
            if let Some(ended) = plan.thread.take() {
                ended.join();
            }
            let shared = Arc::clone(&self.shared);
            plan.thread = Thread::spawn(self.name, move || shared.serve()).ok();
            plan.is_running = plan.thread.is_some();
        }
        plan.is_running
    }

    /// For the last step of a run, which calls the user's code and does not panic. [`stop`](Self::stop) does not wait
    /// for that, since the code may be its caller, or wait for its caller.
    pub fn call_users_code(&self, call: impl FnOnce()) {
        self.shared.plan().is_in_users_code = true;
        call();
        self.shared.plan().is_in_users_code = false;
    }

    /// Whether the run under way should end as soon as it can.
    pub fn should_return(&self) -> bool {
        self.shared.should_return.load(Relaxed)
    }

    /// Ends the thread, but keeps its plan for [`resume`](Self::resume). A run that outlasts `longest`
    /// is left running.
    pub fn pause(&self, longest: Duration) {
        if let Some(thread) = self.end_thread(longest) {
            thread.join_until_gone();
        }
    }

    pub fn resume(&self) {
        let mut plan = self.shared.plan();
        self.shared.should_return.store(plan.is_stopped, Relaxed);
        if plan.due.is_some() {
            self.start(&mut plan);
        }
    }

    /// Waits for the run under way, and ends the thread for good.
    pub fn stop(&self) {
        self.shared.plan().is_stopped = true;
        if let Some(thread) = self.end_thread(Duration::MAX) {
            thread.join();
        }
    }

    fn end_thread(&self, longest: Duration) -> Option<Thread> {
        /// An interruption is lost on a run that is only about to sleep.
        const INTERRUPT_EVERY: RangeInclusive<Duration> =
            Duration::from_micros(50)..=Duration::from_millis(1);
        blocking::announce();
        let (mut plan, began) = (self.shared.plan(), Instant::now());
        self.shared.should_return.store(true, Relaxed);
        self.shared.changed.notify_all();
        while plan.is_running && !(plan.is_stopped && plan.is_in_users_code) && began.elapsed() < longest {
            self.shared.job.upgrade().inspect(|job| job.interrupt());
            plan = self
                .shared
                .wait(plan, began.elapsed().clamp(*INTERRUPT_EVERY.start(), *INTERRUPT_EVERY.end()));
        }
        if plan.is_running { None } else { plan.thread.take() }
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
