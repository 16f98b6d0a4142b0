//! fjall: threads of one process. Only read-modify-write goes through its transactions.

use anyhow::{Context, Result};
use fjall::{KeyspaceCreateOptions, OptimisticTxDatabase, OptimisticTxKeyspace, PersistMode, Readable};
use latchwork_bench::store::data::Key;
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};

pub const ENGINE: Engine = Engine { threaded: true, open };

struct Fjall {
    rows: OptimisticTxKeyspace,
    db: OptimisticTxDatabase,
    durable: bool,
}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    let cache = super::cache_size(settings) as u64;
    let db = OptimisticTxDatabase::builder(&settings.path).cache_size(cache).open()?;
    let rows = db.keyspace("rows", KeyspaceCreateOptions::default)?;
    Ok(Box::new(Fjall { rows, db, durable: settings.durable }))
}

impl Fjall {
    /// Every write has already reached the operating system.
    fn persist(&self) -> Result<()> {
        if self.durable {
            self.db.persist(PersistMode::SyncData)?;
        }
        Ok(())
    }
}

impl Store for Fjall {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(self))
    }

    fn data_bytes(&self) -> Result<u64> {
        Ok(self.rows.inner().disk_space())
    }

    fn settle(&self) -> Result<()> {
        self.rows.inner().rotate_memtable_and_wait()?;
        Ok(self.rows.inner().major_compact()?)
    }
}

impl Session for &Fjall {
    fn get(&mut self, key: &Key, into: &mut Vec<u8>) -> Result<bool> {
        Ok(self.rows.inner().get(key)?.inspect(|value| value[..].clone_into(into)).is_some())
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        self.rows.inner().insert(&key[..], value)?;
        self.persist()
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        let mut batch = self.db.inner().batch();
        for (key, value) in rows {
            batch.insert(self.rows.inner(), &key[..], *value);
        }
        batch.commit()?;
        self.persist()
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        loop {
            let mut tx = self.db.write_tx()?;
            for (nth, key) in keys.iter().enumerate() {
                let old = tx.get(&self.rows, key)?.context("a loaded key is missing")?;
                tx.insert(&self.rows, &key[..], &change(nth, &old)?[..]);
            }
            if tx.commit()?.is_ok() {
                return self.persist();
            }
        }
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        let mut scanned = Scanned::default();
        for row in self.rows.inner().range(*from..).take(limit) {
            let (key, value) = row.into_inner()?;
            scanned.visit(&key, &value);
        }
        Ok(scanned)
    }
}
