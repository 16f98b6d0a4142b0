//! Waiting for something that only one can have, such as a job or a lock: look, sleep, and look again.
//!
//! The wait is a value, and holds no slot or latch between its steps. So it belongs to no thread.

use std::sync::Arc;
#[cfg(feature = "async")]
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Db;
use super::engine::Engine;
use super::signal::Signal;
#[cfg(feature = "async")]
use super::sleepers::Sleeper;
use crate::os::sync::{self, SECOND};
use crate::{Error, Result, os};

/// In case the supervisor is stopped or absent, each sleeper looks by itself after at least this long. With up to
/// so much more for each client, all together do so about twice a second.
const LEAST_SLEEP: u64 = SECOND;
const SLEEP_PER_CLIENT: u64 = SECOND;
const BETWEEN_INTERRUPTS: Duration = Duration::from_millis(100);

pub enum Look<T> {
    Found(T),
    /// With the time at which somebody must look again, if nothing wakes anyone sooner.
    NotYet(Option<u64>),
}

/// What is waited for.
pub trait Goal: Send + Sync {
    type Output;

    /// Takes it if it is there. After a look that `is_last`, the waiter gives up.
    fn look(&mut self, is_last: bool) -> Result<Look<Self::Output>>;

    /// On which it is woken, where that is for one sleeper in particular.
    fn channel(&self) -> u64 {
        0
    }

    /// Tells those who wait for the same thing from the others of its topic.
    #[cfg(feature = "async")]
    fn line(&self) -> u64 {
        0
    }
}

/// A wait that is under way. For this project's bindings, which take its steps themselves: not a stable API.
pub struct Waiting<T> {
    goal: Box<dyn Goal<Output = T>>,
    topic: u64,
    /// Whether a look has failed. The first leaves the signal alone, which spares others a wake-up call.
    is_armed: bool,
    token: Option<u32>,
    /// When it looks again unasked.
    own_look: u64,
    engine: Arc<Engine>,
    /// Keeps the process attached.
    #[cfg_attr(not(feature = "async"), expect(dead_code))]
    db: Db,
}

impl<T> Waiting<T> {
    pub(crate) fn new(db: &Db, topic: u64, goal: impl Goal<Output = T> + 'static) -> Result<Self> {
        let engine = Arc::clone(db.engine()?);
        Ok(Self {
            goal: Box::new(goal),
            topic,
            is_armed: false,
            token: None,
            own_look: u64::MAX,
            engine,
            db: db.clone(),
        })
    }

    #[cfg(feature = "async")]
    pub(crate) fn db(&self) -> &Db {
        &self.db
    }

    fn signal(&self) -> &Signal {
        self.engine.watches.claim(self.topic)
    }

    /// Takes what is waited for, if it is there. `is_last` says that no sleep will follow.
    pub fn look(&mut self, is_last: bool) -> Result<Option<T>> {
        if self.engine.region.is_inherited() {
            return Err(Error::Forked);
        }
        let alarm = std::mem::replace(&mut self.is_armed, true).then(|| self.signal().alarm.load());
        self.token = alarm.map(|_| self.signal().event_count.prepare_wait());
        match (self.goal.look(is_last)?, alarm) {
            (Look::Found(found), _) => return Ok(Some(found)),
            (Look::NotYet(time), Some(seen)) => {
                self.engine.replace_alarm(self.signal(), seen, time);
                if self.engine.options.tuning.own_looks {
                    let crowd = self.engine.region.most_clients_so_far().max(1) as u64;
                    self.own_look = sync::now() + LEAST_SLEEP + os::random() % (crowd * SLEEP_PER_CLIENT);
                }
            }
            (Look::NotYet(_), None) => {}
        }
        Ok(None)
    }

    /// Sleeps until another look is worth it, or for `longest`, or until a signal handler has run. False if it is not yet.
    pub fn sleep(&self, longest: Duration) -> bool {
        let Some(token) = self.token else { return true };
        let (nanos, event_count) = (self.own_look.saturating_sub(sync::now()), &self.signal().event_count);
        event_count.sleep_on_channel(token, sync::nanos(longest).min(nanos), self.goal.channel());
        event_count.has_advanced_since(token) || sync::now() >= self.own_look
    }

    /// [`sleep`](Self::sleep), for a future, which keeps its `sleeper` until its wait ends.
    #[cfg(feature = "async")]
    pub(crate) fn poll_sleep(
        &self,
        sleeper: &mut Option<Sleeper>,
        context: &Context<'_>,
    ) -> Poll<Result<()>> {
        let Some(token) = self.token else { return Poll::Ready(Ok(())) };
        let new = || {
            Sleeper::new(&self.engine, self.topic, Some(self.goal.line() ^ self.topic), self.goal.channel())
        };
        sleeper.get_or_insert_with(new).poll(context, token, self.own_look)
    }

    /// A function that ends the sleep, from any thread, if it is called after the last look began.
    pub fn rouser(&self) -> impl Fn() + Send + Sync + use<T> {
        let (engine, topic) = (Arc::clone(&self.engine), self.topic);
        move || engine.watches.claim(topic).notify_all()
    }

    /// Takes all the steps on this thread. `None` if `timeout` ends first.
    pub(crate) fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<T>> {
        let began = Instant::now();
        let left = || timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(began.elapsed()));
        let may_be_interrupted = self.engine.options.wait_limits.interrupt.is_some();
        let slice = if may_be_interrupted { BETWEEN_INTERRUPTS } else { Duration::MAX };
        loop {
            let is_last = left().is_zero();
            match self.look(is_last)? {
                None if !is_last => {}
                outcome => return Ok(outcome),
            }
            loop {
                let is_worth_a_look = self.sleep(left().min(slice));
                if self.engine.region.is_interrupted() {
                    return Err(Error::Interrupted);
                } else if is_worth_a_look || left().is_zero() {
                    break;
                }
            }
        }
    }
}
