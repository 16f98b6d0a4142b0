//! Becoming an archive's one writer.
//!
//! Runs are numbered, and each is created only if its number is free. A writer begins with a *fence*: an empty run, at the
//! number that the last writer needs next.
//!
//! Rules:
//! 1. A fence is never deleted. So the last writer's next create fails, however long it has been paused.
//! 2. Other runs are deleted, so a fence may win a number that was used long ago. It counts only if a listing then shows
//!    nothing else at or past that number. The last run is never deleted, so there would be something. Readers prefer a
//!    merged object to such a fence.

use std::time::Instant;

use latchwork::replication::Mark;

use crate::object::{Head, Kind, Lineage, Object};
use crate::runs::Listing;
use crate::store::{SOME_PATIENCE, Store};
use crate::{Result, names, random};

const LIST_EVERY: u32 = 8;

/// The tries at one fence. From far away, a writer that is busy may win every time.
#[derive(Default)]
pub struct Race {
    tries: u32,
    began: Option<Instant>,
}

impl Race {
    fn begin_try(&mut self, store: &Store) -> Result<()> {
        self.tries += 1;
        let began = *self.began.get_or_insert_with(Instant::now);
        if self.tries == LIST_EVERY {
            store.remark("its archiver is still writing; racing to fence it");
        } else if self.tries > LIST_EVERY && began.elapsed() > SOME_PATIENCE {
            return Err(store
                .refused("its archiver writes faster than it can be fenced from here; stop that one first"));
        }
        Ok(())
    }
}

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
    pub fn try_fence(
        &mut self,
        store: &Store,
        lineage: Lineage,
        mark: Mark,
        race: &mut Race,
    ) -> Result<bool> {
        race.begin_try(store)?;
        let fence = Object::new(Kind::Fence, Head { lineage, writer: random(), ..self.next() }.at(mark), &[]);
        let (number, name) = (fence.head.number, names::runs(fence.head.number, fence.head.number));
        if let Some(mut winner) = store.create_or_get(&name, fence.bytes.clone())? {
            // Mostly with no listing, which could take longer than a busy writer leaves between its runs.
            *self = match race.tries.is_multiple_of(LIST_EVERY) {
                true => Self::find(store, number)?,
                false => Self::of(&Object::take(store, &name, &mut winner)?),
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
