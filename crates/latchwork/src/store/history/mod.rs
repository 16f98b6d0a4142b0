//! The history: what each commit did, by table and key, for those who follow the database.
//!
//! It is *on* while any consumer exists. Each commit then adds a *note* to its log record, and the log is kept for as long
//! as a consumer needs it. So the history is exactly as atomic and as durable as the commits are.
//!
//! | File | Job |
//! |---|---|
//! | `entry`, `note` | The formats: what a commit did, and how that lies in the log |
//! | `record` | A commit's part: writing its notes |
//! | `consumers`, `retention` | Who follows, how far each has got, and how much log that keeps |
//! | `tail`, `base` | Reading commits from the log, and a snapshot as if it were one |
//! | `raw` | One consumer's reading, as bytes. The archive ships those |
//! | `options`, `feed`, `decoded`, `position` | The public feed |

mod base;
mod consumers;
mod decoded;
mod entry;
mod feed;
mod note;
mod options;
mod position;
mod raw;
pub(super) mod record;
pub(super) mod retention;
mod tail;

use std::sync::atomic::Ordering::SeqCst;

pub use base::Base;
pub use consumers::Consumer;
pub use decoded::{Filled, Header, Steps};
pub use entry::{Decoder, Entry, More, malformed};
pub use feed::{Change, Commit, Feed};
pub use options::FeedOptions;
pub use position::{Mark, ParsePositionError, Position};
pub use raw::{RawFeed, standing_of};
pub use tail::Step;

use super::engine::Engine;
use super::replica;
use super::storage::Storage;
use crate::Result;
use crate::disk::format::Features;
use crate::latch::RawLatch;
use crate::os::sync::AtomicU32;
use crate::shm::{CacheLine, shared_struct};
use crate::tree::CONSUMER_ROWS;
use crate::tree::features::{HISTORY, REPLICAS};

/// The signal on which feeds sleep. It is the prefix of `Kind::History`.
pub const TOPIC: u64 = 0xfc << 56;

shared_struct! {
    pub struct HistoryState {
        /// Whether the replica's row exists. `SeqCst`: it is set before anyone else attaches, and its one later store
        /// follows the commit that removes the row.
        is_replica: CacheLine<AtomicU32>,
        /// Held to change the consumers' rows, and to switch history on or off.
        latch: RawLatch,
    }
}

impl HistoryState {
    #[inline]
    pub fn is_replica(&self) -> bool {
        self.is_replica.load(SeqCst) != 0
    }

    pub(super) fn set_replica(&self, is_replica: bool) {
        self.is_replica.store(is_replica.into(), SeqCst);
    }
}

/// For the first to open: has the new region say what the rows do.
pub fn start(engine: &Engine, features: Features) -> Result<()> {
    let uses = |feature: Features| feature.without(features) == Features::NONE;
    if uses(HISTORY) {
        let rows = engine.with_spare_access(|access| access.system_rows(CONSUMER_ROWS))?;
        engine.tree.switch_history(!rows.is_empty());
    }
    if uses(REPLICAS) {
        engine.history.set_replica(engine.with_spare_access(replica::has_row)?);
    }
    Ok(())
}

pub fn wake_feeds(storage: &Storage) {
    storage.watches.find(TOPIC).inspect(|signal| signal.notify_all());
}
