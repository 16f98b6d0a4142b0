//! Naming a process in stored data, so that any later reader can tell whether it is still attached.
//!
//! A name holds the region's nonce, so it names nobody after a restart, in a copy, or once all have closed.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::processes::ProcessNo;
use super::region::Region;
use crate::{Error, Result};

/// One attachment of one process.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Owner {
    nonce: U64,
    /// The process's id in the low half.
    identity: U64,
    place: U32,
}

impl Owner {
    pub fn current(region: &Region) -> Result<Self> {
        let place = region
            .processes
            .own()
            .ok_or_else(|| Error::invalid(region.path(), "is closed; open it again"))?;
        let identity = region.processes.occupant(place).identity().into();
        Ok(Self { nonce: region.nonce().into(), identity, place: (place.0 as u32).into() })
    }

    /// As its own PID namespace knows it.
    pub fn pid(self) -> u32 {
        self.identity.get() as u32
    }

    /// Whether it is known to have gone. That needs no system call, and is for good.
    pub fn has_gone(self, region: &Region) -> bool {
        let occupant = region.processes.occupant(self.place());
        self.nonce.get() != region.nonce()
            || occupant.identity() != self.identity.get()
            || occupant.is_known_dead()
    }

    /// The same, after asking the kernel.
    pub fn is_dead(self, region: &Region) -> bool {
        if !self.has_gone(region) {
            region.reaper().reap(Some(self.place()));
        }
        self.has_gone(region)
    }

    fn place(self) -> ProcessNo {
        ProcessNo(self.place.get() as usize)
    }
}
