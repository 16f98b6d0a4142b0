//! The jobs that read much of a database, when little of it is in any cache.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use latchwork_bench::store::Store;
use latchwork_bench::store::ours::Ours;

use super::growth::Crash;
use super::{Figure, Unit, apart, micros};
use crate::catalog::OURS;
use crate::cold::DataSet;
use crate::fixtures::Fixtures;

pub const FIGURES: [Figure; 6] = [
    Figure::new("data_bytes", "data file", Unit::Bytes),
    Figure::new("backup_us", "`backup`", Unit::Micros),
    Figure::new("check_us", "`check`", Unit::Micros),
    Figure::new("recovery_us", "recovery", Unit::Micros),
    Figure::new("log_bytes", "log to replay", Unit::Bytes),
    Figure::new("cached_share", "page cache, against the keys and values", Unit::Ratio),
];

/// Each job runs once, in a process of its own, and begins with nothing cached.
pub fn measure(fixtures: &Fixtures, directory: &Path) -> Result<[f64; 6]> {
    let data = DataSet::new(fixtures, OURS)?;
    let time = |job: &dyn Fn(&Ours) -> Result<()>| {
        apart(|| {
            let store = Ours::open(&data.settings)?;
            let figures = data.hold(|| {
                let began = Instant::now();
                job(&store).map(|()| micros(began.elapsed()))
            })?;
            Box::new(store).close().map(|()| <[f64; 2]>::from(figures))
        })
    };
    let [backup, backup_share] = time(&|store| Ok(store.db.backup(directory.join("backup"))?))?;
    let [check, check_share] = time(&Ours::check)?;
    let crash = Crash::make(&data.settings, fixtures.keys)?;
    let [recovery, recovery_share] = apart(|| {
        let ((store, time), share) = data.hold(|| crash.reopen())?;
        crash.verify(store).map(|()| [time, share])
    })?;
    let data_bytes = data.settings.path.join("data").metadata()?.len() as f64;
    Ok([
        data_bytes,
        backup,
        check,
        recovery,
        crash.log_bytes,
        backup_share.max(check_share).max(recovery_share),
    ])
}
