//! Opening files that were closed, only to read them, changes nothing on disk.

use std::path::Path;

use latchwork::testing::log_on;
use latchwork::{Db, log};

use crate::disk::{Call, SimulatedDisk};
use crate::workload;

/// The writes and syncs that `work` makes.
fn changes_during(disk: &SimulatedDisk, work: impl FnOnce()) -> Vec<(Call, u64)> {
    disk.ledger().calls.clear();
    work();
    let calls = disk.ledger().calls.clone();
    calls.into_iter().filter(|(call, _)| call.changes_anything()).collect()
}

#[test]
fn reading_a_closed_database_writes_and_syncs_nothing() {
    let disk = SimulatedDisk::new(0);
    workload::open(&disk).unwrap().table("t").unwrap().put("key", "value").unwrap();
    let read = |db: Db| {
        assert_eq!(db.table("t").unwrap().get("key").unwrap().unwrap(), b"value");
        assert_eq!(db.table("t").unwrap().iter().count(), 1);
        db.close().unwrap();
    };
    for read_only in [false, true, false] {
        let options = workload::options(&disk).read_only(read_only);
        assert_eq!(changes_during(&disk, || read(options.open(workload::PATH).unwrap())), []);
    }
}

#[test]
fn reading_a_closed_log_writes_and_syncs_nothing() {
    let disk = SimulatedDisk::new(0);
    let open = || log_on(log::Options::new(), disk.shared()).open("/events").unwrap();
    let position = open().append(b"record").unwrap();
    let changes = changes_during(&disk, || assert_eq!(open().read_from(position).unwrap().count(), 1));
    // That finds its directory there.
    assert_eq!(changes, [(Call::Create, 1)]);
}

#[test]
fn the_first_commit_after_a_light_open_survives_a_power_cut() {
    for seed in 0..30 {
        let disk = SimulatedDisk::new(seed);
        workload::open(&disk).unwrap().table("t").unwrap().put("first", "").unwrap();
        // The open makes it anew, and a name that is not durable can hold no copies of pages.
        let double = Path::new(workload::PATH).join("data.double");
        disk.shared()
            .remove(&double)
            .and_then(|()| disk.shared().sync_dir(Path::new(workload::PATH)))
            .unwrap();
        let db = workload::open(&disk).unwrap();
        db.table("t").unwrap().put("second", "").unwrap();
        let after_cut = disk.sibling(disk.cut(&disk.image()));
        assert!(after_cut.shared().open(&double, false).is_ok(), "seed {seed}");
        let after_cut = workload::open(&after_cut).unwrap();
        assert!(after_cut.table("t").unwrap().contains_key("second").unwrap(), "seed {seed}");
    }
}
