//! The interpreter lock: kept through a call that never blocks, and released in one that does.
//!
//! Rules:
//! 1. Work given to [`call`] may lose the lock at any point. Outside [`holding`] it touches nothing
//!    of Python's: it does not attach, and drops no `Py` or `PyErr`.
//! 2. A released lock is taken back only where the library allows user code. So a thread that the
//!    interpreter stops for good at shutdown holds no other process up.
//! 3. The exception is the main thread, which is never stopped: in a long wait it runs signal
//!    handlers. Its slot is then in use, so calls from those handlers are refused, as are those of
//!    any greenlet that a handler switches to.
//! 4. Greenlets may switch wherever Python code runs. `STATE` is always `Outside` there, and each
//!    suspended call keeps its own state on its own stack, so calls may resume in any order.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::ffi::{PyEval_RestoreThread, PyEval_SaveThread, PyThreadState};
use pyo3::prelude::*;

use crate::failure::Failure;
use crate::greenlets::GreenletId;

/// Signal handlers wait this long for a call to end by itself, so that they can use the database.
const SIGNAL_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// In Python, or on one of the library's own threads.
    Outside,
    Call,
    /// In a call that has nobody to raise an exception to.
    Uninterrupted,
}

#[derive(Clone, Copy)]
struct State {
    place: Place,
    caller: GreenletId,
    /// Null while the thread has the lock.
    released: *mut PyThreadState,
    /// When the library first asked whether to give the call up.
    slow_since: Option<Instant>,
    /// Whether `RAISED` is set.
    has_raised: bool,
}

impl State {
    const fn new(place: Place, caller: GreenletId) -> Self {
        Self { place, caller, released: std::ptr::null_mut(), slow_since: None, has_raised: false }
    }

    #[inline]
    fn take_lock_back(&mut self) {
        if !self.released.is_null() {
            // SAFETY: `release` got it on this thread, which has not had the lock since.
            unsafe { PyEval_RestoreThread(std::mem::take(&mut self.released)) };
        }
    }
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::new(Place::Outside, GreenletId::MAIN)) };
    /// Whether a signal handler is running, or is suspended, in the middle of a call.
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler raised during the call under way.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Returns to the state from before it was made, with the lock held, even in a panic.
struct Visit<'s> {
    state: &'s Cell<State>,
    before: State,
}

impl<'s> Visit<'s> {
    #[inline]
    fn new(state: &'s Cell<State>, place: Place, caller: GreenletId) -> Self {
        Self { state, before: state.replace(State::new(place, caller)) }
    }
}

impl Drop for Visit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.state.replace(self.before).take_lock_back();
    }
}

/// Runs `work`, which uses the library. `Send` keeps it from capturing bound Python objects.
#[inline]
pub fn call<T>(py: Python<'_>, work: impl FnOnce() -> Result<T, Failure> + Send) -> PyResult<T> {
    call_as(py, GreenletId::MAIN, work)
}

/// [`call`], for work that may commit: the library then asks who the [`caller`] is.
#[inline]
pub fn call_as<T>(
    py: Python<'_>,
    caller: GreenletId,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<T> {
    STATE.with(|state| {
        let visit = Visit::new(state, Place::Call, caller);
        let outcome = if is_in_handler() { Err(Failure::Reentered) } else { work() };
        let has_raised = state.get().has_raised;
        drop(visit);
        if has_raised && let Some(raised) = RAISED.take() {
            dispose(py, outcome);
            return Err(raised);
        }
        outcome.map_err(|failure| failure.into_exception(py))
    })
}

/// Drops something of the library's, which closes the database if nothing else keeps it open.
pub fn dispose<T>(py: Python<'_>, value: T) {
    uninterrupted(py, || drop(value));
}

/// Runs `work` like [`call`], but where no exception can be raised, so no signal handler runs in it.
pub fn uninterrupted(_py: Python<'_>, work: impl FnOnce()) {
    STATE.with(|state| {
        let _visit = Visit::new(state, Place::Uninterrupted, GreenletId::MAIN);
        work();
    });
}

/// Runs `work`, which never blocks, for this `caller` and with the lock held throughout. It may be called inside a call,
/// where the library allows user code.
pub fn keeping<T>(caller: GreenletId, work: impl FnOnce() -> T) -> T {
    STATE.with(|cell| {
        let mut state = cell.get();
        state.take_lock_back();
        cell.set(state);
        let _visit = Visit::new(cell, Place::Outside, caller);
        work()
    })
}

/// Whether [`call`] would be refused.
#[inline]
pub fn is_in_handler() -> bool {
    IN_HANDLER.get()
}

/// The greenlet that made the call under way.
pub fn caller() -> GreenletId {
    STATE.get().caller
}

/// Lets other threads run for the rest of the call under way, if there is one.
pub fn release() {
    let mut state = STATE.get();
    if matches!(state.place, Place::Call | Place::Uninterrupted) && state.released.is_null() {
        // SAFETY: a call begins with the lock, we have not released it, and rule 1 holds from here.
        state.released = unsafe { PyEval_SaveThread() };
        STATE.set(state);
    }
}

/// Runs Python code from inside a call, at a point where the library allows user code.
pub fn holding<T>(code: impl FnOnce(Python<'_>) -> Result<T, Failure>) -> Result<T, Failure> {
    let outcome = visit_python(code).unwrap_or(Err(Failure::Abandoned));
    // A handler may have switched to this greenlet while `code` was suspended.
    outcome.and_then(|value| if is_in_handler() { Err(Failure::Reentered) } else { Ok(value) })
}

/// `None` if the call is already being given up.
fn visit_python<T>(code: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    STATE.with(|cell| {
        let mut state = cell.get();
        assert!(state.place == Place::Call);
        if state.has_raised {
            return None;
        }
        state.take_lock_back();
        cell.set(state);
        let _visit = Visit::new(cell, Place::Outside, GreenletId::MAIN);
        // SAFETY: the thread was attached when its call began, and has the lock again.
        Some(code(unsafe { Python::assume_attached() }))
    })
}

/// Whether the call under way should end, because a signal handler has raised an exception.
pub fn is_interrupted() -> bool {
    let mut state = STATE.get();
    if state.place != Place::Call || state.has_raised {
        return state.has_raised;
    }
    let slow_since = *state.slow_since.get_or_insert_with(Instant::now);
    STATE.set(state);
    if slow_since.elapsed() >= SIGNAL_DELAY && is_main_thread() {
        let raised = visit_python(|py| run_handlers(py).map_err(|error| RAISED.set(Some(error))));
        STATE.set(State { has_raised: raised == Some(Err(())), ..STATE.get() });
    }
    release();
    STATE.get().has_raised
}

fn run_handlers(py: Python<'_>) -> PyResult<()> {
    let pid = std::process::id();
    IN_HANDLER.set(true);
    let outcome = py.check_signals();
    IN_HANDLER.set(false);
    if std::process::id() != pid {
        // To go on with the call, or to back out of it, would be to act in the parent's slot.
        eprintln!(
            "latchwork: a child forked in a signal handler returned into its parent's call; \
             end it with os._exit, or fork outside the handler"
        );
        // SAFETY: it takes any status, and runs nothing of the program's.
        unsafe { libc::_exit(1) };
    }
    outcome
}

pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}
