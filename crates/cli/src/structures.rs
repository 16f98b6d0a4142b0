//! What `stat` and `top` show of a database's queues, caches and locks.

use latchwork::{CacheStats, Db, LockStats, QueueStats};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::units::{self, grouped, hit_rate, percent, size};
use crate::{escape, interrupt};

const HOLDERS_SHOWN: usize = 4;

#[derive(Clone, Default)]
pub struct Structures {
    pub queues: Vec<(String, QueueStats)>,
    pub caches: Vec<(String, CacheStats)>,
    pub locks: Vec<LockStats>,
}

impl Structures {
    pub fn read(db: &Db) -> Result<Self> {
        let mut all = Self { locks: db.locks()?, ..Self::default() };
        for name in db.queues()? {
            interrupt::check()?;
            all.queues.push((name.clone(), db.queue(&name)?.stats()?));
        }
        for name in db.caches()? {
            all.caches.push((name.clone(), db.cache(&name)?.stats()?));
        }
        Ok(all)
    }

    pub fn as_json(&self) -> [(&'static str, Value); 3] {
        let queues = self.queues.iter().map(|(name, queue)| {
            json!({
                "name": name,
                "ready": queue.ready,
                "delayed": queue.delayed,
                "claimed": queue.claimed,
                "failed": queue.failed,
                "oldest": queue.oldest.map(|age| age.as_secs_f64()),
            })
        });
        let caches = self.caches.iter().map(|(name, cache)| {
            json!({
                "name": name,
                "entries": cache.entries,
                "bytes": cache.bytes,
                "max_bytes": cache.max_bytes,
                "hits": cache.hits,
                "misses": cache.misses,
                "hit_rate": hit_rate(cache.hits, cache.misses),
                "evictions": cache.evictions,
            })
        });
        let locks = self.locks.iter().map(
            |lock| json!({"name": lock.name, "limit": lock.limit, "holders": lock.holders, "waiters": lock.waiters}),
        );
        [("queues", queues.collect()), ("caches", caches.collect()), ("locks", locks.collect())]
    }

    /// For each kind of which there are any: a heading, and a line for each.
    pub fn as_panels(&self) -> Vec<Vec<String>> {
        let queues = self.queues.iter().map(|(name, queue)| {
            let [ready, delayed, claimed, failed] =
                [queue.ready, queue.delayed, queue.claimed, queue.failed].map(grouped);
            [
                escape::one_line(name),
                ready,
                delayed,
                claimed,
                failed,
                queue.oldest.map_or("-".into(), units::time),
            ]
        });
        let caches = self.caches.iter().map(|(name, cache)| {
            let [used, bound] = [cache.bytes, cache.max_bytes].map(size);
            let rate = percent(hit_rate(cache.hits, cache.misses));
            [escape::one_line(name), grouped(cache.entries), used, bound, rate, grouped(cache.evictions)]
        });
        let locks = self.locks.iter().map(|lock| {
            let mut holders: Vec<_> = lock.holders.iter().take(HOLDERS_SHOWN).map(u32::to_string).collect();
            holders.extend(
                (lock.holders.len() > HOLDERS_SHOWN)
                    .then(|| format!("+{}", lock.holders.len() - HOLDERS_SHOWN)),
            );
            [escape::one_line(&lock.name), grouped(lock.limit), grouped(lock.waiters), holders.join(" ")]
        });
        let panels = [
            panel(["queue", "ready", "delayed", "claimed", "failed", "oldest"], queues),
            panel(["cache", "entries", "size", "bound", "hit rate", "evictions"], caches),
            panel(["lock", "limit", "waiting", "held by"], locks),
        ];
        panels.into_iter().filter(|panel| panel.len() > 1).collect()
    }
}

/// The first column is set to the left, and the others to the right.
fn panel<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max));
    let line = |row: &[String; N]| {
        let figures: String =
            row.iter().zip(widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}")).collect();
        format!("{:<1$}{figures}", row[0], widths[0])
    };
    rows.iter().map(line).collect()
}
