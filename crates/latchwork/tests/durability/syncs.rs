//! The power-cut tests fail if any one sync is left out. So each sync is needed, and is tested.

use std::collections::{BTreeMap, BTreeSet};

use crate::disk::{SimulatedDisk, SyncSite};
use crate::guard::guarded;
use crate::{Verdict, layers, power_cuts};

type Trial = fn(&SimulatedDisk, u64) -> Verdict;

/// Each with how many of its seeds make a round. The cheap come first.
const TRIALS: [(&str, Trial, u64); 6] = [
    ("feature", power_cuts::first_feature, 4),
    ("birth", power_cuts::birth, 30),
    ("pool", layers::pool_life, 4),
    ("log", layers::log_life, 4),
    ("backup", power_cuts::backup, 1),
    ("life", power_cuts::life, 1),
];
const MOST_ROUNDS: u64 = 100;

/// The sites that a trial reached, and whether it passed without the `ignored` one.
fn run(trial: usize, seed: u64, ignored: Option<SyncSite>) -> (BTreeSet<SyncSite>, Result<(), String>) {
    let (name, trial, _) = TRIALS[trial];
    guarded(&format!("{name}, seed {seed}, without {ignored:?}"), move || {
        let disk = SimulatedDisk::new(seed);
        disk.ledger().ignored = ignored;
        let verdict = trial(&disk, seed).map_err(|broken| format!("{name}, seed {seed}: {broken}"));
        Ok((std::mem::take(&mut disk.ledger().sites), verdict))
    })
}

fn round(trials: &BTreeSet<usize>, round: u64) -> impl Iterator<Item = (usize, u64)> {
    trials.iter().flat_map(move |&trial| {
        let count = TRIALS[trial].2;
        (round * count..(round + 1) * count).map(move |seed| (trial, seed))
    })
}

#[test]
fn leaving_out_any_one_sync_is_noticed() {
    let mut reached_by = BTreeMap::<SyncSite, BTreeSet<usize>>::new();
    for (trial, seed) in round(&(0..TRIALS.len()).collect(), 0) {
        let (sites, verdict) = run(trial, seed, None);
        verdict.unwrap();
        // A backup also makes a database, whose own syncs count for nothing until it is named.
        let counts = |site: &SyncSite| TRIALS[trial].0 != "backup" || site.file.ends_with("backup.rs");
        sites
            .into_iter()
            .filter(counts)
            .for_each(|site| _ = reached_by.entry(site).or_default().insert(trial));
    }
    assert!(reached_by.len() >= 20, "the trials reach only {:#?}", reached_by.keys());
    reached_by.retain(|&site, trials| {
        let mut runs = (0..MOST_ROUNDS).flat_map(|number| round(trials, number));
        let failure = runs.find_map(|(trial, seed)| run(trial, seed, Some(site)).1.err());
        println!("{site:?}: {failure:?}");
        failure.is_none()
    });
    assert!(reached_by.is_empty(), "needless, or a gap in the tests: {:#?}", reached_by.keys());
}
