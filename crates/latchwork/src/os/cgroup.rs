//! The memory limits of this process's control groups, of either version. See cgroups(7).

use std::path::Path;

use super::descriptor::read_text;

/// A control group with a limit on its memory.
pub struct Limit {
    pub bytes: u64,
    /// What it holds in tmpfs, which the kernel cannot take back without swap.
    pub shared_bytes: u64,
}

/// The limit of each group that this process is in or under. One that cannot be read is left out:
/// this only chooses a size.
pub fn limits() -> Vec<Limit> {
    let memberships = read_text("/proc/self/cgroup").unwrap_or_default();
    memberships.lines().filter_map(limits_in_hierarchy).flatten().collect()
}

/// `membership` is the hierarchy's number, its controllers and the group's path, between colons.
fn limits_in_hierarchy(membership: &str) -> Option<Vec<Limit>> {
    /// Version 1 shows "no limit" as a number near the largest.
    const UNLIMITED: u64 = 1 << 60;
    let (controllers, group) = membership.split_once(':')?.1.split_once(":/")?;
    let (mount, limit_files, shared_field): (_, &[_], _) = match controllers {
        "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"], "shmem "),
        _ if controllers.split(',').any(|name| name == "memory") => {
            ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"], "total_shmem ")
        }
        _ => return None,
    };
    // In a container, the mount's root is often the process's own group.
    let limits = Path::new(group).ancestors().filter_map(|group| {
        let read = |name: &str| read_text(Path::new(mount).join(group).join(name)).ok();
        let limits = limit_files.iter().filter_map(|name| read(name)?.trim().parse::<u64>().ok());
        let bytes = limits.min().filter(|&bytes| bytes < UNLIMITED)?;
        let counters = read("memory.stat").unwrap_or_default();
        let shared = counters.lines().find_map(|line| line.strip_prefix(shared_field)?.parse().ok());
        Some(Limit { bytes, shared_bytes: shared.unwrap_or(0) })
    });
    Some(limits.collect())
}
