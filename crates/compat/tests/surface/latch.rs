//! The latch on its own.

use std::thread;

use latchwork::Result;
use latchwork::latch::{Array, GroupStats, Latch, ReadGuard, Shared, WriteGuard};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{BRIEF, PATIENCE, scratch, until};

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> thread::Result<T> {
    thread::scope(|scope| scope.spawn(work).join())
}

#[test]
fn shared_data_outlives_its_handles() -> Result<()> {
    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    struct Pair(u32, f32);

    let directory = scratch();
    let open = || Shared::<Pair>::open(directory.path().join("pair"));
    *open()?.clone().write()? = Pair(1, 2.0);
    let pair: Shared<Pair> = open()?;
    let guard: ReadGuard<'_, Pair> = pair.read()?;
    assert_eq!((guard.0, guard.1), (1, 2.0));
    Ok(())
}

#[test]
fn readers_share_and_writers_exclude() -> Result<()> {
    let directory = scratch();
    let shared = Shared::<u64>::open(directory.path().join("latch"))?;
    let latch: &Latch<u64> = &shared;
    let can_read_and_write = || {
        let can_read = latch.try_read().unwrap().is_some();
        (can_read, latch.try_write().unwrap().is_some())
    };
    assert_eq!(can_read_and_write(), (true, true));

    let reading: ReadGuard<'_, u64> = latch.read_for(PATIENCE)?;
    assert_eq!((*reading, elsewhere(can_read_and_write).unwrap()), (0, (true, false)));
    drop(reading);

    let writing: WriteGuard<'_, u64> = latch.write_for(PATIENCE)?;
    assert_eq!(elsewhere(can_read_and_write).unwrap(), (false, false));
    assert!(elsewhere(|| latch.read_for(BRIEF).is_err()).unwrap());
    drop(writing);

    let free: Option<WriteGuard<'_, u64>> = latch.write_or_wait()?;
    assert!(free.is_some());
    until(|| {
        assert!(elsewhere(|| latch.write_for(BRIEF).is_err()).unwrap());
        let stats: GroupStats = shared.stats().unwrap();
        stats.waits > 0 && !stats.wait_time.is_zero()
    });
    Ok(())
}

#[test]
fn progress_reaches_a_waiter() -> Result<()> {
    let directory = scratch();
    let latch = Shared::<u64>::open(directory.path().join("latch"))?;
    assert_eq!(latch.wait_for_progress(0)?, None);
    let guard = latch.write()?;
    let () = WriteGuard::publish(&guard, 7_u64);
    assert_eq!(elsewhere(|| latch.wait_for_progress(0_u64)).unwrap()?, Some(7_u64));
    Ok(())
}

#[test]
fn a_panic_poisons_until_the_next_writer() -> Result<()> {
    let directory = scratch();
    let latch = Shared::<u64>::open(directory.path().join("latch"))?;
    let panicked = elsewhere(|| {
        let _guard = latch.write().unwrap();
        panic!("on purpose");
    });
    assert!(panicked.is_err());
    assert!(ReadGuard::is_poisoned(&latch.read()?));
    assert!(WriteGuard::is_poisoned(&latch.write()?));
    assert!(!WriteGuard::is_poisoned(&latch.write()?));
    Ok(())
}

#[test]
fn arrays_have_lengths_and_groups() -> Result<()> {
    let directory = scratch();
    assert_eq!(Array::<u8>::open(directory.path().join("plain"), 3_usize)?.len(), 3);

    let groups: &[(&str, usize)] = &[("heads", 2), ("buckets", 5)];
    let array = Array::<[u64; 2]>::open_groups(directory.path().join("groups"), groups)?;
    let buckets: &[Latch<[u64; 2]>] = array.group("buckets").unwrap();
    buckets[1].write()?[1] = 9;
    assert_eq!((array.len(), buckets.len(), *array[3].read()?), (7, 5, [0, 9]));
    assert!(array.group("absent").is_none());
    let stats: Vec<GroupStats> = array.stats()?;
    assert_eq!(Vec::from_iter(stats.iter().map(|group| &group.name)), ["heads", "buckets"]);
    Ok(())
}
