//! Standard output and standard error, without the panic that `println!` has for a closed pipe.

use std::io::{ErrorKind, Write};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::failure::{Failure, Kind, Result};
use crate::{closed, escape, interrupt};

const BUFFER_SIZE: usize = 64 << 10;

/// Buffered standard output. What is not flushed is dropped.
#[derive(Default)]
pub struct Output {
    buffer: Vec<u8>,
}

impl Output {
    /// Lets `fill` append to the output.
    pub fn append(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        fill(&mut self.buffer);
        if self.buffer.len() >= BUFFER_SIZE {
            self.flush()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = print(&self.buffer);
        self.buffer.clear();
        written
    }
}

/// Writes to standard output at once.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    closed::check_stdout()?;
    let stdout = std::io::stdout();
    let mut rest = bytes.as_ref();
    while !rest.is_empty() {
        interrupt::check()?;
        match rustix::io::write(&stdout, rest) {
            Ok(written) => rest = &rest[written..],
            Err(Errno::INTR) => {}
            // The parent left the pipe non-blocking. If the wait fails, so will the next write.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None),
            Err(errno) => return Err(failure(&errno.into())),
        }
    }
    Ok(())
}

/// What a failed write to standard output means for the command.
pub fn failure(error: &std::io::Error) -> Failure {
    match error.kind() {
        ErrorKind::BrokenPipe => Failure::quiet(Kind::ClosedPipe),
        _ => Failure::new(describe(error)).within("standard output"),
    }
}

/// For output that is not what the command was run for, and that a daemon may do without.
pub fn print_unless_closed(bytes: impl AsRef<[u8]>) -> Result<()> {
    closed::check_stdout().map_or(Ok(()), |()| print(bytes))
}

/// Prints the line that says what a command has done. If that fails, the error says it instead.
pub fn report(line: &str) -> Result<()> {
    print_unless_closed(format!("{line}\n")).map_err(|failure| match failure.kind {
        Kind::ClosedPipe => failure,
        _ => failure.leaving(line),
    })
}

/// Writes one line to standard error. Messages quote files and keys, so they are escaped.
pub fn remark(message: &str) {
    let line = format!("latchwork: {}\n", escape::one_line(message));
    // There is nowhere left to report a failure of this.
    _ = std::io::stderr().write_all(line.as_bytes());
}

/// An operating system error without its number.
pub fn describe(error: &std::io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => "no such file".into(),
        ErrorKind::IsADirectory => "is a directory, not a file".into(),
        ErrorKind::FileTooLarge => "file too large; raise ulimit -f, or use another filesystem".into(),
        _ => {
            let text = error.to_string();
            text.split(" (os error").next().unwrap_or(&text).into()
        }
    }
}

/// Whether a progress bar can be sure not to mix with the output. A pipe may end in a pager.
pub fn goes_to_file() -> bool {
    use rustix::fs::{FileType, fstat};
    fstat(std::io::stdout()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file())
}
