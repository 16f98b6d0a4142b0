//! Seeing inside a queue: its counts, its failed jobs, and whether its rows agree.

use std::time::Duration;

use super::rows::{BODIES, CLAIMED, Claim, DELAYED, FAILED, Key, READY, Ticket, body_key, failed_key, id_in};
use super::{Queue, claiming};
use crate::shm::Region;
use crate::store::clock::time_between;
use crate::structures::rows::{damaged, ensure, glance, parse};
use crate::tree::Deadline;
use crate::{Error, Result, Snapshot, Table};

/// How many jobs a [`Queue`] has. One whose delay or claim has ended counts as what the next claim will find it to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// Those that could be claimed now.
    pub ready: u64,
    /// Those whose delay has yet to end.
    pub delayed: u64,
    /// Those that consumers hold.
    pub claimed: u64,
    /// Those that have had all their attempts.
    pub failed: u64,
    /// How long ago the oldest of the ready jobs first became ready.
    pub oldest: Option<Duration>,
}

/// A job that has had all its attempts. See [`Queue::failed`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedJob {
    /// What its push returned.
    pub id: u64,
    /// What was pushed.
    pub value: Vec<u8>,
    /// How often it was claimed.
    pub attempts: u32,
}

/// Where a job stands, by its row.
enum Standing {
    Ready(Ticket),
    Delayed(Ticket),
    /// With the end of its lease.
    Claimed(Claim, Deadline),
    Failed(Ticket),
}

impl Standing {
    fn ticket(&self) -> &Ticket {
        match self {
            Self::Ready(ticket) | Self::Delayed(ticket) | Self::Failed(ticket) => ticket,
            Self::Claimed(claim, _) => &claim.ticket,
        }
    }

    /// What the next claim would find it to be.
    fn revised(self, region: &Region, now: Deadline) -> Self {
        match self {
            Self::Delayed(ticket) if ticket.order <= now.0 => Self::Ready(ticket),
            Self::Claimed(claim, lease_end) if lease_end <= now || claim.owner.is_dead(region) => {
                if claim.was_last_attempt() { Self::Failed(claim.ticket) } else { Self::Ready(claim.ticket) }
            }
            unchanged => unchanged,
        }
    }

    fn key(&self) -> Key {
        match self {
            Self::Ready(ticket) => ticket.ready_key(),
            Self::Delayed(ticket) => ticket.delayed_key(),
            Self::Claimed(claim, _) => claim.key(),
            Self::Failed(ticket) => failed_key(ticket.id.get()),
        }
    }
}

fn each_job(
    snapshot: &Snapshot,
    rows: &Table,
    mut visit: impl FnMut(&[u8], Standing) -> Result<()>,
) -> Result<()> {
    for state in [CLAIMED, DELAYED, FAILED, READY] {
        let mut entries = snapshot.prefix(rows, state);
        while let Some((key, value, deadline)) = entries.next_with_deadline()? {
            let standing = match state {
                CLAIMED => Standing::Claimed(parse(rows, value)?, deadline),
                DELAYED => Standing::Delayed(parse(rows, value)?),
                FAILED => Standing::Failed(parse(rows, value)?),
                _ => Standing::Ready(parse(rows, value)?),
            };
            visit(key, standing)?;
        }
    }
    Ok(())
}

pub fn stats(rows: &Table) -> Result<QueueStats> {
    let (snapshot, region, mut stats) =
        (glance(rows.db())?, &rows.db().engine()?.region, QueueStats::default());
    let now = snapshot.time();
    each_job(&snapshot, rows, |_, standing| {
        match standing.revised(region, now) {
            Standing::Delayed(_) => stats.delayed += 1,
            Standing::Claimed(..) => stats.claimed += 1,
            Standing::Failed(_) => stats.failed += 1,
            Standing::Ready(ticket) => {
                stats.ready += 1;
                stats.oldest = stats.oldest.max(Some(time_between(Deadline(ticket.order.get()), now)));
            }
        }
        Ok(())
    })?;
    Ok(stats)
}

pub fn ready_values(rows: &Table, limit: usize) -> Result<Vec<Vec<u8>>> {
    let (snapshot, region, mut ready) = (rows.db().snapshot()?, &rows.db().engine()?.region, Vec::new());
    each_job(&snapshot, rows, |_, standing| {
        if let Standing::Ready(ticket) = standing.revised(region, snapshot.time()) {
            ready.push(ticket);
        }
        Ok(())
    })?;
    ready.sort_by_cached_key(Ticket::ready_key);
    let value = |ticket: &Ticket| {
        snapshot.get(rows, body_key(ticket.id.get()))?.ok_or_else(|| damaged(rows, "has a job with no body"))
    };
    ready.iter().take(limit).map(value).collect()
}

pub fn failed(queue: &Queue) -> Result<impl Iterator<Item = Result<FailedJob>> + Send + Sync + use<>> {
    let (rows, engine) = (queue.rows.clone(), queue.rows.db().engine()?);
    if engine.expect_writable().is_ok() {
        // There may be no consumer left to notice that a last attempt has ended.
        claiming::revise(engine, &rows)?;
    }
    let snapshot = rows.db().snapshot()?;
    Ok(snapshot.prefix(&rows, FAILED).map(move |entry| {
        let Ticket { id, attempts, .. } = parse(&rows, &entry?.1)?;
        let value = match snapshot.get(&rows, body_key(id.get())) {
            Ok(Some(value)) => value,
            Ok(None) | Err(Error::Damaged { .. }) => {
                return Err(damaged(
                    &rows,
                    &format!("has a failed job, {id}, whose value cannot be read; discard it"),
                ));
            }
            Err(error) => return Err(error),
        };
        Ok(FailedJob { id: id.get(), value, attempts: attempts.get() })
    }))
}

/// Fails unless each job has a body and stands in one place, which its key names rightly.
pub fn check(snapshot: &Snapshot, rows: &Table) -> Result<()> {
    let mut ids = Vec::new();
    each_job(snapshot, rows, |key, standing| {
        ids.push(standing.ticket().id.get());
        ensure(rows, key == &standing.key()[..], "has a job under the wrong key")
    })?;
    ids.sort_unstable();
    let (mut bodies, mut ids) = (snapshot.prefix(rows, BODIES), ids.into_iter());
    while let Some((key, _)) = bodies.next_key()? {
        let is_expected = id_in(key).is_some_and(|id| ids.next() == Some(id));
        ensure(rows, is_expected, "has a job that stands nowhere, or twice, or has no body")?;
    }
    ensure(rows, ids.next().is_none(), "has a job that stands twice, or has no body")
}
