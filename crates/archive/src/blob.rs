//! Blobs: the entries of a base or of a long commit, cut into parts. A part counts only once a small object names it, since
//! only that can be created on a condition.

use std::sync::mpsc::{Receiver, sync_channel};

use latchwork::replication::More;

use crate::object::{Head, Kind, Object};
use crate::store::Store;
use crate::{Error, Result, random};

const PART_SIZE: usize = 4 << 20;

/// Writes `entries` and all that `more` gives to parts in `directory`. Returns `head` with their name and their count.
pub fn write(
    store: &Store,
    directory: &str,
    head: Head,
    entries: &mut Vec<u8>,
    more: &mut More<'_>,
) -> Result<Head> {
    let mut head = Head { blob: random(), parts: 0, part_bytes: 0, ..head };
    loop {
        let has_ended = !more(entries)?;
        let whole = if has_ended { entries.len() } else { entries.len() - entries.len() % PART_SIZE };
        for body in entries[..whole].chunks(PART_SIZE) {
            let part = Object::new(Kind::Part, head, body).bytes;
            let size = part.len() as u64;
            store.put(&head.blob_id().part(directory, head.parts), part)?;
            (head.parts, head.part_bytes) = (head.parts + 1, head.part_bytes + size);
        }
        entries.drain(..whole);
        if has_ended {
            entries.shrink_to(2 * PART_SIZE);
            return Ok(head);
        }
    }
}

fn read_part(store: &Store, directory: &str, of: &Head, index: u64) -> Result<Vec<u8>> {
    let (name, mut entries) = (of.blob_id().part(directory, index), Vec::new());
    let mut bytes = store.get(&name)?.ok_or_else(|| store.broken(&name, "is missing"))?;
    let part = Object::take(store, &name, &mut bytes)?;
    if part.kind != Kind::Part
        || (part.head.blob_id(), part.head.parts) != (of.blob_id(), index)
        || !bytes.is_empty()
    {
        return Err(store.broken(&name, "holds what belongs under another name"));
    }
    part.expand(store, &name, &mut entries).map(|()| entries)
}

/// Reads the parts that a head names, one ahead of their use.
pub struct Parts {
    fetched: Receiver<Result<Vec<u8>>>,
    left: u64,
}

impl Parts {
    pub fn of(store: &Store, directory: &'static str, head: Head) -> Result<Self> {
        let (store, (sender, fetched)) = (store.clone(), sync_channel(0));
        let fetch = move || {
            (0..head.parts)
                .try_for_each(|index| sender.send(read_part(&store, directory, &head, index)))
                .is_ok()
        };
        crate::spawn(fetch)?;
        Ok(Self { fetched, left: head.parts })
    }

    /// A [`More`], which must not be called again after an error.
    pub fn more(&mut self, out: &mut Vec<u8>) -> latchwork::Result<bool> {
        if self.left == 0 {
            return Ok(false);
        }
        self.left -= 1;
        out.extend_from_slice(&self.fetched.recv().expect("each part is sent").map_err(Error::into_hook)?);
        Ok(true)
    }
}
