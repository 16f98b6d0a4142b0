//! The helper threads, which make the calls that would block an event loop. There are none while there is no such call.
//!
//! Rules:
//! 1. A task whose future has been dropped is not begun. If it is under way, its next wait ends as interrupted.
//! 2. A task that is not begun is still dropped on a helper, since that too may block.
//! 3. Writes take only some of the helpers. They may be waiting for a turn whose holder needs one to read.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use super::fork::ProcessLocal;
use super::oneshot::Oneshot;
use super::worker::{Job, Worker};

const HELPERS: usize = 16;
const MOST_WRITERS: usize = 8;

type Task = Box<dyn FnOnce() + Send>;

static POOL: ProcessLocal<Pool> = ProcessLocal::new();

thread_local! {
    /// That of the task under way. Relaxed: it only cuts work short.
    static IS_CANCELLED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
    static IS_STANDING_IN: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct State {
    writes: VecDeque<Task>,
    others: VecDeque<Task>,
    writers: usize,
    /// Whether each helper will look for a task again before it rests.
    is_busy: [bool; HELPERS],
}

struct Pool {
    state: Mutex<State>,
    helpers: [Arc<Helper>; HELPERS],
}

struct Helper {
    index: usize,
    worker: Worker,
}

fn pool() -> &'static Pool {
    let helper = |index| {
        Arc::new_cyclic(|this: &Weak<Helper>| Helper {
            index,
            worker: Worker::brief("latchwork-help", this.clone(), true),
        })
    };
    POOL.get_or_make(|| Pool { state: Mutex::default(), helpers: std::array::from_fn(helper) })
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn workers() -> impl Iterator<Item = &'static Worker> {
    POOL.get().into_iter().flat_map(|pool| &pool.helpers).map(|helper| &helper.worker)
}

/// Whether this thread is a helper, whose task nobody waits for any more.
pub fn is_cancelled() -> bool {
    let is_set = |flag: &RefCell<Option<Arc<AtomicBool>>>| {
        flag.borrow().as_ref().is_some_and(|flag| flag.load(Relaxed))
    };
    IS_CANCELLED.try_with(is_set).unwrap_or(false)
}

/// Whether this thread runs a task only because no helper could be started.
pub fn is_standing_in() -> bool {
    IS_STANDING_IN.get()
}

fn submit(task: Task, is_write: bool) {
    let pool = pool();
    let mut state = pool.state();
    if is_write { &mut state.writes } else { &mut state.others }.push_back(task);
    let is_to_wait = is_write && state.writers + state.writes.len() > MOST_WRITERS;
    let Some(index) = state.is_busy.iter().position(|is_busy| !is_busy && !is_to_wait) else { return };
    state.is_busy[index] = true;
    drop(state);
    let helper = &pool.helpers[index];
    if !helper.worker.request_soon() {
        // To block is better than to hang.
        let enclosing = IS_STANDING_IN.replace(true);
        helper.run(0);
        IS_STANDING_IN.set(enclosing);
    }
}

impl Job for Helper {
    fn run(&self, _runs: u32) -> Option<Duration> {
        while !self.worker.should_return() {
            let mut state = pool().state();
            let write = if state.writers < MOST_WRITERS { state.writes.pop_front() } else { None };
            let writers = usize::from(write.is_some());
            let task = write.or_else(|| state.others.pop_front());
            state.writers += writers;
            state.is_busy[self.index] = task.is_some();
            drop(state);
            // A panic has been printed.
            let _ = panic::catch_unwind(AssertUnwindSafe(task?));
            pool().state().writers -= writers;
        }
        Some(Duration::ZERO)
    }
}

/// Runs `work` on one of the library's helper threads, for a call that has no `_async` form.
///
/// It begins at once. If the future is dropped, `work` is not begun, or its next wait in the library ends with
/// [`Error::Interrupted`](crate::Error::Interrupted). No runtime's shutdown waits for it.
pub fn unblock<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
    work: W,
) -> impl Future<Output = T> + Unpin + Send + use<T, W> {
    Unblocked::begin(false, work)
}

/// A task of a helper. For this project's bindings: not a stable API.
pub struct Unblocked<T> {
    outcome: Arc<Oneshot<std::thread::Result<T>>>,
    is_cancelled: Arc<AtomicBool>,
}

impl<T: Send + 'static> Unblocked<T> {
    /// See [`unblock`].
    pub fn begin(is_write: bool, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let future = Self { outcome: Arc::default(), is_cancelled: Arc::default() };
        let (outcome, is_cancelled) = (Arc::clone(&future.outcome), Arc::clone(&future.is_cancelled));
        let task = move || {
            if !is_cancelled.load(Relaxed) {
                let enclosing = IS_CANCELLED.replace(Some(is_cancelled));
                let result = panic::catch_unwind(AssertUnwindSafe(work));
                IS_CANCELLED.set(enclosing);
                outcome.send(result);
            }
        };
        submit(Box::new(task), is_write);
        future
    }

    /// One that runs to its end even if this is dropped.
    pub fn regardless(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let outcome = Arc::new(Oneshot::default());
        let sender = Arc::clone(&outcome);
        submit(Box::new(move || sender.send(panic::catch_unwind(AssertUnwindSafe(work)))), false);
        Self { outcome, is_cancelled: Arc::default() }
    }
}

impl<T> Future for Unblocked<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        self.outcome.poll(context).map(|result| result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }
}

impl<T> Drop for Unblocked<T> {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Relaxed);
    }
}
