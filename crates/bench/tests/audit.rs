//! The benchmark's verification notices a store that loses what it acknowledged.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use latchwork_bench::harness::{Board, Unverified};
use latchwork_bench::store::ours::Ours;
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{Settings, audit, data, load, perform};

const CLIENTS: usize = 2;
const OPERATIONS: u64 = 200;

/// Makes every operation of a run, or all but the very last, and verifies it.
fn run(mix: Mix, lose_the_last: bool) -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let mut store = Ours::open(&Settings {
        path: directory.path().join("db"),
        memory: directory.path().into(),
        durable: false,
        cache_size: None,
        transactions: true,
        host: true,
        value_size: data::VALUE_SIZE,
        read_ahead: true,
    })?;
    // Another put to the same key would rightly hide the lost one, so choose keys where none does.
    let (mut plan, board) = (Plan::new(mix, 20_000, false), Board::new(CLIENTS, Duration::ZERO, None)?);
    let all = || (0..CLIENTS).flat_map(|client| (0..OPERATIONS).map(move |number| (client, number)));
    let last = (CLIENTS - 1, OPERATIONS - 1);
    let is_hidden = |plan: &Plan| {
        let operation = |(client, number)| plan.operation(board.stamp(), client, number);
        all().any(|other| other != last && operation(other) == operation(last))
    };
    while mix == Mix::GetPut(100) && is_hidden(&plan) {
        plan.keys += 1;
    }
    println!("stamp {:#x}, {} keys", board.stamp(), plan.keys);

    load(&mut store, plan.keys)?;
    audit::prepare(&mut store, &plan, &board)?;
    for (client, number) in all() {
        if !(lose_the_last && (client, number) == last) {
            perform(&mut store, &plan, board.stamp(), client, number, &mut Vec::new())?;
        }
        board.scores()[client].done.store(number + 1, Relaxed);
    }
    audit::verify(&mut store, &plan, &board, usize::MAX)
}

#[test]
fn one_lost_commit_fails_verification() {
    for mix in
        [Mix::GetPut(100), Mix::GetUpdate(100), Mix::Transfer, Mix::Add, Mix::UpdateOne, Mix::ShortScans]
    {
        run(mix, false).unwrap();
        let error = run(mix, true).expect_err(&format!("{mix:?}"));
        assert!(error.is::<Unverified>(), "{mix:?}: {error}");
    }
}
