//! The pages that the log reserves for write-once values. Redo leaves out all that they held before, as ext4's
//! does after a revoke record: it would be laid over a value that the log does not hold.
//!
//! It only reads the log.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::log::{Lsn, SharedLog};
use crate::pool::PageId;
use crate::tree::redo::record::RedoRecord;

/// For each page from a key up to the next, the end of the last record that reserved it.
#[derive(Default)]
pub struct Revoked(BTreeMap<PageId, Lsn>);

impl Revoked {
    /// What makes no sense is left for redo to report.
    pub fn gather(log: &SharedLog, redo: Lsn) -> Result<Self> {
        let mut revoked = Self::default();
        log.replay(redo, log.end(), |end, bytes| {
            for section in RedoRecord::parse(bytes, end).into_iter().flatten().flatten() {
                section.revoked().for_each(|pages| revoked.insert(pages, end));
            }
            Ok(true)
        })?;
        Ok(revoked)
    }

    fn insert(&mut self, pages: Range<PageId>, end: Lsn) {
        let after = self.up_to(pages.end);
        while let Some((&within, _)) = self.0.range(pages.clone()).next() {
            self.0.remove(&within);
        }
        self.0.extend([(pages.start, end), (pages.end, after)]);
    }

    /// No record of the page counts that ends before this.
    pub fn up_to(&self, page: PageId) -> Lsn {
        self.0.range(..=page).next_back().map_or(Lsn(0), |(_, &end)| end)
    }
}
