//! Large commits: many steps behind a closed gate, made visible together by opening it.
//!
//! Rules:
//! 1. The commit counts if and only if its end record is in the log.
//! 2. Without one, its versions are removed, each leaf in a logged step, and then the end record is
//!    written. The log from the boundary on says which leaves; the redo point keeps that log.
//! 3. An owner that fails or dies leaves the gate closed, and the next to take its latch does this.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use super::commit::Span;
use super::gate::{GATE, Writer};
use super::node::{CAPACITY, Node};
use super::ops::{Draft, Part, Record};
use super::overflow::{self, BYTES_PER_PAGE};
use super::prune::Pruning;
use super::space::{PageNo, Vacancy};
use super::step::{Step, Want, Wants};
use super::writes::{self, Manner, Write};
use super::{Access, kind};
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::log::{Appended, Lsn};
use crate::os::kill_point;
use crate::pool::Heat;

/// With no rival, a write gets its room in a few tries. After this many, the tree is suspect.
const SUSPICIOUS_TRIES: u32 = 200;

/// The gate, closed by us. Dropping this undoes what was written.
pub struct Large<'a> {
    writer: Writer<'a>,
    boundary: Lsn,
    has_written: bool,
    /// The end record is in the log, so there is no going back.
    has_ended: bool,
    _held: Guard<'a>,
}

impl<'a> Access<'a> {
    /// Takes the gate's latch, with the gate open.
    pub(super) fn take_gate(self) -> Result<Guard<'a>> {
        let gate = &self.tree.state.gate;
        let held = gate.latch.acquire(self.client, Mode::Exclusive, GATE)?;
        if !gate.is_open() {
            self.settle(self.tree.visible_end())?;
        }
        Ok(held)
    }

    /// Settles a large commit that its owner has left, if there is one. Never waits for a live one.
    pub fn settle_abandoned_gate(self) -> Result<()> {
        let gate = &self.tree.state.gate;
        if gate.is_open() {
            return Ok(());
        }
        gate.latch.writer().inspect(|&owner| self.client.region.reap_owner_of(owner));
        match gate.latch.try_acquire(self.client, Mode::Exclusive)? {
            Some(_held) if !gate.is_open() => self.settle(self.tree.visible_end()),
            _ => Ok(()),
        }
    }

    pub fn close_gate(self) -> Result<Large<'a>> {
        let held = self.take_gate()?;
        self.tree.state.gate.begin_closing();
        kill_point!("large.closing");
        let boundary = self.tree.visible_end();
        Ok(Large {
            writer: self.owner(boundary + 1),
            boundary,
            has_written: false,
            has_ended: false,
            _held: held,
        })
    }

    /// Finishes the large commit at `boundary` if its end is logged, or else undoes it. Then opens
    /// the gate.
    fn settle(self, boundary: Lsn) -> Result<()> {
        let (wal, stamp) = (&self.tree.wal, boundary + 1);
        let end = wal.end();
        wal.flush(self.client, end)?;
        let (mut touched, mut has_ended) = (BTreeSet::new(), false);
        wal.replay(boundary, end, |end, bytes| {
            let Some(record) = Record::parse(bytes, end) else { return Ok(false) };
            has_ended |= record.part == Part::LargeEnd(stamp);
            let sections = record.map_while(|section| section);
            touched.extend(
                sections
                    .filter(|section| section.image_kind() != Some(kind::OVERFLOW))
                    .map(|section| section.page),
            );
            Ok(true)
        })?;
        if !has_ended && !touched.is_empty() {
            tracing::info!(path = %self.client.region.path().display(), "undoing an unfinished large commit");
            let writer = self.owner(stamp);
            for page in touched {
                kill_point!("large.undoing");
                while writer.prune(&self.pages().glance(page, Heat::Cold)?, Pruning::Undo(stamp))? {}
            }
            self.log_end(stamp)?;
        }
        self.tree.state.gate.open();
        Ok(())
    }

    fn log_end(self, stamp: Lsn) -> Result<Lsn> {
        let (wal, record) = (&self.tree.wal, Draft::new(Vec::new(), Part::LargeEnd(stamp)).bytes);
        loop {
            match wal.try_append(self.client, &record, || true)? {
                Appended::At(record) => return Ok(record.end),
                _ => wal.make_room(self.client, record.len())?,
            }
        }
    }
}

impl<'a> Large<'a> {
    pub fn writer(&self) -> Writer<'a> {
        self.writer
    }

    /// The snapshot that holds every other commit.
    pub fn boundary(&self) -> Lsn {
        self.boundary
    }

    pub fn is_unchanged(&self, reads: &[Span], snapshot: Lsn) -> Result<bool> {
        reads.iter().try_fold(true, |unchanged, span| {
            Ok(unchanged && self.writer.is_unchanged(span, snapshot, |_| true)?)
        })
    }

    /// Writes some keys, in order, none of which has been written yet. `after_step` hears each
    /// record's end, and may stop the commit.
    pub fn write(&mut self, mut writes: &[Write<'_>], after_step: &dyn Fn(Lsn) -> Result<()>) -> Result<()> {
        self.has_written = true;
        let mut tries = 0;
        while let Some(first) = writes.first() {
            tries += 1;
            if tries == SUSPICIOUS_TRIES {
                self.writer.expect_sound_shape()?;
            }
            let vacancy = match first.overflow() {
                Some(value) => match self.writer.find_free(overflow::pages_for(value.len()))? {
                    None => continue,
                    found => found,
                },
                None => None,
            };
            let Some((count, end)) = self.write_leaf(writes, vacancy)? else { continue };
            kill_point!("large.step");
            after_step(end)?;
            if let Some((vacancy, value)) = vacancy.zip(first.overflow()) {
                for (page, bytes) in vacancy.extent.pages().zip(value.chunks(BYTES_PER_PAGE)) {
                    after_step(self.write_overflow(page, bytes)?)?;
                }
            }
            (writes, tries) = (&writes[count..], 0);
        }
        Ok(())
    }

    /// Writes the first few of `writes`, and returns how many. An overflow value goes alone.
    fn write_leaf(&self, writes: &[Write<'_>], vacancy: Option<Vacancy>) -> Result<Option<(usize, Lsn)>> {
        let (writer, extent) = (self.writer, vacancy.map(|vacancy| vacancy.extent));
        let mut wants = Wants::new();
        let leaf = writer.leaf(writes[0].target())?;
        let (group, _) = writes::group(Node(leaf.view()), writes, CAPACITY);
        if let Some(next) = writes.get(group.len()) {
            writer.prefetch_leaf(next.target())?;
        }
        wants.push(Want::from(&leaf));
        extent.map(|extent| writer.want_maps(extent, &mut wants)).transpose()?;
        let mut step = Step::new(writer);
        // A step that got through the gate before it closed may have come between.
        if !step.latch(&wants)?
            || !step.is_as_seen(0, &leaf)
            || vacancy.is_some_and(|vacancy| !step.allocate(vacancy))
        {
            return Ok(None);
        }
        let inline = group.iter().take_while(|write| write.overflow().is_none()).count();
        let group = &group[..inline.max(1)];
        let next_overflow = extent.map_or(PageNo::ROOT, |extent| extent.first);
        let mut manner = Manner { flags: 0, may_replace: false, replaced: false, next_overflow };
        if writer.write_leaf(&mut step, 0, group, &mut manner)? < group.len() {
            // Splitting first, with all that is to come in view, fills the pages best.
            drop(step);
            return writer.make_room(writes).map(|()| None);
        }
        Ok(step.commit()?.map(|end| (group.len(), end)))
    }

    fn write_overflow(&self, page: PageNo, bytes: &[u8]) -> Result<Lsn> {
        loop {
            let want = self.writer.want_blank(page, Heat::Cold)?;
            let mut step = Step::new(self.writer);
            if step.latch(&[want])? {
                overflow::write_page(step.change(0).1, bytes);
                if let Some(end) = step.commit()? {
                    return Ok(end);
                }
            }
        }
    }

    /// Makes the commit count and, once it is as durable as was asked, visible.
    /// `announce` runs just before.
    pub fn finish(mut self, durable: bool, announce: &dyn Fn()) -> Result<Lsn> {
        let Access { tree, client } = *self.writer;
        // Pairs with the load in `wait_for_ending_commit`.
        tree.state.gate.announced.store(self.boundary.0 + 1, SeqCst);
        announce();
        let end = self.writer.log_end(self.boundary + 1)?;
        self.has_ended = true;
        kill_point!("large.ended");
        if durable {
            // Pairs with the load in `has_commit_in_doubt`.
            let doubt = |_: &_| tree.state.gate.in_doubt.store(self.boundary.0 + 1, SeqCst);
            tree.wal.commit(client, end).inspect_err(doubt)?;
        }
        tree.state.gate.open();
        Ok(end)
    }
}

impl Drop for Large<'_> {
    fn drop(&mut self) {
        let gate = &self.writer.tree.state.gate;
        if self.has_ended || std::thread::panicking() {
            return;
        }
        if !self.has_written {
            gate.open();
        } else if let Err(error) = self.writer.settle(self.boundary) {
            tracing::warn!(%error, "undoing a large commit is left to the next writer");
        }
    }
}
