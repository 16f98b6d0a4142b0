//! Making files that others can open too, and facts about where a file is.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::io::retry_on_intr;

/// Tells one file from every other on this machine.
pub fn file_id(metadata: &Metadata) -> [u64; 2] {
    [metadata.dev(), metadata.ino()]
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn read_write() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    options
}

/// Who may read a new file.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    /// Whoever may read the directory.
    OfDirectory,
    /// Only those who may write it. For a file outside the shelter of the directory's parents.
    WritersOnly,
}

/// Makes a new file with the owner and mode of `directory`, so that one user's visit, root's above
/// all, does not lock the others out.
pub fn create_like(path: &Path, directory: &Path, readers: Readers) -> io::Result<File> {
    const STICKY: u32 = 0o1000;
    let like = fs::metadata(directory)?;
    let private = readers == Readers::WritersOnly;
    let file = read_write().create_new(true).mode(if private { 0o600 } else { 0o666 }).open(path)?;
    // A sticky directory, such as /tmp, is everybody's: its mode says nothing about one file.
    if like.mode() & STICKY == 0 {
        let write = like.mode() & 0o222;
        let read = if private { write << 1 } else { like.mode() & 0o444 };
        // Best effort: only root may give a file away, and some filesystems have no owners.
        let grouped = fchown(&file, Some(like.uid()), Some(like.gid()))
            .or_else(|_| fchown(&file, None, Some(like.gid())));
        let mode = read | write | 0o600;
        // A group that is not the directory's gets no more than everyone does.
        let mode = if grouped.is_ok() { mode } else { mode & 0o707 | (mode & 0o7) << 3 };
        let _ = file.set_permissions(Permissions::from_mode(mode));
    }
    Ok(file)
}

/// Gives a range of `file` real space, so that writing there cannot run out of it.
pub fn allocate(file: &File, offset: u64, len: u64) -> io::Result<()> {
    fallocate(file, FallocateFlags::empty(), offset, len)
}

/// Gives a range's space back. It then reads as zeros.
pub fn punch(file: &File, offset: u64, len: u64) -> io::Result<()> {
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)
}

fn fallocate(file: &File, flags: FallocateFlags, offset: u64, len: u64) -> io::Result<()> {
    match retry_on_intr(|| rustix::fs::fallocate(file, flags, offset, len)) {
        // Such a filesystem finds space as it writes; there is nothing better to do.
        Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
        other => Ok(other?),
    }
}

/// The name of the network filesystem that `path` is on, if it is on one.
pub fn network_filesystem(path: &Path) -> Option<&'static str> {
    const FUSE: u32 = 0x6573_5546;
    // The magic numbers are those of statfs(2).
    match rustix::fs::statfs(path).ok()?.f_type as u32 {
        0x6969 => Some("NFS"),
        0x517b | 0xff53_4d42 | 0xfe53_4d42 => Some("SMB"),
        0x00c3_6400 => Some("Ceph"),
        0x5346_414f | 0x6b41_4653 => Some("AFS"),
        0x7375_7245 => Some("Coda"),
        0x0102_1997 => Some("9P"),
        0x0bd0_0bd0 => Some("Lustre"),
        0x4750_4653 => Some("GPFS"),
        0x0116_1970 => Some("GFS2"),
        0x7461_636f => Some("OCFS2"),
        FUSE => remote_fuse(path),
        _ => None,
    }
}

/// FUSE serves local and remote files alike; the mount table has the subtype that tells which.
fn remote_fuse(path: &Path) -> Option<&'static str> {
    const REMOTE: [&str; 8] =
        ["sshfs", "s3fs", "rclone", "gcsfuse", "glusterfs", "ceph-fuse", "juicefs", "curlftpfs"];
    let device = fs::metadata(path).ok()?.dev();
    let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    let line = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
    let subtype = line.split_once(" - fuse.")?.1.split(' ').next()?;
    REMOTE.into_iter().find(|&name| name == subtype)
}

/// Differs after every reboot. Zero where the system does not tell.
pub fn boot_id() -> u64 {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    text.chars().filter_map(|c| c.to_digit(16)).fold(0, |id, digit| id.rotate_left(4) ^ u64::from(digit))
}

/// Equal for processes to which a path means the same file. Zero where the system does not tell.
pub fn view_id() -> u64 {
    let id = |path| fs::metadata(path).map(|metadata| metadata.ino());
    id("/proc/self/ns/mnt").and_then(|mounts| Ok(mounts.rotate_left(32) ^ id("/")?)).unwrap_or(0)
}
