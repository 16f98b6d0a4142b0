//! The pool, when its users are killed.

use std::sync::Barrier;
use std::thread;

use latchwork::Error;
use latchwork::log::Log;
use latchwork::pool::{PAGE_SIZE, PageId, Pool};

use crate::pages::*;
use crate::pool::hold_first_for_writing;
use crate::records;
use crate::steps::*;
use crate::support::{HANG, Site, seeds, sized};

const SECOND: PageId = PageId::new(1);

#[test]
fn a_killed_writers_page_goes_back_to_the_file_and_no_other_does() {
    let site = Site::new();
    let pool = grow(open(&site), 2);
    add_one(&pool, FIRST);
    pool.flush().unwrap();
    add_one(&pool, FIRST);
    add_one(&pool, SECOND);
    let writer = site.start(0, hold_first_for_writing);
    let waiter = site.start(0, |site, _| {
        let pool = open(site);
        site.raise(READY);
        assert_eq!(pool.read_optimistic(FIRST, |page| (page.u64_at(8), page.u8_at(100))).unwrap(), (1, 1));
    });
    let waiter = waiter.blocked();
    writer.kill();
    waiter.finish();
    assert_eq!((count(&pool, FIRST), count(&pool, SECOND)), (1, 1));
    assert_eq!(pool.stats().unwrap().pages_reverted, 1);
}

#[test]
fn a_half_made_change_never_reaches_the_file() {
    let site = Site::new();
    let pool = grow(open(&site), 1);
    site.start(0, hold_first_for_writing).kill();
    pool.close().unwrap();
    let pool = open(&site);
    panics(|| {
        let mut page = pool.write(FIRST).unwrap();
        page[100] = 9;
        panic!("in a writer");
    });
    drop(pool);
    assert_eq!(count(&open(&site), FIRST), 0);
}

#[test]
fn a_killed_reader_costs_nothing() {
    let site = Site::new();
    let pool = grow(open(&site), 1);
    add_one(&pool, FIRST);
    site.spawn(0, |site, _| {
        let pool = open(site);
        let _page = pool.read(FIRST).unwrap();
        die()
    })
    .expect_killed();
    add_one(&pool, FIRST);
    assert_eq!((count(&pool, FIRST), pool.stats().unwrap().pages_reverted), (2, 0));
}

#[test]
fn frames_that_the_dead_pinned_come_back_among_thousands_of_clients() {
    const CROWD: usize = 3000;
    let site = Site::new();
    let pool = grow(open(&site), 2 * FRAMES);
    // The more slots have been in use, the longer a waiter sleeps before it looks for deaths.
    let all_in = Barrier::new(CROWD);
    thread::scope(|scope| {
        for _ in 0..CROWD {
            let client = || (pool.page_count(), all_in.wait()).0.unwrap();
            thread::Builder::new().stack_size(128 << 10).spawn_scoped(scope, client).unwrap();
        }
    });
    let writer = site.start(0, |site, _| {
        let pool = open(site);
        let _pages: Vec<_> = ids(0..FRAMES).map(|id| pool.write(id).unwrap()).collect();
        site.pause();
    });
    writer.kill();
    assert_eq!(count(&pool, PageId::new(FRAMES)), 0);
}

fn die_in_new_page(site: &Site, _: u64) {
    let pool = open(site);
    let mut page = pool.allocate().unwrap();
    page.fill(7);
    die()
}

#[test]
fn a_new_page_goes_back_to_zeros_whatever_an_earlier_life_left_there() {
    let site = Site::new();
    // Eviction writes these pages, but no flush counts them.
    site.spawn(0, |site, _| {
        let pool = open(site);
        (0..3 * FRAMES).for_each(|_| pool.allocate().unwrap().fill(9));
        die()
    })
    .expect_killed();
    let pool = open(&site);
    assert_eq!(pool.page_count().unwrap(), 0);
    site.spawn(0, die_in_new_page).expect_killed();
    assert!(*pool.read(FIRST).unwrap() == [0; PAGE_SIZE]);
}

#[test]
fn a_page_that_cannot_go_back_is_reported_as_damaged() {
    for flushed in [true, false] {
        let site = Site::new();
        let pool = open(&site);
        (0..3 * FRAMES).for_each(|_| pool.allocate().unwrap().fill(9));
        if flushed {
            pool.flush().unwrap();
        }
        panics(|| {
            let _page = pool.write(FIRST).unwrap();
            flip(&site.path("pages"), 8192 + 100);
            panic!("in a writer");
        });
        assert!(matches!(pool.read(FIRST), Err(Error::Damaged { offset: 8192, .. })));
    }
}

#[test]
fn a_kill_while_reading_in_or_writing_back_loses_nothing() {
    const POINTS: [&str; 10] = [
        "pool.unbinding",
        "pool.binding",
        "pool.reading",
        "pool.copied",
        "pool.listing",
        "pool.writing",
        "pool.written",
        "pool.generation_closed",
        "pool.synced",
        "checkpoint.header_written",
    ];
    let site = Site::new();
    let pool = grow(open(&site), 2 * FRAMES);
    for point in 0..POINTS.len() as u64 {
        // So that the pages which are dirty at the end have no copies.
        pool.flush().unwrap();
        ids(0..2 * FRAMES).for_each(|id| add_one(&pool, id));
        site.spawn(point, |site, point| {
            let pool = open(site);
            die_at(POINTS[point as usize]);
            ids(0..2 * FRAMES).for_each(|id| drop(pool.read(id).unwrap()));
            pool.flush().unwrap();
        })
        .expect_killed();
        assert!(ids(0..2 * FRAMES).all(|id| count(&pool, id) == point + 1));
    }
    assert_eq!(pool.stats().unwrap().pages_reverted, 0);
    drop(pool);
    let pool = open(&site);
    assert!(ids(0..2 * FRAMES).all(|id| count(&pool, id) == POINTS.len() as u64));
}

#[test]
fn kills_in_a_sync_and_then_in_its_repair_lose_nothing() {
    let site = Site::new();
    let pool = grow(open(&site), 2 * FRAMES);
    pool.flush().unwrap();
    // Most pages are then newer in the file than in their copies, and have no frame.
    (0..3).flat_map(|_| ids(0..2 * FRAMES)).for_each(|id| add_one(&pool, id));
    for point in [0, 1, 1] {
        site.spawn(point, |site, point| {
            let pool = open(site);
            die_at(["pool.synced", "pool.repairing"][point as usize]);
            pool.flush().unwrap();
        })
        .expect_killed();
    }
    pool.flush().unwrap();
    assert!(ids(0..2 * FRAMES).all(|id| count(&pool, id) == 3));
}

#[test]
fn a_page_torn_on_its_way_to_the_file_is_repaired() {
    for survivor in [true, false] {
        let site = Site::new();
        let _survivor = Some(grow(open(&site), 1)).filter(|_| survivor);
        site.spawn(0, |site, _| {
            let pool = open(site);
            add_one(&pool, FIRST);
            die_at("pool.writing");
            pool.flush().unwrap();
        })
        .expect_killed();
        flip(&site.path("pages"), 8192 + 5000);
        let pool = open(&site);
        // This sends the survivor's cached page back to the file's.
        site.start(0, hold_first_for_writing).kill();
        assert_eq!(count(&pool, FIRST), 1);
    }
}

#[test]
fn single_page_recovery_that_is_killed_is_begun_again() {
    let site = Site::new();
    let pool = grow(open(&site), 1);
    site.start(0, hold_first_for_writing).kill();
    site.spawn(0, |site, _| {
        die_at("pool.recovering_page");
        count(&open(site), FIRST);
    })
    .expect_killed();
    assert_eq!(count(&pool, FIRST), 0);
}

const PAGES: u64 = 2 * FRAMES;

#[test]
fn flushed_changes_survive_random_kills_of_everyone() {
    for seed in seeds(sized(1, 10)) {
        let (site, mut random) = (Site::new(), fastrand::Rng::with_seed(seed));
        drop(grow(open(&site), PAGES));
        for _ in 0..sized(8, 40) {
            let children = [0, 1].map(|_| {
                site.spawn(random.u64(..), |site, seed| {
                    let (pool, mut random) = (open(site), fastrand::Rng::with_seed(seed));
                    while site.get(DONE) == 0 {
                        let id = PageId::new(random.u64(..PAGES));
                        add_one(&pool, id);
                        if random.u8(..20) == 0 {
                            // It counts unless the first of the two deaths took it back.
                            let before = count(&pool, id);
                            pool.flush().unwrap();
                            if pool.stats().unwrap().pages_reverted == 0 {
                                site.set(EACH + id.get(), before);
                            }
                        }
                        site.raise(WORK);
                    }
                })
            });
            site.reach(WORK, site.get(WORK) + random.u64(1..200));
            children.iter().for_each(|child| child.signal(libc::SIGKILL));
            children.into_iter().for_each(|child| child.kill());
            let pool = open(&site);
            assert!(ids(0..PAGES).all(|id| count(&pool, id) >= site.get(EACH + id.get())));
        }
    }
}

/// A pool whose every change is a record of the log: the number of the page that gained one.
fn open_logged(site: &Site) -> (Log, Pool) {
    let log = latchwork::log::Options::new().ring_size(1 << 20).timeout(HANG).open(site.path("log")).unwrap();
    let (to_sync, to_read) = (log.clone(), log.clone());
    let options =
        small().sync_log_with(move |at| to_sync.sync_to(at)).rebuild_with(move |id, page, mut last| {
            to_read.sync()?;
            for record in to_read.read_from(last.unwrap_or_default())? {
                let (at, bytes) = record?;
                if bytes == id.get().to_le_bytes() && Some(at) > last {
                    stamp(page, id, count_of(page, id) + 1);
                    last = Some(at);
                }
            }
            Ok(last)
        });
    (log, options.open(site.path("pages")).unwrap())
}

fn add_one_logged(log: &Log, pool: &Pool, id: PageId, midway: impl FnOnce()) {
    let mut page = pool.write(id).unwrap();
    let (count, at) = (count_of(&page, id), log.append(&id.get().to_le_bytes()).unwrap());
    page[100] ^= 255;
    midway();
    stamp(&mut page, id, count + 1);
    page.set_lsn(at);
}

#[test]
fn with_a_log_a_killed_writer_costs_nothing() {
    let site = Site::new();
    let (log, pool) = open_logged(&site);
    let pool = grow(pool, 1);
    add_one_logged(&log, &pool, FIRST, || ());
    pool.flush().unwrap();
    assert_eq!(log.durable_end().unwrap(), log.end().unwrap());
    add_one_logged(&log, &pool, FIRST, || ());
    site.spawn(0, |site, _| {
        let (log, pool) = open_logged(site);
        add_one_logged(&log, &pool, FIRST, || die());
    })
    .expect_killed();
    assert_eq!(count(&pool, FIRST), 3);
    assert_eq!(pool.read(FIRST).unwrap().lsn(), records::everything(&log).last().map(|record| record.0));
}

#[test]
fn pages_match_their_log_under_random_kills() {
    for seed in seeds(sized(1, 10)) {
        let site = Site::new();
        let (log, pool) = open_logged(&site);
        let pool = grow(pool, PAGES);
        site.storm(seed, 4, sized(40, 200), |site, number| {
            let ((log, pool), mut random) = (open_logged(site), fastrand::Rng::with_seed(number));
            site.raise(READY);
            while site.get(DONE) == 0 {
                let id = PageId::new(if random.u8(..20) > 0 { random.u64(..4) } else { random.u64(..PAGES) });
                if random.bool() {
                    add_one_logged(&log, &pool, id, || {
                        if random.u8(..8) == 0 {
                            std::thread::sleep(std::time::Duration::from_micros(200));
                        }
                    });
                    site.raise(EACH + id.get());
                } else {
                    let least = site.get(EACH + id.get());
                    assert!(read_at_random(&pool, id, &mut random) >= least, "page {id} lost a change");
                }
                site.raise(WORK);
            }
        });
        let mut logged = [0; PAGES as usize];
        records::everything(&log).iter().for_each(|(_, bytes)| logged[usize::from(bytes[0])] += 1);
        assert_eq!(ids(0..PAGES).map(|id| count(&pool, id)).collect::<Vec<_>>(), logged);
        println!("{} pages were rebuilt", pool.stats().unwrap().pages_reverted);
    }
}
