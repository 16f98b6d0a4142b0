//! A feed's waits, as futures.

use super::{call, yield_if_due};
use crate::Result;
use crate::changes::{Change, Commit, Feed, FeedOptions};
use crate::os::helpers::unblock;
use crate::store::history::Filled;

impl FeedOptions {
    /// [`open`](Self::open), as a future.
    pub async fn open_async(&self) -> Result<Feed> {
        let options = self.clone();
        unblock(move || options.open()).await
    }
}

impl Feed {
    /// [`next_commit`](Self::next_commit), as a future. Dropping that loses no commit, so your runtime's timeout will do.
    pub async fn next_commit_async(&mut self) -> Result<Commit<'_>> {
        yield_if_due().await;
        loop {
            if let Some(header) = self.steps.take_commit() {
                return Ok(Commit { feed: self, header });
            } else if self.fill_async().await? == Filled::Nothing {
                self.watcher.wait_async().await?;
            }
        }
    }

    /// [`ack`](Self::ack), as a future. If that is dropped, it may or may not take effect.
    pub async fn ack_async(&mut self) -> Result<()> {
        let (steps, given) = (self.steps.clone(), self.steps.given());
        call(&self.db, move || steps.ack(given)).await
    }

    async fn fill_async(&self) -> Result<Filled> {
        let steps = self.steps.clone();
        call(&self.db, move || steps.fill()).await
    }
}

impl Commit<'_> {
    /// [`next`](Iterator::next), as a future. If that is dropped, the next one gives the change.
    pub async fn next_async(&mut self) -> Option<Result<Change>> {
        loop {
            if let Some(change) = self.feed.steps.take_change() {
                return change.map(Ok);
            } else if let Err(error) = self.feed.fill_async().await {
                return Some(Err(error));
            }
        }
    }
}
