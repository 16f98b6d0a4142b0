//! What `stat` shows of those who follow a database, and of what a replica follows.

use std::time::Duration;

use latchwork::Db;
use latchwork::changes::Consumer;
use latchwork_archive::{ReplicaStatus, format_time, replica_status};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::units::{self, size};

pub struct Followers {
    pub consumers: Vec<Consumer>,
    /// For each, the process that archives under that name.
    archivers: Vec<Option<u32>>,
    replica: Option<ReplicaStatus>,
}

impl Followers {
    pub fn read(db: &Db) -> Result<Self> {
        let (consumers, locks) = (db.consumers()?, db.locks()?);
        let holder = |consumer: &Consumer| {
            locks.iter().find(|lock| lock.name == consumer.name)?.holders.first().copied()
        };
        Ok(Self {
            archivers: consumers.iter().map(holder).collect(),
            consumers,
            replica: replica_status(db)?,
        })
    }

    /// Since the replica was last known to have all of its archive.
    pub fn replica_lag(&self) -> Option<Duration> {
        self.replica
            .as_ref()
            .map(|replica| replica.caught_up.unwrap_or(replica.at.time).elapsed().unwrap_or_default())
    }

    pub fn as_json(&self) -> [(&'static str, Value); 2] {
        let consumers = self.consumers.iter().map(|consumer| {
            json!({
                "name": consumer.name,
                "position": consumer.position.to_string(),
                "lag": (!consumer.has_fallen_behind).then_some(consumer.lag.as_secs_f64()),
                "behind_bytes": consumer.behind_bytes,
                "max_bytes": consumer.max_bytes,
                "has_fallen_behind": consumer.has_fallen_behind,
            })
        });
        let replica = self.replica.as_ref().map(|replica| {
            json!({
                "url": replica.url,
                "position": replica.at.position.to_string(),
                "time": format_time(replica.at.time),
                "lag": self.replica_lag().map(|lag| lag.as_secs_f64()),
            })
        });
        [("consumers", consumers.collect()), ("replica", replica.into())]
    }

    /// Each with its label.
    pub fn as_lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::new();
        for (consumer, archiver) in self.consumers.iter().zip(&self.archivers) {
            let state = match consumer.behind_bytes {
                _ if consumer.has_fallen_behind => "has fallen behind, and must start again".into(),
                0 => "up to date".into(),
                bytes => format!(
                    "lag {}, {} of at most {}",
                    units::time(consumer.lag),
                    size(bytes),
                    size(consumer.max_bytes)
                ),
            };
            lines.push(
                match (consumer.name.strip_prefix("archive ").filter(|url| url.contains("://")), archiver) {
                    (Some(url), Some(pid)) => ("archive", format!("{url}: {state}; process {pid}")),
                    (Some(url), None) => ("archive", format!("{url}: {state}; NOT RUNNING")),
                    (None, _) => ("consumer", format!("{}: {state}", consumer.name)),
                },
            );
        }
        if let (Some(replica), Some(lag)) = (&self.replica, self.replica_lag()) {
            lines.push(("replica of", format!("{}, caught up {} ago", replica.url, units::time(lag))));
            lines.push(("last commit", replica.at.to_string()));
        }
        lines
    }
}
