//! The tree's log records, and applying them to pages.
//!
//! ```text
//! record:   kind u8, a stamp u64 unless the kind is PLAIN, then a section for each page
//! section:  page u32, length u16, operations
//!
//! IMAGE    front u16, back u16, the page's first and last bytes; zeros lie between
//! INSERT   index u16, meta u16, key length u16, the key past the prefix, the value
//! REPLACE  index u16, meta u16, the value
//! LINK     index u16, stamp u64, child u32, key length u16, the key past the prefix
//! REMOVE   count u16, that many indexes u16
//! CUT      cells kept u16, the new upper fence: stamp u64, key length u16, key
//! BITS     allocated u8, first u16, count u16
//! MAPS     count u32
//! ```
//!
//! A section needs nothing but its own page, so each page can be redone alone. A page's life begins
//! with an image, which does not need even that.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::node::{HEAP, Meta, SLOT, SLOTS, Still, Target};
use super::space::{self, PageNo};
use super::{edit, kind};
use crate::disk::format::write;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page, PageId};

const PLAIN: u8 = 0;
const LARGE_STEP: u8 = 1;
const LARGE_END: u8 = 2;

const IMAGE: u8 = 1;
const INSERT: u8 = 2;
const REPLACE: u8 = 3;
const LINK: u8 = 4;
const REMOVE: u8 = 5;
const CUT: u8 = 6;
const BITS: u8 = 7;
const MAPS: u8 = 8;

/// What a record is part of.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// Nothing: its versions are stamped with its own end.
    Plain,
    /// The large commit whose versions have this stamp.
    LargeStep(Lsn),
    /// The end of one. What it left in the tree stays.
    LargeEnd(Lsn),
}

/// A record being written.
pub struct Draft {
    pub bytes: Vec<u8>,
    /// Where the open section's operations begin.
    section: usize,
}

impl Draft {
    /// Starts a record in a buffer that is reused.
    #[inline]
    pub fn new(mut bytes: Vec<u8>, part: Part) -> Self {
        bytes.clear();
        let mut draft = Self { bytes, section: 0 };
        match part {
            Part::Plain => draft.put(PLAIN),
            Part::LargeStep(stamp) => draft.put(LARGE_STEP).put(stamp.0),
            Part::LargeEnd(stamp) => draft.put(LARGE_END).put(stamp.0),
        };
        draft
    }

    #[inline]
    fn put(&mut self, value: impl IntoBytes + Immutable) -> &mut Self {
        self.bytes.extend_from_slice(value.as_bytes());
        self
    }

    #[inline]
    fn number(&mut self, value: usize) -> &mut Self {
        self.put(value as u16)
    }

    /// Adds the last bytes of an operation, and counts it into its section.
    #[inline]
    fn end(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        let len = self.bytes.len() - self.section;
        write(&mut self.bytes, self.section - 2, len as u16);
    }

    #[inline]
    pub fn begin_section(&mut self, page: PageId) {
        self.put(page.0 as u32).number(0);
        self.section = self.bytes.len();
    }

    /// The page becomes the parts of `front`, then zeros, then `back`.
    pub fn image(&mut self, front: [&[u8]; 2], back: &[u8]) {
        self.put(IMAGE)
            .number(front[0].len() + front[1].len())
            .number(back.len())
            .end(&[front[0], front[1], back]);
    }

    pub fn node_image(&mut self, page: &Page) {
        let node = Still::new(page);
        self.image(
            [node.bytes(0..SLOTS + node.count() * SLOT), &[]],
            node.bytes(node.field(HEAP)..PAGE_SIZE),
        );
    }

    pub fn free_image(&mut self) {
        self.image([&[kind::FREE], &[]], &[]);
    }

    #[inline]
    pub fn insert(&mut self, index: usize, meta: Meta, suffix: &[u8], value: &[u8]) {
        self.put(INSERT).put([index as u16, meta.0, suffix.len() as u16]).end(&[suffix, value]);
    }

    #[inline]
    pub fn replace(&mut self, index: usize, meta: Meta, value: &[u8]) {
        self.put(REPLACE).put([index as u16, meta.0]).end(&[value]);
    }

    pub fn link(&mut self, index: usize, suffix: &[u8], stamp: Lsn, child: PageNo) {
        self.put(LINK).number(index).put(stamp.0).put(child.0).number(suffix.len()).end(&[suffix]);
    }

    pub fn remove(&mut self, indexes: &[u16]) {
        self.put(REMOVE).number(indexes.len()).end(&[indexes.as_bytes()]);
    }

    pub fn cut(&mut self, keep: usize, upper: Target<'_>) {
        self.put(CUT).number(keep).put(upper.stamp.0).number(upper.key.len()).end(&[upper.key]);
    }

    pub fn bits(&mut self, allocated: bool, bits: std::ops::Range<usize>) {
        self.put(BITS).put(u8::from(allocated)).number(bits.start).number(bits.len()).end(&[]);
    }

    pub fn maps(&mut self, count: u32) {
        self.put(MAPS).put(count).end(&[]);
    }
}

/// Bytes being parsed.
#[derive(Clone, Copy)]
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let value;
        (value, self.0) = T::read_from_prefix(self.0).ok()?;
        Some(value)
    }

    #[inline]
    fn number(&mut self) -> Option<usize> {
        self.take::<u16>().map(usize::from)
    }

    #[inline]
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    fn counted(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.bytes(len)
    }
}

/// A record being read. It yields its sections, and ends with `None` in place of one that is malformed.
pub struct Record<'a> {
    pub part: Part,
    end: Lsn,
    rest: Input<'a>,
}

impl<'a> Record<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8], end: Lsn) -> Option<Self> {
        let mut rest = Input(bytes);
        let part = match rest.take()? {
            PLAIN => Part::Plain,
            LARGE_STEP => Part::LargeStep(Lsn(rest.take()?)),
            LARGE_END => Part::LargeEnd(Lsn(rest.take()?)),
            _ => return None,
        };
        Some(Self { part, end, rest })
    }

    #[inline]
    fn section(&mut self) -> Option<Section<'a>> {
        let stamp = if let Part::LargeStep(stamp) = self.part { stamp } else { self.end };
        Some(Section {
            page: PageId(self.rest.take::<u32>()?.into()),
            stamp,
            ops: Input(self.rest.counted()?),
        })
    }
}

impl<'a> Iterator for Record<'a> {
    type Item = Option<Section<'a>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let section = (!self.rest.0.is_empty()).then(|| self.section())?;
        if section.is_none() {
            self.rest = Input(&[]);
        }
        Some(section)
    }
}

/// What one record does to one page.
pub struct Section<'a> {
    pub page: PageId,
    stamp: Lsn,
    ops: Input<'a>,
}

impl Section<'_> {
    /// The kind of page that it makes, if it begins with an image.
    pub fn image_kind(&self) -> Option<u8> {
        (self.ops.0.first() == Some(&IMAGE)).then(|| self.ops.0.get(5).copied().unwrap_or(kind::FREE))
    }

    /// Changes `page`, and says whether that may have left it untidy. `None` if it does not fit.
    #[inline]
    pub fn apply(&self, page: &mut Page) -> Option<bool> {
        let (mut ops, mut untidy) = (self.ops, false);
        while let Some(op) = ops.take::<u8>() {
            untidy |= match (op, page[0]) {
                (INSERT, kind::NODE) => {
                    let (index, meta, key_len) = (ops.number()?, Meta(ops.take()?), ops.number()?);
                    edit::insert(page, index, ops.bytes(key_len)?, self.stamp, meta, ops.bytes(meta.len())?)?;
                    let node = Still::new(page);
                    let buries_overflow = index + 1 < node.count()
                        && node.superseded_at(index + 1).is_some()
                        && node.cell(index + 1).meta.has(Meta::OVERFLOW);
                    meta.has(Meta::TOMBSTONE) || buries_overflow
                }
                (REPLACE, kind::NODE) => {
                    let (index, meta) = (ops.number()?, Meta(ops.take()?));
                    edit::replace(page, index, self.stamp, meta, ops.bytes(meta.len())?)?;
                    meta.has(Meta::TOMBSTONE)
                }
                _ => apply_rare(op, &mut ops, page)?,
            };
        }
        Some(untidy)
    }
}

fn apply_rare(op: u8, ops: &mut Input<'_>, page: &mut Page) -> Option<bool> {
    match (op, page[0]) {
        (IMAGE, _) => {
            let (front, back) = (ops.number()?, ops.number()?);
            let gap_end = PAGE_SIZE.checked_sub(back).filter(|&gap_end| gap_end >= front)?;
            page[..front].copy_from_slice(ops.bytes(front)?);
            page[front..gap_end].fill(0);
            page[gap_end..].copy_from_slice(ops.bytes(back)?);
            return Some(Still::new(page).is_untidy());
        }
        (LINK, kind::NODE) => {
            let (index, stamp, child) = (ops.number()?, Lsn(ops.take()?), ops.bytes(4)?);
            edit::insert(page, index, ops.counted()?, stamp, Meta(4), child)
        }
        (REMOVE, kind::NODE) => {
            let count = ops.number()?;
            edit::remove(
                page,
                ops.bytes(2 * count)?.as_chunks().0.iter().map(|&index| u16::from_le_bytes(index).into()),
            )
        }
        (CUT, kind::NODE) => {
            let (keep, stamp) = (ops.number()?, Lsn(ops.take()?));
            edit::cut(page, keep, Target { key: ops.counted()?, stamp })
        }
        (BITS, kind::MAP) => {
            let (allocated, first, count) = (ops.take::<u8>()? != 0, ops.number()?, ops.number()?);
            space::set_bits(page, first..first + count, allocated)
        }
        (MAPS, kind::MAP) => ops.take::<u32>().map(|count| write(page, space::MAP_COUNT, count)),
        _ => None,
    }
    .map(|()| false)
}
