//! Reading the allocation maps: how many there are, and how much of the file they show in use.
//!
//! Rules:
//! 1. A page that stands where a map should, and is of another kind, is damage. Its bytes are never
//!    taken for bits.
//!
//! It touches only the pool.

use super::fetch::{copy_page, unexpected_page};
use crate::Result;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE, Page, PageView, PoolClient};
use crate::tree::page::address::{MOST_MAPS, map_id};
use crate::tree::page::bitmap;
use crate::tree::page::kind::PageKind;

/// Begins an optimistic read of the map of this number.
pub fn read_map(pages: PoolClient<'_>, number: u32) -> Result<OptimisticRead<'_>> {
    loop {
        let read = pages.read_optimistic(map_id(number), Heat::Warm)?;
        if PageKind::Map.is_kind_of(read.view()) {
            return Ok(read);
        }
        if read.is_valid() {
            return Err(unexpected_page(pages, read.id));
        }
    }
}

/// Copies the map of this number, as it is now.
pub fn copy_map(pages: PoolClient<'_>, number: u32, out: &mut Page) -> Result<()> {
    copy_page(pages, map_id(number), Heat::Warm, out)?;
    if PageKind::Map.is_kind_of(PageView::of(out)) {
        Ok(())
    } else {
        Err(unexpected_page(pages, map_id(number)))
    }
}

pub fn map_count(pages: PoolClient<'_>) -> Result<u32> {
    loop {
        let first = read_map(pages, 0)?;
        let count = bitmap::map_count(first.view());
        if first.is_valid() {
            let is_possible = (1..=MOST_MAPS).contains(&count);
            return if is_possible { Ok(count) } else { Err(unexpected_page(pages, first.id)) };
        }
    }
}

#[derive(Default)]
pub struct PageCounts {
    /// The pages up to the last one in use, maps included.
    pub spanned: u64,
    /// How many of those are free.
    pub free: u64,
}

pub fn page_counts(pages: PoolClient<'_>) -> Result<PageCounts> {
    let (mut spanned, mut in_use) = (0, 0);
    let mut map = [0; PAGE_SIZE];
    for number in 0..map_count(pages)? {
        copy_map(pages, number, &mut map)?;
        let usage = bitmap::usage(PageView::of(&map));
        // The map is itself a page in use.
        in_use += 1 + usage.in_use;
        spanned = map_id(number).0 + 1 + usage.spanned;
    }
    Ok(PageCounts { spanned, free: spanned - in_use })
}
