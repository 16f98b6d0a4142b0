//! The hot paths allocate nothing once they are warm.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Options};

use crate::open_with;
use crate::support::Site;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work` until it is warm, and then counts what it allocates.
fn allocations(mut work: impl FnMut(u32)) -> u64 {
    (0..10).for_each(&mut work);
    let before = ALLOCATIONS.get();
    (10..200).for_each(work);
    ALLOCATIONS.get() - before
}

/// The same, but for the rare write that makes the log's files longer.
fn write_allocations(db: &Db, mut write: impl FnMut(u32)) -> u64 {
    (0..10).for_each(&mut write);
    let log_bytes = || db.stats().unwrap().log_bytes;
    let count = |n| {
        let (size, before) = (log_bytes(), ALLOCATIONS.get());
        write(n);
        let made = ALLOCATIONS.get() - before;
        (log_bytes() == size).then_some(made)
    };
    let counts: Vec<_> = (10..200).filter_map(count).collect();
    assert!(counts.len() > 180);
    counts.iter().sum()
}

#[test]
fn small_reads_and_writes_allocate_nothing() {
    for durability in [Durability::Relaxed, Durability::Durable] {
        let site = Site::new();
        // A thread's syncs would make the counts depend on timing.
        let (db, table) = open_with(&site, Options::new().durability(durability).without_threads());
        db.transact(|tx| (0..1000u32).try_for_each(|n| tx.put(&table, n.to_be_bytes(), [0; 100]))).unwrap();
        table.add("sum", 1).unwrap();
        let mut buffer = Vec::new();
        assert!(allocations(|n| _ = table.get(n.to_be_bytes()).unwrap()) > 0, "nothing is counted");
        assert_eq!(allocations(|n| assert!(table.get_into(n.to_be_bytes(), &mut buffer).unwrap())), 0);
        assert_eq!(
            write_allocations(&db, |n| table.put(n.to_be_bytes(), [1; 100]).unwrap()),
            0,
            "{durability:?}"
        );
        assert_eq!(write_allocations(&db, |_| _ = table.add("sum", 1).unwrap()), 0, "{durability:?}");
        let snapshot = db.snapshot().unwrap();
        assert_eq!(allocations(|n| _ = snapshot.get_into(&table, n.to_be_bytes(), &mut buffer).unwrap()), 0);
        let mut entries = table.iter();
        assert_eq!(allocations(|_| _ = entries.next_ref().unwrap().unwrap()), 0);
    }
}

#[test]
fn writing_under_a_new_iterator_does_not_copy_all_earlier_writes() {
    const WRITES: u32 = 50_000;
    let site = Site::new();
    let (db, table) = crate::open(&site);
    let mut tx = db.begin().unwrap();
    (0..WRITES).for_each(|n| tx.put(&table, n.to_be_bytes(), "").unwrap());
    let count = allocations(|n| {
        for entry in tx.prefix(&table, (n * 200).to_be_bytes()) {
            tx.delete(&table, entry.unwrap().0).unwrap();
        }
    });
    assert!(count / 200 < u64::from(WRITES) / 20, "{count} allocations");
}
