//! Finding room on a full disk for a step of a commit.
//!
//! Rules:
//! 1. A step that fails for want of space has changed nothing, and can be run again.
//! 2. It is run again only if the reserve has shrunk, or the files are smaller than at any earlier try. So this
//!    ends, even if a try takes space before it fails.
//!
//! It touches the reserve, and calls the reclaimer.

use super::reclaimer::Reclaimer;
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

#[derive(Clone, Copy)]
pub struct Space<'s>(pub &'s Reclaimer);

impl Space<'_> {
    #[inline(always)]
    pub fn run<T>(self, access: Access<'_>, need: Need, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        let mut least_use = u64::MAX;
        loop {
            let is_ready = self.0.reserve.is_whole() || need == Need::Removal;
            match if is_ready { Ok(()) } else { self.0.fill_reserve(access) }.and_then(|()| step()) {
                Err(error) => self.recover_from(error, access, need, &mut least_use)?,
                done => return done,
            }
        }
    }

    /// Gives `error` back, unless it is for want of space and some has now been freed.
    #[cold]
    fn recover_from(self, error: Error, access: Access<'_>, need: Need, least_use: &mut u64) -> Result<()> {
        let has_freed = error.is_out_of_space()
            && (need == Need::Removal && self.0.reserve.give_up_piece(access.client)?
                || self.0.shrink(access, least_use)?);
        if has_freed { Ok(()) } else { Err(error) }
    }
}
