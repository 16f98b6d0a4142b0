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
mod budget;
mod claims;
mod client;
mod event_count;
mod layout;
mod lease;
mod liveness;
mod locate;
mod lock_file;
mod open;
mod region;
mod region_file;
mod wait;
mod wait_limits;

pub use abandoned::{Abandoned, Integrity, WorthSaving};
pub use claims::ReaderSlot;
pub use client::{Client, Counter, HOLDS, Slot, SlotId, WAIT_GROUPS, WaitGroup};
pub use event_count::EventCount;
pub(crate) use layout::shared_struct;
pub use layout::{Bytes, CacheLine, Layout, Mapped, Offset, Shareable};
pub use lease::LOCK_FILE_SIZE;
pub use open::{Contents, LockLocation, OpenLock, Sharing, expect_local, leave};
pub use region::{DEFAULT_MAX_CLIENTS, Region, Settings};
pub use region_file::{MOST_CLIENTS, RegionShape, SalvageNote};
pub use wait::Wait;
pub use wait_limits::WaitLimits;
