//! Operating a live database: backups, giving space back, and the events that it reports.

#[path = "../support/mod.rs"]
mod support;

mod backup;
mod events;
mod garbage;
mod space;
mod values;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What `du` would say. A file that goes meanwhile counts as nothing.
fn disk_use(directory: &Path) -> u64 {
    let files = directory.read_dir().unwrap().filter_map(|file| file.unwrap().metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
}

#[track_caller]
fn assert_sound(db: &latchwork::Db) {
    assert_eq!(db.check().unwrap().problems, [""; 0]);
}

#[track_caller]
fn wait_until_stopped(child: &support::Child) {
    let status = format!("/proc/{}/status", child.id());
    support::wait_until("a child stops", || std::fs::read_to_string(&status).unwrap().contains("(stopped)"));
}
