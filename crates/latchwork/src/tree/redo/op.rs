//! The operations that a redo record makes on one page: decoding them, and applying them.
//!
//! ```text
//! IMAGE            front u16, back u16, the page's first and last bytes; zeros lie between
//! INSERT_VERSION   index u16, meta u16, key length u16, the key past the prefix, the value
//! REPLACE_VERSION  index u16, meta u16, the value
//! INSERT_LINK      index u16, stamp u64, child u32, key length u16, the key past the prefix
//! REMOVE           count u16, that many indexes u16
//! TRUNCATE         cells kept u16, the new upper fence: stamp u64, key length u16, key
//! SET_BITS         in use u8, first u16, count u16
//! SET_MAP_COUNT    count u32
//! STAMP            stamp u64, count u16, that many indexes u16 of provisional versions
//! SET_ALL_DEAD     marked u8
//! MARK_LINK        index u16, marked u8, since u64
//! WRITE_GRANULES   offset in the page u16, length u16, the bytes
//! SET_LINK         index u16, page u32; of an allocation map or a granule index
//! RESERVE          first u16, count u16; sets bits, and revokes all earlier redo of their pages
//! ABSORB           as IMAGE, of a leaf that borders on this one
//! TRUNCATE_FRONT   cells dropped u16, the new lower fence: stamp u64, key length u16, key
//! ```
//!
//! Rules:
//! 1. A code is never reused. An unknown code, flag or kind of page is refused, never passed over.
//! 2. Any bytes, on any page, give a result or `None`, and never a panic.
//!
//! It touches only the bytes and the page that it is given.

use std::ops::Range;

use super::input::Input;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page, PageView};
use crate::tree::page::address::PageNo;
use crate::tree::page::bitmap::{self, Allocation, PAGES_PER_MAP};
use crate::tree::page::cell::{LINK_SIZE, Meta, NEWEST, NOW, VersionKey};
use crate::tree::page::edit::{self, CellBody};
use crate::tree::page::granule;
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::StableNode;
use crate::tree::page::overflow::HEADER_LEN;

pub(super) mod code {
    pub const IMAGE: u8 = 1;
    pub const INSERT_VERSION: u8 = 2;
    pub const REPLACE_VERSION: u8 = 3;
    pub const INSERT_LINK: u8 = 4;
    pub const REMOVE: u8 = 5;
    pub const TRUNCATE: u8 = 6;
    pub const SET_BITS: u8 = 7;
    pub const SET_MAP_COUNT: u8 = 8;
    pub const STAMP: u8 = 9;
    pub const SET_ALL_DEAD: u8 = 10;
    pub const MARK_LINK: u8 = 11;
    pub const WRITE_GRANULES: u8 = 12;
    pub const SET_LINK: u8 = 13;
    pub const RESERVE: u8 = 14;
    pub const ABSORB: u8 = 15;
    pub const TRUNCATE_FRONT: u8 = 16;
}

#[derive(PartialEq, Eq, Debug)]
pub(super) enum Op<'a> {
    Image { kind: PageKind, front: &'a [u8], back: &'a [u8] },
    InsertVersion { index: usize, meta: Meta, suffix: &'a [u8], value: &'a [u8] },
    ReplaceVersion { index: usize, meta: Meta, value: &'a [u8] },
    InsertLink { index: usize, stamp: Lsn, child: &'a [u8], suffix: &'a [u8] },
    Remove { indexes: &'a [[u8; 2]] },
    Truncate { keep: usize, upper: VersionKey<'a> },
    SetBits { allocation: Allocation, bits: Range<usize> },
    SetMapCount { count: u32 },
    Stamp { stamp: Lsn, indexes: &'a [[u8; 2]] },
    SetAllDead { is_all_dead: bool },
    MarkLink { index: usize, since: Option<Lsn> },
    WriteGranules { at: usize, bytes: &'a [u8] },
    SetLink { index: u32, to: PageNo },
    Reserve { bits: Range<usize> },
    Absorb { front: &'a [u8], back: &'a [u8] },
    TruncateFront { dropped: usize, lower: VersionKey<'a> },
}

/// What applying operations did to their page.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Applied {
    /// It may now hold dead versions that only vacuum will remove.
    pub needs_vacuum: bool,
}

impl<'a> Op<'a> {
    /// Takes the next operation off `input`. `None` if it is unknown or malformed.
    #[inline(always)]
    pub fn decode(input: &mut Input<'a>) -> Option<Self> {
        match input.take()? {
            code::INSERT_VERSION => {
                let index = input.number()?;
                let meta = known_meta(input)?;
                let suffix = input.counted_bytes()?;
                Some(Self::InsertVersion { index, meta, suffix, value: input.bytes(meta.value_len())? })
            }
            code::REPLACE_VERSION => {
                let index = input.number()?;
                let meta = known_meta(input)?;
                Some(Self::ReplaceVersion { index, meta, value: input.bytes(meta.value_len())? })
            }
            code => Self::decode_rare(code, input),
        }
    }

    /// All that a put does not need, kept out of its code.
    #[inline(never)]
    fn decode_rare(code: u8, input: &mut Input<'a>) -> Option<Self> {
        match code {
            code::IMAGE => {
                let (front, back) = image(input)?;
                Some(Self::Image { kind: PageKind::from_code(*front.first()?)?, front, back })
            }
            code::INSERT_LINK => Some(Self::InsertLink {
                index: input.number()?,
                stamp: Lsn(input.take()?),
                child: input.bytes(LINK_SIZE)?,
                suffix: input.counted_bytes()?,
            }),
            code::REMOVE => Some(Self::Remove { indexes: indexes(input)? }),
            code::TRUNCATE => {
                let (keep, stamp) = (input.number()?, Lsn(input.take()?));
                Some(Self::Truncate { keep, upper: VersionKey { key: input.counted_bytes()?, stamp } })
            }
            code::SET_BITS => {
                let allocation = Allocation::from_code(input.take()?)?;
                let (first, count) = (input.number()?, input.number()?);
                Some(Self::SetBits { allocation, bits: first..first + count })
            }
            code::SET_MAP_COUNT => Some(Self::SetMapCount { count: input.take()? }),
            code::STAMP => {
                let stamp = Some(Lsn(input.take()?)).filter(|&stamp| stamp <= NOW)?;
                Some(Self::Stamp { stamp, indexes: indexes(input)? })
            }
            code::SET_ALL_DEAD => Some(Self::SetAllDead { is_all_dead: flag(input)? }),
            code::MARK_LINK => {
                let (index, is_marked, since) = (input.number()?, flag(input)?, Lsn(input.take()?));
                Some(Self::MarkLink { index, since: is_marked.then_some(since) })
            }
            code::WRITE_GRANULES => {
                let (at, bytes) = (input.number()?, input.counted_bytes()?);
                (at >= HEADER_LEN && at + bytes.len() <= PAGE_SIZE)
                    .then_some(Self::WriteGranules { at, bytes })
            }
            code::SET_LINK => {
                Some(Self::SetLink { index: input.number()? as u32, to: PageNo(input.take()?) })
            }
            code::RESERVE => {
                let (first, count) = (input.number()?, input.number()?);
                (first + count <= PAGES_PER_MAP).then_some(Self::Reserve { bits: first..first + count })
            }
            code::ABSORB => image(input).map(|(front, back)| Self::Absorb { front, back }),
            code::TRUNCATE_FRONT => {
                let (dropped, stamp) = (input.number()?, Lsn(input.take()?));
                Some(Self::TruncateFront {
                    dropped,
                    lower: VersionKey { key: input.counted_bytes()?, stamp },
                })
            }
            _ => None,
        }
    }

    /// Changes `page`, and gives any new version `stamp`. `None` if it does not fit the page.
    #[inline(always)]
    pub fn apply(self, page: &mut Page, stamp: Lsn) -> Option<Applied> {
        let is_leaf = StableNode::new(page).is_leaf();
        match self {
            Self::InsertVersion { index, meta, suffix, value } if is_leaf => {
                edit::insert(page, index, suffix, CellBody { stamp, meta, value })?;
                Some(Applied { needs_vacuum: stamp <= NOW && leaves_work_for_vacuum(page, index, meta) })
            }
            Self::ReplaceVersion { index, meta, value } if is_leaf && stamp <= NOW => {
                edit::replace(page, index, CellBody { stamp, meta, value })?;
                Some(Applied { needs_vacuum: meta.is_tombstone() })
            }
            rare => rare.apply_rare(page),
        }
    }

    #[inline(never)]
    fn apply_rare(self, page: &mut Page) -> Option<Applied> {
        let is_leaf = StableNode::new(page).is_leaf();
        match (self, PageKind::of(PageView::of(page))) {
            (Self::Image { kind, front, back }, _) => return apply_image(page, kind, front, back),
            (Self::InsertLink { index, stamp, child, suffix }, Some(PageKind::Node)) if !is_leaf => {
                edit::insert(page, index, suffix, CellBody { stamp, meta: Meta::LINK, value: child })?;
            }
            (Self::Remove { indexes }, Some(PageKind::Node)) => {
                let provisional_before = StableNode::new(page).has_provisional();
                edit::remove(page, indexes.iter().map(|&index| u16::from_le_bytes(index).into()))?;
                // What an aborted commit leaves may be worth merging.
                return Some(Applied {
                    needs_vacuum: is_leaf && provisional_before && StableNode::new(page).is_sparse(),
                });
            }
            (Self::Stamp { stamp, indexes }, Some(PageKind::Node)) if is_leaf => {
                let mut needs_vacuum = false;
                for index in indexes.iter().map(|&index| u16::from_le_bytes(index).into()) {
                    let meta = StableNode::new(page).cell(index).meta;
                    let index = edit::stamp(page, index, stamp)?;
                    needs_vacuum |= leaves_work_for_vacuum(page, index, meta);
                }
                return Some(Applied { needs_vacuum });
            }
            (Self::SetAllDead { is_all_dead }, Some(PageKind::Node)) => edit::set_all_dead(page, is_all_dead),
            (Self::MarkLink { index, since }, Some(PageKind::Node)) if !is_leaf => {
                edit::mark_link(page, index, since)?;
            }
            (Self::Truncate { keep, upper }, Some(PageKind::Node)) => edit::truncate(page, keep, upper)?,
            (Self::TruncateFront { dropped, lower }, _) if is_leaf => {
                edit::truncate_front(page, dropped, lower)?;
                // Vacuum may have come for this leaf by its old fence, and now finds the one before.
                return Some(Applied { needs_vacuum: StableNode::new(page).needs_vacuum() });
            }
            (Self::Absorb { front, back }, _) => {
                let mut other = [0; PAGE_SIZE];
                let applied = apply_image(&mut other, PageKind::Node, front, back)?;
                // Where a key went on past the fence, its versions have come together.
                let joins_versions = |fence: VersionKey<'_>| fence.stamp != NEWEST;
                let other = StableNode::new(&other);
                edit::absorb(page, other)?;
                let has_joined = joins_versions(other.lower()) || other.upper().is_some_and(joins_versions);
                return Some(Applied { needs_vacuum: applied.needs_vacuum || has_joined });
            }
            (Self::SetBits { allocation, bits }, Some(PageKind::Map | PageKind::GranuleMap)) => {
                bitmap::set_bits(page, bits, allocation)?;
            }
            (Self::Reserve { bits }, Some(PageKind::Map)) => bitmap::set_bits(page, bits, Allocation::InUse)?,
            (Self::SetLink { index, to }, _) => granule::set_link(page, index, to)?,
            (Self::WriteGranules { at, bytes }, Some(PageKind::Shared)) => {
                page[at..at + bytes.len()].copy_from_slice(bytes);
            }
            (Self::SetMapCount { count }, Some(PageKind::Map)) => bitmap::set_map_count(page, count),
            _ => return None,
        }
        Some(Applied::default())
    }
}

/// Whether the new version at `index` is a tombstone, or supersedes an overflow value.
#[inline(always)]
fn leaves_work_for_vacuum(page: &Page, index: usize, meta: Meta) -> bool {
    let (leaf, older) = (StableNode::new(page), index + 1);
    meta.is_tombstone()
        || older < leaf.count() && leaf.have_same_key(index, older) && leaf.cell(older).meta.is_overflow()
}

fn indexes<'a>(input: &mut Input<'a>) -> Option<&'a [[u8; 2]]> {
    let count = input.number()?;
    Some(input.bytes(count * size_of::<u16>())?.as_chunks().0)
}

/// A page's first and last bytes.
fn image<'a>(input: &mut Input<'a>) -> Option<(&'a [u8], &'a [u8])> {
    let (front_len, back_len) = (input.number()?, input.number()?);
    Some((input.bytes(front_len)?, input.bytes(back_len)?)).filter(|_| front_len + back_len <= PAGE_SIZE)
}

fn flag(input: &mut Input<'_>) -> Option<bool> {
    input.take::<u8>().filter(|&byte| byte <= 1).map(|byte| byte == 1)
}

#[inline]
fn known_meta(input: &mut Input<'_>) -> Option<Meta> {
    let meta = Meta(input.take()?);
    meta.is_known().then_some(meta)
}

fn apply_image(page: &mut Page, kind: PageKind, front: &[u8], back: &[u8]) -> Option<Applied> {
    let gap = front.len()..PAGE_SIZE - back.len();
    page[..gap.start].copy_from_slice(front);
    page[gap.end..].copy_from_slice(back);
    page[gap].fill(0);
    let node = StableNode::new(page);
    if kind == PageKind::Node && !node.has_only_known_cells() {
        return None;
    }
    Some(Applied { needs_vacuum: node.needs_vacuum() })
}
