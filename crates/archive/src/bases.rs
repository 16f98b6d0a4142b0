//! Finding an archive's bases. Each has a manifest, which is written last.

use crate::names::{self, BlobId};
use crate::object::{Head, Kind, Object};
use crate::store::Store;
use crate::{Error, Fault, Result};

/// What is stored in place of the manifest of a base that was never finished, so that it never will be.
pub const ABANDONED: &[u8] = b"abandoned\n";

pub const NO_BASE: &str =
    "has no base of the newest timeline: its archiver has yet to finish one, or that has been lost";

#[derive(Default)]
pub struct Bases {
    /// Oldest first.
    pub heads: Vec<Head>,
    /// The manifests that cannot be read.
    pub faults: Vec<Fault>,
    /// The names of all manifests, and of those that stand for none.
    pub ids: Vec<BlobId>,
    pub abandoned: Vec<BlobId>,
}

impl Bases {
    /// Those that need no run before `number`.
    pub fn from(store: &Store, number: u64) -> Result<Self> {
        let (mut bases, listed) = (Self::default(), store.list(names::BASES, None)?);
        for id in listed.iter().filter_map(|(name, _)| BlobId::parse(name)).filter(|id| id.number >= number) {
            let name = id.manifest();
            // Retention may have just taken it.
            let Some(mut bytes) = store.get(&name)? else { continue };
            bases.ids.push(id);
            if bytes == ABANDONED {
                bases.abandoned.push(id);
                continue;
            }
            let read = Object::take(store, &name, &mut bytes).and_then(|manifest| {
                let is_in_place =
                    manifest.kind == Kind::Manifest && manifest.head.blob_id() == id && bytes.is_empty();
                if is_in_place {
                    Ok(manifest.head)
                } else {
                    Err(store.broken(&name, "holds what belongs under another name"))
                }
            });
            match read {
                Ok(head) => bases.heads.push(head),
                Err(Error::Broken { fault, .. }) => bases.faults.push(fault),
                Err(error) => return Err(error),
            }
        }
        bases.heads.sort_unstable_by_key(|head| (head.number, head.offset));
        Ok(bases)
    }

    /// The error for an archive with none that can be read.
    pub fn lacking(&self, store: &Store) -> Error {
        match self.faults.last() {
            Some(fault) => Error::Broken { fault: fault.clone(), reached: None },
            None => Error::Empty(format!(
                "{}: holds no base backup; check the URL, or wait until `latchwork archive` has finished its first",
                store.url()
            )),
        }
    }
}
