//! Turning writes into the operations of one leaf.

use std::cell::Cell;
use std::io::Write as _;

use arrayvec::ArrayVec;

use super::gate::Writer;
use super::node::{MAX_INLINE, Meta, Node, OVERHEAD, Still, Target};
use super::overflow;
use super::search::sync_needed;
use super::space::PageNo;
use super::step::Step;
use crate::log::Lsn;
use crate::{Error, Result};

/// The longest `i64` in decimal.
const LONGEST_NUMBER: usize = 20;
/// An overflow cell's value.
const REFERENCE: usize = 8;

#[derive(Clone, Copy)]
pub enum Change<'w> {
    Put(&'w [u8]),
    Delete,
    /// Adds to the decimal number that is there when the leaf is latched, and reports the sum, with
    /// the position that must be durable before that is acted on.
    Add(i64, &'w Cell<(i64, Lsn)>),
}

#[derive(Clone, Copy)]
pub struct Write<'w> {
    pub key: &'w [u8],
    pub change: Change<'w>,
}

impl<'w> Write<'w> {
    #[inline]
    pub(super) fn target(&self) -> Target<'w> {
        Target::newest(self.key)
    }

    /// The value, if it needs overflow pages.
    #[inline]
    pub(super) fn overflow(&self) -> Option<&'w [u8]> {
        match self.change {
            Change::Put(value) if self.key.len() + value.len() > MAX_INLINE => Some(value),
            _ => None,
        }
    }

    /// The most that its cell takes besides its key.
    #[inline]
    pub(super) fn body_size(&self) -> usize {
        OVERHEAD
            + match self.change {
                Change::Put(_) if self.overflow().is_some() => REFERENCE,
                Change::Put(value) => value.len(),
                Change::Delete => 0,
                Change::Add(..) => LONGEST_NUMBER,
            }
    }

    #[inline]
    pub(super) fn size_in(&self, leaf: Node<'_>) -> usize {
        self.body_size() + leaf.suffix_of(self.key).len()
    }
}

/// Those of `writes`, from the first on, that belong in `leaf`; no more once they pass `most` bytes.
/// Also returns their size there.
#[inline]
pub fn group<'s, 'w>(leaf: Node<'_>, writes: &'s [Write<'w>], most: usize) -> (&'s [Write<'w>], usize) {
    let (mut count, mut size) = (1, writes[0].size_in(leaf));
    while let Some(write) = writes.get(count).filter(|write| size <= most && leaf.ends_after(write.target()))
    {
        (count, size) = (count + 1, size + write.size_in(leaf));
    }
    (&writes[..count], size)
}

/// How versions are written.
pub struct Manner {
    /// `Meta::DURABLE`, or nothing.
    pub flags: u16,
    /// Whether a version may take the place of the last, since no snapshot could see that one.
    pub may_replace: bool,
    /// Set once one has.
    pub replaced: bool,
    /// The first page of the next overflow value.
    pub next_overflow: PageNo,
}

impl Writer<'_> {
    /// Adds as many of `writes` as fit to the leaf at `held`, and returns that count.
    #[inline]
    pub(super) fn write_leaf(
        self,
        step: &mut Step<'_>,
        held: usize,
        writes: &[Write<'_>],
        manner: &mut Manner,
    ) -> Result<usize> {
        let (mut free, mut inserted) = (step.node(held).free(), 0);
        for (done, write) in writes.iter().enumerate() {
            let leaf = step.node(held);
            let index = leaf.seek(write.target());
            let last = leaf.version_of(write.key, index);
            let live = last.as_ref().filter(|last| !last.meta.has(Meta::TOMBSTONE));
            let mut small = ArrayVec::<u8, LONGEST_NUMBER>::new();
            let (flag, value) = match (write.change, write.overflow()) {
                (_, Some(value)) => {
                    small.extend(
                        [manner.next_overflow.0, value.len() as u32].into_iter().flat_map(u32::to_le_bytes),
                    );
                    manner.next_overflow.0 += overflow::pages_for(value.len());
                    (Meta::OVERFLOW, &small[..])
                }
                (Change::Put(value), _) => (0, value),
                (Change::Delete, _) if live.is_none() => continue,
                (Change::Delete, _) => (Meta::TOMBSTONE, &[][..]),
                (Change::Add(amount, sum), _) => {
                    sum.set((self.add(leaf, live, amount)?, last.as_ref().map_or(Lsn(0), sync_needed)));
                    let _ = write!(small, "{}", sum.get().0);
                    (0, &small[..])
                }
            };
            let meta = Meta(value.len() as u16 | flag | manner.flags);
            // An overflow value is freed by pruning, so its cell is never overwritten.
            let replaced = last.filter(|last| manner.may_replace && !last.meta.has(Meta::OVERFLOW));
            let suffix = leaf.suffix_of(write.key);
            let needed = replaced.as_ref().map_or(OVERHEAD + suffix.len(), |_| 0) + value.len();
            let Some(left) = (free + replaced.as_ref().map_or(0, |last| last.meta.len())).checked_sub(needed)
            else {
                return Ok(done);
            };
            free = left;
            let (_, draft) = step.change(held);
            if replaced.is_some() {
                draft.replace(index + inserted, meta, value);
                manner.replaced = true;
            } else {
                draft.insert(index + inserted, meta, suffix, value);
                inserted += 1;
            }
        }
        Ok(writes.len())
    }

    fn add(self, leaf: Still<'_>, last: Option<&super::node::Cell>, amount: i64) -> Result<i64> {
        let path = self.client.region.path();
        let Some(last) = last else { return Ok(amount) };
        let text = str::from_utf8(leaf.bytes(last.value())).ok().filter(|_| !last.meta.has(Meta::OVERFLOW));
        let Some(number) = text.and_then(|text| text.parse::<i64>().ok()) else {
            return Err(Error::invalid(
                path,
                "cannot add: the value is not a 64-bit decimal integer; put a number there first",
            ));
        };
        number.checked_add(amount).ok_or_else(|| {
            Error::invalid(path, format!("cannot add: {number} + {amount} overflows a 64-bit integer"))
        })
    }
}
