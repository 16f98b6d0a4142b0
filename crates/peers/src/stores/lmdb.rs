//! LMDB, through the system's library: one environment in each process.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

use anyhow::{Result, bail};
use latchwork_bench::store::data::Key;
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};

pub const ENGINE: Engine = Engine { threaded: false, open };

type Handle = *mut c_void;

#[repr(C)]
struct Val(usize, *const u8);

impl Val {
    fn of(bytes: &[u8]) -> Self {
        Self(bytes.len(), bytes.as_ptr())
    }

    /// # Safety
    /// LMDB filled this in, and its transaction has neither ended nor written since.
    unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.1, self.0) }
    }
}

const NOSYNC: c_uint = 0x1_0000;
const RDONLY: c_uint = 0x2_0000;
const NOTLS: c_uint = 0x20_0000;
const NORDAHEAD: c_uint = 0x80_0000;
const NOTFOUND: c_int = -30798;
const NEXT: c_int = 8;
const SET_RANGE: c_int = 17;

#[link(name = "lmdb")]
unsafe extern "C" {
    safe fn mdb_version(major: &mut c_int, minor: &mut c_int, patch: &mut c_int) -> *const c_char;
    safe fn mdb_strerror(code: c_int) -> *const c_char;
    fn mdb_env_create(env: &mut Handle) -> c_int;
    fn mdb_env_set_mapsize(env: Handle, bytes: usize) -> c_int;
    fn mdb_env_set_maxreaders(env: Handle, readers: c_uint) -> c_int;
    fn mdb_env_open(env: Handle, path: *const c_char, flags: c_uint, mode: c_uint) -> c_int;
    fn mdb_env_close(env: Handle);
    fn mdb_txn_begin(env: Handle, parent: Handle, flags: c_uint, txn: &mut Handle) -> c_int;
    fn mdb_txn_commit(txn: Handle) -> c_int;
    fn mdb_txn_abort(txn: Handle);
    fn mdb_txn_reset(txn: Handle);
    fn mdb_txn_renew(txn: Handle) -> c_int;
    fn mdb_dbi_open(txn: Handle, name: *const c_char, flags: c_uint, dbi: &mut c_uint) -> c_int;
    fn mdb_get(txn: Handle, dbi: c_uint, key: &Val, value: &mut Val) -> c_int;
    fn mdb_put(txn: Handle, dbi: c_uint, key: &Val, value: &mut Val, flags: c_uint) -> c_int;
    fn mdb_cursor_open(txn: Handle, dbi: c_uint, cursor: &mut Handle) -> c_int;
    fn mdb_cursor_get(cursor: Handle, key: &mut Val, value: &mut Val, step: c_int) -> c_int;
    fn mdb_cursor_close(cursor: Handle);
}

pub fn version() -> String {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    mdb_version(&mut major, &mut minor, &mut patch);
    format!("{major}.{minor}.{patch}")
}

/// Whether the call found what it was looking for.
fn found(code: c_int) -> Result<bool> {
    if code == 0 || code == NOTFOUND {
        return Ok(code == 0);
    }
    // SAFETY: `mdb_strerror` returns a C string for any code.
    let message = unsafe { CStr::from_ptr(mdb_strerror(code)) };
    bail!("LMDB: {}", message.to_string_lossy())
}

struct Lmdb {
    env: Handle,
    directory: PathBuf,
}

// SAFETY: an LMDB environment may be used from any thread.
unsafe impl Sync for Lmdb {}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    std::fs::create_dir_all(&settings.path)?;
    let path = super::c_path(&settings.path)?;
    let mut env = null_mut();
    // SAFETY: the environment is created, configured and opened in the documented order.
    unsafe {
        found(mdb_env_create(&mut env))?;
        let store = Lmdb { env, directory: settings.path.clone() };
        found(mdb_env_set_mapsize(env, 64 << 30))?;
        found(mdb_env_set_maxreaders(env, 8192))?;
        let flags = NOTLS | if settings.durable { 0 } else { NOSYNC };
        let flags = flags | if settings.read_ahead { 0 } else { NORDAHEAD };
        found(mdb_env_open(env, path.as_ptr(), flags, 0o600))?;
        Ok(Box::new(store))
    }
}

impl Drop for Lmdb {
    fn drop(&mut self) {
        // SAFETY: sessions borrow the store, so its transactions have ended.
        unsafe { mdb_env_close(self.env) }
    }
}

impl Store for Lmdb {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        let (mut reader, mut dbi) = (null_mut(), 0);
        // SAFETY: the environment is open. The unnamed database's handle outlives the transaction.
        unsafe {
            found(mdb_txn_begin(self.env, null_mut(), RDONLY, &mut reader))?;
            found(mdb_dbi_open(reader, std::ptr::null(), 0, &mut dbi))?;
            mdb_txn_reset(reader);
        }
        Ok(Box::new(Client { store: self, reader, dbi }))
    }

    fn data_bytes(&self) -> Result<u64> {
        super::file_bytes(&self.directory, "data.mdb")
    }
}

struct Client<'a> {
    store: &'a Lmdb,
    /// A read transaction that is reset between uses, as LMDB's manual advises.
    reader: Handle,
    dbi: c_uint,
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        // SAFETY: the transaction is ours and is not used again.
        unsafe { mdb_txn_abort(self.reader) }
    }
}

/// A live transaction.
struct Txn(Handle, c_uint);

impl Txn {
    fn get(&self, key: &Key, into: &mut Vec<u8>) -> Result<bool> {
        let mut value = Val::of(&[]);
        // SAFETY: the transaction is live, and the value is copied at once.
        unsafe {
            let found = found(mdb_get(self.0, self.1, &Val::of(key), &mut value))?;
            value.bytes().clone_into(into);
            Ok(found)
        }
    }

    fn put(&self, key: &Key, value: &[u8]) -> Result<()> {
        // SAFETY: the transaction is live, and LMDB copies both slices.
        found(unsafe { mdb_put(self.0, self.1, &Val::of(key), &mut Val::of(value), 0) }).map(drop)
    }
}

impl Client<'_> {
    fn read<T>(&mut self, work: impl FnOnce(&Txn) -> Result<T>) -> Result<T> {
        // SAFETY: the reader was reset after its last use.
        found(unsafe { mdb_txn_renew(self.reader) })?;
        let result = work(&Txn(self.reader, self.dbi));
        // SAFETY: it was renewed above.
        unsafe { mdb_txn_reset(self.reader) };
        result
    }

    fn write(&mut self, work: impl FnOnce(&Txn) -> Result<()>) -> Result<()> {
        let mut txn = null_mut();
        // SAFETY: the environment is open, and the transaction ends exactly once.
        unsafe {
            found(mdb_txn_begin(self.store.env, null_mut(), 0, &mut txn))?;
            work(&Txn(txn, self.dbi)).inspect_err(|_| mdb_txn_abort(txn))?;
            found(mdb_txn_commit(txn)).map(drop)
        }
    }
}

impl Session for Client<'_> {
    fn get(&mut self, key: &Key, value: &mut Vec<u8>) -> Result<bool> {
        self.read(|txn| txn.get(key, value))
    }

    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        self.write(|txn| txn.put(key, value))
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        self.write(|txn| rows.iter().try_for_each(|(key, value)| txn.put(key, value)))
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        self.write(|txn| {
            keys.iter().enumerate().try_for_each(|(nth, key)| {
                let mut old = Vec::new();
                txn.get(key, &mut old)?;
                txn.put(key, &change(nth, &old)?)
            })
        })
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        self.read(|txn| {
            let (mut key, mut value) = (Val::of(from), Val::of(&[]));
            let (mut cursor, mut scanned) = (null_mut(), Scanned::default());
            // SAFETY: the transaction is live while the cursor and its rows are used.
            unsafe {
                found(mdb_cursor_open(txn.0, txn.1, &mut cursor))?;
                let mut code = mdb_cursor_get(cursor, &mut key, &mut value, SET_RANGE);
                while code == 0 && scanned.rows < limit {
                    scanned.visit(key.bytes(), value.bytes());
                    code = mdb_cursor_get(cursor, &mut key, &mut value, NEXT);
                }
                mdb_cursor_close(cursor);
                found(code).map(|_| scanned)
            }
        })
    }
}
