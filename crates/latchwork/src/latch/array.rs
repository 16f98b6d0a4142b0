//! Files of latches.
//!
//! After the region's own parts, the file holds one cell for each latch, at multiples of 64 bytes:
//! the latch (16 bytes), its progress value (8), and the data. The region's shape records the size
//! of the data, the count, and a checksum of the groups, so that every opener agrees on them.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::GroupStats;
use super::guarded::{Cell, Latch, Plain};
use crate::disk::format::checksum;
use crate::error::Context;
use crate::os::fork::PerProcess;
use crate::shm::{
    Bytes, Contents, DEFAULT_MAX_CLIENTS, Layout, Offset, OpenLock, Region, RegionShape, SalvageNote,
    Sharing, WAIT_GROUPS, WaitLimits,
};
use crate::{Error, Result};

/// A slot names a latch by its offset, in 30 bits of 16 bytes each.
const MOST_BYTES: usize = 8 << 30;

/// One process's mapping of a file of latches.
pub(super) struct Attachment {
    pub region: Arc<Region>,
    pub cells: Bytes,
}

/// A file of latches, as every handle to it knows it.
pub(super) struct Source {
    path: PathBuf,
    shape: RegionShape,
    stride: usize,
    attachment: PerProcess<Attachment>,
}

impl Source {
    #[inline(always)]
    pub fn attached(&self) -> Option<&Attachment> {
        self.attachment.current()
    }

    #[inline(always)]
    pub fn attachment(&self) -> Result<&Attachment> {
        self.attachment.get(|inherited| self.attach_again(inherited))
    }

    /// Attaches a forked child, which must never be given other latches than its parent's.
    #[cold]
    fn attach_again(&self, inherited: &Attachment) -> Result<Attachment> {
        let exists = self.path.try_exists().during("open", &self.path)?;
        let attachment = exists.then(|| attach(&self.path, self.shape, self.stride)).transpose()?;
        attachment.filter(|attachment| attachment.region.is_same_as(&inherited.region)).ok_or_else(|| {
            Error::refused(&self.path, "was removed or replaced while open; close it and open it again")
        })
    }
}

struct Cells {
    shape: RegionShape,
    len: usize,
}

impl Contents for Cells {
    type Offsets = Offset<Bytes>;

    fn max_clients(&self) -> usize {
        self.shape.max_clients as usize
    }

    fn sizes(&self, _budget: u64) -> [u64; 3] {
        self.shape.sizes
    }

    fn lay_out(&self, layout: &mut Layout, _sizes: [u64; 3]) -> (Offset<Bytes>, SalvageNote) {
        (layout.bytes(self.len, self.len, 4096), SalvageNote::default())
    }
}

fn attach(path: &Path, shape: RegionShape, stride: usize) -> Result<Attachment> {
    let open_lock =
        OpenLock::take(path, Sharing::InFile(path.into()), super::settings(WaitLimits::default(), false))?;
    if let Some(RegionShape { sizes: [size, count, _], .. }) =
        open_lock.shape().filter(|found| found.sizes != shape.sizes)
    {
        let reason = format!(
            "holds {count} latches around {size} bytes each, in its own groups; open it with the type, length and groups that made it"
        );
        return Err(Error::refused(path, reason));
    }
    let (first, len) = (open_lock.is_first(), shape.sizes[1] as usize * stride);
    open_lock.enter(&Cells { shape, len }, |region, cells| {
        let cells = cells.within(region.mapping());
        for offset in (0..len).step_by(stride).filter(|_| first) {
            // SAFETY: each cell begins with a latch, which is valid for any bytes.
            unsafe { &*cells.at(offset, stride).cast::<super::RawLatch>() }.scrub();
        }
        Ok(Attachment { region: Arc::clone(region), cells })
    })
}

/// Latches in a file, each around its own `T`. It dereferences to a slice of [`Latch`].
///
/// A missing file is made, with all data zero. The data stays when the last process has gone,
/// though nothing syncs it. Keep the file under `/dev/shm` for speed.
pub struct Array<T: Plain> {
    source: Arc<Source>,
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
        const { assert!(align_of::<T>() <= 4096, "a latch's data may be aligned to at most 4,096 bytes") };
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
        let shape = RegionShape {
            max_clients: DEFAULT_MAX_CLIENTS as u64,
            sizes: [size_of::<T>() as u64, count as u64, signature],
        };
        let attachment = PerProcess::new(attach(&path, shape, stride)?);
        let source = Arc::new(Source { path, shape, stride, attachment });
        let group_of_each =
            groups.iter().enumerate().flat_map(|(group, &(_, len))| std::iter::repeat_n(group as u8, len));
        let latches =
            group_of_each.enumerate().map(|(index, group)| Latch::new(&source, index, group)).collect();
        Ok(Self { source, latches, groups: groups.iter().map(|&(name, len)| (name.into(), len)).collect() })
    }

    /// The latches of the group `name`.
    pub fn group(&self, name: &str) -> Option<&[Latch<T>]> {
        let index = self.groups.iter().position(|group| group.0 == name)?;
        let start = self.groups[..index].iter().map(|group| group.1).sum::<usize>();
        Some(&self.latches[start..][..self.groups[index].1])
    }

    /// The waits of each group.
    pub fn stats(&self) -> Result<Vec<GroupStats>> {
        let region = &self.source.attachment()?.region;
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
        Self { source: self.source.clone(), latches: self.latches.clone(), groups: self.groups.clone() }
    }
}

impl<T: Plain> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("path", &self.source.path).field("len", &self.len()).finish()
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
        f.debug_tuple("Shared").field(&self.0.source.path).finish()
    }
}
