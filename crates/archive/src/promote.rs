//! Making a replica the writer. It can be cut short at any step, and run again.
//!
//! 1. Have the follower stand aside, and catch up.
//! 2. Fence the archive's writer, with the first run of a new timeline.
//! 3. Catch up to that fence. The replica now has every commit that was ever archived in its timeline.
//! 4. Open it to writers.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use latchwork::Options;
use latchwork::replication::{self, Mark, Replica};

use crate::chain::Cursor;
use crate::fence::{Race, Tip};
use crate::object::Lineage;
use crate::replica::{FileLock, Follower, Memo};
use crate::store::Store;
use crate::{Error, Moment, Operator, Result, moment};

const PATIENCE_IF_FORCED: Duration = Duration::from_secs(5);

/// Returns the last commit that it has of the old writer's. If `is_forced`, it goes on whatever the archive does.
pub fn promote(
    destination: &Path,
    is_forced: bool,
    options: &Options,
    operator: Arc<dyn Operator>,
) -> Result<Moment> {
    let mut replica = Replica::open(destination, options.clone())?;
    let no_replica =
        || Error::Refused(format!("{}: is not a replica; it can be written as it is", destination.display()));
    Memo::of(&mut replica)?.ok_or_else(no_replica)?;
    let (promotion, work) = (FileLock::for_promotion(destination)?, FileLock::for_work(destination)?);
    promotion.take(&*operator, "another promotion to end")?;
    work.take(&*operator, "the follower to stand aside")?;
    let stored = Memo::of(&mut replica)?.ok_or_else(no_replica)?;
    match take_over(&mut replica, stored, is_forced, &operator) {
        Ok(()) => {}
        Err(error @ (Error::Stopped | Error::Database(_))) => return Err(error),
        Err(error) if is_forced => {
            operator.remark(&format!("{error}; promoting it all the same, so stop the old archiver yourself"))
        }
        Err(error) => {
            return Err(Error::Refused(format!("{error}; or give --force to promote the replica as it is")));
        }
    }
    let (_, cursor) = Memo::of(&mut replica)?.ok_or_else(no_replica)?;
    replica.promote()?;
    replica.close()?;
    Ok(cursor.moment())
}

/// Steps 1 to 3.
fn take_over(
    replica: &mut Replica,
    stored: (Memo, Cursor),
    is_forced: bool,
    operator: &Arc<dyn Operator>,
) -> Result<()> {
    let (mut store, database) =
        (Store::open(&stored.0.url, false, operator)?, replication::identity(replica.db()));
    if is_forced {
        store.patience = PATIENCE_IF_FORCED;
    }
    let mut follower = Follower::new(&store, replica, stored)?;
    match follower.catch_up() {
        // The fence is still worth having, and step 3 reports this.
        Err(Error::Broken { .. }) if is_forced => {}
        other => drop(other?),
    }
    store.expect_one_winner()?;
    let (cursor, mut tip) = (follower.chain.cursor, Tip::find(&store, follower.chain.cursor.number)?);
    let mut race = Race::default();
    // A copy of this replica has its identity too, but once that has an archiver, it has a token.
    while (tip.head.lineage.database, tip.head.lineage.token) != (database, 0) {
        let theirs = tip.head.lineage;
        if theirs.archive != cursor.lineage.archive {
            return Err(store
                .refused("is no longer the archive that this replica follows; check what has become of it"));
        } else if theirs.database != cursor.lineage.database {
            return Err(store.refused(
                "another database has taken over, and has no base there yet; archive that one, and follow it",
            ));
        } else if theirs != cursor.lineage && !is_forced {
            return Err(store.refused(
                "a new timeline has begun, whose commits would be lost; wait until its base is finished",
            ));
        }
        let lineage = Lineage { database, history: 0, timeline: tip.head.number + 1, token: 0, ..theirs };
        tip.try_fence(&store, lineage, Mark { offset: 0, time: moment::now() }, &mut race)?;
    }
    follower.catch_up()?;
    if follower.chain.cursor.number != tip.head.number {
        store.remark("the old writer had begun a timeline with no base yet, so its commits there are lost");
    }
    Ok(())
}
