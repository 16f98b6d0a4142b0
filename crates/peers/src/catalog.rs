//! Every row that can be measured: its workload, engines, client counts and targets.

use latchwork::log::SyncMethod;
use latchwork_bench::store::plan::Mix;

use crate::cold;
use crate::postgres::pgbench::Script;
use crate::probes::Probe;
use crate::values::Access;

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
        cache: Cache,
    },
    /// Values of `size` bytes, all cached.
    Values {
        size: usize,
        access: Access,
    },
    /// The data file after a random load of values of `size` bytes.
    Space {
        size: usize,
    },
    Cold(cold::Task),
    Scan,
    Load(Cache),
    Size {
        sorted: bool,
    },
    Server(Script),
    Probe(Probe),
}

/// How a store's cache compares with its data.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    Ample,
    /// A twelfth of the keys and values.
    Twelfth,
    /// `Fixtures::small_cache`, for twice the usual keys.
    Outgrown,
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
    /// Whether its runs last for `--long-seconds`.
    pub is_long: bool,
}

impl Row {
    fn new(name: &str, title: &str, work: Work, engines: &[&'static str], clients: &[usize]) -> Self {
        let (name, title, engines, clients) = (name.into(), title.into(), engines.into(), clients.into());
        Self {
            name,
            title,
            work,
            engines,
            clients,
            own_clients: Vec::new(),
            targets: Vec::new(),
            is_long: false,
        }
    }

    fn long(self) -> Self {
        Self { is_long: true, ..self }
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

/// `sizes` are those of the sweep's values.
pub fn rows(sizes: &[usize]) -> Vec<Row> {
    let mut rows = stores();
    rows.extend(past_the_cache().into_iter().chain(larger_values()).chain(sweep(sizes)).map(Row::long));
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

fn probes() -> Vec<Row> {
    let row =
        |(name, title, probe)| Row::new(&format!("probe-{name}"), title, Work::Probe(probe), &[OURS], &[1]);
    let usual = [
        ("stall", "Through two checkpoints", Probe::Stall),
        ("chaos", "Kills among 64 writers", Probe::Chaos),
        ("idle", "An idle process", Probe::Idle),
        ("command", "`latchwork get` on a small closed database", Probe::Command),
        ("scale", "Time for each operation", Probe::Scale),
        ("recovery", "Recovery", Probe::Recovery),
        ("neighbours", "A small relaxed put", Probe::Neighbours),
        ("churn", "Loading and deleting for ever", Probe::Churn),
        ("queue", "A queue", Probe::Queue),
        ("cold", "Cold data", Probe::Cold),
    ];
    let long = [
        ("outgrow", "Through a small cache", Probe::Outgrow),
        ("overwrite", "One 2 MB value, overwritten", Probe::Overwrite),
    ];
    usual.map(row).into_iter().chain(long.map(row).map(Row::long)).collect()
}

/// latchwork alone, with other mixes and settings.
fn variations() -> Vec<Row> {
    let row = |name, title, work| Row::new(name, title, work, &[OURS], &[1, 64]);
    let store = |mix, zipfian, durable| Work::Store { mix, zipfian, durable, cache: Cache::Ample };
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
        pool("pool-10x", "Pool, 10 times too small", 10.0, 1.0)
            .rate(&[1, 2], 1.5, postgres)
            .rate(&[64], 1.3, postgres)
            .long(),
        pool("pool-12x", "Pool, 12 times too small", POOL_FILE, 1.0),
        pool("pool-1.5x", "Pool, 1.5 times too small", POOL_FILE, 8.0),
    ]);
    rows
}

/// The most data that a pool row reads.
pub const POOL_FILE: f64 = 12.0;

fn past_the_cache() -> [Row; 6] {
    let outgrown = |name, title: &str, work, clients, ratio| {
        let title = format!("Past the cache: {title}");
        Row::new(name, &title, work, &[OURS, "rocksdb"], &[clients]).rate(
            &[clients],
            ratio,
            Against::Engine("rocksdb"),
        )
    };
    let put =
        |durable| Work::Store { mix: Mix::GetPut(100), zipfian: false, durable, cache: Cache::Outgrown };
    let cold = |name, title, task| Row::new(name, title, Work::Cold(task), &[OURS, "rocksdb", "lmdb"], &[1]);
    [
        outgrown("past-load", "durable load (rows)", Work::Load(Cache::Outgrown), 1, 1.0),
        outgrown("past-durable", "durable put", put(true), 64, 2.0),
        outgrown("past-relaxed", "relaxed put", put(false), 2, 1.2),
        cold("cold-get", "Cold data: get", cold::Task::Get),
        cold("cold-put", "Cold data: relaxed put", cold::Task::Put),
        cold("cold-scan", "Cold data: full scan (rows)", cold::Task::Scan),
    ]
}

/// The engines that are given values of every size.
pub const SIZED: [&str; 4] = [OURS, "lmdb", "rocksdb", "sqlite"];

fn larger_values() -> [Row; 4] {
    use Access::{DurablePut, Get, RelaxedPut};
    let row = |name, title, size, access, clients: &[usize]| {
        Row::new(name, title, Work::Values { size, access }, &SIZED, clients)
    };
    let (lmdb, rocksdb) = (Against::Engine("lmdb"), Against::Engine("rocksdb"));
    [
        row("value-3k-put", "3 KB values: relaxed put", 3000, RelaxedPut, &[1]).rate(&[1], 1.5, rocksdb),
        row("value-3k-get", "3 KB values: get", 3000, Get, &[1]).rate(&[1], 0.9, lmdb),
        row("value-1m-put", "1 MB values: durable put", 1_000_000, DurablePut, &[8]).rate(&[8], 1.0, lmdb),
        row("value-1m-get", "1 MB values: get", 1_000_000, Get, &[1]).rate(&[1], 0.7, lmdb),
    ]
}

/// Several lie just above a power of two, where a store that rounds up to pages wastes most.
pub const USUAL_SIZES: [usize; 14] =
    [16, 100, 300, 1000, 2000, 3000, 4100, 8200, 33_000, 100_000, 300_000, 1_000_000, 10_000_000, 64_000_000];

/// The size of the values in the row of this name, if it belongs to the sweep.
pub fn sweep_size(row: &str) -> Option<usize> {
    row.strip_prefix("sweep-")?.split_once('-')?.1.parse().ok()
}

fn sweep(sizes: &[usize]) -> impl Iterator<Item = Row> {
    sizes.iter().flat_map(|&size| {
        let row = |name, title, work| {
            let title = format!("{} values: {title}", size_label(size));
            Row::new(&format!("sweep-{name}-{size}"), &title, work, &SIZED, &[1])
        };
        let space = row("space", "data file after a random load", Work::Space { size });
        [
            row("put", "relaxed put", Work::Values { size, access: Access::RelaxedPut }),
            row("get", "get", Work::Values { size, access: Access::Get }),
            match size {
                ..100 => space,
                100 => space.target(&[1], Metric::Size, 1.35, Against::Raw),
                101..=2048 => space.target(&[1], Metric::Size, 1.45, Against::Raw),
                _ => space.target(&[1], Metric::Size, 1.25, Against::Raw),
            },
        ]
    })
}

pub fn size_label(bytes: usize) -> String {
    match bytes {
        ..1000 => format!("{bytes} B"),
        1000..1_000_000 => format!("{} KB", bytes as f64 / 1e3),
        _ => format!("{} MB", bytes as f64 / 1e6),
    }
}

fn stores() -> Vec<Row> {
    use Against::{Best, Engine, Nothing, OwnPeak, Raw};
    let work = |mix, zipfian, durable, cache| Work::Store { mix, zipfian, durable, cache };
    let uniform = |name, title, mix, durable, clients: &[usize]| {
        Row::new(name, title, work(mix, false, durable, Cache::Ample), &EMBEDDED, clients)
    };
    let ycsb =
        |name, title, mix| Row::new(name, title, work(mix, true, true, Cache::Ample), &EMBEDDED, &[64]);
    let once = |name, title, work| Row::new(name, title, work, &EMBEDDED, &[1]);
    let batch = |rows, clients: &[usize]| {
        let (name, title) = (format!("batch-{rows}"), format!("Durable batches of {rows} scattered keys"));
        let work = work(Mix::Batch(rows), false, true, Cache::Ample);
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
            work(get, false, true, Cache::Twelfth),
            &EMBEDDED,
            &[1, 64],
        )
        .without("lmdb")
        .rate(&[1, 64], 1.5, Engine("sqlite")),
        once("scan", "Full scan (rows)", Work::Scan).rate(&[1], 1.0, Engine("lmdb")),
        once("load", "Durable load, batches of 10,000 random keys (rows)", Work::Load(Cache::Ample)).rate(
            &[1],
            1.3,
            Best,
        ),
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
            work(Mix::Add, false, true, Cache::Ample),
            &[OURS, "sqlite", PGBENCH],
            &[64],
        )
        .rate(&[64], 8.0, Engine("sqlite")),
        once("size-random", "Data file after a random load", Work::Size { sorted: false })
            .without("redb-processes")
            .target(&[1], Metric::Size, 1.35, Raw),
        once("size-sorted", "Data file after a sorted load", Work::Size { sorted: true })
            .without("redb-processes")
            .target(&[1], Metric::Size, 1.25, Raw),
    ]
}
