//! The `log` workload: append records, and drop old ones so that segments are recycled.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use latchwork::log::{Log, Lsn, Options, SyncMethod};

use super::harness::{Board, Client, Workload};
use super::random::fill;
use crate::verify;

/// A record starts with its run, its client and its number.
pub const SMALLEST_RECORD: usize = 16;
/// Larger records are all alike, since a copy in each of 4,096 clients would take gigabytes.
const LARGEST_LABELLED: usize = 64 << 10;

// The board's notes. A *mark* is the position of a record; one is taken for each segment's worth.
const BEGAN: usize = 0;
const LAST_MARK: usize = 1;
const EARLIER_MARK: usize = 2;
const LAST_DROP: usize = 3;

fn header(stamp: u64, client: usize, number: u64) -> [u8; SMALLEST_RECORD] {
    (u128::from(number) << 64 | (client as u128) << 32 | u128::from(stamp as u32)).to_le_bytes()
}

/// The loop for any log. `template` is made before the clients, so that they share its pages.
#[inline]
pub fn append_records(
    client: &Client,
    template: &[u8],
    synced: bool,
    mut append: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (stamp, id) = (client.board.stamp(), client.id);
    let stride = if synced { 1 } else { (4096 / template.len() as u64).max(1) };
    if template.len() > LARGEST_LABELLED {
        return client.run(stride, |_| append(template));
    }
    let mut record = template.to_vec();
    client.run(stride, |number| {
        record[..SMALLEST_RECORD].copy_from_slice(&header(stamp, id, number));
        append(&record)
    })
}

pub fn template(size: usize) -> Vec<u8> {
    let mut record = vec![0; size];
    fill(&mut record, 0);
    record
}

pub struct LogWorkload {
    pub path: PathBuf,
    /// At least `SMALLEST_RECORD` bytes.
    pub template: Vec<u8>,
    pub synced: bool,
    pub ring_size: usize,
    pub segment_size: u64,
    pub sync_method: SyncMethod,
}

impl LogWorkload {
    fn attach(&self) -> Result<Log> {
        let options = Options::new().ring_size(self.ring_size).segment_size(self.segment_size);
        Ok(options.sync_method(self.sync_method).open(&self.path)?)
    }

    /// How much is written from one drop to the next, as from one checkpoint to the next.
    fn drop_distance(&self) -> u64 {
        (16 * self.segment_size).min(256 << 20).max(2 * self.segment_size)
    }

    /// Replaces `mark` with `at`, and drops the log before `mark` if that is due. Clients take
    /// turns at this, since a thread of its own would starve among thousands of them.
    #[cold]
    fn pass_mark(&self, log: &Log, board: &Board, mark: u64, at: Lsn) -> Result<()> {
        let claim = |note, old, new| board.note(note).compare_exchange(old, new, Relaxed, Relaxed).is_ok();
        if claim(LAST_MARK, mark, at.get()) {
            board.note(EARLIER_MARK).fetch_max(mark, Relaxed);
            let last_drop = board.note(LAST_DROP).load(Relaxed);
            if mark >= last_drop + self.drop_distance() && claim(LAST_DROP, last_drop, mark) {
                log.drop_before(Lsn::new(mark))?;
            }
        }
        Ok(())
    }
}

impl Workload for LogWorkload {
    type Host = Log;

    /// Writes and drops enough that the ring has been touched, and the next segments are recycled.
    fn open(&self) -> Result<Log> {
        let log = self.attach()?;
        let filler = template(256 << 10);
        while log.end()?.get() < self.drop_distance().max(self.ring_size as u64) {
            log.append(&filler)?;
        }
        log.drop_before(log.end()?)?;
        Ok(log)
    }

    fn prepare(&self, log: &Log, board: &Board) -> Result<()> {
        log.sync()?;
        for note in [BEGAN, LAST_MARK, EARLIER_MARK] {
            board.note(note).store(log.end()?.get(), Relaxed);
        }
        board.note(LAST_DROP).store(log.start()?.get(), Relaxed);
        Ok(())
    }

    fn client(&self, _: Option<&Log>, client: &Client) -> Result<()> {
        let log = self.attach()?;
        let last_mark = client.board.note(LAST_MARK);
        let mut last = Lsn::new(0);
        // Takes this client's slot before the start.
        log.sync()?;
        append_records(client, &self.template, self.synced, |record| {
            last = log.append(record)?;
            if self.synced {
                log.sync_to(last)?;
            }
            let mark = last_mark.load(Relaxed);
            if last.get() >= mark + self.segment_size {
                self.pass_mark(&log, client.board, mark, last)?;
            }
            Ok(())
        })?;
        client.score().tally.store(last.get(), Relaxed);
        client.finish();
        Ok(log.close()?)
    }

    /// Reads the last segment or two. Each client's records must run without a gap to its last.
    fn verify(&self, log: &Log, board: &Board) -> Result<()> {
        log.sync()?;
        let (began, size) = (board.note(BEGAN).load(Relaxed), self.template.len());
        let (grown, done) = (log.end()?.get() - began, board.total(|score| &score.done));
        verify!(grown >= done * size as u64, "{done} appends grew the log by only {grown} bytes");

        let from = Lsn::new(board.note(EARLIER_MARK).load(Relaxed));
        let complete = from.get() == began;
        let mut next = vec![complete.then_some(0); board.scores().len()];
        let mut positions = Vec::new();
        for record in log.read_from(from)? {
            let (at, record) = record?;
            let labelled = if size > LARGEST_LABELLED { 0 } else { SMALLEST_RECORD };
            let intact = record.len() == size && record[labelled..] == self.template[labelled..];
            verify!(intact, "the record at {} is not one that was appended", at.get());
            let Some(label) = record[..labelled].first_chunk() else {
                positions.push(at.get());
                continue;
            };
            let word = u128::from_le_bytes(*label);
            let (client, number) = ((word >> 32) as u32 as usize, (word >> 64) as u64);
            let in_turn = next.get(client).is_some_and(|next| next.is_none_or(|n| n == number));
            let ours = *label == header(board.stamp(), client, number);
            verify!(ours && in_turn, "record {number} of client {client} is out of turn");
            next[client] = Some(number + 1);
        }
        for (client, score) in board.scores().iter().enumerate() {
            let (done, last) = (score.done.load(Relaxed), score.tally.load(Relaxed));
            let is_earlier = done == 0 || last < from.get();
            let found = next[client] == Some(done) || positions.contains(&last);
            verify!(found || is_earlier, "the last record of client {client} is not in the log");
        }
        Ok(())
    }

    fn close(&self, log: Log) -> Result<()> {
        Ok(log.close()?)
    }
}
