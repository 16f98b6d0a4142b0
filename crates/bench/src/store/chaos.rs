//! The `chaos` workload: transfers from many processes, while they are killed at random.
//!
//! Each transfer also counts itself in its client's ledger. The process that takes over from a
//! killed one finds there whether the commit in flight was made, and carries on from it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::data::{self, Fields, key};
use super::ours::Ours;
use super::plan::{Operation, Plan};
use super::{Settings, Store, audit, load};
use crate::harness::{Board, Client, Measurement, Run, Workload, now};
use crate::random::{below, mix};
use crate::verify;

/// The board's notes: when anyone last committed, and the longest time between two commits.
const LAST_COMMIT: usize = 0;
const LONGEST_GAP: usize = 1;

pub struct Chaos {
    pub settings: Settings,
    /// A plan of transfers.
    pub plan: Plan,
    pub kill_every: Duration,
    /// In the parent: the pause after each kill of this run, in nanoseconds.
    pub pauses: Mutex<Vec<u64>>,
}

fn ledger_key(board: &Board, client: usize) -> String {
    format!("{:x}/{client}", board.stamp())
}

/// How many transfers of this client the database holds.
fn ledger(store: &Ours, board: &Board, client: usize) -> Result<u64> {
    match store.counters.get(ledger_key(board, client))? {
        Some(count) => Ok(std::str::from_utf8(&count)?.parse()?),
        None => Ok(0),
    }
}

impl Workload for Chaos {
    type Host = Ours;

    fn open(&self) -> Result<Ours> {
        let mut store = Ours::open(&self.settings)?;
        load(&mut store, self.plan.keys)?;
        store.settle()?;
        Ok(store)
    }

    fn client(&self, _: Option<&Ours>, client: &Client) -> Result<()> {
        let (board, id, stamp) = (client.board, client.id, client.board.stamp());
        let store = Ours::open(&self.settings)?;
        let (told, found) = (client.score().done.load(Relaxed), ledger(&store, board, id)?);
        verify!(
            found == told || found == told + 1,
            "client {id} was killed after {told} acknowledged commits, but {found} are there"
        );
        client.score().done.store(found, Relaxed);

        let ledger_key = ledger_key(board, id);
        let mut old = Vec::new();
        client.run(1, |number| {
            let Operation::Transfer { from, to, amount } = self.plan.operation(stamp, id, number) else {
                bail!("chaos makes only transfers");
            };
            store.db.transact(|tx| {
                for (key, amount) in [(key(from), -amount), (key(to), amount)] {
                    verify!(tx.get_into(&store.rows, key, &mut old)?, "an account is missing");
                    let new = data::added(&old, stamp, amount).context("an account is damaged")?;
                    tx.put(&store.rows, key, new)?;
                }
                tx.put(&store.counters, &ledger_key, (number + 1).to_string())?;
                anyhow::Ok(())
            })?;
            let now = now();
            let before = board.note(LAST_COMMIT).fetch_max(now, Relaxed);
            if before != 0 {
                board.note(LONGEST_GAP).fetch_max(now.saturating_sub(before), Relaxed);
            }
            Ok(())
        })?;
        client.finish();
        Box::new(store).close()
    }

    /// Kills one client. The pause is the longest time without a commit until the next kill:
    /// the time to the very next commit would miss survivors that run on for a moment, then block.
    fn disturb(&self, run: &mut Run) -> Result<()> {
        let board = run.board;
        while !run.is_over() {
            let next_kill = now() + self.kill_every.as_nanos() as u64;
            board.note(LONGEST_GAP).store(0, Relaxed);
            run.replace(below(mix(next_kill), board.scores().len() as u64) as usize)?;
            run.wait("commit after a kill", || {
                let all_finished = || board.scores().iter().all(|score| score.finished.load(Relaxed));
                board.note(LAST_COMMIT).load(Relaxed) > next_kill || all_finished()
            })?;
            if let Ok(mut pauses) = self.pauses.lock() {
                pauses.push(board.note(LONGEST_GAP).load(Relaxed));
            }
            board.clock().advance(now());
        }
        Ok(())
    }

    fn verify(&self, store: &Ours, board: &Board) -> Result<()> {
        for (id, score) in board.scores().iter().enumerate() {
            let (told, found) = (score.done.load(Relaxed), ledger(store, board, id)?);
            verify!(found == told, "client {id} made {told} commits, but {found} are there");
        }
        audit::verify(&mut store.clone(), &self.plan, board, usize::MAX)?;
        let (mut accounts, mut total) = (0, 0);
        for row in store.rows.iter() {
            accounts += 1;
            total += Fields::decode(&row?.1).map_or(0, |fields| fields.amount_in(board.stamp()));
        }
        verify!(accounts == self.plan.keys, "{accounts} of {} accounts are left", self.plan.keys);
        verify!(total == 0, "the total of all accounts changed by {total}");
        Ok(())
    }

    fn close(&self, store: Ours) -> Result<()> {
        store.check()?;
        Box::new(store).close()
    }

    fn measure(&self, board: &Board) -> Measurement {
        let mut pauses = self.pauses.lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
        pauses.sort_unstable();
        let micros = |nth: usize| pauses.get(nth).map_or(0.0, |&nanos| nanos as f64 / 1e3);
        let mut measurement = Measurement::of_scores(board, board.scores());
        measurement.extra.extend([
            ("kills".into(), pauses.len() as f64),
            ("pause_p50_us".into(), micros(pauses.len() / 2)),
            ("pause_worst_us".into(), micros(pauses.len().saturating_sub(1))),
        ]);
        measurement
    }
}
