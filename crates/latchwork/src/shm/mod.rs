//! Shared memory: the region, its clients' slots, and who is alive.
//!
//! Rules:
//! 1. A region holds offsets and slot numbers, never pointers, and all of it is valid when zero.
//! 2. Space is claimed before it is touched, so a full filesystem never raises SIGBUS.
//! 3. A process is alive while it holds its byte of the lock file. Nothing else decides that.
//! 4. Whoever takes a byte first clears up after its previous owner.
//! 5. The first open and the last close hold the door, a byte of the lock file, exclusively.
#![allow(unsafe_code)]

mod bell;
mod claims;
mod client;
mod door;
mod home;
mod layout;
mod liveness;
mod locks;
mod place;
mod region;
mod wait;

pub use bell::Bell;
pub use claims::Mark;
pub use client::{Client, Counter, GROUPS, Group, HOLDS, Slot, SlotId};
pub use door::Door;
pub use home::Home;
pub(crate) use layout::shared_struct;
pub use layout::{Bytes, Layout, Line, Part, Place, Shareable};
pub use place::Remains;
pub use region::{DEFAULT_MAX_CLIENTS, MOST_CLIENTS, Region, RingNote, Settings, Shape};
pub use wait::{Patience, Wait};
