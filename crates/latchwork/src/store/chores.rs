//! The thread that makes the commits which no caller waits for: attending to those who sleep, sweeping expired keys, and
//! what a destructor could not do.
//!
//! It works through a handle of its own that does not keep the process attached, in a spare slot.

use std::collections::{BTreeSet, VecDeque};
use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::Db;
use super::engine::Engine;
use super::expiry::Index;
use crate::Result;
use crate::os::worker::{Job, Worker};
use crate::shm::Client;
use crate::tree::Deadline;

const FIRST_RETRY: Duration = Duration::from_millis(20);

type Chore = Box<dyn Fn(&Db) -> Result<()> + Send>;

/// What the caches, queues and locks need done in the background.
pub struct Duties {
    /// Looks at a topic on behalf of its sleepers, and returns when to look again.
    pub attend: fn(&Db, u64) -> Result<Option<u64>>,
    /// Removes a batch of what has expired, and returns the first deadline that is left.
    pub sweep: fn(&Db) -> Result<Deadline>,
}

#[derive(Default)]
struct Agenda {
    topics: BTreeSet<u64>,
    chores: VecDeque<Chore>,
    wants_sweep: bool,
    /// How often the revision of the index of deadlines has yet to come round.
    rounds: u32,
}

pub struct Chores {
    engine: Weak<Engine>,
    duties: Duties,
    agenda: Mutex<Agenda>,
    pub worker: Worker,
}

impl Chores {
    pub fn new(engine: &Weak<Engine>, duties: Duties, has_thread: bool) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            engine: engine.clone(),
            duties,
            agenda: Mutex::default(),
            worker: Worker::brief("latchwork-chore", this.clone(), has_thread),
        })
    }

    fn agenda(&self) -> MutexGuard<'_, Agenda> {
        self.agenda.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn plan(&self, change: impl FnOnce(&mut Agenda)) {
        change(&mut self.agenda());
        self.worker.request(Duration::ZERO);
    }

    /// Has `chore` tried until it succeeds, or the process closes the database.
    pub fn add(&self, chore: impl Fn(&Db) -> Result<()> + Send + 'static) {
        self.plan(|agenda| agenda.chores.push_back(Box::new(chore)));
    }

    /// False if the last such request is still waiting, as it is while a stopped process holds the thread up.
    pub fn attend(&self, topic: u64) -> bool {
        let mut is_new = false;
        self.plan(|agenda| is_new = agenda.topics.insert(topic));
        is_new
    }

    /// For a close, once the thread has ended: tries once each chore that is left.
    pub fn finish(&self) {
        let (Some(engine), chores) = (self.engine.upgrade(), take(&mut self.agenda().chores)) else { return };
        for chore in chores {
            if let Err(error) = Client::in_spare(&engine.region, || chore(&Db::borrowing(&engine))) {
                tracing::debug!(%error, "a claim or a lock is left to end with its process");
            }
        }
    }

    pub fn start_sweep(&self) {
        self.plan(|agenda| agenda.wants_sweep = true);
    }

    /// For when many keys that may have had deadlines are gone.
    pub fn start_revision(&self) {
        self.plan(|agenda| agenda.rounds = Index::ROUNDS_FOR_ALL);
    }

    /// One step of each. True if more is left.
    pub fn step(&self, engine: &Engine, db: &Db) -> Result<bool> {
        let topics = take(&mut self.agenda().topics);
        topics.into_iter().for_each(|topic| self.attend_now(engine, db, topic));

        let next = self.agenda().chores.pop_front();
        if let Some(chore) = next {
            let done = chore(db);
            done.inspect_err(|_| self.agenda().chores.push_back(chore))?;
        }
        if engine.history.is_replica() {
            // What expires is removed by the source, and the follower looks after the index.
            let mut agenda = self.agenda();
            (agenda.wants_sweep, agenda.rounds) = (false, 0);
            return Ok(!agenda.chores.is_empty());
        }
        let wants_sweep = take(&mut self.agenda().wants_sweep);
        if wants_sweep {
            let is_more_due = self.sweep(engine, db);
            self.agenda().wants_sweep |= !matches!(is_more_due, Ok(false));
            is_more_due?;
        }
        let rounds = self.agenda().rounds;
        if rounds > 0 && Index::of(db)?.revise_a_batch()? {
            self.agenda().rounds -= 1;
        }
        let agenda = self.agenda();
        Ok(agenda.wants_sweep || agenda.rounds > 0 || !agenda.chores.is_empty())
    }

    fn attend_now(&self, engine: &Engine, db: &Db, topic: u64) {
        let signal = engine.watches.claim(topic);
        let seen = signal.alarm.load();
        match (self.duties.attend)(db, topic) {
            Ok(next_look) => engine.replace_alarm(signal, seen, next_look),
            // It has a caller to give the error to.
            Err(_) => signal.notify_one(),
        }
    }

    /// Sweeps a batch. False if no more is due, and the alarm is set for the next.
    fn sweep(&self, engine: &Engine, db: &Db) -> Result<bool> {
        let next = Index::of(db)?.sweep_a_batch()?.min((self.duties.sweep)(db)?);
        let is_more_due = next <= engine.clock.now();
        if !is_more_due && next != Deadline::NEVER {
            engine.set_sweep_alarm(next);
        }
        Ok(is_more_due)
    }
}

impl Job for Chores {
    fn run(&self, runs: u32) -> Option<Duration> {
        let engine = self.engine.upgrade()?;
        let db = Db::borrowing(&engine);
        while !self.worker.should_return() {
            match Client::in_spare(&engine.region, || self.step(&engine, &db)) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => {
                    tracing::warn!(%error, "a commit in the background failed");
                    return Some(FIRST_RETRY * (1 << runs.min(10)));
                }
            }
        }
        Some(Duration::ZERO)
    }
}
