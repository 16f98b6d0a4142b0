//! A small engine: one counter in each page of a pool, and a log of the changes. Four processes
//! count while a fifth is killed in the middle of a change, and nothing is lost.
//!
//! Run it with `cargo run --example pool`.

use std::error::Error;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, iter};

use latchwork::log::Log;
use latchwork::pool::{self, PageId, Pool};

/// More pages than the cache holds.
const PAGES: u64 = 50;
const CACHE_SIZE: usize = 256 << 10;

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("a number has eight bytes"))
}

fn add_one(page: &mut [u8]) {
    let count = number(page) + 1;
    page[..8].copy_from_slice(&count.to_le_bytes());
}

/// Opens both. A log record is the number of a page whose counter grew by one.
fn open(directory: &Path) -> latchwork::Result<(Log, Pool)> {
    let log = Log::open(directory.join("log"))?;
    let (to_sync, to_read) = (log.clone(), log.clone());
    let pool = pool::Options::new()
        .cache_size(CACHE_SIZE)
        .sync_log_with(move |position| to_sync.sync_to(position))
        .rebuild_with(move |id, page, mut last| {
            // A reader sees only what is synced.
            to_read.sync()?;
            for record in to_read.read_from(to_read.start()?)? {
                let (at, bytes) = record?;
                if number(&bytes) == id.get() && Some(at) > last {
                    add_one(page);
                    last = Some(at);
                }
            }
            Ok(last)
        })
        .open(directory.join("pages"))?;

    // If everyone died, the file lacks the latest changes. Otherwise this finds nothing to do.
    for record in log.read_from(log.start()?)? {
        let (at, bytes) = record?;
        let mut page = pool.write(PageId::new(number(&bytes)))?;
        if Some(at) > page.lsn() {
            add_one(&mut page[..]);
            page.set_lsn(at);
        }
    }
    Ok((log, pool))
}

fn work(role: &str, directory: &Path) -> Result<(), Box<dyn Error>> {
    let (log, pool) = open(directory)?;
    for id in (0..PAGES).map(PageId::new) {
        let mut page = pool.write(id)?;
        let at = log.append(&id.get().to_le_bytes())?;
        if role == "stall" {
            page.fill(0xff);
            println!("halfway");
            io::stdin().read_line(&mut String::new())?;
        }
        add_one(&mut page[..]);
        page.set_lsn(at);
    }
    Ok(())
}

fn start(role: &str, directory: &Path) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(role).arg(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, role, directory] = &env::args().collect::<Vec<_>>()[..] {
        return work(role, directory.as_ref());
    }
    let directory = tempfile::tempdir()?;
    let (_log, pool) = open(directory.path())?;
    for _ in 0..PAGES {
        drop(pool.allocate()?);
    }
    pool.flush()?;

    let workers = (0..4).map(|_| start("count", directory.path())).collect::<io::Result<Vec<_>>>()?;
    let mut stuck = start("stall", directory.path())?;
    BufReader::new(stuck.stdout.as_mut().ok_or("no pipe")?).read_line(&mut String::new())?;
    stuck.kill()?;
    stuck.wait()?;
    for mut worker in workers {
        assert!(worker.wait()?.success());
    }

    // The killed process had logged its change to the first page, so that counts too.
    for (id, expected) in (0..PAGES).map(PageId::new).zip(iter::once(5).chain(iter::repeat(4))) {
        assert_eq!(pool.read_optimistic(id, |page| page.u64_at(0))?, expected);
    }
    println!("{:#?}", pool.stats()?);
    Ok(pool.close()?)
}
