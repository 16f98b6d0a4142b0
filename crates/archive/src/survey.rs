//! What an archive holds: by its listings and a few heads, or by reading all of it.

use std::path::Path;
use std::sync::Arc;

use latchwork::changes::Position;
use latchwork::replication::read_through;

use crate::bases::{Bases, NO_BASE};
use crate::blob::Parts;
use crate::chain::{Chain, Cursor};
use crate::fence::{Tip, read_run};
use crate::object::Head;
use crate::runs::Listing;
use crate::store::Store;
use crate::{At, Error, Fault, Moment, Operator, Result, names};

/// Moments that can all be recovered.
#[derive(Debug)]
pub struct Stretch {
    pub timeline: u64,
    /// Oldest first, each with its size in the store. The first is where the stretch begins.
    pub bases: Vec<(Moment, u64)>,
    pub last: Moment,
}

#[derive(Debug, Default)]
pub struct Survey {
    /// Oldest first.
    pub stretches: Vec<Stretch>,
    pub faults: Vec<Fault>,
}

impl Survey {
    /// Adds `base` to the last stretch if that reaches it, and says whether it did.
    fn extend(&mut self, base: &Head) -> bool {
        let (timeline, moment) = (base.lineage.timeline, base.moment());
        let is_new = self
            .stretches
            .last()
            .is_none_or(|it| it.timeline != timeline || it.last.position < moment.position);
        if is_new {
            self.stretches.push(Stretch { timeline, bases: Vec::new(), last: moment });
        }
        self.stretches.last_mut().expect("there is one").bases.push((moment, base.part_bytes));
        self.reach(moment);
        !is_new
    }

    fn reach(&mut self, moment: Moment) {
        self.stretches
            .last_mut()
            .filter(|last| last.last.position < moment.position)
            .into_iter()
            .for_each(|last| last.last = moment);
    }

    /// `None` if `outcome` is a fault.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(Error::Broken { fault, .. }) => {
                if !self.faults.contains(&fault) {
                    self.faults.push(fault);
                }
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

fn begin(url: &str, operator: &Arc<dyn Operator>) -> Result<(Store, Vec<Head>, Survey)> {
    let store = Store::open(url, false, operator)?;
    let bases = Bases::from(&store, 0)?;
    if bases.heads.is_empty() && bases.faults.is_empty() {
        return Err(bases.lacking(&store));
    }
    Ok((store, bases.heads, Survey { stretches: Vec::new(), faults: bases.faults }))
}

/// The last run of the timeline of `base`, among those up to `number`.
fn last_of_timeline(store: &Store, base: &Head, mut number: u64) -> Result<Head> {
    while number >= base.number {
        let run = match read_run(store, &Listing::from(store, number)?, number)? {
            // It may just have been merged.
            None => read_run(store, &Listing::from(store, number)?, number)?,
            found => found,
        };
        let run = run.ok_or_else(|| store.broken(&names::runs(number, number), "is missing"))?;
        if run.head.lineage.timeline <= base.lineage.timeline {
            return Ok(run.head);
        }
        number = run.head.lineage.timeline - 1;
    }
    Ok(*base)
}

/// Where the timeline before that of `base` ends, if one of the `earlier` bases is of that.
pub fn end_before(store: &Store, base: &Head, earlier: &[Head]) -> Result<Option<Moment>> {
    let Some(earlier) = earlier.last() else { return Ok(None) };
    let last = last_of_timeline(store, earlier, base.lineage.timeline - 1)?;
    Ok(Some(if last.offset > earlier.offset { last } else { *earlier }.moment()))
}

/// The timelines among those of `bases` that begin by `position`, and that may reach it. A database that was rolled back
/// and has other consumers keeps its history, and so uses positions again.
pub fn timelines_at(store: &Store, bases: &[Head], position: Position) -> Result<Vec<u64>> {
    let (mut timelines, mut end) = (Vec::new(), Listing::from(store, 0)?.last());
    for of_one in bases.chunk_by(|one, other| one.lineage == other.lineage).rev() {
        let first = &of_one[0];
        if first.moment().position <= position {
            match last_of_timeline(store, first, end) {
                Ok(last) if last.offset.max(first.offset) < position.offset() => {}
                Ok(_) | Err(Error::Broken { .. }) => timelines.push(first.lineage.timeline),
                Err(error) => return Err(error),
            }
        }
        end = first.lineage.timeline - 1;
    }
    Ok(timelines)
}

/// It believes that each object which is listed is sound.
pub fn list(url: &str, operator: Arc<dyn Operator>) -> Result<Survey> {
    let (store, bases, mut survey) = begin(url, &operator)?;
    let (listing, mut reached) = (Listing::from(&store, 0)?, 0);
    for base in &bases {
        if survey.extend(base) && base.number <= reached + 1 {
            continue;
        }
        let later =
            bases.iter().map(|later| later.lineage.timeline - 1).find(|&end| end >= base.lineage.timeline);
        reached = later.unwrap_or(listing.last());
        // A merge can hide a run from one listing.
        if listing.first_missing(base.number, reached).is_some()
            && let Some(number) = Listing::from(&store, 0)?.first_missing(base.number, reached)
        {
            survey.note::<()>(Err(
                store.broken(&names::runs(number, number), "is missing, and no merged object holds it")
            ))?;
            reached = number - 1;
        }
        if let Some(last) = survey.note(last_of_timeline(&store, base, reached))? {
            survey.reach(last.moment());
        }
    }
    note_if_baseless(&store, &bases, &mut survey).map(|()| survey)
}

/// Reads every base and every commit, as a recovery would.
pub fn verify(url: &str, operator: Arc<dyn Operator>) -> Result<Survey> {
    let (store, bases, mut survey) = begin(url, &operator)?;
    let (listing, path, mut reached) = (Listing::from(&store, 0)?, Path::new(store.url()), 0);
    operator
        .expect(bases.iter().map(|base| base.part_bytes).chain(listing.0.iter().map(|span| span.size)).sum());
    for base in &bases {
        let mut parts = Parts::of(&store, names::BASE_PARTS, *base)?;
        let read = read_through(path, &mut |out| parts.more(out)).map_err(Error::from);
        if is_dropped(&store, base, &read)? || survey.note(read)?.is_none() {
            continue;
        }
        // In a stretch that has been read, it only remains to see that the runs follow this base too.
        let is_read = survey.extend(base) && base.number < reached;
        let mut chain = Chain::new(&store, Cursor::at_base(base))?;
        let last_run = if is_read { base.number } else { listing.last().max(base.number) };
        let read = chain.read(At::Latest, last_run, &mut |more, _| read_through(path, more));
        if !is_dropped(&store, base, &read)? {
            survey.note(read)?;
        }
        survey.reach(chain.cursor.moment());
        reached = reached.max(chain.cursor.number);
    }
    note_if_baseless(&store, &bases, &mut survey).map(|()| survey)
}

/// Whether reading from `base` has failed because retention has dropped it meanwhile.
fn is_dropped<T>(store: &Store, base: &Head, read: &Result<T>) -> Result<bool> {
    Ok(matches!(read, Err(Error::Broken { .. })) && store.get(&base.blob_id().manifest())?.is_none())
}

fn note_if_baseless(store: &Store, bases: &[Head], survey: &mut Survey) -> Result<()> {
    if let (Some(base), Some(tip)) = (bases.last(), survey.note(Tip::find(store, 0))?)
        && tip.head.lineage.timeline > base.lineage.timeline
    {
        match tip.head.lineage.token {
            0 => {
                store.remark("a replica was promoted, and is not archived yet; run `latchwork archive` on it")
            }
            _ => survey.faults.push(store.fault(names::BASES, NO_BASE)),
        }
    }
    Ok(())
}
