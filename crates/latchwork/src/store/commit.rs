//! Committing: in one mini-transaction if possible, behind the gate if not, and then waiting for the disk.

use std::cell::{Cell, RefCell};
use std::sync::OnceLock;
use std::time::Duration;

use super::catalog;
use super::engine::Engine;
use super::keys::Bounds;
use super::{Durability, Table};
use crate::log::Lsn;
use crate::os::kill_point;
use crate::shm::Counter;
use crate::tree::{
    Access, Attempt, Change, Cursor, Direction, LargeCommit, Move, SmallCommit, Span, Write, Writer,
};
use crate::{Error, Result};

/// A commit that has been turned back this often, and twice more for each key, closes the gate.
const PATIENCE: usize = 64;

/// A large commit has this much of its log written as it goes, so that its last sync is short.
const WRITE_BEHIND: u64 = 512 << 10;

/// What is to be committed.
pub struct Request<'r> {
    /// In key order, one for each key.
    pub writes: &'r [Write<'r>],
    /// Each table that is written, and whether anything is put in it.
    pub tables: &'r [(&'r Table, bool)],
    pub reads: &'r [Span],
    pub snapshot: Lsn,
    pub durability: Durability,
}

static CURRENT_TASK: OnceLock<fn() -> usize> = OnceLock::new();

/// Tells the library of tasks that share a thread and may switch inside `transact`, as greenlets do.
/// `current` numbers the one that is calling. The first function set stays. It must not block, nor use
/// the library. For this project's bindings: not a stable API.
pub fn identify_tasks(current: fn() -> usize) {
    let _ = CURRENT_TASK.set(current);
}

/// A task of this thread, and the database that it uses.
#[derive(Clone, Copy, PartialEq)]
struct Caller {
    task: usize,
    region_nonce: u64,
}

impl Caller {
    fn of(engine: &Engine) -> Self {
        Self { task: CURRENT_TASK.get().map_or(0, |current| current()), region_nonce: engine.region.nonce() }
    }
}

thread_local! {
    /// Who is inside `transact` on this thread. Tasks leave in any order.
    static TRANSACTING: RefCell<Vec<Caller>> = const { RefCell::new(Vec::new()) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Marks this task as inside a database's `transact`, for as long as it lives.
pub struct Transacting(Caller);

impl Transacting {
    pub fn enter(engine: &Engine) -> Self {
        let caller = Caller::of(engine);
        let _ = TRANSACTING.try_with(|callers| callers.borrow_mut().push(caller));
        DEPTH.set(DEPTH.get() + 1);
        Self(caller)
    }
}

impl Drop for Transacting {
    fn drop(&mut self) {
        let _ = TRANSACTING.try_with(|callers| {
            let mut callers = callers.borrow_mut();
            callers.iter().rposition(|&caller| caller == self.0).map(|index| callers.swap_remove(index))
        });
        DEPTH.set(DEPTH.get() - 1);
    }
}

impl Engine {
    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        if self.options.read_only {
            return Err(Error::ReadOnly { path: self.path().into() });
        }
        if DEPTH.get() > 0
            && TRANSACTING.try_with(|callers| callers.borrow().contains(&Caller::of(self))) == Ok(true)
        {
            let reason = "a write from inside `transact` would conflict with it for ever; write through the transaction";
            return Err(Error::invalid(self.path(), reason));
        }
        Ok(())
    }

    #[inline]
    fn admit(&self) -> Result<Access<'_>> {
        self.check_writable()?;
        let access = self.access()?;
        access.pages().check_writable()?;
        self.upkeep.apply_back_pressure(access)?;
        self.turn.defer(access.client)?;
        Ok(access)
    }

    #[inline]
    pub fn commit(&self, request: &Request<'_>) -> Result<()> {
        let end = self.install(request)?;
        self.make_durable(end, request.durability)
    }

    /// Logs and installs a commit, and returns its end. `make_durable` must follow.
    #[inline]
    pub fn install(&self, request: &Request<'_>) -> Result<Lsn> {
        let access = self.admit()?;
        let has_notified = Cell::new(false);
        let announce = || has_notified.set(self.notify_quietly(request.tables) | has_notified.get());
        let installed = self.install_small_or_large(access, request, &announce);
        if has_notified.get() {
            self.wake_watchers(request.tables);
        }
        match &installed {
            Ok(_) => access.client.count(Counter::Commits),
            Err(Error::Conflict) => access.client.count(Counter::Conflicts),
            Err(_) => {}
        }
        installed
    }

    #[inline]
    fn install_small_or_large(
        &self,
        access: Access<'_>,
        request: &Request<'_>,
        announce: &dyn Fn(),
    ) -> Result<Lsn> {
        let Request { snapshot, .. } = *request;
        let reads = if self.options.tuning.validation { request.reads } else { &[] };
        let durable = request.durability == Durability::Durable;
        let mut gate_held_open = None;
        for _ in 0..PATIENCE + 2 * request.writes.len().min(1024) {
            let Some(writer) = access.try_pass_gate() else {
                gate_held_open = Some(access.hold_gate_open()?);
                continue;
            };
            let attempt = |writes: &[Write<'_>]| {
                writer.try_commit(&SmallCommit { writes, reads, snapshot, durable, announce })
            };
            match self.with_catalog_entries(writer, request, attempt)? {
                Attempt::Done(end) => return Ok(end),
                Attempt::Conflict => return Err(Error::Conflict),
                Attempt::Again => {}
                Attempt::TooLarge => break,
            }
        }
        drop(gate_held_open);
        let mut large = self.close_gate(access)?;
        if !large.is_unchanged(reads, snapshot)? {
            return Err(Error::Conflict);
        }
        self.with_catalog_entries(large.as_writer(), request, |writes| self.write_large(&mut large, writes))?;
        large.finish(durable, announce)
    }

    fn close_gate<'a>(&self, access: Access<'a>) -> Result<LargeCommit<'a>> {
        access.close_gate().inspect(|_| self.supervisors.alert())
    }

    /// Calls `commit` with the request's writes, after an entry for each table that is new.
    #[inline]
    fn with_catalog_entries<T>(
        &self,
        writer: Writer<'_>,
        request: &Request<'_>,
        commit: impl FnOnce(&[Write<'_>]) -> Result<T>,
    ) -> Result<T> {
        let mut new = Vec::new();
        for (table, _) in request
            .tables
            .iter()
            .filter(|(table, is_put_in)| *is_put_in && !table.was_listed_in(writer.open_period()))
        {
            if self.is_listed(*writer, table.id(), table.name())? {
                table.note_listed_in(writer.open_period());
            } else {
                new.push((catalog::entry_key(table.id()), table.name()));
            }
        }
        if new.is_empty() {
            return commit(request.writes);
        }
        new.sort_unstable();
        let entries = new.iter().map(|(key, name)| Write { key, change: Change::Put(name.as_bytes()) });
        commit(&entries.chain(request.writes.iter().copied()).collect::<Vec<_>>())
    }

    fn write_large(&self, large: &mut LargeCommit<'_>, writes: &[Write<'_>]) -> Result<()> {
        let records = Cell::new(0u32);
        large.write(writes, &|end| {
            self.upkeep.notice_growth(end);
            if end - self.tree.log.durable() > WRITE_BEHIND && records.get().is_multiple_of(256) {
                self.flusher.worker.request(Duration::ZERO);
            }
            records.set(records.get().wrapping_add(1));
            if records.get().is_multiple_of(4096) && self.region.is_interrupted() {
                Err(Error::Interrupted)
            } else {
                Ok(())
            }
        })
    }

    #[inline]
    fn notify_quietly(&self, tables: &[(&Table, bool)]) -> bool {
        // Pairs with the fence in `EventCount::prepare_wait`: either we find the watcher, or it finds our pages.
        crate::os::sync::fence(std::sync::atomic::Ordering::SeqCst);
        let event_counts = tables.iter().filter_map(|(table, _)| self.watches.find(table.id()));
        event_counts.filter(|event_count| event_count.notify_quietly()).count() > 0
    }

    #[cold]
    fn wake_watchers(&self, tables: &[(&Table, bool)]) {
        tables
            .iter()
            .filter_map(|(table, _)| self.watches.find(table.id()))
            .for_each(|event_count| event_count.wake_all());
    }

    /// Waits, holding nothing, until the commit that ends at `end` is as durable as was asked.
    #[inline]
    pub fn make_durable(&self, end: Lsn, durability: Durability) -> Result<()> {
        kill_point!("commit.installed");
        let client = self.region.client()?;
        self.upkeep.notice_growth(end);
        match durability {
            Durability::Durable => self.tree.log.commit(client, end),
            Durability::Relaxed => self.flusher.sync_later(client),
        }
    }

    /// Deletes the keys of `range`, however many, in one commit and little memory; with `unlist`,
    /// the table too. Returns how many keys there were, and whether the table was listed.
    pub fn clear(&self, table: &Table, range: &Bounds, unlist: bool) -> Result<(u64, bool)> {
        const AT_ONCE: usize = 4096;
        let access = self.admit()?;
        let mut large = self.close_gate(access)?;
        let was_listed = self.is_listed(access, table.id(), table.name())?;
        if unlist {
            self.write_large(
                &mut large,
                &[Write { key: &catalog::entry_key(table.id()), change: Change::Delete }],
            )?;
        }
        let mut cursor = Cursor::new(&range.start..&range.end, Direction::Forward, large.boundary());
        let (mut keys, mut count, mut is_done) = (Vec::new(), 0, false);
        while !is_done {
            match cursor.advance() {
                Move::Entry => keys.push(cursor.key().to_vec()),
                Move::NeedsLeaf => access.load_leaf(&mut cursor)?,
                Move::End => is_done = true,
            }
            if is_done || keys.len() == AT_ONCE {
                let writes: Vec<_> = keys.iter().map(|key| Write { key, change: Change::Delete }).collect();
                self.write_large(&mut large, &writes)?;
                count += keys.drain(..).count() as u64;
            }
        }
        let tables = [(table, false)];
        let finished =
            large.finish(table.durability() == Durability::Durable, &|| _ = self.notify_quietly(&tables));
        self.wake_watchers(&tables);
        self.make_durable(finished?, table.durability())?;
        access.client.count(Counter::Commits);
        Ok((count, was_listed))
    }
}
