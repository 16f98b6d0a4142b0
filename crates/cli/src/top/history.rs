//! Turns the database's running totals into rates, and remembers the recent ones.

use std::collections::VecDeque;
use std::time::Duration;

use crate::failure::Result;
use crate::structures::Structures;
use crate::units::ratio;

/// More than any terminal has columns.
const REMEMBERED: usize = 1024;

/// What `top` shows of the statistics at one moment.
#[derive(Clone, Default)]
pub struct Sample {
    pub processes: u64,
    pub data_bytes: u64,
    pub log_bytes: u64,
    pub log_since_checkpoint: u64,
    pub cache_size: u64,
    pub cache_used: u64,
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub commits: u64,
    pub conflicts: u64,
    pub syncs: u64,
    pub resets: u64,
    pub checkpoints: u64,
    /// The process that holds it, and how much log has been written since.
    pub oldest_snapshot: Option<(u32, u64)>,
    pub groups: Vec<Group>,
    pub waiters: Vec<Waiter>,
    pub structures: Structures,
}

#[derive(Clone)]
pub struct Group {
    pub name: String,
    pub waits: u64,
    pub time: Duration,
}

#[derive(Clone)]
pub struct Waiter {
    pub pid: u32,
    pub group: String,
    pub holder: Option<u32>,
}

impl Sample {
    pub fn of(db: &latchwork::Db) -> Result<Self> {
        let stats = db.stats()?;
        let groups = stats.waits.into_iter();
        let waiters = stats.blocked.into_iter();
        Ok(Self {
            processes: stats.processes.len() as u64,
            data_bytes: stats.data_bytes,
            log_bytes: stats.log_bytes,
            log_since_checkpoint: stats.log_since_checkpoint,
            cache_size: stats.cache_size,
            cache_used: stats.cache_used,
            cache_hits: stats.cache_hits,
            cache_misses: stats.cache_misses,
            commits: stats.commits,
            conflicts: stats.conflicts,
            syncs: stats.syncs,
            resets: stats.resets,
            checkpoints: stats.checkpoints,
            oldest_snapshot: stats.oldest_snapshot.map(|it| (it.pid, it.log_bytes_behind)),
            groups: groups.map(|it| Group { name: it.name, waits: it.waits, time: it.wait_time }).collect(),
            waiters: waiters.map(|it| Waiter { pid: it.pid, group: it.group, holder: it.holder }).collect(),
            structures: Structures::read(db)?,
        })
    }
}

/// What happened between two samples. Counts are for one second.
pub struct Rates {
    pub commits: f64,
    pub conflicts: f64,
    pub syncs: f64,
    pub group_size: Option<f64>,
    pub page_reads: f64,
    pub hit_rate: Option<f64>,
    pub log_since_checkpoint: f64,
    /// For each latch group: its name, the waits, and the seconds spent in them.
    pub waits: Vec<(String, f64, f64)>,
}

pub struct History {
    pub latest: Sample,
    /// Oldest first.
    pub rates: VecDeque<Rates>,
}

impl History {
    pub fn new(latest: Sample) -> Self {
        Self { latest, rates: VecDeque::new() }
    }

    pub fn push(&mut self, sample: Sample, elapsed: Duration) {
        let seconds = elapsed.as_secs_f64();
        let rise = |total: fn(&Sample) -> u64| total(&sample).saturating_sub(total(&self.latest));
        let (commits, syncs) = (rise(|s| s.commits), rise(|s| s.syncs));
        let (hits, misses) = (rise(|s| s.cache_hits), rise(|s| s.cache_misses));
        let wait_rates = |group: &Group| {
            let before = self.latest.groups.iter().find(|old| old.name == group.name);
            let (waits, time) = before.map_or((0, Duration::ZERO), |old| (old.waits, old.time));
            let waits = group.waits.saturating_sub(waits) as f64;
            let time = group.time.saturating_sub(time).as_secs_f64();
            (group.name.clone(), waits / seconds, time / seconds)
        };
        let rates = Rates {
            commits: commits as f64 / seconds,
            conflicts: rise(|s| s.conflicts) as f64 / seconds,
            syncs: syncs as f64 / seconds,
            group_size: ratio(commits, syncs),
            page_reads: (hits + misses) as f64 / seconds,
            hit_rate: ratio(hits, hits + misses),
            log_since_checkpoint: sample.log_since_checkpoint as f64,
            waits: sample.groups.iter().map(wait_rates).collect(),
        };
        if self.rates.len() == REMEMBERED {
            self.rates.pop_front();
        }
        self.rates.push_back(rates);
        self.latest = sample;
    }
}
