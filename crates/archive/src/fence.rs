//! Becoming an archive's one writer.
//!
//! Runs are numbered, and each is created only if its number is free. A writer begins with a *fence*: an empty run, at the
//! number that the last writer needs next.
//!
//! Rules:
//! 1. A fence is never deleted. So the last writer's next create fails, however long it has been paused.
//! 2. Other runs are deleted, so a fence may win a number that was used long ago. It counts only if a listing then shows
//!    nothing else at or past that number. The last run is never deleted, so there would be something.

use crate::object::{Head, Kind, Lineage, Object};
use crate::runs::Listing;
use crate::store::Store;
use crate::{Result, names, random};
use latchwork::replication::Mark;

/// The last run that is known.
#[derive(Clone, Copy, Default)]
pub struct Tip {
    /// Its `number` is zero in an empty archive.
    pub head: Head,
    pub checksum: u64,
}

impl Tip {
    pub fn of(run: &Object) -> Self {
        Self { head: run.head, checksum: run.checksum }
    }

    pub fn is_of_empty(&self) -> bool {
        self.head.number == 0
    }

    /// The run that a listing shows to be the last. The archive is known to reach run `known`.
    pub fn find(store: &Store, known: u64) -> Result<Self> {
        loop {
            let listing = Listing::from(store, known)?;
            if listing.last() == 0 {
                return Ok(Self::default());
            } else if let Some(run) = read_run(store, &listing, listing.last())? {
                return Ok(Self::of(&run));
            }
        }
    }

    /// The head of the run that comes next, from the same writer.
    pub fn next(&self) -> Head {
        Head {
            number: self.head.number + 1,
            previous: self.checksum,
            blob: 0,
            parts: 0,
            part_bytes: 0,
            ..self.head
        }
    }

    /// Tries to follow it with a fence, of a new writer who has got to `mark`. On failure, it moves on to a later run.
    pub fn try_fence(&mut self, store: &Store, lineage: Lineage, mark: Mark) -> Result<bool> {
        let fence = Object::new(Kind::Fence, Head { lineage, writer: random(), ..self.next() }.at(mark), &[]);
        let (number, name) = (fence.head.number, names::runs(fence.head.number, fence.head.number));
        if !store.create(&name, fence.bytes.clone())? {
            // With no listing, which could take longer than a busy writer leaves between its runs.
            *self = match store.get(&name)? {
                Some(mut bytes) => Self::of(&Object::take(store, &name, &mut bytes)?),
                None => Self::find(store, number)?,
            };
            return Ok(false);
        }
        let is_alone =
            Listing::from(store, number)?.0.iter().all(|span| span.last < number || span.name() == name);
        *self = if is_alone { Self::of(&fence) } else { Self::find(store, number)? };
        Ok(is_alone)
    }
}

/// `None` if its object has gone since the `listing`.
pub fn read_run(store: &Store, listing: &Listing, number: u64) -> Result<Option<Object>> {
    let name = listing.holding(number).map_or_else(|| names::runs(number, number), |span| span.name());
    let Some(mut bytes) = store.get(&name)? else { return Ok(None) };
    loop {
        let run = Object::take(store, &name, &mut bytes)?;
        if run.head.number == number && matches!(run.kind, Kind::Run | Kind::Fence) {
            return Ok(Some(run));
        } else if bytes.is_empty() {
            return Err(store.broken(&name, "holds what belongs under another name"));
        }
    }
}
