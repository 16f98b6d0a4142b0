//! latchwork behind the interface of the store workloads.

use std::time::Duration;

use anyhow::Result;
use latchwork::{Db, Durability, Options, Table};

use super::data::Key;
use super::{Change, Engine, Scanned, Session, Settings, Store};
use crate::verify;

pub const ENGINE: Engine = Engine { threaded: false, open: |settings| Ok(Box::new(Ours::open(settings)?)) };

#[derive(Clone)]
pub struct Ours {
    pub db: Db,
    pub rows: Table,
    pub counters: Table,
}

impl Ours {
    pub fn open(settings: &Settings) -> Result<Self> {
        let durability = if settings.durable { Durability::Durable } else { Durability::Relaxed };
        let mut options = Options::new().durability(durability);
        if let Some(bytes) = settings.cache_size {
            options = options.cache_size(bytes);
        }
        let db = options.open(&settings.path)?;
        Ok(Self { rows: db.table("rows")?, counters: db.table("counters")?, db })
    }
}

impl Store for Ours {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(self.clone()))
    }

    fn data_bytes(&self) -> Result<u64> {
        // Not the figure of `stats`, which takes in the double-write file.
        Ok(self.db.path().join("data").metadata()?.len())
    }

    fn settle(&self) -> Result<()> {
        Ok(self.db.sync()?)
    }

    fn longest_sync(&self) -> Result<Option<Duration>> {
        Ok(Some(self.db.stats()?.longest_sync))
    }

    fn check(&self) -> Result<()> {
        let report = self.db.check()?;
        verify!(report.is_ok(), "check found: {}", report.problems.join("; "));
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        let Self { db, rows, counters } = *self;
        drop((rows, counters));
        Ok(db.close()?)
    }
}

impl Session for Ours {
    fn get(&mut self, key: &Key, value: &mut Vec<u8>) -> Result<bool> {
        Ok(self.rows.get_into(key, value)?)
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        Ok(self.rows.put(key, value)?)
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        let mut tx = self.db.begin()?;
        for (key, value) in rows {
            tx.put(&self.rows, key, value)?;
        }
        Ok(tx.commit()?)
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        let mut old = Vec::new();
        self.db.transact(|tx| {
            for (nth, key) in keys.iter().enumerate() {
                verify!(tx.get_into(&self.rows, key, &mut old)?, "a loaded key is missing");
                tx.put(&self.rows, key, change(nth, &old)?)?;
            }
            Ok(())
        })
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        let mut scanned = Scanned::default();
        let mut rows = self.rows.range(from..);
        while scanned.rows < limit
            && let Some(row) = rows.next_ref()
        {
            let (key, value) = row?;
            scanned.visit(key, value);
        }
        Ok(scanned)
    }

    fn add(&mut self, key: &Key, amount: i64) -> Result<i64> {
        Ok(self.counters.add(key, amount)?)
    }
}
