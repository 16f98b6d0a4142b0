//! A job queue: worker processes sleep until there is work, and each job is claimed once.
//!
//! Run it with `cargo run --example job_queue`.

use std::error::Error;
use std::path::Path;
use std::process::Command;

use latchwork::{Db, Table};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORKERS: usize = 4;
const JOBS: u64 = 200;
/// The job that sends a worker home.
const QUIT: &[u8] = b"quit";

struct Queue {
    db: Db,
    /// By number, big-endian so that the oldest job is first.
    waiting: Table,
    /// A job stays here if its worker dies, where a supervisor could find it and queue it again.
    running: Table,
    counts: Table,
}

impl Queue {
    fn open(path: &Path) -> Result<Self> {
        let db = Db::open(path)?;
        Ok(Self {
            waiting: db.table("waiting")?,
            running: db.table("running")?,
            counts: db.table("counts")?,
            db,
        })
    }

    fn push(&self, job: &[u8]) -> Result<()> {
        let number = self.counts.add("pushed", 1)?;
        Ok(self.waiting.put(number.to_be_bytes(), job)?)
    }

    /// Sleeps until there is a job, and claims it. Returns its key and the job.
    fn claim(&self) -> Result<(Vec<u8>, Vec<u8>)> {
        // Watch first and look afterwards, so that no job slips in between.
        let mut watcher = self.waiting.watch()?;
        loop {
            match self.try_claim()? {
                Some(claimed) => return Ok(claimed),
                None => watcher.wait()?,
            }
        }
    }

    /// Of two workers that take the same job, one commits. The other runs again, and takes the next.
    fn try_claim(&self) -> latchwork::Result<Option<(Vec<u8>, Vec<u8>)>> {
        self.db.transact(|tx| {
            let Some((key, job)) = tx.first(&self.waiting)? else { return Ok(None) };
            tx.delete(&self.waiting, &key)?;
            tx.put(&self.running, &key, &job)?;
            Ok(Some((key, job)))
        })
    }
}

fn main() -> Result<()> {
    // Each worker is this program again, given the database's path.
    if let Some(path) = std::env::args_os().nth(1) {
        return work(&Queue::open(path.as_ref())?);
    }
    let directory = tempfile::tempdir()?;
    let queue = Queue::open(directory.path())?;
    let start = |_| Command::new(std::env::current_exe()?).arg(directory.path()).spawn();
    let workers = (0..WORKERS).map(start).collect::<std::io::Result<Vec<_>>>()?;

    (0..JOBS).try_for_each(|n| queue.push(format!("resize image {n}").as_bytes()))?;
    (0..WORKERS).try_for_each(|_| queue.push(QUIT))?;
    for mut worker in workers {
        assert!(worker.wait()?.success());
    }

    let runs = queue.db.table("runs")?.iter().collect::<latchwork::Result<Vec<_>>>()?;
    assert!(runs.len() as u64 == JOBS && runs.iter().all(|(_, count)| count == b"1"));
    assert!(queue.waiting.first()?.is_none() && queue.running.first()?.is_none());
    println!("each of {JOBS} jobs ran once");
    Ok(())
}

fn work(queue: &Queue) -> Result<()> {
    let (runs, mut done) = (queue.db.table("runs")?, 0);
    loop {
        let (key, job) = queue.claim()?;
        if job == QUIT {
            println!("process {} ran {done} jobs", std::process::id());
            return Ok(queue.running.delete(key)?);
        }
        // The work belongs here, outside the transaction, which may run more than once.
        runs.add(job, 1)?;
        done += 1;
        queue.running.delete(key)?;
    }
}
