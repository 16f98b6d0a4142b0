//! Tidying an archive: merging small objects, dropping what is past retention, and noticing what has gone missing.
//!
//! Rules:
//! 1. A run is deleted only while a merged object holds it, or no base that is kept needs it. A fence never is, nor the last run.
//! 2. A base is dropped only for a later one that is whole, and that is older than the retention.
//! 3. Every step can be cut short, or be taken by a writer that has been fenced.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;

use crate::bases::{ABANDONED, Bases};
use crate::moment::age_of;
use crate::names::{self, BlobId};
use crate::object::{Head, Object};
use crate::runs::{Listing, Span, WIDEST_SPAN};
use crate::store::Store;
use crate::{Error, Fault, Result};

/// Runs are merged within blocks of so many, and later within those of `WIDEST_SPAN`.
pub const MERGE_EVERY: u64 = 64;
/// The latest are left alone, so that a follower finds them under their own names.
const UNMERGED: u64 = 16;
const MERGED_SIZE: u64 = 8 << 20;

/// Each with the last run that it concerns.
type Faults = Vec<(u64, Fault)>;

pub struct Tidy {
    /// The numbers of the term's fence, and of its last run so far.
    pub fence: u64,
    pub last: u64,
    /// The one that the archiver relies on.
    pub base: Option<Head>,
    /// `None` only merges.
    pub retention: Option<Duration>,
}

/// The parts in `directory`, by their blobs.
fn parts_in(store: &Store, directory: &str) -> Result<BTreeMap<BlobId, Vec<String>>> {
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for (name, _) in store.list(directory, None)? {
        BlobId::parse(&name).into_iter().for_each(|id| parts.entry(id).or_default().push(name.clone()));
    }
    Ok(parts)
}

impl Tidy {
    /// Returns the base, if the latest state can no longer be recovered from that.
    pub fn run(self, store: &Store) -> Result<Option<Head>> {
        let mut faults = Vec::new();
        let from = if self.retention.is_some() { 0 } else { self.last.saturating_sub(WIDEST_SPAN) };
        let mut listing = Listing::from(store, from)?;
        if let Some(retention) = self.retention {
            let (bases, parts) = (Bases::from(store, 0)?, parts_in(store, names::BASE_PARTS)?);
            faults.extend(self.base.and_then(|base| self.fault_in(store, &base, &bases, &parts, &listing)));
            // While the latest cannot be recovered, whatever is older may be wanted.
            if faults.is_empty() {
                self.retain(store, retention, &bases, &parts, &mut listing)?;
            }
        }
        let mut spans = without_leftovers(store, &listing)?;
        for block in [MERGE_EVERY, WIDEST_SPAN] {
            let end = self.last.saturating_sub(UNMERGED) / block * block;
            spans = merge_within(store, spans, block, end, &mut faults)?;
        }
        let mut needed = None;
        faults.dedup();
        for (number, fault) in faults {
            if let Some(base) = self.base.filter(|base| number >= base.number) {
                needed = Some(base);
                store.operator().remark(&format!("{fault}; taking a new base"));
            } else if self.retention.is_some() {
                store.operator().remark(&format!("{fault}; the moments that need it cannot be recovered"));
            }
        }
        Ok(needed)
    }

    /// What the listings show to be missing between `base` and the last run, with the number of the run that needs it.
    fn fault_in(
        &self,
        store: &Store,
        base: &Head,
        bases: &Bases,
        parts: &BTreeMap<BlobId, Vec<String>>,
        listing: &Listing,
    ) -> Option<(u64, Fault)> {
        let name = if !bases.heads.contains(base) {
            base.blob_id().manifest()
        } else if let Some(name) = missing_part(base, parts) {
            name
        } else {
            listing.first_missing(base.number, self.last).map(|number| names::runs(number, number))?
        };
        Some((base.number, store.fault(&name, "is missing or damaged")))
    }

    fn retain(
        &self,
        store: &Store,
        retention: Duration,
        bases: &Bases,
        parts: &BTreeMap<BlobId, Vec<String>>,
        listing: &mut Listing,
    ) -> Result<()> {
        let is_old_enough =
            |base: &&Head| age_of(base.time) >= retention && missing_part(base, parts).is_none();
        let oldest_kept = bases.heads.iter().rfind(is_old_enough);
        let first_kept = oldest_kept.map_or(0, |base| base.number).min(self.last + 1);
        let manifests: Vec<_> =
            bases.ids.iter().filter(|id| id.number < first_kept).map(|id| id.manifest()).collect();
        store.delete(&manifests)?;
        for (&id, names) in parts {
            // Of an earlier writer, who may yet be about to write the manifest.
            let is_unfinished = id.number <= self.fence && !bases.ids.contains(&id);
            if id.number < first_kept
                || bases.abandoned.contains(&id)
                || is_unfinished && store.create(&id.manifest(), Bytes::from_static(ABANDONED))?
            {
                store.delete(names)?;
            }
        }
        // The run before a base's first shows that none after it is missing.
        let is_dropped = |span: &Span| span.last + 1 < first_kept && !span.is_fence();
        store.delete(&Vec::from_iter(listing.0.iter().filter(|span| is_dropped(span)).map(Span::name)))?;
        listing.0.retain(|span| span.last + 1 >= first_kept);
        // A run whose number a fence took was never written. In a merged object's span, the fence may have come second.
        let is_true_fence = |span: &Span| span.is_fence() && listing.holding(span.first) == Some(*span);
        let fences: BTreeSet<_> =
            listing.0.iter().filter(|span| is_true_fence(span)).map(|span| span.first).collect();
        for (id, names) in parts_in(store, names::RUN_PARTS)? {
            if id.number < first_kept || fences.contains(&id.number) {
                store.delete(&names)?;
            }
        }
        [names::RUNS, names::RUN_PARTS, names::BASES, names::BASE_PARTS]
            .into_iter()
            .for_each(|directory| store.remove_old_drafts(directory));
        Ok(())
    }
}

fn missing_part(base: &Head, parts: &BTreeMap<BlobId, Vec<String>>) -> Option<String> {
    let listed: BTreeSet<_> = parts.get(&base.blob_id()).into_iter().flatten().collect();
    (0..base.parts)
        .map(|index| base.blob_id().part(names::BASE_PARTS, index))
        .find(|name| !listed.contains(name))
}

/// The object's bytes, if it has all its runs intact. `None` if it has gone.
fn read_whole(store: &Store, span: &Span) -> Result<Option<Bytes>> {
    let name = span.name();
    let Some(bytes) = store.get(&name)? else { return Ok(None) };
    let mut rest = bytes.clone();
    for number in span.first..=span.last {
        if Object::take(store, &name, &mut rest)?.head.number != number {
            return Err(store.broken(&name, "holds what belongs under another name"));
        }
    }
    Ok(Some(bytes.slice(..bytes.len() - rest.len())))
}

fn delete_merged(store: &Store, spans: &[Span]) -> Result<()> {
    store.delete(&Vec::from_iter(spans.iter().filter(|span| !span.is_fence()).map(Span::name)))
}

/// Deletes what a merge that was cut short left behind. Returns the objects that no other holds.
fn without_leftovers(store: &Store, listing: &Listing) -> Result<Vec<Span>> {
    let (mut widest, mut rest) = (Vec::new(), &listing.0[..]);
    while let Some(&outer) = rest.split_off_first() {
        let inner = rest
            .split_off(..rest.iter().take_while(|span| span.last <= outer.last).count())
            .unwrap_or_default();
        if !inner.iter().all(Span::is_fence) {
            match read_whole(store, &outer) {
                Ok(Some(_)) => delete_merged(store, inner)?,
                Ok(None) | Err(Error::Broken { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        widest.push(outer);
    }
    Ok(widest)
}

/// Merges neighbours that lie in one `block` of runs, before run `end`. Returns the objects that there are then.
fn merge_within(
    store: &Store,
    spans: Vec<Span>,
    block: u64,
    end: u64,
    faults: &mut Faults,
) -> Result<Vec<Span>> {
    let (mut merged, mut rest) = (Vec::new(), &spans[..]);
    while let Some(first) = rest.first() {
        let (mut next, mut size) = (first.first, 0);
        let joins = |span: &&Span| {
            size += span.size;
            let follows = std::mem::replace(&mut next, span.last + 1) == span.first;
            follows && span.last < end && span.last / block == first.first / block && size <= MERGED_SIZE
        };
        let group = rest.split_off(..rest.iter().take_while(joins).count().max(1)).unwrap_or_default();
        match merge(store, group, faults)? {
            Some(span) => merged.push(span),
            None => merged.extend(group),
        }
    }
    Ok(merged)
}

/// `None` if there is nothing to gain, another has been at work, or an object is damaged.
fn merge(store: &Store, group: &[Span], faults: &mut Faults) -> Result<Option<Span>> {
    let ([first, .., last], mut bytes) = (group, Vec::new()) else { return Ok(None) };
    if group.iter().all(Span::is_fence) {
        return Ok(None);
    }
    let mut is_whole = true;
    for span in group {
        match read_whole(store, span) {
            Ok(Some(runs)) => bytes.extend_from_slice(&runs),
            Ok(None) => return Ok(None),
            Err(Error::Broken { fault, .. }) => {
                faults.push((span.last, fault));
                is_whole = false;
            }
            Err(error) => return Err(error),
        }
    }
    if !is_whole {
        return Ok(None);
    }
    let span = Span { first: first.first, last: last.last, size: bytes.len() as u64 };
    store.put(&span.name(), bytes.into())?;
    delete_merged(store, group).map(|()| Some(span))
}
