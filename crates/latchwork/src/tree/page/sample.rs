//! For tests: leaves as plain lists of versions, and random ones, sound and damaged.

use fastrand::Rng;

use super::cell::{MAX_INLINE, Meta, VersionKey};
use super::edit::{self, CellBody, NodeBuilder};
use super::node::{LEAF, StableNode};
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page};

/// What every random key begins with, and the fences that make it a leaf's prefix.
pub const PREFIX: &[u8] = b"table/";
pub const LOWER: VersionKey<'static> = VersionKey { key: PREFIX, ..VersionKey::LOWEST };
pub const UPPER: VersionKey<'static> = VersionKey { key: b"table/z", ..VersionKey::LOWEST };
/// Random stamps are multiples of eight, up to this.
pub const LAST_STAMP: u64 = 400;

#[derive(Clone, PartialEq, Eq, Debug)]
pub struct Version {
    pub key: Vec<u8>,
    pub stamp: Lsn,
    pub meta: Meta,
    pub value: Vec<u8>,
}

impl Version {
    pub fn put(key: &[u8], stamp: u64, value: &[u8]) -> Self {
        Self { key: key.into(), stamp: Lsn(stamp), meta: Meta::inline(value.len()), value: value.into() }
    }

    pub fn tombstone(key: &[u8], stamp: u64) -> Self {
        Self { meta: Meta::TOMBSTONE, ..Self::put(key, stamp, b"") }
    }

    pub fn overflow(key: &[u8], stamp: u64) -> Self {
        Self { meta: Meta::OVERFLOW, ..Self::put(key, stamp, &[1; 8]) }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let (key, stamp) = (random_key(rng), 8 * rng.u64(1..=LAST_STAMP / 8));
        let mut version = match rng.u8(..20) {
            0..4 => Self::tombstone(&key, stamp),
            4..6 => Self::overflow(&key, stamp),
            6 => Self::put(&key, stamp, &vec![rng.u8(..); rng.usize(..=MAX_INLINE - key.len())]),
            _ => Self::put(&key, stamp, &vec![rng.u8(..); rng.usize(..40)]),
        };
        if rng.bool() {
            version.meta = version.meta.durable();
        }
        version
    }

    pub fn place(&self) -> VersionKey<'_> {
        VersionKey { key: &self.key, stamp: self.stamp }
    }

    pub fn body(&self) -> CellBody<'_> {
        CellBody { stamp: self.stamp, meta: self.meta, value: &self.value }
    }
}

/// From so few letters that keys repeat, share their heads, and begin with each other. Zero is one
/// of the letters, since heads are padded with it.
pub fn random_key(rng: &mut Rng) -> Vec<u8> {
    let len = if rng.u8(..30) == 0 { rng.usize(..1500) } else { rng.usize(..7) };
    let letters = std::iter::repeat_with(|| [0, b'a', b'b'][rng.usize(..3)]);
    PREFIX.iter().copied().chain(letters.take(len)).collect()
}

/// A leaf with these fences, and those of `versions` that fit before one does not.
pub fn leaf_between(lower: VersionKey<'_>, upper: Option<VersionKey<'_>>, versions: &[Version]) -> Page {
    let mut page = [0; PAGE_SIZE];
    NodeBuilder::new(&mut page, LEAF, lower, upper);
    for version in versions {
        let leaf = StableNode::new(&page);
        let (index, suffix) = (leaf.seek(version.place()), leaf.suffix_of(&version.key));
        if edit::insert(&mut page, index, suffix, version.body()).is_none() {
            break;
        }
    }
    page
}

/// A leaf with no fences.
pub fn leaf_of(versions: &[Version]) -> Page {
    leaf_between(VersionKey::LOWEST, None, versions)
}

/// A leaf with up to `most` versions, inserted in no order, with a prefix or without.
pub fn random_leaf(rng: &mut Rng, most: usize) -> Page {
    let mut versions: Vec<_> = (0..most).map(|_| Version::random(rng)).collect();
    versions.sort_by(|first, second| first.place().order(second.place()));
    versions.dedup_by(|first, second| first.place() == second.place());
    rng.shuffle(&mut versions);
    if rng.bool() { leaf_between(LOWER, Some(UPPER), &versions) } else { leaf_of(&versions) }
}

/// A random leaf with some bytes overwritten, mostly in its header and its slots.
pub fn damaged_leaf(rng: &mut Rng) -> Page {
    let mut page = random_leaf(rng, 100);
    for _ in 0..rng.usize(1..8) {
        let reach = [40, 400, PAGE_SIZE][rng.usize(..3)];
        page[rng.usize(..reach)] = [0, u8::MAX, rng.u8(..)][rng.usize(..3)];
    }
    page
}

/// What a node holds, in its order.
pub fn versions_in(page: &Page) -> Vec<Version> {
    let node = StableNode::new(page);
    node.cells()
        .map(|cell| Version {
            key: node.key(&cell),
            stamp: cell.stamp,
            meta: cell.meta,
            value: node.bytes(cell.value()).into(),
        })
        .collect()
}
