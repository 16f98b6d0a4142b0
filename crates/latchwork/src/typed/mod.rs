//! Tables whose keys and values have types. Keys sort as their values do, and are the same bytes as Python's.
//!
//! ```
//! # let directory = tempfile::tempdir().unwrap();
//! # let db = latchwork::Db::open(directory.path().join("app.db"))?;
//! let scores = db.table("scores")?.typed::<(String, i32), i64>();
//! scores.put(("ada", 10), &95)?;
//! scores.put(("ada", -2), &70)?;
//! scores.put(("adam", 1), &80)?;
//!
//! let of_ada = scores.prefix(("ada",)).collect::<latchwork::Result<Vec<_>>>()?;
//! assert_eq!(of_ada, [(("ada".into(), -2), 70), (("ada".into(), 10), 95)]);
//! assert_eq!(scores.get_in(&db.snapshot()?, ("adam", 1))?, Some(80));
//! # Ok::<(), latchwork::Error>(())
//! ```

mod codec;
mod key;
mod table;
#[doc(hidden)]
pub mod tuple;

pub use codec::Codec;
#[cfg(feature = "serde")]
pub use codec::Json;
pub use key::{AsKey, Key, Prefix};
pub use table::{TypedIter, TypedTable};
pub(crate) use tuple::Shown;

/// Why a [`Codec`] has failed.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;
