//! Mending the frames that a dead writer left torn: the pool's part of a reset.
//!
//! Each is rebuilt in private memory, from the file and the log, and stays torn until it is put
//! back whole. So this can be cut short and begun again. All other frames are left alone.
//!
//! A frame whose page is damaged in the file stays torn, if the log has changes to it. Otherwise a
//! later, better read would pass the file's page off as current.

use std::sync::atomic::Ordering::Relaxed;

use super::cache::{PoolClient, TornPage};
use super::frame::State;
use super::{BLOCK, PageId};
use crate::latch::Mode;
use crate::os::kill_point;
use crate::{Error, Result};

impl PoolClient<'_> {
    /// Fails if the page `wanted` cannot be rebuilt. Another that cannot is left to whoever wants it.
    #[cold]
    pub(super) fn mend(self, wanted: Option<PageId>) -> Result<()> {
        let pool = self.pool;
        // It keeps the file still, and the checkpoint with its log in place.
        let _held = self.writer()?;
        let mut frames = Vec::new();
        for frame in (0..pool.frames_used()).map(|index| pool.frame(index)) {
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
        let mut pages: Vec<_> = frames
            .iter()
            .map(|&(id, _)| TornPage {
                id,
                block: Box::new([0; BLOCK]),
                is_whole: false,
                lacks_changes: false,
            })
            .collect();
        let extent = &pool.state.extent;
        let mut damage = None;
        for page in &mut pages {
            page.is_whole = match pool.file.read(page.id, &mut page.block, self.hooks.end()) {
                Ok(()) => true,
                Err(error @ Error::Damaged { .. }) => {
                    if Some(page.id) == wanted {
                        damage = Some(error);
                    }
                    // A page that was added since the last flush began as zeros.
                    let never_written = page.block.iter().all(|&byte| byte == 0);
                    page.block.fill(0);
                    self.may_run_dry && never_written && page.id.0 >= extent.flushed_count.load(Relaxed)
                }
                Err(error) => return Err(error),
            };
        }
        self.hooks.rebuild(self.client, pool.redo(), &mut pages)?;
        let mut rebuilt = 0;
        for ((_, frame), page) in frames.iter().zip(&pages).filter(|(_, page)| !page.lacks_changes) {
            kill_point!("reset.mending");
            frame.restore(page.is_whole.then_some(&page.block));
            rebuilt += 1;
        }
        if rebuilt > 0 {
            pool.state.pages_recovered.fetch_add(rebuilt, Relaxed);
            tracing::info!(path = %self.client.region.path().display(), pages = rebuilt, "rebuilt the pages of a dead writer");
        }
        let is_still_torn = pages.iter().any(|page| Some(page.id) == wanted && page.lacks_changes);
        damage.filter(|_| is_still_torn).map_or(Ok(()), Err)
    }
}
