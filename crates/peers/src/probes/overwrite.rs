//! The disk space that one large value takes when it is overwritten again and again.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use latchwork::{Durability, Options};
use latchwork_bench::verify;

use super::{Figure, Unit, apart};
use crate::values::Values;

const VALUE_BYTES: usize = 2_000_000;
const MOST_BYTES: f64 = 128e6;
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub const FIGURES: [Figure; 8] = [
    Figure::new("durable_half_bytes", "durable, data file by half time", Unit::Bytes).worst(),
    Figure::new("durable_end_bytes", "durable, data file by the end", Unit::Bytes)
        .worst()
        .at_most(MOST_BYTES),
    Figure::new("durable_directory_bytes", "durable, whole directory", Unit::Bytes).worst(),
    Figure::new("durable_puts_per_second", "durable, puts", Unit::Rate),
    Figure::new("relaxed_half_bytes", "relaxed, data file by half time", Unit::Bytes).worst(),
    Figure::new("relaxed_end_bytes", "relaxed, data file by the end", Unit::Bytes)
        .worst()
        .at_most(MOST_BYTES),
    Figure::new("relaxed_directory_bytes", "relaxed, whole directory", Unit::Bytes).worst(),
    Figure::new("relaxed_puts_per_second", "relaxed, puts", Unit::Rate),
];

/// One client overwrites the value for four times `duration`, at each durability. A size is the greatest seen.
pub fn measure(directory: &Path, duration: Duration) -> Result<Vec<f64>> {
    let measure = |name, durability| apart(|| overwrite(&directory.join(name), durability, 4 * duration));
    Ok([measure("durable", Durability::Durable)?, measure("relaxed", Durability::Relaxed)?].concat())
}

fn overwrite(path: &Path, durability: Durability, duration: Duration) -> Result<[f64; 4]> {
    let db = Options::new().durability(durability).open(path)?;
    let (table, mut values) = (db.table("rows")?, Values::new(VALUE_BYTES));
    let (mut puts, mut data_bytes, mut halfway_bytes, mut directory_bytes) = (0, 0, 0, 0);
    let began = Instant::now();
    while began.elapsed() < duration {
        let (looked, is_first_half) = (Instant::now(), began.elapsed() < duration / 2);
        while looked.elapsed() < LOOK_EVERY {
            puts += 1;
            values.with(0, puts, |value| table.put("key", value))?;
        }
        data_bytes = data_bytes.max(path.join("data").metadata()?.len());
        directory_bytes = directory_bytes.max(disk_use(path));
        if is_first_half {
            halfway_bytes = data_bytes;
        }
    }
    let (rate, found) = (puts as f64 / began.elapsed().as_secs_f64(), table.get("key")?);
    verify!(values.with(0, puts, |value| found.as_deref() == Some(value)), "the last put is not there");
    drop(table);
    db.close()?;
    Ok([halfway_bytes as f64, data_bytes as f64, directory_bytes as f64, rate])
}

/// As `du` counts it. Passes over errors, since log segments come and go.
fn disk_use(path: &Path) -> u64 {
    let entries = path.read_dir().into_iter().flatten().flatten();
    path.metadata().map_or(0, |file| file.blocks() * 512)
        + entries.map(|entry| disk_use(&entry.path())).sum::<u64>()
}
