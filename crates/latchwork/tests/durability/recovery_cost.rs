//! What recovery reads follows the log since the last checkpoint, not the size of the database.

use latchwork::Durability;
use latchwork::testing::TestOptions;

use crate::disk::SimulatedDisk;
use crate::sample::path_of;
use crate::workload::{self, PATH};

/// The bytes that recovery reads, and the data file's size, after `updates` to `entries` entries.
fn cost(entries: u32, updates: u32) -> (u64, u64) {
    let disk = SimulatedDisk::new(0);
    let options = workload::options(&disk).cache_size(2 << 20).checkpoint_every(4 << 20);
    let db = options.clone().durability(Durability::Relaxed).open(PATH).unwrap();
    let table = db.table("t").unwrap();
    (0..entries).for_each(|key| table.put(key.to_be_bytes(), [1; 1000]).unwrap());
    db.reclaim().unwrap();
    let key = |update: u32| (update * (entries / updates)).to_be_bytes();
    (0..updates).for_each(|update| table.put(key(update), [2; 1000]).unwrap());
    db.sync().unwrap();
    disk.kill((table, db));

    let before = disk.ledger().bytes_read;
    let db = options.open(PATH).unwrap();
    let read = disk.ledger().bytes_read - before;
    assert_eq!(db.table("t").unwrap().get(key(updates - 1)).unwrap().unwrap(), [2; 1000]);
    (read, disk.image().read(path_of("data")).len() as u64)
}

#[test]
fn recovery_reads_no_more_at_ten_times_the_size() {
    let ((small, small_size), (large, large_size)) = (cost(2000, 20), cost(20_000, 20));
    let (longer_log, _) = cost(2000, 200);
    println!(
        "{small} bytes read of {small_size}; {large} of {large_size}; {longer_log} with ten times the log"
    );
    assert!(large_size > 8 * small_size);
    assert!(large < small * 3 / 2 && longer_log > 3 * small);
}
