//! The public handles to a file of latches: [`Array`], and [`Shared`] for just one.

use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use super::file::{LatchFile, MOST_ALIGNMENT};
use super::guarded::{Cell, Latch, Plain};
use super::stats::GroupStats;
use crate::disk::format::checksum;
use crate::error::Context;
use crate::shm::WAIT_GROUPS;
use crate::{Error, Result};

/// A slot names a latch by its offset, in 30 bits of 16 bytes each.
const MOST_BYTES: usize = 8 << 30;

/// Latches in a file, each around its own `T`. It dereferences to a slice of [`Latch`].
///
/// A missing file is made, with all data zero. The data stays when the last process has gone,
/// though nothing syncs it. Keep the file under `/dev/shm` for speed.
pub struct Array<T: Plain> {
    file: Arc<LatchFile>,
    latches: Arc<[Latch<T>]>,
    /// Each group's name and length.
    groups: Arc<[(String, usize)]>,
}

impl<T: Plain> Array<T> {
    /// Opens `len` latches, in one group named `main`.
    pub fn open(path: impl AsRef<Path>, len: usize) -> Result<Self> {
        Self::open_groups(path, &[("main", len)])
    }

    /// Opens up to 16 groups of latches, one after the other, each given as its name and length.
    pub fn open_groups(path: impl AsRef<Path>, groups: &[(&str, usize)]) -> Result<Self> {
        const {
            assert!(align_of::<T>() <= MOST_ALIGNMENT, "a latch's data may be aligned to at most 4,096 bytes")
        };
        let path = path.as_ref();
        let path = std::path::absolute(path).during("open", path)?;
        if groups.len() > WAIT_GROUPS {
            let detail = format!("{} groups of latches; the limit is {WAIT_GROUPS}", groups.len());
            return Err(Error::limit(&path, WAIT_GROUPS, detail));
        }
        let stride = size_of::<Cell<T>>();
        let count = groups.iter().fold(0, |count: usize, &(_, len)| count.saturating_add(len));
        if count.saturating_mul(stride) > MOST_BYTES {
            return Err(Error::too_large(&path, "the array", count.saturating_mul(stride), MOST_BYTES));
        }
        let named =
            groups.iter().flat_map(|(name, len)| [name.as_bytes(), &[0], &len.to_le_bytes()].concat());
        let signature = u64::from(checksum(&named.collect::<Vec<_>>())) | (align_of::<T>() as u64) << 32;
        let file = Arc::new(LatchFile::open(path, [size_of::<T>() as u64, count as u64, signature], stride)?);
        let group_of_each =
            groups.iter().enumerate().flat_map(|(group, &(_, len))| std::iter::repeat_n(group as u8, len));
        let latches =
            group_of_each.enumerate().map(|(index, group)| Latch::new(&file, index, group)).collect();
        Ok(Self { file, latches, groups: groups.iter().map(|&(name, len)| (name.into(), len)).collect() })
    }

    /// The latches of the group `name`.
    pub fn group(&self, name: &str) -> Option<&[Latch<T>]> {
        let index = self.groups.iter().position(|group| group.0 == name)?;
        let start = self.groups[..index].iter().map(|group| group.1).sum::<usize>();
        Some(&self.latches[start..][..self.groups[index].1])
    }

    /// The waits of each group.
    pub fn stats(&self) -> Result<Vec<GroupStats>> {
        let region = &self.file.attachment()?.region;
        Ok(self
            .groups
            .iter()
            .enumerate()
            .map(|(index, (name, _))| GroupStats::read(region, index, name))
            .collect())
    }
}

impl<T: Plain> Deref for Array<T> {
    type Target = [Latch<T>];

    #[inline]
    fn deref(&self) -> &[Latch<T>] {
        &self.latches
    }
}

impl<T: Plain> Clone for Array<T> {
    fn clone(&self) -> Self {
        Self { file: self.file.clone(), latches: self.latches.clone(), groups: self.groups.clone() }
    }
}

impl<T: Plain> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("path", &self.file.path).field("len", &self.len()).finish()
    }
}

/// One latch in a file, around a `T`. It dereferences to that [`Latch`]; see [`Array`] for the file.
pub struct Shared<T: Plain>(Array<T>);

impl<T: Plain> Shared<T> {
    /// Opens the latch in the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Array::open(path, 1).map(Self)
    }

    /// The latch's waits.
    pub fn stats(&self) -> Result<GroupStats> {
        Ok(self.0.stats()?.swap_remove(0))
    }
}

impl<T: Plain> Deref for Shared<T> {
    type Target = Latch<T>;

    #[inline]
    fn deref(&self) -> &Latch<T> {
        &self.0[0]
    }
}

impl<T: Plain> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Plain> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shared").field(&self.0.file.path).finish()
    }
}
