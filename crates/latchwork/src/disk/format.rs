//! What all file formats share: the checksum, and the sector that opens each file.
//!
//! ```text
//! 0   magic     16 bytes   which kind of file this is
//! 16  version   u32        of that kind's format
//! 20  checksum  u32        CRC-32C of the sector, with this field as zero
//! 24  fields    488 bytes  the kind's own, padded with zeros
//! ```
//!
//! A header that has [`Features`] has a version one higher while any of them is in use, so that a
//! release which knows nothing of features refuses the file.
//!
//! It is one sector, so rewriting it in place is atomic. All numbers are little-endian.

use std::path::Path;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ALIGN, Buffer, File};
use crate::error::Context;
use crate::os::files;
use crate::{Error, Result};

pub const SECTOR: usize = 512;
const FIELDS: usize = 24;

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("latchwork runs on 64-bit little-endian Linux");

/// CRC-32C.
#[inline]
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC-32C of two runs of bytes, as if one followed the other.
pub fn checksum_of_both(first: &[u8], second: &[u8]) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    digest.update(first);
    digest.update(second);
    digest.finalize() as u32
}

/// Binds the checksum of some contents to the place where they belong.
#[inline]
pub fn checksum_at(contents: u32, place: [u64; 3]) -> u32 {
    // Multiplying spreads each word over all 64 bits. A second CRC would cost as much as the first
    // does for a small record.
    let mix = |state: u64, word: u64| (state.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    contents ^ (place.into_iter().fold(1, mix) >> 32) as u32
}

/// What a program must know to use a file, one bit for each feature. A bit is never used for another.
#[derive(Clone, Copy, PartialEq, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Features {
    /// Without these, a program would misread the file.
    pub to_read: u64,
    /// Without these, it can read the file, but would spoil it by writing.
    pub to_write: u64,
}

impl Features {
    /// No feature.
    pub const NONE: Self = Self { to_read: 0, to_write: 0 };

    /// The features of either.
    pub const fn with(self, other: Self) -> Self {
        Self { to_read: self.to_read | other.to_read, to_write: self.to_write | other.to_write }
    }

    /// Those that are not among `other`.
    pub fn without(self, other: Self) -> Self {
        Self { to_read: self.to_read & !other.to_read, to_write: self.to_write & !other.to_write }
    }

    /// Refuses the file at `path`, which uses these, unless a program that knows `known` may read it.
    pub fn expect_readable(self, known: Self, path: &Path) -> Result<()> {
        refuse_unknown(self.without(known).to_read, "read it; upgrade latchwork", path)
    }

    /// Likewise, unless it may write it.
    pub fn expect_writable(self, known: Self, path: &Path) -> Result<()> {
        self.expect_readable(known, path)?;
        refuse_unknown(
            self.without(known).to_write,
            "write or copy it; upgrade latchwork, or only read it",
            path,
        )
    }
}

fn refuse_unknown(bits: u64, need: &str, path: &Path) -> Result<()> {
    if bits == 0 {
        return Ok(());
    }
    let library = env!("CARGO_PKG_VERSION");
    Err(Error::refused(
        path,
        format!("uses features ({bits:#x}) that latchwork {library} would need to know to {need}"),
    ))
}

/// The fields of one kind of file's first sector.
pub trait Header: Sized + FromBytes + IntoBytes + Immutable {
    const MAGIC: &'static [u8; 16];
    const VERSION: u32;

    fn features(&self) -> Features {
        Features::NONE
    }

    fn version(&self) -> u32 {
        Self::VERSION + u32::from(self.features() != Features::NONE)
    }

    fn encode(&self) -> [u8; SECTOR] {
        let mut sector = [0; SECTOR];
        sector[..16].copy_from_slice(Self::MAGIC);
        sector[16..20].copy_from_slice(&self.version().to_le_bytes());
        sector[FIELDS..][..size_of::<Self>()].copy_from_slice(self.as_bytes());
        let sum = checksum(&sector);
        sector[20..FIELDS].copy_from_slice(&sum.to_le_bytes());
        sector
    }

    fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        let Some(mut sector) = bytes.first_chunk::<SECTOR>().copied() else {
            return Err(Error::damaged(path, bytes.len() as u64, "the file ends within its header"));
        };
        if !sector.starts_with(Self::MAGIC) {
            return Err(Error::damaged(path, 0, "the header is not that of this kind of file"));
        }
        let (version, stored) = (read::<u32>(&sector, 16), read::<u32>(&sector, 20));
        sector[20..FIELDS].fill(0);
        if checksum(&sector) != stored {
            return Err(Error::damaged(path, 0, "the header fails its checksum"));
        }
        let header: Self = read(&sector, FIELDS);
        if version != header.version() {
            let (library, known) = (env!("CARGO_PKG_VERSION"), header.version());
            let reason = format!(
                "has format version {version}, but latchwork {library} reads version {known}; upgrade latchwork"
            );
            return Err(Error::refused(path, reason));
        }
        Ok(header)
    }

    fn load(file: &File) -> Result<Self> {
        let mut buffer = Buffer::zeroed(ALIGN);
        read_again_if_damaged(|| {
            let count = file.read_at(&mut buffer, 0)?;
            Self::decode(&buffer[..count], file.path())
        })
    }

    /// [`load`](Self::load), at any offset of a file that need not outlive a power cut.
    fn read_at(file: &std::fs::File, offset: u64, path: &Path) -> Result<Self> {
        let mut sector = [0; SECTOR];
        read_again_if_damaged(|| {
            let count = files::read_at(file, &mut sector, offset, 1).during("read", path)?;
            Self::decode(&sector[..count], path)
        })
    }
}

/// One bad read proves no damage: another process may have been writing, or the fault may pass.
pub fn read_again_if_damaged<T>(mut read: impl FnMut() -> Result<T>) -> Result<T> {
    match read() {
        Err(Error::Damaged { .. }) => read(),
        other => other,
    }
}

/// The value at `offset`, or zero if the bytes end first.
#[inline]
pub fn read<T: FromBytes>(bytes: &[u8], offset: usize) -> T {
    let value = bytes.get(offset..).and_then(|rest| T::read_from_prefix(rest).ok());
    value.map_or_else(T::new_zeroed, |(value, _)| value)
}

/// Stores `value` at `offset`, which the caller has checked.
#[inline]
pub fn write<T: IntoBytes + Immutable>(bytes: &mut [u8], offset: usize, value: T) {
    bytes[offset..offset + size_of::<T>()].copy_from_slice(value.as_bytes());
}
