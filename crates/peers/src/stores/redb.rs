//! redb, in the mode that lets several processes write.

use std::path::PathBuf;

use anyhow::{Context, Result};
use latchwork_bench::store::data::Key;
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};
use redb::{ConcurrencyMode, Database, Durability, ReadableDatabase, ReadableTable, Table, TableDefinition};

pub const ENGINE: Engine = Engine { threaded: false, open };

const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");

struct Redb {
    db: Database,
    durable: bool,
    directory: PathBuf,
}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    std::fs::create_dir_all(&settings.path)?;
    let db = Database::builder()
        .set_cache_size(super::cache_size(settings))
        .set_concurrency_mode(ConcurrencyMode::MultiWriter)
        .create(settings.path.join("data.redb"))?;
    Ok(Box::new(Redb { db, durable: settings.durable, directory: settings.path.clone() }))
}

impl Store for Redb {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(self))
    }

    fn data_bytes(&self) -> Result<u64> {
        super::file_bytes(&self.directory, ".redb")
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(self.db.close()?)
    }
}

impl Redb {
    fn write(&self, work: impl FnOnce(&mut Table<&[u8], &[u8]>) -> Result<()>) -> Result<()> {
        let mut tx = self.db.begin_write()?;
        tx.set_durability(if self.durable { Durability::Immediate } else { Durability::None })?;
        work(&mut tx.open_table(ROWS)?)?;
        Ok(tx.commit()?)
    }
}

impl Session for &Redb {
    fn get(&mut self, key: &Key, into: &mut Vec<u8>) -> Result<bool> {
        let table = self.db.begin_read()?.open_table(ROWS)?;
        Ok(table.get(&key[..])?.inspect(|value| value.value().clone_into(into)).is_some())
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        self.put_all(&[(*key, value)])
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        self.write(|table| {
            for (key, value) in rows {
                table.insert(&key[..], *value)?;
            }
            Ok(())
        })
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        self.write(|table| {
            for (nth, key) in keys.iter().enumerate() {
                let new = change(nth, table.get(&key[..])?.context("a loaded key is missing")?.value())?;
                table.insert(&key[..], &new[..])?;
            }
            Ok(())
        })
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        let table = self.db.begin_read()?.open_table(ROWS)?;
        let mut scanned = Scanned::default();
        for row in table.range(&from[..]..)?.take(limit) {
            let (key, value) = row?;
            scanned.visit(key.value(), value.value());
        }
        Ok(scanned)
    }
}
