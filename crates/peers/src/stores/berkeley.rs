//! Berkeley DB, through the system's library and `berkeley.c`: a transactional B-tree whose
//! environment all processes join.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use latchwork_bench::store::data::{Key, VALUE_SIZE, Value};
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};

pub const ENGINE: Engine = Engine { threaded: false, open };

const CHECKPOINT_KILOBYTES: u32 = 256 << 10;

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: the environment and the database are opened with `DB_THREAD`; no other handle is shared.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

const NONE: Handle = Handle(null_mut());

unsafe extern "C" {
    safe static SHIM_NOT_FOUND: c_int;
    safe static SHIM_DEADLOCK: c_int;
    safe fn db_version(major: &mut c_int, minor: &mut c_int, patch: &mut c_int) -> *const c_char;
    safe fn db_strerror(code: c_int) -> *const c_char;
    fn shim_open(
        home: *const c_char,
        files: *const c_char,
        cache: usize,
        durable: c_int,
        first: c_int,
        env: &mut Handle,
        db: &mut Handle,
    ) -> c_int;
    fn shim_close(env: Handle, db: Handle) -> c_int;
    fn shim_checkpoint(env: Handle, kilobytes: u32) -> c_int;
    fn shim_begin(env: Handle, txn: &mut Handle) -> c_int;
    fn shim_commit(txn: Handle) -> c_int;
    fn shim_abort(txn: Handle) -> c_int;
    fn shim_get(db: Handle, txn: Handle, key: &Key, value: &mut Value) -> c_int;
    fn shim_put(db: Handle, txn: Handle, key: &Key, value: &Value) -> c_int;
    fn shim_cursor(db: Handle, cursor: &mut Handle) -> c_int;
    fn shim_cursor_close(cursor: Handle) -> c_int;
    fn shim_cursor_get(cursor: Handle, first: c_int, key: &mut Key, value: &mut Value) -> c_int;
}

pub fn version() -> String {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    db_version(&mut major, &mut minor, &mut patch);
    format!("{major}.{minor}.{patch}")
}

#[derive(Debug)]
struct Deadlock;

impl std::fmt::Display for Deadlock {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Berkeley DB: deadlock")
    }
}

/// Whether the call found what it was looking for.
fn found(code: c_int) -> Result<bool> {
    if code == 0 || code == SHIM_NOT_FOUND {
        return Ok(code == 0);
    } else if code == SHIM_DEADLOCK {
        bail!(Deadlock);
    }
    // SAFETY: `db_strerror` returns a C string for any code.
    let message = unsafe { CStr::from_ptr(db_strerror(code)) };
    bail!("Berkeley DB: {}", message.to_string_lossy())
}

/// Any call may be chosen to break a deadlock, and must then be made again.
fn retrying<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match work() {
            Err(error) if error.is::<Deadlock>() => {}
            result => return result,
        }
    }
}

struct Berkeley {
    env: Handle,
    db: Handle,
    directory: PathBuf,
    home: PathBuf,
    /// In the host: Berkeley DB leaves checkpoints to the application. Dropping the sender ends it.
    checkpointer: Option<(mpsc::Sender<()>, JoinHandle<Result<()>>)>,
}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    // The shared regions go in memory, as latchwork's do.
    let home = settings.memory.join("berkeleydb");
    std::fs::create_dir_all(&home)?;
    std::fs::create_dir_all(&settings.path)?;
    let (c_home, files) = (super::c_path(&home)?, super::c_path(&settings.path)?);
    let (mut env, mut db, cache) = (NONE, NONE, super::cache_size(settings));
    let (durable, first) = (settings.durable.into(), settings.host.into());
    // SAFETY: both paths are C strings that outlive the call.
    found(unsafe { shim_open(c_home.as_ptr(), files.as_ptr(), cache, durable, first, &mut env, &mut db) })?;
    let checkpointer = settings.host.then(|| {
        let (sender, closed) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            while closed.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: `close` joins this thread before it closes the environment.
                found(unsafe { shim_checkpoint(env, CHECKPOINT_KILOBYTES) })?;
            }
            Ok(())
        });
        (sender, thread)
    });
    Ok(Box::new(Berkeley { env, db, directory: settings.path.clone(), home, checkpointer }))
}

impl Store for Berkeley {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(self))
    }

    fn data_bytes(&self) -> Result<u64> {
        super::file_bytes(&self.directory, "data.db")
    }

    fn close(self: Box<Self>) -> Result<()> {
        let is_host = self.checkpointer.is_some();
        if let Some((sender, thread)) = self.checkpointer {
            drop(sender);
            thread.join().map_err(|_| anyhow!("the checkpointer panicked"))??;
            // SAFETY: the environment is still open.
            found(unsafe { shim_checkpoint(self.env, 0) })?;
        }
        // SAFETY: sessions borrow the store, so nothing uses the handles after this.
        found(unsafe { shim_close(self.env, self.db) })?;
        if is_host {
            std::fs::remove_dir_all(&self.home)?;
        }
        Ok(())
    }
}

impl Berkeley {
    fn transact(&self, work: impl Fn(Handle) -> Result<()>) -> Result<()> {
        retrying(|| {
            let mut txn = NONE;
            // SAFETY: the environment is open, and the transaction ends exactly once.
            unsafe {
                found(shim_begin(self.env, &mut txn))?;
                work(txn).inspect_err(|_| _ = shim_abort(txn))?;
                found(shim_commit(txn)).map(drop)
            }
        })
    }

    fn get_in(&self, txn: Handle, key: &Key) -> Result<Option<Value>> {
        let mut value = [0; VALUE_SIZE];
        // SAFETY: the database is open, and `txn` is live or `NONE`.
        Ok(found(unsafe { shim_get(self.db, txn, key, &mut value) })?.then_some(value))
    }

    fn put_in(&self, txn: Handle, key: &Key, value: &[u8]) -> Result<()> {
        let value: &Value = value.try_into()?;
        // SAFETY: the database is open, and `txn` is live or `NONE`.
        found(unsafe { shim_put(self.db, txn, key, value) }).map(drop)
    }
}

impl Session for &Berkeley {
    fn get(&mut self, key: &Key, into: &mut Vec<u8>) -> Result<bool> {
        let value = retrying(|| self.get_in(NONE, key))?;
        Ok(value.inspect(|value| value[..].clone_into(into)).is_some())
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        retrying(|| self.put_in(NONE, key, value))
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        self.transact(|txn| rows.iter().try_for_each(|(key, value)| self.put_in(txn, key, value)))
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        self.transact(|txn| {
            keys.iter().enumerate().try_for_each(|(nth, key)| {
                let old = self.get_in(txn, key)?;
                self.put_in(txn, key, &change(nth, old.as_ref().map_or(&[], |old| old))?)
            })
        })
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        retrying(|| {
            let (mut key, mut value) = (*from, [0; VALUE_SIZE]);
            let (mut cursor, mut scanned) = (NONE, Scanned::default());
            // SAFETY: the database is open, and the cursor is closed after its last use.
            unsafe {
                found(shim_cursor(self.db, &mut cursor))?;
                let mut code = shim_cursor_get(cursor, 1, &mut key, &mut value);
                while code == 0 && scanned.rows < limit {
                    scanned.visit(&key, &value);
                    code = shim_cursor_get(cursor, 0, &mut key, &mut value);
                }
                found(shim_cursor_close(cursor))?;
                found(code).map(|_| scanned)
            }
        })
    }
}
