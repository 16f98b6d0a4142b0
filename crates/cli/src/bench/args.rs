//! The workloads and options of `latchwork bench`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ValueEnum, value_parser};
use latchwork_bench::log::SMALLEST_RECORD;

use crate::units::{parse_seconds, parse_size};

pub const MOST_CLIENTS: usize = 4096;

#[derive(clap::Args)]
#[command(subcommand_value_name = "WORKLOAD", subcommand_help_heading = "Workloads")]
#[command(disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    pub workload: Choice,

    /// Numbers of client processes, a run for each; `all` is 1, 2, 4 ... 4096
    #[arg(long, global = true, value_name = "LIST", default_value = "1,8,64", value_parser = parse_clients)]
    pub clients: Counts,

    /// The measured time of each run
    #[arg(long, global = true, value_name = "S", default_value = "3", value_parser = parse_seconds)]
    pub seconds: Duration,

    /// Where to put the data, in a new directory that is removed afterwards
    #[arg(long, global = true, value_name = "D", default_value = ".")]
    pub dir: PathBuf,

    /// Print one JSON object for each run
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(clap::Subcommand)]
pub enum Choice {
    /// Commit one random 16-byte key with a 100-byte value
    Put {
        #[command(flatten)]
        store: Store,
        #[command(flatten)]
        start: Start,
    },
    /// Read one random key
    Get {
        #[command(flatten)]
        store: Store,
        #[command(flatten)]
        start: Start,
    },
    /// Add one to a single hot key
    Incr {
        /// Whether each commit waits for the disk
        #[arg(long, default_value = "durable")]
        durability: Durability,
        /// The size of the shared cache [default: 256M]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        cache_size: Option<usize>,
        /// Read and write the key in a transaction, instead of with the atomic add
        #[arg(long)]
        transact: bool,
    },
    /// Mix point reads with read-modify-write transactions
    Mixed {
        #[command(flatten)]
        store: Store,
        #[command(flatten)]
        start: Start,
        /// The share of operations that only read
        #[arg(long, value_name = "PERCENT", default_value_t = 95, value_parser = value_parser!(u64).range(..=100))]
        reads: u64,
        /// How keys are chosen
        #[arg(long, default_value = "uniform")]
        distribution: Distribution,
    },
    /// Make transfers while clients are killed at random, and prove that nothing is lost
    Chaos {
        #[command(flatten)]
        store: Store,
        /// The time from one kill to the next
        #[arg(long, value_name = "S", default_value = "0.1", value_parser = parse_seconds)]
        kill_every: Duration,
    },
    /// Take one shared latch, add one to a counter, and release it
    Latch {
        /// The share of operations that only read the counter
        #[arg(long, value_name = "PERCENT", default_value_t = 0, value_parser = value_parser!(u64).range(..=100))]
        reads: u64,
    },
    /// One client holds a latch and publishes progress, while the others wait on it
    Progress,
    /// Append one record to a log
    Log {
        /// The size of each record, from 16 bytes to 1G
        #[arg(long, value_name = "BYTES", default_value = "256", value_parser = parse_record_size)]
        size: usize,
        /// Whether each record is synced
        #[arg(long, default_value = "durable")]
        durability: Durability,
        /// The size of the shared buffer: a power of two from 64K to 1G
        #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = parse_size)]
        ring_size: usize,
        /// The size of each file
        #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = parse_size)]
        segment_size: usize,
        /// How writes are made durable
        #[arg(long, default_value = "direct")]
        sync_method: SyncMethod,
    },
    /// Read one random page through a buffer pool
    Pool {
        /// The size of the file [default: three quarters of the cache]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        data_size: Option<usize>,
        /// The size of the pool
        #[arg(long, value_name = "SIZE", default_value = "128M", value_parser = parse_size)]
        cache_size: usize,
        /// Keep the pool on small pages
        #[arg(long)]
        no_huge_pages: bool,
        /// Read optimistically, instead of through a guard
        #[arg(long)]
        optimistic: bool,
    },
}

#[derive(clap::Args)]
pub struct Store {
    /// Whether each commit waits for the disk
    #[arg(long, default_value = "durable")]
    pub durability: Durability,
    /// How many keys to load first
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(2..=1 << 40))]
    pub keys: u64,
    /// The size of the shared cache [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub cache_size: Option<usize>,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Start {
    /// Begin each run with the database closed, and time it from its first operation
    #[arg(long)]
    pub cold: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Durability {
    Durable,
    Relaxed,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Distribution {
    Uniform,
    Zipfian,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SyncMethod {
    Direct,
    Fdatasync,
    Fsync,
}

#[derive(Clone)]
pub struct Counts(pub Vec<usize>);

fn parse_clients(text: &str) -> Result<Counts, String> {
    if text == "all" {
        return Ok(Counts((0..=MOST_CLIENTS.ilog2()).map(|power| 1 << power).collect()));
    }
    let count = |text: &str| text.trim().parse().ok().filter(|count| (1..=MOST_CLIENTS).contains(count));
    let counts = text.split(',').map(count).collect::<Option<_>>();
    counts
        .map(Counts)
        .ok_or_else(|| format!("expected numbers from 1 to {MOST_CLIENTS}, such as 1,8,64, or `all`"))
}

fn parse_record_size(text: &str) -> Result<usize, String> {
    let size = parse_size(text).ok().filter(|size| (SMALLEST_RECORD..=1 << 30).contains(size));
    size.ok_or_else(|| format!("expected a size from {SMALLEST_RECORD} to 1G, such as 256 or 4K"))
}
