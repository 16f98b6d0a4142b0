//! Borrows the terminal's screen and keyboard, and gives them back as they were.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

use crate::failure::{Failure, Result};
use crate::output;

/// The alternate screen, with no cursor and no wrapping of long lines.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

pub enum Event {
    Quit,
    Suspend,
}

pub struct Terminal {
    /// The keyboard's settings as we found them, if standard input is one.
    keyboard: Option<Termios>,
    shown: (Vec<String>, (usize, usize)),
}

impl Terminal {
    pub fn enter() -> Result<Self> {
        if !stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
            return Err(Failure::new("top needs a terminal; in a script, use latchwork stat --json"));
        }
        let keyboard = termios::tcgetattr(stdin()).ok();
        if let Some(mut raw) = keyboard.clone() {
            raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
            raw.special_codes[SpecialCodeIndex::VMIN] = 1;
            raw.special_codes[SpecialCodeIndex::VTIME] = 0;
            // If this fails, keys need Enter after them, and Ctrl-C comes as a signal.
            _ = termios::tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
        let terminal = Self { keyboard, shown: Default::default() };
        output::print(ENTER)?;
        Ok(terminal)
    }

    /// Columns and rows.
    pub fn size(&self) -> (usize, usize) {
        match termios::tcgetwinsize(stdout()) {
            Ok(size) if size.ws_col > 0 && size.ws_row > 0 => (size.ws_col.into(), size.ws_row.into()),
            _ => (80, 24),
        }
    }

    pub fn show(&mut self, lines: Vec<String>) -> Result<()> {
        let frame = (lines, self.size());
        if frame == self.shown {
            return Ok(());
        }
        let (lines, (_, rows)) = &frame;
        let draw = |row: usize| {
            let line = lines.get(row).map_or("", String::as_str);
            format!("\x1b[{};1H\x1b[2K{line}", row + 1)
        };
        output::print(String::from_iter((0..*rows).map(draw)))?;
        self.shown = frame;
        Ok(())
    }

    /// Waits for a key, a signal, or `time`.
    pub fn wait(&self, time: Duration) -> Option<Event> {
        if self.keyboard.is_none() {
            std::thread::sleep(time);
            return None;
        }
        let (stdin, time) = (stdin(), Timespec::try_from(time).ok()?);
        if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&time)) != Ok(1) {
            return None;
        }
        let mut keys = [0; 32];
        // A keyboard that cannot be read has been hung up.
        let count = rustix::io::read(&stdin, &mut keys).unwrap_or(0);
        match keys[..count] {
            // Nothing, Escape alone, q, Ctrl-C or Ctrl-D.
            [] | [0x1b] | [b'q' | b'Q' | 0x03 | 0x04, ..] => Some(Event::Quit),
            [0x1a, ..] => Some(Event::Suspend),
            _ => None,
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // Not through `output`, which writes nothing once a signal has come.
        _ = stdout().write_all(LEAVE.as_bytes()).and_then(|()| stdout().flush());
        if let Some(settings) = &self.keyboard {
            _ = termios::tcsetattr(stdin(), OptionalActions::Now, settings);
        }
    }
}
