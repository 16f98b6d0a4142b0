//! The B+tree: versioned leaves, page allocation, and the log records that change them.
//!
//! Rules:
//! 1. Readers take no latch. They read a page optimistically, and confirm its parent afterwards.
//! 2. Every change is a [`step`]: latch the pages, mark them changing, append one record, apply it,
//!    release. Recovery applies the same record with the same code.
//! 3. So a step that has its position is either applied or still holds its pages, and the log's
//!    reserved end is both a snapshot and a redo point.
//! 4. A version is stamped with the end of its record. It is visible to snapshots from there on.

mod check;
mod commit;
mod cursor;
mod edit;
mod gate;
mod large;
mod merge;
mod node;
mod ops;
mod overflow;
mod prune;
mod reclaim;
mod replay;
mod search;
mod snapshots;
mod space;
mod split;
mod step;
mod untidy;
mod writes;

pub use check::Findings;
pub use commit::{Attempt, Commit, Span};
pub use cursor::{Cursor, Direction, Move};
pub use gate::{GATE, Writer};
pub use large::Large;
pub use node::MAX_KEY;
pub use search::Value;
pub use snapshots::SNAPSHOTS;
pub use writes::{Change, Write};

use std::sync::atomic::Ordering::Relaxed;

use crate::log::{Lsn, Wal};
use crate::os;
use crate::pool::{self, Block, Cache, Pages};
use crate::shm::{Client, Line, Part, Place, Region, shared_struct};

/// What a page is, in its first byte.
mod kind {
    pub const FREE: u8 = 0;
    pub const NODE: u8 = 1;
    pub const OVERFLOW: u8 = 2;
    pub const MAP: u8 = 3;
}

shared_struct! {
    pub struct State {
        gate: gate::Gate,
        snapshots: snapshots::Snapshots,
        space: Line<space::Space>,
        untidy: untidy::Untidy,
    }
}

/// A tree, with the log and the pool that it stands on.
pub struct Tree {
    pub wal: Wal,
    pub cache: Cache,
    state: Part<State>,
}

/// One client's access to the tree.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub tree: &'a Tree,
    pub client: Client<'a>,
}

impl Tree {
    pub fn attach(region: &Region, place: &Place<State>, wal: Wal, cache: Cache) -> Self {
        Self { wal, cache, state: place.within(region.mapping()) }
    }

    /// The pages of an empty tree: its first allocation map, and its root.
    pub fn first_pages() -> [Block; 2] {
        let [mut map, mut root] = [[0; _]; 2];
        space::format_first_map(pool::page_of(&mut map));
        edit::Builder::new(pool::page_of(&mut root), 0, node::Target::LOWEST, None);
        [map, root]
    }

    #[inline]
    pub fn access<'a>(&'a self, client: Client<'a>) -> Access<'a> {
        Access { tree: self, client }
    }

    /// Starts the tree's shared state in a new region. `unfinished` is a large commit to undo.
    fn start(&self, unfinished: Option<Lsn>) {
        // Random, so that a pass from an earlier region is never taken for one of this.
        // Relaxed: nobody else is attached until the door opens.
        self.state.gate.turns.store(os::random() >> 8, Relaxed);
        self.state.gate.start(unfinished);
    }
}

impl<'a> Access<'a> {
    #[inline]
    pub fn pages(self) -> Pages<'a> {
        Pages { cache: &self.tree.cache, client: self.client, journal: self.tree, may_run_dry: false }
    }
}
