//! Resetting the latches that a dead process held or waited for.
//!
//! The survivor that does this acts as the dead slots, under the dead process's byte lock. Every
//! step can be repeated, so its own death costs nothing. A dead writer's latch is not just released:
//! it is poisoned, and whatever it guards still shows that it was left unfinished.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::raw::{
    self, COUNTING, DEAD_READER, EXCLUSIVE, FROZEN, HOLDERS, POISONED, READING, ROLE, RawLatch,
};
use crate::os::kill_point;
use crate::os::sync::{self, AtomicU32, MILLISECOND};
use crate::shm::{Client, Region, Settings, SlotId, WaitLimits};

/// The settings of a region that holds latches.
pub fn settings(wait_limits: WaitLimits, huge_pages: bool) -> Settings {
    Settings { wait_limits, huge_pages, reset_latches: reset }
}

/// Frees the latches of the `dead`. False if a live client is in the way, for now.
pub fn reset(region: &Region, dead: &[SlotId]) -> bool {
    let dead = &dead.iter().map(|&slot| Client::in_slot(region, slot)).collect::<Vec<_>>();
    // First all that needs no waiting, since whoever resets another process may be waiting for it.
    for (client, latch, entry) in entries(dead) {
        // Relaxed: the byte lock orders us after the dead client, and its entry has no other writer.
        let hold = entry.load(Relaxed);
        if matches!(hold & ROLE, COUNTING | READING) {
            // Pairs with the acquire in `recount`.
            entry.store(hold | DEAD_READER, Release);
        }
        if let Some(mut lists) = latch.inherit_lists(client) {
            lists.wake_afresh();
        }
    }
    kill_point!("reset.lists_freed");
    // Each slot's latches go in the reverse of the order of taking, as its guards would have.
    let freed: Vec<bool> =
        entries(dead).map(|(client, latch, entry)| latch.free_from(client, entry)).collect();
    freed.into_iter().all(|freed| freed)
}

fn entries<'a, 'r>(
    dead: &'a [Client<'r>],
) -> impl Iterator<Item = (Client<'r>, &'r RawLatch, &'r AtomicU32)> + 'a {
    dead.iter().flat_map(|&client| {
        let entries = client.slot.holds.iter().rev();
        entries.filter_map(move |entry| Some((client, raw::latch_named_by(client.region, entry)?, entry)))
    })
}

impl RawLatch {
    fn free_from(&self, dead: Client<'_>, entry: &AtomicU32) -> bool {
        let lists = self.try_lists(dead).or_else(|holder| {
            dead.region.reaper().reap_owner_of(holder);
            self.try_lists(dead)
        });
        let Ok(mut lists) = lists else { return false };
        kill_point!("reset.holding_list");
        if entry.load(Relaxed) & ROLE == DEAD_READER
            && let Err(undecided) = self.recount(dead)
        {
            drop(lists);
            dead.region.reaper().reap_owner_of(undecided);
            return false;
        }
        let poison = |state| {
            (raw::writer(state) == Some(dead.id)).then_some(state & !(EXCLUSIVE | HOLDERS) | POISONED)
        };
        // Pairs with the acquire in `attempt`.
        let _ = self.state.fetch_update(AcqRel, Relaxed, poison);
        lists.wake_afresh();
        true
    }

    /// Sets the count of readers from the slots, or names one that is in mid-change. The latch then
    /// stays frozen, so that the next try finds things at rest.
    fn recount(&self, dead: Client<'_>) -> Result<(), SlotId> {
        let name = self.name(dead.region);
        let deadline = sync::now() + 5 * MILLISECOND;
        // From here the count only falls, so an unchanged count means that no reader left.
        // This, and the exchange that thaws it, pair with the exchange in `attempt`.
        self.state.fetch_or(FROZEN, AcqRel);
        kill_point!("reset.recounting");
        loop {
            // Pairs with the exchange and the subtraction of each reader, which follow its entry.
            let state = self.state.load(Acquire);
            let (mut readers, mut undecided) = (0, None);
            for (id, slot) in dead.region.slots() {
                for hold in slot.holds_in_use() {
                    // Pairs with the releases in `set_role` and `drop_hold`.
                    match hold.load(Acquire) ^ name {
                        READING => readers += 1,
                        COUNTING => undecided = Some(id),
                        _ => {}
                    }
                }
            }
            let counted = if raw::writer(state).is_some() { state } else { state & !HOLDERS | readers };
            match undecided {
                Some(id) if sync::now() >= deadline => return Err(id),
                Some(_) => sync::nap(MILLISECOND / 10),
                None if self.state.compare_exchange(state, counted & !FROZEN, AcqRel, Relaxed).is_ok() => {
                    return Ok(());
                }
                None => {}
            }
        }
    }

    /// Frees a latch in a region that has outlived all its users. Nobody else is attached.
    pub(super) fn scrub(&self) {
        let state = self.state.load(Relaxed);
        let lists = u32::from(self.queue.load(Relaxed) | self.watchers.load(Relaxed));
        if state & !POISONED | self.list_lock.load(Relaxed) | lists != 0 {
            self.list_lock.store(0, Relaxed);
            self.queue.store(0, Relaxed);
            self.watchers.store(0, Relaxed);
            self.state.store(if state & (EXCLUSIVE | POISONED) != 0 { POISONED } else { 0 }, Relaxed);
        }
    }
}
