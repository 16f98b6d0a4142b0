//! What the clients of a region have done and are doing, summed from their slots.

use std::time::Duration;

use super::region::Region;
use super::slot::{Counter, SlotId};

/// A client that is asleep in a wait for another.
pub struct Sleeper {
    pub pid: u32,
    pub group_index: usize,
    /// The process that it waits for, where that is known.
    pub holder: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Activity<'r>(pub &'r Region);

impl Activity<'_> {
    pub fn total(self, counter: Counter) -> u64 {
        self.0.slots().map(|(_, slot)| slot.counted(counter)).sum()
    }

    /// How often clients have slept in the wait group at `index`, and for how long in all.
    pub fn waits(self, index: usize) -> (u64, Duration) {
        let totals = || self.0.slots().map(|(_, slot)| slot.waits_in(index));
        (totals().map(|(count, _)| count).sum(), totals().map(|(_, time)| time).sum())
    }

    pub fn sleepers(self) -> impl Iterator<Item = Sleeper> {
        self.0.slots().filter_map(move |(id, slot)| {
            let (group_index, holder) = slot.sleeping_in()?;
            Some(Sleeper {
                pid: self.pid_of(id)?,
                group_index,
                holder: holder.and_then(|slot| self.pid_of(slot)),
            })
        })
    }

    pub fn pid_of(self, slot: SlotId) -> Option<u32> {
        self.0.processes.occupant(self.0.slots.owner(slot.0.into())?).pid()
    }

    /// The ids of the attached processes, each as its own PID namespace knows it.
    pub fn pids(self) -> Vec<u32> {
        let processes = &self.0.processes;
        processes.places_from(0).filter_map(|process| processes.occupant(process).pid()).collect()
    }
}
