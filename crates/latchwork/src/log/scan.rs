//! Reading records from the segments.

use std::sync::Arc;

use zerocopy::FromBytes;

use super::Lsn;
use super::record::{HEADER, Kind, RecordHeader};
use super::segments::{RING_SIZES, Segments};

use super::state::LogCore;
use crate::Result;
use crate::disk::{ALIGN, Buffer, File};

const FIRST_READ: usize = 16 << 10;
const LONGEST_READ: usize = 1 << 20;

/// A window on the byte stream that moves forward.
#[derive(Default)]
pub struct Window {
    buffer: Buffer,
    /// The position of the buffer's first byte, and how many bytes from there are good.
    start: Lsn,
    len: usize,
    file: Option<(u64, Arc<File>)>,
}

impl Window {
    /// The `len` bytes at `at`, or fewer where the files end. Nothing from `limit` on is kept, since
    /// it may yet change.
    pub fn bytes(&mut self, segments: &Segments, at: Lsn, len: usize, limit: Lsn) -> Result<&[u8]> {
        if at < self.start || at + len > self.start + self.len {
            self.fill(segments, at, len, limit)?;
        }
        let offset = ((at - self.start) as usize).min(self.len);
        Ok(&self.buffer[offset..self.len.min(offset + len)])
    }

    fn fill(&mut self, segments: &Segments, at: Lsn, len: usize, limit: Lsn) -> Result<()> {
        self.start = at.align_down(ALIGN);
        let available = usize::try_from(limit.0.saturating_sub(self.start.0)).unwrap_or(usize::MAX);
        let ahead = (2 * self.len).clamp(FIRST_READ, LONGEST_READ);
        let wanted = ((at - self.start) as usize + len).max(ahead).min(available).next_multiple_of(ALIGN);
        self.len = 0;
        if self.buffer.len() < wanted {
            self.buffer = Buffer::zeroed(wanted);
        }
        let mut filled = 0;
        while filled < wanted {
            let position = self.start + filled;
            let (number, offset) = segments.locate(position);
            if self.file.as_ref().is_none_or(|(open, _)| *open != number) {
                self.file = segments.open(number)?.map(|file| (number, file));
            }
            let Some((_, file)) = &self.file else { break };
            let part = (wanted - filled).min((segments.size - position.0 % segments.size) as usize);
            let count = file.read_at(&mut self.buffer[filled..filled + part], offset)?;
            filled += count;
            if count < part {
                break;
            }
        }
        self.len = filled.min(available);
        Ok(())
    }

    /// The header at `at`, unchecked.
    pub fn peek(&mut self, segments: &Segments, at: Lsn, limit: Lsn) -> Result<Option<RecordHeader>> {
        Ok(RecordHeader::read_from_bytes(self.bytes(segments, at, HEADER, limit)?).ok())
    }

    /// The intact record at `at`, if there is one that ends by `limit`.
    pub fn record(
        &mut self,
        segments: &Segments,
        identity: u64,
        at: Lsn,
        limit: Lsn,
    ) -> Result<Option<RecordHeader>> {
        let longest = *RING_SIZES.end() as usize / 2;
        let plausible = |header: &RecordHeader| {
            !header.is_blank() && header.len() <= longest && at + header.footprint() <= limit
        };
        let Some(header) = self.peek(segments, at, limit)?.filter(plausible) else { return Ok(None) };
        Ok(RecordHeader::parse(self.bytes(segments, at, header.footprint(), limit)?, identity, at))
    }
}

/// A record of the durable log.
pub struct Record<'a> {
    pub kind: Kind,
    pub start: Lsn,
    pub end: Lsn,
    pub payload: &'a [u8],
}

impl Record<'_> {
    pub fn is_padding(&self) -> bool {
        self.kind == Kind::Padding
    }
}

/// Reads the durable log in order, padding included. Anything but an intact record is damage.
pub struct Scan {
    window: Window,
    pub position: Lsn,
}

impl Scan {
    pub fn from(position: Lsn) -> Self {
        Self { window: Window::default(), position }
    }

    /// The next record that begins before `limit`, which is the end of a durable record.
    pub fn next(&mut self, log: &LogCore, limit: Lsn) -> Result<Option<Record<'_>>> {
        let (segments, start) = (&log.segments, self.position);
        if start >= limit {
            return Ok(None);
        }
        let mut header = self.window.record(segments, log.identity(), start, limit)?;
        if header.is_none() {
            // One bad read proves no damage.
            self.window = Window::default();
            header = self.window.record(segments, log.identity(), start, limit)?;
        }
        let Some((header, kind)) = header.and_then(|header| Some((header, header.kind()?))) else {
            // Read afresh next time: this may have been a passing fault.
            self.window = Window::default();
            return Err(segments.damaged(start, "no intact log record begins here"));
        };
        self.position = start + header.footprint();
        let payload = self.window.bytes(segments, start + HEADER, header.len(), limit)?;
        Ok(Some(Record { kind, start, end: self.position, payload }))
    }
}
