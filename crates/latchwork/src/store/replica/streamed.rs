//! A commit of any size, in bounded memory: a large commit whose writes come batch by batch.
//!
//! Rules:
//! 1. No key comes twice.
//! 2. It does not remember its keys, so it leaves like an owner that has died. Vacuum then stamps or removes its versions.

use super::batch::{Batch, Touched};
use crate::Result;
use crate::store::Durability;
use crate::store::commit::{self, COMMITS, Installed, Request};
use crate::store::engine::Engine;
use crate::store::space::Need;
use crate::store::watches::Notice;
use crate::tree::{LargeCommit, Writer};

/// Where the writes go.
pub struct Stream<'s, 'a> {
    engine: &'s Engine,
    writer: &'a Writer<'a>,
    large: &'s mut LargeCommit<'a>,
    batch_size: usize,
    pub batch: Batch,
    pub touched: Touched,
}

impl Stream<'_, '_> {
    /// To be called after each write to the batch.
    #[inline]
    pub fn keep_up(&mut self) -> Result<()> {
        if self.batch.size() >= self.batch_size { self.write_batch() } else { Ok(()) }
    }

    fn write_batch(&mut self) -> Result<()> {
        let (engine, access) = (self.engine, self.engine.access()?);
        self.batch.drain(engine, |writes| {
            let mut part = engine.space().run(access, Need::Growth, || self.large.extend(writes))?;
            commit::write_provisionally(engine, self.writer, &mut part, Need::Growth)
        })
    }
}

/// Commits all that `produce` writes, or nothing.
pub fn commit(
    engine: &Engine,
    batch_size: usize,
    produce: impl FnOnce(&mut Stream<'_, '_>) -> Result<()>,
) -> Result<()> {
    let access = commit::admit(engine)?;
    let writer = access.writer();
    let mut large = engine.space().run(access, Need::Growth, || LargeCommit::begin(&writer, &[], false))?;
    // So that some process finishes it, even if this one dies at once.
    engine.upkeep.notice_growth(engine.tree.log.end());
    let (batch, touched) = Default::default();
    let mut stream = Stream { engine, writer: &writer, large: &mut large, batch_size, batch, touched };
    produce(&mut stream)?;
    stream.write_batch()?;
    let touched = stream.touched;
    let tables: Vec<_> = touched.values().map(|table| (table, false)).collect();
    let notice = Notice::new(engine, &Request::blind(&[], &tables, Durability::Relaxed));
    let end = loop {
        let epoch = writer.drop_epoch.load();
        assert!(!epoch.has_history(), "a replica has a consumer");
        let try_commit = || large.try_commit_blind(epoch, &|| notice.announce());
        if let Some(end) = engine.space().run(access, Need::Growth, try_commit)? {
            break end;
        }
    };
    drop((large, notice));
    access.client.count(COMMITS);
    commit::make_durable(engine, Installed::at(end), Durability::Relaxed)
}
