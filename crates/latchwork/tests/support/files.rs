//! Looking at a database's files from outside.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::Site;

/// Where the lock file has the number in its region's name.
const NONCE: usize = 64;

/// The file in `/dev/shm` that the site's lock file names, whether or not anyone is attached.
pub fn region(site: &Site) -> Option<PathBuf> {
    let lock = fs::read(site.path("db/latchwork.lock")).ok()?;
    let nonce = u64::from_le_bytes(*lock.get(NONCE..)?.first_chunk()?);
    Some(PathBuf::from(format!("/dev/shm/latchwork-{nonce:016x}")))
}

/// Removes the region, if there is one, as a reboot would.
pub fn remove_region(site: &Site) {
    let _ = region(site).map(fs::remove_file);
}

/// Each file of `directory`, with all its bytes.
pub fn contents(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into(), fs::read(entry.path()).unwrap())).collect()
}

/// Copies the files of `from` into `to`, which is made if it is missing.
pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    contents(from).into_iter().for_each(|(name, bytes)| fs::write(to.join(name), bytes).unwrap());
}
