//! A commit's part in the history: turning its writes into entries, and logging those.
//!
//! Rules:
//! 1. A small commit's note is in its one record.
//! 2. A large commit's entries lie between its position and the record that commits it. So a reader never needs log from
//!    before the position that it has reached.
//! 3. Who holds a lock is not recorded, since that means nothing elsewhere. Nor is the index of deadlines, which each
//!    database builds for itself.

use std::cell::Cell;

use smallvec::SmallVec;

use super::entry::Entry;
use super::note::{HEAD_LEN, HistoryNote};
use crate::log::Lsn;
use crate::store::catalog::CATALOG;
use crate::store::commit::Request;
use crate::store::engine::Engine;
use crate::store::keys::PREFIX;
use crate::store::space::Need;
use crate::store::watches::Notice;
use crate::store::{CEILING, Kind, Table};
use crate::tree::{
    Attempt, Change, Deadline, Epoch, LargeCommit, Note, OldValue, Position, ShortValue, SmallCommit, Write,
    Writer, small,
};
use crate::{Error, Result};

/// The most entries in one record of a large commit.
const PART_SIZE: usize = 256 << 10;

/// The writes of one commit.
#[derive(Clone, Copy)]
pub struct Recorded<'r> {
    writes: &'r [Write<'r>],
    /// In the order of their prefixes.
    tables: &'r [(&'r Table, bool)],
    is_sweep: bool,
}

impl<'r> Recorded<'r> {
    /// `writes` are those of `request`, after any to the catalog.
    pub fn new(writes: &'r [Write<'r>], request: &Request<'r>) -> Self {
        Self { writes, tables: request.tables, is_sweep: request.is_sweep }
    }

    /// A read-modify-write is shown as a put of nothing.
    fn entries(self) -> impl Iterator<Item = Entry<'r>> {
        let mut selected = None;
        self.writes.iter().flat_map(move |write| self.entries_of(write, &mut selected)).flatten()
    }

    #[inline]
    fn entries_of(self, write: &Write<'r>, selected: &mut Option<u64>) -> [Option<Entry<'r>>; 2] {
        let (prefix, key) = write.key.split_first_chunk::<PREFIX>().expect("a key has its prefix");
        let prefix = u64::from_be_bytes(*prefix);
        if let (CATALOG, Change::Put(name)) = (prefix, write.change) {
            let kind = Kind::of_key(key).expect("only what has a kind is listed");
            let name = str::from_utf8(name).expect("a name is text");
            return [Some(Entry::Select(kind, name)), Some(Entry::Create)];
        }
        let is_recorded = |kind: Kind| kind.is_named() || kind == Kind::Locks && key == CEILING;
        let Some(kind) = Kind::of(prefix).filter(|&kind| is_recorded(kind)) else { return [None, None] };
        let select = (selected.replace(prefix) != Some(prefix)).then(|| {
            let index = self.tables.binary_search_by_key(&prefix, |(table, _)| table.id());
            let name = self.tables[index.expect("a commit names each table that it writes")].0.name();
            Entry::Select(kind, if kind.is_named() { name } else { "" })
        });
        let change = match write.change {
            Change::Put(value) | Change::PutUntil(value, _) => {
                Entry::Put { key, value, deadline: write.change.deadline() }
            }
            Change::ReadModifyWrite { .. } => Entry::Put { key, value: &[], deadline: Deadline::NEVER },
            Change::Delete if self.is_sweep => Entry::Expire(key),
            Change::Delete => Entry::Delete(key),
        };
        [select, Some(change)]
    }
}

/// [`small::try_commit`], with the note that the writes of `commit` call for.
#[inline(never)]
pub fn try_writes(
    engine: &Engine,
    writer: &Writer<'_>,
    commit: SmallCommit<'_>,
    request: &Request<'_>,
    notice: &Notice<'_>,
) -> Result<Attempt> {
    let entries = || Recorded::new(commit.writes, request).entries();
    let len = entries().map(Entry::encoded_len).sum();
    let Some((&Write { key, change: Change::ReadModifyWrite { modify, max_len } }, listings)) =
        commit.writes.split_last()
    else {
        let write = |out: &mut Vec<u8>| entries().for_each(|entry| entry.append_to(out));
        return try_noted(engine, writer, commit, Note { most_len: len, write: &write }, notice);
    };
    // What it puts is known only under the leaf's latch.
    let outcome = Cell::new(None::<(ShortValue, Deadline)>);
    let modify = |old: OldValue<'_>, sync_needed| {
        let deadline = if let OldValue::Inline(_, deadline) = old { deadline } else { Deadline::NEVER };
        modify(old, sync_needed).inspect(|new| outcome.set(new.clone().map(|new| (new, deadline))))
    };
    let last = Write { key, change: Change::ReadModifyWrite { modify: &modify, max_len } };
    let writes: SmallVec<[_; 2]> = listings.iter().copied().chain([last]).collect();
    let write = |out: &mut Vec<u8>| {
        for entry in entries() {
            let Entry::Put { key, .. } = entry else {
                entry.append_to(out);
                continue;
            };
            if let Some((value, deadline)) = outcome.take() {
                Entry::Put { key, value: &value, deadline }.append_to(out);
            }
        }
    };
    let entries = Note { most_len: len + usize::from(max_len), write: &write };
    try_noted(engine, writer, SmallCommit { writes: &writes, ..commit }, entries, notice)
}

/// The same, with these `entries`.
pub fn try_small(
    engine: &Engine,
    writer: &Writer<'_>,
    commit: SmallCommit<'_>,
    entries: &[Entry<'_>],
    notice: &Notice<'_>,
) -> Result<Attempt> {
    let most_len = entries.iter().map(|entry| entry.encoded_len()).sum();
    let write = |out: &mut Vec<u8>| entries.iter().for_each(|entry| entry.append_to(out));
    try_noted(engine, writer, commit, Note { most_len, write: &write }, notice)
}

fn try_noted(
    engine: &Engine,
    writer: &Writer<'_>,
    commit: SmallCommit<'_>,
    entries: Note<'_>,
    notice: &Notice<'_>,
) -> Result<Attempt> {
    if entries.most_len == 0 {
        return small::try_commit(writer, &commit);
    }
    let write = |out: &mut Vec<u8>| {
        HistoryNote::Whole { time: engine.clock.now(), entries: &[] }.append_to(out);
        (entries.write)(out);
    };
    let note = Some(Note { most_len: HEAD_LEN + entries.most_len, write: &write });
    small::try_commit(writer, &SmallCommit { note, announce: &|| notice.announce_to_feeds(), ..commit })
}

/// [`LargeCommit::try_take_position`], in an `epoch` with history.
pub fn try_take_position<'a>(
    engine: &Engine,
    large: &mut LargeCommit<'a>,
    epoch: Epoch,
) -> Result<Option<Position<'a>>> {
    let id = large.id();
    let write = |out: &mut Vec<u8>| HistoryNote::Pending { time: engine.clock.now(), id }.append_to(out);
    large.try_take_position(epoch, Some(Note { most_len: HEAD_LEN + size_of::<u64>(), write: &write }))
}

/// Rule 2. Returns the end of the record that commits it.
pub fn commit_large(
    engine: &Engine,
    large: &mut LargeCommit<'_>,
    at: &Position<'_>,
    recorded: Recorded<'_>,
    need: Need,
    notice: &Notice<'_>,
) -> Result<Lsn> {
    let (access, position) = (engine.access()?, at.at);
    let part_size = PART_SIZE.min(engine.tree.log.max_payload() / 2);
    let log_part = |entries: &[u8]| {
        let write = |out: &mut Vec<u8>| HistoryNote::Part { position, entries }.append_to(out);
        let note = Note { most_len: HEAD_LEN + entries.len(), write: &write };
        engine.space().run(access, need, || large.log_note(note))
    };
    let mut part = Vec::new();
    let mut put = |mut bytes: &[u8]| {
        while let Some(fitting) = bytes.split_off(..part_size - part.len()) {
            part.extend_from_slice(fitting);
            log_part(&part)?;
            part.clear();
            engine.upkeep.keep_pace(access)?;
            if engine.region.is_interrupted() {
                return Err(Error::Interrupted);
            }
        }
        part.extend_from_slice(bytes);
        Ok(())
    };
    recorded.entries().try_for_each(|entry| entry.encode(&mut put))?;
    log_part(&part)?;
    let write = |out: &mut Vec<u8>| HistoryNote::Committed { position }.append_to(out);
    let note = Some(Note { most_len: HEAD_LEN, write: &write });
    engine.space().run(access, need, || large.commit_at(at, note, &|| notice.announce_to_feeds()))
}
