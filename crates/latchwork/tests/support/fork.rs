//! Forking. Only for a child process, where no other test's threads hold locks.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;

use super::wait_until;

/// Runs `work` in a forked process, which then exits normally.
pub fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the only other threads are the idle harness and the library's, which is under test.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()),
        pid @ 1.. => pid,
        _ => panic!("{}", std::io::Error::last_os_error()),
    }
}

/// How it has ended or stopped, if it has since the last call.
pub fn poll(pid: libc::pid_t) -> Option<ExitStatus> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    let found = unsafe { libc::waitpid(pid, &raw mut status, libc::WNOHANG | libc::WUNTRACED) };
    assert!(found >= 0, "{}", std::io::Error::last_os_error());
    (found == pid).then(|| ExitStatus::from_raw(status))
}

/// Waits for it to end or stop.
#[track_caller]
pub fn wait(pid: libc::pid_t) -> ExitStatus {
    let mut status = None;
    wait_until("a forked process ends or stops", || {
        status = poll(pid);
        status.is_some()
    });
    status.unwrap()
}

/// Waits for it to succeed.
#[track_caller]
pub fn join(pid: libc::pid_t) {
    let status = wait(pid);
    assert!(status.success(), "a forked process failed: {status}");
}

/// Waits for it to die by SIGKILL, as at a kill point.
#[track_caller]
pub fn expect_killed(pid: libc::pid_t) {
    let status = wait(pid);
    assert_eq!(status.signal(), Some(libc::SIGKILL), "a forked process was not killed: {status}");
}

/// Waits for it to stop, as at a kill point.
#[track_caller]
pub fn expect_stopped(pid: libc::pid_t) {
    let status = wait(pid);
    assert_eq!(status.stopped_signal(), Some(libc::SIGSTOP), "a forked process did not stop: {status}");
}

pub fn signal(pid: libc::pid_t, signal: i32) {
    // SAFETY: `kill` takes no pointer, and the id is ours until we reap it.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

#[track_caller]
pub fn kill(pid: libc::pid_t) {
    signal(pid, libc::SIGKILL);
    expect_killed(pid);
}
