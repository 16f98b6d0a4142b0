//! Splits one row of CSV or TSV into cells.
//!
//! The `csv` crate accepts any quoting, so there a stray quote silently swallows the rows after
//! it. This splitter reports it.

use memchr::{memchr, memchr3};

pub const MAX_COLUMNS: usize = 65_536;

#[derive(Clone, Copy)]
pub struct Dialect {
    /// An ASCII character.
    pub delimiter: u8,
    pub quotes: bool,
    /// Spaces after a delimiter belong to it.
    pub padded: bool,
}

pub fn parse_delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("expected one ASCII character other than a quote, or \"tab\"".into()),
    }
}

/// Why a row could not be split. Offsets count from the start of the row.
#[derive(Debug, PartialEq)]
pub enum Fault {
    /// The row goes on past the text at hand.
    Incomplete,
    UnclosedQuote {
        opened: usize,
    },
    TextAfterQuote {
        opened: usize,
        closed: usize,
    },
    TooManyCells,
}

#[derive(Clone, Default)]
pub struct Cells {
    text: String,
    ends: Vec<usize>,
}

impl Cells {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// A cell past the end of the row is empty.
    pub fn get(&self, index: usize) -> &str {
        let Some(&end) = self.ends.get(index) else {
            return "";
        };
        &self.text[index.checked_sub(1).map_or(0, |before| self.ends[before])..end]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn clear(&mut self) {
        self.text.clear();
        self.ends.clear();
    }

    pub fn push(&mut self, cell: &str) {
        self.text.push_str(cell);
        self.ends.push(self.text.len());
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim_start().is_empty()
    }

    /// How many cells hold something.
    pub fn filled(&self) -> usize {
        self.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// Takes the cells of the row that `input` starts with, and returns its length with its line
    /// end. `ended` says that nothing follows `input`.
    pub fn split(&mut self, input: &str, ended: bool, dialect: Dialect) -> Result<usize, Fault> {
        self.clear();
        let bytes = input.as_bytes();
        let mut at = 0;
        loop {
            if dialect.quotes && bytes.get(at) == Some(&b'"') {
                at = self.take_quoted(input, at, ended, dialect.delimiter)?;
            } else {
                let length = memchr3(dialect.delimiter, b'\n', b'\r', &bytes[at..]);
                let end = length.map_or(bytes.len(), |length| at + length);
                self.text.push_str(&input[at..end]);
                at = end;
            }
            self.ends.push(self.text.len());
            match bytes[at..] {
                [] if ended => return Ok(at),
                [] => return Err(Fault::Incomplete),
                [b'\r', b'\n', ..] => return Ok(at + 2),
                [b'\r' | b'\n', ..] => return Ok(at + 1),
                _ if self.len() == MAX_COLUMNS => return Err(Fault::TooManyCells),
                _ => at += 1,
            }
            while dialect.padded && bytes.get(at) == Some(&b' ') {
                at += 1;
            }
        }
    }

    /// Returns the offset of the delimiter or line end that follows the cell.
    fn take_quoted(
        &mut self,
        input: &str,
        opened: usize,
        ended: bool,
        delimiter: u8,
    ) -> Result<usize, Fault> {
        let bytes = input.as_bytes();
        let mut at = opened + 1;
        loop {
            let length = match memchr(b'"', &bytes[at..]) {
                Some(length) => length,
                None if ended => return Err(Fault::UnclosedQuote { opened }),
                None => return Err(Fault::Incomplete),
            };
            self.text.push_str(&input[at..at + length]);
            at += length + 1;
            if bytes.get(at) != Some(&b'"') {
                break;
            }
            self.text.push('"');
            at += 1;
        }
        let closed = at - 1;
        while delimiter != b' ' && bytes.get(at) == Some(&b' ') {
            at += 1;
        }
        match bytes.get(at) {
            Some(next) if ![delimiter, b'\r', b'\n'].contains(next) => {
                Err(Fault::TextAfterQuote { opened, closed })
            }
            _ => Ok(at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CSV: Dialect = Dialect { delimiter: b',', quotes: true, padded: false };

    #[test]
    fn a_row_cut_anywhere_asks_for_more() {
        let row = "a,\"b,\"\"c\"\"\r\né\" ,5\" disk,\n";
        let mut cells = Cells::default();
        for (cut, _) in row.char_indices() {
            assert_eq!(cells.split(&row[..cut], false, CSV), Err(Fault::Incomplete));
        }
        assert_eq!(cells.split(row, false, CSV), Ok(row.len()));
        assert_eq!(Vec::from_iter(cells.iter()), ["a", "b,\"c\"\r\né", "5\" disk", ""]);
    }

    #[test]
    fn a_row_of_nothing_but_delimiters_is_bounded() {
        let row = ",".repeat(MAX_COLUMNS);
        assert_eq!(Cells::default().split(&row, true, CSV), Err(Fault::TooManyCells));
    }
}
