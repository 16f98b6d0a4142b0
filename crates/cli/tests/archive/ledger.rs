//! A workload whose every state proves itself. Commit `n` draws a random number, and chains it into a hash that decides all
//! else that it writes. So a copy with the source's hash for `n`, and the data for that, is the source at commit `n`.

use std::time::Duration;

use fastrand::Rng;
use latchwork::{Db, Durability, Result, Snapshot, Table};

/// Commit `n` replaces all that commit `n - SLOTS` wrote.
const SLOTS: u64 = 16;
const SCRATCH_KEYS: u16 = 400;

/// A commit's number and its hash.
pub type State = (u64, u64);

fn number(bytes: Option<Vec<u8>>) -> u64 {
    bytes.map_or(0, |bytes| u64::from_be_bytes(bytes.try_into().unwrap()))
}

/// What commit `n` puts in its slot. With `has_huge`, now and then that is too much for a run.
fn entries(n: u64, hash: u64, has_huge: bool) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    let (count, len) = match hash % 512 {
        _ if n == 0 => (0, 0),
        0 if has_huge => (2, 3 << 20),
        0..24 => (300u16, 400),
        24..64 => (3, 9000),
        _ => (2, 8),
    };
    (0..count).map(move |index| {
        ([&[(n % SLOTS) as u8][..], &index.to_be_bytes()].concat(), hash.to_be_bytes().repeat(len / 8))
    })
}

fn pushes_job(hash: u64) -> bool {
    hash % 7 == 3
}

pub struct Ledger {
    pub db: Db,
    has_huge: bool,
    hashes: Table,
    data: Table,
    /// It is filled by some commits, and emptied between them.
    scratch: Table,
}

impl Ledger {
    pub fn new(db: Db, has_huge: bool) -> Result<Self> {
        Ok(Self {
            hashes: db.table("hashes")?,
            data: db.table("data")?,
            scratch: db.table("scratch")?,
            db,
            has_huge,
        })
    }

    pub fn commit(&self, rng: &mut Rng) -> Result<()> {
        let (drawn, jobs, data) =
            (rng.u64(..), self.db.queue("jobs")?, self.data.with_ttl(Duration::from_secs(86_400))?);
        let durability = if rng.u8(..8) == 0 { Durability::Durable } else { Durability::Relaxed };
        self.db.transact(|tx| {
            tx.set_durability(durability);
            let n = number(tx.get(&self.data, "last")?) + 1;
            let hash = Rng::with_seed(number(tx.get(&self.hashes, (n - 1).to_be_bytes())?) ^ drawn).u64(..);
            tx.put(&self.data, "last", n.to_be_bytes())?;
            tx.put(&self.hashes, n.to_be_bytes(), hash.to_be_bytes())?;
            tx.delete_range(&self.data, [(n % SLOTS) as u8]..[(n % SLOTS) as u8 + 1])?;
            let table = if hash.is_multiple_of(5) { &data } else { &self.data };
            entries(n, hash, self.has_huge).try_for_each(|(key, value)| tx.put(table, key, value))?;
            if hash.is_multiple_of(101) {
                tx.put(&self.data, "scratch", n.to_be_bytes())?;
                (0..SCRATCH_KEYS).try_for_each(|key| {
                    tx.put(&self.scratch, key.to_be_bytes(), n.to_be_bytes().repeat(50))
                })?;
            }
            if pushes_job(hash) { jobs.new_job(&n.to_be_bytes()).push_in(tx).map(drop) } else { Ok(()) }
        })?;
        match rng.u8(..100) {
            0 => self.scratch.clear(),
            1 => self.db.drop_table("scratch").map(drop),
            2..6 => self.db.cache("pages")?.set(
                [rng.u8(..)],
                [0; 100],
                Some(Duration::from_millis(rng.u64(1..900))),
            ),
            _ => Ok(()),
        }
    }

    fn hash_of(&self, snapshot: &Snapshot, n: u64) -> u64 {
        number(snapshot.get(&self.hashes, n.to_be_bytes()).unwrap())
    }

    /// Asserts that it is at a whole commit, and says which.
    pub fn state(&self) -> State {
        let snapshot = self.db.snapshot().unwrap();
        let last = number(snapshot.get(&self.data, "last").unwrap());
        assert_eq!(number(snapshot.last(&self.hashes).unwrap().map(|(key, _)| key)), last);
        for n in last.saturating_sub(SLOTS - 1)..=last {
            let found = snapshot.prefix(&self.data, [(n % SLOTS) as u8]).map(Result::unwrap);
            assert!(
                found.eq(entries(n, self.hash_of(&snapshot, n), self.has_huge)),
                "commit {n} of {last} is not whole"
            );
        }
        let filled = snapshot.get(&self.data, "scratch").unwrap().unwrap_or_default().repeat(50);
        let scratch = snapshot
            .iter(&self.scratch)
            .inspect(|entry| assert!(entry.as_ref().unwrap().1 == filled))
            .count();
        assert!([0, SCRATCH_KEYS.into()].contains(&scratch), "the scratch table has {scratch} keys");
        (last, self.hash_of(&snapshot, last))
    }

    /// The same, and that no earlier commit is missing, for a database that nobody is writing.
    pub fn audited_state(&self) -> State {
        let hashes: Vec<_> = self.hashes.iter().map(|entry| number(Some(entry.unwrap().1))).collect();
        let jobs = self.db.queue("jobs").unwrap().stats().unwrap().ready;
        assert_eq!(jobs as usize, hashes.iter().filter(|&&hash| pushes_job(hash)).count());
        assert_eq!(self.db.check().unwrap().problems, [""; 0]);
        let state = self.state();
        assert_eq!(hashes.len() as u64, state.0);
        state
    }

    #[track_caller]
    pub fn expect_to_have_been_in(&self, states: &[State]) {
        let snapshot = self.db.snapshot().unwrap();
        for &(n, hash) in states {
            assert_eq!(self.hash_of(&snapshot, n), hash, "a copy has a commit {n} that the source lacks");
        }
    }
}
