//! Writes that are gathered for one local commit, in one buffer. Of several to a key, the last counts.

use std::collections::BTreeMap;

use crate::Result;
use crate::store::engine::Engine;
use crate::store::{Table, catalog, expiry};
use crate::tree::{Change, Deadline, Write};

/// What a write takes in memory besides its bytes, by the time that it is committed.
const WRITE_OVERHEAD: usize = size_of::<Slot>() + size_of::<Write<'_>>();
/// And more, if it has a deadline: its row in the index of those, and both writes in a second list.
const DEADLINE_OVERHEAD: usize = 3 * size_of::<Write<'_>>();

#[derive(Clone, Copy)]
struct Slot {
    /// Where its key begins, with the prefix. The value follows.
    at: usize,
    deadline: Deadline,
    value_len: u32,
    key_len: u16,
    is_delete: bool,
}

impl Slot {
    #[inline]
    fn key_in<'b>(&self, bytes: &'b [u8]) -> &'b [u8] {
        &bytes[self.at..][..self.key_len.into()]
    }

    #[inline]
    fn write_in<'b>(&self, bytes: &'b [u8]) -> Write<'b> {
        let value = &bytes[self.at + usize::from(self.key_len)..][..self.value_len as usize];
        Write {
            key: self.key_in(bytes),
            change: if self.is_delete { Change::Delete } else { Change::put(value, self.deadline) },
        }
    }
}

/// How far a batch had come.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    slots: usize,
    bytes: usize,
    deadlines: usize,
}

#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    slots: Vec<Slot>,
    /// How many of the writes have one.
    deadlines: usize,
}

/// The tables whose watchers a commit must wake, by their prefixes.
pub type Touched = BTreeMap<u64, Table>;

impl Batch {
    /// `None` deletes the key.
    #[inline]
    pub fn write(&mut self, prefix: u64, key: &[u8], value: Option<&[u8]>, deadline: Deadline) {
        let (at, prefix, is_delete, value) =
            (self.bytes.len(), prefix.to_be_bytes(), value.is_none(), value.unwrap_or_default());
        [&prefix, key, value].into_iter().for_each(|piece| self.bytes.extend_from_slice(piece));
        let (key_len, value_len) = ((prefix.len() + key.len()) as u16, value.len() as u32);
        self.slots.push(Slot { at, deadline, value_len, key_len, is_delete });
        self.deadlines += usize::from(deadline != Deadline::NEVER);
    }

    /// Enters `table` in the catalog, or takes it out.
    pub fn list(&mut self, table: &Table, is_listed: bool) {
        let name = is_listed.then(|| table.name().as_bytes());
        self.write(catalog::CATALOG, &table.id().to_be_bytes(), name, Deadline::NEVER);
    }

    pub fn has_puts(&self) -> bool {
        self.slots.iter().any(|slot| !slot.is_delete)
    }

    pub fn extent(&self) -> Extent {
        Extent { slots: self.slots.len(), bytes: self.bytes.len(), deadlines: self.deadlines }
    }

    /// The memory that the writes since `start` take.
    #[inline]
    pub fn size_since(&self, start: Extent) -> usize {
        self.bytes.len() - start.bytes
            + (self.slots.len() - start.slots) * WRITE_OVERHEAD
            + (self.deadlines - start.deadlines) * DEADLINE_OVERHEAD
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size_since(Extent::default())
    }

    /// Takes out the writes since `start`.
    pub fn split_off(&mut self, start: Extent) -> Self {
        let mut slots = self.slots.split_off(start.slots);
        slots.iter_mut().for_each(|slot| slot.at -= start.bytes);
        let deadlines = std::mem::replace(&mut self.deadlines, start.deadlines) - start.deadlines;
        Self { bytes: self.bytes.split_off(start.bytes), slots, deadlines }
    }

    /// The memory that it takes until it is committed.
    #[inline]
    pub fn gathered_size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.slots[..])
    }

    /// Leaves one write for each key, in order.
    pub fn sort(&mut self) {
        let key = |slot: &Slot| slot.key_in(&self.bytes);
        self.slots.sort_unstable_by(|one, other| key(one).cmp(key(other)).then(other.at.cmp(&one.at)));
        self.slots.dedup_by(|later, kept| key(later) == key(kept));
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<Write<'_>> {
        self.slots.get(index).map(|slot| slot.write_in(&self.bytes))
    }

    /// The index of the first write under `prefix` or a later one, once it is sorted.
    pub fn position_of(&self, prefix: u64) -> usize {
        self.slots.partition_point(|slot| slot.key_in(&self.bytes) < &prefix.to_be_bytes()[..])
    }

    /// Gives `write` one write for each key, in order, with their rows in the index of deadlines. It is empty afterwards.
    pub fn drain<T>(&mut self, engine: &Engine, write: impl FnOnce(&[Write<'_>]) -> Result<T>) -> Result<T> {
        self.sort();
        let writes: Vec<_> = self.slots.iter().map(|slot| slot.write_in(&self.bytes)).collect();
        let written = match std::mem::take(&mut self.deadlines) {
            0 => write(&writes),
            _ => expiry::with_index_rows(engine, &writes, |writes, _| write(writes)),
        };
        self.slots.clear();
        self.bytes.clear();
        written
    }
}
