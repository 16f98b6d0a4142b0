//! Taking fields off the front of a record's bytes. Each call gives `None` if the bytes end first.
//!
//! It touches only the bytes that it is given.

use zerocopy::FromBytes;

#[derive(Clone, Copy, Default)]
pub struct Input<'a> {
    rest: &'a [u8],
}

impl<'a> Input<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    pub fn take<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.rest).ok()?;
        self.rest = rest;
        Some(value)
    }

    /// An index, a count or a length, which a record holds as a u16.
    #[inline]
    pub fn number(&mut self) -> Option<usize> {
        self.take::<u16>().map(usize::from)
    }

    #[inline]
    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    /// A length, and then that many bytes.
    #[inline]
    pub fn counted_bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.bytes(len)
    }
}
