//! Reading a log in order, and following it as it grows.

use std::fmt;
use std::time::Duration;

use super::group_commit::GroupCommit;
use super::record::Kind;
use super::scan::Scan;
use super::{Log, Lsn, chain};
use crate::Result;
use crate::os::fork::Generation;

/// Yields the position and the bytes of each durable record, in order.
///
/// It yields `None` at the durable end, and more records once that has moved: see
/// [`wait`](Self::wait). After an error it yields `None` once, then tries the same record again.
pub struct Reader {
    log: Log,
    scan: Scan,
    generation: Generation,
    failed: bool,
}

impl Reader {
    pub(super) fn new(log: Log, position: Lsn) -> Self {
        Self { log, scan: Scan::from(position), generation: Generation::current(), failed: false }
    }

    /// Where to [read from](Log::read_from) to go on after the last record yielded.
    pub fn next_position(&self) -> Lsn {
        self.scan.position
    }

    /// Sleeps until the durable end is past this reader.
    pub fn wait(&self) -> Result<()> {
        let (log, client) = self.log.enter()?;
        GroupCommit(log).wait_until_durable_past(client, self.next_position(), None).map(drop)
    }

    /// [`wait`](Self::wait), for at most `timeout`. False if that ended first.
    pub fn wait_for(&self, timeout: Duration) -> Result<bool> {
        let (log, client) = self.log.enter()?;
        GroupCommit(log).wait_until_durable_past(client, self.next_position(), Some(timeout))
    }

    fn read(&mut self) -> Result<Option<(Lsn, Vec<u8>)>> {
        if self.generation.is_inherited() {
            *self = Self::new(self.log.clone(), self.next_position());
        }
        let log = &self.log.attachment()?.log;
        while let Some(record) = self.scan.next(log, log.durable())? {
            match (record.kind, chain::first_of(&record)) {
                (Kind::Whole, _) => return Ok(Some((record.start, record.payload.to_vec()))),
                (Kind::LastFragment, Some(first)) => {
                    let (start, end) = (record.start, record.end);
                    let bytes =
                        chain::read_whole(log, first, end).inspect_err(|_| self.scan.position = start)?;
                    return Ok(Some((start, bytes)));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Iterator for Reader {
    type Item = Result<(Lsn, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        if std::mem::take(&mut self.failed) {
            return None;
        }
        // A segment that was recycled under us looks damaged, so ask why first.
        let read =
            self.read().map_err(|error| self.log.check_position(self.next_position()).err().unwrap_or(error));
        self.failed = read.is_err();
        read.transpose()
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("log", &self.log).field("position", &self.next_position()).finish()
    }
}
