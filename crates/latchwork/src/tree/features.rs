//! The features of a database's format: what has been added to it since version 1.
//!
//! Rules:
//! 1. Each has one bit, in the mask of features needed to read or in that of those needed only to
//!    write. Neither a bit, nor a code or flag that a feature gives a meaning, is ever used again.
//! 2. Before each use of a feature, its user calls `PoolClient::enable_features`. A database that
//!    never uses one stays open to the releases that lack it.
//!
//! A feature is a constant here, joined to [`KNOWN`]. There is none yet.

use crate::disk::format::Features;

pub const KNOWN: Features = Features::NONE;
