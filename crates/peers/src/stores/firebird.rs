//! Firebird's embedded engine in Classic mode, in which each process has an engine and a cache of its own, and they
//! share the file through a lock table.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use latchwork_bench::store::data::{Key, VALUE_SIZE, Value};
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};

pub const ENGINE: Engine = Engine { threaded: false, open };

/// With the engine as its only provider, no path can lead to a server. The cache is in pages, for each process.
const CONFIGURATION: &str = "ServerMode = Classic
Providers = Engine12
DefaultDbCachePages = 2048
LockHashSlots = 30011
LockMemSize = 64M
";

type Status = isize;

unsafe extern "C" {
    safe fn firebird_new() -> *mut c_void;
    safe fn firebird_is_conflict(code: Status) -> c_int;
    fn firebird_open(
        c: *mut c_void,
        path: *const c_char,
        creates: c_int,
        is_first: c_int,
        durable: c_int,
    ) -> Status;
    fn firebird_begin(c: *mut c_void, writes: c_int) -> Status;
    fn firebird_commit(c: *mut c_void) -> Status;
    fn firebird_roll_back(c: *mut c_void) -> Status;
    fn firebird_put(c: *mut c_void, key: &Key, value: &Value) -> Status;
    fn firebird_select(c: *mut c_void, scans: c_int, key: &Key) -> Status;
    fn firebird_fetch(
        c: *mut c_void,
        scans: c_int,
        key: &mut Key,
        value: &mut Value,
        is_found: &mut c_int,
    ) -> Status;
    fn firebird_end_select(c: *mut c_void, scans: c_int) -> Status;
    fn firebird_close(c: *mut c_void) -> Status;
    fn firebird_message(c: *mut c_void, text: *mut c_char, size: c_uint);
    fn firebird_version(text: *mut c_char);
}

/// The shim's connection, which is never freed.
#[derive(Clone, Copy)]
struct Connection(*mut c_void);

struct Firebird {
    connection: Connection,
    directory: PathBuf,
}

// SAFETY: the engine is not `threaded`, so the harness uses a store from one thread only.
unsafe impl Sync for Firebird {}

pub fn version() -> String {
    let mut text = [0; 256];
    // SAFETY: it writes a short line, ended by a zero.
    let text = unsafe {
        firebird_version(text.as_mut_ptr());
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    // It reads like "LI-V6.3.11.33637 Firebird 3.0".
    text.rsplit(' ').next().unwrap_or_default().into()
}

fn configure(directory: &Path, is_first: bool) -> Result<()> {
    if is_first {
        std::fs::create_dir_all(directory)?;
        std::fs::write(directory.join("firebird.conf"), CONFIGURATION)?;
    }
    for name in ["FIREBIRD", "FIREBIRD_LOCK", "FIREBIRD_TMP"] {
        // SAFETY: the process has one thread when it first opens a store, and later calls change nothing.
        std::env::var_os(name)
            .is_none_or(|set| set != directory)
            .then(|| unsafe { std::env::set_var(name, directory) });
    }
    Ok(())
}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    configure(&settings.memory.join("firebird"), settings.host)?;
    std::fs::create_dir_all(&settings.path)?;
    let (connection, file) = (Connection(firebird_new()), settings.path.join("data.fdb"));
    let [creates, is_first, durable] = [!file.exists(), settings.host, settings.durable].map(c_int::from);
    let path = super::c_path(&file)?;
    // SAFETY: the connection is new, and the path ends with a zero.
    connection.check(unsafe { firebird_open(connection.0, path.as_ptr(), creates, is_first, durable) })?;
    Ok(Box::new(Firebird { connection, directory: settings.path.clone() }))
}

impl Store for Firebird {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(self.connection))
    }

    fn data_bytes(&self) -> Result<u64> {
        super::file_bytes(&self.directory, ".fdb")
    }

    fn close(self: Box<Self>) -> Result<()> {
        // SAFETY: the connection is open, and its sessions have ended with their borrow of the store.
        self.connection.check(unsafe { firebird_close(self.connection.0) })
    }
}

impl Connection {
    fn check(self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = [0; 1024];
        // SAFETY: it writes at most so many bytes, ended by a zero.
        let message = unsafe {
            firebird_message(self.0, text.as_mut_ptr(), text.len() as c_uint);
            CStr::from_ptr(text.as_ptr())
        };
        bail!("Firebird: {}", message.to_string_lossy().trim_end())
    }

    /// Shows `visit` the row of `key`, or with `scans` up to `limit` rows from there on.
    fn select(
        self,
        scans: bool,
        from: &Key,
        limit: usize,
        mut visit: impl FnMut(&Key, &Value),
    ) -> Result<()> {
        let (scans, mut key, mut value, mut is_found) = (scans.into(), Key::default(), [0; VALUE_SIZE], 0);
        // SAFETY: the connection is open, and each buffer has the size that the shim expects.
        unsafe {
            self.check(firebird_begin(self.0, 0))?;
            self.check(firebird_select(self.0, scans, from))?;
            for _ in 0..limit {
                self.check(firebird_fetch(self.0, scans, &mut key, &mut value, &mut is_found))?;
                if is_found == 0 {
                    break;
                }
                visit(&key, &value);
            }
            self.check(firebird_end_select(self.0, scans))?;
            self.check(firebird_commit(self.0))
        }
    }
}

impl Session for Connection {
    fn get(&mut self, key: &Key, value: &mut Vec<u8>) -> Result<bool> {
        value.clear();
        self.select(false, key, 1, |_, found| value.extend(found)).map(|()| !value.is_empty())
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        self.put_all(&[(*key, value)])
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        // SAFETY: the connection is open, and each buffer has the size that the shim expects.
        unsafe {
            'again: loop {
                self.check(firebird_begin(self.0, 1))?;
                for (key, value) in rows {
                    let status = firebird_put(self.0, key, (*value).try_into()?);
                    if firebird_is_conflict(status) != 0 {
                        self.check(firebird_roll_back(self.0))?;
                        continue 'again;
                    }
                    self.check(status)?;
                }
                return self.check(firebird_commit(self.0));
            }
        }
    }

    fn update(&mut self, _keys: &[Key], _change: Change) -> Result<()> {
        bail!("no row has Firebird read and write in one transaction")
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        let mut scanned = Scanned::default();
        self.select(true, from, limit, |key, value| scanned.visit(key, value)).map(|()| scanned)
    }
}
