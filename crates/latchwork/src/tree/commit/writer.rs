//! Getting past the gate, and waiting for it. The gate's rules are in `state::gate`.
//!
//! It touches the gate and its latch. Waiting may settle a dead owner's commit, as `large` does.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;

use crate::Result;
use crate::latch::{Guard, Mode};
use crate::latch_order::GATE;
use crate::log::Lsn;
use crate::tree::handle::Access;
use crate::tree::state::gate::GatePass;
use crate::tree::write::mtr::WriteContext;

/// Access to change the tree.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    access: Access<'a>,
    pass: GatePass<'a>,
}

impl<'a> Deref for Writer<'a> {
    type Target = Access<'a>;

    #[inline]
    fn deref(&self) -> &Access<'a> {
        &self.access
    }
}

impl<'a> Access<'a> {
    /// `None` while the gate is closed. A writer is good until the gate next closes.
    #[inline]
    pub fn try_pass_gate(self) -> Option<Writer<'a>> {
        Some(Writer { access: self, pass: self.tree.gate().try_pass()? })
    }

    /// The writer of whoever holds the gate closed for the large commit with this stamp.
    pub(super) fn as_gate_owner(self, stamp: Lsn) -> Writer<'a> {
        Writer { access: self, pass: self.tree.gate().owners_pass(stamp) }
    }

    /// Waits for a large commit that has announced itself and is not yet visible.
    pub fn wait_for_ending_commit(self) -> Result<()> {
        let gate = self.tree.gate();
        // Pairs with the store in `LargeCommit::finish`.
        if gate.hides(Lsn(gate.announced.load(SeqCst))) {
            drop(self.hold_gate_open()?);
        }
        Ok(())
    }

    /// Waits for the gate to open, and keeps it open until the guard is dropped.
    #[cold]
    pub fn hold_gate_open(self) -> Result<Guard<'a>> {
        let gate = self.tree.gate();
        loop {
            let held = gate.latch.acquire(self.client, Mode::Shared, GATE)?;
            if gate.is_open() {
                return Ok(held);
            }
            drop(held);
            drop(self.take_gate()?);
        }
    }
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn may_write(self) -> bool {
        self.pass.is_valid()
    }

    /// A number that stays the same for as long as the gate stays open. `None` for its owner.
    #[inline]
    pub fn open_period(self) -> Option<u64> {
        self.pass.open_period()
    }

    #[inline]
    pub(super) fn context(self) -> WriteContext<'a> {
        self.access.write_context(self.pass)
    }
}
