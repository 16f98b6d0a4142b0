//! A window of decoded text that moves through the input and knows its line number.

use encoding_rs::{Decoder, DecoderResult, Encoding, WINDOWS_1252};

use super::encoding;
use super::source::Bytes;
use crate::failure::{Failure, Result};
use crate::units;

const CHUNK: usize = 256 << 10;
/// How much text the format and the header are found from.
const SAMPLE: usize = 1 << 20;
/// Bytes held back from each chunk, so that a guess never rests on half a character.
const LOOKAHEAD: usize = 4 << 10;

enum State {
    More,
    Ended,
    /// What follows the window cannot be decoded. This is reported only once the reader gets
    /// there, so that faults come in the file's order.
    Undecodable(String),
}

pub struct Text<'a> {
    bytes: Bytes<'a>,
    undecoded: Vec<u8>,
    bytes_ended: bool,
    /// None while all has been ASCII, which leaves the encoding open.
    decoder: Option<Decoder>,
    /// Neither a flag nor a byte-order mark gave the encoding.
    guessed: bool,
    state: State,
    window: String,
    consumed: usize,
    line: u64,
    after_return: bool,
    max_row_size: usize,
}

impl<'a> Text<'a> {
    pub fn new(mut bytes: Bytes<'a>, given: Option<&'static Encoding>, max_row_size: usize) -> Result<Self> {
        let mut start = Vec::new();
        let bytes_ended = !bytes.append_to(&mut start, LOOKAHEAD)?;
        if let Some(what) = encoding::recognise_foreign(&start) {
            return Err(Failure::new(what));
        }
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        let known = marked.or(given).or_else(|| encoding::unmarked_utf16(&start));
        Ok(Self {
            bytes,
            undecoded: start,
            bytes_ended,
            decoder: known.map(Encoding::new_decoder_with_bom_removal),
            guessed: known.is_none(),
            state: State::More,
            window: String::new(),
            consumed: 0,
            line: 1,
            after_return: false,
            max_row_size,
        })
    }

    /// The text that is decoded and not yet consumed.
    pub fn rest(&self) -> &str {
        &self.window[self.consumed..]
    }

    /// The line on which [`Text::rest`] starts.
    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn line_at(&self, offset: usize) -> u64 {
        self.line + count_lines(&self.rest().as_bytes()[..offset], self.after_return)
    }

    /// Whether the input ends where [`Text::rest`] does.
    pub fn ended(&self) -> bool {
        matches!(self.state, State::Ended)
    }

    pub fn consume(&mut self, length: usize) {
        if length > 0 {
            self.line = self.line_at(length);
            self.after_return = self.rest().as_bytes()[length - 1] == b'\r';
            self.consumed += length;
        }
    }

    pub fn skip_lines(&mut self, count: u64) -> Result<()> {
        let target = self.line.saturating_add(count);
        while self.line < target {
            match self.rest().find(['\r', '\n']) {
                Some(at) => self.consume(at + 1),
                None => {
                    self.consume(self.rest().len());
                    if self.ended() {
                        break;
                    }
                    self.extend()?;
                }
            }
        }
        Ok(())
    }

    /// Widens the window enough to judge the file by.
    pub fn sample(&mut self) -> Result<&str> {
        while self.rest().len() < SAMPLE && matches!(self.state, State::More) {
            self.decode_chunk()?;
        }
        Ok(self.rest())
    }

    /// Fails if the window stops short because of bytes that cannot be decoded.
    pub fn check_decodable(&self) -> Result<()> {
        match &self.state {
            State::Undecodable(why) => Err(Failure::at_line(self.line_at(self.rest().len()), why)),
            _ => Ok(()),
        }
    }

    /// Widens the window for a row that runs past it. It doubles, so that parsing the row again
    /// each time takes linear time in all.
    pub fn extend(&mut self) -> Result<()> {
        self.check_decodable()?;
        let had = self.rest().len();
        let target = (2 * had).min(self.max_row_size).max(had) + 1;
        while self.rest().len() < target && matches!(self.state, State::More) {
            self.decode_chunk()?;
        }
        Ok(())
    }

    /// Refuses a row of `length` bytes if that is too long. `suspect` is the likely reason.
    pub fn check_row_size(&self, length: usize, suspect: &str) -> Result<()> {
        if length <= self.max_row_size {
            return Ok(());
        }
        let limit = units::size(self.max_row_size as u64);
        let cause = format!("this row runs past the limit of {limit}; {suspect}, or raise --max-row-size");
        Err(Failure::at_line(self.line, cause))
    }

    pub fn note(&self) -> Option<String> {
        let note = "not UTF-8, so read as Windows-1252; --encoding names another encoding";
        self.guessed_windows_1252().then(|| note.into())
    }

    fn guessed_windows_1252(&self) -> bool {
        self.guessed && self.decoder.as_ref().is_some_and(|d| d.encoding() == WINDOWS_1252)
    }

    fn decode_chunk(&mut self) -> Result<()> {
        self.window.drain(..self.consumed);
        self.consumed = 0;
        if !self.bytes_ended {
            self.bytes_ended = !self.bytes.append_to(&mut self.undecoded, CHUNK)?;
        }
        let mut length = self.undecoded.len() - if self.bytes_ended { 0 } else { LOOKAHEAD };
        if self.bytes_ended {
            self.state = State::Ended;
        }
        if self.decoder.is_none() && !self.undecoded[..length].is_ascii() {
            let encoding = encoding::guess(&self.undecoded, self.bytes_ended);
            self.decoder = Some(encoding.new_decoder_without_bom_handling());
        }
        if self.guessed_windows_1252()
            && let Some(at) = encoding::contradicts_windows_1252(&self.undecoded)
            && at < length
        {
            length = at;
            let why = "earlier lines are Windows-1252 and this one is not; save the file in one \
                       encoding, or name it with --encoding";
            self.state = State::Undecodable(why.into());
        }
        self.decode(length);
        self.undecoded.drain(..length);
        Ok(())
    }

    fn decode(&mut self, length: usize) {
        let bytes = &self.undecoded[..length];
        let Some(decoder) = &mut self.decoder else {
            return self.window.push_str(&String::from_utf8_lossy(bytes));
        };
        let room = decoder.max_utf8_buffer_length_without_replacement(length);
        self.window.reserve(room.expect("a chunk is far too short to overflow"));
        let (result, _) =
            decoder.decode_to_string_without_replacement(bytes, &mut self.window, self.bytes_ended);
        if let DecoderResult::Malformed(..) = result {
            let name = decoder.encoding().name();
            self.state = State::Undecodable(if self.guessed {
                format!(
                    "this is not {name}, and the file is not all Windows-1252; name its encoding \
                     with --encoding, or save it as UTF-8"
                )
            } else {
                format!("this is not valid {name}; repair the file, or check --encoding")
            });
        }
    }
}

/// Counts line ends of all three kinds. `after_return` says that a CR came just before.
pub fn count_lines(bytes: &[u8], after_return: bool) -> u64 {
    let ends_line = |&at: &usize| {
        let follows_return = at.checked_sub(1).map_or(after_return, |i| bytes[i] == b'\r');
        bytes[at] == b'\r' || !follows_return
    };
    memchr::memchr2_iter(b'\r', b'\n', bytes).filter(ends_line).count() as u64
}
