//! The source is on a disk that forgets, reorders and tears what was not synced. No archive has what that disk has lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use latchwork::Options;
use latchwork::testing::TestOptions;
use latchwork_archive::{Operator, Settings, archive};

use crate::disk::{Fault, SimulatedDisk};
use crate::ledger::Ledger;
use crate::site::{Site, wait_until_archived};
use crate::sized;
use crate::support::seeded;

#[derive(Default)]
struct Switch(AtomicBool);

impl Operator for Switch {
    fn remark(&self, message: &str) {
        assert!(!message.contains("new timeline"), "{message}");
    }

    fn wants_stop(&self) -> bool {
        self.0.load(SeqCst)
    }
}

#[test]
fn no_recovery_holds_a_commit_that_a_power_cut_took() {
    let (site, mut rng) = (Site::on_directory(), seeded());
    let open = |disk: &SimulatedDisk| {
        let options = Options::new().cache_size(2 << 20).max_clients(8).log_sizes(256 << 10, 256 << 10);
        Ledger::new(
            options.checkpoint_every(512 << 10).without_threads().disk(disk.shared()).open("/db").unwrap(),
            false,
        )
        .unwrap()
    };
    let (moment, long) = (Duration::from_millis(3), Duration::from_secs(1));
    let settings = |is_once| Settings {
        ship_every: moment,
        retention: long,
        base_every: moment,
        max_bytes: None,
        takes_over: false,
        is_once,
    };
    let (mut disk, mut lost) = (SimulatedDisk::new(rng.u64(..)), 0);
    let mut source = open(&disk);
    archive(&source.db, &site.url, &settings(true), Arc::new(Switch::default())).unwrap();
    for cuts in 0.. {
        if cuts >= sized(25, 1000) && lost > 0 {
            break;
        }
        assert!(cuts < 2000, "no cut takes anything");
        let (switch, mut made) = (Arc::new(Switch::default()), source.state().0);
        // Mostly the archiver gets as far as shipping. Otherwise the cut finds it starting.
        let archived = if rng.u8(..4) > 0 { made } else { 0 };
        std::thread::scope(|scope| {
            scope.spawn(|| archive(&source.db, &site.url, &settings(false), switch.clone()).ok());
            if archived > 0 {
                wait_until_archived(&source.db);
            }
            // Nothing reaches the disk from then on, but the archiver goes on for as long as it can.
            disk.set_fault(Some(Fault {
                after: disk.calls() + rng.u64(20..400),
                lasts: u64::MAX / 2,
                errno: libc::EIO,
                only: None,
            }));
            while source.commit(&mut rng).is_ok() {
                made += 1;
                std::thread::sleep(Duration::from_micros(300));
            }
            std::thread::sleep(5 * moment);
            switch.0.store(true, SeqCst);
        });
        let image = disk.cut(&disk.image());
        disk.kill(source);
        disk = disk.sibling(image);
        source = open(&disk);
        lost += made.saturating_sub(source.state().0);
        site.must("recover URL recovered");
        let recovered = Ledger::new(site.open("recovered"), false).unwrap().audited_state();
        assert!(recovered.0 >= archived, "a commit that was archived is missing");
        source.expect_to_have_been_in(&[recovered]);
        site.remove("recovered");
    }
    archive(&source.db, &site.url, &settings(true), Arc::new(Switch::default())).unwrap();
    site.must("recover URL recovered");
    assert_eq!(Ledger::new(site.open("recovered"), false).unwrap().audited_state(), source.audited_state());
    println!("the cuts took {lost} of {} commits", lost + source.state().0);
}
