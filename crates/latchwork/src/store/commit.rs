//! A commit, from its write set to the disk. The steps follow each other down this file.
//!
//! One that fits in a mini-transaction is *small*. Any other is *large*: it writes provisional versions
//! leaf by leaf, takes a position, validates, commits, and stamps them. Both kinds run side by side.
//!
//! Rules:
//! 1. A table is listed at the position of each commit that puts a key in it. The commit looks the table
//!    up in some drop epoch, and takes its position only in that one.
//! 2. Whoever makes work for vacuum or a checkpoint faster than it is done, helps or waits.
//! 3. A commit that only deletes may use the reserve on disk. So may cleaning up after any other.
//! 4. A commit that takes its position in an epoch with history records itself there (`history/record.rs`).

use std::borrow::Cow;

use super::engine::Engine;
use super::history::record::{self, Recorded};
use super::space::Need;
use super::watches::Notice;
use super::{Durability, Table, attempt, catalog, expiry, scopes};
use crate::log::Lsn;
use crate::os::kill_point;
use crate::shm::{Client, Counter};
use crate::tree::{
    Access, Attempt, Change, Deadline, Epoch, EpochUse, LargeCommit, SmallCommit, Span, Validator, Write,
    Writer, retry, small,
};
use crate::{Error, Result, pool};

/// A small commit that has been turned back this often, and twice more for each key, is made as a large one.
const MOST_ATTEMPTS: usize = 64;
/// A large commit asks whether to stop once in so many pages.
const PAGES_BETWEEN_INTERRUPTS: u32 = 1024;

pub const COMMITS: Counter = pool::MISSES.next();
pub const CONFLICTS: Counter = COMMITS.next();

/// What is to be committed.
#[derive(Clone, Copy)]
pub struct Request<'r> {
    /// In key order, one for each key.
    pub writes: &'r [Write<'r>],
    /// Each table that is written, and whether anything is put in it.
    pub tables: &'r [(&'r Table, bool)],
    pub reads: &'r [Span],
    pub snapshot: Lsn,
    /// The first deadline among those reads.
    pub until: Deadline,
    /// The prefixes of the queues in which it makes a job ready.
    pub queues: &'r [u64],
    /// The first that it gives to a key which must be swept.
    pub first_deadline: Deadline,
    /// Whether it leads to space being freed, though it puts something.
    pub uses_reserve: bool,
    /// Whether the keys of tables that it deletes have expired.
    pub is_sweep: bool,
    pub durability: Durability,
}

impl<'r> Request<'r> {
    /// One that has read nothing.
    #[inline]
    pub fn blind(writes: &'r [Write<'r>], tables: &'r [(&'r Table, bool)], durability: Durability) -> Self {
        let (snapshot, until, first_deadline) = (Lsn(0), Deadline::NEVER, Deadline::NEVER);
        Self {
            writes,
            tables,
            reads: &[],
            snapshot,
            until,
            queues: &[],
            first_deadline,
            uses_reserve: false,
            is_sweep: false,
            durability,
        }
    }

    #[inline]
    fn tables_put_in(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().filter(|(_, is_put_in)| *is_put_in).map(|(table, _)| *table)
    }

    #[inline]
    fn need(&self) -> Need {
        if self.tables_put_in().next().is_some() && !self.uses_reserve { Need::Growth } else { Need::Removal }
    }
}

/// A commit that is logged and visible.
#[derive(Clone, Copy)]
pub struct Installed {
    /// Its place in the order of commits.
    position: Lsn,
    /// The end of the record that commits it. Only for a large commit that validates is that further on.
    end: Lsn,
}

impl Installed {
    #[inline]
    pub fn at(end: Lsn) -> Self {
        Self { position: end, end }
    }

    pub fn position(self) -> Lsn {
        self.position
    }
}

/// Logs a commit and makes it visible. `make_durable` must follow.
#[inline]
pub fn install(engine: &Engine, request: &Request<'_>) -> Result<Installed> {
    let access = admit(engine)?;
    engine.turn.defer(access.client, request.writes.iter().map(|write| (write.key, write.key)))?;
    let (writer, notice) = (access.writer(), Notice::new(engine, request));
    let reads = if engine.options.tuning.validation { request.reads } else { &[] };
    let request = &Request { reads, ..*request };
    let commit = Commit { engine, access, writer: &writer, request, notice: &notice };
    let installed = match commit.install_small() {
        Ok(Some(end)) => Ok(Installed::at(end)),
        Ok(None) => commit.install_large(),
        Err(error) => Err(error),
    };
    notice.wake();
    if installed.is_ok() {
        access.client.count(COMMITS);
    }
    engine.upkeep.reclaimer.help_vacuum(access, writer.pages_allocated.take());
    if let (Ok(installed), stale @ 1..) = (&installed, writer.deadlines_ended.get())
        && !request.is_sweep
    {
        expiry::help(request.tables, stale, installed.position);
    }
    installed
}

#[inline]
pub fn check_writable(engine: &Engine) -> Result<()> {
    engine.expect_writable()?;
    if scopes::is_inside_transact(&engine.region) {
        let reason =
            "a write from inside `transact` would conflict with it for ever; write through the transaction";
        return Err(Error::invalid(engine.path(), reason));
    }
    Ok(())
}

#[inline]
pub fn admit(engine: &Engine) -> Result<Access<'_>> {
    check_writable(engine)?;
    attempt::admit(engine)?;
    let access = engine.access()?;
    access.pages().check_writable()?;
    engine.upkeep.apply_back_pressure(access)?;
    Ok(access)
}

/// Fails with a conflict unless `reads` are now as they were at `snapshot`, which is open, and `until` is yet to come.
pub fn expect_unchanged(engine: &Engine, reads: &[Span], snapshot: Lsn, until: Deadline) -> Result<()> {
    let reader = engine.access()?.reader();
    let range_tombstones = reader.range_tombstones()?;
    let are_unchanged = Validator::up_to_now(&reader, &range_tombstones, snapshot).are_unchanged(reads)?;
    if are_unchanged && engine.clock.is_before(until) { Ok(()) } else { Err(Error::Conflict) }
}

/// A commit that is under way.
struct Commit<'c> {
    engine: &'c Engine,
    access: Access<'c>,
    writer: &'c Writer<'c>,
    request: &'c Request<'c>,
    notice: &'c Notice<'c>,
}

impl<'c> Commit<'c> {
    /// `None` if it must be made as a large one.
    #[inline]
    fn install_small(&self) -> Result<Option<Lsn>> {
        let Request { writes, reads, .. } = self.request;
        if writes.len() > self.engine.options.tuning.most_small_writes {
            return Ok(None);
        }
        // Such a write waits its turn for one leaf, so it cannot be starved.
        let is_single = writes.len() <= 1 && reads.is_empty();
        let mut tries = 0;
        loop {
            match self.with_space(self.request.need(), || self.try_small())? {
                Attempt::Done(end) => return Ok(Some(end)),
                Attempt::Conflict => return Err(Error::Conflict),
                Attempt::Again if !self.is_in_time() => return Err(Error::Conflict),
                Attempt::TooLarge
                    if !matches!(writes, [Write { change: Change::ReadModifyWrite { .. }, .. }]) =>
                {
                    return Ok(None);
                }
                Attempt::Again
                    if !is_single && tries as usize > MOST_ATTEMPTS + 2 * writes.len().min(1024) =>
                {
                    return Ok(None);
                }
                Attempt::Again | Attempt::TooLarge => retry::count_failed_try(self.writer, &mut tries)?,
            }
        }
    }

    #[inline]
    fn try_small(&self) -> Result<Attempt> {
        let range_tombstones = self.writer.range_tombstones()?;
        let entries = self.entries_for_unlisted(range_tombstones.epoch)?;
        let commit = SmallCommit {
            writes: &self.writes_after(&entries),
            reads: self.request.reads,
            snapshot: self.request.snapshot,
            is_durable: self.request.durability == Durability::Durable,
            range_tombstones: &range_tombstones,
            epoch: EpochUse::Confirm(range_tombstones.epoch),
            note: None,
            on_marked: &|| {},
            is_in_time: &|| self.is_in_time(),
            announce: &|| self.notice.announce(),
        };
        if range_tombstones.epoch.has_history() {
            return record::try_writes(self.engine, self.writer, commit, self.request, self.notice);
        }
        small::try_commit(self.writer, &commit)
    }

    /// Whether all that it read as live still is.
    #[inline]
    fn is_in_time(&self) -> bool {
        self.engine.clock.is_before(self.request.until)
    }

    #[cold]
    fn install_large(&self) -> Result<Installed> {
        self.engine.region.may_block()?;
        self.expect_no_conflict_yet()?;
        let mut entries = self.entries_for_unlisted(self.writer.drop_epoch.load())?;
        loop {
            let (writes, is_durable) =
                (self.writes_after(&entries), self.request.durability == Durability::Durable);
            let mut large = self
                .with_space(self.request.need(), || LargeCommit::begin(self.writer, &writes, is_durable))?;
            // So that some process finishes it, even if this one dies at once.
            self.engine.upkeep.notice_growth(self.writer.log.end());
            let decided = write_provisionally(self.engine, self.writer, &mut large, self.request.need())
                .and_then(|()| self.decide(&mut large, &entries, &writes));
            self.notice.wake();
            let has_committed = self.clean_up(large, decided.as_ref().err());
            if let Some(installed) =
                decided.map_err(|error| if has_committed { error.outcome_unknown() } else { error })?
            {
                return Ok(installed);
            }
            // A table has been dropped meanwhile. With an entry for each, that cannot stop it again.
            entries = catalog::entries_of(self.request.tables_put_in());
        }
    }

    /// It only saves writing all that a conflict would have removed again.
    fn expect_no_conflict_yet(&self) -> Result<()> {
        let Request { reads, snapshot, until, .. } = *self.request;
        expect_unchanged(self.engine, reads, snapshot, until)
    }

    /// Takes a position, validates, and commits. `None` if a table is neither listed nor among `entries`.
    fn decide(
        &self,
        large: &mut LargeCommit<'_>,
        entries: &[catalog::Entry<'_>],
        writes: &[Write<'_>],
    ) -> Result<Option<Installed>> {
        let (Request { reads, snapshot, .. }, need) = (*self.request, self.request.need());
        let (position, recorded) = loop {
            let epoch = self.writer.drop_epoch.load();
            if !self.entries_for_unlisted(epoch)?.iter().all(|entry| entries.binary_search(entry).is_ok()) {
                return Ok(None);
            }
            let recorded = epoch.has_history().then(|| Recorded::new(writes, self.request));
            if let Some(recorded) = recorded {
                if let Some(position) =
                    self.with_space(need, || record::try_take_position(self.engine, large, epoch))?
                {
                    break (position, Some(recorded));
                }
            } else if reads.is_empty() && self.request.until == Deadline::NEVER {
                if let Some(end) =
                    self.with_space(need, || large.try_commit_blind(epoch, &|| self.notice.announce()))?
                {
                    return Ok(Some(Installed::at(end)));
                }
            } else if let Some(position) = self.with_space(need, || large.try_take_position(epoch, None))? {
                break (position, None);
            }
        };
        if !self.is_in_time() {
            return Err(Error::Conflict);
        }
        if !large.validate(&position, reads, snapshot)? {
            return Err(Error::Conflict);
        }
        let end = match recorded {
            Some(recorded) => {
                record::commit_large(self.engine, large, &position, recorded, need, self.notice)?
            }
            None => self.with_space(need, || large.commit_at(&position, None, &|| self.notice.announce()))?,
        };
        Ok(Some(Installed { position: position.at, end }))
    }

    /// Stamps its versions, or removes them. The outcome is settled, so a failure is left to vacuum. Returns
    /// whether it counts.
    fn clean_up(&self, mut large: LargeCommit<'_>, failure: Option<&Error>) -> bool {
        let cleaned = loop {
            match self.with_space(Need::Removal, || large.clean_up_next()) {
                Ok(true) => self.engine.upkeep.notice_growth(self.writer.log.end()),
                other => break other.map(drop),
            }
        };
        let has_committed = large.has_committed();
        drop(large);
        let shrunk = cleaned.and_then(|()| match failure {
            Some(error) if error.is_out_of_space() => {
                self.engine.upkeep.reclaimer.shrink(self.access, &mut 0).map(drop)
            }
            _ => Ok(()),
        });
        if let Err(error) = shrunk {
            tracing::warn!(%error, "cleaning up after a large commit is left to vacuum");
        }
        has_committed
    }

    #[inline]
    fn with_space<T>(&self, need: Need, step: impl FnMut() -> Result<T>) -> Result<T> {
        self.engine.space().run(self.access, need, step)
    }

    /// The catalog's entries for the tables that it puts keys in, and that are not listed in `epoch`.
    #[inline]
    fn entries_for_unlisted(&self, epoch: Epoch) -> Result<Vec<catalog::Entry<'c>>> {
        let mut unlisted = Vec::new();
        for table in self.request.tables_put_in().filter(|table| !table.was_listed_in(epoch)) {
            if !table.kind().is_named() || catalog::is_listed(self.access, table.id(), table.name())? {
                table.note_listed_in(epoch);
            } else {
                catalog::expect_no_other_kind(self.access, table.kind(), table.name())?;
                unlisted.push(table);
            }
        }
        Ok(if unlisted.is_empty() { Vec::new() } else { catalog::entries_of(unlisted.into_iter()) })
    }

    #[inline]
    fn writes_after<'w>(&'w self, entries: &'w [catalog::Entry<'_>]) -> Cow<'w, [Write<'w>]> {
        if entries.is_empty() {
            return self.request.writes.into();
        }
        entries.iter().map(catalog::Entry::as_write).chain(self.request.writes.iter().copied()).collect()
    }
}

/// Writes all the versions of `large`, and does its share of upkeep meanwhile.
pub fn write_provisionally(
    engine: &Engine,
    writer: &Writer<'_>,
    large: &mut LargeCommit<'_>,
    need: Need,
) -> Result<()> {
    let (upkeep, access, mut pages) = (&engine.upkeep, engine.tree.access(writer.pages.client), 0u32);
    while let written @ 1.. = engine.space().run(access, need, || large.write_next())? {
        upkeep.keep_pace(access)?;
        upkeep.reclaimer.help_vacuum(access, writer.pages_allocated.take());
        pages += written;
        if pages >= PAGES_BETWEEN_INTERRUPTS && engine.region.is_interrupted() {
            return Err(Error::Interrupted);
        }
        pages %= PAGES_BETWEEN_INTERRUPTS;
    }
    Ok(())
}

/// All that need follow a commit which a power cut may take at any later time.
#[inline]
pub fn call_for_upkeep(engine: &Engine, Installed { end, .. }: Installed) {
    kill_point!("commit.installed");
    engine.upkeep.notice_growth(end);
    engine.held_files.keep_up(engine, end);
}

/// Waits, holding nothing, until a commit is as durable as was asked; or leaves that to its `pipelined`.
#[inline]
pub fn make_durable(
    engine: &Engine,
    Installed { position, end }: Installed,
    durability: Durability,
) -> Result<()> {
    let client = Client::current(&engine.region)?;
    call_for_upkeep(engine, Installed { position, end });
    match durability {
        Durability::Durable if scopes::put_off(&engine.region, end, Some(position)) => Ok(()),
        Durability::Durable => engine.tree.log.commit(client, end),
        Durability::Relaxed => {
            scopes::put_off(&engine.region, Lsn(0), Some(position));
            engine.flusher.sync_later(client)
        }
    }
}
