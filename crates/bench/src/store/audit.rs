//! Verifies a store run: replays what each client was told it had done, and reads it back.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::data::Fields;
use super::plan::{Mix, Operation, Plan};
use super::{HOT_KEY, Session, read};
use crate::harness::Board;
use crate::verify;

/// Notes what `verify` must know of the state before the run.
pub fn prepare(session: &mut dyn Session, plan: &Plan, board: &Board) -> Result<()> {
    if plan.mix == Mix::Add {
        board.note(0).store(session.add(HOT_KEY, 0)? as u64, Relaxed);
    }
    Ok(())
}

/// Reads back up to `limit` of the keys that were written: the latest of each client first.
pub fn verify(session: &mut dyn Session, plan: &Plan, board: &Board, limit: usize) -> Result<()> {
    match plan.mix {
        // Each read was checked as it was made.
        _ if plan.only_reads() => Ok(()),
        Mix::Add => {
            let added = session.add(HOT_KEY, 0)? - board.note(0).load(Relaxed) as i64;
            let done = board.total(|score| &score.done);
            verify!(added == done as i64, "{done} adds were acknowledged, but {added} are there");
            Ok(())
        }
        Mix::GetPut(_) | Mix::Batch(_) | Mix::ShortScans => puts(session, plan, board, limit),
        Mix::GetUpdate(_) | Mix::Transfer | Mix::UpdateOne => sums(session, plan, board, limit),
    }
}

fn done(board: &Board, client: usize) -> u64 {
    board.scores().get(client).map_or(0, |score| score.done.load(Relaxed))
}

/// Every acknowledged operation of one client, last first.
fn replay(plan: &Plan, board: &Board, client: usize) -> impl Iterator<Item = (u64, Operation)> {
    let numbers = (0..done(board, client)).rev();
    numbers.map(move |number| (number, plan.operation(board.stamp(), client, number)))
}

fn indexes_put(plan: &Plan, operation: Operation) -> impl Iterator<Item = u64> {
    let (single, seed, rows) = match operation {
        Operation::Put(index) => (Some(index), 0, 0),
        Operation::Batch { seed, rows } => (None, seed, rows),
        _ => (None, 0, 0),
    };
    single.into_iter().chain(plan.batch(seed, rows))
}

/// A key that was put must hold that put, a later one of that client, or one of another client.
fn puts(session: &mut dyn Session, plan: &Plan, board: &Board, limit: usize) -> Result<()> {
    let mut buffer = Vec::new();
    let clients = board.scores().len();
    for client in 0..clients {
        let puts = replay(plan, board, client)
            .flat_map(|(number, operation)| indexes_put(plan, operation).map(move |index| (number, index)));
        for (number, index) in puts.take(limit.div_ceil(clients)) {
            let found = read(session, index, &mut buffer)?;
            let writer = found.client as usize;
            let was_put = found.stamp == board.stamp()
                && found.number < done(board, writer)
                && indexes_put(plan, plan.operation(found.stamp, writer, found.number))
                    .any(|put| put == index)
                && buffer == Fields { amount: 0, ..found }.encode();
            verify!(
                was_put && (writer != client || found.number >= number),
                "put {number} of client {client}, to key {index}, was acknowledged but is not there"
            );
        }
    }
    Ok(())
}

/// Each key must hold exactly the sum of what acknowledged transactions added to it.
fn sums(session: &mut dyn Session, plan: &Plan, board: &Board, limit: usize) -> Result<()> {
    let mut sums = HashMap::new();
    let mut add = |index: u64, amount: i64| {
        if sums.len() < limit {
            *sums.entry(index).or_insert(0) += amount;
        } else if let Some(sum) = sums.get_mut(&index) {
            *sum += amount;
        }
    };
    for client in 0..board.scores().len() {
        for (_, operation) in replay(plan, board, client) {
            match operation {
                Operation::Update(index) => add(index, 1),
                Operation::Transfer { from, to, amount } => {
                    add(from, -amount);
                    add(to, amount);
                }
                _ => {}
            }
        }
    }
    let mut buffer = Vec::new();
    for (index, sum) in sums {
        let found = read(session, index, &mut buffer)?.amount_in(board.stamp());
        verify!(found == sum, "key {index} holds {found}, but its transactions add up to {sum}");
    }
    Ok(())
}
