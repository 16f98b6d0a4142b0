//! A feed gives only what no power cut takes back, and after one it resumes with no gap.

use std::time::Duration;

use fastrand::Rng;
use latchwork::Db;
use latchwork::changes::{Feed, Position};

use crate::Verdict;
use crate::disk::SimulatedDisk;
use crate::guard::guarded;
use crate::mirror::Mirror;
use crate::support::{seeds, sized};
use crate::workload::{self, Commit};

fn open_feed(db: &Db) -> Verdict<Feed> {
    Ok(db.changes().consumer("mirror").open()?)
}

/// Adds the state after each commit that there is now.
fn read_on(feed: &mut Feed, states: &mut Vec<(Position, Mirror)>) -> Verdict {
    while let Some(commit) = feed.next_commit_within(Duration::ZERO)? {
        let (position, mut mirror) = (commit.position(), states.last().unwrap().1.clone());
        mirror.apply(commit)?;
        states.push((position, mirror));
    }
    Ok(())
}

fn life(seed: u64) -> Verdict {
    let (disk, mut rng) = (SimulatedDisk::new(seed), Rng::with_seed(seed));
    let db = workload::open(&disk)?;
    let mut feed = open_feed(&db)?;
    let (disk, mut given) = (disk.recording(), vec![(feed.start(), Mirror::default())]);
    for _ in 0..40 {
        (0..rng.usize(1..4)).try_for_each(|_| Commit::random(&mut rng).run(&db))?;
        let mut had = given.len();
        if rng.u8(..3) > 0 {
            read_on(&mut feed, &mut given)?;
        }
        if rng.bool() {
            feed.ack()?;
        }
        if rng.u8(..4) == 0 {
            latchwork::testing::checkpoint(&db)?;
        }
        let mut moments = disk.take_moments();
        let (last, any) = (moments.pop().unwrap(), rng.choice(moments));
        for (moment, is_last) in any.into_iter().map(|any| (any, false)).chain([(last, true)]) {
            had = if is_last { given.len() } else { had };
            let copy = disk.sibling(disk.cut(&moment.image));
            let recovered = workload::open(&copy)?;
            let mut resumed = open_feed(&recovered)?;
            let acknowledged = given.iter().position(|(position, _)| *position == resumed.start());
            let mut states = given[..=acknowledged.ok_or("it resumes at no commit")?].to_vec();
            read_on(&mut resumed, &mut states)?;
            assert!(states.get(..had) == Some(&given[..had]), "a commit that was given is lost");
            assert!(
                states.last().unwrap().1 == Mirror::read(&recovered)?,
                "the feed and the database differ"
            );
            copy.kill((resumed, recovered));
        }
    }
    disk.kill((feed, db));
    Ok(())
}

#[test]
fn what_a_feed_has_given_survives_a_power_cut_and_the_rest_follows_on() {
    for seed in seeds(sized(4, 150)) {
        guarded(&format!("seed {seed}"), move || life(seed));
    }
}

fn snapshot_and_cut(seed: u64) -> Verdict {
    let (disk, mut rng) = (SimulatedDisk::new(seed), Rng::with_seed(seed));
    let db = workload::open(&disk)?;
    for _ in 0..20 {
        (0..rng.usize(1..4)).try_for_each(|_| Commit::random(&mut rng).run(&db))?;
        let (mut feed, mut given) =
            (db.changes().consumer("mirror").with_snapshot().open()?, Mirror::default());
        given.apply(feed.next_commit()?)?;
        let copy = disk.sibling(disk.cut(&disk.image()));
        let recovered = workload::open(&copy)?;
        assert!(given == Mirror::read(&recovered)?, "the snapshot has a commit that is lost");
        copy.kill(recovered);
    }
    disk.kill(db);
    Ok(())
}

#[test]
fn a_snapshot_that_a_feed_has_given_survives_a_power_cut() {
    for seed in seeds(sized(2, 50)) {
        guarded(&format!("seed {seed}"), move || snapshot_and_cut(seed));
    }
}
