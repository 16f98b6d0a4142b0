//! How a log is opened.

use std::path::Path;
use std::time::Duration;

use super::Log;
use super::segments::{RING_SIZES, SEGMENT_SIZES};
use crate::disk::Files;
use crate::{Error, Result};

/// How a group of records reaches the disk. All are equally durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyncMethod {
    /// Write past the page cache, then `fdatasync`. Where the filesystem cannot, as `Fdatasync`.
    #[default]
    Direct,
    /// Write through the page cache, then `fdatasync`. Readers then find recent records in memory.
    Fdatasync,
    /// Write through the page cache, then `fsync`.
    Fsync,
}

/// The settings for opening a [`Log`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) ring_size: u64,
    pub(super) segment_size: u64,
    pub(super) sync_method: SyncMethod,
    pub(super) timeout: Option<Duration>,
    /// Only tests have another disk than the real one.
    pub(crate) disk: Option<Files>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ring_size: 16 << 20,
            segment_size: 16 << 20,
            sync_method: SyncMethod::default(),
            timeout: None,
            disk: None,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The shared buffer for records that are not yet synced: a power of two from 64 KiB to 1 GiB,
    /// by default 16 MiB. The first process to open the log decides.
    pub fn ring_size(mut self, bytes: usize) -> Self {
        self.ring_size = bytes as u64;
        self
    }

    /// The size of each file: a power of two from 64 KiB to 1 GiB, by default 16 MiB. It is fixed
    /// when the log is made.
    pub fn segment_size(mut self, bytes: u64) -> Self {
        self.segment_size = bytes;
        self
    }

    /// How records reach the disk. The first process to open the log decides.
    pub fn sync_method(mut self, method: SyncMethod) -> Self {
        self.sync_method = method;
        self
    }

    /// The longest that any one wait for another process may last. By default there is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Opens the log in the directory `path`, which is made if it is missing.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Log> {
        let path = path.as_ref();
        for (name, size, sizes) in
            [("ring", self.ring_size, RING_SIZES), ("segment", self.segment_size, SEGMENT_SIZES)]
        {
            if !size.is_power_of_two() || !sizes.contains(&size) {
                let reason =
                    format!("the {name} size is {size} bytes; use a power of two from 64 KiB to 1 GiB");
                return Err(Error::invalid(path, reason));
            }
        }
        Log::open_with(path, self)
    }
}
