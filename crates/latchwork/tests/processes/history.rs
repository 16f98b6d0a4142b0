//! A workload whose every state can be verified, with no record of what happened.
//!
//! Each writer makes commits 1, 2, 3 …, and each commit sets that writer's count. All else that it
//! writes follows from the writer and the number. So the counts say exactly what the database must
//! hold, and a commit that is missing, doubled or there in part shows.
//!
//! One writer in eight is *heavy*. It makes large commits, blind and not, to keys that all such writers
//! share. It also loads a table of its own, and empties that in one of three ways.

use std::collections::BTreeMap;

use latchwork::{Db, Error, Iter, Result, Table, Transaction};

/// The kinds of commit repeat with this period, and each replaces what the last of its phase wrote.
pub const PERIOD: u64 = 32;
const ACCOUNTS: u64 = 24;
/// The phases in which a heavy writer overwrites the shared keys: with a transfer, and blindly.
const SHARING_PHASES: [u64; 2] = [13, 31];
const SHARED_KEYS: u64 = 30;
/// The phase in which it loads its own table. It empties that before its next commit.
const LOADING_PHASE: u64 = 15;
const LOADED_ROWS: u64 = 160;

pub type Entry = (Vec<u8>, Vec<u8>);

pub struct History {
    pub db: Db,
    pub counts: Table,
    pub accounts: Table,
    pub items: Table,
    shared: Table,
    /// The size of a value that makes its commit a large one, and is logged. One half as long again is written once.
    large: usize,
}

fn name(number: u64) -> String {
    format!("{number:03}")
}

fn number(text: &[u8]) -> i64 {
    str::from_utf8(text).unwrap().parse().unwrap()
}

fn is_heavy(writer: u64) -> bool {
    writer.is_multiple_of(8)
}

/// What a heavy writer loads.
fn loaded_rows(commit: u64) -> impl Iterator<Item = Entry> {
    (0..LOADED_ROWS).map(move |row| (name(row).into(), format!("{commit:010}").repeat(90).into()))
}

/// The accounts and the amount, if this commit is a transfer.
fn transfer(writer: u64, commit: u64) -> Option<(u64, u64, i64)> {
    let phase = commit % PERIOD;
    let from = (writer * 7 + phase) % ACCOUNTS;
    (phase % 4 == 1).then_some((from, (from + 1 + writer % 5) % ACCOUNTS, (writer * PERIOD + phase) as i64))
}

impl History {
    pub fn new(db: Db, large: usize) -> Self {
        let [counts, accounts, items, shared] =
            ["counts", "accounts", "items", "shared"].map(|name| db.table(name).unwrap());
        Self { db, counts, accounts, items, shared, large }
    }

    /// The items that a commit writes.
    fn items_of(&self, writer: u64, commit: u64) -> Vec<Entry> {
        let item = |group: u64, index: usize, size: usize| {
            let key = format!("{writer:03}/{group:010}/{index:03}/{}", "k".repeat(index % 5 * 20));
            let pattern = format!("{writer}.{commit}.{index} ");
            (key.into_bytes(), pattern.repeat(size / pattern.len()).into_bytes())
        };
        // Keys that move on split and merge leaves. Keys that stay gather versions.
        let moving = commit + PERIOD;
        match commit % PERIOD {
            31 if is_heavy(writer) => (0..200)
                .map(|index| item(moving, index, if index == 100 { self.large } else { 200 }))
                .collect(),
            3 => vec![item(3, 0, 12_000)],
            phase if phase % 8 == 3 => vec![item(phase, 0, commit as usize * 37 % 1500)],
            phase if phase % 8 >= 6 => (0..5).map(|index| item(moving, index, 250)).collect(),
            _ => Vec::new(),
        }
    }

    /// What a commit writes to the shared keys.
    fn shared_of(&self, writer: u64, commit: u64) -> Vec<Entry> {
        let row = |row: u64| {
            let (pattern, size) = (
                format!("{writer}.{commit} "),
                if row == 7 { self.large * 3 / 2 } else { row as usize * 60 },
            );
            (name(row).into(), pattern.repeat(1 + size / pattern.len()).into())
        };
        (0..SHARED_KEYS)
            .filter(|_| is_heavy(writer) && SHARING_PHASES.contains(&(commit % PERIOD)))
            .map(row)
            .collect()
    }

    fn loaded_table(&self, writer: u64) -> Table {
        self.db.table(&format!("loaded by {writer}")).unwrap()
    }

    /// Empties it under a snapshot, so that the scan finds its leaves dead and cannot prune them.
    fn empty_loaded_table(&self, writer: u64, commit: u64) -> Result<()> {
        let (table, before) = (self.loaded_table(writer), self.db.snapshot()?);
        let rows = before.iter(&table).count() as u64;
        match commit / PERIOD % 3 {
            0 => assert_eq!(table.delete_range(..)?, rows),
            1 => assert!(self.db.drop_table(table.name())? || rows == 0),
            _ => table.clear()?,
        }
        assert_eq!(table.first()?, None);
        assert_eq!(before.iter(&table).count() as u64, rows);
        Ok(())
    }

    /// The writer's count, once whatever its predecessor left unfinished has been decided.
    pub fn resume(&self, writer: u64) -> Result<u64> {
        self.db.transact(|tx| {
            let count = tx.get(&self.counts, name(writer))?.map_or(0, |text| number(&text));
            tx.put(&self.counts, name(writer), count.to_string())?;
            Ok(count as u64)
        })
    }

    pub fn commit(&self, writer: u64, commit: u64) -> Result<()> {
        if is_heavy(writer) && commit % PERIOD == LOADING_PHASE + 1 {
            self.empty_loaded_table(writer, commit)?;
        }
        if commit.is_multiple_of(4) {
            assert_eq!(self.counts.add(name(writer), 1)?, commit as i64, "writer {writer}");
            return Ok(());
        }
        if commit % 8 == 2 {
            return self.counts.put(name(writer), commit.to_string());
        }
        self.db.transact(|tx| {
            if let Some((from, to, amount)) = transfer(writer, commit) {
                self.credit(tx, from, -amount)?;
                self.credit(tx, to, amount)?;
            }
            for (key, _) in commit.checked_sub(PERIOD).into_iter().flat_map(|old| self.items_of(writer, old))
            {
                tx.delete(&self.items, key)?;
            }
            for (key, value) in self.items_of(writer, commit) {
                tx.put(&self.items, key, value)?;
            }
            for (key, value) in self.shared_of(writer, commit) {
                tx.put(&self.shared, key, value)?;
            }
            if is_heavy(writer) && commit % PERIOD == LOADING_PHASE {
                let table = self.loaded_table(writer);
                loaded_rows(commit).try_for_each(|(key, value)| tx.put(&table, key, value))?;
            }
            tx.put(&self.counts, name(writer), commit.to_string())
        })
    }

    fn credit(&self, tx: &mut Transaction, account: u64, amount: i64) -> Result<(), Error> {
        let balance = tx.get(&self.accounts, name(account))?.map_or(0, |text| number(&text));
        tx.put(&self.accounts, name(account), (balance + amount).to_string())
    }

    /// Fails unless the tables, as `read` gives them, are one state of the history. Calls `midway`
    /// with an iterator open, and returns each writer's count.
    pub fn verify(&self, read: impl Fn(&Table) -> Iter, midway: impl FnOnce()) -> BTreeMap<u64, u64> {
        let numbers =
            |table| read(table).map(Result::unwrap).map(|(key, value)| (number(&key) as u64, number(&value)));
        let counts: BTreeMap<_, _> =
            numbers(&self.counts).map(|(writer, count)| (writer, count as u64)).collect();
        let (mut balances, mut items) = (BTreeMap::new(), BTreeMap::new());
        for (&writer, &count) in &counts {
            for commit in count.saturating_sub(PERIOD) + 1..=count {
                items.extend(self.items_of(writer, commit));
                if let Some((from, to, amount)) = transfer(writer, commit) {
                    let total = amount * commit.div_ceil(PERIOD) as i64;
                    *balances.entry(from).or_default() -= total;
                    *balances.entry(to).or_default() += total;
                }
            }
        }

        let (mut found, mut midway, middle) = (read(&self.items), Some(midway), items.len() / 2);
        for (index, (key, value)) in items.iter().enumerate() {
            midway.take_if(|_| index == middle).into_iter().for_each(|midway| midway());
            let wanted = key.escape_ascii();
            let Some(entry) = found.next_ref() else { panic!("{wanted} is missing; counts {counts:?}") };
            let (found_key, found_value) = entry.unwrap();
            assert!(found_key == key, "found {} for {wanted}; counts {counts:?}", found_key.escape_ascii());
            assert!(found_value == value, "{wanted} has the wrong value; counts {counts:?}");
        }
        assert!(found.next().is_none(), "there are items of no commit; counts {counts:?}");
        assert_eq!(numbers(&self.accounts).collect::<BTreeMap<_, _>>(), balances, "counts {counts:?}");
        self.verify_heavy(&counts, |table| read(table).map(Result::unwrap).collect());
        counts
    }

    fn verify_heavy(&self, counts: &BTreeMap<u64, u64>, read: impl Fn(&Table) -> Vec<Entry>) {
        let mut latest_shared = Vec::new();
        for (&writer, &count) in counts.iter().filter(|(writer, _)| is_heavy(**writer)) {
            latest_shared.extend(
                (1..=count)
                    .rfind(|commit| SHARING_PHASES.contains(&(commit % PERIOD)))
                    .map(|it| (writer, it)),
            );
            let loaded = read(&self.loaded_table(writer));
            let is_whole = count % PERIOD == LOADING_PHASE && loaded.iter().cloned().eq(loaded_rows(count));
            assert!(
                is_whole || loaded.is_empty(),
                "writer {writer} has {} rows loaded at {count}",
                loaded.len()
            );
        }
        let shared = read(&self.shared);
        let is_of_one =
            latest_shared.iter().any(|&(writer, commit)| shared == self.shared_of(writer, commit));
        assert!(
            is_of_one || shared.is_empty() && latest_shared.is_empty(),
            "the shared keys are of no commit"
        );
    }
}
