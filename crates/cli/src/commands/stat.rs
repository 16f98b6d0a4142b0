//! `stat`: what a database holds and who is using it, for people, as JSON or for Prometheus.

use latchwork::{Stats, TableSize};
use serde_json::{Value, json};

use crate::database::Database;
use crate::failure::Result;
use crate::followers::Followers;
use crate::progress::Progress;
use crate::structures::Structures;
use crate::units::{self, counted, grouped, hit_rate, percent, ratio, size};
use crate::{escape, interrupt, output, prometheus};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Leave out the tables, whose sizes take a scan to find
    #[arg(long)]
    no_tables: bool,
}

type Tables = Vec<(String, TableSize)>;

pub fn run(args: Args) -> Result<()> {
    let db = args.database.open_to_read()?;
    // Before the scan, which would show in the cache's figures.
    let mut stats = db.stats()?;
    stats.processes.sort_unstable();
    let (structures, followers, mut tables) = (Structures::read(&db)?, Followers::read(&db)?, None);
    if !args.no_tables {
        let _progress = Progress::spinner("measuring");
        let measure = |name: String| {
            interrupt::check()?;
            let size = db.table(&name)?.size()?;
            Ok((name, size))
        };
        tables = Some(db.tables()?.into_iter().map(measure).collect::<Result<Tables>>()?);
    }
    let path = db.path().to_owned();
    db.close()?;
    output::print(if args.json {
        without_controls(&as_json(&stats, tables.as_ref(), &structures, &followers).to_string()) + "\n"
    } else if args.prometheus {
        prometheus::report(&path, &stats, &tables.unwrap_or_default(), &structures, &followers)
    } else {
        as_text(&stats, tables.as_ref(), &structures, &followers)
    })
}

fn as_json(stats: &Stats, tables: Option<&Tables>, structures: &Structures, followers: &Followers) -> Value {
    let table = |(name, size): &(String, TableSize)| {
        json!({
            "name": name,
            "entries": size.entries,
            "key_bytes": size.key_bytes,
            "value_bytes": size.value_bytes,
        })
    };
    let waits = stats.waits.iter().map(
        |group| json!({"group": group.name, "waits": group.waits, "seconds": group.wait_time.as_secs_f64()}),
    );
    let blocked = stats
        .blocked
        .iter()
        .map(|client| json!({"pid": client.pid, "group": client.group, "holder": client.holder}));
    let oldest_snapshot = stats
        .oldest_snapshot
        .as_ref()
        .map(|holder| json!({"pid": holder.pid, "log_bytes_behind": holder.log_bytes_behind}));
    let mut report = json!({
        "tables": tables.map(|tables| Value::from_iter(tables.iter().map(table))),
        "data_bytes": stats.data_bytes,
        "log_bytes": stats.log_bytes,
        "pages": stats.pages,
        "free_pages": stats.free_pages,
        "log_since_checkpoint": stats.log_since_checkpoint,
        "cache_size": stats.cache_size,
        "cache_used": stats.cache_used,
        "cache_hits": stats.cache_hits,
        "cache_misses": stats.cache_misses,
        "cache_hit_rate": hit_rate(stats.cache_hits, stats.cache_misses),
        "commits": stats.commits,
        "conflicts": stats.conflicts,
        "syncs": stats.syncs,
        "group_size": ratio(stats.commits, stats.syncs),
        "resets": stats.resets,
        "checkpoints": stats.checkpoints,
        "region": stats.region.as_ref().map(|path| path.to_string_lossy()),
        "huge_pages": stats.huge_pages,
        "max_clients": stats.max_clients,
        "processes": stats.processes,
        "oldest_snapshot": oldest_snapshot,
        "waits": Value::from_iter(waits),
        "blocked": Value::from_iter(blocked),
    });
    structures.as_json().into_iter().chain(followers.as_json()).for_each(|(kind, list)| report[kind] = list);
    report
}

/// `serde_json` escapes only the ASCII controls, and a table's name may hold others.
fn without_controls(json: &str) -> String {
    let spell = |c: char| match escape::is_unsafe(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.into(),
    };
    json.chars().map(spell).collect()
}

fn as_text(stats: &Stats, tables: Option<&Tables>, structures: &Structures, followers: &Followers) -> String {
    let mut text = tables.map(tables_as_text).unwrap_or_default();
    text.extend(structures.as_panels().iter().map(|panel| panel.join("\n") + "\n\n"));
    let mut line = |label: &str, value: String| {
        text += &format!("{label:<22}{}\n", escape::one_line(&value));
    };
    let or_none = |value: Option<String>| value.unwrap_or("none".into());
    let (pages, free) = (grouped(stats.pages), grouped(stats.free_pages));
    line("data file", format!("{}, {pages} pages, {free} free", size(stats.data_bytes)));
    line("log files", size(stats.log_bytes));
    line("log since checkpoint", size(stats.log_since_checkpoint));
    line("cache", format!("{} of {} used", size(stats.cache_used), size(stats.cache_size)));
    line("cache hit rate", percent(hit_rate(stats.cache_hits, stats.cache_misses)));
    line("cache hits", grouped(stats.cache_hits));
    line("cache misses", grouped(stats.cache_misses));
    line("commits", grouped(stats.commits));
    line("conflicts", grouped(stats.conflicts));
    line("syncs", grouped(stats.syncs));
    let group_size = ratio(stats.commits, stats.syncs);
    line("group size", group_size.map_or("-".into(), |size| format!("{size:.1} commits a sync")));
    line("checkpoints", grouped(stats.checkpoints));
    line("resets", grouped(stats.resets));
    line("region", or_none(stats.region.as_ref().map(|path| path.display().to_string())));
    line("huge pages", if stats.huge_pages { "yes" } else { "no" }.into());
    line("max clients", grouped(stats.max_clients));
    line("processes", processes(&stats.processes));
    let holder = stats.oldest_snapshot.as_ref();
    let holder = holder.map(|it| format!("process {}, {} of log behind", it.pid, size(it.log_bytes_behind)));
    line("oldest snapshot", or_none(holder));
    followers.as_lines().into_iter().for_each(|(label, value)| line(label, value));
    for group in stats.waits.iter().filter(|group| group.waits > 0) {
        let (waits, time) = (grouped(group.waits), units::time(group.wait_time));
        line("waits", format!("{}: {waits}, {time} in all", group.name));
    }
    for client in &stats.blocked {
        let holder = client.holder.map(|pid| format!(", held by process {pid}")).unwrap_or_default();
        line("blocked", format!("process {} on {}{holder}", client.pid, client.group));
    }
    if stats.blocked.is_empty() {
        line("blocked", "none".into());
    }
    text
}

fn tables_as_text(tables: &Tables) -> String {
    if tables.is_empty() {
        return "no tables\n\n".into();
    }
    let mut rows = vec![["table", "entries", "keys", "values"].map(String::from)];
    rows.extend(tables.iter().map(|(name, table)| {
        [escape::one_line(name), grouped(table.entries), size(table.key_bytes), size(table.value_bytes)]
    }));
    let width = rows.iter().map(|[name, ..]| name.chars().count()).fold(0, usize::max);
    let lines = rows.iter().map(|[name, entries, keys, values]| {
        format!("{name:<width$} {entries:>14} {keys:>11} {values:>11}\n")
    });
    lines.chain(["\n".into()]).collect()
}

fn processes(pids: &[u32]) -> String {
    const LISTED: usize = 20;
    let name = |&pid: &u32| match pid == std::process::id() {
        true => format!("{pid} (this one)"),
        false => pid.to_string(),
    };
    let mut list: Vec<_> = pids.iter().take(LISTED).map(name).collect();
    match pids.len() {
        0 => return "none".into(),
        1..=LISTED => {}
        all => list.push(format!("and more: --json lists all {}", counted(all as u64, "process"))),
    }
    list.join(", ")
}
