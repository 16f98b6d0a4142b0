//! What all file formats share: the checksum, and the sector that opens each file.
//!
//! ```text
//! 0   magic     16 bytes   which kind of file this is
//! 16  version   u32        of that kind's format
//! 20  checksum  u32        CRC-32C of the sector, with this field as zero
//! 24  fields    488 bytes  the kind's own, padded with zeros
//! ```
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

/// Binds the checksum of some contents to the place where they belong.
#[inline]
pub fn checksum_at(contents: u32, place: [u64; 3]) -> u32 {
    // Multiplying spreads each word over all 64 bits. A second CRC would cost as much as the first
    // does for a small record.
    let mix = |state: u64, word: u64| (state.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    contents ^ (place.into_iter().fold(1, mix) >> 32) as u32
}

/// The fields of one kind of file's first sector.
pub trait Header: Sized + FromBytes + IntoBytes + Immutable {
    const MAGIC: &'static [u8; 16];
    const VERSION: u32;

    fn encode(&self) -> [u8; SECTOR] {
        let mut sector = [0; SECTOR];
        sector[..16].copy_from_slice(Self::MAGIC);
        sector[16..20].copy_from_slice(&Self::VERSION.to_le_bytes());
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
        if version != Self::VERSION {
            let (library, known) = (env!("CARGO_PKG_VERSION"), Self::VERSION);
            let reason = format!(
                "has format version {version}, but latchwork {library} reads version {known}; upgrade latchwork"
            );
            return Err(Error::refused(path, reason));
        }
        Ok(read(&sector, FIELDS))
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
