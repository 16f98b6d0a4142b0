//! The tree's redo records: the payloads that it appends to the log.
//!
//! A record has a kind ([`record`]), and a section of operations ([`op`]) for each page that it
//! changes. Everything here is a pure function of a record's bytes and a page's.
//!
//! - A new **operation** on one page gets a code, a variant of `Op`, and an arm in `decode` and in
//!   `apply`, all in [`op`]; and a method in [`builder`] that writes it.
//! - A new **kind of record** gets a code and a variant of `RedoKind` in [`record`]. The compiler then
//!   points to the matches that must say what it means, among them the one in `maintenance::recovery`.

pub mod builder;
mod input;
pub mod op;
pub mod record;
