//! The processes of a benchmark: forking them, hearing how they ended, leaving none behind.
//!
//! Rules:
//! 1. The parent has one thread and never opens what is measured, so a fork of it is cheap and
//!    may do anything.
//! 2. Children form a process group of their own. Ctrl-C reaches only the parent, which kills
//!    them; if the parent is killed, the kernel does.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::Unverified;
use super::os::{self, Mapping};

const CLAIMED: u32 = 1;
const FAILED: u32 = 2;
const UNVERIFIED: u32 = 3;
const ANSWERED: u32 = 4;

/// The first thing that any child has to say.
#[repr(C)]
struct Letter {
    state: AtomicU32,
    len: AtomicU32,
    text: [AtomicU8; 4000],
}

pub struct Mailbox(Mapping);

impl Mailbox {
    pub fn new() -> Result<Self> {
        Mapping::new(size_of::<Letter>(), None).map(Self)
    }

    fn letter(&self) -> &Letter {
        // SAFETY: the mapping is aligned and large enough; a letter is atomics, valid when zero.
        unsafe { &*self.0.start().cast() }
    }

    fn post(&self, state: u32, text: &str) {
        let letter = self.letter();
        if letter.state.compare_exchange(0, CLAIMED, Relaxed, Relaxed).is_ok() {
            letter.text.iter().zip(text.bytes()).for_each(|(to, byte)| to.store(byte, Relaxed));
            letter.len.store(text.len().min(letter.text.len()) as u32, Relaxed);
            // Pairs with the load in `read`.
            letter.state.store(state, Release);
        }
    }

    /// Runs `work`, and posts its error or panic. Returns whether all went well.
    pub fn guard(&self, work: impl FnOnce() -> Result<()>) -> bool {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("a client panicked"))) else {
            return true;
        };
        match error.downcast_ref::<Unverified>() {
            Some(Unverified(text)) => self.post(UNVERIFIED, text),
            None => self.post(FAILED, &describe(&error)),
        }
        false
    }

    fn read(&self) -> Result<Option<String>> {
        let letter = self.letter();
        // Pairs with the store in `post`.
        let state = letter.state.load(Acquire);
        let text = || {
            let bytes = &letter.text[..letter.len.load(Relaxed) as usize];
            let bytes: Vec<u8> = bytes.iter().map(|byte| byte.load(Relaxed)).collect();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        match state {
            FAILED => bail!(text()),
            UNVERIFIED => bail!(Unverified(text())),
            ANSWERED => Ok(Some(text())),
            _ => Ok(None),
        }
    }
}

/// An error and its causes on one line, without those that it already quotes.
pub fn describe(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

pub struct Family<'a> {
    mailbox: &'a Mailbox,
    /// The first child, whose id names the group.
    group: i32,
    living: usize,
}

impl<'a> Family<'a> {
    pub fn new(mailbox: &'a Mailbox) -> Self {
        Self { mailbox, group: 0, living: 0 }
    }

    pub fn living(&self) -> usize {
        self.living
    }

    pub fn spawn(&mut self, work: impl FnOnce() -> Result<()>) -> Result<i32> {
        let parent = std::process::id() as i32;
        let child = fork().context("cannot start a process; use fewer clients, or raise `ulimit -u`")?;
        if child == 0 {
            // SAFETY: these calls touch no memory. `_exit` keeps the child from running the
            // parent's destructors.
            unsafe {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
                libc::setpgid(0, self.group);
                for signal in os::STOP_SIGNALS {
                    libc::signal(signal, libc::SIG_DFL);
                }
                let succeeded = libc::getppid() == parent && self.mailbox.guard(work);
                libc::_exit(i32::from(!succeeded));
            }
        }
        if self.group == 0 {
            self.group = child;
        }
        // SAFETY: touches no memory. Both sides make this call, since either may run first.
        unsafe { libc::setpgid(child, self.group) };
        self.living += 1;
        Ok(child)
    }

    /// Kills one child on purpose.
    pub fn kill(&mut self, child: i32) {
        // SAFETY: touches no memory. The child is not yet reaped, so the id is still its own.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        self.living -= 1;
    }

    /// Reaps the children that have ended. Fails on Ctrl-C, or if any child has failed.
    pub fn check(&mut self) -> Result<()> {
        os::check_interrupt()?;
        while self.living > 0 {
            let mut status = 0;
            // SAFETY: `status` is a valid place for the result.
            let child = unsafe { libc::waitpid(-self.group, &mut status, libc::WNOHANG) };
            if child <= 0 {
                break;
            }
            self.living -= 1;
            if status != 0 {
                self.mailbox.read()?;
                let status: std::process::ExitStatus =
                    std::os::unix::process::ExitStatusExt::from_raw(status);
                bail!("process {child} of the benchmark ended with {status}");
            }
        }
        self.mailbox.read().map(drop)
    }

    /// Waits until `done`, watching the children meanwhile.
    pub fn wait(&mut self, mut done: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        let began = Instant::now();
        loop {
            self.check()?;
            if done(self)? {
                return Ok(());
            }
            let pause = began.elapsed() / 16;
            std::thread::sleep(pause.clamp(Duration::from_micros(500), Duration::from_millis(20)));
        }
    }
}

impl Drop for Family<'_> {
    fn drop(&mut self) {
        if self.living > 0 {
            // SAFETY: touches no memory. An unreaped member keeps the group's id ours.
            unsafe {
                libc::kill(-self.group, libc::SIGKILL);
                while libc::waitpid(-self.group, std::ptr::null_mut(), 0) > 0 {}
            }
        }
    }
}

/// Returns the child's id in the parent, and 0 in the child.
pub(super) fn fork() -> io::Result<i32> {
    // SAFETY: by rule 1 no other thread can hold a lock that the child would inherit.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(child),
    }
}

/// Runs `work` in a process of its own, and returns its short answer.
pub fn in_child(work: impl FnOnce() -> Result<String>) -> Result<String> {
    let mailbox = Mailbox::new()?;
    let mut family = Family::new(&mailbox);
    family.spawn(|| work().map(|answer| mailbox.post(ANSWERED, &answer)))?;
    family.wait(|family| Ok(family.living() == 0))?;
    mailbox.read()?.context("a process of the benchmark ended without an answer")
}
