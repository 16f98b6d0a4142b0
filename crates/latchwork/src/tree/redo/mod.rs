//! The tree's redo records: the payloads that it appends to the log.
//!
//! A record has a kind ([`record`]), and a section of operations ([`op`]) for each page that it
//! changes. Everything here is a pure function of a record's bytes and a page's.
//!
//! `CONTRIBUTING.md` says how to add an operation or a kind.

pub mod builder;
mod input;
pub mod op;
pub mod record;
