//! The history: feeds, what is kept for them, and replicas that replay it.

#[path = "../support/mod.rs"]
mod support;

mod feed;
mod mirror;
mod order;
mod replica;
mod retention;

use std::time::Duration;

use latchwork::changes::{Change, Feed, Position};
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Options};
use support::Site;

const HOUR: Duration = Duration::from_secs(3600);

/// A few commits fill a segment and bring a checkpoint, and one of over 8 keys is large.
fn cramped() -> Options {
    let options = Options::new().durability(Durability::Relaxed).cache_size(2 << 20).most_small_writes(8);
    options.log_sizes(128 << 10, 128 << 10).checkpoint_every(256 << 10)
}

fn open(site: &Site) -> Db {
    cramped().open(site.path("db")).unwrap()
}

fn consumer(db: &Db, name: &str) -> Feed {
    db.changes().consumer(name).open().unwrap()
}

/// Each commit that there is now, with its changes in words.
fn drain(feed: &mut Feed) -> Vec<(Position, String)> {
    let mut commits = Vec::new();
    while let Some(commit) = feed.next_commit_within(Duration::ZERO).unwrap() {
        let position = commit.position();
        commits.push((position, Vec::from_iter(commit.map(|change| describe(&change.unwrap()))).join(", ")));
    }
    commits
}

fn words(feed: &mut Feed) -> Vec<String> {
    drain(feed).into_iter().map(|(_, words)| words).collect()
}

fn describe(change: &Change) -> String {
    let (table, text) = (change.table(), |bytes: &[u8]| bytes.escape_ascii().to_string());
    match change {
        Change::CreateTable { .. } => format!("create {table}"),
        Change::DropTable { .. } => format!("drop {table}"),
        Change::Put { key, value, expires, .. } => {
            format!(
                "{table}/{}={}{}",
                text(key),
                text(value),
                if expires.is_some() { " for a time" } else { "" }
            )
        }
        Change::Delete { key, .. } => format!("delete {table}/{}", text(key)),
        Change::Expire { key, .. } => format!("expire {table}/{}", text(key)),
        Change::DeleteRange { start, end, .. } => {
            format!("delete {table}/{}..{}", text(start), text(end.as_deref().unwrap_or_default()))
        }
        other => panic!("{other:?}"),
    }
}
