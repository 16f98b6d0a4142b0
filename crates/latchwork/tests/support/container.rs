//! Children in namespaces of their own, whose mounts nothing else on the machine sees.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;

use super::{Child, Site, lacks};

const OUTER_MOUNTS: u64 = 98;
const OWN_MOUNTS: &[&str] = &["unshare", "--mount", "--propagation", "private"];
const OWN_PIDS: &[&str] = &["unshare", "--pid", "--fork", "--kill-child"];

pub fn lacks_root() -> bool {
    let unshare =
        Command::new("unshare").args(["--mount", "--pid", "--fork", "true"]).stderr(Stdio::null()).status();
    let is_met = rustix::process::geteuid().is_root() && unshare.is_ok_and(|status| status.success());
    lacks("root, with the right to make namespaces", is_met)
}

fn mount_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/mnt").unwrap().ino()
}

/// Starts a child that may call [`mount`].
pub fn with_own_mounts(site: &Site, number: u64, work: fn(&Site, u64)) -> Child {
    site.counter(OUTER_MOUNTS).store(mount_namespace(), SeqCst);
    Child::start(site.command(OWN_MOUNTS, number, work))
}

/// Starts a child that may call [`mount`], and has an empty `/dev/shm` that no other test sweeps. All
/// the processes that it starts end with it.
pub fn with_own_machine(site: &Site, number: u64, work: fn(&Site, u64)) -> Child {
    const OWN_RAM: &[&str] = &["sh", "-c", r#"mount -t tmpfs -o size=4g tmpfs /dev/shm && exec "$@""#, "sh"];
    site.counter(OUTER_MOUNTS).store(mount_namespace(), SeqCst);
    let wrapper = [OWN_MOUNTS, &OWN_PIDS[1..], &["--mount-proc"], OWN_RAM].concat();
    Child::start(site.command(&wrapper, number, work))
}

/// Starts a child whose process id is 1.
pub fn with_own_pids(site: &Site, number: u64, work: fn(&Site, u64)) -> Child {
    Child::start(site.command(OWN_PIDS, number, work))
}

pub fn mount(site: &Site, source: &Path, target: &Path, kind: &str, flags: libc::c_ulong, data: &str) {
    let outer = site.counter(OUTER_MOUNTS).load(SeqCst);
    assert!(outer != 0 && outer != mount_namespace(), "this process shares its mounts");
    let [source, target, kind, data] =
        [source.as_os_str().as_bytes(), target.as_os_str().as_bytes(), kind.as_bytes(), data.as_bytes()]
            .map(|bytes| CString::new(bytes).unwrap());
    // SAFETY: each pointer is to a live C string.
    let result =
        unsafe { libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, data.as_ptr().cast()) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

/// Covers `target` with an empty filesystem of `size`, such as "64m".
pub fn cover(site: &Site, target: impl AsRef<Path>, size: &str) {
    mount(site, Path::new("tmpfs"), target.as_ref(), "tmpfs", 0, &format!("size={size}"));
}

pub fn make_read_only(site: &Site, directory: &Path) {
    mount(site, directory, directory, "", libc::MS_BIND, "");
    mount(site, directory, directory, "", libc::MS_BIND | libc::MS_REMOUNT | libc::MS_RDONLY, "");
}
