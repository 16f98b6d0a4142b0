//! Describes the machine that results come from.

use std::fs;
use std::path::Path;

pub fn describe(directory: &Path) -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let field = |path, name: &str| {
        let text = read(path);
        let line = text.lines().find(|line| line.starts_with(name));
        line.and_then(|line| line.split_once(':')).map_or("unknown", |(_, value)| value.trim()).to_owned()
    };
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    let kibibytes: f64 = field("/proc/meminfo", "MemTotal").trim_end_matches(" kB").parse().unwrap_or(0.0);
    let is_virtual = field("/proc/cpuinfo", "flags").contains("hypervisor");

    let (mounts, directory) = (read("/proc/self/mounts"), directory.canonicalize().unwrap_or_default());
    let mounts = mounts.lines().filter_map(|line| {
        let mut words = line.split(' ').skip(1);
        Some((words.next().filter(|point| directory.starts_with(point))?, words.next()?))
    });
    format!(
        "{}, {cores} {}cores, {:.0} GiB, Linux {}, {}, {} huge pages reserved",
        field("/proc/cpuinfo", "model name"),
        if is_virtual { "virtual " } else { "" },
        kibibytes / f64::from(1 << 20),
        read("/proc/sys/kernel/osrelease").split(['-', '\n']).next().unwrap_or_default(),
        mounts.max_by_key(|(point, _)| point.len()).map_or("unknown", |(_, kind)| kind),
        field("/proc/meminfo", "HugePages_Total"),
    )
}
