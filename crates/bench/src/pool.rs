//! The `pool` workload: read random pages, each of which holds its own number.

use std::path::PathBuf;

use anyhow::Result;
use latchwork::pool::{Options, PageId, Pool};

use super::harness::{Board, Client, Workload};
use super::random::{below, draw};
use crate::verify;

/// The bytes that a page takes in the file and in the cache.
pub const PAGE_BYTES: usize = 8192;

pub struct PoolWorkload {
    pub path: PathBuf,
    pub pages: u64,
    pub cache_size: usize,
    pub huge_pages: bool,
    pub optimistic: bool,
}

impl PoolWorkload {
    fn attach(&self) -> Result<Pool> {
        let options = Options::new().cache_size(self.cache_size).huge_pages(self.huge_pages);
        Ok(options.open(&self.path)?)
    }

    fn frames(&self) -> u64 {
        (self.cache_size / PAGE_BYTES) as u64
    }

    #[inline]
    fn read(&self, pool: &Pool, page: u64) -> Result<()> {
        let id = PageId::new(page);
        let found = if self.optimistic {
            pool.read_optimistic(id, |view| view.u64_at(0))?
        } else {
            pool.read(id)?.first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
        };
        verify!(found == !page, "page {page} holds the data of page {}", !found);
        Ok(())
    }
}

/// How many pages each client reads before the start, to take its page faults.
pub fn warm_up_reads(clients: usize, pages: u64) -> u64 {
    (512_000 / clients as u64).min(8000).min(pages)
}

impl Workload for PoolWorkload {
    type Host = Pool;

    fn open(&self) -> Result<Pool> {
        let pool = self.attach()?;
        for _ in pool.page_count()?..self.pages {
            let mut page = pool.allocate()?;
            let label = !page.id().get();
            page[..8].copy_from_slice(&label.to_le_bytes());
        }
        pool.flush()?;
        (0..self.pages.min(self.frames())).try_for_each(|page| self.read(&pool, page))?;
        Ok(pool)
    }

    fn client(&self, _: Option<&Pool>, client: &Client) -> Result<()> {
        let pool = self.attach()?;
        let (stamp, id) = (client.board.stamp(), client.id);
        let read = |stamp, number| self.read(&pool, below(draw(stamp, id, number), self.pages));
        let warm_up = warm_up_reads(client.board.scores().len(), self.pages);
        (0..warm_up).try_for_each(|number| read(!stamp, number))?;
        let stride = if self.pages <= self.frames() { 512 } else { 16 };
        client.run(stride, |number| read(stamp, number))?;
        client.finish();
        Ok(pool.close()?)
    }

    /// Each read was checked as it was made.
    fn verify(&self, pool: &Pool, _: &Board) -> Result<()> {
        let pages = pool.page_count()?;
        verify!(pages >= self.pages, "{pages} of {} pages are left", self.pages);
        Ok(())
    }

    fn close(&self, pool: Pool) -> Result<()> {
        Ok(pool.close()?)
    }
}
