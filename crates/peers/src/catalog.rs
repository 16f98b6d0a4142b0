//! Every row that can be measured: its workload, engines, client counts and targets.

use latchwork_bench::store::plan::Mix;

use crate::cold;
use crate::pipelined::IN_FLIGHT;
use crate::probes::Probe;
use crate::values::Access;

pub const OURS: &str = "latchwork";
/// The pool read without a guard. It is shown, but no target rests on it.
pub const OPTIMISTIC: &str = "latchwork-optimistic";
pub const POSTGRES: &str = "postgres";
pub const PGBENCH: &str = "pgbench";

/// Every embedded store. Only the rows for puts have them all.
const EMBEDDED: [&str; 8] = [OURS, "fjall", "rocksdb", "berkeleydb", "lmdb", "sqlite", "redb", "firebird"];
/// The stores that most users come from.
pub const USUAL: [&str; 4] = [OURS, "lmdb", "rocksdb", "sqlite"];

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
    /// Both in units of 128 MiB, at a million keys.
    Pool {
        data: f64,
        cache: f64,
    },
    Store {
        mix: Mix,
        zipfian: bool,
        durable: bool,
        cache: Cache,
    },
    /// Durable puts, many in flight.
    Pipelined,
    /// Opening a small store that nobody has open, getting one key, and closing it.
    Open,
    /// The same, while other processes have it open.
    Join,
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
    /// The data file after a load of the usual keys in order.
    SortedSpace,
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

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Rate,
    P99,
    P9999,
    Worst,
    LongestSync,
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
    /// latchwork in another row, at so many clients.
    OwnIn(&'static str, usize),
    /// The mean wait in the same cell.
    OwnMean,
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

/// `sizes` are those of the sweeps' values. Without any, each sweep has its usual ones.
pub fn rows(sizes: &[usize]) -> Vec<Row> {
    let mut rows = stores();
    rows.extend(past_the_cache().into_iter().chain(larger_values()).map(Row::long));
    rows.extend(cold_data().into_iter().chain(sweeps(sizes)));
    rows.extend(layers());
    rows.extend(probes());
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

fn layers() -> Vec<Row> {
    let postgres = Against::Engine(POSTGRES);
    let log = |name, title, size, synced, in_memory, clients: &[usize]| {
        Row::new(name, title, Work::Log { size, synced, in_memory }, &[OURS, POSTGRES], clients)
    };
    let unsynced = |name, title, size, in_memory, ratio| {
        log(name, title, size, false, in_memory, &[1, 64]).rate(&[1, 64], ratio, postgres)
    };
    let pool = |name, title, data, clients: &[usize], ratio| {
        Row::new(name, title, Work::Pool { data, cache: 1.0 }, &[OURS, POSTGRES], clients)
            .rate(clients, ratio, postgres)
    };
    let latches = [OURS, POSTGRES, "pthread", "parking_lot"];
    vec![
        Row::new("latch-read95", "Latch, 95% readers", Work::Latch { readers: 95 }, &latches[..3], &[256]),
        Row::new("latch", "Latch, exclusive", Work::Latch { readers: 0 }, &latches, &[1, 256])
            .rate(&[1], 1.2, postgres)
            .rate(&[256], 2.5, postgres)
            .rate(&[4096], 0.8, Against::OwnAt(256)),
        log("log-synced", "Log, 256 B, each synced", 256, true, false, &[1, 512])
            .with("okaywal")
            .rate(&[1], 1.0, postgres)
            .rate(&[512], 2.0, postgres),
        unsynced("log-16", "Log, 16 B, unsynced", 16, false, 1.5),
        unsynced("log-4k-disk", "Log, 4 KiB, unsynced, on disk", 4 << 10, false, 1.0),
        unsynced("log-4k-tmpfs", "Log, 4 KiB, unsynced, on tmpfs", 4 << 10, true, 1.5),
        unsynced("log-1m-tmpfs", "Log, 1 MiB, unsynced, on tmpfs", 1 << 20, true, 1.5),
        pool("pool-fits", "Pool, data fits", 0.75, &[1, 64], 3.0).with(OPTIMISTIC),
        pool("pool-10x", "Pool, 10 times too small", POOL_FILE, &[1, 2], 1.5).long(),
    ]
}

/// The most data that a pool row reads.
pub const POOL_FILE: f64 = 10.0;

fn past_the_cache() -> [Row; 3] {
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
    [
        outgrown("past-load", "durable load (rows)", Work::Load(Cache::Outgrown), 1, 1.0),
        outgrown("past-durable", "durable put", put(true), 64, 2.0),
        outgrown("past-relaxed", "relaxed put", put(false), 2, 1.2),
    ]
}

fn cold_data() -> [Row; 3] {
    let cold = |name, title, task| Row::new(name, title, Work::Cold(task), &[OURS, "rocksdb", "lmdb"], &[1]);
    [
        cold("cold-get", "Cold data: get", cold::Task::Get),
        cold("cold-put", "Cold data: relaxed put", cold::Task::Put),
        cold("cold-scan", "Cold data: full scan (rows)", cold::Task::Scan),
    ]
}

fn larger_values() -> [Row; 4] {
    use Access::{DurablePut, Get, RelaxedPut};
    let row = |name, title, size, access, clients, ratio, peer| {
        Row::new(name, title, Work::Values { size, access }, &[OURS, peer], &[clients]).rate(
            &[clients],
            ratio,
            Against::Engine(peer),
        )
    };
    [
        row("value-3k-put", "3 KB values: relaxed put", 3000, RelaxedPut, 1, 1.5, "rocksdb"),
        row("value-3k-get", "3 KB values: get", 3000, Get, 1, 0.9, "lmdb"),
        row("value-1m-put", "1 MB values: durable put", 1_000_000, DurablePut, 8, 1.0, "lmdb"),
        row("value-1m-get", "1 MB values: get", 1_000_000, Get, 1, 0.7, "lmdb"),
    ]
}

/// Several lie just above a power of two, where a store that rounds up to pages wastes most.
const SIZES_FOR_SPACE: [usize; 14] =
    [16, 100, 300, 1000, 2000, 3000, 4100, 8200, 33_000, 100_000, 300_000, 1_000_000, 10_000_000, 64_000_000];
/// One for each way in which latchwork keeps a value.
const SIZES_FOR_SPEED: [usize; 5] = [16, 3000, 100_000, 1_000_000, 64_000_000];

/// The size of the values in the row of this name, if it belongs to the sweep.
pub fn sweep_size(row: &str) -> Option<usize> {
    row.strip_prefix("sweep-")?.split_once('-')?.1.parse().ok()
}

fn sweeps(sizes: &[usize]) -> Vec<Row> {
    let row = |name, title, size, work| {
        let title = format!("{} values: {title}", size_label(size));
        Row::new(&format!("sweep-{name}-{size}"), &title, work, &USUAL, &[1])
    };
    let speed = |&size| {
        [("put", "relaxed put", Access::RelaxedPut), ("get", "get", Access::Get)]
            .map(|(name, title, access)| row(name, title, size, Work::Values { size, access }))
    };
    let space = |&size| {
        let space = row("space", "data file after a random load", size, Work::Space { size });
        match size {
            ..100 => space,
            100 => space.target(&[1], Metric::Size, 1.35, Against::Raw),
            101..=2048 => space.target(&[1], Metric::Size, 1.45, Against::Raw),
            _ => space.target(&[1], Metric::Size, 1.25, Against::Raw),
        }
    };
    let (for_speed, for_space) =
        if sizes.is_empty() { (&SIZES_FOR_SPEED[..], &SIZES_FOR_SPACE[..]) } else { (sizes, sizes) };
    for_speed.iter().flat_map(speed).chain(for_space.iter().map(space)).collect()
}

pub fn size_label(bytes: usize) -> String {
    match bytes {
        ..1000 => format!("{bytes} B"),
        1000..1_000_000 => format!("{} KB", bytes as f64 / 1e3),
        _ => format!("{} MB", bytes as f64 / 1e6),
    }
}

fn stores() -> Vec<Row> {
    use Against::{Best, Engine, Nothing, OwnAt, OwnIn, OwnMean, OwnPeak, Raw};
    let work = |mix, zipfian, durable, cache| Work::Store { mix, zipfian, durable, cache };
    let uniform = |mix| work(mix, false, true, Cache::Ample);
    let ycsb = |name, title, mix| Row::new(name, title, work(mix, true, true, Cache::Ample), &USUAL, &[64]);
    let alone = |name, title, work| Row::new(name, title, work, &USUAL, &[1]);
    let batch = |rows, clients: &[usize]| {
        let (name, title) = (format!("batch-{rows}"), format!("Durable batches of {rows} scattered keys"));
        Row::new(&name, &title, uniform(Mix::Batch(rows)), &[OURS, "rocksdb"], clients).rate(
            clients,
            2.0,
            Engine("rocksdb"),
        )
    };
    let (put, get) = (Mix::GetPut(100), Mix::GetPut(0));
    let pipelined = format!("Durable put, {IN_FLIGHT} in flight");
    vec![
        Row::new("put-durable", "Durable put", uniform(put), &EMBEDDED, &[1, 64, 512])
            .with(PGBENCH)
            .rate(&[1], 1.15, Best)
            .rate(&[64, 512], 2.5, Best)
            .rate(&[64, 512], 3.0, Engine("rocksdb"))
            .rate(&[64, 512], 20.0, Engine("sqlite"))
            .rate(&[4096], 0.7, OwnPeak)
            .target(&[64, 512], Metric::P99, 0.5, Best)
            .target(&[64], Metric::P9999, 1.0, Engine("rocksdb"))
            .target(&[512], Metric::Worst, 3.0, Engine("rocksdb"))
            .target(&[4096], Metric::Worst, 15.0, OwnMean)
            .target(&[4096], Metric::Starved, 0.0, Nothing),
        Row::new("put-pipelined", &pipelined, Work::Pipelined, &[OURS], &[1]).rate(
            &[1],
            2.5,
            OwnIn("put-durable", 64),
        ),
        // Without syncs, a kill can lose redb's commits, and Firebird's whole file.
        Row::new("put-relaxed", "Relaxed put", work(put, false, false, Cache::Ample), &EMBEDDED, &[1, 512])
            .without("redb")
            .without("firebird")
            .rate(&[1], 3.0, Best)
            .rate(&[512], 4.0, Best),
        batch(10, &[64]),
        batch(300, &[8]),
        batch(5000, &[8]),
        Row::new("get", "Get", uniform(get), &USUAL, &[1, 64]).rate(&[1, 64], 1.2, Engine("lmdb")),
        // LMDB has no cache of its own to make small.
        alone("get-12x", "Get, data 12 times the cache", work(get, false, true, Cache::Twelfth))
            .without("lmdb")
            .rate(&[1], 1.5, Engine("sqlite")),
        alone("scan", "Full scan (rows)", Work::Scan).rate(&[1], 1.0, Engine("lmdb")),
        alone("load", "Durable load, batches of 10,000 random keys (rows)", Work::Load(Cache::Ample))
            .with("fjall")
            .rate(&[1], 1.3, Best),
        ycsb("ycsb-a", "YCSB A, durable", Mix::GetPut(50)).rate(&[64], 2.0, Best),
        ycsb("ycsb-e", "YCSB E, durable", Mix::ShortScans),
        Row::new("transfer", "Durable transfer", uniform(Mix::Transfer), &USUAL, &[64]).with("berkeleydb"),
        Row::new("incr", "Durable add to one key", uniform(Mix::Add), &[OURS, "sqlite", PGBENCH], &[64])
            .rate(&[64], 8.0, Engine("sqlite")),
        Row::new("open", "Open, get one key, close", Work::Open, &[OURS, "sqlite", "lmdb"], &[1]).rate(
            &[1],
            1.0,
            Engine("sqlite"),
        ),
        Row::new("join", "Open, get one key, close, beside idle clients", Work::Join, &[OURS], &[4]).rate(
            &[4096],
            0.8,
            OwnAt(4),
        ),
        alone("size-sorted", "Data file after a sorted load", Work::SortedSpace).target(
            &[1],
            Metric::Size,
            1.25,
            Raw,
        ),
    ]
}
