//! The kinds of redo record, and reading a record section by section.
//!
//! ```text
//! record:   kind u8, a stamp u64 unless the kind is STANDALONE or NOTED, then a section for each page
//! NOTED:    ends with a note, and the note's length u32. Redo passes over it: it is for the history.
//! section:  page u32, length u16, operations
//! ```
//!
//! Rules:
//! 1. A section needs nothing but its own page, so each page can be redone alone.
//! 2. A page's life begins with an image, which does not need even that.
//! 3. A code is never reused, and a record of an unknown kind is refused, never passed over.
//!
//! It touches only the bytes and the page that it is given.

use std::ops::Range;

use super::input::Input;
use super::op::{Applied, Op};
use crate::log::Lsn;
use crate::pool::{Page, PageId};
use crate::tree::page::address::PageNo;
use crate::tree::page::cell::CommitId;
use crate::tree::page::kind::PageKind;

const STANDALONE: u8 = 0;
const GATED_PART: u8 = 1;
const GATED_END: u8 = 2;
const PROVISIONAL: u8 = 3;
/// A standalone record with a note.
const NOTED: u8 = 4;

/// Records end at multiples of this, and so do the stamps that they give.
pub const STAMP_ALIGNMENT: u64 = 8;

/// Whether `stamp` is one past the end of a record, as only that of a gated commit is.
#[inline]
fn is_gated_stamp(stamp: Lsn) -> bool {
    stamp.0 % STAMP_ALIGNMENT == 1
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum RedoKind {
    /// A mini-transaction on its own. Its versions are stamped with the record's end.
    Standalone,
    /// One that adds provisional versions of this large commit.
    Provisional(CommitId),
    /// One of a *gated commit*, which is how release 0.1.0 made a large one. Its versions have this stamp.
    GatedPart(Lsn),
    /// The end of that commit. What it left in the tree stays.
    GatedEnd(Lsn),
}

impl RedoKind {
    #[inline]
    pub(super) fn encode(self, out: &mut Vec<u8>) {
        let gated = |stamp| {
            assert!(is_gated_stamp(stamp), "a gated commit has an ordinary stamp");
            stamp
        };
        let (code, stamp) = match self {
            Self::Standalone => return out.push(STANDALONE),
            Self::Provisional(id) => (PROVISIONAL, id.stamp()),
            Self::GatedPart(stamp) => (GATED_PART, gated(stamp)),
            Self::GatedEnd(stamp) => (GATED_END, gated(stamp)),
        };
        out.push(code);
        out.extend_from_slice(&stamp.0.to_le_bytes());
    }

    #[inline]
    fn decode(input: &mut Input<'_>) -> Option<Self> {
        let code = input.take()?;
        let mut stamp = || input.take().map(Lsn);
        match code {
            STANDALONE => Some(Self::Standalone),
            PROVISIONAL => CommitId::of(stamp()?).map(Self::Provisional),
            GATED_PART => stamp().filter(|&stamp| is_gated_stamp(stamp)).map(Self::GatedPart),
            GATED_END => stamp().filter(|&stamp| is_gated_stamp(stamp)).map(Self::GatedEnd),
            _ => None,
        }
    }
}

/// What a record says to the history. The tree does not look inside.
#[derive(Clone, Copy)]
pub struct Note<'n> {
    /// How long it may turn out to be.
    pub most_len: usize,
    /// Appends it. It runs under the record's latches, so it must not wait.
    pub write: &'n dyn Fn(&mut Vec<u8>),
}

impl Note<'_> {
    /// What it takes of a record besides its own bytes.
    pub const OVERHEAD: usize = size_of::<u32>();

    /// Ends a standalone `record` with it.
    pub(super) fn append_to(self, record: &mut Vec<u8>) {
        assert!(record[0] == STANDALONE, "a record of another kind is given a note");
        record[0] = NOTED;
        let start = record.len();
        (self.write)(record);
        let len = record.len() - start;
        assert!(len <= self.most_len, "a note is longer than was planned");
        record.extend_from_slice(&(len as u32).to_le_bytes());
    }
}

/// The note of a record, if it has one.
#[inline]
pub fn note_in(record: &[u8]) -> Option<&[u8]> {
    split_at_note(record).map(|(_, note)| note)
}

/// The sections and the note.
fn split_at_note(record: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, len) = record.strip_prefix(&[NOTED])?.split_last_chunk()?;
    rest.split_at_checked(rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?)
}

/// A record being read. It yields its sections, and ends with `None` in place of one that is malformed.
pub struct RedoRecord<'a> {
    pub kind: RedoKind,
    /// What its versions are stamped with.
    stamp: Lsn,
    sections: Input<'a>,
}

impl<'a> RedoRecord<'a> {
    /// Begins to read the record that ends at `end` in the log. `None` if its kind is unknown.
    #[inline]
    pub fn parse(bytes: &'a [u8], end: Lsn) -> Option<Self> {
        if bytes.first() == Some(&NOTED) {
            let sections = Input::new(split_at_note(bytes)?.0);
            return Some(Self { kind: RedoKind::Standalone, stamp: end, sections });
        }
        let mut input = Input::new(bytes);
        let kind = RedoKind::decode(&mut input)?;
        let stamp = match kind {
            RedoKind::Provisional(id) => id.stamp(),
            RedoKind::GatedPart(stamp) => stamp,
            RedoKind::Standalone | RedoKind::GatedEnd(_) => end,
        };
        Some(Self { kind, stamp, sections: input })
    }

    #[inline]
    fn take_section(&mut self) -> Option<Section<'a>> {
        let page = PageId(self.sections.take::<u32>()?.into());
        Some(Section { page, stamp: self.stamp, ops: Input::new(self.sections.counted_bytes()?) })
    }
}

impl<'a> Iterator for RedoRecord<'a> {
    type Item = Option<Section<'a>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.sections.is_empty() {
            return None;
        }
        let section = self.take_section();
        if section.is_none() {
            self.sections = Input::default();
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
    pub fn image_kind(&self) -> Option<PageKind> {
        let mut ops = self.ops;
        match Op::decode(&mut ops)? {
            Op::Image { kind, .. } => Some(kind),
            _ => None,
        }
    }

    /// The pages that it reserves for values which are written once. No earlier record of them counts.
    pub fn revoked(&self) -> impl Iterator<Item = Range<PageId>> {
        let (mut ops, first) = (self.ops, self.page.0 + 1);
        let is_map = PageNo::of(self.page).is_none();
        std::iter::from_fn(move || is_map.then(|| Op::decode(&mut ops))?).filter_map(move |op| match op {
            Op::Reserve { bits } => Some(PageId(first + bits.start as u64)..PageId(first + bits.end as u64)),
            _ => None,
        })
    }

    /// Whether all its operations are known and whole. It is for a section that is not applied.
    pub fn is_well_formed(&self) -> bool {
        let mut ops = self.ops;
        while !ops.is_empty() {
            if Op::decode(&mut ops).is_none() {
                return false;
            }
        }
        true
    }

    /// Changes `page`. `None` if an operation is unknown, is malformed, or does not fit the page.
    #[inline]
    pub fn apply(&self, page: &mut Page) -> Option<Applied> {
        let (mut ops, mut applied) = (self.ops, Applied::default());
        while !ops.is_empty() {
            applied.needs_vacuum |= Op::decode(&mut ops)?.apply(page, self.stamp)?.needs_vacuum;
        }
        Some(applied)
    }
}

#[cfg(test)]
mod tests;
