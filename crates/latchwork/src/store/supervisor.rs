//! The supervisor, which sees to it that a duty outlives the process that took it on.
//!
//! Each process that may write has a thread that stands for election, and sleeps. The one that is
//! elected sleeps too, until it is alerted to a `Relaxed` commit or a round of upkeep.
//! It then watches until that is done, and hands it to its own process's workers if it is late.
//!
//! Rules:
//! 1. It does no work and takes no latch, so it is never held up.
//! 2. A newly elected one looks at everything, since its predecessor may have died with an alert.
//! 3. One whose process cannot write the log, or has failed at upkeep, makes way for another.
//! 4. Its process may be stopped, so a deputy sees to each sync too.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::chores::Chores;
use super::flusher::{self, Flusher};
use super::storage::Storage;
use super::upkeep::Upkeep;
use crate::os::election::{Role, Term};
use crate::os::worker::{Job, Worker};

pub struct Supervisor {
    storage: Arc<Storage>,
    flusher: Arc<Flusher>,
    upkeep: Arc<Upkeep>,
    chores: Arc<Chores>,
    pub worker: Worker,
}

impl Supervisor {
    pub fn new(
        storage: &Arc<Storage>,
        flusher: &Arc<Flusher>,
        upkeep: &Arc<Upkeep>,
        chores: &Arc<Chores>,
        stands: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            storage: Arc::clone(storage),
            flusher: Arc::clone(flusher),
            upkeep: Arc::clone(upkeep),
            chores: Arc::clone(chores),
            worker: Worker::new("latchwork-watch", this.clone(), stands),
        })
    }

    fn serve_as_deputy(&self, term: &Term<'_>, alerts: u32) {
        let end = self.storage.tree.log.end();
        term.pause(flusher::SURELY_LATE, || self.worker.should_return());
        if !self.worker.should_return() {
            self.flusher.sync_if_late(end);
            term.take_over_unless_heard(alerts);
        }
    }

    /// Returns when to stand again, if ever.
    fn serve(&self, term: &Term<'_>, terms_before: u32) -> Option<Duration> {
        const STAND_ASIDE: Duration = Duration::from_millis(50);
        let (mut last_look, mut last_taken_over, mut watch) = Default::default();
        while let Some(alerts) = term.alerts().filter(|_| !self.worker.should_return()) {
            // That is for good.
            self.storage.region.expect_descriptors().ok()?;
            if self.storage.tree.log.is_unwritable_here() {
                // The cause may have passed, and there may be nobody else.
                self.flusher.worker.request(Duration::ZERO);
                return Some(STAND_ASIDE * (1 << terms_before.min(5)));
            }
            if self.upkeep.take_failure() {
                return Some(STAND_ASIDE);
            }
            let next_looks = [
                self.flusher.supervise(&mut last_look),
                self.upkeep.supervise(&mut last_taken_over),
                self.storage.alarms.ring(&mut watch, &self.storage.watches, &self.chores),
            ];
            term.sleep(alerts, next_looks.into_iter().flatten().min());
        }
        Some(Duration::ZERO)
    }
}

impl Job for Supervisor {
    fn run(&self, runs: u32) -> Option<Duration> {
        let mut term = self.storage.supervisors.stand(self.storage.candidate(), runs > 0);
        loop {
            match term.wait_for_role(|| self.worker.should_return()) {
                Role::Deputy(alerts) => self.serve_as_deputy(&term, alerts),
                Role::Elected => return self.serve(&term, runs),
                Role::GaveUp => return Some(Duration::ZERO),
            }
        }
    }

    fn interrupt(&self) {
        self.storage.supervisors.wake(self.storage.candidate());
    }
}
