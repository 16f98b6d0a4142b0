//! An empty, read-only FUSE filesystem, which stands in for a remote one. See fuse(4).

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use crate::container;
use crate::support::Site;

pub const DEVICE: &str = "/dev/fuse";

const LOOKUP: u32 = 1;
const GETATTR: u32 = 3;
const STATFS: u32 = 17;
const INIT: u32 = 26;
const OPENDIR: u32 = 27;
const READDIR: u32 = 28;
const RELEASEDIR: u32 = 29;

/// Mounts it at `target` as `fuse.<subtype>`, and serves it for as long as this process lives.
pub fn mount(site: &Site, target: &Path, subtype: &str) {
    let mut device = File::options().read(true).write(true).open(DEVICE).unwrap();
    let data = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    container::mount(site, Path::new("empty"), target, &format!("fuse.{subtype}"), 0, &data);
    std::thread::spawn(move || {
        let mut request = vec![0; 1 << 20];
        while device.read(&mut request).is_ok() {
            let (error, body) = match answer(u32::from_le_bytes(request[4..8].try_into().unwrap())) {
                Ok(words) => (0, words.into_iter().flat_map(u32::to_le_bytes).collect()),
                Err(error) => (-error, Vec::new()),
            };
            let len = 16 + body.len() as u32;
            // The kernel turns down an answer to a request that takes none.
            let _ =
                device.write(&[&len.to_le_bytes(), &error.to_le_bytes(), &request[8..16], &body].concat());
        }
    });
}

fn answer(opcode: u32) -> Result<Vec<u32>, i32> {
    let zeros_but = |len: usize, fields: &[(usize, u32)]| {
        let mut words = vec![0; len];
        fields.iter().for_each(|&(at, value)| words[at] = value);
        Ok(words)
    };
    match opcode {
        // The protocol's version, and the longest write.
        INIT => zeros_but(16, &[(0, 7), (1, 31), (5, 4096)]),
        // The inode, the mode and the count of links.
        GETATTR => zeros_but(26, &[(4, 1), (19, libc::S_IFDIR | 0o755), (20, 2)]),
        STATFS => zeros_but(20, &[]),
        OPENDIR => zeros_but(4, &[]),
        READDIR | RELEASEDIR => Ok(Vec::new()),
        LOOKUP => Err(libc::ENOENT),
        _ => Err(libc::ENOSYS),
    }
}
