//! Does what standard input says to a database, log, pool or latch file. It is built twice, against
//! the release and against today's library, so that a test can hand files from one to the other.
//!
//! A request is a list of words: one line with their lengths, and then their bytes. A reply has the same
//! form: `ok` and the results, or `error`, the variant's name and the message. `Driver` in
//! `tests/support.py` is the other end.
//!
//! Rule: this file uses only what the release offered, since it must compile against both.
#![allow(deprecated, reason = "what was released may be deprecated, but not removed")]

use std::io::{self, Read, Write};
use std::str::FromStr;
use std::time::Duration;

use latchwork::latch::{Array, ReadGuard};
use latchwork::log::{self, Log, Lsn};
use latchwork::pool::{self, PageId, Pool};
use latchwork::{Db, Durability, Options, Result, Snapshot, Transaction};

type Word = Vec<u8>;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);
const SMALL_CACHE_BYTES: usize = 256 << 10;
const SMALL_LOG_BYTES: usize = 64 << 10;
const LATCH_GROUPS: [(&str, usize); 2] = [("first", 1), ("rest", 3)];

#[derive(Default)]
struct Driver {
    transaction: Option<Transaction>,
    snapshot: Option<Snapshot>,
    db: Option<Db>,
    log: Option<Log>,
    pool: Option<Pool>,
    latches: Option<Array<u64>>,
}

fn main() -> io::Result<()> {
    let mut driver = Driver::default();
    while let Some(request) = receive()? {
        let reply = match driver.serve(text(&request[0]), &request[1..]) {
            Ok(results) => [vec![word("ok")], results].concat(),
            Err(error) => {
                let variant: String =
                    format!("{error:?}").chars().take_while(|c| c.is_alphabetic()).collect();
                vec![word("error"), word(variant), word(error)]
            }
        };
        send(&reply)?;
    }
    Ok(())
}

fn receive() -> io::Result<Option<Vec<Word>>> {
    let Some(lengths) = io::stdin().lines().next().transpose()? else { return Ok(None) };
    let read = |length: &str| {
        let mut word = vec![0; number(length.as_bytes())];
        io::stdin().read_exact(&mut word).map(|()| word)
    };
    lengths.split(' ').map(read).collect::<io::Result<_>>().map(Some)
}

fn send(words: &[Word]) -> io::Result<()> {
    let lengths: Vec<String> = words.iter().map(|word| word.len().to_string()).collect();
    let mut output = io::stdout();
    writeln!(output, "{}", lengths.join(" "))?;
    output.write_all(&words.concat())?;
    output.flush()
}

impl Driver {
    fn serve(&mut self, verb: &str, arguments: &[Word]) -> Result<Vec<Word>> {
        match verb.split_once('_') {
            Some(("db", verb)) => self.serve_db(verb, arguments),
            Some(("log", verb)) => self.serve_log(verb, arguments),
            Some(("pool", verb)) => self.serve_pool(verb, arguments),
            Some(("latch", verb)) => self.serve_latch(verb, arguments),
            #[cfg(feature = "released")]
            Some(("internal", verb)) => self.serve_internal(verb, arguments),
            _ => unknown(verb),
        }
    }

    fn serve_db(&mut self, verb: &str, arguments: &[Word]) -> Result<Vec<Word>> {
        if let ("open", [path, flags @ ..]) = (verb, arguments) {
            let options = flags.iter().fold(Options::new().timeout(PATIENCE), with_flag);
            self.db = Some(options.open(text(path))?);
            return Ok(vec![]);
        }
        let db = self.db.as_ref().expect("no database is open");
        let table = |name: &Word| db.table(text(name));
        match (verb, arguments) {
            ("put", [name, key, value]) => match &mut self.transaction {
                Some(transaction) => transaction.put(&table(name)?, key, value)?,
                None => table(name)?.put(key, value)?,
            },
            ("delete", [name, key]) => match &mut self.transaction {
                Some(transaction) => transaction.delete(&table(name)?, key)?,
                None => table(name)?.delete(key)?,
            },
            ("count", [name, key, times]) => {
                let table = table(name)?;
                (0..number::<u32>(times)).try_for_each(|_| table.add(key, 1).map(drop))?;
            }
            ("begin", []) => self.transaction = Some(db.begin()?),
            ("commit", []) => self.transaction.take().expect("no transaction has begun").commit()?,
            ("snapshot", []) => self.snapshot = Some(db.snapshot()?),
            ("create", [name]) => drop(db.create_table(text(name))?),
            ("drop", [name]) => assert!(db.drop_table(text(name))?),
            ("tables", []) => return Ok(db.tables()?.into_iter().map(word).collect()),
            ("scan", [name]) => {
                let entries = table(name)?.iter().collect::<Result<Vec<_>>>()?;
                return Ok(entries.into_iter().flat_map(|(key, value)| [key, value]).collect());
            }
            ("get", [name, key]) => return Ok(Vec::from_iter(table(name)?.get(key)?)),
            ("check", []) => return Ok(db.check()?.problems.into_iter().map(word).collect()),
            ("region", []) => {
                return Ok(db.stats()?.region.iter().map(|path| word(path.display())).collect());
            }
            ("backup", [path]) => db.backup(text(path))?,
            ("reclaim", []) => db.reclaim()?,
            ("sync", []) => db.sync()?,
            ("close", []) => {
                (self.transaction, self.snapshot) = (None, None);
                self.db.take().map_or(Ok(()), Db::close)?;
            }
            _ => unknown(verb),
        }
        Ok(vec![])
    }

    fn serve_log(&mut self, verb: &str, arguments: &[Word]) -> Result<Vec<Word>> {
        if let ("open", [path]) = (verb, arguments) {
            let options = log::Options::new().ring_size(SMALL_LOG_BYTES).segment_size(SMALL_LOG_BYTES as u64);
            self.log = Some(options.timeout(PATIENCE).open(text(path))?);
            return Ok(vec![]);
        }
        let log = self.log.as_ref().expect("no log is open");
        match (verb, arguments) {
            ("append", [record]) => return Ok(vec![word(log.append(record)?)]),
            ("read", []) => {
                let records = log.read_from(log.start()?)?.collect::<Result<Vec<_>>>()?;
                return Ok(records
                    .into_iter()
                    .flat_map(|(position, bytes)| [word(position), bytes])
                    .collect());
            }
            ("drop_before", [position]) => log.drop_before(Lsn::new(number(position)))?,
            ("sync", []) => log.sync()?,
            ("close", []) => self.log.take().map_or(Ok(()), Log::close)?,
            _ => unknown(verb),
        }
        Ok(vec![])
    }

    fn serve_pool(&mut self, verb: &str, arguments: &[Word]) -> Result<Vec<Word>> {
        if let ("open", [path]) = (verb, arguments) {
            let options = pool::Options::new().cache_size(SMALL_CACHE_BYTES).timeout(PATIENCE);
            self.pool = Some(options.open(text(path))?);
            return Ok(vec![]);
        }
        let pool = self.pool.as_ref().expect("no pool is open");
        match (verb, arguments) {
            ("append", [bytes]) => pool.allocate()?.copy_from_slice(bytes),
            ("write", [page, bytes]) => pool.write(PageId::new(number(page)))?.copy_from_slice(bytes),
            ("read", []) => {
                return (0..pool.page_count()?)
                    .map(|page| Ok(pool.read(PageId::new(page))?.to_vec()))
                    .collect();
            }
            ("flush", []) => pool.flush()?,
            ("close", []) => self.pool.take().map_or(Ok(()), Pool::close)?,
            _ => unknown(verb),
        }
        Ok(vec![])
    }

    fn serve_latch(&mut self, verb: &str, arguments: &[Word]) -> Result<Vec<Word>> {
        if let ("open", [path]) = (verb, arguments) {
            self.latches = Some(Array::open_groups(text(path), &LATCH_GROUPS)?);
            return Ok(vec![]);
        }
        let latches = self.latches.as_ref().expect("no latch file is open");
        let write = |index: &Word| latches[number::<usize>(index)].write_for(PATIENCE);
        match (verb, arguments) {
            ("count", [index, times]) => {
                (0..number::<u32>(times)).try_for_each(|_| write(index).map(|mut counter| *counter += 1))?;
            }
            // Until the process dies.
            ("hold", [index]) => std::mem::forget(write(index)?),
            ("read", []) => {
                let describe = |counter: ReadGuard<'_, u64>| match ReadGuard::is_poisoned(&counter) {
                    true => word(format!("{} poisoned", *counter)),
                    false => word(*counter),
                };
                return latches.iter().map(|latch| latch.read_for(PATIENCE).map(describe)).collect();
            }
            ("close", []) => self.latches = None,
            _ => unknown(verb),
        }
        Ok(vec![])
    }

    #[cfg(feature = "released")]
    fn serve_internal(&self, verb: &str, arguments: &[Word]) -> Result<Vec<Word>> {
        use latchwork::testing::{Fate, arm, checkpoint};
        match (verb, arguments) {
            ("kill_at", [point, passes]) => arm(text(point), number(passes), Fate::Kill),
            ("checkpoint", []) => checkpoint(self.db.as_ref().expect("no database is open"))?,
            _ => unknown(verb),
        }
        Ok(vec![])
    }
}

fn with_flag(options: Options, flag: &Word) -> Options {
    match text(flag) {
        "existing" => options.create(false),
        "read-only" => options.read_only(true),
        "relaxed" => options.durability(Durability::Relaxed),
        "region-in-directory" => options.region_in_directory(true),
        "small-cache" => options.cache_size(SMALL_CACHE_BYTES),
        // No timer then syncs `Relaxed` commits, so they stay in the ring.
        #[cfg(feature = "released")]
        "no-threads" => latchwork::testing::TestOptions::without_threads(options),
        flag => unknown(flag),
    }
}

fn unknown(name: &str) -> ! {
    panic!("this build of the driver does not know {name:?}, or not with these arguments")
}

fn word(value: impl ToString) -> Word {
    value.to_string().into()
}

fn text(word: &[u8]) -> &str {
    str::from_utf8(word).expect("a word is not text")
}

fn number<T: FromStr>(word: &[u8]) -> T {
    text(word).parse().ok().expect("a word is not a number")
}
