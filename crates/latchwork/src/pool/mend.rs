//! Mending the frames that a dead writer left torn: the pool's part of a reset.
//!
//! Each is rebuilt in private memory, from the file and the log, and stays torn until it is put
//! back whole. So this can be cut short and begun again. All other frames are left alone.

use std::sync::atomic::Ordering::Relaxed;

use super::BLOCK;
use super::cache::{Pages, Torn};
use super::frame::State;
use crate::latch::Mode;
use crate::os::kill_point;
use crate::{Error, Result};

impl Pages<'_> {
    #[cold]
    pub(super) fn mend(self) -> Result<()> {
        let cache = self.cache;
        // It keeps the file still, and the checkpoint with its log in place.
        let _held = self.writer()?;
        let mut frames = Vec::new();
        for frame in (0..cache.frames_used()).map(|index| cache.frame(index)) {
            let descriptor = frame.descriptor;
            let is_changing = || descriptor.version().state() == State::Changing;
            // A frame that others hold just now is left to them: they find it torn, and come here.
            if is_changing()
                && let Some(_latched) = descriptor.latch.try_acquire(self.client, Mode::Shared)?
                && let Some(id) = descriptor.page().filter(|_| is_changing())
            {
                frames.push((id, frame));
            }
        }
        if frames.is_empty() {
            return Ok(());
        }
        frames.sort_by_key(|&(id, _)| id);
        let mut pages: Vec<_> =
            frames.iter().map(|&(id, _)| Torn { id, block: Box::new([0; BLOCK]), is_whole: false }).collect();
        let extent = &cache.state.extent;
        for page in &mut pages {
            page.is_whole = match cache.file.read(page.id, &mut page.block, self.journal.end()) {
                Ok(()) => true,
                Err(Error::Damaged { .. }) => {
                    // A page that was added since the last flush began as zeros.
                    let never_written = page.block.iter().all(|&byte| byte == 0);
                    page.block.fill(0);
                    self.may_run_dry && never_written && page.id.0 >= extent.flushed_count.load(Relaxed)
                }
                Err(error) => return Err(error),
            };
        }
        self.journal.rebuild(self.client, cache.redo(), &mut pages)?;
        for ((_, frame), page) in frames.iter().zip(&pages) {
            kill_point!("reset.mending");
            frame.restore(page.is_whole.then_some(&page.block));
        }
        cache.state.pages_mended.fetch_add(pages.len() as u64, Relaxed);
        tracing::info!(path = %self.client.region.path().display(), pages = pages.len(), "rebuilt the pages of a dead writer");
        Ok(())
    }
}
