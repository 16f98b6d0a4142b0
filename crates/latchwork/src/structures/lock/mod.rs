//! Locks and semaphores: the handle, the wait, and the guard. `line.rs` has the protocol.

mod inspect;
mod line;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use inspect::{LockStats, all_stats, check, is_in_use};
pub use line::attend;

use self::line::Line;
use crate::os::fork::Generation;
use crate::os::sync::shared_now;
use crate::store::signal::LOOK_EVERY;
use crate::store::waiting::{Goal, Look};
use crate::store::{Kind, Waiting, commit};
use crate::{Db, Error, Result, Table};

/// Each acquisition reads the rows of all holders.
const MOST_HOLDERS: u32 = 65_535;

/// A named lock, or semaphore, among all processes. Made by [`Db::lock`] and [`Db::semaphore`].
///
/// Those who wait get it in order of arrival. It is freed at once when its holder's process dies, and never while that
/// lives. It is not re-entrant: whoever acquires it twice waits for itself.
///
/// ```
/// # let directory = tempfile::tempdir().unwrap();
/// # let db = latchwork::Db::open(directory.path().join("app.db"))?;
/// let lock = db.lock("nightly report")?;
/// let held = lock.acquire()?;
/// assert!(lock.acquire_for(std::time::Duration::ZERO)?.is_none());
/// let fence = held.fence();
/// drop(held);
/// assert!(lock.acquire()?.fence() > fence);
/// # Ok::<(), latchwork::Error>(())
/// ```
#[derive(Clone)]
pub struct Lock {
    rows: Table,
    prefix: Arc<[u8]>,
    limit: u32,
}

impl Lock {
    pub(super) fn named(rows: Table, name: &str, limit: u32) -> Result<Self> {
        if !(1..=MOST_HOLDERS).contains(&limit) {
            let reason = format!("the semaphore's limit is {limit}; allow from 1 to 65,535 holders");
            return Err(Error::invalid(rows.db().path(), reason));
        }
        Ok(Self { rows, prefix: line::prefix_of(name.as_bytes()).into(), limit })
    }

    /// One of the library's own, whose `name` no user's can be, and which is not listed.
    pub(super) fn hidden(db: &Db, name: &[u8]) -> Self {
        let prefix = line::prefix_of(&[&[u8::MAX], name].concat()).into();
        Self { rows: Table::new(db, Kind::Locks, ""), prefix, limit: 1 }
    }

    fn line(&self) -> Line<'_> {
        Line { rows: &self.rows, prefix: &self.prefix, limit: self.limit }
    }

    /// The lock's name.
    pub fn name(&self) -> &str {
        self.rows.name()
    }

    /// Sleeps until this caller holds the lock.
    pub fn acquire(&self) -> Result<LockGuard> {
        Ok(self.begin_acquire()?.wait(None)?.expect("a wait with no timeout ends with the lock"))
    }

    /// [`acquire`](Self::acquire), for at most `timeout`.
    pub fn acquire_for(&self, timeout: Duration) -> Result<Option<LockGuard>> {
        self.begin_acquire()?.wait(Some(timeout))
    }

    /// For this project's bindings.
    #[doc(hidden)]
    pub fn begin_acquire(&self) -> Result<Waiting<LockGuard>> {
        self.begin(Release::Blocking)
    }

    /// The same, for a guard whose drop never blocks.
    #[cfg(feature = "async")]
    pub(crate) fn begin_acquire_async(&self) -> Result<Waiting<LockGuard>> {
        self.begin(Release::Promptly)
    }

    fn begin(&self, release: Release) -> Result<Waiting<LockGuard>> {
        commit::check_writable(self.rows.db().engine()?)?;
        Waiting::new(
            self.rows.db(),
            self.line().topic(),
            Acquiring { lock: self.clone(), release, place: None },
        )
    }

    #[cfg(feature = "async")]
    pub(crate) fn db(&self) -> &Db {
        self.rows.db()
    }

    /// Who holds it now, if anyone does.
    pub fn stats(&self) -> Result<Option<LockStats>> {
        Ok(inspect::stats_of(&self.rows, &self.prefix)?.pop())
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let db = self.rows.db().path();
        f.debug_struct("Lock")
            .field("db", &db)
            .field("name", &self.name())
            .field("limit", &self.limit)
            .finish()
    }
}

/// How the drop of a guard leaves the line.
#[derive(Clone, Copy, PartialEq)]
enum Release {
    Blocking,
    /// In the background, if it would have to wait.
    Promptly,
    InBackground,
    #[cfg(feature = "async")]
    Done,
}

struct Acquiring {
    lock: Lock,
    release: Release,
    /// Our place in the line, which is given up if this is dropped.
    place: Option<LockGuard>,
}

impl Drop for Acquiring {
    fn drop(&mut self) {
        // Whoever gives a wait up must not then wait for the latch, which a stopped process may hold.
        if let Some(place) = &mut self.place {
            place.release = Release::Promptly;
        }
    }
}

impl Goal for Acquiring {
    type Output = LockGuard;

    fn look(&mut self, is_last: bool) -> Result<Look<LockGuard>> {
        let (line, mut is_holder) = (self.lock.line(), false);
        if self.place.is_none() {
            let mut ticket = None;
            let joined = line.join(&mut ticket);
            let place = ticket.map(|ticket| LockGuard {
                lock: self.lock.clone(),
                ticket,
                generation: Generation::current(),
                release: self.release,
            });
            is_holder = joined?;
            self.place = place;
        }
        line.revise_group_if_due()?;
        if is_last && !is_holder {
            // Nobody is turned away by the dead.
            line.revise()?;
        }
        is_holder = is_holder || line.is_held_by(self.channel())?;
        // After the last look, the line is left at once.
        let place = self.place.take_if(|_| is_holder || is_last);
        Ok(place
            .filter(|_| is_holder)
            .map_or_else(|| Look::NotYet(Some(shared_now() + LOOK_EVERY)), Look::Found))
    }

    fn channel(&self) -> u64 {
        self.place.as_ref().map_or(0, |place| place.ticket)
    }

    #[cfg(feature = "async")]
    fn line(&self) -> u64 {
        siphasher::sip::SipHasher13::new().hash(&self.lock.prefix)
    }
}

/// A [`Lock`] that is held, until this is dropped. It belongs to no thread. A forked child does not hold it, and dropping
/// it there does nothing.
#[must_use = "the lock is released when the guard is dropped"]
pub struct LockGuard {
    lock: Lock,
    ticket: u64,
    generation: Generation,
    release: Release,
}

impl LockGuard {
    /// A number that is higher than that of each who asked for the lock before, across restarts too. Something outside the
    /// database can refuse a request with a lower one than it has seen, and so the late request of a holder that has died.
    pub fn fence(&self) -> u64 {
        self.ticket
    }

    /// Has its drop wait for the release, though it came from a future. For this project's bindings.
    #[doc(hidden)]
    pub fn blocking(mut self) -> Self {
        self.release = Release::Blocking;
        self
    }

    /// Leaves the release to another thread. For this project's bindings.
    #[doc(hidden)]
    pub fn release_in_background(mut self) {
        self.release = Release::InBackground;
    }

    /// Releases the lock. Dropping the guard of an [`acquire_async`](Lock::acquire_async) does so too, and never blocks,
    /// but may leave it held for a moment longer.
    #[cfg(feature = "async")]
    pub fn release_async(mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.release = Release::Promptly;
        async move {
            let (lock, ticket) = (self.lock.clone(), self.ticket);
            if !self.generation.is_inherited() {
                crate::futures::call(self.lock.db(), move || lock.line().leave(ticket)).await?;
            }
            self.release = Release::Done;
            drop(self);
            Ok(())
        }
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        if self.generation.is_inherited()
            || self.release == Release::Blocking && self.lock.line().leave(self.ticket).is_ok()
        {
            return;
        }
        let (prefix, limit, ticket) = (Arc::clone(&self.lock.prefix), self.lock.limit, self.ticket);
        let leave = move |db: &Db| {
            Line { rows: &Table::new(db, Kind::Locks, ""), prefix: &prefix, limit }.leave(ticket)
        };
        let db = self.lock.rows.db();
        match self.release {
            Release::Promptly => db.do_promptly(leave),
            // A blocking one has failed, as it does inside `transact`, or after a timeout.
            Release::Blocking | Release::InBackground => {
                db.engine().into_iter().for_each(|engine| engine.chores.add(leave.clone()))
            }
            #[cfg(feature = "async")]
            Release::Done => {}
        }
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard").field("lock", &self.lock).field("fence", &self.ticket).finish()
    }
}
