//! Greenlets, which share a thread and may switch wherever Python code runs.
//!
//! Rules:
//! 1. A write tells the library which greenlet makes it, so that only the greenlet that is inside
//!    `transact` is refused. Generators and asyncio tasks cannot suspend a `transact`, and need nothing.
//! 2. The library's turn does not hold back the holder's own thread, which would stop the holder too.
//!    So a `transact` that keeps conflicting also makes a [`Claim`]. Other greenlets of its thread then
//!    wait in gevent's hub before they commit: once, and for no longer than the claim's budget.
//! 3. No Python code runs while `CLAIMS` is borrowed.
//! 4. Under gevent, a wait for a job, a lock, a change or the disk is a future, which `_gevent.py` drives.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::futures::{self, Future};
use crate::handle::{Handle, parse_timeout};
use crate::imports::imports;
use crate::{callback, gil, interpreter};

type Object<'py> = Bound<'py, PyAny>;

/// As many as the library allows before it takes the turn.
const CONFLICTS_BEFORE_CLAIM: u32 = 3;
const LEAST_BUDGET: Duration = Duration::from_millis(2);

/// Tells the living greenlets of a thread apart. It holds no reference, which would keep an abandoned
/// greenlet from being unwound.
#[derive(Clone, Copy, PartialEq)]
pub struct GreenletId(pub usize);

impl GreenletId {
    /// The greenlet that a thread starts as, even before the `greenlet` module is imported.
    pub const MAIN: Self = Self(0);

    pub fn current(py: Python<'_>) -> Self {
        if futures::is_on_helper() {
            return Self::MAIN;
        }
        current_and_parent(py).map_or(Self::MAIN, |(greenlet, _)| Self(greenlet.as_ptr().addr()))
    }
}

fn imported<'py>(name: &Bound<'py, PyString>) -> Option<Object<'py>> {
    imports(name.py()).modules.bind(name.py()).get_item(name).ok()?
}

/// `None` in the main greenlet. The module fails only while it is imported or finalized, when no other
/// greenlet runs.
fn current_and_parent(py: Python<'_>) -> Option<(Object<'_>, Object<'_>)> {
    let greenlet = imported(intern!(py, "greenlet"))?.call_method0(intern!(py, "getcurrent")).ok()?;
    let parent = greenlet.getattr(intern!(py, "parent")).ok()?;
    (!parent.is_none()).then_some((greenlet, parent))
}

/// What the current greenlet is to gevent.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It runs the event loop and its callbacks, and cannot wait.
    Hub,
    Spawned,
    /// The main greenlet, or one that the program switches by hand.
    Other,
}

impl Role {
    fn current(py: Python<'_>) -> PyResult<Self> {
        let (Some(module), Some((greenlet, parent))) =
            (imported(intern!(py, "gevent.hub")), current_and_parent(py))
        else {
            return Ok(Self::Other);
        };
        let hub = module.getattr("Hub")?;
        Ok(match (greenlet.is_instance(&hub)?, parent.is_instance(&hub)?) {
            (true, _) => Self::Hub,
            (false, true) => Self::Spawned,
            (false, false) => Self::Other,
        })
    }
}

/// Whether the current greenlet expects others to run during its I/O. Without gevent's patches, it may hold a lock of
/// `threading` that the next would wait for.
pub fn yields_for_io(py: Python<'_>) -> PyResult<bool> {
    let Some(monkey) = imported(intern!(py, "gevent.monkey")).filter(|_| !interpreter::is_exiting()) else {
        return Ok(false);
    };
    // Not `is_module_patched`, which is Python code.
    Ok(monkey.getattr(intern!(py, "saved"))?.contains("threading")? && Role::current(py)? == Role::Spawned)
}

/// Whether this thread has a hub of gevent's, to which a wait of up to `timeout` should give way.
pub fn would_hold_others_up(py: Python<'_>, timeout: Option<Duration>) -> PyResult<bool> {
    let Some(module) = imported(intern!(py, "gevent.hub")) else { return Ok(false) };
    Ok(timeout != Some(Duration::ZERO)
        && !interpreter::is_exiting()
        && Role::current(py)? != Role::Hub
        && !callback::call_method(&module, "_get_hub")?.is_none())
}

/// Rule 4.
pub fn wait_for(py: Python<'_>, future: Future, timeout: Option<Duration>) -> PyResult<Object<'_>> {
    let module = match imported(intern!(py, "latchwork._gevent")) {
        Some(module) if module.hasattr(intern!(py, "drive"))? => module,
        _ => callback::call(imports(py).import_module.bind(py), ("latchwork._gevent",))?,
    };
    callback::call(
        &module.getattr(intern!(py, "drive"))?,
        (future, timeout.map(|timeout| timeout.as_secs_f64())),
    )
}

/// A `transact`'s request that the other greenlets of its thread let it commit first.
struct Claim {
    database: PathBuf,
    greenlet: GreenletId,
    role: Role,
    /// A `gevent.event.Event`, set when the `transact` ends. It also identifies the claim.
    ended: Arc<Py<PyAny>>,
    /// When the budget of the attempt under way is spent.
    until: Instant,
}

thread_local! {
    /// Oldest first.
    static CLAIMS: RefCell<Vec<Claim>> = const { RefCell::new(Vec::new()) };
}

/// Lets a `transact` with an older claim finish. No Python code may run between this and the commit.
pub fn defer(py: Python<'_>, handle: &Handle, greenlet: GreenletId) -> PyResult<()> {
    let oldest = CLAIMS.try_with(|claims| {
        let claims = claims.borrow();
        let claim = claims.iter().find(|claim| {
            claim.database == handle.path && (claim.greenlet == greenlet || claim.until > Instant::now())
        })?;
        (claim.greenlet != greenlet).then(|| (Arc::clone(&claim.ended), claim.role, claim.until))
    });
    let Ok(Some((ended, holder, until))) = oldest else { return Ok(()) };
    let can_wait = match Role::current(py)? {
        Role::Hub => false,
        Role::Spawned => true,
        Role::Other => holder == Role::Spawned,
    };
    let timeout = parse_timeout(py, handle.settings.timeout)?.unwrap_or(Duration::MAX);
    let budget = until.saturating_duration_since(Instant::now()).min(timeout);
    if can_wait && !budget.is_zero() && !gil::is_in_handler() {
        callback::call(&ended.bind(py).getattr("wait")?, (budget.as_secs_f64(),))?;
    }
    Ok(())
}

/// The attempts of one `transact`. [`end`](Self::end) must follow them.
#[derive(Default)]
pub struct Attempts {
    count: u32,
    /// How long the function ran in the attempts before the claim.
    first_runs: Duration,
    /// That of its claim.
    ended: Option<Arc<Py<PyAny>>>,
}

impl Attempts {
    /// Runs `function` as the next attempt, and then [defers](defer) to older claims.
    pub fn run<'py>(
        &mut self,
        py: Python<'py>,
        handle: &Handle,
        greenlet: GreenletId,
        function: impl FnOnce() -> PyResult<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let began = Instant::now();
        self.count = self.count.saturating_add(1);
        let claimed_attempts = self.count.saturating_sub(CONFLICTS_BEFORE_CLAIM);
        if claimed_attempts > 0 {
            // It grows, so that it suffices in the end. It does not double, because the function may
            // itself be waiting for the greenlet that defers.
            let budget = (self.first_runs + LEAST_BUDGET) * claimed_attempts;
            self.claim(py, handle, greenlet, began + budget)?;
        }
        let returned = function()?;
        if claimed_attempts == 0 {
            self.first_runs += began.elapsed();
        }
        defer(py, handle, greenlet).map(|()| returned)
    }

    #[cold]
    fn claim(
        &mut self,
        py: Python<'_>,
        handle: &Handle,
        greenlet: GreenletId,
        until: Instant,
    ) -> PyResult<()> {
        if let Some(ended) = &self.ended {
            CLAIMS.with_borrow_mut(|claims| {
                let ours = claims.iter_mut().filter(|claim| Arc::ptr_eq(&claim.ended, ended));
                ours.for_each(|claim| claim.until = until);
            });
        } else if imported(intern!(py, "gevent.hub")).is_some() {
            // Without gevent, as during the interpreter's exit, nothing could wait for us.
            let event = callback::call(imports(py).import_module.bind(py), ("gevent.event",))?;
            let (ended, role) =
                (Arc::new(callback::call_method(&event, "Event")?.unbind()), Role::current(py)?);
            self.ended = Some(Arc::clone(&ended));
            let claim = Claim { database: handle.path.clone(), greenlet, role, ended, until };
            CLAIMS.with_borrow_mut(|claims| claims.push(claim));
        }
        Ok(())
    }

    /// Withdraws the claim, and wakes those who wait for it.
    pub fn end(self, py: Python<'_>) {
        let Some(ended) = self.ended else { return };
        let _ =
            CLAIMS.try_with(|claims| claims.borrow_mut().retain(|claim| !Arc::ptr_eq(&claim.ended, &ended)));
        // The outcome of the commit must reach the caller, and the waits end by themselves.
        if let Err(error) = callback::call_method(ended.bind(py), "set") {
            error.write_unraisable(py, Some(ended.bind(py)));
        }
    }
}
