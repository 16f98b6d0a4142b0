//! A small database with every kind of page in it, for tests to spoil.

use fastrand::Rng;
use latchwork::Db;
use latchwork::testing::TestOptions;

use crate::disk::{Image, SimulatedDisk};
use crate::workload::{self, Commit, Contents, PATH};

pub const FIRST_SEGMENT: &str = "log.0000000000000000";

pub fn path_of(name: &str) -> String {
    format!("{PATH}/{name}")
}

/// Runs `count` random commits, and syncs.
pub fn fill(db: &Db, seed: u64, count: usize) -> Contents {
    let mut rng = Rng::with_seed(seed);
    (0..count).for_each(|_| Commit::random(&mut rng).run(db).unwrap());
    db.sync().unwrap();
    Contents::read(db).unwrap()
}

pub fn closed(seed: u64) -> (Image, Contents) {
    let disk = SimulatedDisk::new(seed);
    let db = workload::open(&disk).unwrap();
    let contents = fill(&db, seed, 60);
    db.close().unwrap();
    (disk.image(), contents)
}

/// One that has had no checkpoint, with all its log in the first segment.
pub fn crashed(seed: u64) -> (Image, Contents) {
    let disk = SimulatedDisk::new(seed);
    let options = workload::options(&disk).log_sizes(64 << 10, 16 << 20).checkpoint_every(16 << 20);
    let db = options.cache_size(4 << 20).open(PATH).unwrap();
    let contents = fill(&db, seed, 40);
    disk.kill(db);
    (disk.image(), contents)
}
