//! How a database is opened.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Db;
use crate::disk::Disk;
use crate::disk::format::Features;
use crate::shm::{DEFAULT_MAX_CLIENTS, MOST_CLIENTS, WaitLimits};
use crate::{Error, Result, pool};

/// What a commit survives once it has returned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// A power cut.
    #[default]
    Durable,
    /// The kill of any or all processes. A power cut can take the last moments of such commits, within
    /// the limit in `docs/durability.md`, and always leaves a prefix of the history.
    Relaxed,
}

/// The settings for opening a [`Db`].
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(super) durability: Durability,
    pub(super) cache_size: Option<usize>,
    pub(super) max_clients: usize,
    pub(super) wait_limits: WaitLimits,
    pub(crate) read_only: bool,
    /// Whether it may write a replica.
    pub(super) is_follower: bool,
    pub(super) create: bool,
    pub(super) region_in_directory: bool,
    pub(super) owner: Option<(u32, u32)>,
    pub(crate) tuning: Tuning,
}

/// What is the same for every user, and differs only in tests.
#[derive(Clone)]
pub(crate) struct Tuning {
    pub ring_size: usize,
    pub segment_size: u64,
    /// The least and the most log between checkpoints.
    pub checkpoint_interval: RangeInclusive<u64>,
    pub threads: bool,
    pub supervisor: bool,
    pub own_looks: bool,
    pub validation: bool,
    /// A commit of more keys is large, and a range of more gets a range tombstone, however little room they take.
    pub most_small_writes: usize,
    pub known_features: Features,
    pub disk: Option<Arc<dyn Disk>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            durability: Durability::default(),
            cache_size: None,
            max_clients: DEFAULT_MAX_CLIENTS,
            wait_limits: WaitLimits::default(),
            read_only: false,
            is_follower: false,
            create: true,
            region_in_directory: false,
            owner: None,
            tuning: Tuning {
                ring_size: 8 << 20,
                segment_size: 16 << 20,
                checkpoint_interval: 16 << 20..=256 << 20,
                threads: true,
                supervisor: true,
                own_looks: true,
                validation: true,
                most_small_writes: usize::MAX,
                known_features: crate::tree::features::KNOWN,
                disk: None,
            },
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The durability of this handle's commits. By default [`Durability::Durable`].
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = durability;
        self
    }

    /// The most shared memory that pages take, for all processes together: at least 256 KiB, by
    /// default 256 MiB, or less where `/dev/shm` or the control group is small. It is taken as it is
    /// needed. The first process to open the database decides.
    pub fn cache_size(mut self, bytes: usize) -> Self {
        self.cache_size = Some(bytes);
        self
    }

    /// How many threads, in all processes, may use the database at once: up to 65,000, by default
    /// 8,192. The first process to open the database decides.
    pub fn max_clients(mut self, count: usize) -> Self {
        self.max_clients = count;
        self
    }

    /// The longest that any one wait for another process may last, before [`Error::Timeout`]. By
    /// default there is no limit. A dead process needs none; a stopped one is waited for.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.wait_limits.timeout = Some(timeout);
        self
    }

    /// Has waits and long operations ask `should_stop` from time to time, and end with
    /// [`Error::Interrupted`] if it says so. It must not use the database.
    pub fn interrupt_when(mut self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.wait_limits.interrupt = Some(Arc::new(should_stop));
        self
    }

    /// Refuses writes through this handle, and never makes a database. This also opens one on a
    /// read-only mount, or on a full disk or without write permission, while nobody else has it open. Such a
    /// handle holds no writer up: once one writes, its reads give [`Error::Refused`].
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// Whether a missing database is made, as it is by default, or gives [`Error::NotFound`].
    pub fn create(mut self, create: bool) -> Self {
        self.create = create;
        self
    }

    /// Keeps the shared memory in a file in the database's directory, not in `/dev/shm`. That is
    /// slower, and lets containers that share only the directory share the database. Setting the
    /// environment variable `LATCHWORK_REGION` to `directory` does the same.
    pub fn region_in_directory(mut self, in_directory: bool) -> Self {
        self.region_in_directory = in_directory;
        self
    }

    /// Gives the directory and the database's files to this user and group, on opening. It is for a
    /// process that opens as root and then becomes that user: without it, the handle can write a few
    /// megabytes more, and a forked child cannot attach.
    pub fn owner(mut self, uid: u32, gid: u32) -> Self {
        self.owner = Some((uid, gid));
        self
    }

    /// Opens the database in the directory `path`.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Db> {
        let path = path.as_ref();
        pool::check_cache_size(path, self.cache_size)?;
        if !(1..=MOST_CLIENTS).contains(&self.max_clients) {
            return Err(Error::invalid(
                path,
                format!("`max_clients` is {}; use from 1 to 65,000", self.max_clients),
            ));
        }
        if self.owner.is_some_and(|(uid, gid)| uid == u32::MAX || gid == u32::MAX) {
            return Err(Error::invalid(
                path,
                "`owner` has the id 4,294,967,295, which is nobody's; give a real one",
            ));
        }
        Db::open_with(path, self)
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("durability", &self.durability)
            .field("cache_size", &self.cache_size.unwrap_or(pool::DEFAULT_CACHE_SIZE))
            .field("max_clients", &self.max_clients)
            .field("timeout", &self.wait_limits.timeout)
            .field("read_only", &self.read_only)
            .finish_non_exhaustive()
    }
}
