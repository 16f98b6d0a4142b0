//! What one client needs to change the tree.

use std::cell::Cell;
use std::ops::Deref;

use crate::tree::read::reader::Reader;
use crate::tree::state::allocation_hints::AllocationHints;
use crate::tree::state::dead_versions::DeadVersionMap;
use crate::tree::state::snapshots::Snapshots;

pub struct Writer<'a> {
    pub reader: Reader<'a>,
    pub snapshots: Snapshots<'a>,
    pub hints: &'a AllocationHints,
    pub dead_versions: &'a DeadVersionMap,
    /// How many pages it has allocated, since this was last taken. They decide its share of vacuum.
    pub pages_allocated: Cell<u32>,
    /// How many versions with a deadline it has superseded by ones that have none, counting attempts that failed.
    pub deadlines_ended: Cell<u64>,
}

impl<'a> Deref for Writer<'a> {
    type Target = Reader<'a>;

    #[inline]
    fn deref(&self) -> &Reader<'a> {
        &self.reader
    }
}
