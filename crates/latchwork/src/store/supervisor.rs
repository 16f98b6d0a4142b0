//! The supervisor, which sees to it that a duty outlives the process that took it on.
//!
//! Each process that may write has a thread that stands for election, and sleeps. The one that is
//! elected sleeps too, until it is alerted to a `Relaxed` commit, a round of upkeep or a large commit.
//! It then watches until that is done, and hands it to its own process's workers if it is late.
//!
//! Rules:
//! 1. It does no work and takes no latch, so it is never held up.
//! 2. A newly elected one looks at everything, since its predecessor may have died with an alert.
//! 3. One whose process cannot write the log makes way for another.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::flusher::Flusher;
use super::storage::Storage;
use super::upkeep::Upkeep;
use super::worker::{Job, Worker};
use crate::log::Lsn;
use crate::os::election::Channel;

pub struct Supervisor {
    storage: Arc<Storage>,
    flusher: Arc<Flusher>,
    upkeep: Arc<Upkeep>,
    channel: Channel,
    pub worker: Worker,
}

impl Supervisor {
    pub fn new(
        storage: &Arc<Storage>,
        flusher: &Arc<Flusher>,
        upkeep: &Arc<Upkeep>,
        stands: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            storage: Arc::clone(storage),
            flusher: Arc::clone(flusher),
            upkeep: Arc::clone(upkeep),
            channel: Channel::random(),
            worker: Worker::new("latchwork-watch", this.clone(), stands),
        })
    }
}

impl Job for Supervisor {
    fn run(&self, runs: u32) -> Option<Duration> {
        const STAND_ASIDE: Duration = Duration::from_millis(50);
        let Some(term) = self.storage.supervisors.stand(self.channel, || self.worker.should_return()) else {
            return Some(Duration::ZERO);
        };
        let (mut last_end, mut last_taken_over) = (Lsn(0), None);
        loop {
            let alerts = term.alerts();
            if self.worker.should_return() || term.is_over() {
                return Some(Duration::ZERO);
            }
            // That is for good.
            self.storage.region.expect_descriptors().ok()?;
            if self.storage.tree.log.is_unwritable_here() {
                // The cause may have passed, and there may be nobody else.
                self.flusher.worker.request(Duration::ZERO);
                return Some(STAND_ASIDE * (1 << runs.min(5)));
            }
            let next_looks =
                [self.flusher.supervise(&mut last_end), self.upkeep.supervise(&mut last_taken_over)];
            term.sleep(alerts, next_looks.into_iter().flatten().min());
        }
    }

    fn interrupt(&self) {
        self.storage.supervisors.wake(self.channel);
    }
}
