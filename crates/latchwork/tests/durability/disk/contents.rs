//! One simulated file: what reads see, what the medium holds, and the writes between the two.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::SECTOR;

const BLOCK: usize = 8 * SECTOR;
const ALL_SECTORS: u8 = u8::MAX;

/// Shared, so that copying a whole disk is cheap. `None` is zeros.
type Block = Option<Arc<[u8; BLOCK]>>;

#[derive(Clone, Default)]
struct Bytes {
    blocks: BTreeMap<u64, Block>,
    len: u64,
}

/// Some sectors of a block, as one write left them.
#[derive(Clone)]
struct Unsynced {
    number: u64,
    sectors: u8,
    block: Block,
}

#[derive(Clone, Default)]
pub struct Contents {
    cached: Bytes,
    durable: Bytes,
    unsynced: Vec<Unsynced>,
}

/// Each block that a transfer touches, with the part of the block and the part of the transfer.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let (end, size) = (offset + len as u64, BLOCK as u64);
    (offset / size..end.div_ceil(size)).filter(move |_| len > 0).map(move |number| {
        let (from, to) = (offset.max(number * size), end.min((number + 1) * size));
        let relative_to = |base: u64| (from - base) as usize..(to - base) as usize;
        (number, relative_to(number * size), relative_to(offset))
    })
}

impl Bytes {
    fn block_mut(&mut self, number: u64) -> &mut [u8; BLOCK] {
        Arc::make_mut(self.blocks.entry(number).or_default().get_or_insert_with(|| Arc::new([0; BLOCK])))
    }

    fn apply(&mut self, write: &Unsynced, sectors: u8) {
        if sectors == ALL_SECTORS {
            self.blocks.insert(write.number, write.block.clone());
            return;
        }
        let source = write.block.as_deref().unwrap_or(&[0; BLOCK]);
        for at in (0..8).filter(|sector| sectors >> sector & 1 == 1).map(|sector| sector * SECTOR) {
            self.block_mut(write.number)[at..at + SECTOR].copy_from_slice(&source[at..at + SECTOR]);
        }
    }

    fn set_len(&mut self, len: u64) {
        self.blocks.split_off(&len.div_ceil(BLOCK as u64));
        if let tail @ 1.. = len as usize % BLOCK {
            self.block_mut(len / BLOCK as u64)[tail..].fill(0);
        }
        self.len = len;
    }
}

impl Contents {
    pub fn len(&self) -> u64 {
        self.cached.len
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> usize {
        let count = self.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        for (number, inside, outside) in pieces(offset, count) {
            match self.cached.blocks.get(&number) {
                Some(Some(block)) => buffer[outside].copy_from_slice(&block[inside]),
                _ => buffer[outside].fill(0),
            }
        }
        count
    }

    pub fn write(&mut self, bytes: &[u8], offset: u64) {
        for (number, inside, outside) in pieces(offset, bytes.len()) {
            let sectors = (inside.start / SECTOR..inside.end.div_ceil(SECTOR)).map(|at| 1 << at).sum();
            self.cached.block_mut(number)[inside.clone()].copy_from_slice(&bytes[outside]);
            self.unsynced.push(Unsynced { number, sectors, block: self.cached.blocks[&number].clone() });
            self.grow_to(number * BLOCK as u64 + inside.end as u64);
        }
    }

    pub fn grow_to(&mut self, len: u64) {
        self.cached.len = self.cached.len.max(len);
    }

    pub fn punch(&mut self, offset: u64, len: u64) {
        let end = offset + len;
        assert!(
            offset.is_multiple_of(BLOCK as u64) && (end.is_multiple_of(BLOCK as u64) || end >= self.len()),
            "a hole is not of whole blocks"
        );
        let numbers = offset / BLOCK as u64..end.div_ceil(BLOCK as u64);
        for (&number, block) in self.cached.blocks.range_mut(numbers) {
            *block = None;
            self.unsynced.push(Unsynced { number, sectors: ALL_SECTORS, block: None });
        }
    }

    pub fn sync(&mut self) {
        for write in self.unsynced.drain(..) {
            self.durable.apply(&write, write.sectors);
        }
        self.durable.len = self.cached.len;
    }

    /// Syncs whole blocks, and the length as far as they need, and nothing else.
    pub fn sync_range(&mut self, bytes: Range<u64>) {
        let numbers = bytes.start / BLOCK as u64..bytes.end.div_ceil(BLOCK as u64);
        for write in self.unsynced.extract_if(.., |write| numbers.contains(&write.number)) {
            self.durable.apply(&write, write.sectors);
        }
        self.durable.len = self.durable.len.max(bytes.end);
    }

    /// Some sectors get there. The rest never will, though they may go on reading back.
    pub fn fail_sync(&mut self, rng: &mut Rng) {
        self.write_some(rng);
        if rng.u8(..4) == 0 {
            self.cached.blocks = self.durable.blocks.clone();
        }
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty() && self.durable.len == self.cached.len
    }

    /// Keeps what was durable and any part of the rest. The length is the old, the new, or between.
    pub fn cut_power(&mut self, rng: &mut Rng) {
        self.write_some(rng);
        let (old, new) = (self.durable.len, self.cached.len);
        let between = rng.u64(old..=new).next_multiple_of(SECTOR as u64).min(new);
        self.durable.set_len([old, between, new, new][rng.usize(..4)]);
    }

    /// Drops the cache, which after a failed sync may differ though nothing is unsynced.
    pub fn reboot(&mut self) {
        self.cached = self.durable.clone();
    }

    fn write_some(&mut self, rng: &mut Rng) {
        let (manner, chosen) = (rng.u8(..6), rng.usize(..self.unsynced.len().max(1)));
        for (index, write) in self.unsynced.drain(..).enumerate() {
            let kept = match manner {
                0 => 0,
                1 => ALL_SECTORS,
                2 => rng.u8(..),
                3 => ALL_SECTORS * u8::from(rng.bool()),
                // All but one sector; and all up to one sector.
                4 if index == chosen => !(1 << rng.u8(..8)),
                5 if index == chosen => ALL_SECTORS >> rng.u8(..8),
                5 if index > chosen => 0,
                _ => ALL_SECTORS,
            };
            self.durable.apply(&write, write.sectors & kept);
        }
    }
}
