//! A child process: the test binary started anew, so it shares no memory with its parent.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

use super::{Site, wait_until};

/// What a child runs. A closure that captures nothing will do.
pub type Work = fn(&Site, u64);

const ORDER: &str = "LATCHWORK_TEST_CHILD";

/// A running child. Dropping it kills it.
pub struct Child(std::process::Child);

impl Site {
    /// Runs `work(site, number)` in a new process.
    pub fn spawn(&self, number: u64, work: Work) -> Child {
        Child::start(self.command(&[], number, work))
    }

    /// The command that [`Site::spawn`] runs, behind `wrapper` (such as `unshare --mount`).
    pub fn command(&self, wrapper: &[&str], number: u64, work: Work) -> Command {
        let binary = std::env::current_exe().unwrap();
        let mut command = Command::new(wrapper.first().map_or(binary.as_os_str(), |first| first.as_ref()));
        if let Some((_, rest)) = wrapper.split_first() {
            command.args(rest).arg(&binary);
        }
        let (_, module) = module_path!().split_once("::").unwrap();
        let offset = (work as usize).wrapping_sub(landmark());
        command
            .args(["--exact", &format!("{module}::child_main"), "--ignored", "--nocapture"])
            .env(ORDER, format!("{offset} {number} {}", self.path("").display()))
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        command
    }
}

/// An address that moves with the code, so that a function has the same offset in each process.
fn landmark() -> usize {
    Child::start as fn(Command) -> Child as usize
}

#[test]
#[ignore = "the entry point of child processes"]
fn child_main() {
    let Ok(order) = std::env::var(ORDER) else { return };
    let [offset, number, root] = order.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{order}") };
    // SAFETY: the parent runs this same binary, and took the offset from a `Work`.
    let work =
        unsafe { std::mem::transmute::<usize, Work>(landmark().wrapping_add(offset.parse().unwrap())) };
    work(&Site::join(root.into()), number.parse().unwrap());
}

impl Child {
    #[inline(never)]
    pub fn start(mut command: Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: `kill` takes no pointer, and the id is ours until we reap it.
        assert_eq!(unsafe { libc::kill(self.id() as i32, signal) }, 0);
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(mut self) -> ExitStatus {
        wait_until("a child ends", || self.ended().is_some());
        self.0.wait().unwrap()
    }

    /// Waits for it to succeed.
    #[track_caller]
    pub fn finish(self) {
        let status = self.wait();
        assert!(status.success(), "a child failed: {status}");
    }

    /// Waits for it to die by SIGKILL, as at a kill point.
    #[track_caller]
    pub fn expect_killed(self) {
        let status = self.wait();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "a child was not killed: {status}");
    }

    /// Sends SIGKILL, and fails the test if the child had failed before.
    #[track_caller]
    pub fn kill(mut self) {
        self.0.kill().unwrap();
        let status = self.0.wait().unwrap();
        assert!(status.success() || status.signal() == Some(libc::SIGKILL), "a child failed: {status}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
