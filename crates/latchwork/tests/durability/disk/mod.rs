//! A disk in memory that does the worst that the library's assumptions allow.
//!
//! - A power cut keeps any mix of the unsynced versions of each sector, any length from the synced
//!   one to the last, and any subset of a directory's unsynced changes.
//! - Any call can fail. A failed write may be done in part. A failed sync drops what it covered,
//!   which may go on reading back.
//! - It can keep an [`Image`] from before each call that changes anything, so one run of a workload
//!   gives every moment at which to cut it.

mod contents;
mod image;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::Location;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use latchwork::testing::{Disk, RawFile};

pub use image::Image;
use image::Inode;

pub const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Open,
    List,
    Read,
    Measure,
    Create,
    Rename,
    Remove,
    Write,
    Allocate,
    Punch,
    Sync,
    SyncDirectory,
}

impl Call {
    pub fn changes_anything(self) -> bool {
        !matches!(self, Self::Open | Self::List | Self::Read | Self::Measure)
    }
}

/// Calls that are to fail.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// How many calls the disk has had when it begins, and for how many it lasts.
    pub after: u64,
    pub lasts: u64,
    /// `ENOSPC` spares the calls that change nothing.
    pub errno: i32,
    /// Only calls of this kind fail, and count towards `lasts`.
    pub only: Option<Call>,
}

/// A place in the library that syncs. Recovery shares code with the rest, and counts separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncSite {
    pub file: &'static str,
    pub line: u32,
    pub in_open: bool,
}

/// What a disk shares with those that are made from it.
#[derive(Default)]
pub struct Ledger {
    /// Syncs from here report success, and do nothing.
    pub ignored: Option<SyncSite>,
    pub sites: BTreeSet<SyncSite>,
    pub calls: BTreeMap<Call, u64>,
    pub bytes_read: u64,
    pub power_cuts: u64,
}

/// The disk as it was just before a call.
pub struct Moment {
    pub calls: u64,
    pub image: Image,
}

struct State {
    image: Image,
    rng: Rng,
    calls: u64,
    failures: u64,
    fault: Option<Fault>,
    moments: Option<Vec<Moment>>,
    in_open: bool,
    is_halted: bool,
}

#[derive(Clone)]
pub struct SimulatedDisk {
    state: Arc<Mutex<State>>,
    ledger: Arc<Mutex<Ledger>>,
    /// What direct I/O must be aligned to.
    block_size: usize,
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: Inode,
    block_size: usize,
}

impl SimulatedDisk {
    pub fn new(seed: u64) -> Self {
        Self::holding(Image::default(), seed)
    }

    pub fn holding(image: Image, seed: u64) -> Self {
        let state = State {
            image,
            rng: Rng::with_seed(seed),
            calls: 0,
            failures: 0,
            fault: None,
            moments: None,
            in_open: false,
            is_halted: false,
        };
        let block_size = [1, SECTOR, 4096][(seed % 3) as usize];
        Self { state: Arc::new(Mutex::new(state)), ledger: Arc::default(), block_size }
    }

    /// Another disk of this make, with the same ledger.
    pub fn sibling(&self, image: Image) -> Self {
        let seed = self.state().rng.u64(..);
        Self { state: Self::holding(image, seed).state, ..self.clone() }
    }

    pub fn shared(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn image(&self) -> Image {
        self.state().image.clone()
    }

    pub fn calls(&self) -> u64 {
        self.state().calls
    }

    pub fn failures(&self) -> u64 {
        self.state().failures
    }

    pub fn set_fault(&self, fault: Option<Fault>) {
        self.state().fault = fault;
    }

    /// Keeps a [`Moment`] for each change from now on.
    pub fn recording(self) -> Self {
        self.state().moments = Some(Vec::new());
        self
    }

    /// The moments since this was last asked, ending with the present one.
    pub fn take_moments(&self) -> Vec<Moment> {
        let mut state = self.state();
        let mut moments = state.moments.as_mut().map(std::mem::take).unwrap_or_default();
        moments.push(Moment { calls: state.calls, image: state.image.clone() });
        moments
    }

    /// Runs `open`, noting that its syncs are those of opening.
    pub fn opening<T>(&self, open: impl FnOnce() -> T) -> T {
        self.state().in_open = true;
        let opened = open();
        self.state().in_open = false;
        opened
    }

    /// Drops `handles` without letting them touch the disk, as if their process had died.
    pub fn kill<T>(&self, handles: T) {
        self.state().is_halted = true;
        drop(handles);
        self.state().is_halted = false;
    }

    /// What a power cut leaves of `image`.
    pub fn cut(&self, image: &Image) -> Image {
        self.ledger().power_cuts += 1;
        image.after_power_cut(&mut self.state().rng)
    }

    pub fn restore(&self, image: Image) {
        self.state().image = image;
    }

    /// Counts a call, and says whether it is to fail.
    fn begin(&self, call: Call) -> io::Result<(MutexGuard<'_, State>, io::Result<()>)> {
        let mut guard = self.state();
        let state = &mut *guard;
        if state.is_halted {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if let Some(moments) = state.moments.as_mut().filter(|_| call.changes_anything()) {
            moments.push(Moment { calls: state.calls, image: state.image.clone() });
        }
        *self.ledger().calls.entry(call).or_default() += 1;
        state.calls += 1;
        let applies =
            |fault: &&mut Fault| state.calls > fault.after && fault.only.is_none_or(|only| only == call);
        let mut outcome = Ok(());
        if let Some(fault) = state.fault.as_mut().filter(applies) {
            if fault.errno != libc::ENOSPC || call.changes_anything() {
                state.failures += 1;
                outcome = Err(io::Error::from_raw_os_error(fault.errno));
            }
            fault.lasts -= 1;
        }
        state.fault.take_if(|fault| fault.lasts == 0);
        Ok((guard, outcome))
    }

    /// For a call that does nothing when it fails.
    fn enter(&self, call: Call) -> io::Result<MutexGuard<'_, State>> {
        self.begin(call).and_then(|(state, outcome)| outcome.map(|()| state))
    }

    fn heeds(&self, caller: &'static Location<'static>, in_open: bool) -> bool {
        let (site, mut ledger) =
            (SyncSite { file: caller.file(), line: caller.line(), in_open }, self.ledger());
        ledger.sites.insert(site);
        ledger.ignored != Some(site)
    }

    fn file(&self, inode: Inode, block_size: usize) -> Box<dyn RawFile> {
        Box::new(SimulatedFile { disk: self.clone(), inode, block_size })
    }
}

impl Disk for SimulatedDisk {
    fn open(&self, path: &Path, direct: bool) -> io::Result<Box<dyn RawFile>> {
        Ok(self.file(self.enter(Call::Open)?.image.find(path)?, if direct { self.block_size } else { 1 }))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>> {
        Ok(self.file(self.enter(Call::Create)?.image.create(path)?, 1))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.enter(Call::Rename)?.image.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.enter(Call::Remove)?.image.remove(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.enter(Call::Create)?.image.create_dir(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        self.enter(Call::List)?.image.list(directory)
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.enter(Call::SyncDirectory)?;
        if self.heeds(Location::caller(), state.in_open) { state.image.sync_dir(directory) } else { Ok(()) }
    }

    fn new_identity(&self) -> u64 {
        self.state().rng.u64(..)
    }
}

impl SimulatedFile {
    fn check_alignment(&self, bytes: &[u8], offset: u64) {
        let all = bytes.as_ptr().addr() | bytes.len() | offset as usize;
        assert!(all.is_multiple_of(self.block_size), "direct I/O is not aligned");
    }
}

impl RawFile for SimulatedFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.check_alignment(buffer, offset);
        let count = self.disk.enter(Call::Read)?.image.file(self.inode).read(buffer, offset);
        self.disk.ledger().bytes_read += count as u64;
        Ok(count)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.check_alignment(bytes, offset);
        let (mut state, outcome) = self.disk.begin(Call::Write)?;
        let done =
            if outcome.is_ok() { bytes.len() } else { state.rng.usize(..=bytes.len()) / SECTOR * SECTOR };
        state.image.file_mut(self.inode).write(&bytes[..done], offset);
        outcome
    }

    fn write_durably_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_at(bytes, offset)?;
        let (mut state, outcome) = self.disk.begin(Call::Sync)?;
        let (State { image, rng, in_open, .. }, range) = (&mut *state, offset..offset + bytes.len() as u64);
        match outcome {
            Ok(()) if self.disk.heeds(Location::caller(), *in_open) => {
                image.file_mut(self.inode).sync_range(range)
            }
            Ok(()) => {}
            Err(_) => image.file_mut(self.inode).fail_sync(rng),
        }
        outcome
    }

    fn sync(&self, _metadata: bool) -> io::Result<()> {
        let (mut state, outcome) = self.disk.begin(Call::Sync)?;
        let State { image, rng, in_open, .. } = &mut *state;
        match outcome {
            Ok(()) if self.disk.heeds(Location::caller(), *in_open) => image.file_mut(self.inode).sync(),
            Ok(()) => {}
            Err(_) => image.file_mut(self.inode).fail_sync(rng),
        }
        outcome
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.enter(Call::Measure)?.image.file(self.inode).len())
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.disk.enter(Call::Allocate)?.image.file_mut(self.inode).grow_to(offset + len);
        Ok(())
    }

    fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        self.disk.enter(Call::Punch)?.image.file_mut(self.inode).punch(offset, len);
        Ok(())
    }

    fn block_size(&self) -> usize {
        self.block_size
    }
}

#[test]
fn power_cut_keeps_what_was_synced_and_any_mix_of_the_rest() {
    let (disk, path) = (SimulatedDisk::new(0), Path::new("/file"));
    let file = disk.create(path).unwrap();
    file.write_at(&[1; 2 * SECTOR], 0).unwrap();
    file.sync(false).unwrap();
    let names: BTreeSet<_> = (0..50).map(|_| disk.cut(&disk.image()).list("/").unwrap()).collect();
    assert_eq!(names.len(), 2);

    disk.sync_dir(Path::new("/")).unwrap();
    file.write_at(&[2; 2 * SECTOR], 0).unwrap();
    file.write_at(&[3; 2 * SECTOR], 0).unwrap();
    let outcomes: BTreeSet<_> = (0..2000).map(|_| disk.cut(&disk.image()).read(path)).collect();
    let mixes =
        (1..=3).flat_map(|first| (1..=3).map(move |second| [[first; SECTOR], [second; SECTOR]].concat()));
    assert!(outcomes == mixes.collect());
}

#[test]
fn bytes_of_a_failed_sync_can_read_back_and_yet_be_lost() {
    let lies = |seed| {
        let (disk, path) = (SimulatedDisk::new(seed), Path::new("/file"));
        let file = disk.create(path).unwrap();
        disk.sync_dir(Path::new("/")).unwrap();
        file.write_at(&[1; SECTOR], 0).unwrap();
        disk.set_fault(Some(Fault { after: 0, lasts: 1, errno: libc::EIO, only: None }));
        file.sync(false).unwrap_err();
        file.sync(false).unwrap();
        disk.image().read(path) == [1; SECTOR] && disk.cut(&disk.image()).read(path) == [0; SECTOR]
    };
    assert!((0..50).any(lies));
}
