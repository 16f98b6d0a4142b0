//! The library's reports, as the dictionaries that `_reports.py` describes.

use latchwork::changes::Consumer;
use latchwork::{CacheStats, CheckReport, LockStats, QueueStats, Stats};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// A dictionary of the named fields of `$source`, and then of the named values.
macro_rules! dict {
    ($py:expr, $source:expr, [$($field:ident),*] $(, $name:ident: $value:expr)* $(,)?) => {(|| {
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($field), &$source.$field)?;)*
        $(dict.set_item(stringify!($name), $value)?;)*
        PyResult::Ok(dict)
    })()};
}

pub fn stats<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Bound<'py, PyDict>> {
    let oldest = stats.oldest_snapshot.map(|holder| dict!(py, holder, [pid, log_bytes_behind]));
    let waits = stats
        .waits
        .iter()
        .map(|group| dict!(py, group, [name, waits], seconds: group.wait_time.as_secs_f64()));
    let blocked = stats.blocked.iter().map(|client| dict!(py, client, [pid, group, holder]));
    dict!(
        py,
        stats,
        [
            data_bytes, log_bytes, pages, free_pages, log_since_checkpoint, cache_size, cache_used,
            cache_hits, cache_misses, commits, conflicts, syncs, resets, checkpoints, max_clients,
            huge_pages, processes
        ],
        region: stats.region.as_ref().map(|path| path.as_os_str()),
        oldest_snapshot: oldest.transpose()?,
        waits: waits.collect::<PyResult<Vec<_>>>()?,
        blocked: blocked.collect::<PyResult<Vec<_>>>()?,
    )
}

pub fn check<'py>(py: Python<'py>, report: &CheckReport) -> PyResult<Bound<'py, PyDict>> {
    dict!(py, report, [pages, free_pages, entries])
}

pub fn cache<'py>(py: Python<'py>, stats: &CacheStats) -> PyResult<Bound<'py, PyDict>> {
    dict!(py, stats, [entries, bytes, max_bytes, hits, misses, evictions])
}

pub fn queue<'py>(py: Python<'py>, stats: &QueueStats) -> PyResult<Bound<'py, PyDict>> {
    dict!(py, stats, [ready, delayed, claimed, failed], oldest: stats.oldest.map(|age| age.as_secs_f64()))
}

pub fn consumer<'py>(py: Python<'py>, consumer: &Consumer) -> PyResult<Bound<'py, PyDict>> {
    dict!(
        py,
        consumer,
        [name, behind_bytes, max_bytes, has_fallen_behind],
        position: consumer.position.to_string(),
        lag: consumer.lag.as_secs_f64(),
    )
}

pub fn lock<'py>(py: Python<'py>, stats: &LockStats) -> PyResult<Bound<'py, PyDict>> {
    dict!(py, stats, [name, limit, holders, waiters])
}
