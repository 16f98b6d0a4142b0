//! How a pool is opened, and the hooks that tie it to a log.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::shared::{DEFAULT_CACHE_SIZE, LogHooks, MAX_CACHE_SIZE, MIN_CACHE_SIZE, TornPage};
use super::{Page, PageId, Pool};
use crate::disk::Files;
use crate::latch::RawLatch;
use crate::os::sync::AtomicU64;
use crate::position::Lsn;
use crate::shm::{CacheLine, Client, Mapped, shared_struct};
use crate::{Error, Result};

type SyncLog = dyn Fn(Lsn) -> Result<()> + Send + Sync;
type Rebuild = dyn Fn(PageId, &mut Page, Option<Lsn>) -> Result<Option<Lsn>> + Send + Sync;

/// The settings for opening a [`Pool`].
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(super) cache_size: Option<usize>,
    pub(super) huge_pages: bool,
    pub(super) timeout: Option<Duration>,
    /// Only tests have another disk than the real one.
    pub(crate) disk: Option<Files>,
    sync_log: Option<Arc<SyncLog>>,
    rebuild: Option<Arc<Rebuild>>,
}

impl Default for Options {
    fn default() -> Self {
        Self { cache_size: None, huge_pages: true, timeout: None, disk: None, sync_log: None, rebuild: None }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most shared memory that pages take: at least 256 KiB, by default 256 MiB, or less where
    /// `/dev/shm` or the control group is small. The first process to open the file decides.
    pub fn cache_size(mut self, bytes: usize) -> Self {
        self.cache_size = Some(bytes);
        self
    }

    /// Whether to ask for huge pages. By default it does.
    pub fn huge_pages(mut self, wanted: bool) -> Self {
        self.huge_pages = wanted;
        self
    }

    /// The longest that any one wait for another process may last. By default there is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Enforces log before page: no page is written until `sync_to` has succeeded for the position
    /// given to [`WriteGuard::set_lsn`](super::WriteGuard::set_lsn).
    ///
    /// Any process may write any page, so each must set this. It must not call the pool.
    pub fn sync_log_with(mut self, sync_to: impl Fn(Lsn) -> Result<()> + Send + Sync + 'static) -> Self {
        self.sync_log = Some(Arc::new(sync_to));
        self
    }

    /// Brings a page up to date after its writer was killed. `redo` gets the page as the file holds
    /// it, with the position of its last change, and returns the position of the last that it adds.
    ///
    /// Any process may meet such a page, so each must set this. It must not call the pool.
    pub fn rebuild_with(
        mut self,
        redo: impl Fn(PageId, &mut [u8; super::PAGE_SIZE], Option<Lsn>) -> Result<Option<Lsn>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.rebuild = Some(Arc::new(redo));
        self
    }

    /// Opens the file at `path`, which is made if it is missing.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Pool> {
        check_cache_size(path.as_ref(), self.cache_size)?;
        Pool::open_with(path.as_ref(), self)
    }
}

pub(crate) fn check_cache_size(path: &Path, chosen: Option<usize>) -> Result<()> {
    let Some(bytes) = chosen.filter(|bytes| !(MIN_CACHE_SIZE..=MAX_CACHE_SIZE).contains(bytes)) else {
        return Ok(());
    };
    Err(Error::invalid(path, format!("the cache size is {bytes} bytes; use from 256 KiB to 1 TiB")))
}

/// A block holds one more than its user's position, so that zero means "never logged".
pub(super) fn to_stored(position: Lsn) -> Lsn {
    position + 1
}

pub(super) fn from_stored(stored: Lsn) -> Option<Lsn> {
    stored.0.checked_sub(1).map(Lsn)
}

shared_struct! {
    /// How many pages the pool on its own has.
    pub struct PageCount {
        pub now: AtomicU64,
        /// As of the last flush. Relaxed: a page past it is torn only long after it was added.
        pub flushed: AtomicU64,
        /// Held to add a page.
        pub latch: RawLatch,
    }
}

/// The user's hooks, as the pool calls them.
pub(super) struct Hooks {
    pub options: Options,
    pub count: Mapped<CacheLine<PageCount>>,
}

impl LogHooks for Hooks {
    fn sync_to(&self, _client: Client<'_>, stored: Lsn) -> Result<()> {
        self.options
            .sync_log
            .as_ref()
            .zip(from_stored(stored))
            .map_or(Ok(()), |(sync_to, position)| sync_to(position))
    }

    fn end(&self) -> Option<Lsn> {
        None
    }

    fn lets_pages_run_ahead(&self) -> bool {
        self.options.sync_log.is_none()
    }

    fn can_redo(&self) -> bool {
        self.options.rebuild.is_some()
    }

    fn rebuild(&self, _client: Client<'_>, _redo: Lsn, pages: &mut [TornPage]) -> Result<()> {
        // A page that was added since the last flush began as zeros.
        for page in pages.iter_mut().filter(|page| page.is_blank) {
            page.is_whole = page.id.0 >= self.count.flushed.load(Relaxed);
        }
        let Some(redo) = &self.options.rebuild else { return Ok(()) };
        for page in pages {
            if !page.is_whole {
                page.lacks_changes = true;
                continue;
            }
            let before = from_stored(super::lsn_of(&page.block));
            if let Some(position) = redo(page.id, super::page_of(&mut page.block), before)? {
                super::set_lsn(&mut page.block, to_stored(position));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("cache_size", &self.cache_size.unwrap_or(DEFAULT_CACHE_SIZE))
            .finish_non_exhaustive()
    }
}
