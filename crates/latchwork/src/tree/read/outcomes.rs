//! Finding out what became of the large commits whose provisional versions a client meets.
//!
//! A client [peeks](Outcomes::peek) while it reads or holds a leaf. If that does not tell, it lets the
//! leaf go, [learns](Outcomes::learn) the outcome, and reads the leaf again.
//!
//! Rules:
//! 1. A client waits only for a commit whose position is no later than its own, or is being taken. So
//!    no waits form a circle.
//! 2. A status row outlasts its commit's provisional versions. One that is met after its row was found
//!    missing is damage.
//!
//! It touches the commit table and the status rows.

use smallvec::SmallVec;

use super::fetch::unexpected_page;
use super::system_rows;
use crate::Result;
use crate::log::Lsn;
use crate::pool::{PageId, PoolClient};
use crate::tree::page::cell::CommitId;
use crate::tree::state::commit_table::{CommitTable, Committed, Phase};

/// How a large commit stands to a client's position.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Standing {
    /// It has committed, at or before that position.
    Before(Committed),
    /// It has a later position, or will have if it gets one.
    Later,
    Aborted,
}

/// What a status row said, once its commit's owner had left.
#[derive(Clone, Copy)]
enum Recorded {
    Committed(Committed),
    Aborted,
    NoRow,
}

pub struct Outcomes<'a> {
    pages: PoolClient<'a>,
    table: &'a CommitTable,
    /// The client's position or snapshot.
    up_to: Lsn,
    recorded: SmallVec<[(CommitId, Recorded); 2]>,
}

impl<'a> Outcomes<'a> {
    #[inline]
    pub fn new(pages: PoolClient<'a>, table: &'a CommitTable, up_to: Lsn) -> Self {
        Self { pages, table, up_to, recorded: SmallVec::new() }
    }

    fn recorded(&self, id: CommitId) -> Option<Recorded> {
        self.recorded.iter().find(|(known, _)| *known == id).map(|&(_, recorded)| recorded)
    }

    /// `None` if that takes a wait or another page.
    #[inline]
    pub fn peek(&self, id: CommitId) -> Option<Standing> {
        let committed = match self.table.phase_of(id) {
            Some(Phase::Committed(committed)) => committed,
            Some(phase) => return (!self.is_awaited(phase)).then_some(Standing::Later),
            None => match self.recorded(id)? {
                Recorded::Committed(committed) => committed,
                Recorded::Aborted => return Some(Standing::Aborted),
                Recorded::NoRow => return None,
            },
        };
        Some(if committed.position <= self.up_to { Standing::Before(committed) } else { Standing::Later })
    }

    /// For whoever acts on `Later` for good: only then can no such commit still come before the position.
    #[inline]
    pub fn assert_position_is_past(&self, log_end: Lsn) {
        assert!(self.up_to <= log_end, "versions are resolved up to a position that is yet to come");
    }

    /// Rule 1.
    #[inline]
    fn is_awaited(&self, phase: Phase) -> bool {
        match phase {
            Phase::Writing | Phase::Committed(_) => false,
            Phase::Ordering => true,
            Phase::Validating(position) => position <= self.up_to,
        }
    }

    /// Finds out what `peek` could not of a version that was truly in `leaf`. No page is held.
    #[cold]
    pub fn learn(&mut self, id: CommitId, leaf: PageId) -> Result<()> {
        self.table.wait_while(self.pages.client, id, |phase| self.is_awaited(phase))?;
        self.learn_without_waiting(id, leaf).map(drop)
    }

    /// [`learn`](Self::learn), but false if that would wait for the commit's owner.
    #[cold]
    pub fn learn_without_waiting(&mut self, id: CommitId, leaf: PageId) -> Result<bool> {
        if let Some(phase) = self.table.phase_of(id) {
            return Ok(!self.is_awaited(phase));
        }
        let recorded = match self.recorded(id) {
            Some(Recorded::NoRow) => return Err(unexpected_page(self.pages, leaf)),
            Some(_) => return Ok(true),
            None => match system_rows::status_of(self.pages, id)? {
                Some(status) => status.committed.map_or(Recorded::Aborted, Recorded::Committed),
                None => Recorded::NoRow,
            },
        };
        self.recorded.push((id, recorded));
        Ok(true)
    }
}
