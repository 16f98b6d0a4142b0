//! Closing a database: stop the threads, sync, hand over, and as the last process put the files in order.

use super::engine::Engine;
use super::options::Options;
use crate::tree::Access;
use crate::{Result, shm};

pub fn close(engine: &Engine) -> Result<()> {
    if !engine.region.is_attached() {
        return Ok(());
    }
    engine.workers().into_iter().for_each(|worker| worker.stop());
    engine.chores.finish();
    if engine.sentinel.is_some() {
        // Its changes would only go to memory.
        return shm::leave::<Options>(&engine.region, || Ok(()));
    }
    let synced = sync_if_writer(engine);
    engine.upkeep.hand_over();
    let left =
        shm::leave::<Options>(&engine.region, || engine.with_spare_access(|access| finish(engine, access)));
    synced.and(left)
}

/// Through the flusher, so that others' `Relaxed` commits stop relying on the timer that has ended.
fn sync_if_writer(engine: &Engine) -> Result<()> {
    if engine.options.read_only {
        return Ok(());
    }
    engine.with_spare_access(|access| engine.flusher.sync_now(access.client))
}

/// The last process takes a checkpoint and marks the log closed, so that the next open is quick.
fn finish(engine: &Engine, access: Access<'_>) -> Result<()> {
    engine.upkeep.reclaimer.finish(access)?;
    engine.tree.log.close(access.client)
}
