//! What kind of filesystem a file is on, and which boot of the machine this is.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::StatFs;

use super::descriptor::read_text;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Filesystem {
    /// Its files lie in memory, so one that exists has seen no power cut.
    Memory,
    Local,
    /// A view of files that another kernel, or another mount, may reach without seeing our locks.
    SharedFolder,
    /// With its name.
    Network(&'static str),
}

const FUSE: u32 = 0x6573_5546;

impl Filesystem {
    pub fn of_path(path: &Path) -> io::Result<Self> {
        let facts = rustix::io::retry_on_intr(|| rustix::fs::statfs(path))?;
        let remote = if facts.f_type as u32 == FUSE { remote_fuse(path) } else { None };
        Ok(remote.map_or(Self::of_kind(&facts), Self::Network))
    }

    /// Any FUSE mount counts as a shared folder here.
    pub fn of_file(file: &File) -> io::Result<Self> {
        Ok(Self::of_kind(&rustix::io::retry_on_intr(|| rustix::fs::fstatfs(file))?))
    }

    fn of_kind(facts: &StatFs) -> Self {
        // The magic numbers are those of statfs(2), and of the makers of virtual machines.
        match facts.f_type as u32 {
            0x0102_1994 | 0x8584_58f6 => Self::Memory, // tmpfs, ramfs
            0x6969 => Self::Network("NFS"),
            0x517b | 0xff53_4d42 | 0xfe53_4d42 => Self::Network("SMB"),
            0x00c3_6400 => Self::Network("Ceph"),
            0x5346_414f | 0x6b41_4653 => Self::Network("AFS"),
            0x7375_7245 => Self::Network("Coda"),
            0x0102_1997 => Self::Network("9P"),
            0x0bd0_0bd0 => Self::Network("Lustre"),
            0x4750_4653 => Self::Network("GPFS"),
            0x0116_1970 => Self::Network("GFS2"),
            0x7461_636f => Self::Network("OCFS2"),
            // virtiofs is FUSE. Then VirtualBox, Parallels, VMware, WSL 1 and Docker Desktop.
            FUSE | 0x786f_4256 | 0x7c7c_6673 | 0xbacb_acbc | 0x5346_4846 | 0x6a65_6a63 => Self::SharedFolder,
            _ => Self::Local,
        }
    }
}

/// FUSE serves local and remote files alike; the mount table has the subtype that tells which.
/// Where it cannot be read, the mount counts as a shared folder, and is guarded as one.
fn remote_fuse(path: &Path) -> Option<&'static str> {
    const REMOTE: [&str; 8] =
        ["sshfs", "s3fs", "rclone", "gcsfuse", "glusterfs", "ceph-fuse", "juicefs", "curlftpfs"];
    let device = path.metadata().ok()?.dev();
    let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mounts = read_text("/proc/self/mountinfo").ok()?;
    let line = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
    let subtype = line.split_once(" - fuse.")?.1.split(' ').next()?;
    REMOTE.into_iter().find(|&name| name == subtype)
}

/// Differs after every reboot. Zero where the system does not tell.
#[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(transparent)]
pub struct BootId(u64);

impl BootId {
    /// Fails if asking again might tell, as after a moment without descriptors.
    pub fn current() -> io::Result<Self> {
        let text = match read_text("/proc/sys/kernel/random/boot_id") {
            Err(error) if is_shortage(&error) => return Err(error),
            other => other.unwrap_or_default(),
        };
        let digits = text.chars().filter_map(|character| character.to_digit(16));
        Ok(Self(digits.fold(0, |id, digit| id.rotate_left(4) ^ u64::from(digit))))
    }

    /// Whether both are of one boot. `None` if either is unknown.
    pub fn is_same_as(self, other: Self) -> Option<bool> {
        (self.0 != 0 && other.0 != 0).then_some(self.0 == other.0)
    }
}

/// Whether `error` says only that descriptors, locks or memory have run out for now.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOLCK | libc::ENOMEM))
}
