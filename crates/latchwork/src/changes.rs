//! The change feed: a database's commits, whole and in order, for a search index, another store or an audit.
//!
//! ```
//! use latchwork::changes::Change;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let db = latchwork::Db::open(directory.path().join("app.db"))?;
//! let users = db.create_table("users")?;
//! let mut feed = db.changes().consumer("indexer").tables(["users"]).open()?;
//! users.put("ada", "Lovelace")?; // in any process
//!
//! for change in feed.next_commit()? {
//!     if let Change::Put { key, value, .. } = change? {
//!         assert_eq!((&key[..], &value[..]), (&b"ada"[..], &b"Lovelace"[..]));
//!     }
//! }
//! feed.ack()?; // "indexer" resumes from here, even in another process
//! # Ok::<(), latchwork::Error>(())
//! ```
//!
//! History is off until a feed is opened. It is then kept for each named consumer, up to its
//! [`max_bytes`](FeedOptions::max_bytes), until that is [dropped](crate::Db::drop_consumer). One that falls further
//! behind gets [`Error::FellBehind`](crate::Error::FellBehind), and never a gap.

pub use crate::store::history::{Change, Commit, Consumer, Feed, FeedOptions, ParsePositionError, Position};
#[doc(hidden)]
pub use crate::store::history::{Filled, Header, Steps};
