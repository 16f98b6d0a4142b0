//! How much shared memory a region takes when its user has chosen no size, so that it leaves room
//! for its neighbours in `/dev/shm` and stays within its control group's limit.

use rustix::fs::StatVfs;

use crate::os::cgroup;

/// Half of a filesystem is left free, or this much of a large one.
const MOST_LEFT_FREE: u64 = 128 << 20;
/// All shared memory together takes one part in this many of a control group's limit.
const CGROUP_SHARE: u64 = 3;

pub fn free_bytes(space: &StatVfs) -> u64 {
    space.f_bavail.saturating_mul(space.f_frsize)
}

/// The further bytes that a region in memory may take, on a filesystem with `space`.
pub fn spare_memory(space: Option<StatVfs>) -> u64 {
    let in_filesystem = space.filter(|space| space.f_blocks > 0).map(|space| {
        let left_free = (space.f_blocks.saturating_mul(space.f_frsize) / 2).min(MOST_LEFT_FREE);
        free_bytes(&space).saturating_sub(left_free)
    });
    let in_groups = cgroup::limits()
        .into_iter()
        .map(|limit| (limit.bytes / CGROUP_SHARE).saturating_sub(limit.shared_bytes));
    in_groups.chain(in_filesystem).min().unwrap_or(u64::MAX)
}
