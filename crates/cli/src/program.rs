//! Running the user's program while this process holds a job or a lock for it.
//!
//! What this process holds ends when it does. So it outlives the program: it passes a signal on and goes on waiting, and if
//! it is killed, so is the program.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process, set_parent_process_death_signal,
    waitid,
};

use crate::failure::{Failure, Kind, Result};
use crate::{escape, interrupt, output};

/// As a shell reports a death by a signal.
const SIGNAL_STATUS: i32 = 128;

/// `words` are the program, and then its arguments.
pub fn command(words: &[OsString]) -> Command {
    let (mut command, parent) = (Command::new(&words[0]), getpid());
    let prepare = move || {
        interrupt::heed_file_size_signal();
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::Error::from(Errno::SRCH)) }
    };
    // SAFETY: between the fork and the exec, that only makes system calls.
    unsafe { command.args(&words[1..]).pre_exec(prepare) };
    command
}

/// Runs it to its end. Unless it succeeds, the failure has its exit status.
pub fn run(command: &mut Command) -> Result<()> {
    interrupt::check()?;
    let status =
        command.spawn().and_then(|mut child| wait_passing_signals_on(&child).and_then(|()| child.wait()));
    let status = status.map_err(|error| {
        let name = escape::quoted(command.get_program().as_encoded_bytes());
        Failure::new(format!("cannot run {name}: {}", output::describe(&error)))
    })?;
    match status.code().or(status.signal().map(|signal| SIGNAL_STATUS + signal)) {
        Some(0) => Ok(()),
        status => Err(Failure::quiet(Kind::Program(status.unwrap_or(1) as u8))),
    }
}

/// The child is not reaped, so its id is its own throughout.
fn wait_passing_signals_on(child: &Child) -> io::Result<()> {
    let (pid, mut passed_on) = (Pid::from_child(child), None);
    loop {
        let arrived = interrupt::arrived();
        // A terminal sends Ctrl-C to the program too.
        let is_from_terminal = |signal| signal == Signal::INT && io::stderr().is_terminal();
        if let Some(signal) = arrived.filter(|&signal| arrived != passed_on && !is_from_terminal(signal)) {
            // It may have become another user.
            _ = kill_process(pid, signal);
        }
        passed_on = arrived;
        match waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT) {
            Err(Errno::INTR) => {}
            ended => return ended.map(drop).map_err(Into::into),
        }
    }
}
