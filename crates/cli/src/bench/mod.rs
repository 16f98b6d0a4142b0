//! `latchwork bench`: turns the arguments into a workload, runs it, and prints the results.

mod args;
mod table;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use latchwork_bench::harness::{self, Scratch, Unverified, Workload};
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{self, Settings, StoreWorkload};
use latchwork_bench::{latch, log, pool};
use serde_json::Value;

use crate::{closed, output};
pub use args::Args;
use args::{Choice, Distribution, Durability, Start, SyncMethod};
use table::Table;

/// Runs the benchmark. The process must have only one thread.
pub fn run(args: Args) -> ExitCode {
    let outcome = harness::interruptibly(|| {
        closed::check_stdout().map_err(|failure| anyhow::anyhow!(failure.message))?;
        let scratch = Scratch::new(&args.dir, || {})?;
        Bench { args: &args, scratch: &scratch }.run()
    });
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    output::remark(&harness::describe(&error));
    ExitCode::from(if error.is::<Unverified>() { 1 } else { 2 })
}

type Labels = Vec<(&'static str, Value)>;

fn name(choice: impl ValueEnum) -> Value {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).into()
}

struct Bench<'a> {
    args: &'a Args,
    scratch: &'a Scratch,
}

impl Bench<'_> {
    fn run(&self) -> Result<()> {
        let (disk, memory) = (&self.scratch.disk, &self.scratch.memory);
        match self.args.workload {
            Choice::Put { ref store, start } => {
                self.store("put", store, start, (Mix::GetPut(100), false), vec![])
            }
            Choice::Get { ref store, start } => {
                self.store("get", store, start, (Mix::GetPut(0), false), vec![])
            }
            Choice::Incr { durability, cache_size, transact } => {
                let store = args::Store { durability, cache_size, keys: 1 };
                let mix = if transact { Mix::UpdateOne } else { Mix::Add };
                self.store(
                    "incr",
                    &store,
                    Start::default(),
                    (mix, false),
                    vec![("transact", transact.into())],
                )
            }
            Choice::Mixed { ref store, start, reads, distribution } => {
                let labels = vec![("reads", reads.into()), ("distribution", name(distribution))];
                let zipfian = distribution == Distribution::Zipfian;
                self.store("mixed", store, start, (Mix::GetUpdate(100 - reads), zipfian), labels)
            }
            Choice::Chaos { ref store, kill_every } => {
                let (settings, mut labels) = self.settings(store);
                labels.push(("kill_every", kill_every.as_secs_f64().into()));
                let plan = Plan::new(Mix::Transfer, store.keys, false);
                let chaos = store::chaos::Chaos { settings, plan, kill_every, pauses: Vec::new().into() };
                self.sweep("chaos", labels, &chaos, 0)
            }
            Choice::Latch { reads } => {
                let workload = latch::LatchWorkload { path: memory.join("latch"), readers: reads };
                self.sweep("latch", vec![("reads", reads.into())], &workload, 0)
            }
            Choice::Progress => {
                let workload = latch::ProgressWorkload { path: memory.join("latch") };
                self.sweep("progress", vec![], &workload, 0)
            }
            Choice::Log { size, durability, ring_size, segment_size, sync_method } => {
                let labels = vec![
                    ("size", size.into()),
                    ("durability", name(durability)),
                    ("ring_size", ring_size.into()),
                    ("segment_size", segment_size.into()),
                    ("sync_method", name(sync_method)),
                ];
                let workload = log::LogWorkload {
                    path: disk.join("log"),
                    template: log::template(size),
                    synced: durability == Durability::Durable,
                    ring_size,
                    segment_size: segment_size as u64,
                    sync_method: match sync_method {
                        SyncMethod::Direct => latchwork::log::SyncMethod::Direct,
                        SyncMethod::Fdatasync => latchwork::log::SyncMethod::Fdatasync,
                        SyncMethod::Fsync => latchwork::log::SyncMethod::Fsync,
                    },
                };
                self.sweep("log", labels, &workload, 0)
            }
            Choice::Pool { data_size, cache_size, no_huge_pages, optimistic } => {
                let data_size = data_size.unwrap_or(cache_size / 4 * 3);
                let labels = vec![
                    ("data_size", data_size.into()),
                    ("cache_size", cache_size.into()),
                    ("huge_pages", (!no_huge_pages).into()),
                    ("optimistic", optimistic.into()),
                ];
                let workload = pool::PoolWorkload {
                    path: disk.join("pool"),
                    pages: data_size.div_ceil(pool::PAGE_BYTES) as u64,
                    cache_size,
                    huge_pages: !no_huge_pages,
                    optimistic,
                };
                let on_small_pages = if no_huge_pages { data_size.min(cache_size) } else { 0 };
                self.sweep("pool", labels, &workload, on_small_pages)
            }
        }
    }

    fn settings(&self, store: &args::Store) -> (Settings, Labels) {
        let settings = Settings {
            path: self.scratch.disk.join("db"),
            memory: self.scratch.memory.clone(),
            durable: store.durability == Durability::Durable,
            cache_size: store.cache_size,
            transactions: true,
            host: true,
            value_size: store::data::VALUE_SIZE,
            read_ahead: true,
        };
        let mut labels = vec![("durability", name(store.durability)), ("keys", store.keys.into())];
        labels.extend(store.cache_size.map(|bytes| ("cache_size", bytes.into())));
        (settings, labels)
    }

    fn store(
        &self,
        name: &str,
        store: &args::Store,
        start: Start,
        (mix, zipfian): (Mix, bool),
        more: Labels,
    ) -> Result<()> {
        let (settings, mut labels) = self.settings(store);
        labels.extend(start.cold.then(|| ("cold", true.into())));
        let plan = Plan::new(mix, store.keys, zipfian);
        let engine = store::ours::ENGINE;
        let workload = StoreWorkload {
            engine,
            settings,
            plan,
            fresh: true,
            is_cold: start.cold,
            audit_limit: usize::MAX,
        };
        self.sweep(name, [labels, more].concat(), &workload, 0)
    }

    /// `on_small_pages` is how many bytes each client maps without huge pages.
    fn sweep(
        &self,
        name: &str,
        mut labels: Labels,
        workload: &impl Workload,
        on_small_pages: usize,
    ) -> Result<()> {
        let mut counts = self.args.clients.0.clone();
        // A page table takes 8 bytes for each page, in every process.
        let most = available_memory() / 2 / (on_small_pages / rustix::param::page_size() * 8).max(1);
        if counts.iter().any(|&count| count > most) {
            counts.retain(|&count| count <= most);
            let reason =
                format!("without huge pages, the page tables of over {most} clients would fill memory");
            anyhow::ensure!(!counts.is_empty(), "{reason}; use fewer");
            output::remark(&format!("{reason}; skipping those runs"));
        }
        labels.insert(0, ("workload", name.into()));
        let mut table = Table::new(self.args.json, labels);
        harness::sweep(workload, &counts, self.args.seconds, &mut |result| table.print(&result))
    }
}

fn available_memory() -> usize {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<usize>().ok());
    kibibytes.map_or(usize::MAX, |kibibytes| kibibytes << 10)
}
