//! Where a read of one key puts its value: all of it, a part, or only its length.

use crate::Result;
use crate::tree::{Access, Copied, OverflowRef, Value};

/// The longest value for which [`Short`] reads the bytes.
const SHORT: usize = 64 << 10;

pub trait Target {
    /// Which values are worth reading along with their leaf.
    const COPIED: Copied = Copied::InLeafOrShared;

    /// Where the tree puts a short value.
    fn buffer(&mut self) -> &mut Vec<u8>;

    /// Takes a value that is in that buffer.
    fn take_buffered(&mut self) {}

    /// Takes one that is a transaction's own.
    fn take_bytes(&mut self, value: &[u8]);

    /// Whether it reads anything of an overflow value of this length.
    fn wants_overflow(&self, _len: usize) -> bool {
        true
    }

    /// Takes such a value. The caller holds a snapshot that sees it.
    fn take_overflow(&mut self, access: Access<'_>, value: OverflowRef) -> Result<()> {
        access.read_overflow(value, self.buffer())
    }

    /// Takes what a look-up found, and returns its length.
    #[inline]
    fn take(&mut self, access: Access<'_>, value: Value) -> Result<Option<usize>> {
        match value {
            Value::Absent => {
                self.buffer().clear();
                Ok(None)
            }
            Value::Inline => {
                self.take_buffered();
                Ok(Some(self.buffer().len()))
            }
            Value::Overflow(value) if self.wants_overflow(value.len) => {
                self.take_overflow(access, value).map(|()| Some(value.len))
            }
            Value::Overflow(value) => Ok(Some(value.len)),
        }
    }
}

impl Target for Vec<u8> {
    #[inline]
    fn buffer(&mut self) -> &mut Vec<u8> {
        self
    }

    fn take_bytes(&mut self, value: &[u8]) {
        value.clone_into(self);
    }
}

#[derive(Default)]
pub struct Length(Vec<u8>);

impl Target for Length {
    const COPIED: Copied = Copied::InLeaf;

    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }

    fn take_bytes(&mut self, _value: &[u8]) {}

    fn wants_overflow(&self, _len: usize) -> bool {
        false
    }
}

/// All of a value that may be a counter.
#[derive(Default)]
pub struct Number(pub Vec<u8>);

impl Target for Number {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }

    fn take_bytes(&mut self, value: &[u8]) {
        if self.wants_overflow(value.len()) {
            value.clone_into(&mut self.0);
        }
    }

    fn wants_overflow(&self, len: usize) -> bool {
        len <= super::counter::MAX_READ_LEN
    }
}

/// All of a value, unless it is so long that the caller would rather choose where it goes.
pub struct Short<'b>(pub &'b mut Vec<u8>);

impl Target for Short<'_> {
    #[inline]
    fn buffer(&mut self) -> &mut Vec<u8> {
        self.0
    }

    fn take_bytes(&mut self, value: &[u8]) {
        if value.len() <= SHORT { value } else { &[] }.clone_into(self.0);
    }

    fn wants_overflow(&self, len: usize) -> bool {
        len <= SHORT
    }
}

impl Short<'_> {
    /// Leaves the buffer empty unless it holds the value of this length.
    #[inline]
    pub fn finish(self, len: Option<usize>) -> Option<usize> {
        if len.is_some_and(|len| len > SHORT) {
            self.0.clear();
        }
        len
    }
}

/// As much as fits in `out`, from `offset` on.
pub struct Part<'b> {
    offset: usize,
    out: &'b mut [u8],
    buffer: Vec<u8>,
}

impl<'b> Part<'b> {
    pub fn new(offset: usize, out: &'b mut [u8]) -> Self {
        Self { offset, out, buffer: Vec::new() }
    }

    fn count_of(&self, len: usize) -> usize {
        len.saturating_sub(self.offset).min(self.out.len())
    }
}

impl Target for Part<'_> {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }

    fn take_buffered(&mut self) {
        let value = std::mem::take(&mut self.buffer);
        self.take_bytes(&value);
        self.buffer = value;
    }

    fn take_bytes(&mut self, value: &[u8]) {
        let count = self.count_of(value.len());
        self.out[..count].copy_from_slice(&value[self.offset.min(value.len())..][..count]);
    }

    fn wants_overflow(&self, len: usize) -> bool {
        self.count_of(len) > 0
    }

    fn take_overflow(&mut self, access: Access<'_>, value: OverflowRef) -> Result<()> {
        let count = self.count_of(value.len);
        access.read_overflow_part(value, self.offset, &mut self.out[..count])
    }
}
