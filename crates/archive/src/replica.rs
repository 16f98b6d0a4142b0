//! What following and promoting share: the memo that a replica keeps, the locks on it, and catching up.
//!
//! Rules:
//! 1. Only the holder of the *work* lock writes a replica, and it reads the memo after it has taken that lock.
//! 2. A promotion first takes a second lock, which tells the follower to let go of the first.
//! 3. A replica that cannot go on by runs takes a later base, in one commit. It never goes back to an earlier one.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use latchwork::Db;
use latchwork::replication::{self, Replica};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::bases::Bases;
use crate::blob::Parts;
use crate::chain::{Chain, Cursor, Ending};
use crate::moment::{self, time_of};
use crate::names::BlobId;
use crate::object::Head;
use crate::store::Store;
use crate::{At, Error, Moment, Operator, Result, names};

const MEMO_VERSION: u64 = 1;
/// Its name makes it one of the database's own files.
const PROMOTION_LOCK: &str = "latchwork.lock.promotion";
/// A follower commits what it has after so many runs, though more are waiting.
const RUNS_AT_ONCE: u64 = 16;

/// A memo's first bytes. The archive's URL follows.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Fields {
    version: u64,
    /// When the follower last found that the archive had nothing more, or zero.
    caught_up: u64,
    cursor: Cursor,
}

pub struct Memo {
    pub url: String,
    pub caught_up: u64,
    bytes: Vec<u8>,
}

impl Memo {
    pub fn new(url: &str) -> Self {
        Self { url: url.into(), caught_up: 0, bytes: Vec::new() }
    }

    /// Its bytes, for a replica that has got to `cursor`.
    pub fn at(&mut self, cursor: &Cursor) -> &[u8] {
        self.bytes.clear();
        self.bytes.extend_from_slice(
            Fields { version: MEMO_VERSION, caught_up: self.caught_up, cursor: *cursor }.as_bytes(),
        );
        self.bytes.extend_from_slice(self.url.as_bytes());
        &self.bytes
    }

    pub fn parse(db: &Db, bytes: &[u8]) -> Result<(Self, Cursor)> {
        match Fields::read_from_prefix(bytes) {
            Ok((Fields { version: MEMO_VERSION, caught_up, cursor }, url)) => {
                Ok((Self { caught_up, ..Self::new(&String::from_utf8_lossy(url)) }, cursor))
            }
            _ => Err(Error::Refused(format!(
                "{}: is a replica of a later release; upgrade latchwork",
                db.path().display()
            ))),
        }
    }

    /// `None` if it is not a replica.
    pub fn of(replica: &mut Replica) -> Result<Option<(Self, Cursor)>> {
        replica.memo()?.map(|bytes| Self::parse(replica.db(), &bytes)).transpose()
    }
}

/// How far a replica has got.
pub struct ReplicaStatus {
    pub url: String,
    /// The last commit that it has.
    pub at: Moment,
    /// When its follower last had all that the archive had. It is noted every few seconds.
    pub caught_up: Option<SystemTime>,
}

/// `None` if `db` is not a replica.
pub fn replica_status(db: &Db) -> Result<Option<ReplicaStatus>> {
    let Some(bytes) = replication::memo(db)? else { return Ok(None) };
    let (Memo { url, caught_up, .. }, cursor) = Memo::parse(db, &bytes)?;
    Ok(Some(ReplicaStatus {
        url,
        at: cursor.moment(),
        caught_up: (caught_up != 0).then(|| time_of(caught_up)),
    }))
}

/// A lock that ends with its process.
pub struct FileLock {
    file: File,
    path: PathBuf,
}

impl FileLock {
    pub fn for_work(directory: &Path) -> Result<Self> {
        let file = File::open(directory).map_err(|error| Error::io(directory, "open", error))?;
        Ok(Self { file, path: directory.into() })
    }

    pub fn for_promotion(directory: &Path) -> Result<Self> {
        let path = directory.join(PROMOTION_LOCK);
        // Another user may have made it, and a lock needs no right to write.
        let file = File::open(&path)
            .or_else(|_| File::create(&path))
            .map_err(|error| Error::io(&path, "open", error))?;
        Ok(Self { file, path })
    }

    pub fn try_take(&self) -> Result<bool> {
        match self.file.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(Error::io(&self.path, "lock", error)),
        }
    }

    /// Whether another has it.
    pub fn is_taken(&self) -> bool {
        matches!(self.file.try_lock_shared().map(|()| self.file.unlock()), Err(TryLockError::WouldBlock))
    }

    /// Waits for it, and after a while says `for_whom`.
    pub fn take(&self, operator: &dyn Operator, for_whom: &str) -> Result<()> {
        const NAP: Duration = Duration::from_millis(20);
        const NAPS_IN_SILENCE: u32 = 100;
        let mut naps = 0u32;
        while !self.try_take()? {
            naps = naps.saturating_add(1);
            if naps == NAPS_IN_SILENCE {
                operator.remark(&format!("{}: waiting for {for_whom}", self.path.display()));
            }
            if operator.wants_stop() {
                return Err(Error::Stopped);
            }
            std::thread::sleep(NAP);
        }
        Ok(())
    }
}

/// A replica on its way through an archive.
pub struct Follower<'f> {
    store: &'f Store,
    replica: &'f mut Replica,
    memo: Memo,
    pub chain: Chain,
    /// What the stored memo says.
    stored: Cursor,
    /// The bases that have proved damaged.
    unusable: Vec<BlobId>,
}

impl<'f> Follower<'f> {
    /// The work lock is held.
    pub fn new(store: &'f Store, replica: &'f mut Replica, (memo, cursor): (Memo, Cursor)) -> Result<Self> {
        let memo = Memo { url: store.url().into(), ..memo };
        Ok(Self {
            store,
            replica,
            memo,
            chain: Chain::new(store, cursor)?,
            stored: cursor,
            unusable: Vec::new(),
        })
    }

    /// Replays all that it can. The ending is `Timeline` if the next timeline has no base yet.
    pub fn catch_up(&mut self) -> Result<Ending> {
        loop {
            let Self { replica, memo, chain, .. } = &mut *self;
            let last_run = chain.cursor.number + RUNS_AT_ONCE;
            let ending =
                chain.read(At::Latest, last_run, &mut |more, cursor| replica.replay(more, memo.at(cursor)));
            let is_at_tip = matches!(ending, Ok(Ending::Tip)) && chain.cursor.number <= last_run;
            // After a failure of the database's own, what was gathered may be gone.
            if !matches!(ending, Err(Error::Database(_) | Error::Stopped)) {
                self.commit(is_at_tip)?;
            }
            match ending {
                Ok(Ending::Tip) if !is_at_tip => {}
                Ok(Ending::Timeline) | Err(Error::Broken { .. }) if self.take_later_base()? => {}
                ending => return ending,
            }
        }
    }

    fn commit(&mut self, is_at_tip: bool) -> Result<()> {
        const NOTE_EVERY: Duration = Duration::from_secs(5);
        let is_stale = is_at_tip && moment::age_of(self.memo.caught_up) >= NOTE_EVERY;
        if self.stored != self.chain.cursor || is_stale {
            self.memo.caught_up = if is_at_tip { moment::now() } else { self.memo.caught_up };
            self.replica.set_memo(self.memo.at(&self.chain.cursor));
            self.replica.commit()?;
            self.stored = self.chain.cursor;
        }
        Ok(())
    }

    /// Rule 3. False if there is none.
    fn take_later_base(&mut self) -> Result<bool> {
        let (store, cursor) = (self.store, self.chain.cursor);
        let is_usable = |base: &Head| !self.unusable.contains(&base.blob_id());
        let Some(base) = Bases::from(store, 0)?.heads.into_iter().rfind(is_usable) else { return Ok(false) };
        if base.lineage.archive != cursor.lineage.archive {
            let path = self.replica.db().path().display();
            return Err(store.refused(format_args!(
                "is not the archive that {path} follows; check the URL, or name a new directory"
            )));
        } else if base.number <= cursor.number
            || base.lineage == cursor.lineage && base.offset < cursor.offset
        {
            return Ok(false);
        }
        store.remark(format_args!("catching up from the base of {}", base.moment()));
        let (cursor, mut parts) = (Cursor::at_base(&base), Parts::of(store, names::BASE_PARTS, base)?);
        match self.replica.rebase(&mut |out| parts.more(out), self.memo.at(&cursor)).map_err(Error::from) {
            Err(Error::Broken { fault, .. }) => {
                store.operator().remark(&format!("{fault}; looking for another base"));
                self.unusable.push(base.blob_id());
                return self.take_later_base();
            }
            other => other?,
        }
        let trusts_listing_for = self.chain.trusts_listing_for;
        (self.chain, self.stored) = (Chain::new(store, cursor)?, cursor);
        self.chain.trusts_listing_for = trusts_listing_for;
        Ok(true)
    }
}
