//! Recovering a base of 1 GB and a million later commits, by turns with `restore` of a dump of the same rows.

use std::fs::{self, File};

use anyhow::{Result, ensure};
use latchwork::{Db, Durability, Options};
use latchwork_bench::random::{below, mix};
use latchwork_bench::store::data::{Fields, KEY_SIZE, VALUE_SIZE, key};

use crate::{Bench, summary};

const ROWS: u64 = 1_000_000_000 / (KEY_SIZE + VALUE_SIZE) as u64;
const COMMITS: u64 = 1_000_000;
/// Each so many is of a new key.
const INSERT_EVERY: u64 = 10;

pub fn load(db: &Db, count: u64) -> Result<()> {
    let (rows, mut indexes) = (db.table("rows")?, Vec::from_iter(0..count));
    indexes.sort_by_cached_key(|&index| key(index));
    for batch in indexes.chunks(50_000) {
        db.transact(|tx| {
            batch.iter().try_for_each(|&index| {
                tx.put(&rows, key(index), Fields { index, ..Fields::default() }.encode())
            })
        })?;
    }
    Ok(())
}

fn prepare(bench: &Bench<'_>) -> Result<()> {
    let db = Options::new().durability(Durability::Relaxed).cache_size(2 << 30).open(bench.path("db"))?;
    let (rows, count) = (db.table("rows")?, bench.scaled(ROWS));
    load(&db, count)?;
    bench.run("archive db URL --once")?;
    for number in 1..=bench.scaled(COMMITS) {
        let index = if number % INSERT_EVERY == 0 { count + number } else { below(mix(number), count) };
        rows.put(key(index), Fields { index, number, ..Fields::default() }.encode())?;
    }
    bench.run("archive db URL --once")?;
    ensure!(
        bench.command("dump db")?.stdout(File::create(bench.path("dump"))?).status()?.success(),
        "the dump failed"
    );
    Ok(File::open(bench.path("dump"))?.sync_all()?)
}

fn expect_the_same_rows(bench: &Bench<'_>, copy: &str) -> Result<()> {
    let [source, copy] = ["db", copy]
        .map(|name| Db::open(bench.path(name))?.table("rows").map(|rows| rows.iter().map(Result::ok)));
    ensure!(source?.eq(copy?), "a copy differs from its source");
    Ok(())
}

pub fn run(bench: &Bench<'_>) -> Result<()> {
    prepare(bench)?;
    let mut costs =
        [("restore", "restore copy dump", Vec::new()), ("recover", "recover URL copy", Vec::new())];
    for run in 0..bench.args.runs {
        for (_, args, costs) in &mut costs {
            costs.push(bench.run(args)?);
            if run == 0 {
                expect_the_same_rows(bench, "copy")?;
            }
            fs::remove_dir_all(bench.path("copy"))?;
        }
    }
    for (name, _, costs) in costs {
        println!(
            "{:<42}{}",
            format!("{name}, seconds"),
            summary(costs.iter().map(|cost| cost.seconds).collect()).1
        );
        println!(
            "{:<42}{}",
            format!("{name}, MB of private memory"),
            summary(costs.iter().map(|cost| cost.private_megabytes).collect()).1
        );
    }
    Ok(())
}
