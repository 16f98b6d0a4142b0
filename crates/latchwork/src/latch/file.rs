//! A file of latches, and one process's mapping of it.
//!
//! After the region's own tables, the file holds one cell for each latch, at multiples of 64 bytes:
//! the latch (16 bytes), its progress value (8), and the data. The region's shape records the size
//! of the data, the count, and a checksum of the groups, so that every opener agrees on them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::raw::RawLatch;
use super::reset;
use crate::error::Context;
use crate::os::fork::PerProcess;
use crate::shm::{
    Bytes, Contents, DEFAULT_MAX_CLIENTS, Layout, Offset, OpenLock, Region, SalvageNote, Sharing, WaitLimits,
};
use crate::{Error, Result};

/// The most that a cell may be aligned to.
pub const MOST_ALIGNMENT: usize = 4096;

pub struct Attachment {
    pub region: Arc<Region>,
    pub cells: Bytes,
}

impl Attachment {
    /// The latch of the cell that begins at `offset`.
    pub fn latch_at(&self, offset: usize) -> &RawLatch {
        let address = self.cells.at(offset, size_of::<RawLatch>()).cast::<RawLatch>();
        assert!(address.is_aligned(), "a cell begins between two latches");
        // SAFETY: it is aligned and mapped, and a latch is atomics, valid for any bytes.
        unsafe { &*address }
    }
}

#[derive(Clone, Copy)]
struct Cells {
    /// The size of the data, the count of cells, and the groups' checksum.
    sizes: [u64; 3],
    stride: usize,
}

impl Cells {
    fn len(self) -> usize {
        let [_, count, _] = self.sizes;
        count as usize * self.stride
    }
}

impl Contents for Cells {
    type Offsets = Offset<Bytes>;

    fn max_clients(&self) -> usize {
        DEFAULT_MAX_CLIENTS
    }

    fn sizes(&self, _budget: u64) -> [u64; 3] {
        self.sizes
    }

    fn lay_out(&self, layout: &mut Layout, _sizes: [u64; 3]) -> (Offset<Bytes>, SalvageNote) {
        (layout.bytes(self.len(), self.len(), MOST_ALIGNMENT), SalvageNote::default())
    }
}

/// The file, as every handle to it knows it.
pub struct LatchFile {
    pub path: PathBuf,
    cells: Cells,
    attachment: PerProcess<Attachment>,
}

impl LatchFile {
    pub fn open(path: PathBuf, sizes: [u64; 3], stride: usize) -> Result<Self> {
        let cells = Cells { sizes, stride };
        Ok(Self { attachment: PerProcess::new(attach(&path, cells)?), path, cells })
    }

    /// This process's attachment, if it has one.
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
        let attachment = exists.then(|| attach(&self.path, self.cells)).transpose()?;
        attachment.filter(|attachment| attachment.region.is_same_as(&inherited.region)).ok_or_else(|| {
            Error::refused(&self.path, "was removed or replaced while open; close it and open it again")
        })
    }
}

fn attach(path: &Path, cells: Cells) -> Result<Attachment> {
    let settings = reset::settings(WaitLimits::default(), false);
    let open_lock = OpenLock::take(path, Sharing::InFile(path.into()), &cells, settings)?;
    if let Some([size, count, _]) =
        open_lock.shape().map(|found| found.sizes).filter(|&found| found != cells.sizes)
    {
        let reason = format!(
            "holds {count} latches around {size} bytes each, in its own groups; open it with the type, length and groups that made it"
        );
        return Err(Error::refused(path, reason));
    }
    let is_first = open_lock.is_first();
    open_lock.enter(&cells, |region, offset| {
        let attachment = Attachment { region: Arc::clone(region), cells: offset.within(region.mapping()) };
        if is_first {
            (0..cells.len()).step_by(cells.stride).for_each(|offset| attachment.latch_at(offset).scrub());
        }
        Ok(attachment)
    })
}
