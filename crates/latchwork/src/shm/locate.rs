//! Finding the region that a lock file names, even one whose own name has been removed.

use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::lock_file::{LockFile, LockFileHeader};
use super::region_file::{RegionFile, Unmapped, by_name};
use crate::error::Context;
use crate::os::descriptor::Descriptor;
use crate::os::directory::OpenDirectory;
use crate::os::files::file_id;
use crate::os::machine::is_shortage;
use crate::{Error, Result};

/// Opens the region that `header` names, to read it.
pub fn to_read(lock: &LockFile, header: &LockFileHeader) -> Result<RegionFile> {
    let path = lock.region_path(header);
    share(lock.directory.open_file(&path, by_name(OFlags::RDONLY)), lock, header)
}

/// Opens the region that `header` names, to join its users.
pub fn to_join(lock: &LockFile, header: &LockFileHeader) -> Result<Unmapped> {
    let path = lock.region_path(header);
    let join = |open: &dyn Fn() -> io::Result<Descriptor>| {
        let region = share(open(), lock, header)?;
        if region.header.size == 0 {
            return Err(Error::io(&path, "open", ErrorKind::NotFound));
        }
        region.with_second(open).during("open", &path)
    };
    match join(&|| lock.directory.open_file(&path, by_name(OFlags::RDWR))) {
        Err(missing) if missing.is_io(ErrorKind::NotFound) => {
            for link in links_to_removed(&path, header).during("open", &path)? {
                match join(&|| OpenDirectory::default().open_file(&link, OFlags::RDWR)) {
                    // That user has closed, or ended, since we looked.
                    Err(error) if !error.is_transient() => {}
                    joined => return joined,
                }
            }
            Err(missing)
        }
        other => other,
    }
}

fn share(opened: io::Result<Descriptor>, lock: &LockFile, header: &LockFileHeader) -> Result<RegionFile> {
    let path = &lock.region_path(header);
    let region = RegionFile::share(opened.during("open", path)?, path, &lock.wait_limits)?;
    if region.header.nonce != header.nonce {
        return Err(Error::damaged(path, 0, "it is another region than the lock file names"));
    }
    Ok(region)
}

/// The links in `/proc` by which a few processes still have the removed region at `path` open, as
/// after systemd has emptied `/dev/shm` at a logout. Only those that we may look into are found.
fn links_to_removed(path: &Path, header: &LockFileHeader) -> io::Result<Vec<PathBuf>> {
    const ENOUGH: usize = 8;
    let entries = |directory: PathBuf| match OpenDirectory::default().list(&directory) {
        Err(error) if is_shortage(&error) => Err(error),
        names => Ok(names.unwrap_or_default().into_iter().map(move |name| directory.join(name))),
    };
    let ending = [path.file_name().unwrap_or_default().as_bytes(), b" (deleted)"].concat();
    let leads_to_region = |link: &PathBuf| {
        link.read_link().is_ok_and(|target| target.as_os_str().as_bytes().ends_with(&ending))
            && link.metadata().is_ok_and(|found| file_id(&found) == header.region_id)
    };
    let mut links = Vec::new();
    for process in entries("/proc".into())? {
        links.extend(entries(process.join("fd"))?.find(leads_to_region));
        if links.len() == ENOUGH {
            break;
        }
    }
    Ok(links)
}
