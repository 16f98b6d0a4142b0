//! The log workload on `okaywal`, which has threads for clients and syncs every record.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use latchwork_bench::harness::{Board, Client, Workload};
use latchwork_bench::log::{append_records, template};
use latchwork_bench::verify;
use okaywal::{Configuration, LogVoid, WriteAheadLog};

const SEGMENT: u32 = 16 << 20;

pub struct Okay {
    pub path: PathBuf,
    pub template: Vec<u8>,
}

/// Returns the entry's number.
fn append(log: &WriteAheadLog, record: &[u8]) -> Result<u64> {
    let mut entry = log.begin_entry()?;
    entry.write_chunk(record)?;
    Ok(entry.commit()?.0)
}

impl Workload for Okay {
    type Host = WriteAheadLog;

    fn threaded(&self) -> bool {
        true
    }

    /// Writes until its segments are being reused.
    fn open(&self) -> Result<WriteAheadLog> {
        let log = Configuration::default_for(&self.path)
            .preallocate_bytes(SEGMENT)
            .checkpoint_after_bytes(u64::from(SEGMENT) / 4 * 3)
            .open(LogVoid)?;
        let filler = template(1 << 20);
        (0..40).try_for_each(|_| append(&log, &filler).map(drop))?;
        Ok(log)
    }

    fn prepare(&self, log: &WriteAheadLog, board: &Board) -> Result<()> {
        board.note(0).store(append(log, b"before")?, Relaxed);
        Ok(())
    }

    fn client(&self, log: Option<&WriteAheadLog>, client: &Client) -> Result<()> {
        let log = log.context("okaywal needs threads")?;
        append_records(client, &self.template, true, |record| append(log, record).map(drop))
    }

    fn verify(&self, log: &WriteAheadLog, board: &Board) -> Result<()> {
        let entries = append(log, b"after")? - board.note(0).load(Relaxed) - 1;
        let done = board.total(|score| &score.done);
        verify!(entries >= done, "{done} appends made only {entries} entries");
        Ok(())
    }

    fn close(&self, log: WriteAheadLog) -> Result<()> {
        Ok(log.shutdown()?)
    }
}
