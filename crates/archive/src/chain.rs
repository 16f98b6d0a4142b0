//! Reading the commits of one timeline in order, from a base or from where a replica has got to.
//!
//! Rules:
//! 1. Each run must name the checksum of the one before. So nothing is left out, and nothing comes from another history.
//! 2. Objects are merged while they are being read. So a run is missing only if two listings in a row lack it, and have
//!    a later one.

use std::time::{Duration, Instant};

use bytes::Bytes;
use latchwork::replication::{Mark, More};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::blob::Parts;
use crate::object::{BARE_SIZE, Head, Kind, Lineage, Object};
use crate::runs::{Listing, take_frame};
use crate::store::Store;
use crate::{At, Error, Moment, Result, names};

const MOST_LISTINGS: usize = 8;

/// How far a reader has got.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cursor {
    pub lineage: Lineage,
    /// The run to read next, and the checksum of the one before.
    pub number: u64,
    pub previous: u64,
    /// The last commit that it has, which may lie in that run or a later one.
    pub offset: u64,
    pub time: u64,
}

impl Cursor {
    pub fn at_base(&Head { lineage, number, previous, offset, time, .. }: &Head) -> Self {
        Self { lineage, number, previous, offset, time }
    }

    pub fn moment(&self) -> Moment {
        Moment::new(self.lineage.history, Mark { offset: self.offset, time: self.time })
    }
}

/// Why reading has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// At the state that was wanted.
    Reached,
    /// At the archive's last run.
    Tip,
    /// At a fence that begins another timeline.
    Timeline,
}

/// Takes one commit, and the cursor that follows it.
pub type Visit<'v> = dyn FnMut(&mut More<'_>, &Cursor) -> latchwork::Result<()> + 'v;

pub struct Chain {
    store: Store,
    pub cursor: Cursor,
    /// When the next run is not there, a listing this old is believed to show that none has been missed.
    pub trusts_listing_for: Duration,
    listing: Listing,
    listed_at: Instant,
    /// The one before. What that has was there throughout the later one.
    earlier: Listing,
    /// The object that is being read, and what is left of it.
    name: String,
    unread: Bytes,
    body: Vec<u8>,
}

impl Chain {
    pub fn new(store: &Store, cursor: Cursor) -> Result<Self> {
        let (listing, listed_at) = (Listing::from(store, cursor.number)?, Instant::now());
        let (earlier, name, unread, body) = Default::default();
        Ok(Self {
            store: store.clone(),
            cursor,
            trusts_listing_for: Duration::ZERO,
            listing,
            listed_at,
            earlier,
            name,
            unread,
            body,
        })
    }

    /// About how much is left to fetch.
    pub fn bytes_ahead(&self) -> u64 {
        self.listing.0.iter().filter(|span| span.last >= self.cursor.number).map(|span| span.size).sum()
    }

    /// The last run, when the archive was last listed.
    pub fn last_listed(&self) -> u64 {
        self.listing.last()
    }

    /// Shows `visit` each commit up to `at`, in the runs up to `last_run`.
    pub fn read(&mut self, at: At, last_run: u64, visit: &mut Visit<'_>) -> Result<Ending> {
        loop {
            if at.is_at(self.cursor.moment()) {
                return Ok(Ending::Reached);
            } else if self.cursor.number > last_run {
                return Ok(Ending::Tip);
            }
            let ending = self.read_run(at, visit).map_err(|error| error.having_reached(self.cursor.moment()));
            if let Some(ending) = ending.inspect_err(|_| self.unread.clear())? {
                self.unread.clear();
                return Ok(ending);
            }
        }
    }

    fn read_run(&mut self, at: At, visit: &mut Visit<'_>) -> Result<Option<Ending>> {
        self.store.expect_no_stop()?;
        let Some(run) = self.next_run()? else { return Ok(Some(Ending::Tip)) };
        let (store, cursor) = (&self.store, &mut self.cursor);
        if run.head.previous != cursor.previous || run.head.lineage.archive != cursor.lineage.archive {
            return Err(store.broken(&self.name, "does not follow the run before it"));
        } else if run.head.lineage != cursor.lineage {
            return Ok(Some(Ending::Timeline));
        }
        // True if nothing more is wanted.
        let mut offer =
            |Mark { offset, time }, visit: &mut dyn FnMut(&Cursor) -> Result<()>| -> Result<bool> {
                let after = Cursor { offset, time, ..*cursor };
                if offset <= cursor.offset {
                    return Ok(false);
                } else if at.excludes(after.moment()) {
                    return Ok(true);
                }
                visit(&after)?;
                *cursor = after;
                Ok(false)
            };
        let mut is_reached = false;
        if run.head.parts > 0 {
            is_reached = offer(run.head.mark(), &mut |after| {
                let mut parts = Parts::of(store, names::RUN_PARTS, run.head)?;
                Ok(visit(&mut |out| parts.more(out), after)?)
            })?;
        } else if run.kind == Kind::Run {
            self.body.clear();
            run.expand(store, &self.name, &mut self.body)?;
            let (mut rest, mut mark) = (&self.body[..], Mark::default());
            while !rest.is_empty() && !is_reached {
                let mut entries = take_frame(&mut rest, &mut mark);
                entries.ok_or_else(|| store.broken(&self.name, "has a commit that is cut short"))?;
                let mut more = |out: &mut Vec<u8>| {
                    Ok(entries.take().map(|entries| out.extend_from_slice(entries)).is_some())
                };
                is_reached = offer(mark, &mut |after| Ok(visit(&mut more, after)?))?;
            }
        }
        if is_reached {
            return Ok(Some(Ending::Reached));
        }
        (cursor.number, cursor.previous) = (cursor.number + 1, run.checksum);
        Ok(None)
    }

    fn next_run(&mut self) -> Result<Option<Object>> {
        let number = self.cursor.number;
        if self.unread.is_empty() && !self.fetch()? {
            return Ok(None);
        }
        loop {
            let run = Object::take(&self.store, &self.name, &mut self.unread)?;
            if run.head.number == number && matches!(run.kind, Kind::Run | Kind::Fence) {
                return Ok(Some(run));
            } else if run.head.number >= number {
                return Err(self.store.broken(&self.name, "holds what belongs under another name"));
            }
        }
    }

    /// Gets the object with the next run. False if there is none yet.
    fn fetch(&mut self) -> Result<bool> {
        let (store, number, mut gaps_seen) = (self.store.clone(), self.cursor.number, 0);
        let missing = |number| -> Error {
            store.broken(&names::runs(number, number), "is missing, and no merged object holds it")
        };
        for listings in 0..MOST_LISTINGS {
            let span = self.listing.holding(number);
            let name = span.map_or_else(|| names::runs(number, number), |span| span.name());
            if let Some(bytes) = store.get(&name)? {
                // A fence that came too late may have the name of a run that has been merged.
                let is_confirmed = span.is_some() && self.earlier.holding(number) == span;
                if bytes.len() as u64 == BARE_SIZE && listings == 0 && !is_confirmed {
                    self.list_again()?;
                    if self.listing.holding(number).is_some_and(|span| !span.is_fence()) {
                        continue;
                    }
                }
                (self.name, self.unread) = (name, bytes);
                return Ok(true);
            }
            let is_current = listings > 0 || self.listed_at.elapsed() < self.trusts_listing_for;
            if span.is_none() && is_current && self.listing.last() < number {
                // A fresh listing has the run that we read last, unless the archive has lost it.
                if listings == 0 || self.listing.last() + 1 == number {
                    return Ok(false);
                }
            }
            gaps_seen += usize::from(listings > 0 && span.is_none());
            if gaps_seen == 2 {
                break;
            }
            self.list_again()?;
        }
        Err(missing(number.min(self.listing.last() + 1)))
    }

    fn list_again(&mut self) -> Result<()> {
        let listing = Listing::from(&self.store, self.cursor.number)?;
        (self.earlier, self.listed_at) = (std::mem::replace(&mut self.listing, listing), Instant::now());
        Ok(())
    }
}
