//! The pool on its own.

use std::sync::mpsc;
use std::thread;

use latchwork::log::Lsn;
use latchwork::pool::{Options, PAGE_SIZE, PageId, PageView, Pool, ReadGuard, Stats, WriteGuard};
use latchwork::{Error, Result};

use crate::{BRIEF, scratch};

#[test]
fn page_ids_are_numbers() {
    const ID: PageId = PageId::new(3);
    const NUMBER: u64 = ID.get();
    assert_eq!((NUMBER, ID.to_string(), PAGE_SIZE), (3, "3".into(), 8176_usize));
}

#[test]
fn pages_are_written_and_read_in_every_way() -> Result<()> {
    let directory = scratch();
    let path = directory.path().join("pages");
    let pool: Pool = Pool::open(&path)?;
    let fresh: WriteGuard<'_> = pool.allocate()?;
    let id: PageId = fresh.id();
    assert!(id == PageId::new(0) && fresh.lsn().is_none() && *fresh == [0; PAGE_SIZE]);
    drop(fresh);
    pool.write(id)?[..8].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8]);
    let () = pool.flush()?;
    let () = pool.close()?;

    let pool = Options::default().open(&path)?;
    assert_eq!(pool.page_count()?, 1_u64);
    for read in [Pool::read, Pool::read_cold] {
        let page: ReadGuard<'_> = read(&pool, id)?;
        assert_eq!((page.id(), page.lsn(), page[7]), (id, None::<Lsn>, 8));
    }
    let mut bytes = [0; 3];
    let numbers: (u8, u16, u32, u64) = pool.read_optimistic(id, |page: PageView<'_>| {
        page.copy_to(2_usize, &mut bytes);
        (page.u8_at(1), page.u16_at(2), page.u32_at(4), page.u64_at(0))
    })?;
    assert_eq!((numbers, bytes), ((2, 0x0403, 0x0807_0605, 0x0807_0605_0403_0201), [3, 4, 5]));
    Ok(())
}

#[test]
fn options_take_effect_and_stats_count() -> Result<()> {
    let directory = scratch();
    let options: Options = Options::new().cache_size(256_usize << 10).huge_pages(false).timeout(BRIEF);
    let pool = options.open(directory.path().join("pages"))?;
    (0..100).try_for_each(|byte| pool.allocate().map(|mut page| page.fill(byte)))?;
    for number in (0..100).flat_map(|number| [number; 2]) {
        assert_eq!(u64::from(pool.read(PageId::new(number))?[0]), number);
    }
    let Stats { cache_size, cache_used, hits, misses, pages_written, pages_reverted, huge_pages, .. } =
        pool.stats()?;
    assert_eq!((cache_size, pages_reverted, huge_pages), (256_u64 << 10, 0_u64, false));
    assert!(![cache_used, hits, misses, pages_written].contains(&0_u64));

    let _held = pool.write(PageId::new(0))?;
    let waited = thread::scope(|scope| scope.spawn(|| pool.read(PageId::new(0)).map(drop)).join().unwrap());
    assert!(matches!(waited, Err(Error::Timeout { .. })), "{waited:?}");
    Ok(())
}

#[test]
fn hooks_tie_the_pool_to_a_log() -> Result<()> {
    let directory = scratch();
    let (sender, synced) = mpsc::channel();
    let pool = Options::new()
        .sync_log_with(move |position: Lsn| sender.send(position).map_err(|error| Error::Hook(error.into())))
        .rebuild_with(|id: PageId, page: &mut [u8; PAGE_SIZE], position: Option<Lsn>| {
            assert_eq!((id.get(), page[0], position), (0, 1, Some(Lsn::new(8))));
            page[0] = 2;
            Ok(Some(Lsn::new(16)))
        })
        .open(directory.path().join("pages"))?;
    let mut page = pool.allocate()?;
    page[0] = 1;
    let () = page.set_lsn(Lsn::new(8));
    drop(page);
    pool.flush()?;
    assert_eq!(synced.try_recv(), Ok(Lsn::new(8)));

    let tear = || {
        let mut page = pool.write(PageId::new(0)).unwrap();
        page[0] = 99;
        panic!("on purpose");
    };
    assert!(thread::scope(|scope| scope.spawn(tear).join()).is_err());
    let page = pool.read(PageId::new(0))?;
    assert_eq!((page[0], page.lsn()), (2, Some(Lsn::new(16))));
    Ok(())
}
