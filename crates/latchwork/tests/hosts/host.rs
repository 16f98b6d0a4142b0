//! Changing a process's surroundings: its user, its mounts, its limits and how it ends.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::support::container::{self, lacks_root, with_own_machine};
use crate::support::fork::{fork, join, poll};
use crate::support::{Site, lacks, wait_until};

/// Users that nothing else on the machine runs as. Each has a group of the same number.
pub const ALICE: u32 = 54_321;
pub const BOB: u32 = 54_322;
pub const CAROL: u32 = 54_323;

pub const MIB: u64 = 1 << 20;

/// Runs `work` in a process that may fork. It needs no privilege.
pub fn in_own_process(work: fn(&Site, u64)) {
    Site::new().spawn(0, work).finish();
}

/// Runs `work` as root, with its own mounts, process ids and `/dev/shm`, in a site that all may read.
pub fn on_own_machine(work: fn(&Site, u64)) {
    if !lacks_root() {
        let site = Site::new();
        set_mode(&site.path(""), 0o755);
        with_own_machine(&site, 0, work).finish();
    }
}

/// Runs `work` in a forked process, and waits for it to succeed.
#[track_caller]
pub fn apart(work: impl FnOnce()) {
    join(fork(work));
}

/// Something that is done to the database at a path, with its name.
pub type Event = (&'static str, fn(&Path));

/// Runs one case of a test at the path of a new database, and names the case if it fails.
pub fn case(site: &Site, name: impl std::fmt::Debug, work: impl FnOnce(&Path)) {
    let parent = tempfile::tempdir_in(site.path("")).unwrap();
    set_mode(parent.path(), 0o755);
    let (pid, mut status) = (fork(|| work(&parent.path().join("db"))), None);
    wait_until(&format!("the case {name:?} ends"), || {
        status = poll(pid);
        status.is_some()
    });
    let status = status.unwrap();
    assert!(status.success(), "the case {name:?} failed: {status}");
}

pub fn lacks_tool(tool: &str) -> bool {
    let found = Command::new("which").arg(tool).stdout(Stdio::null()).status();
    lacks(tool, found.is_ok_and(|status| status.success()))
}

#[track_caller]
pub fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Ends this process as `kill -9` would.
pub fn die() -> ! {
    // SAFETY: raising a signal touches no memory.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL was survived")
}

/// Ends this process as a worker of Python's `multiprocessing` does: no hook or destructor runs.
pub fn exit_at_once() -> ! {
    // SAFETY: it takes no pointer, and does not return.
    unsafe { libc::_exit(0) }
}

/// Gives up root for good, in every thread.
pub fn become_user(user: u32, groups: &[u32]) {
    // SAFETY: the one pointer is to as many ids as its count says.
    let result =
        unsafe { libc::setgroups(groups.len(), groups.as_ptr()) | libc::setgid(user) | libc::setuid(user) };
    assert_eq!(result, 0);
    // As for a program that the user started: the user's other processes may look at it in `/proc`.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub fn make_directory(path: &Path, user: u32, group: u32, mode: u32) {
    fs::create_dir(path).unwrap();
    std::os::unix::fs::chown(path, Some(user), Some(group)).unwrap();
    set_mode(path, mode);
}

pub fn set_limit(resource: Resource, limit: u64) {
    let maximum = rustix::process::getrlimit(resource).maximum;
    rustix::process::setrlimit(resource, Rlimit { current: Some(limit), maximum }).unwrap();
}

/// Gives this forked process namespaces of its own.
pub fn unshare(namespaces: i32) {
    // SAFETY: it takes no pointer, and no caller passes the flag that splits the descriptor table.
    assert_eq!(unsafe { libc::unshare(namespaces) }, 0, "{}", std::io::Error::last_os_error());
}

/// Has this forked process see `id` as the boot id, or no such file.
pub fn set_boot_id(site: &Site, id: Option<&str>) {
    unshare(libc::CLONE_NEWNS);
    container::cover(site, "/proc/sys/kernel/random", "64k");
    id.inspect(|id| fs::write("/proc/sys/kernel/random/boot_id", id).unwrap());
}

/// Puts the new directory `target` on an overlay filesystem, as a container's own files are.
pub fn mount_overlay(site: &Site, target: &Path) {
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| target.with_extension(name));
    container::cover(site, target.parent().unwrap(), "256m");
    [&lower, &upper, &work, target].into_iter().for_each(|path| fs::create_dir(path).unwrap());
    let data =
        format!("lowerdir={},upperdir={},workdir={}", lower.display(), upper.display(), work.display());
    container::mount(site, Path::new("overlay"), target, "overlay", 0, &data);
}

/// Uses up the filesystem of `directory`, and returns the file that does so.
pub fn fill(directory: &Path) -> PathBuf {
    let path = directory.join("filler");
    let mut filler = File::options().create(true).append(true).open(&path).unwrap();
    for step in [1 << 20, 1 << 10] {
        while filler.write_all(&vec![1; step]).is_ok() {}
        // Some filesystems set more aside for a write than it comes to need.
        let _ = filler.sync_all();
    }
    while filler.write_all(&[1; 1 << 10]).is_ok() {}
    path
}

pub fn free_bytes(directory: impl AsRef<Path>) -> u64 {
    let space = rustix::fs::statvfs(directory.as_ref()).unwrap();
    space.f_bavail * space.f_frsize
}

pub fn disk_use(file: &Path) -> u64 {
    file.metadata().unwrap().blocks() * 512
}

/// The files in `/dev/shm`.
pub fn files_in_ram() -> Vec<PathBuf> {
    fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path()).collect()
}
