//! Writing a redo record, in the layouts that `record` and `op` give.
//!
//! Rules:
//! 1. Nothing is logged that redo would refuse to decode, since that would leave a database that
//!    cannot be opened. So each method asserts what its decoder checks, in every build.
//! 2. A caller checks whatever it took from a page first, and reports damage as an error.
//!
//! It touches only its own buffer.

use std::ops::Range;

use zerocopy::{Immutable, IntoBytes};

use super::op::code;
use super::record::{Note, RedoKind};
use crate::disk::format::write;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page, PageId};
use crate::tree::page::address::PageNo;
use crate::tree::page::bitmap::{Allocation, PAGES_PER_MAP};
use crate::tree::page::cell::{MAX_KEY, Meta, NOW, VersionKey};
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::StableNode;
use crate::tree::page::{granule, overflow};

pub struct RedoBuilder {
    bytes: Vec<u8>,
    /// Where the open section's operations begin, just after its length. Zero before the first.
    ops_at: usize,
}

impl RedoBuilder {
    /// Starts a record in a buffer that is reused.
    #[inline]
    pub fn new(mut buffer: Vec<u8>, kind: RedoKind) -> Self {
        buffer.clear();
        kind.encode(&mut buffer);
        Self { bytes: buffer, ops_at: 0 }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Gives the buffer up for another record.
    #[inline]
    pub fn take_buffer(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// Nothing may follow it.
    #[inline(never)]
    pub fn end_with(&mut self, note: Note<'_>) {
        note.append_to(&mut self.bytes);
        self.ops_at = 0;
    }

    /// The operations that follow are for `page`.
    #[inline(always)]
    pub fn begin_section(&mut self, page: PageId) {
        self.put(u32::try_from(page.0).expect("a page's number fits a record")).number(0);
        self.ops_at = self.bytes.len();
    }

    /// The page becomes this node.
    pub fn node_image(&mut self, page: &Page) {
        self.put(code::IMAGE).node(page).end_op();
    }

    /// The page takes in this leaf, which borders on it.
    pub fn absorb(&mut self, leaf: &Page) {
        self.put(code::ABSORB).node(leaf).end_op();
    }

    /// The page becomes this piece of an overflow value.
    pub fn overflow_image(&mut self, piece: &[u8]) {
        self.put(code::IMAGE).image_lengths(overflow::HEADER_LEN + piece.len(), 0);
        self.put(overflow::header(PageKind::Overflow)).append(piece).end_op();
    }

    /// The page becomes one of `kind` with nothing but zeros in it.
    pub fn empty_image(&mut self, kind: PageKind) {
        self.put(code::IMAGE).image_lengths(size_of::<PageKind>(), 0).put(kind as u8).end_op();
    }

    pub fn granule_map_image(&mut self, number: u32) {
        let header = granule::map_header(number);
        self.put(code::IMAGE).image_lengths(header.len(), 0).put(header).end_op();
    }

    fn node(&mut self, page: &Page) -> &mut Self {
        let node = StableNode::new(page);
        assert!(node.level().is_some() && node.has_only_known_cells(), "an image is of no node");
        let (front, back) = (node.bytes(0..node.slots_end()), node.bytes(node.heap_start()..PAGE_SIZE));
        self.image_lengths(front.len(), back.len()).append(front).append(back)
    }

    fn image_lengths(&mut self, front_len: usize, back_len: usize) -> &mut Self {
        assert!(front_len + back_len <= PAGE_SIZE, "an image is larger than a page");
        self.number(front_len).number(back_len)
    }

    pub fn write_granules(&mut self, at: usize, bytes: &[u8]) {
        assert!(
            at >= overflow::HEADER_LEN && at + bytes.len() <= PAGE_SIZE,
            "bytes lie outside the granules"
        );
        self.put(code::WRITE_GRANULES).number(at).number(bytes.len()).append(bytes).end_op();
    }

    pub fn set_link(&mut self, index: u32, to: PageNo) {
        self.put(code::SET_LINK).number(index as usize).put(to.0).end_op();
    }

    #[inline(always)]
    pub fn insert_version(&mut self, index: usize, meta: Meta, suffix: &[u8], value: &[u8]) {
        assert_describes(meta, value);
        assert!(suffix.len() <= MAX_KEY, "a key is too long for a cell");
        // One array, so that the buffer's room is checked once.
        let fields = [index as u16, meta.0, suffix.len() as u16];
        self.put(code::INSERT_VERSION).put(fields).append(suffix).append(value).end_op();
    }

    #[inline(always)]
    pub fn replace_version(&mut self, index: usize, meta: Meta, value: &[u8]) {
        assert_describes(meta, value);
        self.put(code::REPLACE_VERSION).put([index as u16, meta.0]).append(value).end_op();
    }

    /// `fence` is the child's lower fence, past the prefix of this page.
    pub fn insert_link(&mut self, index: usize, fence: VersionKey<'_>, child: PageNo) {
        assert!(fence.key.len() <= MAX_KEY, "a fence is longer than any key");
        self.put(code::INSERT_LINK).number(index).put(fence.stamp.0).put(child.0);
        self.number(fence.key.len()).append(fence.key).end_op();
    }

    pub fn remove(&mut self, indexes: &[u16]) {
        assert!(indexes.is_sorted_by(|earlier, later| earlier < later), "cells are removed out of order");
        self.put(code::REMOVE).number(indexes.len()).append(indexes.as_bytes()).end_op();
    }

    /// `indexes` are of provisional versions, each of another key.
    pub fn stamp(&mut self, indexes: &[u16], stamp: Lsn) {
        assert!(stamp <= NOW, "a version is given a provisional stamp");
        self.put(code::STAMP).put(stamp.0).number(indexes.len()).append(indexes.as_bytes()).end_op();
    }

    pub fn set_all_dead(&mut self, is_all_dead: bool) {
        self.put(code::SET_ALL_DEAD).put(is_all_dead).end_op();
    }

    /// `None` clears the mark.
    pub fn mark_link(&mut self, index: usize, since: Option<Lsn>) {
        self.put(code::MARK_LINK)
            .number(index)
            .put(since.is_some())
            .put(since.unwrap_or_default().0)
            .end_op();
    }

    pub fn truncate(&mut self, keep: usize, upper: VersionKey<'_>) {
        assert!(upper.key.len() <= MAX_KEY, "a fence is longer than any key");
        self.put(code::TRUNCATE).number(keep).put(upper.stamp.0);
        self.number(upper.key.len()).append(upper.key).end_op();
    }

    pub fn truncate_front(&mut self, dropped: usize, lower: VersionKey<'_>) {
        assert!(lower.key.len() <= MAX_KEY, "a fence is longer than any key");
        self.put(code::TRUNCATE_FRONT).number(dropped).put(lower.stamp.0);
        self.number(lower.key.len()).append(lower.key).end_op();
    }

    pub fn reserve(&mut self, bits: Range<usize>) {
        assert!(bits.end <= PAGES_PER_MAP, "bits pass the end of their map");
        self.put(code::RESERVE).number(bits.start).number(bits.len()).end_op();
    }

    pub fn set_bits(&mut self, bits: Range<usize>, allocation: Allocation) {
        assert!(bits.end <= PAGES_PER_MAP, "bits pass the end of their map");
        self.put(code::SET_BITS).put(allocation as u8).number(bits.start).number(bits.len()).end_op();
    }

    pub fn set_map_count(&mut self, count: u32) {
        self.put(code::SET_MAP_COUNT).put(count).end_op();
    }

    #[inline]
    fn put(&mut self, value: impl IntoBytes + Immutable) -> &mut Self {
        self.append(value.as_bytes())
    }

    /// An index, a count or a length.
    #[inline]
    fn number(&mut self, value: usize) -> &mut Self {
        self.put(u16::try_from(value).expect("a number fits its field"))
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// Counts the operation just written into its section.
    #[inline]
    fn end_op(&mut self) {
        let len_at = self.ops_at.checked_sub(size_of::<u16>()).expect("an operation is in a section");
        let len = u16::try_from(self.bytes.len() - self.ops_at).expect("a section's length fits its field");
        write(&mut self.bytes, len_at, len);
    }
}

#[inline]
fn assert_describes(meta: Meta, value: &[u8]) {
    assert!(meta.is_known() && meta.value_len() == value.len(), "a meta word does not describe its value");
}
