//! What every object is made of: a head, a compressed body, and a checksum of both. A merged object is several of those,
//! end to end.

use bytes::Bytes;
use latchwork::replication::Mark;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::names::BlobId;
use crate::store::Store;
use crate::{Moment, Result};

const MAGIC: [u8; 16] = *b"latchwork archiv";
const VERSION: u32 = 1;
const COMPRESSION_LEVEL: i32 = 1;
/// No body is longer than this once it is expanded.
pub const MOST_BODY_BYTES: usize = 16 << 20;
/// Only a fence or a manifest has this size, since even an empty body takes some bytes when it is compressed.
pub const BARE_SIZE: u64 = (size_of::<Envelope>() + size_of::<u64>()) as u64;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Kind {
    Run = 1,
    Fence = 2,
    Manifest = 3,
    Part = 4,
}

/// Whose history an object holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Lineage {
    /// Random, and the same in all of an archive.
    pub archive: u64,
    /// The identity of the database.
    pub database: u64,
    /// As in its positions.
    pub history: u64,
    /// The number of the fence from which no commit is missing.
    pub timeline: u64,
    /// That of the archiver's consumer.
    pub token: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    pub lineage: Lineage,
    /// Random for each start of an archiver.
    pub writer: u64,
    /// Of the run; or of the first run that a base needs.
    pub number: u64,
    /// The checksum of the run before that.
    pub previous: u64,
    /// The last commit so far, or the base's place.
    pub offset: u64,
    pub time: u64,
    /// With `number`, this names its parts. A part has its own index in `parts`.
    pub blob: u64,
    pub parts: u64,
    /// What they take in the store.
    pub part_bytes: u64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Envelope {
    magic: [u8; 16],
    version: u32,
    kind: u32,
    body_len: u32,
    expanded_len: u32,
    head: Head,
}

impl Head {
    pub fn mark(&self) -> Mark {
        Mark { offset: self.offset, time: self.time }
    }

    pub fn moment(&self) -> Moment {
        Moment::new(self.lineage.history, self.mark())
    }

    pub fn blob_id(&self) -> BlobId {
        BlobId { number: self.number, random: self.blob }
    }

    pub fn at(self, Mark { offset, time }: Mark) -> Self {
        Self { offset, time, ..self }
    }
}

fn checksum(bytes: &[u8]) -> u64 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes)
}

/// One head with its body, whose checksum is right.
#[derive(Clone)]
pub struct Object {
    pub kind: Kind,
    pub head: Head,
    pub checksum: u64,
    /// All of it, as it is stored.
    pub bytes: Bytes,
    expanded_len: usize,
}

impl Object {
    /// A fence and a manifest have no `body`.
    pub fn new(kind: Kind, head: Head, body: &[u8]) -> Self {
        assert!(body.len() <= MOST_BODY_BYTES, "a body is too long to be read back");
        let compressed = match kind {
            Kind::Fence | Kind::Manifest => Vec::new(),
            Kind::Run | Kind::Part => {
                zstd::bulk::compress(body, COMPRESSION_LEVEL).expect("any bytes compress")
            }
        };
        let (body_len, expanded_len) = (compressed.len() as u32, body.len() as u32);
        let envelope =
            Envelope { magic: MAGIC, version: VERSION, kind: kind as u32, body_len, expanded_len, head };
        let mut bytes = [envelope.as_bytes(), &compressed, &[0; size_of::<u64>()]].concat();
        let (covered, trailer) = bytes.split_last_chunk_mut().expect("it has a trailer");
        let checksum = checksum(covered);
        *trailer = checksum.to_le_bytes();
        Self { kind, head, checksum, bytes: bytes.into(), expanded_len: body.len() }
    }

    /// Takes the first off `input`, which is of the object `name`.
    pub fn take(store: &Store, name: &str, input: &mut Bytes) -> Result<Self> {
        let cut_short = || store.broken(name, "is cut short");
        let (envelope, _) = Envelope::read_from_prefix(input).map_err(|_| cut_short())?;
        if envelope.magic != MAGIC {
            return Err(store.broken(name, "is not an object of a latchwork archive"));
        }
        let bytes = input.get(..BARE_SIZE as usize + envelope.body_len as usize).ok_or_else(cut_short)?;
        let (covered, trailer) = bytes.split_last_chunk().ok_or_else(cut_short)?;
        let checksum = checksum(covered);
        if checksum != u64::from_le_bytes(*trailer) {
            return Err(store.broken(name, "fails its checksum"));
        }
        let kind = [Kind::Run, Kind::Fence, Kind::Manifest, Kind::Part]
            .into_iter()
            .find(|&kind| kind as u32 == envelope.kind);
        let Some(kind) = kind.filter(|_| envelope.version == VERSION) else {
            let version = envelope.version;
            return Err(store.refused(format_args!("{name} has format version {version}, but this release reads version {VERSION}; upgrade latchwork")));
        };
        let (bytes, expanded_len) = (input.split_to(bytes.len()), envelope.expanded_len as usize);
        Ok(Self { kind, head: envelope.head, checksum, bytes, expanded_len })
    }

    /// Appends the body to `out`.
    pub fn expand(&self, store: &Store, name: &str, out: &mut Vec<u8>) -> Result<()> {
        let (compressed, start) =
            (&self.bytes[size_of::<Envelope>()..self.bytes.len() - size_of::<u64>()], out.len());
        out.resize(start + self.expanded_len.min(MOST_BODY_BYTES), 0);
        match zstd::bulk::decompress_to_buffer(compressed, &mut out[start..]) {
            Ok(len) if len == self.expanded_len => Ok(()),
            _ => {
                out.truncate(start);
                Err(store.broken(name, "has a body that does not expand"))
            }
        }
    }
}
