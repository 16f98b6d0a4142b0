//! A database living through a seeded workload, and the states that a crash may leave it in.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use latchwork::{Db, Durability, Error, Pending, Snapshot, testing};

use crate::Verdict;
use crate::disk::{Image, Moment, SimulatedDisk};
use crate::workload::{self, Commit, Contents};

/// The state after the last commit known to be durable, and after each one since.
type History = Vec<Rc<Contents>>;

pub struct World {
    pub disk: SimulatedDisk,
    pub rng: Rng,
    db: Option<Db>,
    /// Keeps old versions in the leaves for a while.
    held: Option<Snapshot>,
    history: History,
    /// The moments of the last step, and what a crash at any but the last of them may leave.
    moments: Vec<Moment>,
    during: History,
}

impl World {
    pub fn new(disk: &SimulatedDisk, seed: u64) -> Self {
        let (disk, history) = (disk.clone().recording(), vec![Rc::default()]);
        let (moments, during) = (disk.take_moments(), history.clone());
        Self { disk, rng: Rng::with_seed(seed), db: None, held: None, history, moments, during }
    }

    /// Opens the database if it is closed, or else does one random thing to it.
    pub fn step(&mut self) -> Verdict {
        let choice = self.rng.u8(..100);
        self.record(|world, db| match (db, choice) {
            (None, _) => world.open(),
            (Some(db), 0..84) => world.commit(&db),
            (Some(db), 84..87) => world.make_durable(db.sync()),
            (Some(db), 87..90) => Ok(testing::checkpoint(&db)?),
            (Some(db), 90..94) => Ok(db.reclaim()?),
            (Some(db), 94..98) => {
                world.held = if world.held.is_none() { Some(db.snapshot()?) } else { None };
                Ok(())
            }
            (Some(db), _) => world.close(db),
        })
    }

    pub fn step_to_close(&mut self) -> Verdict {
        self.record(|world, db| db.map_or(Ok(()), |db| world.close(db)))
    }

    /// Runs `action`, which may fail only with the error of a call that failed in it.
    fn record(&mut self, action: impl FnOnce(&mut Self, Option<Db>) -> Verdict) -> Verdict {
        let failures = self.disk.failures();
        self.during = self.history.clone();
        let outcome = action(self, self.db.clone());
        self.moments = self.disk.take_moments();
        outcome.or_else(|error| {
            let cause = match error.downcast_ref() {
                Some(Error::OutcomeUnknown { source, .. }) => Some(&**source),
                other => other,
            };
            let is_expected = matches!(cause, Some(Error::Io { .. })) && self.disk.failures() > failures;
            if is_expected { Ok(()) } else { Err(error) }
        })
    }

    fn latest(&self) -> Rc<Contents> {
        Rc::clone(self.history.last().unwrap())
    }

    fn make_durable(&mut self, synced: latchwork::Result<()>) -> Verdict {
        synced?;
        self.history = vec![self.latest()];
        Ok(())
    }

    fn open(&mut self) -> Verdict {
        let db = workload::open(&self.disk)?;
        self.history = vec![identify(&db, &self.history)?];
        self.db = Some(db);
        Ok(())
    }

    fn close(&mut self, db: Db) -> Verdict {
        (self.held, self.db) = (None, None);
        self.make_durable(db.close())
    }

    fn commit(&mut self, db: &Db) -> Verdict {
        let mut commit = Commit::random(&mut self.rng);
        commit.ttl = (self.rng.u8(..8) == 0).then_some(Duration::from_secs(86_400));
        let outcome = match self.rng.u8(..4) {
            0 => db.pipelined(|| commit.run(db)).and_then(Pending::wait),
            _ => commit.run(db),
        };
        // A commit whose outcome is unknown is in the ring, so only a crash can keep it out.
        let is_logged = matches!(outcome, Ok(()) | Err(Error::OutcomeUnknown { .. }));
        let before = self.latest();
        if is_logged {
            self.history.push(Rc::new(before.after(&commit)));
            self.during = self.history.clone();
        }
        let mut is_seen = outcome.is_ok();
        if outcome.is_err() && self.rng.bool() {
            is_seen = identify(db, &[self.latest()])? != before;
        }
        if is_seen && commit.durability == Durability::Durable {
            self.make_durable(Ok(()))?;
        }
        Ok(outcome?)
    }

    /// Fails unless the database, which must be in working order, holds every commit so far.
    pub fn verify(&mut self) -> Verdict {
        if self.db.is_none() {
            self.open()?;
        }
        let db = self.db.clone().unwrap();
        identify(&db, &[self.latest()])?;
        check(&db, &self.latest())?;
        self.record(|world, _| world.make_durable(db.reclaim()))
    }

    pub fn moments(&self) -> usize {
        self.moments.len()
    }

    fn any_moment(&mut self) -> (Image, History) {
        let index = self.rng.usize(..self.moments.len());
        let history = if index + 1 == self.moments.len() { &self.history } else { &self.during };
        (self.moments[index].image.clone(), history.clone())
    }

    /// Goes back to a moment of the last step, and there cuts the power or kills the process.
    pub fn crash(&mut self) {
        let image;
        (image, self.history) = self.any_moment();
        self.disk.kill((self.held.take(), self.db.take()));
        self.disk.restore(if self.rng.u8(..3) == 0 { image } else { self.disk.cut(&image) });
    }

    /// Kills the process now. Its shared memory is lost, and the page cache is not.
    pub fn kill(&mut self) {
        self.disk.kill((self.held.take(), self.db.take()));
    }

    /// Crashes a copy of the disk at a moment of the last step, and verifies what recovery makes of
    /// it. Often it crashes that recovery too, or the database just after it, and so on.
    pub fn audit(&mut self) -> Verdict {
        let (mut image, mut history) = self.any_moment();
        loop {
            let is_kill = self.rng.u8(..5) == 0;
            let disk = self.disk.sibling(if is_kill { image } else { self.disk.cut(&image) }).recording();
            let db = workload::open(&disk)?;
            let mut moments = disk.take_moments();
            let found = identify(&db, &history)?;
            check(&db, &found)?;
            disk.kill(db);
            if !is_kill && self.rng.u8(..3) > 0 {
                return Ok(());
            }
            // What has been read must stay.
            if self.rng.u8(..3) == 0 {
                (moments, history) = (disk.take_moments(), vec![found]);
            }
            image = moments.swap_remove(self.rng.usize(..moments.len())).image;
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Which of `states` the database is in.
fn identify(db: &Db, states: &[Rc<Contents>]) -> Verdict<Rc<Contents>> {
    let found = Contents::read(db)?;
    states.iter().find(|state| ***state == found).cloned().ok_or_else(|| {
        let sizes: Vec<_> = states.iter().map(|state| state.len()).collect();
        format!("its {} entries are no state that it may be in; those have {sizes:?}", found.len()).into()
    })
}

pub fn check(db: &Db, contents: &Contents) -> Verdict {
    let report = db.check()?;
    if report.is_ok() && report.entries == contents.len() as u64 {
        Ok(())
    } else {
        Err(format!("{report:?}").into())
    }
}
