//! Seeing who holds the locks, and whether their rows agree.

use zerocopy::little_endian::U64;

use super::line::{Member, members, prefix_of};
use crate::store::CEILING;
use crate::structures::rows::{ensure, glance, parse};
use crate::{Result, Snapshot, Table};

/// A [`Lock`](super::Lock) that is held.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockStats {
    /// Its name.
    pub name: String,
    /// How many may hold it at once.
    pub limit: u32,
    /// The id of each holder's process, as its own PID namespace knows it.
    pub holders: Vec<u32>,
    /// How many wait for it.
    pub waiters: u64,
}

/// Of the locks whose keys begin with `prefix`.
pub fn stats_of(rows: &Table, prefix: &[u8]) -> Result<Vec<LockStats>> {
    let (region, mut locks) = (&rows.db().engine()?.region, Vec::<LockStats>::new());
    for member in members(&glance(rows.db())?, rows, prefix) {
        let member = member?;
        let (Ok(name), owner) = (str::from_utf8(member.name()), member.place.owner) else { continue };
        match locks.last_mut().filter(|lock| lock.name == name) {
            Some(lock) if lock.holders.len() == lock.limit as usize => {
                lock.waiters += u64::from(!owner.has_gone(region))
            }
            _ if owner.is_dead(region) => {}
            Some(lock) => lock.holders.push(owner.pid()),
            None => {
                let limit = member.place.limit.get();
                locks.push(LockStats { name: name.into(), limit, holders: vec![owner.pid()], waiters: 0 });
            }
        }
    }
    Ok(locks)
}

pub fn all_stats(rows: &Table) -> Result<Vec<LockStats>> {
    let mut locks = stats_of(rows, &[])?;
    locks.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    Ok(locks)
}

pub fn is_in_use(rows: &Table, name: &str) -> Result<bool> {
    Ok(!stats_of(rows, &prefix_of(name.as_bytes()))?.is_empty())
}

/// Fails unless each row is in the line of its name, has that line's limit, and a ticket below the ceiling.
pub fn check(snapshot: &Snapshot, rows: &Table) -> Result<()> {
    let ceiling = snapshot.get(rows, CEILING)?.map_or(Ok(U64::ZERO), |bytes| parse(rows, &bytes))?;
    let mut before = None::<Member>;
    for member in members(snapshot, rows, &[]) {
        let member = member?;
        let is_in_place = member.name().len() <= u8::MAX.into() && prefix_of(member.name()) == member.line;
        ensure(rows, is_in_place, "has a row under the wrong key")?;
        ensure(rows, member.ticket < ceiling.get(), "has a fencing number that could be given again")?;
        let agrees = before
            .is_none_or(|before| before.line != member.line || before.place.limit == member.place.limit);
        ensure(rows, agrees && member.place.limit > 0, "has no one limit")?;
        before = Some(member);
    }
    Ok(())
}
