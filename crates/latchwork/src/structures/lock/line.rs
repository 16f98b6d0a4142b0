//! The line of one lock: a row for each who holds or awaits it, in order of arrival. The first `limit` hold it.
//!
//! ```text
//! group u8, the name's length u8, the name, ticket u64  ->  Place
//! ff                                                    ->  the ceiling u64
//! ```
//!
//! Rules:
//! 1. Rows come and go under one latch, and tickets are given out under it. So nobody joins a line ahead of a holder.
//! 2. A ticket is its holder's fencing number. Each is below a ceiling that is on disk before the ticket is used, and a
//!    new region begins at that ceiling. It also begins at no less than the microseconds since 1970, so that numbers go
//!    on growing in a database that is restored from an old copy.
//! 3. Whoever removes a holder wakes the one who moves up, and owes that wake-up from before its commit. So if it dies,
//!    the next to leave or to revise wakes all. Waiters keep the alarm set, for deaths.
//! 4. The locks of one *group* share a signal, and are revised together.

use std::hash::Hasher;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::os::kill_point;
use crate::os::sync::shared_now;
use crate::shm::Owner;
use crate::store::signal::{LOOK_EVERY, Signal};
use crate::store::structure_state::Words;
use crate::store::{CEILING, commit};
use crate::structures::rows::{commit_under, damaged, glance, latch, parse, serially};
use crate::tree::features::STRUCTURES;
use crate::{Durability, Error, Result, Snapshot, Table, Transaction};

const GROUPS: u64 = 64;
/// One sync is made for as many tickets as the region has given, within these bounds. So the ceiling stays behind the clock.
const LEAST_TICKETS_PER_CEILING: u64 = 1 << 7;
const MOST_TICKETS_PER_CEILING: u64 = 1 << 20;
/// Between the topics of two groups, so that their signals do not fill one stretch of the table.
const TOPIC_STRIDE: u64 = 16;
const NANOS_PER_MICRO: u64 = 1000;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Place {
    pub owner: Owner,
    pub limit: U32,
}

/// One row.
pub struct Member {
    /// What all the keys of its line begin with.
    pub line: Vec<u8>,
    pub ticket: u64,
    pub place: Place,
}

impl Member {
    fn key(&self) -> Vec<u8> {
        [&self.line[..], &self.ticket.to_be_bytes()].concat()
    }

    pub fn name(&self) -> &[u8] {
        self.line.get(2..).unwrap_or_default()
    }
}

/// The rows whose keys begin with `prefix`.
pub fn members(
    snapshot: &Snapshot,
    rows: &Table,
    prefix: &[u8],
) -> impl Iterator<Item = Result<Member>> + use<> {
    let (entries, rows) = (snapshot.prefix(rows, prefix), rows.clone());
    entries.filter(|entry| !matches!(entry, Ok((key, _)) if key == CEILING)).map(move |entry| {
        let (key, place) = entry?;
        let (line, ticket) =
            key.split_last_chunk().ok_or_else(|| damaged(&rows, "has a key that is too short"))?;
        Ok(Member { line: line.into(), ticket: u64::from_be_bytes(*ticket), place: parse(&rows, &place)? })
    })
}

/// What the keys of the line for `name`, of at most 255 bytes, begin with.
pub fn prefix_of(name: &[u8]) -> Vec<u8> {
    let mut hasher = siphasher::sip::SipHasher13::new();
    hasher.write(name);
    let len = u8::try_from(name.len()).expect("a lock's name has been checked");
    [&[(hasher.finish() % GROUPS) as u8, len], name].concat()
}

/// Looks on behalf of those who sleep on the `topic` of a group, and returns when to look again.
pub fn attend(rows: &Table, topic: u64) -> Result<Option<u64>> {
    let group = Line { rows, prefix: &[((topic - rows.id()) / TOPIC_STRIDE) as u8], limit: 1 };
    group.revise_group_if_due()?;
    // Before the wake-up is seen to be paid: who is not waiting by now has been woken, or is owed that.
    let is_awaited = group.has_waiters()?;
    group.pay_owed_wake_up()?;
    Ok(is_awaited.then(|| shared_now() + LOOK_EVERY))
}

enum Wake {
    Nobody,
    Ticket(u64),
    All,
}

#[derive(Clone, Copy)]
pub struct Line<'l> {
    pub rows: &'l Table,
    pub prefix: &'l [u8],
    pub limit: u32,
}

impl<'l> Line<'l> {
    pub fn topic(self) -> u64 {
        self.rows.id() + TOPIC_STRIDE * u64::from(self.prefix[0])
    }

    fn signal(self) -> Result<&'l Signal> {
        Ok(self.rows.db().engine()?.watches.claim(self.topic()))
    }

    fn key(self, ticket: u64) -> Vec<u8> {
        [self.prefix, &ticket.to_be_bytes()].concat()
    }

    fn first(self, snapshot: &Snapshot, count: u32) -> Result<Vec<Member>> {
        members(snapshot, self.rows, self.prefix).take(count as usize).collect()
    }

    /// Joins the line, and says whether that is as a holder. Whenever `ticket` is set, the caller must [`leave`](Self::leave).
    pub fn join(self, ticket: &mut Option<u64>) -> Result<bool> {
        let (rows, engine) = (self.rows, self.rows.db().engine()?);
        commit::admit(engine)?.pages().enable_features(STRUCTURES)?;
        let place = Place { owner: Owner::current(&engine.region)?, limit: self.limit.into() };
        let (is_holder, ended) = serially(rows, |transaction| {
            let mut holders = self.first(transaction.snapshot(), self.limit)?;
            if holders.first().is_some_and(|first| first.place.limit != self.limit) {
                for other in members(transaction.snapshot(), rows, self.prefix) {
                    let other = other?;
                    if !other.place.owner.is_dead(&engine.region) {
                        return Err(self.other_limit(&other));
                    }
                    transaction.delete(rows, other.key())?;
                }
                holders.clear();
            }
            // Reading this waits, after the commit, until it is on disk.
            let ceiling =
                transaction.get(rows, CEILING)?.map_or(Ok(U64::ZERO), |bytes| parse(rows, &bytes))?.get();
            // Relaxed: the latch orders it.
            let Words { next_ticket, first_ticket, .. } = &*engine.structures.words;
            let mut ours = next_ticket.load(Relaxed);
            if ours == 0 {
                ours = ceiling.max(transaction.snapshot().time().0 / NANOS_PER_MICRO);
                first_ticket.store(ours, Relaxed);
            }
            next_ticket.store(ours + 1, Relaxed);
            if ours >= ceiling {
                let step = (ours - first_ticket.load(Relaxed))
                    .clamp(LEAST_TICKETS_PER_CEILING, MOST_TICKETS_PER_CEILING);
                transaction.put(rows, CEILING, (ours + step).to_le_bytes())?;
                transaction.set_durability(Durability::Durable);
            }
            *ticket = Some(ours);
            transaction.put(rows, self.key(ours), place.as_bytes())?;
            transaction.skip_validation();
            Ok(holders.len() < self.limit as usize)
        })?;
        ended.wait(engine).map(|()| is_holder)
    }

    fn other_limit(self, other: &Member) -> Error {
        let (name, theirs, ours) = (String::from_utf8_lossy(other.name()), other.place.limit, self.limit);
        let reason = format!(
            "{name:?} is in use with a limit of {theirs} holders, not {ours}; give the same limit, or another name"
        );
        Error::invalid(self.rows.db().path(), reason)
    }

    pub fn is_held_by(self, ticket: u64) -> Result<bool> {
        Ok(self.first(&glance(self.rows.db())?, self.limit)?.iter().any(|holder| holder.ticket == ticket))
    }

    /// It may be repeated.
    pub fn leave(self, ticket: u64) -> Result<()> {
        self.hand_over(|transaction| {
            let mut first = self.first(transaction.snapshot(), self.limit + 1)?;
            let next = (first.len() > self.limit as usize).then(|| first.pop()).flatten();
            transaction.delete(self.rows, self.key(ticket))?;
            let was_holder = first.iter().any(|holder| holder.ticket == ticket);
            Ok(next.filter(|_| was_holder).map_or(Wake::Nobody, |next| Wake::Ticket(next.ticket)))
        })
    }

    /// Commits `work`, and wakes whom that says, by rule 3.
    fn hand_over(self, work: impl FnMut(&mut Transaction) -> Result<Wake>) -> Result<()> {
        let (signal, held) = (self.signal()?, latch(self.rows)?);
        let was_owed = signal.owe_wake_up(true);
        let (wake, ended) = commit_under(&held, self.rows, work)?;
        kill_point!("lock.left");
        match if was_owed { Wake::All } else { wake } {
            Wake::Nobody => {}
            Wake::Ticket(ticket) => signal.notify_channel(ticket),
            Wake::All => signal.notify_all(),
        }
        signal.owe_wake_up(false);
        drop(held);
        ended.without_waiting(self.rows.db().engine()?)
    }

    /// Whether any line whose keys begin with the prefix is longer than its limit.
    fn has_waiters(self) -> Result<bool> {
        let (mut line, mut length) = (Vec::new(), 0);
        for member in members(&glance(self.rows.db())?, self.rows, self.prefix) {
            let member = member?;
            length = if member.line == line { length + 1 } else { 1 };
            if length > member.place.limit.get() {
                return Ok(true);
            }
            line = member.line;
        }
        Ok(false)
    }

    pub fn revise_group_if_due(self) -> Result<()> {
        // Arrivals put the alarm off, so each revision does all that `attend` would.
        self.signal()?.revise_if_due(|| {
            self.remove_dead_holders(&self.prefix[..1])?;
            self.pay_owed_wake_up()
        })
    }

    fn pay_owed_wake_up(self) -> Result<()> {
        if self.signal()?.owes_wake_up() { self.hand_over(|_| Ok(Wake::Nobody)) } else { Ok(()) }
    }

    pub fn revise(self) -> Result<()> {
        self.remove_dead_holders(self.prefix)
    }

    /// In each line whose keys begin with `prefix`, removes the dead until live ones hold the lock.
    fn remove_dead_holders(self, prefix: &[u8]) -> Result<()> {
        let (region, mut dead) = (&self.rows.db().engine()?.region, Vec::new());
        let (mut line, mut holders) = (Vec::new(), 0);
        for member in members(&glance(self.rows.db())?, self.rows, prefix) {
            let member = member?;
            if member.line != line {
                (line, holders) = (member.line.clone(), 0);
            }
            if holders < member.place.limit.get() {
                if member.place.owner.is_dead(region) {
                    dead.push(member.key());
                } else {
                    holders += 1;
                }
            }
        }
        if !dead.is_empty() {
            self.hand_over(|transaction| {
                dead.iter().try_for_each(|key| transaction.delete(self.rows, key)).map(|()| Wake::All)
            })?;
        }
        Ok(())
    }
}
