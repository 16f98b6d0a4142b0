//! The thread that sleeps on signals for all of one process's futures, and wakes those that an event concerns.
//!
//! Rules:
//! 1. An event wakes every watcher of the signal, and the first of each *line*: a queue's consumers in order of arrival, or
//!    a lock's waiters in order of their tickets.
//! 2. One that was woken, and ends its wait, wakes the next of its line. So events that come together lose no wake-up.
//! 3. The thread prepares its next wait on a signal before it wakes anyone, so no event falls between that and their looks.
//! 4. Signals beyond what the kernel lets one thread sleep on are polled.
//! 5. A waker is the user's code, so it is woken, and dropped, with nothing held.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::engine::Engine;
use super::signal::Signal;
use crate::os::fork::ProcessLocal;
use crate::os::sync::{self, AtomicU32, MILLISECOND, SECOND};
use crate::os::waitv::{MOST_WORDS, futex_wait_any};
use crate::os::worker::{Job, Worker};
use crate::{Error, Result};

const POLL_EVERY: u64 = 10 * MILLISECOND;
/// A process may die between counting an event and its wake-up.
const LONGEST_SLEEP: u64 = SECOND;

static SLEEPERS: ProcessLocal<Arc<Sleepers>> = ProcessLocal::new();

/// Where a future stands among those of its signal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// `None` for a watcher.
    line: Option<u64>,
    ticket: u64,
    arrival: u64,
}

/// The futures that sleep on one signal.
struct Group {
    word: Word,
    /// When the first of each line looks unasked.
    own_look: u64,
    wakers: BTreeMap<Place, Waker>,
}

/// A signal, and the value of its event count that all events so far have been delivered for.
#[derive(Clone)]
struct Word {
    engine: Arc<Engine>,
    topic: u64,
    token: u32,
}

impl Word {
    fn signal(&self) -> &Signal {
        self.engine.watches.claim(self.topic)
    }
}

impl Group {
    fn take_first_of(&mut self, line: Option<u64>) -> Option<Waker> {
        let (&first, _) = self.wakers.range(Place { line, ticket: 0, arrival: 0 }..).next()?;
        if first.line == line { self.wakers.remove(&first) } else { None }
    }

    /// Rules 1 and 3.
    fn take_due(&mut self, now: u64, due: &mut Vec<Waker>) {
        let event_count = &self.word.signal().event_count;
        if event_count.has_advanced_since(self.word.token) {
            self.word.token = event_count.prepare_wait();
            due.extend(std::iter::from_fn(|| self.take_first_of(None)));
        } else if now < self.own_look {
            return;
        }
        // Each sets it again as it goes back to sleep. One that is never polled must not keep the others asleep.
        self.own_look = if self.own_look == u64::MAX { u64::MAX } else { now + 2 * LONGEST_SLEEP };
        let mut line = None;
        let past = |line| (Excluded(Place { line, ticket: u64::MAX, arrival: u64::MAX }), Unbounded);
        while let Some((next, _)) = self.wakers.range(past(line)).next() {
            line = next.line;
            due.extend(self.take_first_of(line));
        }
    }
}

/// By the addresses of their signals. None is empty.
type Groups = BTreeMap<usize, Group>;

struct Sleepers {
    groups: Mutex<Groups>,
    /// Changes when the signals to sleep on do. Relaxed: the mutex orders it.
    bell: AtomicU32,
    worker: Worker,
}

fn sleepers() -> &'static Sleepers {
    SLEEPERS.get_or_make(|| {
        Arc::new_cyclic(|this: &Weak<Sleepers>| Sleepers {
            groups: Mutex::default(),
            bell: AtomicU32::new(0),
            worker: Worker::new("latchwork-wake", this.clone(), true),
        })
    })
}

pub fn worker() -> Option<&'static Worker> {
    SLEEPERS.get().map(|sleepers| &sleepers.worker)
}

impl Sleepers {
    fn groups(&self) -> MutexGuard<'_, Groups> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        self.bell.fetch_add(1, Relaxed);
        sync::futex_wake(&self.bell, 1);
    }

    /// Takes a waker out of the group at `address`.
    fn take(&self, address: usize, choose: impl FnOnce(&mut Group) -> Option<Waker>) -> Option<Waker> {
        let mut groups = self.groups();
        let group = groups.get_mut(&address)?;
        let waker = choose(group);
        if group.wakers.is_empty() {
            groups.remove(&address);
            drop(groups);
            // Or else the thread would take a wake-up that is meant for another process.
            self.ring();
        }
        waker
    }

    fn sleep(&self, bell: u32, words: &[Word], nanos: u64) {
        let signals = words.iter().map(|word| (word.signal().event_count.word(), word.token));
        let nanos = if words.len() < MOST_WORDS { nanos } else { nanos.min(POLL_EVERY) };
        if !futex_wait_any([(&self.bell, bell)].into_iter().chain(signals).take(MOST_WORDS), nanos) {
            sync::futex_wait(&self.bell, bell, nanos.min(POLL_EVERY));
        }
    }
}

impl Job for Sleepers {
    fn run(&self, _runs: u32) -> Option<Duration> {
        while !self.worker.should_return() {
            let (mut groups, now, mut due) = (self.groups(), sync::now(), Vec::new());
            groups.retain(|_, group| {
                group.take_due(now, &mut due);
                !group.wakers.is_empty()
            });
            let words = Vec::from_iter(groups.values().map(|group| group.word.clone()));
            let wake_at = groups.values().map(|group| group.own_look).fold(now + LONGEST_SLEEP, u64::min);
            let bell = self.bell.load(Relaxed);
            drop(groups);
            // A panic has been printed, and must not leave the others asleep.
            due.into_iter().for_each(|waker| _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake())));
            if words.is_empty() {
                return None;
            }
            self.sleep(bell, &words, wake_at.saturating_sub(now));
        }
        Some(Duration::ZERO)
    }

    fn interrupt(&self) {
        self.ring();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Awake,
    /// Its waker has been left. If that is gone, it has been woken.
    Listed,
    Woken,
}

/// One future's sleeps on one signal.
pub struct Sleeper {
    word: Word,
    place: Place,
    stage: Stage,
    /// Whether it has got what it was woken for, which another process then need not look for.
    pub has_found: bool,
}

impl Sleeper {
    /// `line` is `None` for a watcher.
    pub fn new(engine: &Arc<Engine>, topic: u64, line: Option<u64>, ticket: u64) -> Self {
        // Relaxed: any order will do.
        static ARRIVALS: AtomicU64 = AtomicU64::new(0);
        let place = Place { line, ticket, arrival: ARRIVALS.fetch_add(1, Relaxed) };
        Self {
            word: Word { engine: Arc::clone(engine), topic, token: 0 },
            place,
            stage: Stage::Awake,
            has_found: false,
        }
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self.word.signal()).addr()
    }

    /// Ready once a look is worth it, for one who prepared with `token` before its last.
    pub fn poll(&mut self, context: &Context<'_>, token: u32, own_look: u64) -> Poll<Result<()>> {
        if self.word.engine.region.is_inherited() {
            return Poll::Ready(Err(Error::Forked));
        }
        let (sleepers, mut waker) = (sleepers(), context.waker().clone());
        let mut groups = sleepers.groups();
        if self.stage == Stage::Listed {
            let Some(left) =
                groups.get_mut(&self.address()).and_then(|group| group.wakers.get_mut(&self.place))
            else {
                self.stage = Stage::Woken;
                return Poll::Ready(Ok(()));
            };
            std::mem::swap(left, &mut waker);
            return Poll::Pending;
        } else if self.word.signal().event_count.has_advanced_since(token) {
            return Poll::Ready(Ok(()));
        }
        let is_new = !groups.contains_key(&self.address());
        let new = || Group { word: Word { token, ..self.word.clone() }, own_look, wakers: BTreeMap::new() };
        let group = groups.entry(self.address()).or_insert_with(new);
        group.own_look = group.own_look.min(own_look);
        group.wakers.insert(self.place, waker);
        self.stage = Stage::Listed;
        drop(groups);
        if is_new {
            sleepers.ring();
            if !sleepers.worker.request_soon() {
                return Poll::Ready(Err(Error::no_thread(self.word.engine.path())));
            }
        }
        Poll::Pending
    }
}

impl Drop for Sleeper {
    /// Rule 2.
    fn drop(&mut self) {
        if self.stage == Stage::Awake || self.word.engine.region.is_inherited() {
            return;
        }
        let was_woken = sleepers().take(self.address(), |group| group.wakers.remove(&self.place)).is_none();
        if was_woken && self.place.line.is_some() {
            match sleepers().take(self.address(), |group| group.take_first_of(self.place.line)) {
                Some(next) => next.wake(),
                None if self.has_found => {}
                None => self.word.signal().notify_one(),
            }
        }
    }
}
