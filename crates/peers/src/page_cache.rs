//! Holds the kernel's cache of one directory's files to a limit, which needs no privilege.
//!
//! A thread counts the cached pages with `mincore`, and evicts stretches of the files with `posix_fadvise`,
//! those that came in first going first. It touches only those files, and this process's mappings of them.
//! The kernel keeps a dirty page until it is written, so the limit is not strict: `hold` says what it achieved.

use std::collections::HashMap;
use std::fs::{self, File};
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Advice, fadvise};
use rustix::mm::{self, MapFlags, ProtFlags};

/// The unit of eviction. No folio is larger, and the kernel evicts only whole ones.
const STRETCH_BYTES: u64 = 2 << 20;
/// Smaller files are left alone. Lock files are among them, and closing one would release this process's locks.
const SMALLEST_FILE_BYTES: u64 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(10);

/// Evicts the files under `directory`, and runs `work` with at most `limit_bytes` of them cached.
/// Returns its result, and the mean of the bytes that were found cached before each eviction.
pub fn hold<T>(directory: &Path, limit_bytes: u64, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let mut evictor = Evictor { directory: directory.canonicalize()?, round: 0, arrivals: HashMap::new() };
    rustix::fs::syncfs(File::open(directory)?)?;
    evictor.trim(0)?;
    let (working, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let thread = scope.spawn(move || {
            let (mut total, mut rounds) = (0, 0.0);
            loop {
                let is_last = ended.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout);
                total += evictor.trim(limit_bytes)?;
                rounds += 1.0;
                if is_last {
                    return anyhow::Ok(total as f64 / rounds);
                }
            }
        });
        let result = work();
        drop(working);
        Ok((result?, thread.join().map_err(|_| anyhow!("the evictor panicked"))??))
    })
}

struct Evictor {
    directory: PathBuf,
    round: u64,
    /// For each file and offset of a stretch with cached pages, the round that first saw them.
    arrivals: HashMap<(PathBuf, u64), u64>,
}

impl Evictor {
    /// Returns how many bytes were cached before it.
    fn trim(&mut self, limit_bytes: u64) -> Result<u64> {
        self.round += 1;
        let (files, mut stretches) = (open_all(&self.directory), Vec::new());
        for (path, file) in &files {
            for (offset, bytes) in cached_stretches(file)? {
                let arrival = *self.arrivals.entry((path.clone(), offset)).or_insert(self.round);
                stretches.push((arrival, path, file, offset, bytes));
            }
        }
        stretches.sort_by_key(|&(arrival, ..)| arrival);
        let cached = stretches.iter().map(|&(.., bytes)| bytes).sum();
        let (mut left, maps) = (cached, fs::read_to_string("/proc/self/maps")?);
        for (_, path, file, offset, bytes) in stretches {
            if left <= limit_bytes {
                break;
            }
            unmap_pages(&maps, path, offset..offset + STRETCH_BYTES)?;
            fadvise(file, offset, NonZeroU64::new(STRETCH_BYTES), Advice::DontNeed)?;
            self.arrivals.remove(&(path.clone(), offset));
            left -= bytes;
        }
        Ok(cached)
    }
}

/// Passes over errors, since a store removes files as it works.
fn open_all(directory: &Path) -> Vec<(PathBuf, File)> {
    let mut files = Vec::new();
    for path in directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            files.extend(open_all(&path));
        } else if path.metadata().is_ok_and(|file| file.len() >= SMALLEST_FILE_BYTES) {
            files.extend(File::open(&path).map(|file| (path, file)));
        }
    }
    files
}

/// The offset of each stretch that has cached pages, and their bytes.
fn cached_stretches(file: &File) -> Result<Vec<(u64, u64)>> {
    let (len, page_bytes) = (file.metadata()?.len().max(1) as usize, rustix::param::page_size());
    let mut pages = vec![0u8; len.div_ceil(page_bytes)];
    // SAFETY: the mapping is new and is never read, and `pages` has a byte for each of its pages.
    unsafe {
        let start = mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0)?;
        let status = libc::mincore(start, len, pages.as_mut_ptr());
        mm::munmap(start, len)?;
        ensure!(status == 0, "mincore failed");
    }
    let bytes = |pages: &[u8]| (pages.iter().filter(|&&page| page & 1 == 1).count() * page_bytes) as u64;
    let stretches = pages.chunks(STRETCH_BYTES as usize / page_bytes).map(bytes);
    Ok((0..).step_by(STRETCH_BYTES as usize).zip(stretches).filter(|&(_, bytes)| bytes > 0).collect())
}

/// Takes a part of a file out of our page tables, since the kernel does not evict a page that is mapped.
fn unmap_pages(maps: &str, path: &Path, part: Range<u64>) -> Result<()> {
    let name = path.to_string_lossy();
    for line in maps.lines().filter(|line| line.ends_with(&*name) && line.contains(" r--s ")) {
        let words: Vec<&str> = line.split(' ').collect();
        let (start, end) = words[0].split_once('-').context("/proc/self/maps has an unknown format")?;
        let [start, end, offset] = [start, end, words[2]].map(|word| u64::from_str_radix(word, 16));
        let (start, end, offset) = (start?, end?, offset?);
        let (from, to) = (part.start.max(offset), part.end.min(offset + end - start));
        if from < to {
            // SAFETY: the mapping is shared and read-only, so its next use reads the same bytes from the file.
            // Only LMDB has one, and keeps it for as long as it is open, which is throughout `hold`.
            unsafe {
                mm::madvise(
                    (start + from - offset) as *mut _,
                    (to - from) as usize,
                    mm::Advice::LinuxDontNeed,
                )?
            };
        }
    }
    Ok(())
}
