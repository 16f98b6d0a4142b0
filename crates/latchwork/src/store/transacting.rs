//! Knowing who is inside `transact`, where a write other than through the transaction is an error.

use std::cell::{Cell, RefCell};
use std::sync::OnceLock;

use crate::shm::Region;

static CURRENT_TASK: OnceLock<fn() -> usize> = OnceLock::new();

/// Tells the library of tasks that share a thread and may switch inside `transact`, as greenlets do.
/// `current` numbers the one that is calling. The first function set stays. It must not block, nor use
/// the library. For this project's bindings: not a stable API.
pub fn identify_tasks(current: fn() -> usize) {
    let _ = CURRENT_TASK.set(current);
}

/// A task of this thread, and the database that it uses.
#[derive(Clone, Copy, PartialEq)]
struct Caller {
    task: usize,
    region_nonce: u64,
}

impl Caller {
    fn of(region: &Region) -> Self {
        Self { task: CURRENT_TASK.get().map_or(0, |current| current()), region_nonce: region.nonce() }
    }
}

thread_local! {
    /// Who is inside `transact` on this thread. Tasks leave in any order.
    static TRANSACTING: RefCell<Vec<Caller>> = const { RefCell::new(Vec::new()) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Marks this task as inside a database's `transact`, for as long as it lives.
pub struct Transacting(Caller);

impl Transacting {
    pub fn enter(region: &Region) -> Self {
        let caller = Caller::of(region);
        let _ = TRANSACTING.try_with(|callers| callers.borrow_mut().push(caller));
        DEPTH.set(DEPTH.get() + 1);
        Self(caller)
    }
}

impl Drop for Transacting {
    fn drop(&mut self) {
        let _ = TRANSACTING.try_with(|callers| {
            let mut callers = callers.borrow_mut();
            callers.iter().rposition(|&caller| caller == self.0).map(|index| callers.swap_remove(index))
        });
        DEPTH.set(DEPTH.get() - 1);
    }
}

/// Whether the calling task is inside a `transact` of the database in `region`.
#[inline]
pub fn is_inside(region: &Region) -> bool {
    DEPTH.get() > 0
        && TRANSACTING.try_with(|callers| callers.borrow().contains(&Caller::of(region))) == Ok(true)
}
