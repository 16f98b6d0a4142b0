//! Finding room on a full disk for a step of a commit.
//!
//! Rules:
//! 1. A step that fails for want of space has changed nothing, and can be run again.
//! 2. It is run again once, since another client may just have made room. After that, only if the reserve has
//!    shrunk, or the files are smaller than at any earlier try; or, for a removal, if the room went to records that
//!    were logged meanwhile. So this ends, even if a try takes space before it fails.
//! 3. Only when all that has failed is the log given up that consumers are behind by.
//!
//! It touches the reserve, and calls the reclaimer.

use super::reclaimer::Reclaimer;
use crate::log::Lsn;
use crate::tree::Access;
use crate::{Error, Result};

/// What a step needs space for.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// It adds data, so it must leave the reserve whole.
    Growth,
    /// It leads to space being freed.
    Removal,
}

/// How things stood after space was last given back for a step.
#[derive(Clone, Copy)]
struct Shrink {
    least_use: u64,
    log_end: Lsn,
}

#[derive(Clone, Copy)]
pub struct Space<'s>(pub &'s Reclaimer);

impl Space<'_> {
    #[inline(always)]
    pub fn run<T>(self, access: Access<'_>, need: Need, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        let mut last_shrink = None;
        loop {
            let is_ready = self.0.reserve.is_whole() || need == Need::Removal;
            match if is_ready { Ok(()) } else { self.0.fill_reserve(access) }.and_then(|()| step()) {
                Err(error) => self.recover_from(error, access, need, &mut last_shrink)?,
                done => return done,
            }
        }
    }

    /// Gives `error` back, unless it is for want of space and rule 2 allows another try.
    #[cold]
    fn recover_from(
        self,
        error: Error,
        access: Access<'_>,
        need: Need,
        last: &mut Option<Shrink>,
    ) -> Result<()> {
        if !error.is_out_of_space() {
            return Err(error);
        }
        access.client.region.may_block()?;
        if need == Need::Removal && self.0.reserve.give_up_piece(access.client)? {
            return Ok(());
        }
        let log = &self.0.storage.tree.log;
        let mut least_use = match *last {
            Some(last) if need == Need::Growth || last.log_end == log.end() => last.least_use,
            _ => u64::MAX,
        };
        let has_shrunk = self.0.shrink(access, &mut least_use)?;
        *last = Some(Shrink { least_use, log_end: log.end() });
        if has_shrunk || self.0.give_up_history(access)? { Ok(()) } else { Err(error) }
    }
}
