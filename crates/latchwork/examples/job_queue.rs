//! A job queue: worker processes sleep until there is work, one dies with a job in hand, and each job takes effect once.
//!
//! Run it with `cargo run --example job_queue`.

use std::error::Error;
use std::process::{Command, exit};

use latchwork::Db;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORKERS: usize = 4;
const JOBS: usize = 200;
/// The first worker to claim this job dies.
const FATAL: &[u8] = b"resize image 7";
/// The job that sends a worker home.
const QUIT: &[u8] = b"quit";

fn main() -> Result<()> {
    // Each worker is this program again, given the database's path.
    if let Some(path) = std::env::args_os().nth(1) {
        return work(&Db::open(path)?);
    }
    let directory = tempfile::tempdir()?;
    let db = Db::open(directory.path())?;
    let start = |_| Command::new(std::env::current_exe()?).arg(directory.path()).spawn();
    let workers = (0..WORKERS).map(start).collect::<std::io::Result<Vec<_>>>()?;

    let (queue, runs) = (db.queue("jobs")?, db.table("runs")?);
    let mut watcher = runs.watch()?;
    for number in 0..JOBS {
        queue.push(format!("resize image {number}"))?;
    }
    while runs.iter().count() < JOBS {
        watcher.wait()?;
    }
    let survivors = WORKERS - 1;
    (0..survivors).try_for_each(|_| queue.push(QUIT).map(drop))?;
    let endings = workers.into_iter().map(|mut worker| worker.wait()).collect::<std::io::Result<Vec<_>>>()?;

    assert_eq!(endings.iter().filter(|ending| !ending.success()).count(), 1);
    assert_eq!(queue.stats()?, Default::default());
    assert!(runs.iter().all(|entry| entry.is_ok_and(|(_, count)| count == b"1")));
    println!("each of {JOBS} jobs took effect once");
    Ok(())
}

fn work(db: &Db) -> Result<()> {
    let (queue, runs) = (db.queue("jobs")?, db.table("runs")?);
    loop {
        let job = queue.claim()?;
        if job.value() == QUIT {
            return Ok(job.ack()?);
        } else if job.value() == FATAL && job.attempts() == 1 {
            println!("process {} ends without finishing its job", std::process::id());
            exit(1);
        }
        // The work belongs here, outside the transaction, which may run more than once.
        db.transact(|tx| {
            tx.add_blind(&runs, job.value(), 1)?;
            job.ack_in(tx)
        })?;
    }
}
