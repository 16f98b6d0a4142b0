//! Getting at a page: optimistically, or under its latch.

use super::cache::{PAGE, PoolClient};
use super::frame::{Frame, Latched, State, Version};
use super::{PageId, PageView};
use crate::latch::{Guard, Mode};
use crate::os::{kill_point, sync};
use crate::shm::Counter;
use crate::{Error, Result};

/// Whether a page is likely to be wanted again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heat {
    Warm,
    /// Part of a scan: it must not push the working set out.
    Cold,
}

/// An optimistic read of a page. It holds nothing, and writes nothing that others read.
#[derive(Clone, Copy)]
pub struct OptimisticRead<'a> {
    pub id: PageId,
    pub frame: Frame<'a>,
    pub version: Version,
}

impl<'a> OptimisticRead<'a> {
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
        let frame = self.pool.look_up(id)?;
        let version = frame.descriptor.version();
        // The page is confirmed after the version is read, so that the version vouches for it.
        (version.state() == State::Ready && frame.descriptor.page() == Some(id)).then(|| {
            self.note_hit(frame, heat);
            OptimisticRead { id, frame, version }
        })
    }

    #[inline(always)]
    pub(super) fn note_hit(self, frame: Frame<'_>, heat: Heat) {
        self.client.count(Counter::Hits);
        if heat == Heat::Warm {
            frame.descriptor.touch();
        }
    }

    #[cold]
    fn read_optimistic_slowly(self, id: PageId, heat: Heat) -> Result<OptimisticRead<'a>> {
        let mut round = 0;
        while self.pool.look_up(id).is_some() && round < 4 && sync::spin(&mut round) {
            if let Some(optimistic) = self.try_read_optimistic(id, heat) {
                return Ok(optimistic);
            }
        }
        let latched = self.fetch(id, Mode::Shared, heat, true)?;
        Ok(OptimisticRead { id, frame: latched.frame, version: latched.version() })
    }

    /// Latches a page, bringing it in if need be.
    pub fn latch(self, id: PageId, mode: Mode, heat: Heat) -> Result<Latched<'a>> {
        loop {
            let latched = self.fetch(id, mode, heat, true)?;
            if latched.mode() == mode {
                return Ok(latched);
            }
            // We read it in. Another reader must not be kept out, so take it again as was asked.
            let frame = latched.frame;
            drop(latched);
            if let Some(latched) =
                self.relatch(frame, id, mode)?.filter(|latched| latched.version().state() == State::Ready)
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
            let mut latched = match self.pool.look_up(id) {
                Some(frame) => match self.relatch(frame, id, mode)? {
                    Some(latched) => latched,
                    None => continue,
                },
                None => match self.bring_in(id, mode, heat)? {
                    Some(latched) => latched,
                    None => continue,
                },
            };
            if latched.version().state() == State::Ready {
                self.note_hit(latched.frame, heat);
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
        let (index, mut victim) = self.victim(heat)?;
        self.unbind(index, &mut victim)?;
        if self.bind(index, &victim, id)? {
            if heat == Heat::Warm {
                victim.frame.descriptor.touch();
            }
            return Ok(Some(victim));
        }
        drop(victim);
        self.look_up_surely(id)?.map_or(Ok(None), |frame| self.relatch(frame, id, mode))
    }

    #[cold]
    fn read_in(self, id: PageId, latched: &mut Latched<'a>) -> Result<()> {
        self.client.count(Counter::Misses);
        kill_point!("pool.reading");
        self.pool.file.read(id, latched.block_mut(), self.hooks.end())?;
        latched.end_read();
        Ok(())
    }

    /// Latches a frame that held `id` a moment ago. `None` if it no longer does, or was torn and
    /// has now been mended. The page may be unread.
    #[inline]
    pub fn relatch(self, frame: Frame<'a>, id: PageId, mode: Mode) -> Result<Option<Latched<'a>>> {
        let latch = &frame.descriptor.latch;
        if self.may_run_dry && latch.is_held_by(self.client) {
            return Err(Error::AlreadyHeld { path: self.client.region.path().into() });
        }
        let guard = match latch.try_acquire(self.client, mode)? {
            Some(guard) => guard,
            None => match self.wait_for_frame(frame, id, mode)? {
                Some(guard) => guard,
                None => return Ok(None),
            },
        };
        match Latched::new(frame, guard, mode == Mode::Exclusive) {
            Some(latched) => Ok((frame.descriptor.page() == Some(id)).then_some(latched)),
            None => self.mend(Some(id)).map(|()| None),
        }
    }

    /// Waits for a frame's latch. With no pin, the frame may pass to another page meanwhile, whose
    /// holder may be waiting for a page of ours; so we look again from time to time.
    #[cold]
    fn wait_for_frame(self, frame: Frame<'a>, id: PageId, mode: Mode) -> Result<Option<Guard<'a>>> {
        let latch = &frame.descriptor.latch;
        latch.acquire_while(self.client, mode, PAGE, &|| frame.descriptor.page() == Some(id))
    }

    /// [`relatch`](Self::relatch) for a client that holds other pages, and so must not wait.
    #[inline]
    pub fn try_relatch(self, frame: Frame<'a>, id: PageId) -> Result<Option<Latched<'a>>> {
        let mut round = 0;
        loop {
            if let Some(guard) = frame.descriptor.latch.try_acquire(self.client, Mode::Exclusive)? {
                return Ok(Latched::new(frame, guard, true).filter(|_| frame.descriptor.page() == Some(id)));
            }
            if round >= 4 || !sync::spin(&mut round) {
                return Ok(None);
            }
        }
    }
}
