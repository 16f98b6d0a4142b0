//! Rebuilding a database: the newest base that is early enough, and then the commits after it.

use std::path::Path;
use std::sync::Arc;

use latchwork::Options;
use latchwork::replication::Replica;

use crate::bases::{Bases, NO_BASE};
use crate::chain::{Chain, Cursor, Ending};
use crate::draft::Draft;
use crate::fence::Tip;
use crate::object::Head;
use crate::replica::Memo;
use crate::store::Store;
use crate::{At, Error, Moment, Operator, Result, format_time, names};

/// Makes `destination` the database as it was `at` some point, and returns that.
pub fn recover(
    url: &str,
    destination: &Path,
    at: At,
    options: &Options,
    operator: Arc<dyn Operator>,
) -> Result<Moment> {
    let store = Store::open(url, false, &operator)?;
    let draft = Draft::begin(destination)?;
    let Rebuilt { mut replica, chain, ending } = rebuild(&store, &draft, at, options)?;
    let ending = ending?;
    let reached = chain.cursor.moment();
    match (at, ending) {
        (_, Ending::Reached) | (At::Latest | At::Time(_), Ending::Tip) => {}
        (At::Position(position), _) => {
            return Err(store.refused(format_args!("does not have {position}: that timeline ends at {reached}; see --list")));
        }
        // A promotion alone puts no commit in the archive.
        (At::Latest, Ending::Timeline) if Tip::find(&store, chain.cursor.number)?.head.lineage.token != 0 => {
            return Err(Error::Broken { fault: store.fault(names::BASES, NO_BASE), reached: Some(reached) });
        }
        (_, Ending::Timeline) => store.remark(format_args!(
            "a new timeline begins after {reached}, and has no base that is early enough; any commits in it are left out"
        )),
    }
    replica.promote()?;
    draft.publish(replica).map(|()| reached)
}

/// A draft that is at a whole commit.
pub struct Rebuilt {
    pub replica: Replica,
    chain: Chain,
    /// An error is a run that is missing or damaged.
    ending: Result<Ending>,
}

/// From the newest base that is not past `at`, and that can be read.
pub fn rebuild(store: &Store, draft: &Draft, at: At, options: &Options) -> Result<Rebuilt> {
    let mut bases = Bases::from(store, 0)?;
    let Some(&oldest) = bases.heads.first() else { return Err(bases.lacking(store)) };
    bases.faults.iter().for_each(|fault| store.operator().remark(&format!("{fault}; using another base")));
    if let At::Position(position) = at {
        match crate::survey::timelines_at(store, &bases.heads, position)?[..] {
            [] => {}
            [timeline] => bases.heads.retain(|base| base.lineage.timeline == timeline),
            [later, earlier, ..] => {
                return Err(store.refused(format_args!(
                    "the timelines {earlier} and {later} both have {position}, since the database was rolled back; give a time, from --list"
                )));
            }
        }
    }
    bases.heads.retain(|base| !at.excludes(base.moment()));
    let mut base = bases.heads.pop().ok_or_else(|| too_early(store, at, &oldest))?;
    loop {
        let fault = match rebuild_from(store, draft, &base, at, options) {
            Err(Error::Broken { fault, .. }) => fault,
            other => return other,
        };
        // One of an earlier timeline would give an older state, which must be asked for.
        let Some(earlier) = bases.heads.pop_if(|earlier| earlier.lineage == base.lineage) else {
            return Err(Error::Broken {
                fault,
                reached: crate::survey::end_before(store, &base, &bases.heads)?,
            });
        };
        store.operator().remark(&format!("{fault}; using an earlier base"));
        base = earlier;
    }
}

fn too_early(store: &Store, at: At, oldest: &Head) -> Error {
    let wanted = match at {
        At::Time(time) => format_time(time),
        At::Position(position) => position.to_string(),
        At::Latest => unreachable!("no base is too late for that"),
    };
    store.refused(format_args!(
        "does not have {wanted}: the first moment that it keeps is {}; see --list",
        oldest.moment()
    ))
}

/// A fault in the base is an error. It ends at the last run that there was at the start, since a busy archive has no other end.
fn rebuild_from(store: &Store, draft: &Draft, base: &Head, at: At, options: &Options) -> Result<Rebuilt> {
    let (mut chain, mut memo) = (Chain::new(store, Cursor::at_base(base))?, Memo::new(store.url()));
    store.operator().expect(base.part_bytes + chain.bytes_ahead());
    let (mut replica, last_run) = (draft.create(store, base, options)?, chain.last_listed().max(base.number));
    let ending = chain.read(at, last_run, &mut |more, cursor| replica.replay(more, memo.at(cursor)));
    let of_runs = [names::RUNS, names::RUN_PARTS].map(|directory| format!("{}/{directory}/", store.url()));
    match ending {
        Err(Error::Broken { ref fault, .. })
            if of_runs.iter().any(|prefix| fault.object.starts_with(prefix)) => {}
        Err(error) => return Err(error),
        Ok(_) => {}
    }
    replica.commit()?;
    Ok(Rebuilt { replica, chain, ending })
}
