//! One process's attachment to a database. `open.rs` makes one, and `close.rs` ends it.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use super::chores::Chores;
use super::clock::Clock;
use super::flusher::Flusher;
use super::held_files::HeldFiles;
use super::options::Options;
use super::scopes;
use super::space::Space;
use super::storage::Storage;
use super::structure_state::StructureState;
use super::supervisor::Supervisor;
use super::turn::Turn;
use super::upkeep::Upkeep;
use crate::disk::Sentinel;
use crate::error::Context;
use crate::log::{Lsn, Syncer};
use crate::os::worker::Worker;
use crate::shm::{CacheLine, Client, Mapped};
use crate::{Error, Result};

pub struct Engine {
    pub storage: Arc<Storage>,
    pub options: Options,
    pub turn: Mapped<Turn>,
    pub clock: Mapped<CacheLine<Clock>>,
    pub structures: StructureState,
    pub chores: Arc<Chores>,
    pub flusher: Arc<Flusher>,
    pub syncer: Arc<Syncer>,
    pub upkeep: Arc<Upkeep>,
    pub supervisor: Arc<Supervisor>,
    /// Set if the files cannot be written. Changes then go to memory, and no writer knows of us.
    pub sentinel: Option<Arc<Sentinel>>,
    pub held_files: HeldFiles,
}

impl Deref for Engine {
    type Target = Storage;

    #[inline]
    fn deref(&self) -> &Storage {
        &self.storage
    }
}

impl Engine {
    #[inline]
    pub fn path(&self) -> &Path {
        self.region.path()
    }

    #[inline]
    pub fn space(&self) -> Space<'_> {
        Space(&self.upkeep.reclaimer)
    }

    /// Fails if this handle may not commit.
    #[inline]
    pub fn expect_writable(&self) -> Result<()> {
        let is_replica = self.history.is_replica() && !self.options.is_follower;
        if is_replica || self.options.read_only {
            return Err(Error::ReadOnly { path: self.path().into(), is_replica });
        }
        Ok(())
    }

    /// The supervisor's first, since it gives the others work.
    pub fn workers(&self) -> [&Worker; 6] {
        [
            &self.supervisor.worker,
            &self.chores.worker,
            &self.upkeep.worker,
            &self.upkeep.cleaner.worker,
            &self.flusher.worker,
            &self.syncer.worker,
        ]
    }

    /// Fails if a writer has come since we began to read the files behind its back.
    #[inline]
    pub fn expect_current(&self) -> Result<()> {
        match &self.sentinel {
            Some(_) if self.region.is_in_attempt() => Err(Error::WouldBlock),
            Some(sentinel) if sentinel.has_changed().during("read", self.path())? => {
                Err(Error::refused(self.path(), Sentinel::CHANGED))
            }
            _ => Ok(()),
        }
    }

    /// Waits until every commit so far is on disk.
    pub fn sync(&self) -> Result<()> {
        self.with_spare_access(|access| self.tree.log.flush(access.client, self.tree.log.end()))
    }

    /// Waits until a `Durable` commit that has been read is on disk; or leaves that to a `pipelined`.
    #[inline]
    pub fn wait_for_sync(&self, end: Lsn) -> Result<()> {
        if end <= self.tree.log.durable() || scopes::put_off(&self.region, end, None) {
            Ok(())
        } else {
            self.tree.log.flush(Client::current(&self.region)?, end)
        }
    }
}
