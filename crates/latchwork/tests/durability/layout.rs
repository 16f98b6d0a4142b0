//! The file formats, as far as tests need them to forge what passes its checksum.

use std::ops::Range;

use latchwork::testing::{checksum, checksum_at};

use crate::disk::SECTOR;

pub const BLOCK: usize = 8192;
/// Where a page begins in its block, and the log in a segment.
pub const PAGE_HEADER: usize = 16;
pub const SEGMENT_HEADER: usize = 4096;
/// Where a header sector's own fields begin.
pub const FIELDS: usize = 24;
pub const RECORD_HEADER: usize = 16;

/// The little-endian number of `len` bytes at `at`.
pub fn number(bytes: &[u8], at: usize, len: usize) -> u64 {
    bytes[at..at + len].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn set_number(bytes: &mut [u8], at: usize, len: usize, value: u64) {
    bytes[at..at + len].copy_from_slice(&value.to_le_bytes()[..len]);
}

/// Of a page file, a control file or a segment.
pub fn identity(file: &[u8]) -> u64 {
    number(file, FIELDS, 8)
}

pub fn seal_header(file: &mut [u8]) {
    set_number(file, 20, 4, 0);
    set_number(file, 20, 4, checksum(&file[..SECTOR]).into());
}

pub fn block_of(page: usize) -> Range<usize> {
    (page + 1) * BLOCK..(page + 2) * BLOCK
}

pub fn seal_block(block: &mut [u8], identity: u64, page: usize) {
    set_number(block, 0, 4, checksum_at(checksum(&block[4..]), [identity, page as u64, 0]).into());
}

/// The pages of a data file that have been written.
pub fn written_pages(data: &[u8]) -> Vec<usize> {
    (0..data.len() / BLOCK - 1).filter(|&page| number(data, block_of(page).start, 4) != 0).collect()
}

/// Where the records of a log's first segment lie in it, without their padding.
pub fn records(segment: &[u8]) -> Vec<Range<usize>> {
    let at = |start: usize| {
        let size = number(segment, start, 4) as usize;
        (size != 0).then(|| start..start + RECORD_HEADER + size % (1 << 29))
    };
    std::iter::successors(at(SEGMENT_HEADER), |record| at(record.end.next_multiple_of(8))).collect()
}

pub fn seal_record(record: &mut [u8], identity: u64, offset: usize) {
    let [size, epoch, lag] = [0, 4, 8].map(|at| number(record, at, 4));
    let place = [identity ^ epoch, (offset - SEGMENT_HEADER) as u64, size << 32 | lag];
    set_number(record, 12, 4, checksum_at(checksum(&record[RECORD_HEADER..]), place).into());
}
