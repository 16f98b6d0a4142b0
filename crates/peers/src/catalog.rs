//! Every row that can be measured: its workload, engines, client counts and targets.

use latchwork::log::SyncMethod;
use latchwork_bench::store::plan::Mix;

use crate::postgres::pgbench::Script;
use crate::probes::Probe;

pub const OURS: &str = "latchwork";
/// The pool read without a guard. It is shown, but no target rests on it.
pub const OPTIMISTIC: &str = "latchwork-optimistic";
pub const POSTGRES: &str = "postgres";
pub const PGBENCH: &str = "pgbench";

/// In the order of their speed at loading, so that `--economy` knows early what there is to beat.
const EMBEDDED: [&str; 8] =
    [OURS, "fjall", "rocksdb", "berkeleydb", "lmdb", "sqlite", "redb", "redb-processes"];

#[derive(Clone, Copy)]
pub enum Work {
    Latch {
        readers: u64,
    },
    Log {
        size: usize,
        synced: bool,
        in_memory: bool,
    },
    /// latchwork's log on disk, with other than the usual settings.
    LogWith {
        size: usize,
        synced: bool,
        settings: LogSettings,
    },
    Progress,
    /// Both in units of 128 MiB, at a million keys.
    Pool {
        data: f64,
        cache: f64,
        huge_pages: bool,
    },
    Store {
        mix: Mix,
        zipfian: bool,
        durable: bool,
        small_cache: bool,
    },
    Scan,
    Load,
    Size {
        sorted: bool,
    },
    Server(Script),
    Probe(Probe),
}

#[derive(Clone, Copy)]
pub struct LogSettings {
    pub ring_size: usize,
    pub segment_size: u64,
    pub sync_method: SyncMethod,
}

/// The same as PostgreSQL is given.
pub const USUAL_LOG: LogSettings =
    LogSettings { ring_size: 16 << 20, segment_size: 16 << 20, sync_method: SyncMethod::Direct };

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Rate,
    P99,
    Starved,
    Size,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Against {
    Engine(&'static str),
    /// The best embedded peer in the same cell.
    Best,
    OwnPeak,
    OwnAt(usize),
    /// The bytes of the keys and values.
    Raw,
    Nothing,
}

#[derive(Clone, Copy)]
pub struct Target {
    pub clients: usize,
    pub metric: Metric,
    pub against: Against,
    /// The least ratio for a rate, and the greatest for anything else.
    pub ratio: f64,
}

pub struct Row {
    pub name: String,
    pub title: String,
    pub work: Work,
    pub engines: Vec<&'static str>,
    pub clients: Vec<usize>,
    /// Counts at which only latchwork runs, unless `--clients` asks for them.
    pub own_clients: Vec<usize>,
    pub targets: Vec<Target>,
}

impl Row {
    fn new(name: &str, title: &str, work: Work, engines: &[&'static str], clients: &[usize]) -> Self {
        let (name, title, engines, clients) = (name.into(), title.into(), engines.into(), clients.into());
        Self { name, title, work, engines, clients, own_clients: Vec::new(), targets: Vec::new() }
    }

    fn target(mut self, counts: &[usize], metric: Metric, ratio: f64, against: Against) -> Self {
        for &clients in counts {
            self.targets.push(Target { clients, metric, against, ratio });
            if !self.clients.contains(&clients) && !self.own_clients.contains(&clients) {
                self.own_clients.push(clients);
            }
        }
        self
    }

    fn rate(self, counts: &[usize], ratio: f64, against: Against) -> Self {
        self.target(counts, Metric::Rate, ratio, against)
    }

    fn with(mut self, engine: &'static str) -> Self {
        self.engines.push(engine);
        self
    }

    fn without(mut self, engine: &str) -> Self {
        self.engines.retain(|&other| other != engine);
        self
    }

    /// Whether some target depends on this cell.
    pub fn needs(&self, engine: &str, clients: usize) -> bool {
        matches!(self.work, Work::Probe(_))
            || self.targets.iter().any(|target| match target.against {
                _ if engine == OURS => true,
                Against::Engine(name) => target.clients == clients && engine == name,
                Against::Best => target.clients == clients && is_embedded_peer(engine),
                _ => false,
            })
    }
}

pub fn is_embedded_peer(engine: &str) -> bool {
    EMBEDDED[1..].contains(&engine)
}

pub fn rows() -> Vec<Row> {
    let mut rows = stores();
    rows.extend(layers());
    rows.extend(probes());
    rows.extend(variations());
    rows.extend(
        [
            ("insert", "one-row insert", Script::Insert),
            ("message", "pg_logical_emit_message", Script::EmitMessage),
            ("txid", "txid_current()", Script::TransactionId),
            ("select", "select-only", Script::Builtin("select-only")),
            ("update", "simple-update", Script::Builtin("simple-update")),
        ]
        .map(|(name, title, script)| {
            let (name, title) = (format!("server-{name}"), format!("A PostgreSQL server: {title}"));
            Row::new(&name, &title, Work::Server(script), &[PGBENCH], &[1, 64])
        }),
    );
    rows
}

fn probes() -> [Row; 9] {
    [
        ("stall", "Through two checkpoints", Probe::Stall),
        ("chaos", "Kills among 64 writers", Probe::Chaos),
        ("idle", "An idle process", Probe::Idle),
        ("command", "`latchwork get` on a small closed database", Probe::Command),
        ("scale", "Time for each operation", Probe::Scale),
        ("recovery", "Recovery", Probe::Recovery),
        ("neighbours", "A small relaxed put", Probe::Neighbours),
        ("churn", "Loading and deleting for ever", Probe::Churn),
        ("queue", "A queue", Probe::Queue),
    ]
    .map(|(name, title, probe)| Row::new(&format!("probe-{name}"), title, Work::Probe(probe), &[OURS], &[1]))
}

/// latchwork alone, with other mixes and settings.
fn variations() -> Vec<Row> {
    let row = |name, title, work| Row::new(name, title, work, &[OURS], &[1, 64]);
    let store = |mix, zipfian, durable| Work::Store { mix, zipfian, durable, small_cache: false };
    let mixed = |writes, zipfian| store(Mix::GetUpdate(writes), zipfian, true);
    let unsynced = |settings| Work::LogWith { size: 4 << 10, synced: false, settings };
    let ring = |ring_size| unsynced(LogSettings { ring_size, ..USUAL_LOG });
    let synced = |sync_method| Work::LogWith {
        size: 256,
        synced: true,
        settings: LogSettings { sync_method, ..USUAL_LOG },
    };
    let long_segments = unsynced(LogSettings { segment_size: 64 << 20, ..USUAL_LOG });
    let small_pages = Work::Pool { data: 0.75, cache: 1.0, huge_pages: false };
    vec![
        row("mixed-95", "95% gets, 5% durable updates, uniform", mixed(5, false)),
        row("mixed-95-zipf", "95% gets, 5% durable updates, Zipfian", mixed(5, true)),
        row("mixed-80", "80% gets, 20% durable updates, uniform", mixed(20, false)),
        row("mixed-80-zipf", "80% gets, 20% durable updates, Zipfian", mixed(20, true)),
        row("incr-relaxed", "Relaxed add to one key", store(Mix::Add, false, false)),
        Row::new("progress", "Progress values published", Work::Progress, &[OURS], &[2, 16, 256]),
        row("log-ring-128k", "Log, 4 KiB, unsynced, ring of 128 KiB", ring(128 << 10)),
        row("log-ring-1g", "Log, 4 KiB, unsynced, ring of 1 GiB", ring(1 << 30)),
        row("log-segment-64m", "Log, 4 KiB, unsynced, segments of 64 MiB", long_segments),
        row("log-fdatasync", "Log, 256 B, each synced with fdatasync", synced(SyncMethod::Fdatasync)),
        row("log-fsync", "Log, 256 B, each synced with fsync", synced(SyncMethod::Fsync)),
        row("pool-small", "Pool, data fits, without huge pages", small_pages),
    ]
}

fn layers() -> Vec<Row> {
    let postgres = Against::Engine(POSTGRES);
    let latch = |name, title, readers| {
        let engines = [OURS, POSTGRES, "pthread", "parking_lot"];
        Row::new(name, title, Work::Latch { readers }, &engines, &[1, 2, 16, 256])
    };
    let log = |name: &str, title: &str, size, synced, in_memory| {
        Row::new(name, title, Work::Log { size, synced, in_memory }, &[OURS, POSTGRES], &[1, 64, 512])
    };
    let pool = |name, title, data, cache| {
        Row::new(
            name,
            title,
            Work::Pool { data, cache, huge_pages: true },
            &[OURS, POSTGRES, OPTIMISTIC],
            &[1, 2, 64],
        )
    };
    let mut rows = vec![
        latch("latch", "Latch, exclusive", 0)
            .rate(&[1], 1.2, postgres)
            .rate(&[2, 16, 256], 2.5, postgres)
            .rate(&[4096], 0.8, Against::OwnAt(16)),
        latch("latch-read80", "Latch, 80% readers", 80),
        latch("latch-read95", "Latch, 95% readers", 95),
        log("log-16", "Log, 16 B, unsynced", 16, false, false).rate(&[1, 64, 512], 1.5, postgres),
        log("log-synced", "Log, 256 B, each synced", 256, true, false)
            .with("okaywal")
            .rate(&[1], 1.0, postgres)
            .rate(&[64], 1.5, postgres)
            .rate(&[512], 2.0, postgres)
            .rate(&[4096], 0.5, Against::OwnPeak),
    ];
    for (name, label, size) in
        [("4k", "4 KiB", 4 << 10), ("64k", "64 KiB", 64 << 10), ("1m", "1 MiB", 1 << 20)]
    {
        for (place, ratio) in [("disk", 1.0), ("tmpfs", 1.5)] {
            let title = format!("Log, {label}, unsynced, on {place}");
            let row = log(&format!("log-{name}-{place}"), &title, size, false, place == "tmpfs");
            // The target is for the whole range of sizes; its two ends stand for it.
            rows.push(if name == "64k" { row } else { row.rate(&[1, 64, 512], ratio, postgres) });
        }
    }
    rows.extend([
        pool("pool-fits", "Pool, data fits", 0.75, 1.0).rate(&[1, 2, 64], 3.0, postgres),
        pool("pool-10x", "Pool, 10 times too small", 10.0, 1.0).rate(&[1, 2, 64], 1.3, postgres),
        pool("pool-12x", "Pool, 12 times too small", POOL_FILE, 1.0),
        pool("pool-1.5x", "Pool, 1.5 times too small", POOL_FILE, 8.0),
    ]);
    rows
}

/// The most data that a pool row reads.
pub const POOL_FILE: f64 = 12.0;

fn stores() -> Vec<Row> {
    use Against::{Best, Engine, Nothing, OwnPeak, Raw};
    let work = |mix, zipfian, durable, small_cache| Work::Store { mix, zipfian, durable, small_cache };
    let uniform = |name, title, mix, durable, clients: &[usize]| {
        Row::new(name, title, work(mix, false, durable, false), &EMBEDDED, clients)
    };
    let ycsb = |name, title, mix| Row::new(name, title, work(mix, true, true, false), &EMBEDDED, &[64]);
    let once = |name, title, work| Row::new(name, title, work, &EMBEDDED, &[1]);
    let batch = |rows, clients: &[usize]| {
        let (name, title) = (format!("batch-{rows}"), format!("Durable batches of {rows} scattered keys"));
        let work = work(Mix::Batch(rows), false, true, false);
        Row::new(&name, &title, work, &[OURS, "rocksdb"], clients).rate(clients, 2.0, Engine("rocksdb"))
    };
    let (put, get) = (Mix::GetPut(100), Mix::GetPut(0));
    vec![
        uniform("put-durable", "Durable put", put, true, &[1, 64, 512])
            .with(PGBENCH)
            .rate(&[1], 1.15, Best)
            .rate(&[64, 512], 2.5, Best)
            .rate(&[64], 10.0, Engine("sqlite"))
            .rate(&[64, 512], 20.0, Engine("sqlite"))
            .rate(&[4096], 0.5, OwnPeak)
            .target(&[4096], Metric::Starved, 0.0, Nothing)
            .target(&[64, 512], Metric::P99, 0.5, Best),
        uniform("put-relaxed", "Relaxed put", put, false, &[1, 2, 64, 512])
            .without("redb-processes")
            .with(PGBENCH)
            .rate(&[1], 3.0, Best)
            .rate(&[2, 64, 512], 4.0, Best),
        batch(10, &[64]),
        batch(300, &[8, 64]),
        batch(5000, &[8]),
        uniform("get", "Get", get, true, &[1, 2, 64]).with(PGBENCH).rate(&[1, 2, 64], 1.2, Engine("lmdb")),
        // LMDB has no cache of its own to make small.
        Row::new(
            "get-12x",
            "Get, data 12 times the cache",
            work(get, false, true, true),
            &EMBEDDED,
            &[1, 64],
        )
        .without("lmdb")
        .rate(&[1, 64], 1.5, Engine("sqlite")),
        once("scan", "Full scan (rows)", Work::Scan).rate(&[1], 1.0, Engine("lmdb")),
        once("load", "Durable load, batches of 10,000 random keys (rows)", Work::Load).rate(&[1], 1.3, Best),
        ycsb("ycsb-a", "YCSB A, durable", Mix::GetPut(50)).rate(&[64], 2.0, Best),
        ycsb("ycsb-b", "YCSB B, durable", Mix::GetPut(5)),
        ycsb("ycsb-c", "YCSB C", get),
        ycsb("ycsb-d", "YCSB D, durable", Mix::ReadLatest),
        ycsb("ycsb-e", "YCSB E, durable", Mix::ShortScans),
        ycsb("ycsb-f", "YCSB F, durable", Mix::GetUpdate(50)).rate(&[64], 2.0, Best),
        uniform("transfer", "Durable transfer", Mix::Transfer, true, &[1, 64]),
        Row::new(
            "incr",
            "Durable add to one key",
            work(Mix::Add, false, true, false),
            &[OURS, "sqlite", PGBENCH],
            &[64],
        )
        .rate(&[64], 8.0, Engine("sqlite")),
        once("size-random", "Data file after a random load", Work::Size { sorted: false })
            .without("redb-processes")
            .target(&[1], Metric::Size, 1.7, Raw),
        once("size-sorted", "Data file after a sorted load", Work::Size { sorted: true })
            .without("redb-processes")
            .target(&[1], Metric::Size, 1.25, Raw),
    ]
}
