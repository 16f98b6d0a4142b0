//! A file or standard input, read once or, where that is possible, twice.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::failure::{Failure, Result};
use crate::progress::Progress;
use crate::{closed, interrupt, output};

/// How long a signal that just misses a wait can go unnoticed.
const SIGNAL_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

pub struct Source {
    file: File,
    pub name: String,
    /// The part of a regular file that every pass reads, even if the file grows meanwhile.
    extent: Option<Range<u64>>,
}

impl Source {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, file) = if path == Path::new("-") {
            closed::check_stdin()?;
            let stdin = io::stdin().as_fd().try_clone_to_owned();
            ("standard input".into(), stdin)
        } else {
            // Opening a named pipe would otherwise wait for its writer, deaf to Ctrl-C.
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
            let file = rustix::fs::open(path, flags, Mode::empty());
            (path.display().to_string(), file.map_err(io::Error::from))
        };
        let fail = |error| Failure::new(output::describe(&error)).within(&name);
        let mut file = File::from(file.map_err(fail)?);
        let metadata = file.metadata().map_err(fail)?;
        if metadata.is_dir() {
            return Err(fail(ErrorKind::IsADirectory.into()));
        }
        // Files under /proc claim to be empty, and so are read like pipes.
        let extent = if metadata.is_file() && metadata.len() > 0 {
            Some(file.stream_position().map_err(fail)?..metadata.len())
        } else {
            None
        };
        Ok(Self { file, name, extent })
    }

    pub fn can_be_read_twice(&self) -> bool {
        self.extent.is_some()
    }

    /// Starts a pass over the input, with a progress bar under `label`.
    pub fn pass(&self, label: &'static str) -> Result<Bytes<'_>> {
        let mut left = None;
        if let Some(extent) = &self.extent {
            let start = SeekFrom::Start(extent.start);
            (&self.file).seek(start).map_err(unreadable)?;
            left = Some(extent.end.saturating_sub(extent.start));
        }
        let progress =
            if self.file.is_terminal() { Progress::default() } else { Progress::bytes(label, left) };
        Ok(Bytes { file: &self.file, left, progress })
    }
}

pub struct Bytes<'a> {
    file: &'a File,
    left: Option<u64>,
    progress: Progress,
}

impl Bytes<'_> {
    /// Appends `count` bytes to `buffer`. Returns false if the input ended first.
    pub fn append_to(&mut self, buffer: &mut Vec<u8>, count: usize) -> Result<bool> {
        let mut filled = buffer.len();
        let wanted = self.left.map_or(count, |left| left.min(count as u64) as usize);
        buffer.resize(filled + wanted, 0);
        while filled < buffer.len() {
            match self.read(&mut buffer[filled..])? {
                0 if self.left.is_some() => {
                    return Err(Failure::new("the file shrank while it was being read"));
                }
                0 => {
                    buffer.truncate(filled);
                    return Ok(false);
                }
                read => filled += read,
            }
        }
        if let Some(left) = &mut self.left {
            *left -= wanted as u64;
        }
        Ok(wanted == count)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            interrupt::check()?;
            match poll(&mut [PollFd::new(self.file, PollFlags::IN)], Some(&SIGNAL_CHECK)) {
                Ok(0) | Err(Errno::INTR) => continue,
                _ => {}
            }
            match self.file.read(buffer) {
                Ok(read) => {
                    // Ctrl-C also ends the pipe's writer, and that is not the end of the data.
                    interrupt::check()?;
                    self.progress.advance(read);
                    return Ok(read);
                }
                Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
    }
}

fn unreadable(error: io::Error) -> Failure {
    Failure::new(output::describe(&error))
}
