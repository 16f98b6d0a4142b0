//! The log and the pool, each on its own, under power cuts.

use fastrand::Rng;
use latchwork::log::{self, Log, Lsn, SyncMethod};
use latchwork::pool::{self, PageId, Pool};
use latchwork::testing::{log_on, pool_on};

use crate::Verdict;
use crate::disk::SimulatedDisk;
use crate::guard::guarded;
use crate::support::{seeds, sized};

/// Goes back to a moment since the last were taken, and there cuts the power or kills the process.
/// True if that moment is the present.
fn crash<T>(disk: &SimulatedDisk, handle: T, rng: &mut Rng) -> bool {
    let moments = disk.take_moments();
    let index = rng.usize(..moments.len());
    disk.kill(handle);
    let image = &moments[index].image;
    disk.restore(if rng.u8(..3) == 0 { image.clone() } else { disk.cut(image) });
    index + 1 == moments.len()
}

/// Opens, often after crashing in doing so.
fn reopen<T>(disk: &SimulatedDisk, rng: &mut Rng, open: impl Fn() -> latchwork::Result<T>) -> Verdict<T> {
    loop {
        let handle = disk.opening(&open)?;
        if rng.bool() {
            return Ok(handle);
        }
        crash(disk, handle, rng);
    }
}

pub fn log_life(disk: &SimulatedDisk, seed: u64) -> Verdict {
    let (disk, mut rng) = (disk.clone().recording(), Rng::with_seed(seed));
    let method = [SyncMethod::Direct, SyncMethod::Fdatasync, SyncMethod::Fsync][rng.usize(..3)];
    let options = log::Options::new().ring_size(64 << 10).segment_size(64 << 10).sync_method(method);
    let options = log_on(options, disk.shared());
    let mut records = Vec::<(Lsn, Vec<u8>)>::new();
    // How many records are durable; and how many are dropped for sure, and perhaps.
    let (mut synced, mut dropped, mut dropping) = (0, 0, 0);
    for _ in 0..8 {
        let log: Log = reopen(&disk, &mut rng, || options.open("/var/events"))?;
        let start = log.start()?;
        let found = log.read_from(start)?.collect::<Result<Vec<_>, _>>()?;
        let first = records.partition_point(|(position, _)| *position < start);
        let end = first + found.len();
        if !(dropped..=dropping).contains(&first) || end < synced || !records[first..].starts_with(&found) {
            return Err(
                format!("found {first}..{end} of {}, of which {synced} are synced", records.len()).into()
            );
        }
        records.truncate(end);
        (synced, dropped, dropping) = (end, first, first);
        let mut before = (synced, dropped);
        for _ in 0..rng.u8(..25) {
            disk.take_moments();
            before = (synced, dropped);
            match rng.u8(..10) {
                0..2 if synced < records.len() => {
                    synced = rng.usize(synced..records.len()) + 1;
                    log.sync_to(records[synced - 1].0)?;
                }
                2 if dropped + 1 < records.len() => {
                    dropping = rng.usize(dropped + 1..records.len());
                    log.drop_before(records[dropping].0)?;
                    dropped = dropping;
                }
                kind => {
                    // The long ones are chains of fragments.
                    let mut bytes = vec![0; rng.usize(..if kind == 3 { 90_000 } else { 3000 })];
                    rng.fill(&mut bytes);
                    records.push((log.append(&bytes)?, bytes));
                }
            }
        }
        if !crash(&disk, log, &mut rng) {
            (synced, dropped) = before;
        }
    }
    Ok(())
}

pub fn pool_life(disk: &SimulatedDisk, seed: u64) -> Verdict {
    let (disk, mut rng) = (disk.clone().recording(), Rng::with_seed(seed));
    let options = pool_on(pool::Options::new().cache_size(256 << 10), disk.shared());
    // The byte that fills each page: now, and at the last flush. It grows with each write.
    let (mut latest, mut flushed) = (Vec::<u8>::new(), Vec::<u8>::new());
    for _ in 0..5 {
        let pool: Pool = reopen(&disk, &mut rng, || options.open("/pages"))?;
        let count = pool.page_count()? as usize;
        if !(flushed.len()..=latest.len()).contains(&count) {
            return Err(format!("found {count} pages, of which {} were flushed", flushed.len()).into());
        }
        latest.truncate(count);
        for (number, latest) in latest.iter_mut().enumerate() {
            let page = pool.read(PageId::new(number as u64))?;
            let allowed = flushed.get(number).copied().unwrap_or(0)..=*latest;
            if page[1..] != page[..page.len() - 1] || !allowed.contains(&page[0]) {
                return Err(format!("page {number} is torn, or holds {}, not {allowed:?}", page[0]).into());
            }
            *latest = page[0];
        }
        let mut before = flushed.clone();
        for _ in 0..rng.u8(..6) {
            disk.take_moments();
            before = flushed.clone();
            for _ in 0..rng.u8(..40) {
                let number = rng.usize(..latest.len() + 10).min(latest.len());
                let mut page = if number < latest.len() {
                    pool.write(PageId::new(number as u64))?
                } else {
                    pool.allocate()?
                };
                latest.resize(latest.len().max(number + 1), 0);
                latest[number] += 1;
                page.fill(latest[number]);
            }
            if rng.bool() {
                pool.flush()?;
                flushed = latest.clone();
            }
        }
        if !crash(&disk, pool, &mut rng) {
            flushed = before;
        }
    }
    Ok(())
}

#[test]
fn log_keeps_every_synced_record_and_nothing_out_of_order() {
    for seed in seeds(sized(30, 1500)) {
        guarded(&format!("seed {seed}"), move || log_life(&SimulatedDisk::new(seed), seed));
    }
}

#[test]
fn pool_keeps_every_flushed_page_and_tears_none() {
    for seed in seeds(sized(30, 1500)) {
        guarded(&format!("seed {seed}"), move || pool_life(&SimulatedDisk::new(seed), seed));
    }
}
