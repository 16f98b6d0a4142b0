//! Tests of the `latchwork` command, run as a user runs it. They share one binary, to link once.
//!
//! They need `python3`, `tmux`, and Debian's `lmdb-utils`, `db-util` and `ieee-data`.

mod changes;
mod dump;
mod foreign_dumps;
mod keys;
mod load_faults;
mod load_forms;
mod load_scale;
mod manners;
mod operate;
mod structures;
mod support;
mod terminal;
mod typed_keys;
