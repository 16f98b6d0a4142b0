//! Committing: in one mini-transaction if possible, behind the gate if not, and then waiting for the disk.

use std::cell::Cell;
use std::time::Duration;

use super::engine::Engine;
use super::keys::Bounds;
use super::{Durability, Table};
use super::{catalog, transacting};
use crate::log::Lsn;
use crate::os::kill_point;
use crate::shm::{Client, Counter};
use crate::tree::{
    Access, Attempt, Change, Cursor, Direction, LargeCommit, Move, SmallCommit, Span, Write, Writer,
};
use crate::{Error, Result, pool};

/// A commit that has been turned back this often, and twice more for each key, closes the gate.
const MOST_ATTEMPTS: usize = 64;

/// A large commit has this much of its log written as it goes, so that its last sync is short.
const WRITE_BEHIND: u64 = 512 << 10;

pub const COMMITS: Counter = pool::MISSES.next();
pub const CONFLICTS: Counter = COMMITS.next();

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

#[inline]
pub fn check_writable(engine: &Engine) -> Result<()> {
    if engine.options.read_only {
        return Err(Error::ReadOnly { path: engine.path().into() });
    }
    if transacting::is_inside(&engine.region) {
        let reason =
            "a write from inside `transact` would conflict with it for ever; write through the transaction";
        return Err(Error::invalid(engine.path(), reason));
    }
    Ok(())
}

#[inline]
fn admit(engine: &Engine) -> Result<Access<'_>> {
    check_writable(engine)?;
    let access = engine.access()?;
    access.pages().check_writable()?;
    engine.upkeep.apply_back_pressure(access)?;
    engine.turn.defer(access.client)?;
    Ok(access)
}

#[inline]
pub fn commit(engine: &Engine, request: &Request<'_>) -> Result<()> {
    let end = install(engine, request)?;
    make_durable(engine, end, request.durability)
}

/// Logs and installs a commit, and returns its end. `make_durable` must follow.
#[inline]
pub fn install(engine: &Engine, request: &Request<'_>) -> Result<Lsn> {
    let access = admit(engine)?;
    let has_notified = Cell::new(false);
    let announce = || has_notified.set(notify_watchers(engine, request.tables) | has_notified.get());
    let installed = install_small_or_large(engine, access, request, &announce);
    if has_notified.get() {
        wake_watchers(engine, request.tables);
    }
    match &installed {
        Ok(_) => access.client.count(COMMITS),
        Err(Error::Conflict) => access.client.count(CONFLICTS),
        Err(_) => {}
    }
    installed
}

#[inline]
fn install_small_or_large(
    engine: &Engine,
    access: Access<'_>,
    request: &Request<'_>,
    announce: &dyn Fn(),
) -> Result<Lsn> {
    let Request { snapshot, .. } = *request;
    let reads = if engine.options.tuning.validation { request.reads } else { &[] };
    let durable = request.durability == Durability::Durable;
    let mut gate_held_open = None;
    for _ in 0..MOST_ATTEMPTS + 2 * request.writes.len().min(1024) {
        let Some(writer) = access.try_pass_gate() else {
            gate_held_open = Some(access.hold_gate_open()?);
            continue;
        };
        let attempt = |writes: &[Write<'_>]| {
            writer.try_commit(&SmallCommit { writes, reads, snapshot, durable, announce })
        };
        match with_catalog_entries(writer, request, attempt)? {
            Attempt::Done(end) => return Ok(end),
            Attempt::Conflict => return Err(Error::Conflict),
            Attempt::Again => {}
            Attempt::TooLarge => break,
        }
    }
    drop(gate_held_open);
    let mut large = close_gate(engine, access)?;
    if !large.is_unchanged(reads, snapshot)? {
        return Err(Error::Conflict);
    }
    with_catalog_entries(large.as_writer(), request, |writes| write_large(engine, &mut large, writes))?;
    large.finish(durable, announce)
}

fn close_gate<'a>(engine: &Engine, access: Access<'a>) -> Result<LargeCommit<'a>> {
    access.close_gate().inspect(|_| engine.alert_supervisor())
}

/// Calls `commit` with the request's writes, after an entry for each table that is new.
#[inline]
fn with_catalog_entries<T>(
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
        if catalog::is_listed(*writer, table.id(), table.name())? {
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

fn write_large(engine: &Engine, large: &mut LargeCommit<'_>, writes: &[Write<'_>]) -> Result<()> {
    let records = Cell::new(0u32);
    large.write(writes, &|end| {
        engine.upkeep.notice_growth(end);
        if end - engine.tree.log.durable() > WRITE_BEHIND && records.get().is_multiple_of(256) {
            engine.flusher.worker.request(Duration::ZERO);
        }
        records.set(records.get().wrapping_add(1));
        if records.get().is_multiple_of(4096) && engine.region.is_interrupted() {
            Err(Error::Interrupted)
        } else {
            Ok(())
        }
    })
}

#[inline]
fn notify_watchers(engine: &Engine, tables: &[(&Table, bool)]) -> bool {
    // Pairs with the fence in `EventCount::prepare_wait`: either we find the watcher, or it finds our pages.
    crate::os::sync::fence(std::sync::atomic::Ordering::SeqCst);
    let event_counts = tables.iter().filter_map(|(table, _)| engine.watches.find(table.id()));
    event_counts.filter(|event_count| event_count.notify_without_waking()).count() > 0
}

#[cold]
fn wake_watchers(engine: &Engine, tables: &[(&Table, bool)]) {
    tables
        .iter()
        .filter_map(|(table, _)| engine.watches.find(table.id()))
        .for_each(|event_count| event_count.wake_all());
}

/// Waits, holding nothing, until the commit that ends at `end` is as durable as was asked.
#[inline]
pub fn make_durable(engine: &Engine, end: Lsn, durability: Durability) -> Result<()> {
    kill_point!("commit.installed");
    let client = Client::current(&engine.region)?;
    engine.upkeep.notice_growth(end);
    engine.held_files.keep_up(engine, end);
    match durability {
        Durability::Durable => engine.tree.log.commit(client, end),
        Durability::Relaxed => engine.flusher.sync_later(client),
    }
}

/// Deletes the keys of `range`, however many, in one commit and little memory; with `unlist`,
/// the table too. Returns how many keys there were, and whether the table was listed.
pub fn clear(engine: &Engine, table: &Table, range: &Bounds, unlist: bool) -> Result<(u64, bool)> {
    const AT_ONCE: usize = 4096;
    let access = admit(engine)?;
    let mut large = close_gate(engine, access)?;
    let was_listed = catalog::is_listed(access, table.id(), table.name())?;
    if unlist {
        write_large(
            engine,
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
            write_large(engine, &mut large, &writes)?;
            count += keys.drain(..).count() as u64;
        }
    }
    let tables = [(table, false)];
    let finished =
        large.finish(table.durability() == Durability::Durable, &|| _ = notify_watchers(engine, &tables));
    wake_watchers(engine, &tables);
    make_durable(engine, finished?, table.durability())?;
    access.client.count(COMMITS);
    Ok((count, was_listed))
}
