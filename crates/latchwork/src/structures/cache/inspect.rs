//! Seeing inside a cache: its size and counts, and whether its rows agree.

use super::marks::Marks;
use super::rows::{
    DEADLINES, Entry, LONG_KEYS, NUMBER_SIZE, ORDER, SHORT_KEYS, State, parse_deadline_key, read_bound,
    size_of_entry,
};
use crate::structures::rows::{ensure, glance};
use crate::{Result, Snapshot, Table};

/// What a [`Cache`](super::Cache) holds. The counts cover all processes, since the first of those now attached opened
/// the database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// The entries that have not expired.
    pub entries: u64,
    /// What those count for against the bound: their keys and values, and 65 bytes each.
    pub bytes: u64,
    /// The bound.
    pub max_bytes: u64,
    /// Gets that found a value.
    pub hits: u64,
    /// Gets that found none.
    pub misses: u64,
    /// Entries that were removed to make room.
    pub evictions: u64,
}

pub fn stats(rows: &Table) -> Result<CacheStats> {
    let (engine, snapshot) = (rows.db().engine()?, glance(rows.db())?);
    let (state, max_bytes) = (State::read(&snapshot, rows)?, read_bound(&snapshot, rows)?);
    let mut stats = CacheStats {
        entries: state.entries.get(),
        bytes: state.used.get(),
        max_bytes,
        ..CacheStats::default()
    };
    let mut deadlines = snapshot.prefix(rows, DEADLINES);
    while let Some((key, _)) = deadlines.next_key()?
        && let (deadline, number) = parse_deadline_key(rows, key)?
        && deadline <= snapshot.time()
    {
        stats.entries = stats.entries.saturating_sub(1);
        stats.bytes = stats.bytes.saturating_sub(Entry::read(&snapshot, rows, number)?.size);
    }
    if engine.structures.has_cache_space() {
        let marks = Marks::of(engine, rows.id())?;
        stats.hits = marks.total(|counts| &counts.hits);
        stats.misses = marks.total(|counts| &counts.misses);
        stats.evictions = marks.total(|counts| &counts.evictions);
    }
    Ok(stats)
}

/// For a cache that has been dropped.
pub fn forget_counts(rows: &Table) -> Result<()> {
    let engine = rows.db().engine()?;
    if engine.structures.has_cache_space() {
        Marks::of(engine, rows.id())?.forget_counts();
    }
    Ok(())
}

/// Fails unless the order lists exactly the entries and their deadlines, and their sizes sum to what is counted, within the bound.
pub fn check(snapshot: &Snapshot, rows: &Table) -> Result<()> {
    let (state, mut order) = (State::read(snapshot, rows)?, snapshot.prefix(rows, ORDER));
    let (mut entries, mut expiring, mut used) = (0, 0, 0u64);
    while let Some((key, value)) = order.next_ref().transpose()? {
        let (entry, mut number) = (Entry::parse(rows, key, value)?, [0; NUMBER_SIZE]);
        let value_len = entry.size.saturating_sub(size_of_entry(&entry.key, 0)) as usize;
        let stored_len = snapshot.get_part(rows, &entry.key, value_len, &mut number)?;
        let is_as_listed = stored_len == Some(value_len.saturating_add(NUMBER_SIZE))
            && u64::from_le_bytes(number) == entry.number
            && entry.number < state.next_number.get()
            && snapshot.deadline_of(rows, &entry.key)? == entry.deadline;
        ensure(rows, is_as_listed, "has an entry that is not as its order lists it")?;
        if let Some(key) = entry.deadline_key() {
            let is_listed = snapshot.contains_key(rows, key)? && state.first_deadline <= entry.deadline.0;
            ensure(rows, is_listed, "has a deadline that it would miss")?;
            expiring += 1;
        }
        (entries, used) = (entries + 1, used.saturating_add(entry.size));
    }
    let count = |prefix: &[u8]| {
        let (mut keys, mut count) = (snapshot.prefix(rows, prefix), 0u64);
        while keys.next_key()?.is_some() {
            count += 1;
        }
        Result::<_>::Ok(count)
    };
    let has_no_strays = count(SHORT_KEYS)? + count(LONG_KEYS)? == entries && count(DEADLINES)? == expiring;
    ensure(rows, has_no_strays, "has rows that its order does not list")?;
    ensure(
        rows,
        (state.entries.get(), state.used.get()) == (entries, used),
        "has counted its entries wrongly",
    )?;
    ensure(rows, used <= read_bound(snapshot, rows)?, "is over its bound")
}
