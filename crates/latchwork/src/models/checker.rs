//! Running a model under loom or shuttle, and reporting its failure.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Once};
use std::time::{Duration, Instant};

use shuttle::scheduler::{PctScheduler, RandomScheduler};

use super::execution::{self, Stage};

/// How long loom goes on with the extra preemption of a long run.
const LONG_RUN: Duration = Duration::from_secs(120);

static SEED: LazyLock<u64> = LazyLock::new(|| match std::env::var("LATCHWORK_SEED") {
    Ok(seed) => seed.parse().expect("LATCHWORK_SEED must be a number"),
    Err(_) => fastrand::u64(..),
});

#[derive(Clone, Copy)]
pub enum Checker {
    /// Every schedule with up to this many preemptions; one more under `LATCHWORK_LONG`.
    Loom(usize),
    /// This many schedules; fifty times as many under `LATCHWORK_LONG`.
    Shuttle(usize),
}

impl Checker {
    /// Makes a fixture, and runs `model` on it once for each schedule.
    pub fn check<F: Send + Sync + 'static>(
        self,
        set_up: impl FnOnce() -> F,
        model: impl Fn(&F) + Send + Sync + 'static,
    ) {
        exit_on_failure();
        let long = std::env::var_os("LATCHWORK_LONG").is_some();
        let (began, executions) = (Instant::now(), Arc::new(AtomicUsize::new(0)));
        let shared = Arc::new((execution::set_up(set_up), model));
        let under = |stage| {
            let (shared, executions) = (Arc::clone(&shared), Arc::clone(&executions));
            move || {
                executions.fetch_add(1, Relaxed);
                execution::run(stage, || shared.1(&shared.0));
            }
        };
        match self {
            Self::Loom(preemptions) => {
                let mut loom = loom::model::Builder::new();
                (loom.preemption_bound, loom.max_branches) = (Some(preemptions), 10_000);
                let execute = under(Stage::Loom);
                let execute = move || execution::spawn_in_loom(execute.clone()).join().unwrap();
                loom.check(execute.clone());
                if long {
                    (loom.preemption_bound, loom.max_duration) = (Some(preemptions + 1), Some(LONG_RUN));
                    loom.check(execute);
                }
            }
            Self::Shuttle(schedules) => {
                let half = schedules * if long { 50 } else { 1 } / 2;
                let mut config = shuttle::Config::new();
                config.failure_persistence = shuttle::FailurePersistence::None;
                config.max_steps = shuttle::MaxSteps::FailAfter(100_000);
                // One switches threads all the time; the other seldom, and so stalls one for long.
                shuttle::Runner::new(RandomScheduler::new_from_seed(*SEED, half), config.clone())
                    .run(under(Stage::Shuttle));
                shuttle::Runner::new(PctScheduler::new_from_seed(*SEED, 8, half), config)
                    .run(under(Stage::Shuttle));
            }
        }
        let (name, executions) = (std::thread::current(), executions.load(Relaxed));
        println!("{}: {executions} executions in {:.1?}", name.name().unwrap_or_default(), began.elapsed());
    }
}

/// A failed execution cannot unwind, since its guards would call a checker that has stopped.
fn exit_on_failure() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !execution::is_running() {
                return usual(panic);
            }
            let (test, history) = (std::thread::current(), execution::history());
            let test = test.name().unwrap_or_default();
            let report = format!("{history}model {test} failed with LATCHWORK_SEED={}: {panic}", *SEED);
            // Not `eprintln!`, whose output the test harness holds back.
            let _ = writeln!(std::io::stderr(), "{report}");
            std::process::exit(101);
        }));
    });
}
