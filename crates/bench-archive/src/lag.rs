//! How long after its commit a put is in the archive, and can be read in a replica, at a steady rate of commits.

use std::sync::mpsc::{Receiver, channel};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use latchwork::{Db, replication};
use latchwork_bench::random::{below, mix};
use latchwork_bench::store::data::{Fields, key};

use crate::{Bench, summary};

const KEYS: u64 = 1_000_000;
/// Each tick has so many `Durable` commits in flight, of which the last is timed.
const COMMITS_PER_TICK: u64 = 100;
const TICK: Duration = Duration::from_millis(5);
const LOOK_EVERY: Duration = Duration::from_millis(2);
const HANG: Duration = Duration::from_secs(60);

/// A commit that is timed.
#[derive(Clone, Copy)]
struct Probe {
    number: u64,
    offset: u64,
    began: Instant,
}

/// The 99th percentile, in seconds.
fn time_probes(probes: Receiver<Probe>, has_arrived: impl Fn(Probe) -> Result<bool>) -> Result<f64> {
    let mut lags = Vec::new();
    for probe in probes {
        while !has_arrived(probe)? {
            ensure!(probe.began.elapsed() < HANG, "a commit never arrived");
            sleep(LOOK_EVERY);
        }
        lags.push(probe.began.elapsed());
    }
    lags.sort_unstable();
    Ok(lags[lags.len() * 99 / 100].as_secs_f64())
}

/// Returns the commits a second. `first` numbers the first probe.
fn write(bench: &Bench<'_>, db: &Db, first: u64, mut send: impl FnMut(Probe)) -> Result<f64> {
    let (rows, began, ticks) =
        (db.table("rows")?, Instant::now(), bench.args.seconds.div_duration_f64(TICK) as u32);
    for (tick, number) in (0..ticks).zip(first..) {
        sleep((TICK * tick).saturating_sub(began.elapsed()));
        let mut probe = Probe { number, offset: 0, began: Instant::now() };
        let commits = db.pipelined(|| {
            for number in (1..COMMITS_PER_TICK).map(|nth| number * COMMITS_PER_TICK + nth) {
                let index = below(mix(number), bench.scaled(KEYS));
                rows.put(key(index), Fields { index, number, ..Fields::default() }.encode())?;
            }
            rows.put("probe", number.to_be_bytes())
        })?;
        probe.offset = commits.position().context("nothing was committed")?.get();
        commits.wait()?;
        send(probe);
    }
    Ok((u64::from(ticks) * COMMITS_PER_TICK) as f64 / began.elapsed().as_secs_f64())
}

pub fn run(bench: &Bench<'_>) -> Result<()> {
    let db = Db::open(bench.path("db"))?;
    crate::recovery::load(&db, bench.scaled(KEYS))?;
    bench.run("archive db URL --once")?;
    bench.run("follow URL replica --once")?;
    let _processes = [bench.start("archive db URL")?, bench.start("follow URL replica")?];
    let (replica, consumer) =
        (Db::open(bench.path("replica"))?.table("rows")?, format!("archive {}", bench.url));
    let is_archived = |probe: Probe| {
        Ok(replication::standing_of(&db, &consumer)?.is_some_and(|(_, offset)| offset >= probe.offset))
    };
    let is_replicated = |probe: Probe| {
        Ok(replica.get("probe")?.is_some_and(|seen| seen[..] >= probe.number.to_be_bytes()[..]))
    };
    let [mut rates, mut archive_lags, mut replica_lags] = <[Vec<f64>; 3]>::default();
    for run in 0..bench.args.runs as u64 {
        let ((to_archive, archived), (to_replica, replicated)) = (channel(), channel());
        scope(|scope| {
            let timers = [
                scope.spawn(|| time_probes(archived, is_archived)),
                scope.spawn(|| time_probes(replicated, is_replicated)),
            ];
            rates.push(write(bench, &db, run << 32, move |probe| {
                _ = (to_archive.send(probe), to_replica.send(probe))
            })?);
            let [archive, replica] = timers.map(|timer| timer.join().expect("a timer does not panic"));
            archive_lags.push(archive?);
            replica_lags.push(replica?);
            anyhow::Ok(())
        })?;
    }
    println!("{:<42}{}", "commits a second", summary(rates).1);
    println!("{:<42}{}", "lag of the archive, p99 in seconds", summary(archive_lags).1);
    println!("{:<42}{}", "lag of a replica, p99 in seconds", summary(replica_lags).1);
    Ok(())
}
