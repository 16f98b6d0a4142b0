//! Pages that can be checked on their own: a number, a count, and the count's low byte throughout.

use latchwork::pool::{Options, PAGE_SIZE, PageId, Pool};

use crate::support::{HANG, Site};

/// How many frames the smallest cache has.
pub const FRAMES: u64 = 32;
pub const FIRST: PageId = PageId::new(0);

pub fn small() -> Options {
    Options::new().cache_size(FRAMES as usize * 8192).timeout(HANG)
}

pub fn open(site: &Site) -> Pool {
    small().open(site.path("pages")).unwrap()
}

/// Adds `count` pages, each with a count of zero, and flushes.
pub fn grow(pool: Pool, count: u64) -> Pool {
    for _ in 0..count {
        let mut page = pool.allocate().unwrap();
        let id = page.id();
        stamp(&mut page, id, 0);
    }
    pool.flush().unwrap();
    pool
}

pub fn ids(numbers: std::ops::Range<u64>) -> impl Iterator<Item = PageId> {
    numbers.map(PageId::new)
}

pub fn stamp(page: &mut [u8; PAGE_SIZE], id: PageId, count: u64) {
    page[..8].copy_from_slice(&id.get().to_le_bytes());
    page[8..16].copy_from_slice(&count.to_le_bytes());
    page[16..].fill(count as u8);
}

/// The count of a page, which must be whole.
#[track_caller]
pub fn count_of(page: &[u8; PAGE_SIZE], id: PageId) -> u64 {
    assert_eq!(page[..8], id.get().to_le_bytes(), "another page in place of {id}");
    assert!(page[16] == page[8] && page[16..PAGE_SIZE - 1] == page[17..], "page {id} is torn");
    u64::from_le_bytes(*page[8..].first_chunk().unwrap())
}

#[track_caller]
pub fn count(pool: &Pool, id: PageId) -> u64 {
    count_of(&pool.read(id).unwrap(), id)
}

pub fn add_one(pool: &Pool, id: PageId) {
    let mut page = pool.write(id).unwrap();
    let count = count_of(&page, id);
    stamp(&mut page, id, count + 1);
}

/// Checks a page in one of the ways to read it.
pub fn read_at_random(pool: &Pool, id: PageId, random: &mut fastrand::Rng) -> u64 {
    match random.u8(..3) {
        0 => count(pool, id),
        1 => count_of(&pool.read_cold(id).unwrap(), id),
        _ => {
            let mut copy = [0; PAGE_SIZE];
            pool.read_optimistic(id, |page| page.copy_to(0, &mut copy)).unwrap();
            count_of(&copy, id)
        }
    }
}
