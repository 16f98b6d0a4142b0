//! A benchmark's directories, and the janitor process that removes them however the run ends.
//!
//! The janitor reads a pipe whose other end every process of the benchmark inherits. It wakes
//! when the last of them has gone, even if that was by SIGKILL.

use std::fs::{self, DirBuilder};
use std::io::{self, PipeWriter, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{family, os};

pub struct Scratch {
    /// A new directory on the filesystem under test.
    pub disk: PathBuf,
    /// A new directory in memory, where there is such a filesystem.
    pub memory: PathBuf,
    alive: Option<PipeWriter>,
    janitor: i32,
}

impl Scratch {
    /// Makes the directories. At the end the janitor calls `tidy`, and removes them.
    pub fn new(parent: &Path, tidy: impl FnOnce()) -> Result<Self> {
        let name = format!("latchwork-bench-{}-{:x}", std::process::id(), os::now() as u32);
        let create = |path: &Path| DirBuilder::new().mode(0o711).create(path);
        let (mut reader, writer) = io::pipe()?;
        let disk = std::path::absolute(parent)?.join(&name);
        create(&disk).with_context(|| {
            format!("{}: cannot make a directory here; choose another with --dir", parent.display())
        })?;
        let mut memory = Path::new("/dev/shm").join(format!("{name}-memory"));
        if create(&memory).is_err() {
            memory = disk.clone();
        }
        let remove = || [&disk, &memory].into_iter().for_each(|path| remove_all(path));
        let janitor = family::fork().inspect_err(|_| remove()).context("cannot start a process")?;
        if janitor == 0 {
            drop(writer);
            // A session of its own keeps the terminal's signals away.
            _ = rustix::process::setsid();
            let _ = reader.read_to_end(&mut Vec::new());
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(tidy));
            remove();
            remove_regions_within(&name);
            // SAFETY: ends the janitor without running the parent's destructors.
            unsafe { libc::_exit(0) };
        }
        Ok(Self { disk, memory, alive: Some(writer), janitor })
    }
}

/// Removes the regions that killed clients left of files in the directory `name`. The library would keep
/// their unsynced commits, since it cannot tell that the files have gone for good.
fn remove_regions_within(name: &str) {
    /// The path of a region's lock file lies within so many of its first bytes.
    const HEAD: u64 = 8192;
    for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        let mut head = Vec::new();
        if entry.file_name().to_string_lossy().starts_with("latchwork-")
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && fs::File::open(entry.path()).and_then(|file| file.take(HEAD).read_to_end(&mut head)).is_ok()
            && String::from_utf8_lossy(&head).contains(name)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Tries a few times, since a dying server may still be making files.
fn remove_all(path: &Path) {
    for _ in 0..20 {
        if fs::remove_dir_all(path).is_ok() || !path.exists() {
            return;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.alive = None;
        // SAFETY: touches no memory.
        unsafe { libc::waitpid(self.janitor, std::ptr::null_mut(), 0) };
    }
}
