//! Knowing who is inside `transact`, where a write other than through the transaction is an error; and who is
//! inside `pipelined`, where each wait for the disk is put off.

use std::cell::{Cell, RefCell};
use std::sync::OnceLock;

use crate::log::{Awaited, Lsn};
use crate::shm::Region;

static CURRENT_TASK: OnceLock<fn() -> usize> = OnceLock::new();

/// Tells the library of tasks that share a thread and may switch inside `transact`, as greenlets do.
/// `current` numbers the one that is calling. The first function set stays. It must not block, nor use
/// the library. For this project's bindings: not a stable API.
pub fn identify_tasks(current: fn() -> usize) {
    let _ = CURRENT_TASK.set(current);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Transact,
    Pipelined,
}

/// A task of this thread, the database that it uses, and what it has called.
#[derive(Clone, Copy, PartialEq)]
struct Caller {
    task: usize,
    region_nonce: u64,
    kind: Kind,
}

impl Caller {
    fn of(region: &Region, kind: Kind) -> Self {
        Self { task: CURRENT_TASK.get().map_or(0, |current| current()), region_nonce: region.nonce(), kind }
    }
}

thread_local! {
    /// This thread's scopes, each with the waits that it has put off. Tasks leave in any order, but each leaves its
    /// own from the last.
    static SCOPES: RefCell<Vec<(Caller, Awaited)>> = const { RefCell::new(Vec::new()) };
    /// How many there are of each kind.
    static COUNTS: [Cell<usize>; 2] = const { [Cell::new(0), Cell::new(0)] };
    /// What the attempt under way has put off. It is the thread's, since no task is switched to in an attempt.
    static IN_ATTEMPT: Cell<Awaited> = const { Cell::new(Awaited { end: Lsn(0), position: None }) };
}

/// Marks this task as inside such a call, for as long as it lives.
pub struct Scope(Caller);

impl Scope {
    pub fn enter(region: &Region, kind: Kind) -> Self {
        let caller = Caller::of(region, kind);
        let _ = SCOPES.try_with(|scopes| scopes.borrow_mut().push((caller, Awaited::default())));
        COUNTS.with(|counts| counts[kind as usize].update(|count| count + 1));
        Self(caller)
    }

    /// What has been put off so far.
    pub fn awaited(&self) -> Awaited {
        with_innermost(self.0, |awaited| *awaited).unwrap_or_default()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let awaited = self.awaited();
        let _ = SCOPES.try_with(|scopes| {
            let mut scopes = scopes.borrow_mut();
            scopes.iter().rposition(|(caller, _)| *caller == self.0).map(|index| scopes.remove(index))
        });
        // An enclosing call waits for these too, even if this one ends in a panic.
        with_innermost(self.0, |enclosing| enclosing.add(awaited));
        COUNTS.with(|counts| counts[self.0.kind as usize].update(|count| count - 1));
    }
}

#[inline]
fn has_any(kind: Kind) -> bool {
    COUNTS.with(|counts| counts[kind as usize].get() > 0)
}

fn with_innermost<T>(wanted: Caller, work: impl FnOnce(&mut Awaited) -> T) -> Option<T> {
    let found = SCOPES.try_with(|scopes| {
        scopes
            .borrow_mut()
            .iter_mut()
            .rfind(|(caller, _)| *caller == wanted)
            .map(|(_, awaited)| work(awaited))
    });
    found.ok().flatten()
}

/// Whether the calling task is inside a `transact` of the database in `region`.
#[inline]
pub fn is_inside_transact(region: &Region) -> bool {
    has_any(Kind::Transact) && with_innermost(Caller::of(region, Kind::Transact), |_| ()).is_some()
}

/// Runs an attempt, and returns the waits that it has put off.
#[inline]
pub fn gather_in_attempt<T>(attempt: impl FnOnce() -> T) -> (T, Awaited) {
    let enclosing = IN_ATTEMPT.take();
    (attempt(), IN_ATTEMPT.replace(enclosing))
}

/// Leaves the wait for `end` to the calling task's attempt or `pipelined`, along with the `position` of the commit that it
/// has just made, if any. False if it is not inside one.
#[inline]
pub fn put_off(region: &Region, end: Lsn, position: Option<Lsn>) -> bool {
    let add = |awaited: &mut Awaited| awaited.add(Awaited { end, position });
    if region.is_in_attempt() {
        let mut awaited = IN_ATTEMPT.get();
        add(&mut awaited);
        IN_ATTEMPT.set(awaited);
        return true;
    }
    has_any(Kind::Pipelined) && with_innermost(Caller::of(region, Kind::Pipelined), add).is_some()
}
