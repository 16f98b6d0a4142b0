//! The archiver: shipping commits as runs, and having bases taken and the archive tidied meanwhile.
//!
//! Rules:
//! 1. A commit is acknowledged to the database only once its run is in the store. So a kill loses nothing.
//! 2. A base's manifest is written only once every commit in the base has been shipped. So a base holds nothing that
//!    the runs do not, even if its writer is then fenced.
//! 3. A base's offset is that of the last commit in it. The log past that commit is this database's alone, and a copy
//!    that takes its place may have commits there.
//! 4. With nothing to ship, it makes no request.

mod background;
mod start;
mod tidy;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use latchwork::Db;
use latchwork::replication::{Base, Mark, RawFeed, Step};

use self::background::Background;
use self::start::Consumer;
use self::tidy::{MERGE_EVERY, Tidy};
use crate::bases::Bases;
use crate::fence::Tip;
use crate::moment::age_of;
use crate::object::{Head, Kind, Object};
use crate::runs::Frames;
use crate::store::Store;
use crate::{Error, Operator, Result, blob, names};

const ASK_TO_STOP_EVERY: Duration = Duration::from_millis(100);
const LOOK_AT_UNFINISHED_EVERY: Duration = Duration::from_millis(10);
/// A run is shipped once it has so many bytes of commits. A commit of more goes in parts.
const RUN_SIZE: usize = 4 << 20;
/// After a signal, it goes on for so long to ship what is left.
const GRACE: Duration = Duration::from_secs(5);
/// A base is also due once the runs since the last are larger than that, and than this.
const LEAST_BYTES_BETWEEN_BASES: u64 = 1 << 30;
/// Its snapshot keeps old versions in the database, so a base does not wait out a long outage.
const LONGEST_STALL_OF_BASE: Duration = Duration::from_secs(120);
/// Retention is applied at least so often while commits come, and four times in each of its periods.
const RETAIN_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct Settings {
    pub ship_every: Duration,
    /// Any moment within so long can be recovered.
    pub retention: Duration,
    pub base_every: Duration,
    /// How much history the database keeps through an outage.
    pub max_bytes: Option<u64>,
    /// Whether it may begin a new timeline in the archive of another database.
    pub takes_over: bool,
    /// Whether it ends once all so far can be recovered.
    pub is_once: bool,
}

/// Archives `db` until the operator wants it to stop.
pub fn archive(db: &Db, url: &str, settings: &Settings, operator: Arc<dyn Operator>) -> Result<()> {
    let mut store = Store::open(url, true, &operator)?;
    if !settings.is_once {
        store.patience = Duration::MAX;
    }
    let consumer = Consumer::claim(db, &store, settings)?;
    store.expect_one_winner()?;
    let mut own_run = None;
    loop {
        let (feed, tip) = consumer.begin_term(&store, own_run)?;
        store.outlasts_refusals = !settings.is_once;
        let (asked, asked_at) = (Arc::clone(&operator), OnceLock::new());
        let graceful = store.stopping_when(move || {
            asked.wants_stop() && asked_at.get_or_init(Instant::now).elapsed() > GRACE
        });
        let mut term = Term::new(db, graceful, settings, feed, tip)?;
        match term.run() {
            Err(Error::Database(latchwork::Error::FellBehind { .. })) => own_run = Some(term.tip.checksum),
            ended => return ended,
        }
    }
}

/// One writer's time, from its fence on.
struct Term<'t> {
    db: &'t Db,
    store: Store,
    settings: &'t Settings,
    feed: RawFeed,
    fence: u64,
    tip: Tip,
    /// The commits that are yet to be shipped, and the entries of the one that is being read.
    frames: Frames,
    entries: Vec<u8>,
    /// The newest of this timeline, unless it cannot be relied on; and how much has been shipped since.
    base: Option<Head>,
    bytes_since_base: u64,
    /// A base's parts that are being written, and then the head that awaits rule 2.
    taking: Background<Head>,
    taken: Option<Head>,
    /// The offset of its snapshot, and that of the last commit so far that is no later.
    snapshot_at: u64,
    last_in_snapshot: u64,
    /// It returns the base that it has found fault with, if any.
    tidying: Background<Option<Head>>,
    /// The last run at the last merge; and when retention was last applied, unless that is due now.
    merged_at: u64,
    retained_at: Option<Instant>,
}

impl<'t> Term<'t> {
    fn new(db: &'t Db, store: Store, settings: &'t Settings, feed: RawFeed, tip: Tip) -> Result<Self> {
        let mut heads = Bases::from(&store, tip.head.lineage.timeline)?.heads;
        let base = heads.pop().filter(|base| base.lineage == tip.head.lineage);
        let (frames, entries, taking, tidying) = Default::default();
        let fence = tip.head.number;
        Ok(Self {
            db,
            store,
            settings,
            feed,
            fence,
            tip,
            frames,
            entries,
            base,
            bytes_since_base: 0,
            taking,
            taken: None,
            snapshot_at: 0,
            last_in_snapshot: 0,
            tidying,
            merged_at: fence,
            retained_at: None,
        })
    }

    fn run(&mut self) -> Result<()> {
        // A signal, or being run once, asks for all that was committed by then.
        let mut last_owed =
            self.settings.is_once.then(|| latchwork::replication::log_end(self.db)).transpose()?;
        let mut is_first = true;
        loop {
            let (began, before, wants_stop) =
                (Instant::now(), self.tip.head.number, self.store.operator().wants_stop());
            if wants_stop && last_owed.is_none() {
                last_owed = Some(latchwork::replication::log_end(self.db)?);
            }
            self.ship_all()?;
            let has_shipped = last_owed.is_none() && self.tip.head.number > before;
            let is_owing = last_owed.is_none_or(|owed| self.feed.offset() < owed);
            self.attend_to_bases(std::mem::take(&mut is_first) || has_shipped)?;
            self.attend_to_tidying()?;
            let is_at_work = self.taking.is_running() || self.taken.is_some() || self.tidying.is_running();
            if !is_owing && (wants_stop || !is_at_work) {
                return if self.base.is_some() { Ok(()) } else { Err(self.store.refused(NO_BASE_YET)) };
            }
            let pause = if last_owed.is_some() { LOOK_AT_UNFINISHED_EVERY } else { self.settings.ship_every };
            while let Some(left) = pause.checked_sub(began.elapsed())
                && self.store.operator().wants_stop() == wants_stop
            {
                self.store.sleep(left.min(ASK_TO_STOP_EVERY))?;
            }
        }
    }

    /// Ships every commit so far, up to any large one that is undecided.
    fn ship_all(&mut self) -> Result<()> {
        self.feed.refresh()?;
        while let Step::Commit(mark) = self.feed.next_commit()? {
            if mark.offset <= self.snapshot_at {
                self.last_in_snapshot = mark.offset;
            }
            self.entries.clear();
            while self.entries.len() <= RUN_SIZE && self.feed.more(&mut self.entries)? {}
            if self.entries.len() > RUN_SIZE {
                self.ship_frames()?;
                self.ship_in_parts(mark)?;
                continue;
            }
            self.frames.push(mark, &self.entries);
            if self.frames.bytes.len() >= RUN_SIZE {
                self.ship_frames()?;
            }
        }
        self.ship_frames()?;
        if self.feed.has_passed_much() { self.acknowledge(self.feed.offset()) } else { Ok(()) }
    }

    fn ship_frames(&mut self) -> Result<()> {
        if self.frames.bytes.is_empty() {
            return Ok(());
        }
        let run = Object::new(Kind::Run, self.tip.next().at(self.frames.last), &self.frames.bytes);
        self.frames.clear();
        self.ship(&run)
    }

    fn ship_in_parts(&mut self, mark: Mark) -> Result<()> {
        let (head, more) = (self.tip.next().at(mark), &mut |out: &mut _| self.feed.more(out));
        let head = blob::write(&self.store, names::RUN_PARTS, head, &mut self.entries, more)?;
        self.ship(&Object::new(Kind::Run, head, &[]))
    }

    fn ship(&mut self, run: &Object) -> Result<()> {
        if !self.store.create(&names::runs(run.head.number, run.head.number), run.bytes.clone())? {
            return Err(self.store.refused(FENCED));
        }
        self.tip = Tip::of(run);
        self.bytes_since_base += run.bytes.len() as u64 + run.head.part_bytes;
        self.acknowledge(run.head.offset)
    }

    /// Rule 1. Nothing is left to ship before `resume`.
    fn acknowledge(&mut self, resume: u64) -> Result<()> {
        match self.feed.acknowledge(self.tip.head.offset, resume) {
            // The database's disk is full or failing, which is when the archive matters most.
            Err(error @ (latchwork::Error::Io { .. } | latchwork::Error::OutcomeUnknown { .. })) => {
                self.store
                    .remark(format_args!("cannot note in the database what has been archived: {error}"));
                Ok(())
            }
            other => Ok(other?),
        }
    }

    /// Unless it `may_renew`, it only takes a base that the timeline lacks.
    fn attend_to_bases(&mut self, may_renew: bool) -> Result<()> {
        match self.taking.take_result() {
            Err(Error::Store(failure)) if !self.settings.is_once => {
                self.store.operator().remark(&format!("{failure}; beginning the base again"));
            }
            taken => self.taken = self.taken.or(taken?),
        }
        if let Some(head) = self.taken.take_if(|_| self.snapshot_at <= self.feed.offset()) {
            let head = Head { offset: self.last_in_snapshot, ..head };
            if !self.store.create(&head.blob_id().manifest(), Object::new(Kind::Manifest, head, &[]).bytes)? {
                return Err(self.store.refused(FENCED));
            }
            self.store.remark(format_args!("took a base backup as of {}", head.moment()));
            (self.base, self.retained_at) = (Some(head), None);
        }
        let is_old = |base: Head| {
            let is_outgrown = self.bytes_since_base >= base.part_bytes.max(LEAST_BYTES_BETWEEN_BASES);
            self.tip.head.offset > base.offset
                && (age_of(base.time) >= self.settings.base_every || is_outgrown)
        };
        if self.base.is_none_or(|base| may_renew && is_old(base))
            && !self.taking.is_running()
            && self.taken.is_none()
        {
            let mut base = Base::take(self.db)?;
            let head = self.tip.next().at(base.mark());
            (self.snapshot_at, self.last_in_snapshot, self.bytes_since_base) =
                (head.offset, self.tip.head.offset, 0);
            let mut store = self.store.clone();
            store.patience = store.patience.min(LONGEST_STALL_OF_BASE);
            self.taking.start(&store, move |store| {
                blob::write(store, names::BASE_PARTS, head, &mut Vec::new(), &mut |out| base.more(out))
            })?;
        }
        Ok(())
    }

    fn attend_to_tidying(&mut self) -> Result<()> {
        if let Some(Some(faulty)) = self.tidying.take_result()? {
            self.base.take_if(|base| *base == faulty);
            return self.attend_to_bases(false);
        }
        let (last, every) = (self.tip.head.number, RETAIN_EVERY.min(self.settings.retention / 4));
        let retains = self.retained_at.is_none_or(|at| last > self.merged_at && at.elapsed() >= every);
        if (retains || last >= self.merged_at + MERGE_EVERY) && !self.tidying.is_running() {
            let tidy = Tidy {
                fence: self.fence,
                last,
                base: self.base,
                retention: retains.then_some(self.settings.retention),
            };
            self.tidying.start(&self.store, move |store| tidy.run(store))?;
            (self.merged_at, self.retained_at) =
                (last, if retains { Some(Instant::now()) } else { self.retained_at });
        }
        Ok(())
    }
}

const FENCED: &str = "this archiver has been fenced: a replica was promoted, or another archiver has started; \
                      later commits here are not archived, so move this database's writers to the new one";
const NO_BASE_YET: &str = "stopped before its base backup was finished, so the latest commits cannot be recovered yet; start it again";
