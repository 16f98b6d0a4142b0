//! Random concurrent histories, each proved equal to a serial order that respects real time.
//!
//! The pool and the log are tiny, so pages split, merge, leave the pool and are reused throughout.
//! A seed fixes what each client tries; the scheduler decides how they interleave.

mod client;
mod history;
mod search;

use latchwork::Options;
use latchwork::testing::TestOptions;

use crate::support::{Site, seeds, sized};
use crate::{READY, Tally, assert_sound, open_with, relaxed};
use client::{Client, Mix};

const PROCESSES: usize = 4;
const CLIENTS: usize = 2 * PROCESSES;
const SEED: Tally = Tally(3);
const SKIPS_VALIDATION: Tally = Tally(4);

fn options(seed: u64) -> Options {
    let options = relaxed().cache_size([256 << 10, 256 << 10, 1 << 20][seed as usize % 3]);
    // In half of the runs, most transactions are large commits, and most ranges get a range tombstone.
    let options = if (seed / 4 + seed) % 2 == 1 { options.most_small_writes(1) } else { options };
    options.log_sizes(128 << 10, 256 << 10).checkpoint_every(1 << 20)
}

fn run_clients(site: &Site, process: u64) {
    let seed = SEED.get(site);
    let options = options(seed);
    let (db, _) =
        open_with(site, if SKIPS_VALIDATION.get(site) > 0 { options.without_validation() } else { options });
    READY.add(site, 1);
    READY.wait_for(site, PROCESSES as u64);
    std::thread::scope(|scope| {
        for id in (process as usize..CLIENTS).step_by(PROCESSES) {
            let client = Client::new(&db, seed, id);
            scope.spawn(move || history::save(&client.run(sized(300, 1000)), &site.path(&id.to_string())));
        }
    });
}

fn record_and_check(seed: u64, validates: bool) -> Result<(), String> {
    let site = Site::new();
    SEED.add(&site, seed);
    SKIPS_VALIDATION.add(&site, (!validates).into());
    let children: Vec<_> = (0..PROCESSES).map(|process| site.spawn(process as u64, run_clients)).collect();
    children.into_iter().for_each(|child| child.finish());

    let (db, _) = open_with(&site, options(seed));
    let mut histories: Vec<_> = (0..CLIENTS).map(|id| history::load(&site.path(&id.to_string()))).collect();
    histories.push(Client::new(&db, seed, CLIENTS).read_everything());
    assert_sound(&db);
    search::find_serial_order(&histories).map_err(|why| format!("{:?}: {why}", Mix::of(seed)))
}

#[test]
fn concurrent_histories_are_strictly_serializable() {
    for seed in seeds(sized(16, 200)) {
        record_and_check(seed, true).unwrap_or_else(|why| panic!("seed {seed}, {why}"));
    }
}

#[test]
fn the_checker_fails_when_validation_is_off() {
    // Whether a run has a conflict to miss is up to the scheduler, though nearly every one does.
    assert!((0..20).any(|seed| record_and_check(4 * seed, false).is_err()));
}
