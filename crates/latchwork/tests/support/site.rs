//! A test's directory, and counters that it shares with its children.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags, mmap};
use tempfile::TempDir;

const COUNTERS: usize = 1 << 16;

/// A temporary directory, removed when the test that made it ends.
pub struct Site {
    root: PathBuf,
    counters: &'static [AtomicU64],
    _owner: Option<TempDir>,
}

impl Site {
    pub fn new() -> Self {
        let owner = tempfile::Builder::new().prefix("latchwork-test").tempdir().unwrap();
        let root = owner.path().to_owned();
        File::create(root.join("counters")).unwrap().set_len(8 * COUNTERS as u64).unwrap();
        Self { _owner: Some(owner), ..Self::join(root) }
    }

    pub(super) fn join(root: PathBuf) -> Self {
        let file = File::options().read(true).write(true).open(root.join("counters")).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh mapping of a file that long, never unmapped, and used only as atomics.
        let counters = unsafe {
            let start = mmap(std::ptr::null_mut(), 8 * COUNTERS, access, MapFlags::SHARED, &file, 0).unwrap();
            std::slice::from_raw_parts(start.cast(), COUNTERS)
        };
        Self { root, counters, _owner: None }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// One of 65,536 counters, zero at first. A store to one survives a kill.
    pub fn counter(&self, index: u64) -> &AtomicU64 {
        &self.counters[index as usize]
    }
}
