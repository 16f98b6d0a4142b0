//! A transaction that has ended, and has yet to wait for the disk.

use super::Durability;
use super::commit::{self, Installed};
use super::engine::Engine;
use crate::log::Lsn;
use crate::{Error, Result};

#[must_use = "a commit is not finished until it has been waited for"]
pub struct Ended {
    pub(super) commit: Option<Installed>,
    /// `None` for a commit of the library's own, which need never reach the disk.
    pub(super) durability: Option<Durability>,
    /// What must be durable before anyone acts on what it read.
    pub(super) sync_needed: Lsn,
}

impl Ended {
    pub fn wait(self, engine: &Engine) -> Result<()> {
        match (self.commit, self.durability) {
            (Some(installed), Some(durability)) => {
                commit::make_durable(engine, installed, durability)?;
                engine.wait_for_sync(self.sync_needed).map_err(Error::outcome_unknown)
            }
            (commit, _) => {
                commit.inspect(|&installed| commit::call_for_upkeep(engine, installed));
                engine.wait_for_sync(self.sync_needed)
            }
        }
    }

    /// The same, for one whose reads have no effect but its commit, which follows them in the log.
    pub fn without_waiting(self, engine: &Engine) -> Result<()> {
        Self { sync_needed: Lsn(0), ..self }.wait(engine)
    }
}
