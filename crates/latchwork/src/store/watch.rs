//! Waiting until a table changes, in any process.
//!
//! A commit strikes the table's bell once it has its position, and before its record is whole. So
//! whoever listens too late reads the change, even through a snapshot. And no death loses a change;
//! it can only delay the wake-up by one sleep.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Table;
use super::engine::Engine;
use crate::os::sync::AtomicU64;
use crate::shm::{Bell, Group, Wait, shared_struct};
use crate::tree::Access;
use crate::{Error, Result};

/// Never counted: waiting for news holds nothing up.
const WATCH: Group = Group { index: 15, name: "a change" };
const BELLS: usize = 1024;
/// A table that finds this many entries taken shares the last one's bell.
const PROBES: usize = 8;

shared_struct! {
    struct Entry {
        /// The table's prefix, or zero. It is set once. The exchange in `claim` pairs with the load
        /// in `find`, which follows the fence in `Engine::strike`.
        table: AtomicU64,
        bell: Bell,
    }
}

shared_struct! {
    pub struct Watches {
        entries: [Entry; BELLS],
    }
}

impl Watches {
    #[inline]
    fn entry(&self, table: u64, probe: usize) -> &Entry {
        &self.entries[(table as usize + probe) % BELLS]
    }

    /// The table's bell, if anyone has ever watched it.
    #[inline]
    pub fn find(&self, table: u64) -> Option<&Bell> {
        for probe in 0..PROBES {
            match self.entry(table, probe).table.load(SeqCst) {
                0 => return None,
                found if found == table => return Some(&self.entry(table, probe).bell),
                _ => {}
            }
        }
        Some(&self.entry(table, PROBES - 1).bell)
    }

    fn claim(&self, table: u64) -> &Bell {
        let is_ours = |entry: &&Entry| {
            entry.table.compare_exchange(0, table, SeqCst, SeqCst).unwrap_or_else(|found| found ^ table) == 0
        };
        let ours = (0..PROBES).map(|probe| self.entry(table, probe)).find(is_ours);
        &ours.unwrap_or(self.entry(table, PROBES - 1)).bell
    }
}

/// Listens for every commit that a read after this call would miss.
fn listen(access: Access<'_>, bell: &Bell) -> Result<u32> {
    let token = bell.listen();
    // A large commit may have struck already, while the gate still hides it.
    access.wait_for_ending_commit()?;
    Ok(token)
}

/// Sleeps until a table changes. Made by [`Table::watch`].
///
/// Make the watcher, then look at the table, then wait: no change is missed in between. A wait may
/// also end for a commit that was tried and came to nothing.
pub struct Watcher {
    table: Table,
    engine: Arc<Engine>,
    token: u32,
}

impl Watcher {
    pub(super) fn new(table: &Table) -> Result<Self> {
        let engine = Arc::clone(table.db().engine()?);
        let token = listen(engine.access()?, engine.state.watches.claim(table.id()))?;
        Ok(Self { table: table.clone(), engine, token })
    }

    /// Sleeps until the table has changed since this was made, or since the last wait ended.
    pub fn wait(&mut self) -> Result<()> {
        self.sleep(None).map(drop)
    }

    /// [`wait`](Self::wait), for at most `timeout`. False if that ended first.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<bool> {
        self.sleep(Some(timeout))
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if self.engine.region.is_inherited() {
            return Err(Error::Forked);
        }
        let access = self.engine.access()?;
        let bell = self.engine.state.watches.claim(self.table.id());
        let mut wait = Wait::new(access.client, WATCH).idle().within(timeout);
        while !bell.has_rung_since(self.token) {
            match bell.sleep(self.token, &mut wait, None) {
                Err(Error::Timeout { .. }) => return Ok(false),
                other => other?,
            };
        }
        self.token = listen(access, bell)?;
        Ok(true)
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watcher").field(&self.table).finish()
    }
}
