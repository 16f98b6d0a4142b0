//! Forking. Only for a child process, where no other test's threads hold locks.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work` in a forked process, which then exits normally.
pub fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the only other threads are the idle harness and the library's, which is under test.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()),
        pid @ 1.. => pid,
        _ => panic!("{}", std::io::Error::last_os_error()),
    }
}

#[track_caller]
pub fn join(pid: libc::pid_t) {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, 0) }, pid);
    assert_eq!(status, 0, "a forked process failed");
}
