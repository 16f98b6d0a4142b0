//! How much log is kept for the consumers.
//!
//! Rules:
//! 1. It is kept from where the earliest resumes, among those that are within their limits. One that resumes before the
//!    log's start has *fallen behind*, and keeps nothing.
//! 2. The redo point is chosen before the rows are read, and the log is synced after. So a consumer that is being made
//!    loses nothing, and no power cut takes back the acknowledgement for which log was dropped.
//! 3. On a full disk the data comes first: if nothing else can be given back, all limits fall to a little.

use super::consumers::{self, Editing};
use crate::Result;
use crate::log::Lsn;
use crate::store::storage::Storage;
use crate::tree::Access;

/// Enough for a consumer that keeps up.
const KEPT_ON_A_FULL_DISK: u64 = 256 << 10;

/// Rule 1, with no limit above `most_bytes`. The result is no later than `redo`.
pub fn keep_from(access: Access<'_>, redo: Lsn, most_bytes: u64) -> Result<Lsn> {
    // After the redo point was chosen: a consumer that is not seen here begins later.
    if !access.tree.has_history() {
        return Ok(redo);
    }
    let (log, mut kept) = (&access.tree.log, redo);
    for (key, row) in consumers::all(access)? {
        let is_within_limit = log.end() - row.resume() <= row.max_bytes.get().min(most_bytes);
        if row.resume() >= log.start() && is_within_limit && !key.is_of_the_dead(&row, access.client.region) {
            kept = kept.min(row.resume());
        }
    }
    Ok(kept)
}

/// Drops the log that neither recovery nor a consumer needs, if that is at least `least_bytes`. It is for when a consumer
/// has moved on, since an idle database takes no checkpoint.
pub fn release(access: Access<'_>, least_bytes: u64, spare_bytes: u64) -> Result<()> {
    drop_unneeded(access, u64::MAX, least_bytes, spare_bytes)
}

/// Rule 3.
pub fn give_up_for_space(access: Access<'_>) -> Result<()> {
    drop_unneeded(access, KEPT_ON_A_FULL_DISK, 1, 0)?;
    access.tree.log.space().punch_dropped(access.client)
}

fn drop_unneeded(access: Access<'_>, most_bytes: u64, least_bytes: u64, spare_bytes: u64) -> Result<()> {
    let (log, redo) = (&access.tree.log, access.tree.pool.redo());
    if redo - log.start() < least_bytes {
        return Ok(());
    }
    let kept = keep_from(access, redo, most_bytes)?;
    if kept - log.start() < least_bytes {
        return Ok(());
    }
    log.flush(access.client, log.end())?;
    log.space().drop_before(access.client, kept, kept, spare_bytes)
}

/// Before a checkpoint: removes the consumers that ended with their processes, and so perhaps switches history off.
pub fn forget_the_dead(storage: &Storage, access: Access<'_>) {
    if !storage.tree.has_history() {
        return;
    }
    let removed =
        Editing::try_begin(storage, access).and_then(|editing| editing.map(|it| it.remove(None)).transpose());
    if let Err(error) = removed {
        tracing::debug!(%error, "dead consumers are left to the next checkpoint");
    }
}
