//! What every job of the store stands on: the region, the tree in it, and the supervisor's alarm.

use std::sync::Arc;

use crate::Result;
use crate::log::{LogOwner, SharedLog};
use crate::os::election::{Candidate, Election};
use crate::shm::{CacheLine, Client, Mapped, Region};
use crate::tree::{Access, Tree};

pub struct Storage {
    pub region: Arc<Region>,
    pub tree: Tree,
    pub supervisors: Mapped<CacheLine<Election>>,
}

impl LogOwner for Storage {
    fn region(&self) -> &Region {
        &self.region
    }

    fn log(&self) -> &SharedLog {
        &self.tree.log
    }
}

impl Storage {
    pub fn candidate(&self) -> Candidate {
        Candidate::new(self.region.id())
    }

    /// For whoever begins work that must be finished even if it dies.
    pub fn alert_supervisor(&self) {
        self.supervisors.alert(self.candidate());
    }

    /// This thread's access. The caller has checked that the region is not inherited.
    #[inline]
    pub fn access(&self) -> Result<Access<'_>> {
        Ok(self.tree.access(Client::current(&self.region)?))
    }

    /// Runs the library's own `work`, which does not count against `max_clients`.
    pub fn with_spare_access<T>(&self, work: impl FnOnce(Access<'_>) -> Result<T>) -> Result<T> {
        Client::with_spare(&self.region, |client| work(self.tree.access(client)))
    }
}
