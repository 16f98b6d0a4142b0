//! Standard output and standard error, without the panic that `println!` has for a closed pipe.

use std::io::{ErrorKind, Write};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::failure::{Failure, Kind, Result};
use crate::{escape, interrupt};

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
    let stdout = std::io::stdout();
    let mut rest = bytes.as_ref();
    while !rest.is_empty() {
        interrupt::check()?;
        match rustix::io::write(&stdout, rest) {
            Ok(written) => rest = &rest[written..],
            Err(Errno::INTR) => {}
            // The parent left the pipe non-blocking. If the wait fails, so will the next write.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None),
            Err(Errno::PIPE) => return Err(Failure::quiet(Kind::ClosedPipe)),
            Err(errno) => {
                return Err(Failure::new(describe(&errno.into())).within("standard output"));
            }
        }
    }
    Ok(())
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
