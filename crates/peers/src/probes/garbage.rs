//! What deleting leaves behind: the size of a file that is loaded and dropped for ever, and the cost of a
//! queue beside a snapshot.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use latchwork::{Db, Durability, Options, Table};

use super::{Figure, Unit, apart, micros};

const WRITERS: u64 = 4;
const BATCH_ROWS: u64 = 2000;
const VALUE: [u8; 1000] = [7; 1000];
/// Each writer has two batches for a moment.
const LIVE_BYTES: u64 = WRITERS * 2 * BATCH_ROWS * VALUE.len() as u64;
const MOST_BYTES: f64 = 4.0 * LIVE_BYTES as f64 + 256e6;

pub const CHURN: [Figure; 6] = [
    Figure::new("drop_half_bytes", "dropping tables, data file at half time", Unit::Bytes).worst(),
    Figure::new("drop_end_bytes", "dropping tables, data file at the end", Unit::Bytes)
        .worst()
        .at_most(MOST_BYTES),
    Figure::new("drop_rows_per_second", "dropping tables, rows loaded", Unit::Rate),
    Figure::new("range_half_bytes", "deleting ranges, data file at half time", Unit::Bytes).worst(),
    Figure::new("range_end_bytes", "deleting ranges, data file at the end", Unit::Bytes)
        .worst()
        .at_most(MOST_BYTES),
    Figure::new("range_rows_per_second", "deleting ranges, rows loaded", Unit::Rate),
];

/// Writers each load 2 MB and delete their last batch, for six times `duration`.
pub fn churn(directory: &Path, duration: Duration) -> Result<Vec<f64>> {
    let measure =
        |drops: bool| apart(|| churn_by(&directory.join(format!("db-{drops}")), drops, 6 * duration));
    Ok([measure(true)?, measure(false)?].concat())
}

fn churn_by(path: &Path, drops: bool, duration: Duration) -> Result<[f64; 3]> {
    let (db, began) = (Db::open(path)?, Instant::now());
    let write = |writer: u64| {
        let name = |round: u64| if drops { format!("{writer}-{round}") } else { writer.to_string() };
        let mut round = 0;
        while began.elapsed() < duration {
            round += 1;
            let (table, first) = (db.table(&name(round))?, round * BATCH_ROWS);
            db.transact(|tx| {
                (first..first + BATCH_ROWS).try_for_each(|row| tx.put(&table, row.to_be_bytes(), VALUE))
            })?;
            if drops {
                db.drop_table(&name(round - 1)).map(drop)
            } else {
                table.delete_range(..first.to_be_bytes()).map(drop)
            }?;
        }
        anyhow::Ok(round * BATCH_ROWS)
    };
    // The file never gets shorter, so its length is the most that it has held.
    let file_bytes = || path.join("data").metadata().map(|file| file.len() as f64);
    std::thread::scope(|scope| {
        let writers: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || write(writer))).collect();
        std::thread::sleep(duration / 2);
        let halfway = file_bytes()?;
        let rows =
            writers.into_iter().map(|writer| writer.join().map_err(|_| anyhow!("a writer panicked"))?);
        let rate = rows.sum::<Result<u64>>()? as f64 / began.elapsed().as_secs_f64();
        Ok([halfway, file_bytes()?, rate])
    })
}

const DEPTH: u64 = 100;

pub const QUEUE: [Figure; 5] = [
    Figure::new("alone_us", "an item, alone", Unit::Micros),
    Figure::new("snapshot_ratio", "beside a snapshot", Unit::Ratio).at_most(2.0),
    Figure::new("transaction_ratio", "beside a transaction", Unit::Ratio).at_most(2.0),
    Figure::new("backlog_alone_us", "an item after a backlog, alone", Unit::Micros),
    Figure::new("backlog_ratio", "beside a snapshot that sees the backlog", Unit::Ratio).at_most(2.0),
];

#[derive(Clone, Copy, PartialEq)]
enum Beside {
    Nothing,
    Snapshot,
    Transaction,
}

/// The time to push and pop an item, for `duration`, once so many `items` have gone through.
pub fn queue(directory: &Path, items: u64, duration: Duration) -> Result<[f64; 5]> {
    let measure = |beside: Beside, backlog: u64| {
        let path = directory.join(format!("db-{}-{backlog}", beside as u8));
        apart(|| Ok([time_queue(&path, beside, backlog, items, duration)?])).map(|[time]| time)
    };
    let (alone, after_backlog) = (measure(Beside::Nothing, 0)?, measure(Beside::Nothing, items)?);
    let [snapshot, transaction] = [Beside::Snapshot, Beside::Transaction].map(|beside| measure(beside, 0));
    Ok([
        alone,
        snapshot? / alone,
        transaction? / alone,
        after_backlog,
        measure(Beside::Snapshot, items)? / after_backlog,
    ])
}

fn time_queue(path: &Path, beside: Beside, backlog: u64, items: u64, duration: Duration) -> Result<f64> {
    let db = Options::new().durability(Durability::Relaxed).open(path)?;
    let table = db.table("queue")?;
    let push = |item: u64| table.put(item.to_be_bytes(), &VALUE[..100]);
    (0..backlog + DEPTH).try_for_each(push)?;
    let _held = (
        (beside == Beside::Snapshot).then(|| db.snapshot()).transpose()?,
        (beside == Beside::Transaction).then(|| db.begin()).transpose()?,
    );
    (0..backlog).try_for_each(|item| pop(&db, &table, item))?;
    let pass = |item: u64| push(item + DEPTH).map_err(Into::into).and_then(|()| pop(&db, &table, item));
    (backlog..items).try_for_each(pass)?;
    let (began, mut timed) = (Instant::now(), 0);
    while began.elapsed() < duration {
        (items + timed..items + timed + 100).try_for_each(pass)?;
        timed += 100;
    }
    Ok(micros(began.elapsed()) / timed as f64)
}

fn pop(db: &Db, table: &Table, expected: u64) -> Result<()> {
    db.transact(|tx| {
        let (key, _) = tx.first(table)?.context("the queue is empty")?;
        ensure!(key == expected.to_be_bytes(), "the queue is out of order");
        Ok(tx.delete(table, key)?)
    })
}
