//! SQLite: write-ahead log, prepared statements, one connection in each process.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use latchwork_bench::store::data::Key;
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};
use rusqlite::{Connection, Statement};

pub const ENGINE: Engine = Engine { threaded: false, open };

/// SQLite's manual advises `WITHOUT ROWID` only for rows under a twentieth of a page.
const LARGEST_CLUSTERED: usize = 200;

struct Sqlite {
    connection: Connection,
    directory: PathBuf,
}

// SAFETY: the engine is not `threaded`, so the harness uses a store from one thread only.
unsafe impl Sync for Sqlite {}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    std::fs::create_dir_all(&settings.path)?;
    let connection = Connection::open(settings.path.join("data.sqlite"))?;
    connection.busy_timeout(Duration::from_secs(100))?;
    if settings.host {
        let layout = if settings.value_size <= LARGEST_CLUSTERED { "WITHOUT ROWID" } else { "" };
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = WAL;
             CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, value BLOB) {layout};
             CREATE TABLE IF NOT EXISTS counters (key BLOB PRIMARY KEY, sum INTEGER) WITHOUT ROWID",
        ))?;
    }
    connection.pragma_update(None, "synchronous", if settings.durable { "FULL" } else { "NORMAL" })?;
    connection.pragma_update(None, "cache_size", -(super::cache_size(settings) as i64 / 1024))?;
    // A mapping would get round a cache that is meant to be too small.
    let mapped: i64 = if super::cache_size(settings) < super::DEFAULT_CACHE { 0 } else { 1 << 30 };
    connection.pragma_update(None, "mmap_size", mapped)?;
    Ok(Box::new(Sqlite { connection, directory: settings.path.clone() }))
}

/// Opens, gets one value and closes, with none of the settings and statements that a longer use needs.
pub fn get_once(settings: &Settings, key: &Key) -> Result<Vec<u8>> {
    let connection = Connection::open(settings.path.join("data.sqlite"))?;
    Ok(connection.query_row("SELECT value FROM rows WHERE key = ?", [key], |row| row.get(0))?)
}

impl Store for Sqlite {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        let prepare = |sql| self.connection.prepare(sql);
        Ok(Box::new(Statements {
            begin: prepare("BEGIN IMMEDIATE")?,
            commit: prepare("COMMIT")?,
            get: prepare("SELECT value FROM rows WHERE key = ?")?,
            put: prepare("INSERT INTO rows VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2")?,
            scan: prepare("SELECT key, value FROM rows WHERE key >= ? ORDER BY key")?,
            add: prepare(
                "INSERT INTO counters VALUES (?1, ?2)
                 ON CONFLICT DO UPDATE SET sum = sum + ?2 RETURNING sum",
            )?,
        }))
    }

    fn data_bytes(&self) -> Result<u64> {
        super::file_bytes(&self.directory, ".sqlite")
    }
}

struct Statements<'a> {
    begin: Statement<'a>,
    commit: Statement<'a>,
    get: Statement<'a>,
    put: Statement<'a>,
    scan: Statement<'a>,
    add: Statement<'a>,
}

impl Statements<'_> {
    fn transact(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.begin.execute([])?;
        work(self)?;
        self.commit.execute([])?;
        Ok(())
    }
}

impl Session for Statements<'_> {
    fn get(&mut self, key: &Key, value: &mut Vec<u8>) -> Result<bool> {
        let mut rows = self.get.query([key])?;
        let Some(row) = rows.next()? else {
            return Ok(false);
        };
        row.get_ref(0)?.as_blob()?.clone_into(value);
        Ok(true)
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        self.put.execute((key, value))?;
        Ok(())
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        self.transact(|this| rows.iter().try_for_each(|(key, value)| this.put(key, value)))
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        self.transact(|this| {
            keys.iter().enumerate().try_for_each(|(nth, key)| {
                let mut old = Vec::new();
                this.get(key, &mut old)?;
                this.put(key, &change(nth, &old)?)
            })
        })
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        let mut scanned = Scanned::default();
        let mut rows = self.scan.query([from])?;
        while scanned.rows < limit
            && let Some(row) = rows.next()?
        {
            scanned.visit(row.get_ref(0)?.as_blob()?, row.get_ref(1)?.as_blob()?);
        }
        Ok(scanned)
    }

    fn add(&mut self, key: &Key, amount: i64) -> Result<i64> {
        let mut rows = self.add.query((key, amount))?;
        let mut sum = 0;
        // The statement commits only when it is stepped to its end.
        while let Some(row) = rows.next()? {
            sum = row.get(0)?;
        }
        Ok(sum)
    }
}
