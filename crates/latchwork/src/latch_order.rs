//! Every kind of latch in the log, the pool and the store, in the order in which a client may wait
//! for them.
//!
//! A client waits for a latch only while all that it holds are of a lower rank, so no waits form a
//! circle. It may *try* any latch at any time. Debug builds check this before each wait that could
//! happen, whether or not the latch turns out to be free.
//!
//! This file is a table, and belongs to no layer. The first number of each kind is the group under
//! which `Db::stats` counts its waits, and the name is what that group and a timeout call it.

use crate::shm::{Rank, WaitGroup};

const fn kind(index: u8, name: &'static str, rank: Rank) -> WaitGroup {
    WaitGroup { index, name, rank }
}

/// The user's own code runs under it, and may do anything.
pub const TURN: WaitGroup = kind(9, "turn", Rank::single(1));
/// Held for one commit to a cache, a queue or the locks. Such a commit defers to no turn.
pub const STRUCTURE: WaitGroup = kind(10, "structure", Rank::single(2));
/// Held to change the rows of the history's consumers.
pub const CONSUMERS: WaitGroup = STRUCTURE;
/// An entry of the commit table. Its owner changes pages, helps with upkeep, and waits for other entries
/// in an order of its own, which `tree/read/outcomes.rs` and `tree/write/resolve.rs` give.
pub const LARGE_COMMIT: WaitGroup = kind(6, "large commit", Rank::repeatable(3));
/// Its holder vacuums, and takes checkpoints.
pub const UPKEEP: WaitGroup = kind(8, "checkpoint", Rank::single(4));
/// Held for one step of vacuum, which changes pages.
pub const VACUUM: WaitGroup = kind(8, "checkpoint", Rank::single(5));
/// The tree waits for a page only while it holds none. Users of the pool choose an order of their own.
pub const PAGE: WaitGroup = kind(3, "page", Rank::repeatable(6));
/// Taken with pages held. Its holder waits only for the new page, which nobody else can name yet.
pub const PAGE_COUNT: WaitGroup = PAGE;
/// Pruning refreshes the list while it holds its leaf.
pub const SNAPSHOT_LIST: WaitGroup = kind(7, "snapshot list", Rank::single(7));
/// Held to sync the page file. A page's holder may need a free frame, so the holder of this, or of any
/// of the next four, never waits for a page.
pub const PAGE_FILE_SYNC: WaitGroup = kind(5, "write-back", Rank::single(8));
/// Shared for each write of the page file that syncs itself.
pub const DURABLE_WRITES: WaitGroup = kind(5, "write-back", Rank::single(9));
/// Held to make copies of pages.
pub const WRITE_BACK: WaitGroup = kind(5, "write-back", Rank::single(10));
/// Shared by all who write pages in place.
pub const IN_PLACE: WaitGroup = kind(5, "write-back", Rank::single(11));
/// Held to write some pages in place. Nobody holds two.
pub const STRIPE: WaitGroup = kind(5, "write-back", Rank::single(12));
/// Taken under a frame's latch, or under write-back to verify a page. Nobody holds two.
pub const PARTITION: WaitGroup = kind(4, "page table", Rank::single(13));
/// Held to give frames space. Its holder waits only for the kernel.
pub const POOL_GROWTH: WaitGroup = PARTITION;
/// Held while each fragment of a long record is appended.
pub const LOG_CHAIN: WaitGroup = kind(0, "log lane", Rank::single(14));
/// Its holder waits for a group commit to free some of the ring.
pub const LOG_ROOM: WaitGroup = kind(1, "log sync", Rank::single(15));
/// Its holder waits only for the disk.
pub const LOG_SPACE: WaitGroup = kind(2, "log space", Rank::single(16));
/// So does the holder of this.
pub const RESERVE: WaitGroup = LOG_SPACE;
/// The leader of a group commit. Waiting for the group counts as waiting for this.
pub const LOG_WRITE: WaitGroup = kind(1, "log sync", Rank::single(17));
/// An appender waits for nothing while it holds one. Padding holes takes them all, first to last.
pub const LOG_LANE: WaitGroup = kind(0, "log lane", Rank::repeatable(18));

/// The groups that waits are counted in, each at its own index.
pub const COUNTED: [WaitGroup; 11] = [
    LOG_LANE,
    LOG_WRITE,
    LOG_SPACE,
    PAGE,
    PARTITION,
    WRITE_BACK,
    LARGE_COMMIT,
    SNAPSHOT_LIST,
    UPKEEP,
    TURN,
    STRUCTURE,
];

const _: () = {
    let mut index = 0;
    while index < COUNTED.len() {
        assert!(COUNTED[index].index as usize == index);
        index += 1;
    }
};
