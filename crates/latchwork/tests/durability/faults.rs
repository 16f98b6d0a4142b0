//! Calls that fail: no panic, no hang, an honest error, and nothing acknowledged is lost.

use std::collections::VecDeque;
use std::sync::Barrier;
use std::thread;

use latchwork::testing::{TestOptions, log_on};
use latchwork::{Error, Options, Table, log};

use crate::Verdict;
use crate::disk::{Call, Fault, SimulatedDisk};
use crate::guard::guarded;
use crate::support::{block_on, seeds, sized};
use crate::workload;
use crate::world::World;

/// From creation, through a crash and its recovery, to a close and the next open. Stops at `until`.
fn workload(world: &mut World, until: impl Fn(&World) -> bool) -> Verdict {
    for step in 0..36 {
        match step {
            20 => world.kill(),
            32 => world.step_to_close()?,
            _ => world.step()?,
        }
        if until(world) {
            break;
        }
    }
    Ok(())
}

fn survive(seed: u64, fault: Fault) -> Verdict {
    let mut world = World::new(&SimulatedDisk::new(seed), seed);
    world.disk.set_fault(Some(fault));
    workload(&mut world, |world| world.disk.calls() > fault.after)?;
    world.rng.seed(seed ^ fault.after << 8 ^ fault.lasts << 32);
    world.audit()?;
    // Its user goes on, or gives up. A new process then finds what a failed sync left in the cache.
    match world.rng.u8(..4) {
        0 => world.kill(),
        1 => world.step_to_close()?,
        _ => {}
    }
    for _ in 0..3 {
        world.step()?;
    }
    world.audit()?;
    world.disk.set_fault(None);
    world.verify()?;
    world.audit()
}

#[test]
fn each_call_of_a_workload_fails_in_turn() {
    let manners = [(libc::EIO, 1), (libc::ENOSPC, 40), (libc::EIO, 12), (libc::ENOSPC, 1)];
    for seed in seeds(sized(1, 6)) {
        let mut world = World::new(&SimulatedDisk::new(seed), seed);
        workload(&mut world, |_| false).unwrap();
        println!("{} calls: {:?}", world.disk.calls(), world.disk.ledger().calls.clone());
        for after in 0..world.disk.calls() {
            for &(errno, lasts) in manners.iter().cycle().skip(after as usize).take(sized(1, manners.len())) {
                let fault = Fault { after, lasts, errno, only: None };
                guarded(&format!("seed {seed}, {fault:?}"), move || survive(seed, fault));
            }
        }
    }
}

fn fail_syncs(disk: &SimulatedDisk, lasts: u64) {
    disk.set_fault(Some(Fault { after: 0, lasts, errno: libc::EIO, only: Some(Call::Sync) }));
}

fn table_on(disk: &SimulatedDisk) -> Table {
    let table = workload::open(disk).unwrap().table("t").unwrap();
    table.put("first", "").unwrap();
    table
}

#[test]
fn failed_sync_leaves_the_outcome_unknown_and_no_waiter_hanging() {
    guarded("six writers", || {
        let disk = SimulatedDisk::new(0);
        let (table, barrier) = (table_on(&disk), Barrier::new(6));
        fail_syncs(&disk, u64::MAX);
        let put = |key: u8| {
            barrier.wait();
            table.put([key], "value").unwrap_err()
        };
        let errors: Vec<_> = thread::scope(|scope| {
            let writers: Vec<_> = (0..6).map(|key| scope.spawn(move || put(key))).collect();
            writers.into_iter().map(|writer| writer.join().unwrap()).collect()
        });
        let is_unknown = |error: &Error| matches!(error, Error::OutcomeUnknown { .. });
        assert!(errors.iter().any(is_unknown), "{errors:?}");
        assert!(errors.iter().all(|error| error.to_string().contains("Input/output error")), "{errors:?}");
        // Later writes are refused outright, and what was durable can be read.
        assert!(matches!(table.put("refused", ""), Err(Error::Io { .. })));
        assert!(table.contains_key("first")?);

        disk.set_fault(None);
        table.put("last", "")?;
        let table = workload::open(&disk.sibling(disk.cut(&disk.image())))?.table("t")?;
        for (key, error) in (0..).zip(&errors) {
            assert_eq!(table.contains_key([key])?, is_unknown(error), "{error}");
        }
        assert!(table.contains_key("last")? && !table.contains_key("refused")?);
        Ok(())
    });
}

#[test]
fn failed_sync_reaches_every_handle_that_waits_for_it_and_no_later_one() {
    guarded("handles", || {
        let disk = SimulatedDisk::new(0);
        let log = log_on(log::Options::new(), disk.shared()).open("/events")?;
        let positions = [log.append(b"first")?, log.append(b"second")?];
        fail_syncs(&disk, u64::MAX);
        for pending in positions.map(|position| log.start_sync_to(position)) {
            let error = block_on(pending?).unwrap_err();
            assert!(
                matches!(&error, Error::OutcomeUnknown { source, .. } if matches!(**source, Error::Io { .. }))
            );
            assert!(error.to_string().contains("Input/output error"), "{error}");
        }
        assert_eq!(log.durable_end()?, positions[0]);
        disk.set_fault(None);
        block_on(log.start_sync_to(log.append(b"third")?)?)?;
        let after_cut =
            log_on(log::Options::new(), disk.sibling(disk.cut(&disk.image())).shared()).open("/events")?;
        assert_eq!(after_cut.read_from(positions[0])?.count(), 3);
        Ok(())
    });
}

#[test]
fn a_power_cut_keeps_each_commit_whose_handle_was_done_and_all_before_it() {
    for seed in seeds(sized(20, 500)) {
        let disk = SimulatedDisk::new(seed);
        let db = Options::new().max_clients(8).disk(disk.shared()).open(workload::PATH).unwrap();
        let (table, mut in_flight, mut done) = (db.table("t").unwrap(), VecDeque::new(), 0);
        for key in 0..100 + seed as u32 % 100 {
            in_flight.push_back(db.pipelined(|| table.put(key.to_be_bytes(), "")).unwrap());
            if in_flight.len() > 30 || in_flight[0].is_done() {
                block_on(in_flight.pop_front().unwrap()).unwrap();
                done += 1;
            }
        }
        let after_cut = workload::open(&disk.sibling(disk.cut(&disk.image()))).unwrap();
        let keys = Vec::from_iter(after_cut.table("t").unwrap().iter().map(|entry| entry.unwrap().0));
        assert!(keys.len() >= done && keys.iter().zip(0u32..).all(|(key, nth)| *key == nth.to_be_bytes()));
    }
}

#[test]
fn commit_that_changes_nothing_is_not_told_of_an_earlier_failure() {
    let disk = SimulatedDisk::new(0);
    let table = table_on(&disk);
    fail_syncs(&disk, u64::MAX);
    assert!(matches!(table.put("key", ""), Err(Error::OutcomeUnknown { .. })));
    assert!(matches!(table.delete("absent"), Err(Error::Io { .. })));
    disk.set_fault(None);
    table.delete("absent").unwrap();
}

#[test]
fn reading_back_settles_an_unknown_outcome_for_good() {
    // The longer value takes a large commit. Each is read back by key, and through a snapshot.
    for (len, by_key) in [(10, true), (10, false), (20_000, true), (20_000, false)] {
        let disk = SimulatedDisk::new(0);
        let table = table_on(&disk);
        let read_back = || {
            if by_key {
                table.contains_key("key")
            } else {
                table.prefix("key").next().transpose().map(|entry| entry.is_some())
            }
        };
        // The first large commit also syncs the data file's header.
        table.put("earlier", vec![1; len]).unwrap();
        fail_syncs(&disk, u64::MAX);
        assert!(matches!(table.put("key", vec![1; len]), Err(Error::OutcomeUnknown { .. })));
        assert!(matches!(read_back(), Err(Error::Io { .. })), "{len} bytes: an answer that may not hold");
        disk.set_fault(None);
        assert!(read_back().unwrap());
        let after_cut = workload::open(&disk.sibling(disk.cut(&disk.image()))).unwrap();
        assert_eq!(after_cut.table("t").unwrap().get("key").unwrap(), Some(vec![1; len]));
    }
}
