//! What a commit did, as a stream of *entries*. The log and the archive both hold this.
//!
//! ```text
//! 1  select        kind u8, the name's length u8, the name     the table of the entries that follow
//! 2  create
//! 3  drop
//! 4  put           key length u16, value length u32, the key, the value
//! 5  put until     a deadline u64, then as a put
//! 6  delete        key length u16, the key
//! 7  expire        the same
//! 8  delete range  two lengths u16, the start, the end. A second length of all ones is no end
//! ```
//!
//! Rules:
//! 1. Tables go by name and keys have no prefix, so the entries mean the same in any database.
//! 2. A commit names each key once. A drop or a range is the only change of its commit.
//! 3. The stream may be cut anywhere, so no reader needs more than one entry in memory.
//! 4. A code is never reused, and an unknown one is refused.

use std::path::Path;

use crate::store::{Kind, MAX_KEY_SIZE, MAX_VALUE_SIZE};
use crate::tree::Deadline;
use crate::{Error, Result};

const SELECT: u8 = 1;
const CREATE: u8 = 2;
const DROP: u8 = 3;
const PUT: u8 = 4;
const PUT_UNTIL: u8 = 5;
const DELETE: u8 = 6;
const EXPIRE: u8 = 7;
const DELETE_RANGE: u8 = 8;
const NO_END: u16 = u16::MAX;
/// By their codes.
const KINDS: [Kind; 4] = [Kind::Table, Kind::Queue, Kind::Cache, Kind::Locks];
/// A decoder keeps a buffer of up to this size from one commit to the next.
const KEPT_BUFFER_SIZE: usize = 8 << 20;

/// Appends some more of one commit's entries. False if none were left. After an error it may be called again.
pub type More<'m> = dyn FnMut(&mut Vec<u8>) -> Result<bool> + 'm;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Entry<'e> {
    Select(Kind, &'e str),
    Create,
    Drop,
    Put { key: &'e [u8], value: &'e [u8], deadline: Deadline },
    Delete(&'e [u8]),
    Expire(&'e [u8]),
    DeleteRange { start: &'e [u8], end: Option<&'e [u8]> },
}

enum Fault {
    Short,
    Unknown,
}

impl<'e> Entry<'e> {
    /// Hands its bytes to `put`, piece by piece.
    #[inline]
    pub fn encode<E>(self, mut put: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let len_of =
            |key: &[u8]| u16::try_from(key.len()).expect("a key's length has been checked").to_le_bytes();
        let mut put_all = |pieces: &[&[u8]]| pieces.iter().try_for_each(|piece| put(piece));
        match self {
            Self::Select(kind, name) => {
                let code = KINDS.iter().position(|&known| known == kind).expect("its kind is recorded");
                put_all(&[&[SELECT, code as u8, name.len() as u8], name.as_bytes()])
            }
            Self::Create => put_all(&[&[CREATE]]),
            Self::Drop => put_all(&[&[DROP]]),
            Self::Put { key, value, deadline } => {
                match deadline {
                    Deadline::NEVER => put_all(&[&[PUT]])?,
                    Deadline(time) => put_all(&[&[PUT_UNTIL], &time.to_le_bytes()])?,
                }
                put_all(&[&len_of(key), &(value.len() as u32).to_le_bytes(), key, value])
            }
            Self::Delete(key) => put_all(&[&[DELETE], &len_of(key), key]),
            Self::Expire(key) => put_all(&[&[EXPIRE], &len_of(key), key]),
            Self::DeleteRange { start, end } => {
                let end_len = end.map_or(NO_END.to_le_bytes(), len_of);
                put_all(&[&[DELETE_RANGE], &len_of(start), &end_len, start, end.unwrap_or_default()])
            }
        }
    }

    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        self.for_each_piece(|piece| out.extend_from_slice(piece));
    }

    #[inline]
    pub fn encoded_len(self) -> usize {
        let mut len = 0;
        self.for_each_piece(|piece| len += piece.len());
        len
    }

    #[inline]
    fn for_each_piece(self, mut visit: impl FnMut(&[u8])) {
        let Ok(()) = self.encode(|piece| {
            visit(piece);
            Ok::<_, std::convert::Infallible>(())
        });
    }

    /// Takes the first entry off `input`.
    #[inline]
    fn parse(input: &mut &'e [u8]) -> Result<Self, Fault> {
        fn array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Fault> {
            let (first, rest) = input.split_first_chunk().ok_or(Fault::Short)?;
            *input = rest;
            Ok(*first)
        }
        fn bytes<'b>(input: &mut &'b [u8], len: impl Into<u64>, limit: usize) -> Result<&'b [u8], Fault> {
            let len = Some(len.into() as usize).filter(|&len| len <= limit).ok_or(Fault::Unknown)?;
            input.split_off(..len).ok_or(Fault::Short)
        }
        let [code] = array(input)?;
        Ok(match code {
            SELECT => {
                let [kind, len] = array(input)?;
                let kind = *KINDS.get(usize::from(kind)).ok_or(Fault::Unknown)?;
                let name = str::from_utf8(bytes(input, len, usize::MAX)?).map_err(|_| Fault::Unknown)?;
                Self::Select(kind, name)
            }
            CREATE => Self::Create,
            DROP => Self::Drop,
            PUT | PUT_UNTIL => {
                let deadline =
                    if code == PUT { Deadline::NEVER } else { Deadline(u64::from_le_bytes(array(input)?)) };
                let (key_len, value_len) =
                    (u16::from_le_bytes(array(input)?), u32::from_le_bytes(array(input)?));
                let key = bytes(input, key_len, MAX_KEY_SIZE)?;
                Self::Put { key, value: bytes(input, value_len, MAX_VALUE_SIZE)?, deadline }
            }
            DELETE | EXPIRE => {
                let len = u16::from_le_bytes(array(input)?);
                let key = bytes(input, len, MAX_KEY_SIZE)?;
                if code == DELETE { Self::Delete(key) } else { Self::Expire(key) }
            }
            DELETE_RANGE => {
                let [start_len, end_len] = [array(input)?, array(input)?].map(u16::from_le_bytes);
                let start = bytes(input, start_len, usize::MAX)?;
                let end = (end_len != NO_END).then(|| bytes(input, end_len, usize::MAX)).transpose()?;
                Self::DeleteRange { start, end }
            }
            _ => return Err(Fault::Unknown),
        })
    }
}

/// Reads the entries of one commit after another.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// How much of the buffer has been given out.
    at: usize,
}

impl Decoder {
    /// Forgets the rest of a commit.
    pub fn reset(&mut self) {
        self.at = 0;
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BUFFER_SIZE);
    }

    /// `None` at the end of the commit. `path` is for errors.
    #[inline]
    pub fn next(&mut self, path: &Path, more: &mut More<'_>) -> Result<Option<Entry<'_>>> {
        while let Err(fault) = Entry::parse(&mut &self.buffer[self.at..]) {
            if matches!(fault, Fault::Unknown) {
                return Err(malformed(path));
            }
            self.buffer.drain(..std::mem::take(&mut self.at));
            if !more(&mut self.buffer)? {
                return if self.buffer.is_empty() { Ok(None) } else { Err(malformed(path)) };
            }
        }
        let mut rest = &self.buffer[self.at..];
        let entry = Entry::parse(&mut rest).ok();
        self.at = self.buffer.len() - rest.len();
        Ok(entry)
    }
}

/// Checksums rule out damage, so a later release is the likely cause.
#[cold]
pub fn malformed(path: &Path) -> Error {
    Error::refused(path, "the history holds a change that this release cannot read; upgrade latchwork")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeds::for_each_seed;

    const SAMPLES: [Entry<'static>; 9] = [
        Entry::Select(Kind::Cache, "pages"),
        Entry::Create,
        Entry::Drop,
        Entry::Put { key: b"", value: b"", deadline: Deadline::NEVER },
        Entry::Put { key: b"key", value: &[7; 300], deadline: Deadline(5) },
        Entry::Delete(b"key"),
        Entry::Expire(b"other"),
        Entry::DeleteRange { start: b"a", end: None },
        Entry::DeleteRange { start: b"", end: Some(b"") },
    ];

    /// What `bytes` hold, if they come in pieces of `size`.
    fn decoded(bytes: &[u8], size: usize) -> Result<Vec<String>> {
        let (mut pieces, mut decoder, mut all) = (bytes.chunks(size), Decoder::default(), Vec::new());
        let mut more = |out: &mut Vec<u8>| Ok(pieces.next().map(|piece| out.extend(piece)).is_some());
        while let Some(entry) = decoder.next(Path::new("db"), &mut more)? {
            all.push(format!("{entry:?}"));
        }
        Ok(all)
    }

    #[test]
    fn entries_read_back_however_they_are_cut() {
        for_each_seed(200, |rng| {
            let entries: Vec<_> = (0..rng.usize(..20)).map(|_| SAMPLES[rng.usize(..SAMPLES.len())]).collect();
            let mut bytes = Vec::new();
            entries.iter().for_each(|entry| entry.append_to(&mut bytes));
            assert_eq!(bytes.len(), entries.iter().map(|entry| entry.encoded_len()).sum::<usize>());
            let expected: Vec<_> = entries.iter().map(|entry| format!("{entry:?}")).collect();
            assert_eq!(decoded(&bytes, rng.usize(1..400)).unwrap(), expected);
        });
    }

    #[test]
    fn an_entry_that_is_unknown_or_cut_short_is_refused() {
        for entry in SAMPLES {
            let mut bytes = Vec::new();
            entry.append_to(&mut bytes);
            assert!((1..bytes.len()).all(|len| decoded(&bytes[..len], 3).is_err()));
        }
        for unknown in [&[0][..], &[9], &[SELECT, 4, 0], &[SELECT, 0, 1, 0xff], &[DELETE, 0xff, 0xff]] {
            assert!(decoded(unknown, 3).is_err());
        }
    }
}
