//! Records above a quarter of the ring: chains of fragments, with other records between them.
//!
//! ```text
//! 0  first  u64   the position of the chain's first fragment; all ones in that fragment itself
//! 8  bytes        the next part of the record
//! ```
//!
//! The record has the position of its last fragment, so a chain that lacks one is never seen.
//! Chains are appended one at a time, so at most one spans any position.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::Lsn;
use super::record::Kind;
use super::scan::{Record, Scan};

use super::shared::SharedLog;
use crate::Result;
use crate::disk::format::read;
use crate::latch::Mode;
use crate::latch_order::LOG_CHAIN;
use crate::os::kill_point;
use crate::shm::Client;

const PREFIX: usize = 8;
const IS_FIRST: u64 = u64::MAX;
/// Small enough to stay in the cache between the copy and the checksum.
const LONGEST_FRAGMENT: usize = 256 << 10;

/// The position of the first fragment of `record`'s chain, if it is a fragment.
pub fn first_of(record: &Record<'_>) -> Option<Lsn> {
    matches!(record.kind, Kind::Fragment | Kind::LastFragment).then(|| match read(record.payload, 0) {
        IS_FIRST => record.start,
        first => Lsn(first),
    })
}

/// Appends a long record, and returns its last fragment's positions.
pub fn append(log: &SharedLog, client: Client<'_>, bytes: &[u8]) -> Result<Range<Lsn>> {
    let _held = log.state.chain_latch.acquire(client, Mode::Exclusive, LOG_CHAIN)?;
    // Both pair with the acquires in `needed_from` and `control`. After a death it stays at
    // the maximum until the next chain, which is safe.
    log.state.chains_end.store(u64::MAX, Release);
    let appended = append_fragments(log, client, bytes);
    log.state.chains_end.store(log.end().0, Release);
    appended
}

fn append_fragments(log: &SharedLog, client: Client<'_>, mut rest: &[u8]) -> Result<Range<Lsn>> {
    let (mut first, mut fragment) = (IS_FIRST, Vec::new());
    loop {
        let part;
        (part, rest) = rest.split_at(rest.len().min(log.max_payload().min(LONGEST_FRAGMENT) - PREFIX));
        fragment.clear();
        fragment.extend_from_slice(&first.to_le_bytes());
        fragment.extend_from_slice(part);
        if rest.is_empty() {
            return log.append(client, Kind::LastFragment, &fragment);
        }
        first = first.min(log.append(client, Kind::Fragment, &fragment)?.start.0);
        kill_point!("log.in_chain");
    }
}

/// Reads the record whose chain begins at `first` and ends at `end`.
pub fn read_whole(log: &SharedLog, first: Lsn, end: Lsn) -> Result<Vec<u8>> {
    let (mut scan, mut bytes) = (Scan::from(first), Vec::new());
    while let Some(record) = scan.next(log, end)? {
        if first_of(&record) == Some(first) {
            bytes.extend_from_slice(record.payload.get(PREFIX..).unwrap_or_default());
        }
    }
    Ok(bytes)
}

/// The first position that is needed to read the records from `start`, which is durable, on.
pub fn needed_from(log: &SharedLog, client: Client<'_>, start: Lsn) -> Result<Lsn> {
    // Pairs with the releases in `append`.
    if log.state.chains_end.load(Acquire) <= start.0 {
        return Ok(start);
    }
    // Once no chain is under way, one that spans `start` has its next fragment in the log.
    drop(log.state.chain_latch.acquire(client, Mode::Shared, LOG_CHAIN)?);
    log.flush(client, log.end())?;
    let (mut scan, limit) = (Scan::from(start), log.durable());
    while let Some(record) = scan.next(log, limit)? {
        if let Some(first) = first_of(&record) {
            return Ok(first.min(start));
        }
    }
    Ok(start)
}
