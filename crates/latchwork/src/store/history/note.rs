//! The notes by which commits are found in the log. Each is a code u8, a u64, and some bytes.
//!
//! | Code | Note | The u64 | The bytes |
//! |---|---|---|---|
//! | 1 | Whole | The time | All the entries of a small commit, whose position is the record's end |
//! | 2 | Pending | The time | The id of a large commit, whose position is the record's end |
//! | 3 | Part | That position | Its next entries, cut anywhere |
//! | 4 | Committed | That position | None. Without this note, the commit does not count |

use crate::log::Lsn;
use crate::tree::{CommitId, Deadline};

const WHOLE: u8 = 1;
const PENDING: u8 = 2;
const PART: u8 = 3;
const COMMITTED: u8 = 4;

/// The code and the u64.
pub const HEAD_LEN: usize = 9;

#[derive(Clone, Copy)]
pub enum HistoryNote<'n> {
    Whole { time: Deadline, entries: &'n [u8] },
    Pending { time: Deadline, id: CommitId },
    Part { position: Lsn, entries: &'n [u8] },
    Committed { position: Lsn },
}

impl<'n> HistoryNote<'n> {
    /// More entries may be appended to it.
    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        let mut append = |code: u8, number: u64, bytes: &[u8]| {
            out.push(code);
            out.extend_from_slice(&number.to_le_bytes());
            out.extend_from_slice(bytes);
        };
        match self {
            Self::Whole { time, entries } => append(WHOLE, time.0, entries),
            Self::Pending { time, id } => append(PENDING, time.0, &id.stamp().0.to_le_bytes()),
            Self::Part { position, entries } => append(PART, position.0, entries),
            Self::Committed { position } => append(COMMITTED, position.0, &[]),
        }
    }

    #[inline]
    pub fn parse(note: &'n [u8]) -> Option<Self> {
        let (&code, rest) = note.split_first()?;
        let (number, rest) = rest.split_first_chunk()?;
        let (time, position) = (Deadline(u64::from_le_bytes(*number)), Lsn(u64::from_le_bytes(*number)));
        Some(match code {
            WHOLE => Self::Whole { time, entries: rest },
            PENDING => {
                Self::Pending { time, id: CommitId::of(Lsn(u64::from_le_bytes(rest.try_into().ok()?)))? }
            }
            PART => Self::Part { position, entries: rest },
            COMMITTED => Self::Committed { position },
            _ => return None,
        })
    }
}
