//! The library's own threads, and the hook that runs when the program exits.

use std::io;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

/// A thread of the library. It takes none of the signals that the program expects on its own.
pub struct Thread(JoinHandle<libc::pid_t>);

impl Thread {
    /// Dropping it leaves the thread running.
    pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let run = || {
            work();
            rustix::thread::gettid().as_raw_pid()
        };
        with_signals_blocked(|| Builder::new().name(name.into()).spawn(run)).map(Self)
    }

    /// Waits for the thread to return.
    pub fn join(self) {
        let _ = self.0.join();
    }

    /// [`join`](Self::join), and then waits a moment for the kernel to stop counting the thread.
    pub fn join_until_gone(self) {
        const LONGEST: Duration = Duration::from_millis(100);
        let (Ok(thread), began) = (self.0.join(), Instant::now()) else { return };
        // SAFETY: these take no pointer, and signal 0 only asks whether our own thread exists.
        let exists = || unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, 0) == 0 };
        while exists() && began.elapsed() < LONGEST {
            std::thread::yield_now();
        }
    }
}

/// A new thread starts with the signal mask of the one that made it.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: signal sets are plain integers, and each call gets valid pointers to them.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        // These go to the thread that caused them, and if blocked would bypass the program's handler.
        for fault in [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP] {
            libc::sigdelset(&raw mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        spawned
    }
}

/// Has `hook` run when the process exits normally. False if there was no memory for that.
pub fn at_exit(hook: extern "C" fn()) -> bool {
    // SAFETY: the hook is a plain function that lives as long as the program.
    unsafe { libc::atexit(hook) == 0 }
}
