//! Reads a dump, and refuses one that is cut short or that would lose data on the way in.

use std::collections::BTreeSet;

use latchwork::{MAX_KEY_SIZE, MAX_VALUE_SIZE};

use super::order::{Keep, Order};
use super::{Form, lmdb};
use crate::database::check_table_name;
use crate::failure::{Failure, Result};
use crate::input::source::Bytes;
use crate::{escape, units};

const CHUNK: usize = 256 << 10;
const MAX_HEADER_LINE: usize = 4096;

pub struct Section {
    pub line: u64,
    pub table: Option<String>,
    form: Form,
    from_lmdb: bool,
    order: Option<Order>,
}

pub struct Entry<'a> {
    pub line: u64,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

pub struct Reader<'a> {
    lines: Lines<'a>,
    keep: Option<Keep>,
    key: Vec<u8>,
    previous_key: Option<Vec<u8>>,
    value: Vec<u8>,
    /// The first line on which `mdb_dump -p` wrote `\\`, which old versions mean as two bytes.
    pub doubtful_line: Option<u64>,
    /// The named databases whose records in LMDB's unnamed one were passed over.
    pub lmdb_databases: BTreeSet<Vec<u8>>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: Bytes<'a>, keep: Option<Keep>) -> Self {
        let lines = Lines { bytes, buffer: Vec::new(), at: 0, ended: false, line: 0 };
        Self {
            lines,
            keep,
            key: Vec::new(),
            previous_key: None,
            value: Vec::new(),
            doubtful_line: None,
            lmdb_databases: BTreeSet::new(),
        }
    }

    pub fn next_section(&mut self) -> Result<Option<Section>> {
        let first = loop {
            match self.lines.text_line()? {
                None => return Ok(None),
                Some(line) if line.is_empty() => {}
                Some(line) => break line,
            }
        };
        match first.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&first) {
            b"VERSION=2" | b"VERSION=3" => {}
            other if other.starts_with(b"VERSION=") => {
                return Err(self
                    .lines
                    .fault(format!("{} is not supported; expected VERSION=3", escape::quoted(other))));
            }
            _ => {
                let cause = "expected VERSION=3, which starts a dump; for CSV or JSON, use latchwork load";
                return Err(self.lines.fault(cause));
            }
        }
        self.previous_key = None;
        self.header().map(Some)
    }

    fn header(&mut self) -> Result<Section> {
        let mut section =
            Section { line: self.lines.line, table: None, form: Form::Hex, from_lmdb: false, order: None };
        let (mut name, mut has_keys) = (None, None);
        loop {
            let line = self.lines.text_line()?.ok_or_else(|| self.lines.cut_short("HEADER=END"))?;
            let unsupported = |known| format!("{} is not supported; expected {known}", escape::quoted(&line));
            let Some(equals) = memchr::memchr(b'=', &line) else {
                return Err(self.lines.fault("expected a setting or HEADER=END"));
            };
            match (&line[..equals], &line[equals + 1..]) {
                (b"HEADER", b"END") => break,
                (b"format", b"bytevalue") => section.form = Form::Hex,
                (b"format", b"print") => section.form = Form::Printable,
                (b"type", b"btree" | b"hash") => {}
                (b"type", b"recno" | b"queue") => section.order = Some(Order::RecordNumber),
                (b"format", _) => return Err(self.lines.fault(unsupported("bytevalue or print"))),
                (b"type", _) => return Err(self.lines.fault(unsupported("btree, hash, recno or queue"))),
                (b"keys", value) => has_keys = Some(value != b"0"),
                (b"integerkey" | b"reversekey", b"0") => {}
                // LMDB heeds `reversekey` first, where a database has both.
                (b"reversekey", _) => section.order = Some(Order::Reverse),
                (b"integerkey", _) => section.order = section.order.or(Some(Order::Integer)),
                (b"database" | b"subdatabase", value) => name = Some(value.to_vec()),
                // Only `mdb_dump` writes this.
                (b"maxreaders", _) => section.from_lmdb = true,
                // The rest tune the other store's files, or concern a key's several values, which
                // are refused where they occur.
                _ => {}
            }
        }
        let at_start = |cause: &str| Failure::at_line(section.line, cause);
        if !has_keys.unwrap_or(section.order != Some(Order::RecordNumber)) {
            return Err(at_start("these records have no keys; dump them with db_dump -k"));
        }
        if let Some(order) = section.order {
            order.check_choice(self.keep).map_err(|cause| at_start(&cause))?;
        }
        if let Some(mut name) = name {
            if !section.from_lmdb {
                let mut decoded = Vec::new();
                if Decoder::new(Form::Printable, false).feed(&name, &mut decoded) == Some(name.len()) {
                    name = decoded;
                }
            }
            section.table = Some(check_table_name(name).map_err(|cause| at_start(&cause))?);
        }
        Ok(section)
    }

    pub fn next_entry(&mut self, section: &Section) -> Result<Option<Entry<'_>>> {
        let is_lmdb_root = section.from_lmdb && section.table.is_none();
        let line = loop {
            match self.read_pair(section)? {
                None => return Ok(None),
                Some(_) if is_lmdb_root && lmdb::is_database_record(&self.key, &self.value) => {
                    self.lmdb_databases.insert(self.key.clone());
                }
                Some(line) => break line,
            }
        };
        if let Some(order) = section.order {
            let ordered = order.apply(self.keep, &mut self.key, self.previous_key.as_deref());
            ordered.map_err(|cause| Failure::at_line(line, cause))?;
        }
        if self.previous_key.as_ref() == Some(&self.key) {
            let key = escape::quoted(&self.key);
            let cause = format!(
                "key {key} has several values, and a table holds one for each key; make the keys unique first"
            );
            return Err(Failure::at_line(line, cause));
        }
        self.previous_key.get_or_insert_default().clone_from(&self.key);
        Ok(Some(Entry { line, key: &self.key, value: &self.value }))
    }

    /// Decodes the next key and value, and returns the key's line.
    fn read_pair(&mut self, section: &Section) -> Result<Option<u64>> {
        let mut decoder = Decoder::new(section.form, section.from_lmdb);
        if !self.lines.data_line(&mut decoder, &mut self.key, "key", MAX_KEY_SIZE)? {
            return match self.lines.text_line()? {
                Some(line) if line == b"DATA=END" => Ok(None),
                Some(_) => Err(self.lines.fault("expected a space and a key, or DATA=END")),
                None => Err(self.lines.cut_short("DATA=END")),
            };
        }
        let line = self.lines.line;
        if !self.lines.data_line(&mut decoder, &mut self.value, "value", MAX_VALUE_SIZE)? {
            return Err(self.lines.fault("this key has no value; the dump may have been cut short"));
        }
        if decoder.doubtful {
            self.doubtful_line.get_or_insert(line);
        }
        Ok(Some(line))
    }
}

/// The input, a line at a time. A data line is decoded as it comes, and never held whole.
struct Lines<'a> {
    bytes: Bytes<'a>,
    buffer: Vec<u8>,
    at: usize,
    ended: bool,
    /// The last line that was begun.
    line: u64,
}

impl Lines<'_> {
    fn rest(&self) -> &[u8] {
        &self.buffer[self.at..]
    }

    /// Reads on until `count` bytes are at hand, or there are no more.
    fn fill(&mut self, count: usize) -> Result<()> {
        if self.rest().len() < count && !self.ended {
            self.buffer.drain(..self.at);
            self.at = 0;
            self.ended = !self.bytes.append_to(&mut self.buffer, CHUNK)?;
        }
        Ok(())
    }

    /// The next line, or the start of it if it is longer than any setting.
    fn text_line(&mut self) -> Result<Option<Vec<u8>>> {
        self.fill(MAX_HEADER_LINE)?;
        let rest = &self.rest()[..self.rest().len().min(MAX_HEADER_LINE)];
        let Some(line) = rest.split_inclusive(|&byte| byte == b'\n').next() else {
            return Ok(None);
        };
        let text = line.strip_suffix(b"\n").unwrap_or(line);
        let text = text.strip_suffix(b"\r").unwrap_or(text).to_vec();
        self.at += line.len();
        self.line += 1;
        Ok(Some(text))
    }

    /// Decodes the next line into `out`, if it is a data line.
    fn data_line(
        &mut self,
        decoder: &mut Decoder,
        out: &mut Vec<u8>,
        what: &str,
        limit: usize,
    ) -> Result<bool> {
        self.fill(1)?;
        if self.rest().first() != Some(&b' ') {
            return Ok(false);
        }
        self.at += 1;
        self.line += 1;
        out.clear();
        loop {
            // Enough for the longest escape and a line end.
            self.fill(8)?;
            let end = memchr::memchr(b'\n', self.rest());
            if end.is_none() && self.ended {
                return Err(self.cut_short("DATA=END"));
            }
            let part = &self.rest()[..end.unwrap_or(self.rest().len())];
            let part = part.strip_suffix(b"\r").unwrap_or(part);
            let used = decoder.feed(part, out).filter(|&used| end.is_none() || used == part.len());
            let used = used.ok_or_else(|| self.fault(decoder.complaint()))?;
            if out.len() > limit {
                let limit = units::grouped(limit);
                return Err(self.fault(format!("this {what} is longer than the limit of {limit} bytes")));
            }
            self.at += end.map_or(used, |end| end + 1);
            if end.is_some() {
                return Ok(true);
            }
        }
    }

    fn fault(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::at_line(self.line, cause)
    }

    fn cut_short(&self, marker: &str) -> Failure {
        self.fault(format!("the dump ends before {marker}, so it has been cut short"))
    }
}

struct Decoder {
    form: Form,
    from_lmdb: bool,
    doubtful: bool,
}

impl Decoder {
    fn new(form: Form, from_lmdb: bool) -> Self {
        Self { form, from_lmdb, doubtful: false }
    }

    /// Decodes all but an unfinished byte at the end, and returns how much of `text` that took.
    fn feed(&mut self, text: &[u8], out: &mut Vec<u8>) -> Option<usize> {
        if self.form == Form::Hex {
            out.reserve(text.len() / 2);
            for pair in text.chunks_exact(2) {
                out.push(escape::unhex(pair[0], pair[1])?);
            }
            return Some(text.len() & !1);
        }
        let mut at = 0;
        loop {
            let plain = memchr::memchr(b'\\', &text[at..]).unwrap_or(text.len() - at);
            out.extend_from_slice(&text[at..at + plain]);
            at += plain;
            match text[at..] {
                [_, b'\\', ..] => {
                    self.doubtful |= self.from_lmdb;
                    out.push(b'\\');
                    at += 2;
                }
                [_, high, low, ..] => {
                    let byte = escape::unhex(high, low)?;
                    // `mdb_dump` escapes nothing printable and uses no capitals, so such an
                    // escape is really a bare backslash.
                    let is_bare = matches!(byte, b' '..=b'~') || [high, low] != escape::hex_digits(byte);
                    if self.from_lmdb && is_bare {
                        return None;
                    }
                    out.push(byte);
                    at += 3;
                }
                _ => return Some(at),
            }
        }
    }

    fn complaint(&self) -> &'static str {
        match self.form {
            Form::Hex => "expected pairs of hexadecimal digits",
            Form::Printable if self.from_lmdb => {
                "this version of mdb_dump -p does not escape backslashes, so its output is \
                 ambiguous; dump again without -p"
            }
            Form::Printable => "a backslash must be followed by another, or by two hexadecimal digits",
        }
    }
}
