//! What `stat` finds, in Prometheus's text format, version 0.0.4. Each sample is labelled with the database's path.

use std::fmt::{Display, Write};
use std::path::Path;

use latchwork::{Stats, TableSize};

use crate::escape;
use crate::followers::Followers;
use crate::structures::Structures;

struct Metrics {
    text: String,
    database: String,
}

/// The text of a label. The format has no escape for a control code, so that is spelled out.
fn label_value(text: &str) -> String {
    let spell = |c: char| match c {
        '\\' | '"' => format!("\\{c}"),
        '\n' => "\\n".into(),
        c if escape::is_unsafe(c) => format!("\\\\u{:04x}", u32::from(c)),
        c => c.into(),
    };
    text.chars().map(spell).collect()
}

impl Metrics {
    /// A name that ends in `_total` is a counter's. Each sample has its further labels, and its value.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, impl Display)>) {
        let Self { text, database } = self;
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP latchwork_{name} {help}\n# TYPE latchwork_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(text, "latchwork_{name}{{database=\"{database}\"{labels}}} {value}");
        }
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(String::new(), value)]);
    }

    /// One sample for each of `items`. Its label is the first word of `name`.
    fn each<T, V: Display>(&mut self, items: &[(String, T)], name: &str, help: &str, value: fn(&T) -> V) {
        let (label, _) = name.split_once('_').expect("a name begins with what it is of");
        let sample =
            |(which, item): &(String, T)| (format!(",{label}=\"{}\"", label_value(which)), value(item));
        self.family(name, help, items.iter().map(sample));
    }

    fn add_engine(&mut self, stats: &Stats) {
        self.one("data_bytes", "Disk space of the data files.", stats.data_bytes);
        self.one("log_bytes", "Disk space of the log.", stats.log_bytes);
        self.one("pages", "Pages in the data file.", stats.pages);
        self.one("free_pages", "Pages that are free.", stats.free_pages);
        self.one("log_since_checkpoint_bytes", "Log that recovery would redo.", stats.log_since_checkpoint);
        self.one("pool_size_bytes", "The bound on the cache of pages.", stats.cache_size);
        self.one("pool_used_bytes", "How much of the cache of pages is used.", stats.cache_used);
        self.one("pool_hits_total", "Pages found in memory.", stats.cache_hits);
        self.one("pool_misses_total", "Pages read from the file.", stats.cache_misses);
        self.one("commits_total", "Commits that wrote.", stats.commits);
        self.one("conflicts_total", "Commits turned back by a conflict.", stats.conflicts);
        self.one("syncs_total", "Syncs of the log.", stats.syncs);
        self.one("checkpoints_total", "Checkpoints.", stats.checkpoints);
        self.one("resets_total", "Deaths of a process that held or awaited a latch.", stats.resets);
        self.one("processes", "Attached processes, with the one that reports.", stats.processes.len());
        self.one("max_clients", "The limit on threads that use the database.", stats.max_clients);
        self.one("blocked_clients", "Threads that wait for another now.", stats.blocked.len());
        let behind = stats.oldest_snapshot.as_ref().map_or(0, |holder| holder.log_bytes_behind);
        self.one("oldest_snapshot_behind_bytes", "Log written since the oldest snapshot was taken.", behind);
        let groups = Vec::from_iter(stats.waits.iter().map(|group| (group.name.to_string(), group)));
        self.each(&groups, "latch_waits_total", "Waits for a group of latches.", |it| it.waits);
        self.each(&groups, "latch_wait_seconds_total", "Time in those waits.", |it| {
            it.wait_time.as_secs_f64()
        });
    }

    fn add_structures(&mut self, Structures { queues, caches, locks }: &Structures) {
        self.each(queues, "queue_ready_jobs", "Jobs that could be claimed.", |it| it.ready);
        self.each(queues, "queue_delayed_jobs", "Jobs whose delay has yet to end.", |it| it.delayed);
        self.each(queues, "queue_claimed_jobs", "Jobs that consumers hold.", |it| it.claimed);
        self.each(queues, "queue_failed_jobs", "Jobs that have had all their attempts.", |it| it.failed);
        self.each(queues, "queue_oldest_job_seconds", "The longest that a job has been ready.", |it| {
            it.oldest.unwrap_or_default().as_secs_f64()
        });
        self.each(caches, "cache_entries", "Entries in a cache.", |it| it.entries);
        self.each(caches, "cache_bytes", "The size of a cache.", |it| it.bytes);
        self.each(caches, "cache_max_bytes", "The bound on a cache.", |it| it.max_bytes);
        self.each(caches, "cache_hits_total", "Reads that found a value.", |it| it.hits);
        self.each(caches, "cache_misses_total", "Reads that found none.", |it| it.misses);
        self.each(caches, "cache_evictions_total", "Entries removed to make room.", |it| it.evictions);
        // Not by name: there may be a lock for each user, and each name would be a series for ever.
        self.one("held_locks", "Locks and semaphores that are held.", locks.len());
        self.one("lock_waiters", "Those who wait for one.", locks.iter().map(|it| it.waiters).sum::<u64>());
    }

    fn add_followers(&mut self, followers: &Followers) {
        let consumers = Vec::from_iter(followers.consumers.iter().map(|it| (it.name.clone(), it)));
        self.each(
            &consumers,
            "consumer_lag_seconds",
            "The age of the oldest commit that a consumer or an archiver lacks.",
            |it| {
                if it.has_fallen_behind { "+Inf".into() } else { it.lag.as_secs_f64().to_string() }
            },
        );
        self.each(&consumers, "consumer_behind_bytes", "Log written since that commit.", |it| {
            it.behind_bytes
        });
        self.each(&consumers, "consumer_max_bytes", "How much log is kept for it at most.", |it| {
            it.max_bytes
        });
        let lag = followers.replica_lag().map(|lag| (String::new(), lag.as_secs_f64()));
        self.family(
            "replica_lag_seconds",
            "Since the follower last noted that it had all of the archive.",
            lag,
        );
    }
}

pub fn report(
    path: &Path,
    stats: &Stats,
    tables: &[(String, TableSize)],
    structures: &Structures,
    followers: &Followers,
) -> String {
    let mut metrics = Metrics { text: String::new(), database: label_value(&path.to_string_lossy()) };
    metrics.add_engine(stats);
    metrics.add_structures(structures);
    metrics.add_followers(followers);
    metrics.each(tables, "table_entries", "Entries in a table.", |it| it.entries);
    metrics.each(tables, "table_key_bytes", "The size of a table's keys.", |it| it.key_bytes);
    metrics.each(tables, "table_value_bytes", "The size of a table's values.", |it| it.value_bytes);
    metrics.text
}
