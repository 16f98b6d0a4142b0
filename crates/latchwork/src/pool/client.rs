//! One client's access to the pool: getting at a page, optimistically or under its latch. All else it
//! hands to the pool's jobs.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::block::{Block, PageId};
use super::bypass::{self, Piece};
use super::evict::{ClockSweep, Heat};
use super::file::PageFileHeader;
use super::frame::{Frame, FrameState, Latched, Version};
use super::growth::Growth;
use super::shared::{HITS, LogHooks, MISSES, SharedPool};
use super::space::FileSpace;
use super::table::PageTable;
use super::view::PageView;
use super::write_back::WriteBack;
use super::{checkpoint, file_sync, page_recovery, repair};
use crate::disk::format::Features;
use crate::latch::{self, Guard, Mode};
use crate::latch_order::PAGE;
use crate::os::{kill_point, sync};
use crate::shm::{Client, Wait};
use crate::{Error, Result};

/// How many rounds a client spins for a page that is being changed, before it waits or gives up.
const SPIN_ROUNDS: u32 = 4;

/// A read that takes longer than this has gone past the kernel's cache, to the disk.
const SLOW_READ: Duration = Duration::from_micros(25);

thread_local! {
    static HAS_READ_SLOWLY: Cell<bool> = const { Cell::new(false) };
}

/// An optimistic read of a page. It holds nothing, and writes nothing that others read.
#[derive(Clone, Copy)]
pub struct OptimisticRead<'a> {
    pub id: PageId,
    pub frame: Frame<'a>,
    pub version: Version,
}

/// What an optimistic read saw, to keep. A later read by this attachment is equal only if the page is unchanged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PageAsRead {
    pub id: PageId,
    frame_address: usize,
    version: Version,
}

impl<'a> OptimisticRead<'a> {
    #[inline]
    pub fn as_read(&self) -> PageAsRead {
        PageAsRead {
            id: self.id,
            frame_address: std::ptr::from_ref(self.frame.descriptor()).addr(),
            version: self.version,
        }
    }

    #[inline]
    pub fn view(&self) -> PageView<'a> {
        self.frame.view()
    }

    /// Whether all that was read through `view` so far is true.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.frame.is_still(self.version)
    }
}

#[derive(Clone, Copy)]
pub struct PoolClient<'a> {
    pub pool: &'a SharedPool,
    pub client: Client<'a>,
    pub hooks: &'a dyn LogHooks,
}

impl<'a> PoolClient<'a> {
    /// Begins an optimistic read, first bringing the page in or waiting out its writer if need be.
    #[inline(always)]
    pub fn read_optimistic(self, id: PageId, heat: Heat) -> Result<OptimisticRead<'a>> {
        match self.try_read_optimistic(id, heat) {
            Some(optimistic) => Ok(optimistic),
            None => self.read_optimistic_slowly(id, heat),
        }
    }

    #[inline(always)]
    fn try_read_optimistic(self, id: PageId, heat: Heat) -> Option<OptimisticRead<'a>> {
        let frame = self.table().look_up(id)?;
        let version = frame.descriptor().version();
        // The page is confirmed after the version is read, so that the version vouches for it.
        (version.state() == FrameState::Ready && frame.descriptor().page() == Some(id)).then(|| {
            self.note_hit(frame, heat);
            OptimisticRead { id, frame, version }
        })
    }

    #[inline(always)]
    pub(super) fn note_hit(self, frame: Frame<'_>, heat: Heat) {
        self.client.count(HITS);
        if heat == Heat::Warm {
            frame.descriptor().touch();
        }
    }

    #[cold]
    fn read_optimistic_slowly(self, id: PageId, heat: Heat) -> Result<OptimisticRead<'a>> {
        let mut round = 0;
        while self.table().look_up(id).is_some() && round < SPIN_ROUNDS && sync::spin(&mut round) {
            if let Some(optimistic) = self.try_read_optimistic(id, heat) {
                return Ok(optimistic);
            }
        }
        let latched = self.fetch(id, Mode::Shared, heat, true)?;
        Ok(OptimisticRead { id, frame: latched.frame(), version: latched.version() })
    }

    /// Latches a page, bringing it in if need be.
    pub fn latch(self, id: PageId, mode: Mode, heat: Heat) -> Result<Latched<'a>> {
        loop {
            let latched = self.fetch(id, mode, heat, true)?;
            if latched.mode() == mode {
                return Ok(latched);
            }
            // We read it in. Another reader must not be kept out, so take it again as was asked.
            let frame = latched.frame();
            drop(latched);
            if let Some(latched) = self
                .relatch(frame, id, mode)?
                .filter(|latched| latched.version().state() == FrameState::Ready)
            {
                return Ok(latched);
            }
        }
    }

    /// Latches a page that is about to be overwritten whole, without reading it.
    pub fn latch_blank(self, id: PageId, heat: Heat) -> Result<Latched<'a>> {
        self.fetch(id, Mode::Exclusive, heat, false)
    }

    /// Latches a page in `mode`, or exclusively if we had to read it.
    #[inline]
    fn fetch(self, id: PageId, mut mode: Mode, heat: Heat, read: bool) -> Result<Latched<'a>> {
        loop {
            let mut latched = match self.table().look_up(id) {
                Some(frame) => match self.relatch(frame, id, mode)? {
                    Some(latched) => latched,
                    None => continue,
                },
                // Before a frame is given up for it.
                None if read && self.client.region.is_in_attempt() => return Err(Error::WouldBlock),
                None => match self.bring_in(id, mode, heat)? {
                    Some(latched) => latched,
                    None => continue,
                },
            };
            if latched.version().state() == FrameState::Ready {
                self.note_hit(latched.frame(), heat);
            } else if latched.mode() == Mode::Shared {
                // Whoever began to read it died or failed.
                mode = Mode::Exclusive;
                continue;
            } else if read {
                self.read_in(id, &mut latched)?;
            }
            return Ok(latched);
        }
    }

    #[cold]
    fn bring_in(self, id: PageId, mode: Mode, heat: Heat) -> Result<Option<Latched<'a>>> {
        let (index, mut victim) = ClockSweep(self.write_back()).victim(heat)?;
        self.table().unbind(self.client, index, &mut victim)?;
        if self.table().bind(self.client, index, &victim, id)? {
            if heat == Heat::Warm {
                victim.frame().descriptor().touch();
            }
            return Ok(Some(victim));
        }
        drop(victim);
        self.table().look_up_surely(self.client, id)?.map_or(Ok(None), |frame| self.relatch(frame, id, mode))
    }

    #[cold]
    fn read_in(self, id: PageId, latched: &mut Latched<'a>) -> Result<()> {
        self.client.region.may_block()?;
        self.client.count(MISSES);
        kill_point!("pool.reading");
        let began = Instant::now();
        repair::read(self.write_back(), id, latched.block_mut())?;
        HAS_READ_SLOWLY.set(HAS_READ_SLOWLY.get() || began.elapsed() > SLOW_READ);
        latched.end_read();
        Ok(())
    }

    /// Latches a frame that held `id` a moment ago. `None` if it no longer does, or was torn and
    /// has now been recovered. The page may be unread.
    #[inline]
    pub fn relatch(self, frame: Frame<'a>, id: PageId, mode: Mode) -> Result<Option<Latched<'a>>> {
        let latch = &frame.descriptor().latch;
        if latch.is_held_by(self.client) {
            return Err(Error::AlreadyHeld { path: self.client.region.path().into() });
        }
        latch::assert_may_wait(self.client, PAGE);
        let guard = match latch.try_acquire(self.client, mode, PAGE)? {
            Some(guard) => guard,
            None => match self.wait_for_frame(frame, id, mode)? {
                Some(guard) => guard,
                None => return Ok(None),
            },
        };
        match Latched::new(frame, guard) {
            Some(latched) => Ok((frame.descriptor().page() == Some(id)).then_some(latched)),
            None => page_recovery::recover(self.write_back(), Some(id)).map(|()| None),
        }
    }

    /// Waits for a frame's latch. With no pin, the frame may pass to another page meanwhile, whose
    /// holder may be waiting for a page of ours; so we look again from time to time.
    #[cold]
    fn wait_for_frame(self, frame: Frame<'a>, id: PageId, mode: Mode) -> Result<Option<Guard<'a>>> {
        let latch = &frame.descriptor().latch;
        latch.acquire_while(Wait::new(self.client, PAGE), mode, &|| frame.descriptor().page() == Some(id))
    }

    /// [`relatch`](Self::relatch) for a client that holds other pages, and so must not wait.
    #[inline]
    pub fn try_relatch(self, frame: Frame<'a>, id: PageId) -> Result<Option<Latched<'a>>> {
        let mut round = 0;
        loop {
            if let Some(guard) = frame.descriptor().latch.try_acquire(self.client, Mode::Exclusive, PAGE)? {
                return Ok(Latched::new(frame, guard).filter(|_| frame.descriptor().page() == Some(id)));
            }
            if round >= SPIN_ROUNDS || !sync::spin(&mut round) {
                return Ok(None);
            }
        }
    }

    /// Starts bringing a page into the processor's cache.
    pub fn prefetch(self, id: PageId) {
        self.table().prefetch(id);
    }

    /// The same, for some of its bytes.
    #[inline]
    pub fn prefetch_bytes(self, id: PageId, bytes: Range<usize>) {
        self.table().prefetch_bytes(id, bytes);
    }

    /// Whether this thread has had to wait for the disk since it last asked, so that reading ahead would pay.
    #[inline]
    pub fn take_slow_read(self) -> bool {
        HAS_READ_SLOWLY.take() && !self.client.region.is_in_attempt()
    }

    /// Has the kernel begin to read those of `ids` that are not in the pool.
    pub fn read_ahead(self, ids: impl IntoIterator<Item = PageId>) {
        let mut missing: Vec<_> = ids.into_iter().filter(|&id| self.table().look_up(id).is_none()).collect();
        missing.sort_unstable();
        missing.dedup();
        self.pool.file.read_ahead(&missing);
    }

    /// See [`bypass::is_uncached`].
    pub fn is_uncached(self, id: PageId) -> Result<bool> {
        bypass::is_uncached(self, id)
    }

    /// See [`bypass::read_pieces`].
    pub fn read_past_cache(self, pieces: &mut [Piece<'_>], head: [u8; 8]) -> Result<bool> {
        self.client.region.may_block()?;
        bypass::read_pieces(self, pieces, head)
    }

    /// See [`bypass::write`].
    pub fn write_past_cache(self, first: PageId, blocks: &mut [Block]) -> Result<()> {
        bypass::write(self, self.write_back(), first, blocks)
    }

    #[inline(always)]
    fn table(self) -> PageTable<'a> {
        PageTable(self.pool)
    }

    #[inline]
    fn write_back(self) -> WriteBack<'a> {
        WriteBack { pool: self.pool, client: self.client, hooks: self.hooks }
    }

    pub fn space(self) -> FileSpace<'a> {
        FileSpace(self.write_back())
    }

    /// Fails for as long as a failed write of the page file cannot be made good.
    #[inline]
    pub fn check_writable(self) -> Result<()> {
        file_sync::check_writable(self.write_back())
    }

    /// Keeps a little space ahead of a growing pool.
    pub fn grow_ahead(self) {
        Growth { pool: self.pool, client: self.client }.grow_ahead();
    }

    /// See [`Growth::grow_for_file`].
    pub fn grow_for_file(self) {
        Growth { pool: self.pool, client: self.client }.grow_for_file();
    }

    /// See [`ClockSweep::clean_ahead`].
    pub fn clean_ahead(self, left_off: &mut u64) -> Result<usize> {
        ClockSweep(self.write_back()).clean_ahead(left_off)
    }

    /// See [`checkpoint::write_all`].
    pub fn write_all(self, go_on: &dyn Fn() -> bool) -> Result<bool> {
        checkpoint::write_all(self.write_back(), go_on)
    }

    /// See [`checkpoint::write_header`].
    pub fn write_header(self, change: impl FnOnce(&mut PageFileHeader)) -> Result<()> {
        checkpoint::write_header(self.write_back(), change)
    }

    /// See [`checkpoint::enable_features`].
    pub fn enable_features(self, features: Features) -> Result<()> {
        checkpoint::enable_features(self.write_back(), features)
    }

    /// See [`checkpoint::recover`].
    pub fn recover(self, header: &PageFileHeader, is_revoked: &dyn Fn(PageId) -> bool) -> Result<()> {
        checkpoint::recover(self.write_back(), header, is_revoked)
    }
}
