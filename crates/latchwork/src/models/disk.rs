//! A disk in memory, whose reads of the log see only what was synced, and which goes back to a saved state.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use crate::disk::{Disk, RawFile};
use crate::os::sync::AtomicU32;

#[derive(Default)]
pub struct MemoryDisk {
    files: Mutex<BTreeMap<PathBuf, MemoryFile>>,
    device: Arc<Device>,
}

type Observer = Box<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Default)]
struct Device {
    /// Each transfer touches this first, so that other threads may run there.
    syncs: AtomicU32,
    observer: OnceLock<Observer>,
}

#[derive(Clone)]
struct MemoryFile {
    contents: Arc<Mutex<Contents>>,
    device: Arc<Device>,
    is_log: bool,
}

#[derive(Default)]
struct Contents {
    synced: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
    /// What the syncs since `save` overwrote.
    undo: Vec<(usize, Vec<u8>)>,
}

impl MemoryDisk {
    /// The syncs since `save`. The count is stale unless something else orders it.
    pub fn syncs(&self) -> u32 {
        self.device.syncs.load(Relaxed)
    }

    /// Has the caller see every transfer so far, as a relaxed load that is not stale would.
    pub fn touch(&self) {
        self.device.syncs.fetch_add(0, Relaxed);
    }

    /// Shows `observer` the bytes of each write from now on, in the thread that writes.
    pub fn observe(&self, observer: Observer) {
        assert!(self.device.observer.set(observer).is_ok());
    }

    pub fn save(&self) {
        self.device.syncs.store(0, Relaxed);
        self.files.lock().unwrap().values().for_each(|file| file.contents.lock().unwrap().undo.clear());
    }

    /// Puts back the bytes, though not the names or the lengths, as they were at `save`.
    pub fn restore(&self) {
        for file in self.files.lock().unwrap().values() {
            let Contents { synced, unsynced, undo } = &mut *file.contents.lock().unwrap();
            unsynced.clear();
            for (offset, bytes) in undo.drain(..).rev() {
                synced[offset..][..bytes.len()].copy_from_slice(&bytes);
            }
        }
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path, _direct: bool) -> io::Result<Box<dyn RawFile>> {
        Ok(Box::new(self.files.lock().unwrap().get(path).ok_or(io::ErrorKind::NotFound)?.clone()))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>> {
        let is_log = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"log."));
        let file = MemoryFile { contents: Arc::default(), device: Arc::clone(&self.device), is_log };
        self.files.lock().unwrap().insert(path.into(), file.clone());
        Ok(Box::new(file))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut files = self.files.lock().unwrap();
        let file = files.remove(from).ok_or(io::ErrorKind::NotFound)?;
        files.insert(to.into(), file);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.files.lock().unwrap().remove(path).map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn create_dir(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let name = |path: &PathBuf| Some(path.strip_prefix(directory).ok()?.to_str()?.into());
        Ok(self.files.lock().unwrap().keys().filter_map(name).collect())
    }

    fn sync_dir(&self, _directory: &Path) -> io::Result<()> {
        Ok(())
    }
}

impl MemoryFile {
    fn apply_unsynced(&self) {
        let Contents { synced, unsynced, undo } = &mut *self.contents.lock().unwrap();
        for (offset, bytes) in unsynced.drain(..) {
            let place = &mut synced[offset..][..bytes.len()];
            undo.push((offset, place.to_vec()));
            place.copy_from_slice(&bytes);
        }
    }
}

impl RawFile for MemoryFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.device.syncs.fetch_add(0, Relaxed);
        let contents = self.contents.lock().unwrap();
        let rest = contents.synced.get(offset as usize..).unwrap_or_default();
        let count = rest.len().min(buffer.len());
        buffer[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.device.syncs.fetch_add(0, Relaxed);
        self.device.observer.get().inspect(|observer| observer(bytes));
        self.allocate(offset, bytes.len() as u64)?;
        self.contents.lock().unwrap().unsynced.push((offset as usize, bytes.to_vec()));
        if !self.is_log {
            self.apply_unsynced();
        }
        Ok(())
    }

    fn sync(&self, _metadata: bool) -> io::Result<()> {
        self.device.syncs.fetch_add(1, Relaxed);
        self.apply_unsynced();
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.lock().unwrap().synced.len() as u64)
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        let synced = &mut self.contents.lock().unwrap().synced;
        synced.resize(synced.len().max((offset + len) as usize), 0);
        Ok(())
    }

    fn punch(&self, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }

    /// As for direct I/O, so that the log writes its last block again with each group.
    fn block_size(&self) -> usize {
        512
    }
}
