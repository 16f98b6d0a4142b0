//! Shared memory: the region, its clients' slots, and who is alive.
//!
//! Rules:
//! 1. A region holds offsets and slot numbers, never pointers, and all of it is valid when zero.
//! 2. Space is claimed before it is touched, so a full filesystem never raises SIGBUS.
//! 3. It knows nothing of what a region holds. Its user describes that as [`Contents`].
//!
//! Each module uses only those listed before it:
//!
//! | Modules | Job |
//! |---|---|
//! | `layout`, `wait_limits`, `budget` | Offsets and sizes, and when to give a wait up |
//! | `region_file`, `lock_file`, `locate`, `lease`, `abandoned` | The files, their locks, and what the dead left |
//! | `space` | Claiming memory, and huge pages |
//! | `slot`, `processes`, `claim_table` | The tables that every region has |
//! | `reaper` | Recovering from a death |
//! | `region` | One process's attachment |
//! | `client`, `reader_slot`, `activity`, `wait`, `event_count` | What a thread does in a region |
//! | `owner` | Naming a process in data that outlasts it |
//! | `leave`, `open` | Joining and leaving |
#![allow(unsafe_code)]

mod abandoned;
mod activity;
mod budget;
mod claim_table;
mod client;
mod event_count;
mod layout;
mod lease;
mod leave;
mod locate;
mod lock_file;
mod open;
mod owner;
mod processes;
mod reader_slot;
mod reaper;
mod region;
mod region_file;
mod slot;
mod space;
mod wait;
mod wait_limits;

pub use abandoned::{Abandoned, Integrity, WorthSaving};
pub use activity::{Activity, Sleeper};
pub use client::Client;
pub use event_count::EventCount;
pub(crate) use layout::shared_struct;
pub use layout::{Bytes, CacheLine, Layout, Mapped, Offset, Shareable, mix, mix_name};
pub use lease::LOCK_FILE_SIZE;
pub use leave::leave;
pub use open::{Contents, LockLocation, OpenLock, Sharing, expect_local};
pub use owner::Owner;
pub use reader_slot::{ReaderSlot, ReaderSlots};
pub use region::{DEFAULT_MAX_CLIENTS, Region, Settings};
pub use region_file::{MOST_CLIENTS, SalvageNote};
pub use slot::{Counter, HOLDS, Rank, Slot, SlotId, WAIT_GROUPS, WaitGroup};
pub use wait::Wait;
pub use wait_limits::WaitLimits;
