//! Which error each mistake gives, and the fields that it has.

use std::error::Error as _;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, thread};

use latchwork::latch::Shared;
use latchwork::log::Lsn;
use latchwork::pool::{self, PageId, Pool};
use latchwork::{Db, Error, MAX_KEY_SIZE, Options, Result};

use crate::{BRIEF, scratch};

/// Binds the fields of the error that `$call` must give.
macro_rules! fails {
    ($call:expr, $error:pat) => {
        let outcome = $call.map(drop);
        let described = format!("{outcome:?}");
        let Err($error) = outcome else { panic!("expected {}, got {described}", stringify!($error)) };
    };
}

#[test]
fn opening_says_what_is_wrong_with_the_path() -> Result<()> {
    let directory = scratch();
    let missing = directory.path().join("missing");
    for options in [Options::new().create(false), Options::new().read_only(true)] {
        fails!(options.open(&missing), Error::NotFound { path, .. });
        assert_eq!(PathBuf::into_os_string(path), missing);
    }

    let file = directory.path().join("file");
    fs::write(&file, "something else").unwrap();
    fails!(Shared::<u64>::open(&file), Error::Refused { path, reason, .. });
    let (path, reason): (PathBuf, String) = (path, reason);
    assert!(path == file && !reason.is_empty());
    fails!(Db::open(directory.path()), Error::Refused { .. });

    fails!(Shared::<u64>::open(file.join("below")), Error::Io { path, action, source, .. });
    let (path, action, source): (PathBuf, &'static str, io::Error) = (path, action, source);
    assert!(path.starts_with(&file) && !action.is_empty());
    assert_eq!(source.kind(), io::ErrorKind::NotADirectory);
    Ok(())
}

#[test]
fn bad_writes_are_refused() -> Result<()> {
    let directory = scratch();
    let db = Db::open(directory.path())?;
    let table = db.table("t")?;
    table.put("k", "text")?;

    fails!(table.put(vec![0; MAX_KEY_SIZE + 1], ""), Error::Limit { path, detail, limit, .. });
    let (path, detail, limit): (PathBuf, String, u64) = (path, detail, limit);
    assert!(path == db.path() && detail.contains("key") && limit == MAX_KEY_SIZE as u64);

    fails!(table.add("k", 1), Error::Invalid { path, reason, .. });
    let (path, reason): (PathBuf, String) = (path, reason);
    assert!(path == db.path() && !reason.is_empty());
    fails!(db.transact(|_| table.put("k", "")), Error::Invalid { .. });

    let reader = Options::new().read_only(true).open(directory.path())?;
    fails!(reader.table("t")?.put("k", ""), Error::ReadOnly { path, .. });
    assert_eq!(PathBuf::into_os_string(path), db.path());

    let mut tx = db.begin()?;
    tx.get(&table, "k")?;
    tx.put(&table, "lost", "")?;
    table.put("k", "other")?;
    fails!(tx.commit(), Error::Conflict);
    assert_eq!(table.size()?.entries, 1);
    Ok(())
}

#[test]
fn waits_end_with_an_error() -> Result<()> {
    let directory = scratch();
    let file = directory.path().join("latch");
    let latch = Shared::<u64>::open(&file)?;
    let _held = latch.write()?;
    fails!(latch.write(), Error::AlreadyHeld { path, .. });
    assert_eq!(PathBuf::into_os_string(path), file);

    let waited = thread::scope(|scope| scope.spawn(|| latch.write_for(BRIEF).map(drop)).join().unwrap());
    fails!(waited, Error::Timeout { path, what, waited, holder, .. });
    let (path, what, waited, holder): (PathBuf, &'static str, Duration, Option<u32>) =
        (path, what, waited, holder);
    assert!(path == file && !what.is_empty() && !waited.is_zero());
    assert_eq!(holder, Some(std::process::id()));

    let db = Options::new().interrupt_when(|| true).open(directory.path().join("db"))?;
    fails!(db.table("t")?.watch()?.wait(), Error::Interrupted);
    Ok(())
}

#[test]
fn damage_is_located() -> Result<()> {
    let directory = scratch();
    let file = directory.path().join("pages");
    let pool = Pool::open(&file)?;
    pool.allocate()?.fill(1);
    pool.close()?;
    fs::remove_file(directory.path().join("pages.double")).unwrap();
    fs::File::options().write(true).open(&file).unwrap().write_all_at(b"damage", 9000).unwrap();
    let pool = Pool::open(&file)?;
    fails!(pool.read(PageId::new(0)), Error::Damaged { path, offset, detail, .. });
    let (path, offset, detail): (PathBuf, u64, String) = (path, offset, detail);
    assert!(path == file && offset == 8192 && !detail.is_empty());
    Ok(())
}

#[test]
fn a_hooks_error_reaches_the_caller() -> Result<()> {
    let directory = scratch();
    let options = pool::Options::new().sync_log_with(|_| Err(Error::Hook("no log".into())));
    let pool = options.open(directory.path().join("pages"))?;
    pool.allocate()?.set_lsn(Lsn::new(8));
    fails!(pool.flush(), Error::Hook(cause));
    let cause: Box<dyn std::error::Error + Send + Sync> = cause;
    assert_eq!(cause.to_string(), "no log");
    Ok(())
}

/// The Python program and the command's meet `Forked` and `OutcomeUnknown` in earnest.
#[test]
fn errors_can_be_made_and_taken_apart() {
    fn cause(error: Error) -> Option<Box<Error>> {
        if let Error::OutcomeUnknown { source, .. } = error { Some(source) } else { None }
    }
    for error in [Error::Conflict, Error::Interrupted, Error::Forked] {
        assert!(!error.to_string().is_empty() && error.source().is_none());
        assert!(cause(error).is_none());
    }
}
