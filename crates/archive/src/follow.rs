//! Keeping a replica: making it if need be, and then catching up again and again.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use latchwork::Options;
use latchwork::replication::Replica;

use crate::chain::{Cursor, Ending};
use crate::draft::{Draft, is_vacant};
use crate::recover::rebuild;
use crate::replica::{FileLock, Follower, Memo};
use crate::store::Store;
use crate::{At, Error, Operator, Result};

const LOOK_AT_PROMOTION_EVERY: Duration = Duration::from_millis(50);
/// A listing costs more than a read, and is only needed to notice that a run has gone.
const LIST_EVERY: Duration = Duration::from_secs(5);
/// While it cannot go on, it tries so often, and says so less often.
const RETRY_EVERY: Duration = Duration::from_secs(1);
const COMPLAIN_EVERY: Duration = Duration::from_secs(30);
/// A try may fetch much before it comes to a damaged object. So it waits so many times as long as the last took, up to a limit.
const WAIT_PER_TRY: u32 = 20;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Says why the follower is waiting, but not every time.
#[derive(Default)]
struct Complaint {
    made_at: Option<Instant>,
    retried_at: Option<Instant>,
}

impl Complaint {
    fn make_and_wait(&mut self, store: &Store, message: impl std::fmt::Display) -> Result<()> {
        if self.made_at.is_none_or(|last| last.elapsed() >= COMPLAIN_EVERY) {
            store.operator().remark(&format!("waiting: {message}"));
            self.made_at = Some(Instant::now());
        }
        let last_try = self.retried_at.map_or(Duration::ZERO, |began| began.elapsed());
        store.sleep((WAIT_PER_TRY * last_try).clamp(RETRY_EVERY, LONGEST_WAIT))?;
        self.retried_at = Some(Instant::now());
        Ok(())
    }
}

/// Looks at the archive `every` so often, until the operator wants it to stop or the replica is promoted. With no such
/// time, it ends once it has caught up.
pub fn follow(
    url: &str,
    destination: &Path,
    every: Option<Duration>,
    options: &Options,
    operator: Arc<dyn Operator>,
) -> Result<()> {
    let (mut store, is_once) = (Store::open(url, false, &operator)?, every.is_none());
    if !is_once {
        store.patience = Duration::MAX;
    }
    if is_vacant(destination) {
        create(&store, destination, is_once, options)?;
    }
    let mut replica = Replica::open(destination, options.clone())?;
    if latchwork::replication::memo(replica.db())?.is_none() {
        let reason = "is not a replica, and a database is never overwritten; name a new directory";
        return Err(Error::Refused(format!("{}: {reason}", destination.display())));
    }
    let (promotion, asked) = (Arc::new(FileLock::for_promotion(destination)?), Arc::clone(&operator));
    let watched = Arc::clone(&promotion);
    let mut yielding = store.stopping_when(move || asked.wants_stop() || watched.is_taken());
    loop {
        let work = FileLock::for_work(destination)?;
        work.take(&*operator, "another follower, or a promotion, to end")?;
        let Some(stored) = Memo::of(&mut replica)? else {
            operator.remark(&format!(
                "{}: has been promoted, so there is nothing more to follow",
                destination.display()
            ));
            break;
        };
        match keep_up(&mut yielding, &mut replica, stored, every) {
            Err(Error::Stopped) if !operator.wants_stop() => drop(work),
            ended => break ended?,
        }
        while promotion.is_taken() {
            store.sleep(LOOK_AT_PROMOTION_EVERY)?;
        }
    }
    Ok(replica.close()?)
}

/// The replica appears once it has nearly caught up.
fn create(store: &Store, destination: &Path, is_once: bool, options: &Options) -> Result<()> {
    let (draft, mut complaint) = (Draft::begin(destination)?, Complaint::default());
    loop {
        match rebuild(store, &draft, At::Latest, options) {
            Err(error @ (Error::Empty(_) | Error::Broken { .. })) if !is_once => {
                complaint.retried_at.take_if(|_| matches!(error, Error::Empty(_)));
                complaint.make_and_wait(store, error)?
            }
            // If a run is at fault, following comes to the same place, and knows what to do there.
            other => return draft.publish(other?.replica),
        }
    }
}

fn keep_up(
    store: &mut Store,
    replica: &mut Replica,
    stored: (Memo, Cursor),
    every: Option<Duration>,
) -> Result<()> {
    let is_once = every.is_none();
    // A first request, so that wrong credentials end it at once.
    store.list(crate::names::BASES, None)?;
    store.outlasts_refusals = !is_once;
    let (mut follower, mut complaint) = (Follower::new(store, replica, stored)?, Complaint::default());
    loop {
        let began = Instant::now();
        match follower.catch_up() {
            Ok(Ending::Timeline) => {
                // It has fetched little, and a promotion's first base is soon there.
                complaint.retried_at = None;
                let reason = store.refused(
                    "a new timeline has begun, and has no base yet; run `latchwork archive` on its database",
                );
                if is_once {
                    return Err(reason);
                }
                complaint.make_and_wait(store, reason)?;
            }
            Err(Error::Broken { fault, .. }) if !is_once => {
                complaint.make_and_wait(
                    store,
                    format_args!("{fault}; the replica stays as it is until there is a later base"),
                )?;
            }
            Ok(_) if !is_once => {
                if std::mem::take(&mut complaint).made_at.is_some() {
                    store.remark("following again");
                }
                follower.chain.trusts_listing_for = LIST_EVERY;
                store.sleep(every.unwrap_or_default().saturating_sub(began.elapsed()))?;
            }
            ended => return ended.map(drop),
        }
    }
}
