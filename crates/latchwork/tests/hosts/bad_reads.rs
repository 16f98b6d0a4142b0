//! Real files, some of whose reads go wrong.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use latchwork::testing::{Disk, RawFile};

/// How a read goes wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    FlippedBits,
    Zeros,
    Error,
}

pub const FAULTS: [Fault; 3] = [Fault::FlippedBits, Fault::Zeros, Fault::Error];

struct Plan {
    fault: Fault,
    is_target: fn(&str) -> bool,
    /// Which of the targets' reads go wrong, counted from the plan's start.
    reads: Range<u64>,
    seen: u64,
}

#[derive(Clone, Default)]
pub struct BadReads(Arc<Mutex<Option<Plan>>>);

impl BadReads {
    /// Spoils `reads` among those of the files whose names `is_target` picks.
    pub fn spoil(&self, fault: Fault, is_target: fn(&str) -> bool, reads: Range<u64>) {
        *self.0.lock().unwrap() = Some(Plan { fault, is_target, reads, seen: 0 });
    }

    /// Ends the plan, and says whether it spoiled any read.
    pub fn heal(&self) -> bool {
        self.0.lock().unwrap().take().is_some_and(|plan| plan.seen > plan.reads.start)
    }

    fn next_fault(&self, name: &str) -> Option<Fault> {
        let mut plan = self.0.lock().unwrap();
        let plan = plan.as_mut().filter(|plan| (plan.is_target)(name))?;
        plan.seen += 1;
        plan.reads.contains(&(plan.seen - 1)).then_some(plan.fault)
    }
}

struct BadFile {
    file: File,
    name: String,
    disk: BadReads,
}

/// Nothing here meets a power cut, so nothing is synced.
impl Disk for BadReads {
    fn open(&self, path: &Path, _direct: bool) -> io::Result<Box<dyn RawFile>> {
        let file = File::options().read(true).write(true).open(path)?;
        let name = path.file_name().unwrap().to_string_lossy().into();
        Ok(Box::new(BadFile { file, name, disk: self.clone() }))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>> {
        File::create(path).and_then(|_| self.open(path, false))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn sync_dir(&self, _directory: &Path) -> io::Result<()> {
        Ok(())
    }
}

impl RawFile for BadFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.file.read_at(buffer, offset)?;
        match self.disk.next_fault(&self.name) {
            None => {}
            Some(Fault::FlippedBits) => {
                buffer[..len].iter_mut().skip(100).step_by(512).for_each(|byte| *byte ^= 1)
            }
            Some(Fault::Zeros) => buffer[..len].fill(0),
            Some(Fault::Error) => return Err(io::Error::from_raw_os_error(libc::EIO)),
        }
        Ok(len)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn sync(&self, _metadata: bool) -> io::Result<()> {
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.file.set_len(self.size()?.max(offset + len))
    }

    fn punch(&self, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }
}
