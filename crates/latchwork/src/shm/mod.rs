//! Shared memory: the region, its clients' slots, and who is alive.
//!
//! Rules:
//! 1. A region holds offsets and slot numbers, never pointers, and all of it is valid when zero.
//! 2. Space is claimed before it is touched, so a full filesystem never raises SIGBUS.
//! 3. A process is alive while it holds its byte of the region's file. Nothing else decides that.
//! 4. Whoever takes a byte first clears up after its previous owner.
//! 5. The first open and the last close hold the open lock, a byte of the lock file, exclusively.
#![allow(unsafe_code)]

mod abandoned;
mod bell;
mod budget;
mod claims;
mod client;
mod layout;
mod lease;
mod liveness;
mod locate;
mod lock_file;
mod open;
mod patience;
mod region;
mod region_file;
mod wait;

pub use abandoned::{Abandoned, Integrity, WorthSaving};
pub use bell::Bell;
pub use claims::Mark;
pub use client::{Client, Counter, GROUPS, Group, HOLDS, Slot, SlotId};
pub(crate) use layout::shared_struct;
pub use layout::{Bytes, Layout, Line, Part, Place, Shareable};
pub use lease::LOCK_FILE_SIZE;
pub use open::{Contents, OpenLock, Sharing, Site, expect_local, leave};
pub use patience::Patience;
pub use region::{DEFAULT_MAX_CLIENTS, Region, Settings};
pub use region_file::{MOST_CLIENTS, SalvageNote, Shape};
pub use wait::Wait;
