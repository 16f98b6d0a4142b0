//! A disk that reads another and keeps every change in memory.
//!
//! With it, ordinary recovery can run on a read-only mount.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Disk, RawFile};

const BLOCK: u64 = 4096;

pub struct Overlay {
    below: Box<dyn Disk>,
    /// Every name that was opened, made or (as `None`) removed.
    names: Mutex<HashMap<PathBuf, Option<OverlayFile>>>,
}

#[derive(Clone, Default)]
struct OverlayFile(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    below: Option<Box<dyn RawFile>>,
    changed: HashMap<u64, Vec<u8>>,
    size: u64,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Overlay {
    pub fn new(below: impl Disk + 'static) -> Self {
        Self { below: Box::new(below), names: Mutex::default() }
    }

    fn find(&self, path: &Path) -> io::Result<OverlayFile> {
        let mut names = locked(&self.names);
        if let Some(known) = names.get(path) {
            return known.clone().ok_or(io::ErrorKind::NotFound.into());
        }
        let below = self.below.open(path, false)?;
        let contents = Contents { size: below.size()?, below: Some(below), changed: HashMap::new() };
        let file = OverlayFile(Arc::new(Mutex::new(contents)));
        names.insert(path.into(), Some(file.clone()));
        Ok(file)
    }
}

impl Disk for Overlay {
    fn open(&self, path: &Path, _direct: bool) -> io::Result<Box<dyn RawFile>> {
        Ok(Box::new(self.find(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>> {
        let file = OverlayFile::default();
        locked(&self.names).insert(path.into(), Some(file.clone()));
        Ok(Box::new(file))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let file = self.find(from)?;
        locked(&self.names).extend([(from.into(), None), (to.into(), Some(file))]);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        locked(&self.names).insert(path.into(), None);
        Ok(())
    }

    fn create_dir(&self, _path: &Path) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let names = locked(&self.names);
        let mut listed = self.below.list(directory)?;
        listed.retain(|name| !names.contains_key(&directory.join(name)));
        let own = names.iter().filter(|(path, file)| file.is_some() && path.parent() == Some(directory));
        listed.extend(own.filter_map(|(path, _)| Some(path.file_name()?.to_str()?.into())));
        Ok(listed)
    }

    fn sync_dir(&self, _directory: &Path) -> io::Result<()> {
        Ok(())
    }
}

impl Contents {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.fill(0);
        if let Some(below) = &self.below {
            below.read_at(buffer, offset)?;
        }
        for (block, inside, outside) in pieces(offset, buffer.len()) {
            if let Some(bytes) = self.changed.get(&block) {
                buffer[outside].copy_from_slice(&bytes[inside]);
            }
        }
        Ok(())
    }
}

type Span = std::ops::Range<usize>;

/// Each block that a transfer touches, with the part of the block and the part of the transfer.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, Span, Span)> {
    let end = offset + len as u64;
    (offset / BLOCK..end.div_ceil(BLOCK)).map(move |block| {
        let (from, to) = (offset.max(block * BLOCK), end.min((block + 1) * BLOCK));
        let relative_to = |base: u64| (from - base) as usize..(to - base) as usize;
        (block, relative_to(block * BLOCK), relative_to(offset))
    })
}

impl RawFile for OverlayFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let contents = locked(&self.0);
        let count = contents.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        contents.read(&mut buffer[..count], offset)?;
        Ok(count)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut contents = locked(&self.0);
        for (block, inside, outside) in pieces(offset, bytes.len()) {
            let mut whole = vec![0; BLOCK as usize];
            contents.read(&mut whole, block * BLOCK)?;
            // Recovery writes many a page again as it is, and that should take no memory.
            if whole[inside.clone()] != bytes[outside.clone()] {
                whole[inside].copy_from_slice(&bytes[outside]);
                contents.changed.insert(block, whole);
            }
        }
        contents.size = contents.size.max(offset + bytes.len() as u64);
        Ok(())
    }

    fn sync(&self, _metadata: bool) -> io::Result<()> {
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(locked(&self.0).size)
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        let mut contents = locked(&self.0);
        contents.size = contents.size.max(offset + len);
        Ok(())
    }

    fn punch(&self, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }
}
