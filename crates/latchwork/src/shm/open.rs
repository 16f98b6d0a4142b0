//! Joining a region: who is first in. `leave.rs` has who is last out.
//!
//! Rules:
//! 1. The first opener holds the open lock alone until the files are recovered and its region is
//!    named. If it dies before, the next is first in its turn, and finds what the last users left.
//! 2. A joiner shares the open lock until it shows as a user, so no leaver takes itself for the last.
//! 3. Whoever may only read takes no lock at all, and so can never hold a writer up.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use zerocopy::FromZeros;

use super::abandoned::{self, Abandoned, Search, WorthSaving};
use super::layout::{self, Layout};
use super::lease::{self, Lease};
use super::leave::remove_region;
use super::lock_file::{self, LockFile};
use super::region::{Region, Settings, TableOffsets};
use super::region_file::{self, RegionFile, RegionHeader, RegionShape, SalvageNote, Unmapped};
use super::wait_limits::WaitLimits;
use super::{budget, locate};
use crate::disk::format::Features;
use crate::error::Context;
use crate::os::directory::OpenDirectory;
use crate::os::machine::Filesystem;
use crate::os::map::HUGE_PAGE;
use crate::os::{self, files, kill_point};
use crate::{Error, Result};

/// Raised when a word of a region changes its meaning, or a protocol its steps, though no shared
/// struct changes. Everything else changes the layout version by itself.
const PROTOCOL: u64 = 2;

/// With whom a region is shared, and how they find it.
pub enum Sharing {
    /// With every process that opens the lock file, which names it.
    Named(LockLocation),
    /// With every process that opens this file, which is the region and its own lock file, and lasts.
    InFile(PathBuf),
    /// With nobody. This process only reads the files of the site, and is refused while they have users.
    Observer(LockLocation),
    /// With nobody, and nobody else uses the files.
    Private,
}

/// Where the users of some files meet.
#[derive(Clone)]
pub struct LockLocation {
    pub directory: Arc<OpenDirectory>,
    pub lock: PathBuf,
    /// Whether the directory holds these files alone.
    pub owns_directory: bool,
    /// Whether a new region goes beside the lock file rather than in RAM.
    pub is_region_beside: bool,
}

/// What a region holds, as its user describes it.
pub trait Contents {
    /// Where its parts lie.
    type Offsets;
    /// For a sweep of abandoned regions, if this kind has a salvage note.
    const WORTH_SAVING: Option<WorthSaving> = None;

    /// The features of the files that this program knows. All the processes of a region must agree,
    /// since one could begin to use a feature at any time.
    fn known_features(&self) -> Features {
        Features::NONE
    }

    fn max_clients(&self) -> usize;
    /// The sizes for a new region. What the user left open should take no more than `budget` bytes.
    fn sizes(&self, budget: u64) -> [u64; 3];
    fn lay_out(&self, layout: &mut Layout, sizes: [u64; 3]) -> (Self::Offsets, SalvageNote);
}

/// A process on its way in, holding the open lock.
pub struct OpenLock {
    /// What the user opened, for messages.
    path: PathBuf,
    sharing: Sharing,
    settings: Settings,
    lock: Option<Arc<LockFile>>,
    is_first: bool,
    /// The region that others are attached to or, for a region in a file, that the file holds.
    found: Option<Unmapped>,
    /// That of the region which the first opener makes.
    nonce: u64,
    layout_version: u64,
    /// The lease from before ours, until the open has succeeded.
    lease_before: Option<Lease>,
}

impl OpenLock {
    /// Waits for the open lock, and learns whether anyone is attached. Errors name `path`.
    pub fn take(path: &Path, sharing: Sharing, contents: &impl Contents, settings: Settings) -> Result<Self> {
        let layout_version = layout_version(contents);
        let wait_limits = &settings.wait_limits;
        let (mut nonce, mut lease_before) = (os::random() | 2, None);
        let (lock, is_first, found) = match &sharing {
            Sharing::Named(location) => {
                let lock = open_lock_file(&location.directory, &location.lock, wait_limits, path)?;
                lock.expect_ours(location.owns_directory)?;
                let found = find_users(&lock, layout_version, path)?;
                if found.is_none() {
                    if location.owns_directory {
                        lock_file::expect_no_users_of(&location.directory, &location.lock)?;
                    }
                    nonce = nonce & !1 | free_parity(&lock)?;
                    lease_before = Some(lease::take(&lock, nonce, path)?);
                }
                (Some(lock), found.is_none(), found)
            }
            Sharing::InFile(file) => {
                let lock = open_lock_file(&Arc::<OpenDirectory>::default(), file, wait_limits, path)?;
                let is_first = !lock_to_open(&lock, path)?;
                (Some(lock), is_first, RegionFile::open_in_place(file)?)
            }
            Sharing::Observer(location) => (expect_no_users(location, wait_limits, path)?, true, None),
            Sharing::Private => (None, true, None),
        };
        let lock = lock.map(Arc::new);
        Ok(Self {
            path: path.into(),
            sharing,
            settings,
            lock,
            is_first,
            found,
            nonce,
            layout_version,
            lease_before,
        })
    }

    /// Whether nobody else is attached, so that the files must be recovered.
    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// The shape of the region that exists, if one does.
    pub fn shape(&self) -> Option<RegionShape> {
        self.found.as_ref().map(|region| region.file.header.shape)
    }

    /// What `salvage` makes of the region that the last users left, if they all died.
    pub fn salvage<T>(&self, salvage: impl Fn(&Abandoned) -> Result<Option<T>>) -> Result<Option<T>> {
        let (Sharing::Named(location) | Sharing::Observer(location)) = &self.sharing else { return Ok(None) };
        let (lock, owner) = (self.lock.as_deref(), &self.path);
        Search {
            directory: &location.directory,
            lock_path: &location.lock,
            lock,
            wait_limits: &self.settings.wait_limits,
            owner,
        }
        .find(salvage)
    }

    /// Joins the region, or makes one. `attach` reaches its contents and, in the first opener,
    /// recovers the files. The open lock ends here.
    pub fn enter<C: Contents, T>(
        mut self,
        contents: &C,
        attach: impl FnOnce(&Arc<Region>, C::Offsets) -> Result<T>,
    ) -> Result<T> {
        let is_lasting = matches!(self.sharing, Sharing::InFile(_));
        let (file, plan) = match self.found.take() {
            Some(found) => {
                let plan = Plan::new(contents, found.file.header.shape, is_lasting);
                if found.file.header.size != plan.layout.size as u64 {
                    return Err(Error::refused(&self.path, "is in use as something else; check the path"));
                }
                (found, plan)
            }
            None => self.create(contents)?,
        };
        let naming = self.lock.clone().filter(|_| matches!(self.sharing, Sharing::Named(_)));
        let made = naming.clone().filter(|_| self.is_first).zip(file.file.path.clone());
        let region = Region::map(&self.path, file, naming, plan.tables, plan.layout, self.settings.clone())
            .inspect_err(|_| {
            made.iter().for_each(|(lock, path)| drop(lock.directory.remove_file(path)))
        })?;
        let entered = self.join(&region).and_then(|()| attach(&region, plan.offsets));
        let published = if entered.is_ok() { self.publish(&region) } else { Ok(()) };
        if entered.is_err() || published.is_err() {
            // Before the open lock ends, so that nobody takes us for a live user.
            region.reaper().leave_place();
            if self.is_first {
                remove_region(&region);
            }
            self.restore_lease();
            self.lock.as_deref().inspect(|lock| lock.hide_user());
        }
        published.and(entered)
    }

    fn create<C: Contents>(&self, contents: &C) -> Result<(Unmapped, Plan<C>)> {
        const MAKING: &str = "make the region";
        let plan_within = |memory: u64| {
            let plan = Plan::within(contents, memory, matches!(self.sharing, Sharing::InFile(_)));
            (plan.header(self.nonce), plan)
        };
        match &self.sharing {
            Sharing::Named(location) => {
                abandoned::sweep(C::WORTH_SAVING);
                if !location.is_region_beside
                    && std::env::var_os("LATCHWORK_REGION").is_none_or(|place| place != "directory")
                {
                    let (header, plan) =
                        plan_within(budget::spare_memory(rustix::fs::statvfs(region_file::RAM).ok()));
                    match RegionFile::create_in_ram(header, &plan.layout, &location.lock)
                        .during(MAKING, &region_file::path_in_ram(self.nonce))
                    {
                        Ok(region) => return Ok((region, plan)),
                        Err(error) if error.is_transient() => return Err(error),
                        Err(error) => {
                            tracing::warn!(path = %self.path.display(), %error, "the region lies in the directory");
                        }
                    }
                }
                let ((header, plan), path) =
                    (plan_within(u64::MAX), region_file::path_beside(&location.lock, self.nonce));
                Ok((
                    RegionFile::create_beside(header, &plan.layout, &location.directory, &path)
                        .during(MAKING, &path)?,
                    plan,
                ))
            }
            Sharing::InFile(path) => {
                let (header, plan) = plan_within(u64::MAX);
                Ok((RegionFile::create_in_place(header, &plan.layout, path).during(MAKING, path)?, plan))
            }
            Sharing::Observer(_) | Sharing::Private => {
                let (header, plan) = plan_within(budget::spare_memory(None));
                Ok((RegionFile::create_private(header).during(MAKING, &self.path)?, plan))
            }
        }
    }

    /// Takes this process's place in the region.
    fn join(&self, region: &Region) -> Result<()> {
        if self.is_first {
            region.space.start();
            region.reaper().forget_everyone();
        }
        region.take_place()?;
        if let (Sharing::Named(location), Some(lock)) = (&self.sharing, &self.lock) {
            lock.show_user(location.owns_directory)?;
            if self.is_first {
                if !region.space.is_small() {
                    region.reserve_for_clients();
                }
                lease::confirm(lock, self.nonce, &self.path)?;
            }
        }
        kill_point!("open.region_mapped");
        Ok(())
    }

    /// Names a new region in the lock file, removes what the last users left, and lets others in.
    fn publish(&mut self, region: &Region) -> Result<()> {
        let Some(lock) = self.lock.as_deref().filter(|_| !matches!(self.sharing, Sharing::Observer(_)))
        else {
            return Ok(());
        };
        if self.is_first && matches!(self.sharing, Sharing::Named(_)) {
            kill_point!("open.recovered");
            lease::confirm(lock, self.nonce, &self.path)?;
            // The region that a copied lock file names is the original's.
            let last =
                lock.header()?.filter(|last| last.lock_id == lock.id).map(|last| lock.region_path(&last));
            lock.name_region(&region.file, self.layout_version)?;
            self.lease_before = None;
            let beside = [0, 1].map(|parity| region_file::path_beside(&lock.path, parity));
            for path in beside.into_iter().chain(last).filter(|path| region.location() != Some(path)) {
                if lock.directory.remove_file(&path).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
                    // It is another user's, whose sweep removes what this leaves.
                    let _ = abandoned::sweep_one(&path, Some(|_| Ok(Vec::new())));
                }
            }
        }
        lock.release_open_lock()
    }

    fn restore_lease(&mut self) {
        if let (Some(lock), Some(before)) = (&self.lock, self.lease_before.take()) {
            lease::restore(lock, self.nonce, &before);
        }
    }
}

impl Drop for OpenLock {
    fn drop(&mut self) {
        self.restore_lease();
    }
}

/// Where everything lies in a region of one shape.
struct Plan<C: Contents> {
    shape: RegionShape,
    layout: Layout,
    tables: TableOffsets,
    offsets: C::Offsets,
    salvage_note: SalvageNote,
}

impl<C: Contents> Plan<C> {
    fn new(contents: &C, shape: RegionShape, is_lasting: bool) -> Self {
        let mut layout = Layout::default();
        let tables = TableOffsets::lay_out(&mut layout, shape.max_clients as usize);
        let (offsets, salvage_note) = contents.lay_out(&mut layout, shape.sizes);
        if layout.size > 4 * HUGE_PAGE && !is_lasting {
            layout.size = layout.size.next_multiple_of(HUGE_PAGE);
        }
        Self { shape, layout, tables, offsets, salvage_note }
    }

    /// The plan of a new region that should take at most `memory`, and must respect `ulimit -f`.
    fn within(contents: &C, memory: u64, is_lasting: bool) -> Self {
        const ROUNDING: u64 = 2 * HUGE_PAGE as u64;
        let (max_clients, mut tables) = (contents.max_clients(), Layout::default());
        TableOffsets::lay_out(&mut tables, max_clients);
        let whole = files::size_limit().map_or(memory, |limit| memory.min(limit.saturating_sub(ROUNDING)));
        let sizes = contents.sizes(whole.saturating_sub(tables.size as u64));
        Self::new(contents, RegionShape { max_clients: max_clients as u64, sizes }, is_lasting)
    }

    fn header(&self, nonce: u64) -> RegionHeader {
        let Self { shape, salvage_note, .. } = *self;
        RegionHeader {
            nonce,
            size: self.layout.size as u64,
            shape,
            salvage_note,
            ..RegionHeader::new_zeroed()
        }
    }
}

/// Processes share a region only if this is equal. It is a hash of the definition and the offset of
/// every shared struct, in a region of one fixed shape, so no change to them can be forgotten.
fn layout_version(contents: &impl Contents) -> u64 {
    const REFERENCE: RegionShape = RegionShape { max_clients: 1000, sizes: [16 << 20, 16 << 20, 0] };
    /// It is shown in messages, and must differ from release 0.1.0's, which is 1.
    const NINE_DIGITS: Range<u64> = 100_000_000..1_000_000_000;
    let Features { to_read, to_write } = contents.known_features();
    let layout = Plan::new(contents, REFERENCE, false).layout.fingerprint;
    let hash = [PROTOCOL, to_read, to_write].into_iter().fold(layout, layout::mix);
    NINE_DIGITS.start + hash % (NINE_DIGITS.end - NINE_DIGITS.start)
}

/// Refuses `path` if `directory` is, or would be made, on a network filesystem.
pub fn expect_local(path: &Path, directory: &Path) -> Result<()> {
    for nearest in directory.ancestors().map(|path| if path == Path::new("") { Path::new(".") } else { path })
    {
        match Filesystem::of_path(nearest) {
            Ok(Filesystem::Network(name)) => {
                let reason = format!(
                    "is on a network filesystem ({name}), where processes cannot share memory; move it to a local disk"
                );
                return Err(Error::refused(path, reason));
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            other => return other.map(drop).during("examine its filesystem", nearest),
        }
    }
    Ok(())
}

fn open_lock_file(
    directory: &Arc<OpenDirectory>,
    lock: &Path,
    wait_limits: &WaitLimits,
    owner: &Path,
) -> Result<LockFile> {
    expect_local(owner, files::parent(lock))?;
    LockFile::open(directory, lock, wait_limits).during("open", lock)
}

/// The lowest bit of a nonce picks a name beside the lock file. This is the one that the last region,
/// which may yet be salvaged, does not have.
fn free_parity(lock: &LockFile) -> Result<u64> {
    let first = region_file::path_beside(&lock.path, 0);
    match lock.header()? {
        Some(last) => Ok(!last.nonce & 1),
        None => first.try_exists().during("measure", &first).map(u64::from),
    }
}

/// Takes the open lock, and says whether the lock file shows users. If not, the lock is held alone.
fn lock_to_open(lock: &LockFile, owner: &Path) -> Result<bool> {
    Ok(lock.take_open_lock(owner, || lock.has_other_users())? || lock.has_other_users()?)
}

/// Takes the open lock, and opens the region of those who are attached, if anyone is.
fn find_users(lock: &LockFile, layout_version: u64, owner: &Path) -> Result<Option<Unmapped>> {
    /// A dying process lets go of its files one by one.
    const DYING: Duration = Duration::from_millis(100);
    loop {
        if !lock_to_open(lock, owner)? && !has_unshown_users(lock)? {
            return Ok(None);
        }
        let error = match open_live_region(lock, layout_version, owner) {
            Ok(region) => return Ok(Some(region)),
            Err(error) => error,
        };
        // They may all have died after we looked, and their region have been swept away.
        let are_gone = || Ok(!lock.has_other_users()? && !has_unshown_users(lock)?);
        WaitLimits::within(DYING).poll(owner, "", are_gone).map_err(|_| error)?;
        lock.release_open_lock()?;
    }
}

/// Whether the region has users though the lock file shows none: on overlayfs, a process's lock there
/// ends when its program closes our descriptor.
fn has_unshown_users(lock: &LockFile) -> Result<bool> {
    let Some(header) = lock.header()?.filter(|header| header.lock_id == lock.id) else { return Ok(false) };
    match locate::to_read(lock, &header) {
        Ok(region) => region.has_other_processes().during("lock", &lock.path),
        Err(error) if error.is_transient() => Err(error),
        // If it holds anything, the salvage meets the same error, and reports it.
        Err(_) => Ok(false),
    }
}

fn open_live_region(lock: &LockFile, layout_version: u64, owner: &Path) -> Result<Unmapped> {
    kill_point!("open.joining");
    let header = lock.header()?.ok_or_else(|| {
        let reason = "was overwritten while in use; close every process that has it open, then open it again";
        Error::refused(&lock.path, reason)
    })?;
    if header.layout_version != layout_version {
        let reason = format!(
            "is in use by latchwork {} (region layout {}), and this is latchwork {} (layout {layout_version}); close those processes first, or use one version",
            String::from_utf8_lossy(&header.library_version).trim_end_matches('\0'),
            header.layout_version,
            env!("CARGO_PKG_VERSION"),
        );
        return Err(Error::refused(owner, reason));
    }
    locate::to_join(lock, &header).map_err(|cause| {
        let remedy = match &cause {
            _ if cause.is_transient() => return cause,
            _ if cause.is_io(ErrorKind::PermissionDenied) => {
                "it has the permissions that the directory had when it was opened, so close all its users and open it again"
            }
            _ => {
                "share /dev/shm with its users, and keep systemd's RemoveIPC from emptying it, or close them all and set LATCHWORK_REGION=directory for each"
            }
        };
        Error::refused(owner, format!("is in use, but its shared memory is out of reach ({cause}); {remedy}"))
    })
}

/// Fails if the files of `location` have users. Returns the lock file, if there is one, opened to read.
fn expect_no_users(
    location: &LockLocation,
    wait_limits: &WaitLimits,
    owner: &Path,
) -> Result<Option<LockFile>> {
    expect_local(owner, files::parent(&location.lock))?;
    let lock = LockFile::open_to_read(&location.directory, &location.lock, wait_limits)
        .during("open", &location.lock)?;
    if let Some(lock) = &lock {
        lock.wait_out_open_lock(owner)?;
        if lock.has_other_users()? || has_unshown_users(lock)? {
            let reason = "is in use, and joining its users needs write access to it; open it with that access, or read a backup";
            return Err(Error::refused(owner, reason));
        }
        lease::expect_no_other_view(lock, owner)?;
    }
    lock_file::expect_no_users_of(&location.directory, &location.lock)?;
    Ok(lock)
}
