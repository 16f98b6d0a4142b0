//! Beginning a term: deciding whether this database goes on from the archive's last run, and fencing the last writer.
//!
//! Rules:
//! 1. A timeline goes on only if its last commit is found in this database's history, with the same time. So a copy of the
//!    database that has gone its own way never adds to it.
//! 2. If the history that is needed has gone, a new timeline begins, and the old stays recoverable. Unasked, only the
//!    database that wrote the last run does that: it has the timeline's token, and has acknowledged that run.
//! 3. Nobody is fenced by a database that is then refused.

use std::time::Duration;

use latchwork::changes::FeedOptions;
use latchwork::replication::{self, Mark, RawFeed, Step};
use latchwork::{Db, LockGuard};

use super::Settings;
use crate::fence::{Race, Tip};
use crate::object::Lineage;
use crate::runs::Listing;
use crate::store::Store;
use crate::{Error, Result, moment, random};

const LONGEST_NAME: usize = 255;
/// An archiver that has just been killed may take so long to be gone.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(2);
const LOOK_AT_UNDECIDED_EVERY: Duration = Duration::from_millis(10);

/// The right to archive one database to one URL.
pub struct Consumer<'c> {
    db: &'c Db,
    settings: &'c Settings,
    name: String,
    _alone: LockGuard,
}

/// How the database stands to the archive's last run.
enum Relation {
    /// The feed has read up to that run.
    Continues(Box<RawFeed>),
    /// With what the operator should know of the new timeline.
    Begins(Option<&'static str>),
    Foreign(&'static str),
}

fn name_for(url: &str) -> String {
    let mut name = format!("archive {url}");
    if name.len() > LONGEST_NAME {
        let hash = format!("...{:08x}", crc_fast::crc32_iscsi(url.as_bytes()));
        // A URL is ASCII.
        name.truncate(LONGEST_NAME - hash.len());
        name += &hash;
    }
    name
}

impl<'c> Consumer<'c> {
    pub fn claim(db: &'c Db, store: &Store, settings: &'c Settings) -> Result<Self> {
        let name = name_for(store.url());
        let lock = db.lock(&name)?;
        let Some(_alone) = lock.acquire_for(WAIT_FOR_LOCK)? else {
            let holder = lock.stats()?.and_then(|stats| stats.holders.first().copied());
            let who = holder.map_or("another process".into(), |pid| format!("process {pid}"));
            return Err(store.refused(format_args!(
                "{who} is archiving {} here already; stop it first",
                db.path().display()
            )));
        };
        Ok(Self { db, settings, name, _alone })
    }

    /// Returns the feed of what is yet to be shipped, and the term's fence.
    /// `own_run` is the checksum of the last that this process wrote.
    pub fn begin_term(&self, store: &Store, own_run: Option<u64>) -> Result<(RawFeed, Tip)> {
        let mut tip = match Tip::find(store, 0) {
            Err(Error::Broken { fault, .. }) if !self.settings.takes_over => {
                let remedy = "put it back, or give --take-over to begin a new timeline after it";
                return Err(Error::Refused(format!("{fault}; {remedy}")));
            }
            Err(Error::Broken { .. }) => unreadable_tip(store)?,
            other => other?,
        };
        let mut race = Race::default();
        loop {
            let (feed, lineage, mark, remark) = match self.relation_to(store, &tip, own_run)? {
                Relation::Continues(feed) => (*feed, tip.head.lineage, tip.head.mark(), None),
                Relation::Foreign(reason) if !self.settings.takes_over => {
                    let remedy =
                        "use another URL, or give --take-over to fence that one and begin a new timeline";
                    return Err(store.refused(format_args!("{reason}; {remedy}")));
                }
                Relation::Foreign(reason) => self.begin_timeline(&tip, false, Some(reason))?,
                Relation::Begins(remark) => self.begin_timeline(&tip, true, remark)?,
            };
            if tip.try_fence(store, lineage, mark, &mut race)? {
                remark.inspect(|remark| {
                    store.remark(format_args!("{remark}; a new timeline begins, and needs a new base"))
                });
                return Ok((feed, tip));
            }
        }
    }

    fn options(&self) -> FeedOptions {
        self.settings
            .max_bytes
            .into_iter()
            .fold(self.db.changes().consumer(&self.name), FeedOptions::max_bytes)
    }

    fn begin_timeline(
        &self,
        tip: &Tip,
        keeps_token: bool,
        remark: Option<&'static str>,
    ) -> Result<(RawFeed, Lineage, Mark, Option<&'static str>)> {
        let feed = self.options().restarting(keeps_token && !tip.is_of_empty()).open_raw()?;
        let lineage = Lineage {
            archive: if tip.is_of_empty() { random() } else { tip.head.lineage.archive },
            database: replication::identity(self.db),
            history: feed.acknowledged().history(),
            timeline: tip.head.number + 1,
            token: feed.token(),
        };
        let mark = Mark { offset: feed.acknowledged().offset(), time: moment::now() };
        Ok((feed, lineage, mark, remark))
    }

    fn relation_to(&self, store: &Store, tip: &Tip, own_run: Option<u64>) -> Result<Relation> {
        let (lineage, last) = (tip.head.lineage, tip.head.mark());
        if tip.is_of_empty() {
            return Ok(Relation::Begins(None));
        } else if lineage.database != replication::identity(self.db) {
            return Ok(Relation::Foreign(
                "it is the archive of another database, or of a replica that was promoted",
            ));
        } else if last.offset > replication::log_end(self.db)? {
            return Ok(Relation::Foreign(DIVERGED));
        } else if lineage.token == 0 {
            // The fence of our own promotion.
            return Ok(Relation::Begins(None));
        }
        let acknowledged = match replication::standing_of(self.db, &self.name)? {
            Some((token, acknowledged)) if token == lineage.token => acknowledged,
            _ => return Ok(Relation::Foreign(NOT_KEPT)),
        };
        if acknowledged > last.offset {
            return Ok(Relation::Begins(Some(GAP)));
        }
        match self.read_up_to(store, acknowledged, last) {
            Err(Error::Database(latchwork::Error::FellBehind { .. })) => {
                let is_ours = acknowledged == last.offset || own_run == Some(tip.checksum);
                Ok(if is_ours { Relation::Begins(Some(FELL_BEHIND)) } else { Relation::Foreign(NOT_KEPT) })
            }
            other => other,
        }
    }

    /// Rule 1.
    fn read_up_to(&self, store: &Store, acknowledged: u64, last: Mark) -> Result<Relation> {
        let mut feed = self.options().open_raw()?;
        feed.refresh()?;
        let mut has_last = acknowledged == last.offset;
        while !has_last {
            match feed.next_commit()? {
                Step::Commit(mark) if mark.offset < last.offset => {}
                Step::Commit(mark) if mark == last => has_last = true,
                Step::Undecided => store.sleep(LOOK_AT_UNDECIDED_EVERY)?,
                Step::Commit(_) | Step::End => return Ok(Relation::Foreign(DIVERGED)),
            }
        }
        if acknowledged < last.offset {
            feed.acknowledge(last.offset, last.offset)?;
        }
        Ok(Relation::Continues(Box::new(feed)))
    }
}

/// Stands for a last run that cannot be read, and so is of no known database.
fn unreadable_tip(store: &Store) -> Result<Tip> {
    let mut tip = Tip::default();
    tip.head.number = Listing::from(store, 0)?.last();
    tip.head.lineage.archive =
        crate::bases::Bases::from(store, 0)?.heads.last().map_or_else(random, |base| base.lineage.archive);
    Ok(tip)
}

const DIVERGED: &str =
    "it has commits that this database lacks, so this one is a copy, or has been rolled back";
const NOT_KEPT: &str =
    "this database has no record of writing its last run, so it may be a copy, or its consumer was dropped";
const GAP: &str = "the archive lacks commits that the database no longer keeps";
const FELL_BEHIND: &str =
    "the archiver fell behind by more than --max-bytes, so some moments cannot be recovered";
