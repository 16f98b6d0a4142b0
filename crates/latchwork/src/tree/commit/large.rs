//! Large commits: many mini-transactions behind a closed gate, made visible together by opening it.
//!
//! Rules:
//! 1. The commit counts if and only if its end record is in the log.
//! 2. Without one, its versions are removed, each leaf in a mini-transaction, and then the end record
//!    is written. The log from the boundary on says which leaves; the redo point keeps that log.
//! 3. An owner that fails or dies leaves the gate closed, and the next to take its latch does this.
//!
//! It touches the gate, the log, and any page.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use super::small::{Span, is_unchanged};
use super::writer::Writer;
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::latch_order::GATE;
use crate::log::{Appended, Lsn};
use crate::os::kill_point;
use crate::pool::Heat;
use crate::tree::handle::Access;
use crate::tree::maintenance::check::expect_sound_shape;
use crate::tree::page::address::PageNo;
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::{CAPACITY, Node};
use crate::tree::page::overflow::{self, BYTES_PER_PAGE};
use crate::tree::read::fetch::unexpected_page;
use crate::tree::read::search::{find_leaf, prefetch_leaf};
use crate::tree::redo::builder::RedoBuilder;
use crate::tree::redo::record::{RedoKind, RedoRecord};
use crate::tree::write::allocate::find_free;
use crate::tree::write::change::{LeafBatch, Write, are_in_key_order};
use crate::tree::write::latch_plan::LatchPlan;
use crate::tree::write::leaf::VersionWriter;
use crate::tree::write::mtr::{FreeExtent, MiniTransaction};
use crate::tree::write::prune;
use crate::tree::write::split::make_room;

/// With no rival, a write gets its room in a few tries. After this many, the tree is suspect.
const SUSPICIOUS_TRIES: u32 = 200;

/// The gate, closed by us. Dropping this undoes what was written.
pub struct LargeCommit<'a> {
    writer: Writer<'a>,
    boundary: Lsn,
    has_written: bool,
    /// The end record is in the log, so there is no going back.
    has_ended: bool,
    _held: Guard<'a>,
}

/// One mini-transaction of a large commit.
struct LeafWritten {
    write_count: usize,
    record_end: Lsn,
}

/// The stamp of the versions of the large commit at `boundary`.
fn stamp_after(boundary: Lsn) -> Lsn {
    boundary + 1
}

impl<'a> Access<'a> {
    /// Takes the gate's latch, with the gate open.
    pub(super) fn take_gate(self) -> Result<Guard<'a>> {
        let gate = self.tree.gate();
        let held = gate.latch.acquire(self.client, Mode::Exclusive, GATE)?;
        if !gate.is_open() {
            self.settle(self.tree.visible_end())?;
        }
        Ok(held)
    }

    /// Settles a large commit that its owner has left, if there is one. Never waits for a live one.
    pub fn settle_abandoned_gate(self) -> Result<()> {
        let gate = self.tree.gate();
        if gate.is_open() {
            return Ok(());
        }
        if let Some(owner) = gate.latch.exclusive_holder() {
            self.client.region.reaper().reap_owner_of(owner);
        }
        match gate.latch.try_acquire(self.client, Mode::Exclusive, GATE)? {
            Some(_held) if !gate.is_open() => self.settle(self.tree.visible_end()),
            _ => Ok(()),
        }
    }

    /// Closes the gate, and waits until every record before the boundary is whole.
    pub fn close_gate(self) -> Result<LargeCommit<'a>> {
        let held = self.take_gate()?;
        self.tree.gate().begin_closing(self.client);
        kill_point!("large.closing");
        let boundary = self.tree.visible_end();
        let large = LargeCommit {
            writer: self.as_gate_owner(stamp_after(boundary)),
            boundary,
            has_written: false,
            has_ended: false,
            _held: held,
        };
        // Undoing reads the log from the boundary, so a record must begin there. If every process
        // died, holes on both sides of it would be salvaged as one. On failure, `large` opens the gate.
        self.tree.log.wait_for_lanes(self.client, boundary)?;
        Ok(large)
    }

    /// Finishes the large commit at `boundary` if its end is logged, or else undoes it. Then opens
    /// the gate.
    fn settle(self, boundary: Lsn) -> Result<()> {
        let (log, stamp) = (&self.tree.log, stamp_after(boundary));
        let end = log.end();
        log.flush(self.client, end)?;
        let (mut touched, mut has_ended) = (BTreeSet::new(), false);
        log.replay(boundary, end, |end, bytes| {
            let Some(record) = RedoRecord::parse(bytes, end) else { return Ok(false) };
            has_ended |= record.kind == RedoKind::LargeCommitEnd(stamp);
            for section in record {
                let Some(section) = section else { return Ok(false) };
                if section.image_kind() != Some(PageKind::Overflow) {
                    touched.insert(section.page);
                }
            }
            Ok(true)
        })?;
        if !has_ended && !touched.is_empty() {
            tracing::info!(path = %self.client.region.path().display(), "undoing an unfinished large commit");
            let context = self.as_gate_owner(stamp).context();
            for page in touched {
                kill_point!("large.undoing");
                while prune::undo(&context, stamp, &context.pages.read_optimistic(page, Heat::Cold)?)? {}
            }
            self.log_end(stamp)?;
        }
        self.tree.gate().open(self.client);
        Ok(())
    }

    fn log_end(self, stamp: Lsn) -> Result<Lsn> {
        assert!(self.tree.gate().hides(stamp), "a large commit ends after its gate has opened");
        let (log, record) = (&self.tree.log, RedoBuilder::new(Vec::new(), RedoKind::LargeCommitEnd(stamp)));
        loop {
            match log.try_append(self.client, record.bytes(), || true)? {
                Appended::At(record) => return Ok(record.end),
                _ => log.make_room(self.client, record.bytes().len())?,
            }
        }
    }
}

impl<'a> LargeCommit<'a> {
    pub fn as_writer(&self) -> Writer<'a> {
        self.writer
    }

    /// The snapshot that holds every other commit.
    pub fn boundary(&self) -> Lsn {
        self.boundary
    }

    pub fn is_unchanged(&self, reads: &[Span], snapshot: Lsn) -> Result<bool> {
        for span in reads {
            if !is_unchanged(*self.writer, span, snapshot, |_| true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes some keys, in order, none of which has been written yet. `after_record` hears each
    /// record's end, and may stop the commit.
    pub fn write(
        &mut self,
        mut writes: &[Write<'_>],
        after_record: &dyn Fn(Lsn) -> Result<()>,
    ) -> Result<()> {
        let context = self.writer.context();
        if let Some([_, misplaced]) = writes.windows(2).find(|pair| !are_in_key_order(pair)) {
            // No assertion: the keys may come from a scan, and then it is the tree that is out of order.
            return Err(unexpected_page(context.pages, find_leaf(context.pages, misplaced.target())?.id));
        }
        self.has_written = true;
        let mut tries = 0;
        while let Some(first) = writes.first() {
            tries += 1;
            if tries == SUSPICIOUS_TRIES {
                expect_sound_shape(context.pages, context.log)?;
            }
            let free = match first.overflow_value() {
                Some(value) => match find_free(&context, overflow::pages_for(value.len()))? {
                    None => continue,
                    found => found,
                },
                None => None,
            };
            let Some(written) = self.write_leaf(writes, free)? else { continue };
            kill_point!("large.leaf_written");
            after_record(written.record_end)?;
            if let (Some(free), Some(value)) = (free, first.overflow_value()) {
                for (page, piece) in free.extent.pages().zip(value.chunks(BYTES_PER_PAGE)) {
                    after_record(self.write_overflow(page, piece)?)?;
                }
            }
            writes = &writes[written.write_count..];
            tries = 0;
        }
        Ok(())
    }

    /// Writes the first few of `writes`. An overflow value goes alone, and has the pages `free`.
    /// `None` if it must be tried again.
    fn write_leaf(&self, writes: &[Write<'_>], free: Option<FreeExtent>) -> Result<Option<LeafWritten>> {
        let context = self.writer.context();
        let read = find_leaf(context.pages, writes[0].target())?;
        let batch = LeafBatch::take(Node::new(read.view()), writes, CAPACITY).writes;
        if let Some(next) = writes.get(batch.len()) {
            prefetch_leaf(context.pages, next.target())?;
        }
        let mut plan = LatchPlan::default();
        let leaf = plan.add(&read);
        if let Some(free) = free {
            plan.add_maps(context.pages, free.extent)?;
        }
        let mut mtr = MiniTransaction::new(&context);
        // A mini-transaction that got through the gate before it closed may have come between.
        if !mtr.latch(&plan)? || !mtr.is_unchanged_since(leaf, &read) {
            return Ok(None);
        }
        if let Some(free) = free
            && !mtr.allocate(free)?
        {
            return Ok(None);
        }
        let inline_count = batch.iter().take_while(|write| write.overflow_value().is_none()).count();
        let batch = &batch[..inline_count.max(1)];
        let mut versions = VersionWriter {
            is_durable: false,
            may_replace: false,
            has_replaced: false,
            overflow_pages: free.map(|free| free.extent),
        };
        if versions.write_leaf(&mut mtr, leaf, batch)? < batch.len() {
            // Splitting first, with all that is to come in view, fills the pages best.
            drop(mtr);
            make_room(&context, self.writer.tree.snapshots(), writes)?;
            return Ok(None);
        }
        Ok(mtr.commit()?.map(|record_end| LeafWritten { write_count: batch.len(), record_end }))
    }

    fn write_overflow(&self, number: PageNo, piece: &[u8]) -> Result<Lsn> {
        let context = self.writer.context();
        loop {
            let mut plan = LatchPlan::default();
            let page = plan.add_blank(context.pages, number.id(), Heat::Cold)?;
            let mut mtr = MiniTransaction::new(&context);
            if mtr.latch(&plan)? {
                mtr.redo(page).overflow_image(piece);
                if let Some(end) = mtr.commit()? {
                    return Ok(end);
                }
            }
        }
    }

    /// Makes the commit count and, once it is as durable as was asked, visible.
    /// `announce` runs just before.
    pub fn finish(mut self, durable: bool, announce: &dyn Fn()) -> Result<Lsn> {
        let Access { tree, client } = *self.writer;
        let (gate, stamp) = (tree.gate(), stamp_after(self.boundary));
        // Pairs with the load in `wait_for_ending_commit`.
        gate.announced.store(stamp.0, SeqCst);
        announce();
        let end = self.writer.log_end(stamp)?;
        self.has_ended = true;
        kill_point!("large.ended");
        if durable && let Err(error) = tree.log.commit(client, end) {
            // Pairs with the load in `has_commit_in_doubt`.
            gate.in_doubt.store(stamp.0, SeqCst);
            return Err(error);
        }
        gate.open(client);
        Ok(end)
    }
}

impl Drop for LargeCommit<'_> {
    fn drop(&mut self) {
        if self.has_ended || std::thread::panicking() {
            return;
        }
        if !self.has_written {
            self.writer.tree.gate().open(self.writer.client);
        } else if let Err(error) = self.writer.settle(self.boundary) {
            tracing::warn!(%error, "undoing a large commit is left to the next writer");
        }
    }
}
