//! The pool, while nobody dies.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use latchwork::log::Lsn;
use latchwork::pool::{Options, PAGE_SIZE, PageId, Pool};
use latchwork::{Db, Error};

use crate::pages::*;
use crate::steps::*;
use crate::support::{Site, sized};

/// A page as the file holds it.
fn on_disk(site: &Site, id: PageId) -> [u8; PAGE_SIZE] {
    *fs::read(site.path("pages")).unwrap()[(id.get() as usize + 1) * 8192 + 16..].first_chunk().unwrap()
}

pub fn hold_first_for_writing(site: &Site, _: u64) {
    let pool = open(site);
    let mut page = pool.write(FIRST).unwrap();
    let count = count_of(&page, FIRST);
    page[100..200].fill(255);
    site.pause();
    stamp(&mut page, FIRST, count + 1);
}

#[test]
fn processes_that_allocate_at_once_get_distinct_pages_of_zeros() {
    let site = Site::new();
    finish(site.spawn_many(4, |site, _| {
        let pool = open(site);
        for _ in 0..50 {
            let mut page = pool.allocate().unwrap();
            let id = page.id();
            assert!(*page == [0; PAGE_SIZE] && page.lsn().is_none());
            stamp(&mut page, id, 1);
        }
    }));
    let pool = open(&site);
    assert_eq!(pool.page_count().unwrap(), 200);
    assert!(ids(0..200).all(|id| count(&pool, id) == 1));
    for id in [200, u64::MAX].map(PageId::new) {
        fails_with(pool.read(id), "the file has 200");
        fails_with(pool.read_cold(id), "there is no page");
        fails_with(pool.write(id), "there is no page");
        fails_with(pool.read_optimistic(id, |_| ()), "there is no page");
    }
}

#[test]
fn no_change_is_lost_while_pages_are_evicted() {
    const PAGES: u64 = 4 * FRAMES;
    let site = Site::new();
    drop(grow(open(&site), PAGES));
    finish(site.spawn_many(sized(5, 24), |site, number| {
        let (pool, mut random) = (open(site), fastrand::Rng::with_seed(number));
        for step in 0..sized(2000, 10_000) {
            let id = PageId::new(if random.bool() { random.u64(..4) } else { random.u64(..PAGES) });
            if step % 500 == 499 {
                pool.flush().unwrap();
            } else if random.u8(..6) == 0 {
                add_one(&pool, id);
                site.raise(EACH + id.get());
            } else {
                let least = site.get(EACH + id.get());
                assert!(read_at_random(&pool, id, &mut random) >= least, "page {id} is stale");
            }
        }
    }));
    let pool = open(&site);
    assert!(ids(0..PAGES).all(|id| count(&pool, id) == site.get(EACH + id.get())));
}

#[test]
fn a_write_guard_keeps_out_readers_and_flushes_until_their_timeout() {
    let site = Site::new();
    let pool = grow(small().timeout(MOMENT).open(site.path("pages")).unwrap(), 2);
    let writer = site.start(0, hold_first_for_writing);
    let held = format!("held by process {}", writer.id());
    fails_with(pool.read(FIRST), &held);
    fails_with(pool.write(FIRST), &held);
    fails_with(pool.read_optimistic(FIRST, |page| page.u8_at(100)), &held);
    fails_with(pool.flush(), &held);
    assert_eq!(count(&pool, PageId::new(1)), 0);
    site.raise(GO);
    writer.finish();
    assert_eq!(count(&pool, FIRST), 1);
}

#[test]
fn read_guards_are_shared_and_keep_their_page_in_place() {
    let site = Site::new();
    let pool = grow(open(&site), 3 * FRAMES);
    let page = pool.read(FIRST).unwrap();
    site.spawn(0, |site, _| {
        let pool = small().timeout(MOMENT).open(site.path("pages")).unwrap();
        assert!(ids(0..3 * FRAMES).all(|id| count(&pool, id) == 0));
        fails_with(pool.write(FIRST), "timed out");
    })
    .finish();
    assert_eq!((page.id(), count_of(&page, FIRST)), (FIRST, 0));
}

#[test]
fn an_optimistic_read_runs_again_if_the_page_changed_or_left() {
    let site = Site::new();
    let pool = grow(open(&site), 8 * FRAMES);
    let mut runs = 0;
    let read = pool.read_optimistic(FIRST, |page| {
        let before = page.u64_at(8);
        runs += 1;
        match runs {
            1 => site.spawn(0, |site, _| add_one(&open(site), FIRST)).finish(),
            2 => ids(1..8 * FRAMES).for_each(|id| assert_eq!(count(&pool, id), 0)),
            _ => {}
        }
        (before, page.u64_at(0), page.u32_at(8), page.u16_at(17), page.u8_at(PAGE_SIZE - 1))
    });
    assert_eq!((read.unwrap(), runs), ((1, 0, 1, 0x0101, 1), 3));
    // Offsets may come from torn bytes, so none is out of bounds.
    let past_the_end = |page: latchwork::pool::PageView<'_>| {
        page.copy_to(usize::MAX, &mut [0; 9]);
        page.copy_to(PAGE_SIZE - 1, &mut [0; 2 * PAGE_SIZE]);
        page.u64_at(usize::MAX)
    };
    assert!(pool.read_optimistic(FIRST, past_the_end).is_ok());
}

#[test]
fn flush_writes_the_changes_of_every_process_once() {
    let site = Site::new();
    let pool = grow(open(&site), 3);
    site.spawn(0, |site, _| add_one(&open(site), FIRST)).finish();
    assert_eq!(count_of(&on_disk(&site, FIRST), FIRST), 0);
    for _ in 0..2 {
        pool.flush().unwrap();
        assert_eq!(count_of(&on_disk(&site, FIRST), FIRST), 1);
        assert_eq!(pool.stats().unwrap().pages_written, 4);
    }
}

#[test]
fn flush_catches_a_page_that_never_rests() {
    let site = Site::new();
    let pool = grow(open(&site), 1);
    let writers = site.spawn_many(2, |site, _| {
        let pool = open(site);
        while site.get(DONE) == 0 {
            let mut page = pool.write(FIRST).unwrap();
            let count = count_of(&page, FIRST) + 1;
            stamp(&mut page, FIRST, count);
            site.set(WORK, count);
            sleep(Duration::from_micros(200));
        }
    });
    site.spawn(0, |site, _| {
        let pool = open(site);
        for _ in 0..20 {
            let least = site.get(WORK) + 5;
            site.reach(WORK, least);
            pool.flush().unwrap();
            assert!(count_of(&on_disk(site, FIRST), FIRST) >= least);
        }
    })
    .finish();
    site.raise(DONE);
    finish(writers);
    assert_eq!(count(&pool, FIRST), site.get(WORK));
}

#[test]
fn a_cold_scan_spares_the_working_set_and_a_warm_one_does_not() {
    let site = Site::new();
    drop(grow(open(&site), 10 * FRAMES));
    let pool = open(&site);
    let misses_of_working_set = || {
        let before = pool.stats().unwrap().misses;
        (0..3).flat_map(|_| ids(0..FRAMES / 2)).for_each(|id| drop(pool.read(id).unwrap()));
        pool.stats().unwrap().misses - before
    };
    assert_eq!(misses_of_working_set(), FRAMES / 2);
    site.spawn(0, |site, _| {
        let pool = open(site);
        for id in (0..3).flat_map(|_| ids(0..10 * FRAMES)) {
            assert_eq!(count_of(&pool.read_cold(id).unwrap(), id), 0);
        }
    })
    .finish();
    assert_eq!(misses_of_working_set(), 0);
    ids(FRAMES..10 * FRAMES).for_each(|id| drop(pool.read(id).unwrap()));
    assert_eq!(misses_of_working_set(), FRAMES / 2);
}

#[test]
fn dirty_pages_that_nobody_uses_give_up_their_frames() {
    let site = Site::new();
    drop(grow(open(&site), 2 * FRAMES));
    let pool = open(&site);
    for id in ids(0..FRAMES) {
        if id.get() % 4 == 0 { assert_eq!(count(&pool, id), 0) } else { add_one(&pool, id) }
    }
    let misses = |_| {
        let before = pool.stats().unwrap().misses;
        ids(FRAMES..2 * FRAMES - 4).for_each(|id| drop(pool.read(id).unwrap()));
        pool.stats().unwrap().misses - before
    };
    assert!((0..20).map(misses).any(|misses| misses == 0));
}

#[test]
fn counters_sum_over_processes_and_the_first_opener_sets_the_size() {
    let site = Site::new();
    drop(grow(open(&site), 5));
    let pool = small().huge_pages(false).open(site.path("pages")).unwrap();
    for _ in 0..2 {
        site.spawn(0, |site, _| {
            let pool = Pool::open(site.path("pages")).unwrap();
            ids(0..5).for_each(|id| drop(pool.read(id).unwrap()));
            pool.read_optimistic(FIRST, |_| ()).unwrap();
            assert_eq!(pool.stats().unwrap().cache_size, FRAMES * 8192);
        })
        .finish();
    }
    let stats = pool.stats().unwrap();
    assert_eq!((stats.hits, stats.misses, stats.cache_used), (7, 5, 5 * 8192));
    assert_eq!((stats.pages_written, stats.pages_reverted, stats.huge_pages), (0, 0, false));
}

#[test]
fn a_large_cache_grows_as_it_is_used() {
    let site = Site::new();
    let pool = grow(Pool::open(site.path("pages")).unwrap(), 600);
    site.spawn(0, |site, _| {
        let pool = open(site);
        assert!(ids(0..600).all(|id| count(&pool, id) == 0));
    })
    .finish();
    let stats = pool.stats().unwrap();
    assert_eq!((stats.cache_size, stats.cache_used, stats.misses), (256 << 20, 600 * 8192, 0));
}

#[test]
fn no_page_is_written_before_its_log_is_synced() {
    let site = std::sync::Arc::new(Site::new());
    let hooked = std::sync::Arc::clone(&site);
    let options = small().sync_log_with(move |position| {
        if hooked.get(GO) == 0 {
            return Err(Error::Hook("the log is away".into()));
        }
        hooked.counter(TALLY).fetch_max(position.get(), std::sync::atomic::Ordering::SeqCst);
        Ok(())
    });
    // Pages that were never logged need no sync.
    let pool = grow(options.open(site.path("pages")).unwrap(), 2 * FRAMES);
    let change = |id: PageId| {
        let mut page = pool.write(id)?;
        stamp(&mut page, id, 1);
        page.set_lsn(Lsn::new(id.get()));
        Ok(())
    };
    let written = || ids(0..2 * FRAMES).filter(|&id| count_of(&on_disk(&site, id), id) == 1);
    change(FIRST).unwrap();
    fails_with(pool.flush(), "the log is away");
    ids(1..FRAMES).try_for_each(change).unwrap();
    fails_with(change(PageId::new(FRAMES)), "the log is away");
    assert_eq!(written().count(), 0);

    site.raise(GO);
    ids(FRAMES..2 * FRAMES).try_for_each(change).unwrap();
    assert!(written().count() >= FRAMES as usize && written().all(|id| id.get() <= site.get(TALLY)));
    pool.close().unwrap();
    assert_eq!(site.get(TALLY), 2 * FRAMES - 1);
    let pool = open(&site);
    assert!(ids(0..2 * FRAMES).all(|id| pool.read(id).unwrap().lsn() == Some(Lsn::new(id.get()))));
}

#[test]
fn with_every_frame_pinned_a_miss_is_an_error() {
    let site = Site::new();
    let pool = grow(open(&site), 2 * FRAMES);
    let reader = site.start(0, |site, _| {
        let pool = open(site);
        let _pages: Vec<_> = ids(0..FRAMES / 2).map(|id| pool.read(id).unwrap()).collect();
        site.pause();
    });
    let _pages: Vec<_> = ids(FRAMES / 2..FRAMES).map(|id| pool.write(id).unwrap()).collect();
    let absent = PageId::new(FRAMES);
    assert!(matches!(fails_with(pool.read(absent), "all 32 frames are pinned"), Error::Limit { .. }));
    fails_with(pool.allocate(), "pinned");
    assert_eq!((pool.page_count().unwrap(), count(&pool, FIRST)), (2 * FRAMES, 0));
    // The dead pin nothing.
    reader.kill();
    assert_eq!(count(&pool, absent), 0);
}

#[test]
fn asking_for_a_held_page_is_an_error() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        let (pool, second) = (grow(open(site), 1), open(site));
        let page = pool.read(FIRST).unwrap();
        fails_with(pool.read(FIRST), "already holds");
        fails_with(pool.write(FIRST), "already holds");
        fails_with(second.write(FIRST), "already holds");
        drop(page);
        let _page = pool.write(FIRST).unwrap();
        for pool in [&pool, &second] {
            fails_with(pool.read(FIRST), "already holds");
            fails_with(pool.read_optimistic(FIRST, |_| ()), "already holds");
            fails_with(pool.flush(), "already holds");
        }
    })
    .finish();
}

#[test]
fn too_many_guards_are_an_error_that_spoils_nothing() {
    let site = Site::new();
    drop(grow(open(&site), 200));
    let pool = Pool::open(site.path("pages")).unwrap();
    let held: Vec<_> = ids(0..200).map_while(|id| pool.read(id).ok()).collect();
    assert!((120..=128).contains(&held.len()));
    fails_with(pool.read(PageId::new(199)), "too many latches");
    drop(held);
    assert!(ids(0..200).all(|id| count(&pool, id) == 0));
}

#[test]
fn damage_is_reported_with_its_offset_and_spares_other_pages() {
    let site = Site::new();
    drop(grow(open(&site), 4));
    let path = site.path("pages");
    let mut bytes = fs::read(&path).unwrap();
    // Page 0 has a bit flipped, page 1's place holds page 2, and page 3 is cut short.
    bytes[8192 + 5000] ^= 1;
    bytes.copy_within(3 * 8192..4 * 8192, 2 * 8192);
    fs::write(&path, &bytes[..4 * 8192 + 100]).unwrap();
    let pool = open(&site);
    for id in [0, 1, 3].map(PageId::new) {
        for result in [pool.read(id).map(drop), pool.write(id).map(drop), pool.read_optimistic(id, |_| ())] {
            assert!(matches!(result, Err(Error::Damaged { offset, .. }) if offset == (id.get() + 1) * 8192));
        }
    }
    assert_eq!(count(&pool, PageId::new(2)), 0);
    drop(pool);
    flip(&path, 50);
    fails_with(small().open(&path), "damaged at offset 0");
}

#[test]
fn bad_sizes_and_other_files_are_refused() {
    let site = Site::new();
    for size in [0, 8192, usize::MAX] {
        fails_with(Options::new().cache_size(size).open(site.path("pages")), "from 256 KiB to 1 TiB");
    }
    drop(Db::open(site.path("db")).unwrap());
    for name in ["counters", "db/data"] {
        fails_with(Pool::open(site.path(name)), "is not a latchwork page file");
    }
    fails_with(Pool::open(site.path("db")), "cannot open");
    fails_with(Pool::open(site.path("missing/pages")), "missing/pages");
    assert_eq!(fs::read_dir(site.path("")).unwrap().count(), 2);
}

#[test]
fn a_link_leads_to_the_same_cache() {
    let site = Site::new();
    let pool = grow(open(&site), 1);
    std::os::unix::fs::symlink("pages", site.path("link")).unwrap();
    add_one(&pool, FIRST);
    assert_eq!(count(&Pool::open(site.path("link")).unwrap(), FIRST), 1);
}

#[test]
fn a_fork_shares_the_pool_but_not_its_parents_guard() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        let pool = grow(open(site), 1);
        let mut page = Some(pool.write(FIRST).unwrap());
        let child = fork(|| {
            drop(page.take());
            site.raise(READY);
            add_one(&pool, FIRST);
        });
        site.reach(READY, 1);
        sleep(MOMENT);
        stamp(&mut page.take().unwrap(), FIRST, 5);
        child.finish();
        assert_eq!(count(&pool, FIRST), 6);
    })
    .finish();
}
