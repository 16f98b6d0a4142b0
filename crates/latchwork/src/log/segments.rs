//! The log's files: a control file, and segments that hold the byte stream.
//!
//! Segment `n` is named `log.` and `n` in 16 hexadecimal digits. It holds a header of 4,096 bytes,
//! then the positions from `n` times the segment size on. It does not record `n`, so recycling it
//! is one rename: the checksums of the old records do not fit their new positions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Lsn, SyncMethod};
use crate::disk::format::Header;
use crate::disk::{ALIGN, File, Files};
use crate::os::kept_open::KeptOpen;
use crate::os::kill_point;
use crate::{Error, Result};

pub const SEGMENT_HEADER: u64 = ALIGN as u64;
pub const RING_SIZES: std::ops::RangeInclusive<u64> = 64 << 10..=1 << 30;
pub const SEGMENT_SIZES: std::ops::RangeInclusive<u64> = 64 << 10..=1 << 30;

/// The file `log.control`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    pub identity: u64,
    pub segment_size: u64,
    /// That of this epoch's ring. Nothing unsynced lies further than this past what is synced.
    pub ring_size: u64,
    /// Records before this position are dropped.
    pub start: u64,
    /// The end of a record, in this epoch, up to which the log is durable. Recovery begins here.
    pub synced: u64,
    /// No chain has a fragment between this position and `synced`.
    pub chains_end: u64,
    pub epoch: u32,
    /// Not zero if the log was closed, and so ends at `synced`.
    pub closed: u32,
    /// The segments durably reach this far, so files that end sooner have lost something.
    pub prepared: u64,
}

impl Header for Control {
    const MAGIC: &'static [u8; 16] = b"latchwork log\0\0\0";
    const VERSION: u32 = 1;
}

#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SegmentHeader {
    identity: u64,
    segment_size: u64,
}

impl Header for SegmentHeader {
    const MAGIC: &'static [u8; 16] = b"latchwork segmnt";
    const VERSION: u32 = 1;
}

/// The directory that holds a log.
#[derive(Clone)]
pub struct LogDirectory {
    pub files: Files,
    pub path: PathBuf,
}

impl LogDirectory {
    pub const CONTROL: &str = "log.control";
    pub const DRAFT: &str = "log.new";

    /// Whether a file of this name is the control file, its draft or a segment.
    pub fn is_log_file(name: &str) -> bool {
        [Self::CONTROL, Self::DRAFT].contains(&name) || segment_number(name).is_some()
    }

    pub fn control_path(&self) -> PathBuf {
        self.path.join(Self::CONTROL)
    }

    fn draft_path(&self) -> PathBuf {
        self.path.join(Self::DRAFT)
    }

    /// Makes an empty log, where there is none.
    pub fn create(&self, identity: u64, segment_size: u64) -> Result<()> {
        let ring_size = *RING_SIZES.start();
        let control = Control {
            identity,
            segment_size,
            ring_size,
            start: 0,
            synced: 0,
            chains_end: 0,
            epoch: 0,
            closed: 1,
            prepared: 0,
        };
        self.files.create_whole(&self.control_path(), &self.draft_path(), &control.encode())?;
        self.files.sync_dir(&self.path)
    }

    pub fn read_control(&self) -> Result<Control> {
        let file = self.files.open(&self.control_path(), false)?;
        let control = Control::load(&file)?;
        let sane = SEGMENT_SIZES.contains(&control.segment_size)
            && control.segment_size.is_multiple_of(SEGMENT_HEADER)
            && RING_SIZES.contains(&control.ring_size)
            && control.start <= control.synced
            && control.synced < 1 << 62
            && control.synced.is_multiple_of(8);
        if sane { Ok(control) } else { Err(file.damaged(0, "its fields contradict each other")) }
    }

    /// Removes the segments of a closed log whose records are all dropped, and returns where it now
    /// ends: at the start of a segment that does not exist yet.
    pub fn skip_to_next_segment(&self) -> Result<Lsn> {
        let control = self.read_control()?;
        assert!(control.closed != 0, "a log in use loses its segments");
        let end = Lsn(control.synced).align_up(control.segment_size as usize);
        let file = self.files.open(&self.control_path(), false)?;
        file.write_at(&Control { start: end.0, synced: end.0, ..control }.encode(), 0)?;
        file.sync()?;
        self.list()?.into_iter().try_for_each(|number| self.files.remove(&self.segment_path(number)))?;
        Ok(end)
    }

    /// The numbers of the segments, in order.
    pub fn list(&self) -> Result<Vec<u64>> {
        let mut numbers: Vec<_> =
            self.files.list(&self.path)?.iter().filter_map(|name| segment_number(name)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn segment_path(&self, number: u64) -> PathBuf {
        self.path.join(format!("log.{number:016x}"))
    }
}

fn segment_number(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_prefix("log.").filter(|digits| digits.len() == 16)?, 16).ok()
}

/// One process's access to the segments.
pub struct Segments {
    pub directory: LogDirectory,
    pub size: u64,
    identity: u64,
    method: SyncMethod,
    /// The segment that this process wrote last, and any after it that it holds open. Each has been
    /// prepared, so it keeps its name until its records are dropped.
    kept: Mutex<BTreeMap<u64, KeptOpen<File>>>,
    /// Set only if it is held open.
    control: KeptOpen<File>,
}

impl Segments {
    pub fn new(directory: LogDirectory, identity: u64, size: u64, method: SyncMethod) -> Self {
        Self { directory, size, identity, method, kept: Mutex::default(), control: KeptOpen::default() }
    }

    fn kept(&self) -> MutexGuard<'_, BTreeMap<u64, KeptOpen<File>>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn control(&self) -> Result<Arc<File>> {
        match self.control.get() {
            Some(file) => Ok(file),
            None => self.directory.files.open(&self.directory.control_path(), false).map(Arc::new),
        }
    }

    pub fn hold_control_open(&self) -> Result<()> {
        self.control().map(|file| self.control.keep(&file))
    }

    pub fn read_control(&self) -> Result<Control> {
        Control::load(&*self.control()?)
    }

    pub fn write_control(&self, control: &Control) -> Result<()> {
        self.write_control_unsynced(control)?.sync()
    }

    pub fn write_control_unsynced(&self, control: &Control) -> Result<Arc<File>> {
        let file = self.control()?;
        file.write_at(&control.encode(), 0).map(|()| file)
    }

    /// The segment that holds `position`, and the offset there.
    pub fn locate(&self, position: Lsn) -> (u64, u64) {
        (position.0 / self.size, SEGMENT_HEADER + position.0 % self.size)
    }

    pub fn damaged(&self, position: Lsn, detail: &str) -> Error {
        let (number, offset) = self.locate(position);
        Error::damaged(&self.directory.segment_path(number), offset, detail)
    }

    fn header(&self) -> SegmentHeader {
        SegmentHeader { identity: self.identity, segment_size: self.size }
    }

    pub fn open(&self, number: u64) -> Result<Option<Arc<File>>> {
        if let Some(file) = self.kept().get(&number).and_then(KeptOpen::get) {
            return Ok(Some(file));
        }
        let Some(file) = self.open_unchecked(number)? else { return Ok(None) };
        if SegmentHeader::load(&file)? != self.header() {
            return Err(Error::refused(
                file.path(),
                "belongs to another log; put the files of one database together",
            ));
        }
        Ok(Some(file))
    }

    fn open_unchecked(&self, number: u64) -> Result<Option<Arc<File>>> {
        let (path, is_direct) = (self.directory.segment_path(number), self.method == SyncMethod::Direct);
        Ok(self.directory.files.open_if_exists(&path, is_direct)?.map(Arc::new))
    }

    /// Opens and keeps a segment that has been prepared or recovered, and so has had its header checked. Reading
    /// that again would have each process in a crowd wait for the disk.
    fn keep(&self, number: u64) -> Result<Arc<File>> {
        if let Some(file) = self.kept().get(&number).and_then(KeptOpen::get) {
            return Ok(file);
        }
        let file = self.open_unchecked(number)?.ok_or_else(|| self.missing(number))?;
        self.kept().entry(number).or_default().keep(&file);
        Ok(file)
    }

    fn missing(&self, number: u64) -> Error {
        self.damaged(Lsn(number * self.size), "the file is missing")
    }

    /// Opens a segment, making it if it is missing. Its name is then durable.
    pub fn open_or_create(&self, number: u64) -> Result<Arc<File>> {
        let directory = &self.directory;
        let file = match self.open(number)? {
            Some(file) => file,
            None => {
                let mut header = self.header().encode().to_vec();
                header.resize(ALIGN, 0);
                directory.files.create_whole(
                    &directory.segment_path(number),
                    &directory.draft_path(),
                    &header,
                )?;
                self.expect(number)?
            }
        };
        directory.files.sync_dir(&directory.path)?;
        Ok(file)
    }

    pub fn expect(&self, number: u64) -> Result<Arc<File>> {
        self.open(number)?.ok_or_else(|| self.missing(number))
    }

    /// Fails unless the files have room for all of `range`.
    pub fn expect_room(&self, range: Range<Lsn>) -> Result<()> {
        let mut from = range.start;
        while from < range.end {
            let number = self.locate(from).0;
            from = range.end.min(Lsn((number + 1) * self.size));
            let file = self.expect(number)?;
            let size = file.size()?;
            if size < SEGMENT_HEADER + from.0 - number * self.size {
                return Err(file.damaged(size, "the file ends too soon"));
            }
        }
        Ok(())
    }

    /// Keeps the segment of `position`, which has been prepared, open until a later one is written.
    pub fn hold_open(&self, position: Lsn) -> Result<()> {
        self.keep(self.locate(position).0).map(drop)
    }

    /// Closes the segments before that of `position`.
    pub fn let_go_before(&self, position: Lsn) {
        let number = self.locate(position).0;
        let mut kept = self.kept();
        while let Some(first) = kept.first_entry().filter(|first| *first.key() < number) {
            first.remove();
        }
    }

    /// Writes `range` and syncs it. For the part in each segment, widened down to a whole block,
    /// `supply` is told the block size, and hands the bytes, in whole blocks, to its last argument.
    pub fn write_and_sync(
        &self,
        range: Range<Lsn>,
        mut supply: impl FnMut(Range<Lsn>, usize, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut from = range.start;
        while from < range.end {
            let number = self.locate(from).0;
            let file = self.keep(number)?;
            self.let_go_before(from);
            let part = from.align_down(file.block_size())..range.end.min(Lsn((number + 1) * self.size));
            let mut offset = self.locate(part.start).1;
            from = part.end;
            let mut write = |bytes: &[u8]| {
                offset += bytes.len() as u64;
                if bytes.is_empty() { Ok(()) } else { file.write_at(bytes, offset - bytes.len() as u64) }
            };
            let written = supply(part, file.block_size(), &mut write).and_then(|()| {
                kill_point!("log.written");
                if self.method == SyncMethod::Fsync { file.sync_with_metadata() } else { file.sync() }
            });
            written?;
        }
        Ok(())
    }

    pub fn disk_use(&self) -> Result<u64> {
        let directory = &self.directory;
        directory
            .list()?
            .into_iter()
            .map(|number| directory.files.disk_use(&directory.segment_path(number)))
            .sum()
    }
}
