//! The pool on its own: opening it, and the calls that it offers.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::file::side_path;
use super::frame::Reading;
use super::options::{Hooks, PageCount};
use super::table::PageTable;
use super::{
    BLOCK, CacheSize, EvictionPolicy, HITS, Heat, MISSES, Options, PageFile, PageFileHeader, PageId,
    PageView, PoolClient, PoolOffsets, ReadGuard, SharedPool, WriteGuard,
};
use crate::disk::Files;
use crate::disk::format::{Features, Header};
use crate::error::Context;
use crate::latch::{self, Mode};
use crate::latch_order::PAGE_COUNT;
use crate::os::directory::OpenDirectory;
use crate::os::fork::PerProcess;
use crate::shm::{
    self, Activity, CacheLine, Client, Contents, DEFAULT_MAX_CLIENTS, Layout, LockLocation, Offset, OpenLock,
    Region, SalvageNote, Sharing, WaitLimits,
};
use crate::{Error, Result, os};

/// In the header of a file that no other program owns.
const NO_OWNER: u64 = 0;
/// User code may keep its guards for good, and need never flush.
const EVICTION: EvictionPolicy =
    EvictionPolicy { longest_pinned: Some(Duration::from_millis(250)), writes_stragglers: true };

/// A file of pages, and the cache that all its users share. Clones share one attachment, and work
/// in a forked child.
///
/// Beside the file lie two more, with `.lock` and `.double` added to its name. A thread may hold
/// some 120 guards at once. Threads that hold several must agree on an order, as with any locks.
#[derive(Clone)]
pub struct Pool(Arc<PerProcess<Attachment>>);

/// A pool's counters, summed over all processes since the first of them opened it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The cache size in force, in bytes.
    pub cache_size: u64,
    /// How much of it has been used.
    pub cache_used: u64,
    /// Pages found in the cache.
    pub hits: u64,
    /// Pages read from the file.
    pub misses: u64,
    /// Pages written to the file.
    pub pages_written: u64,
    /// Pages that went back to what the file held, because their writer died or panicked.
    pub pages_reverted: u64,
    /// Whether the cache is on huge pages.
    pub huge_pages: bool,
}

struct Attachment {
    region: Arc<Region>,
    pool: SharedPool,
    hooks: Hooks,
}

impl Contents for Options {
    type Offsets = (Offset<CacheLine<PageCount>>, PoolOffsets);

    fn max_clients(&self) -> usize {
        DEFAULT_MAX_CLIENTS
    }

    fn sizes(&self, budget: u64) -> [u64; 3] {
        let [bytes, is_default] = CacheSize::new(self.cache_size, budget).to_words();
        [bytes, is_default, 0]
    }

    fn lay_out(&self, layout: &mut Layout, [bytes, is_default, _]: [u64; 3]) -> (Self::Offsets, SalvageNote) {
        (
            (layout.one(), PoolOffsets::lay_out(layout, CacheSize::from_words([bytes, is_default]))),
            SalvageNote::default(),
        )
    }
}

impl Attachment {
    fn open(path: &Path, options: &Options) -> Result<Self> {
        let files = options.disk.clone().unwrap_or_else(Files::real);
        // Every process must find the same lock file, by whichever link it came.
        let path = &match path.canonicalize() {
            Err(error) if error.kind() == ErrorKind::NotFound => std::path::absolute(path),
            resolved => resolved,
        }
        .during("open", path)?;
        let not_a_pool =
            || Error::refused(path, "is not a latchwork page file; name a new file, or one that a pool made");
        let exists = || {
            let Some(file) = files.open_if_exists(path, false)? else { return Ok(false) };
            let mut magic = [0; 16];
            file.read_at(&mut magic, 0)?;
            if &magic != PageFileHeader::MAGIC || PageFile::open(&files, path)?.1.owner != NO_OWNER {
                Err(not_a_pool())
            } else {
                Ok(true)
            }
        };
        exists()?;
        let sharing = match options.disk {
            Some(_) => Sharing::Private,
            None => {
                let (directory, lock) = (Arc::<OpenDirectory>::default(), side_path(path, ".lock"));
                Sharing::Named(LockLocation {
                    directory,
                    lock,
                    owns_directory: false,
                    is_region_beside: false,
                })
            }
        };
        let wait_limits = WaitLimits { timeout: options.timeout, interrupt: None };
        let open_lock =
            OpenLock::take(path, sharing, options, latch::settings(wait_limits, options.huge_pages))?;
        let first = open_lock.is_first();
        if first && !exists()? {
            // What is left of a file that was removed.
            files.create_empty(&side_path(path, ".double"))?;
            PageFile::draft(&files, path, &PageFileHeader::new(os::random(), NO_OWNER), &mut [])?;
            PageFile::publish(&files, path)?;
        }
        let (file, header) = PageFile::open(&files, path)?;
        header.features.expect_writable(Features::NONE, path)?;
        let (region, pool, hooks) = open_lock.enter(options, |region, (count, offsets)| {
            let pool = SharedPool::attach(region, &offsets, file, EVICTION);
            let hooks = Hooks { options: options.clone(), count: count.within(region.mapping()) };
            if first {
                Client::with_spare(region, |client| {
                    PoolClient { pool: &pool, client, hooks: &hooks }.recover(&header, &|_| false)
                })?;
                pool.file.sync_names()?;
                // Pages that no flush counted are gone, and must not return when a new one is recovered.
                pool.file.discard_from(PageId(header.page_count))?;
                // Relaxed: nobody else is attached until the open lock ends.
                hooks.count.now.store(header.page_count, Relaxed);
                hooks.count.flushed.store(header.page_count, Relaxed);
            }
            if os::may_drop_privileges() {
                pool.file.hold_files_open()?;
            }
            Ok((Arc::clone(region), pool, hooks))
        })?;
        Ok(Self { region, pool, hooks })
    }

    #[inline]
    fn pages<'a>(&'a self, client: Client<'a>) -> PoolClient<'a> {
        PoolClient { pool: &self.pool, client, hooks: &self.hooks }
    }

    #[inline]
    fn enter(&self) -> Result<PoolClient<'_>> {
        Ok(self.pages(Client::current(&self.region)?))
    }

    #[inline]
    fn page_count(&self) -> u64 {
        // Pairs with the release in `allocate`.
        self.hooks.count.now.load(Acquire)
    }

    #[cold]
    fn no_such_page(&self, id: PageId) -> Error {
        let reason =
            format!("there is no page {id}; the file has {}, and `allocate` adds more", self.page_count());
        Error::invalid(self.region.path(), reason)
    }

    fn flush(&self, pages: PoolClient<'_>) -> Result<()> {
        loop {
            // Relaxed: the write-back latch orders it.
            let from_copies = || self.pool.state.pages_from_copies.load(Relaxed);
            let (count, from_copies_before) = (self.page_count(), from_copies());
            pages.write_all(&|| true)?;
            pages.write_header(|header| header.page_count = header.page_count.max(count))?;
            self.hooks.count.flushed.fetch_max(count, Relaxed);
            // Otherwise a page that we wrote may since have been torn, and have gone back to an older copy.
            if from_copies() == from_copies_before {
                return Ok(());
            }
        }
    }

    fn close(&self) -> Result<()> {
        shm::leave::<Options>(&self.region, || {
            Client::with_spare(&self.region, |client| {
                self.flush(self.pages(client))?;
                self.pages(client).space().shed_copies()
            })
        })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "closing the pool failed");
        }
    }
}

impl Pool {
    /// Opens the file at `path`, which is made if it is missing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(path)
    }

    pub(super) fn open_with(path: &Path, options: &Options) -> Result<Self> {
        Ok(Self(Arc::new(PerProcess::new(Attachment::open(path, options)?))))
    }

    #[inline]
    fn attachment(&self) -> Result<&Attachment> {
        self.0.get(|inherited| Attachment::open(inherited.region.path(), &inherited.hooks.options))
    }

    #[inline]
    fn enter_for(&self, id: PageId) -> Result<PoolClient<'_>> {
        let attachment = self.attachment()?;
        if id.0 < attachment.page_count() { attachment.enter() } else { Err(attachment.no_such_page(id)) }
    }

    /// Adds a page of zeros at the end of the file.
    pub fn allocate(&self) -> Result<WriteGuard<'_>> {
        let attachment = self.attachment()?;
        let (pages, count) = (attachment.enter()?, &attachment.hooks.count);
        pages.check_writable()?;
        let _held = count.latch.acquire(pages.client, Mode::Exclusive, PAGE_COUNT)?;
        let id = PageId(attachment.page_count());
        pages.space().claim(id..PageId(id.0 + 1))?;
        let mut page = WriteGuard::new(id, pages.latch_blank(id, Heat::Warm)?);
        page.latched().block_mut().fill(0);
        // After the page is dirty, so that a flush which counts it also writes it. Pairs with the
        // acquire in `page_count`.
        count.now.store(id.0 + 1, Release);
        Ok(page)
    }

    /// How many pages there are.
    pub fn page_count(&self) -> Result<u64> {
        Ok(self.attachment()?.page_count())
    }

    /// Waits until nobody is writing the page, and lends it.
    ///
    /// If every frame stays pinned by guards, this gives [`Error::Limit`]. If this thread holds the
    /// page already, it gives [`Error::AlreadyHeld`].
    #[inline(always)]
    pub fn read(&self, id: PageId) -> Result<ReadGuard<'_>> {
        if let Some(attachment) = self.0.current()
            && let Some(client) = Client::recent(&attachment.region)
            && id.0 < attachment.page_count()
            && let Some(frame) = PageTable(&attachment.pool).look_up(id)
            && let Some(reading) = Reading::at_once(frame, client, id)
        {
            attachment.pages(client).note_hit(frame, Heat::Warm);
            return Ok(ReadGuard::new(id, reading));
        }
        Ok(ReadGuard::new(id, self.read_slowly(id, Heat::Warm)?))
    }

    #[inline(never)]
    fn read_slowly(&self, id: PageId, heat: Heat) -> Result<Reading<'_>> {
        Ok(self.enter_for(id)?.latch(id, Mode::Shared, heat)?.into_reading())
    }

    /// [`read`](Self::read) for scans: however many pages go by, those in use stay in the cache.
    pub fn read_cold(&self, id: PageId) -> Result<ReadGuard<'_>> {
        Ok(ReadGuard::new(id, self.read_slowly(id, Heat::Cold)?))
    }

    /// Waits until nobody holds the page, and lends it for writing.
    #[inline]
    pub fn write(&self, id: PageId) -> Result<WriteGuard<'_>> {
        let pages = self.enter_for(id)?;
        pages.check_writable()?;
        Ok(WriteGuard::new(id, pages.latch(id, Mode::Exclusive, Heat::Warm)?))
    }

    /// Reads a page without latching it, so that readers do not slow each other down.
    ///
    /// `read` runs again if the page changed under it, and may meanwhile have seen any bytes. Only
    /// the result of a run that saw one state of the page is returned.
    #[inline]
    pub fn read_optimistic<T>(&self, id: PageId, mut read: impl FnMut(PageView<'_>) -> T) -> Result<T> {
        let pages = self.enter_for(id)?;
        for _ in 0..4 {
            let optimistic = pages.read_optimistic(id, Heat::Warm)?;
            let result = read(optimistic.view());
            if optimistic.is_valid() {
                return Ok(result);
            }
        }
        Ok(read(PageView::of(&*self.read(id)?)))
    }

    /// Makes every change so far durable. It waits for pages that are being written.
    pub fn flush(&self) -> Result<()> {
        let attachment = self.attachment()?;
        attachment.flush(attachment.enter()?)
    }

    /// The counters.
    pub fn stats(&self) -> Result<Stats> {
        let Attachment { region, pool, .. } = self.attachment()?;
        Ok(Stats {
            cache_size: (pool.capacity() * BLOCK) as u64,
            cache_used: (pool.frames_used() * BLOCK) as u64,
            hits: Activity(region).total(HITS),
            misses: Activity(region).total(MISSES),
            pages_written: pool.pages_written(),
            pages_reverted: pool.pages_recovered(),
            huge_pages: region.space.has_huge_pages(),
        })
    }

    /// Flushes, and reports what dropping the handle could only log. Dropping flushes only in the
    /// last process.
    pub fn close(self) -> Result<()> {
        self.flush()?;
        Arc::into_inner(self.0)
            .and_then(PerProcess::into_current)
            .map_or(Ok(()), |attachment| attachment.close())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.0.original().region.path()).finish()
    }
}
