//! The hints that a checkpoint keeps in the data file's header, so that work left undone is
//! remembered after every process has gone.
//!
//! ```text
//! 0    u64   the pages that are free, and whose space has not been returned to the filesystem
//! 8    u8    the scale
//! 9    u8    not zero if the tree may hold system rows
//! 128  bits  one for each two-to-the-scale bits of the map of dead versions
//! ```
//!
//! Rules:
//! 1. Every bit that was set is set again; its neighbours may be too.
//! 2. The byte for system rows is no mere hint: without it, range tombstones are not looked for.
//! 3. Any bytes are valid hints. Numbers that are out of range are brought into it.
//!
//! It touches only the allocation hints and the map of dead versions.

use crate::disk::format::{read, write};
use crate::pool::OwnerData;
use crate::tree::state::allocation_hints::AllocationHints;
use crate::tree::state::dead_versions::{BITS, DeadVersionMap};

const UNRETURNED_PAGES_AT: usize = 0;
const SCALE_AT: usize = 8;
const SYSTEM_ROWS_AT: usize = 9;
const COARSE_BITS_AT: usize = 128;
const COARSE_BITS: usize = (size_of::<OwnerData>() - COARSE_BITS_AT) * 8;
const MAX_SCALE: u32 = (BITS / COARSE_BITS).ilog2();
const _: () = assert!(COARSE_BITS << MAX_SCALE == BITS, "the coarsest bits cover the whole map");

pub fn save(unreturned_pages: u64, dead_versions: &DeadVersionMap, may_have_system_rows: bool) -> OwnerData {
    let mut saved: OwnerData = [0; _];
    write(&mut saved, UNRETURNED_PAGES_AT, unreturned_pages);
    saved[SYSTEM_ROWS_AT] = may_have_system_rows.into();
    let bits = dead_versions.all_bits();
    // The finest scale that reaches the last bit.
    let scale = bits.last().map_or(0, |last| (last / COARSE_BITS + 1).next_power_of_two().ilog2());
    saved[SCALE_AT] = scale as u8;
    for bit in bits {
        let coarse = bit >> scale;
        saved[COARSE_BITS_AT + coarse / 8] |= 1 << (coarse % 8);
    }
    saved
}

pub fn may_have_system_rows(saved: &OwnerData) -> bool {
    saved[SYSTEM_ROWS_AT] != 0
}

pub fn restore(saved: &OwnerData, hints: &AllocationHints, dead_versions: &DeadVersionMap) {
    hints.set_unreturned_pages(read::<u64>(saved, UNRETURNED_PAGES_AT).min(u32::MAX.into()));
    let scale = u32::from(saved[SCALE_AT]).clamp(0, MAX_SCALE);
    for coarse in 0..COARSE_BITS {
        if saved[COARSE_BITS_AT + coarse / 8] & (1 << (coarse % 8)) != 0 {
            for bit in coarse << scale..(coarse + 1) << scale {
                dead_versions.set(bit);
            }
        }
    }
}
