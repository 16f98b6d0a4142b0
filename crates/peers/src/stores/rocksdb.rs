//! RocksDB, through the system's library: threads of one process. It is opened as a
//! `TransactionDB` only for workloads that need one, since plain writes would pay for its locks.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use anyhow::{Result, bail};
use latchwork_bench::store::data::{KEY_SIZE, Key, VALUE_SIZE};
use latchwork_bench::store::{Change, Engine, Scanned, Session, Settings, Store};

pub const ENGINE: Engine = Engine { threaded: true, open };

type Handle = *mut c_void;
type Error<'a> = &'a mut *mut c_char;
type Bytes = *const u8;

#[link(name = "rocksdb")]
unsafe extern "C" {
    safe fn rocksdb_options_create() -> Handle;
    safe fn rocksdb_block_based_options_create() -> Handle;
    safe fn rocksdb_cache_create_lru(bytes: usize) -> Handle;
    safe fn rocksdb_filterpolicy_create_bloom_full(bits_per_key: f64) -> Handle;
    safe fn rocksdb_readoptions_create() -> Handle;
    safe fn rocksdb_writeoptions_create() -> Handle;
    safe fn rocksdb_flushoptions_create() -> Handle;
    safe fn rocksdb_transactiondb_options_create() -> Handle;
    safe fn rocksdb_transaction_options_create() -> Handle;
    safe fn rocksdb_writebatch_create() -> Handle;
    fn rocksdb_options_set_create_if_missing(options: Handle, on: u8);
    fn rocksdb_options_set_compression(options: Handle, kind: c_int);
    fn rocksdb_options_set_max_background_jobs(options: Handle, jobs: c_int);
    fn rocksdb_options_set_bytes_per_sync(options: Handle, bytes: u64);
    fn rocksdb_options_set_level_compaction_dynamic_level_bytes(options: Handle, on: u8);
    fn rocksdb_options_set_block_based_table_factory(options: Handle, table: Handle);
    fn rocksdb_block_based_options_set_block_cache(table: Handle, cache: Handle);
    fn rocksdb_block_based_options_set_filter_policy(table: Handle, filter: Handle);
    fn rocksdb_writeoptions_set_sync(options: Handle, on: u8);
    fn rocksdb_transactiondb_options_set_transaction_lock_timeout(options: Handle, millis: i64);

    fn rocksdb_open(options: Handle, path: *const c_char, error: Error) -> Handle;
    fn rocksdb_close(db: Handle);
    fn rocksdb_flush(db: Handle, options: Handle, error: Error);
    fn rocksdb_compact_range(db: Handle, from: Bytes, from_len: usize, to: Bytes, to_len: usize);
    fn rocksdb_write(db: Handle, options: Handle, batch: Handle, error: Error);
    fn rocksdb_get_pinned(db: Handle, options: Handle, key: Bytes, len: usize, error: Error) -> Handle;
    fn rocksdb_create_iterator(db: Handle, options: Handle) -> Handle;

    fn rocksdb_transactiondb_open(options: Handle, more: Handle, path: *const c_char, error: Error)
    -> Handle;
    fn rocksdb_transactiondb_close(db: Handle);
    fn rocksdb_transactiondb_flush(db: Handle, options: Handle, error: Error);
    fn rocksdb_transactiondb_write(db: Handle, options: Handle, batch: Handle, error: Error);
    fn rocksdb_transactiondb_get_pinned(
        db: Handle,
        options: Handle,
        key: Bytes,
        len: usize,
        error: Error,
    ) -> Handle;
    fn rocksdb_transactiondb_create_iterator(db: Handle, options: Handle) -> Handle;
    fn rocksdb_transaction_begin(db: Handle, write: Handle, options: Handle, reused: Handle) -> Handle;
    fn rocksdb_transaction_get_pinned_for_update(
        txn: Handle,
        options: Handle,
        key: Bytes,
        len: usize,
        exclusive: u8,
        error: Error,
    ) -> Handle;
    fn rocksdb_transaction_put(
        txn: Handle,
        key: Bytes,
        key_len: usize,
        value: Bytes,
        len: usize,
        error: Error,
    );
    fn rocksdb_transaction_commit(txn: Handle, error: Error);
    fn rocksdb_transaction_destroy(txn: Handle);

    fn rocksdb_writebatch_clear(batch: Handle);
    fn rocksdb_writebatch_put(batch: Handle, key: Bytes, key_len: usize, value: Bytes, len: usize);
    fn rocksdb_writebatch_destroy(batch: Handle);
    fn rocksdb_pinnableslice_value(slice: Handle, len: &mut usize) -> Bytes;
    fn rocksdb_pinnableslice_destroy(slice: Handle);
    fn rocksdb_iter_seek(iterator: Handle, key: Bytes, len: usize);
    fn rocksdb_iter_valid(iterator: Handle) -> u8;
    fn rocksdb_iter_next(iterator: Handle);
    fn rocksdb_iter_key(iterator: Handle, len: &mut usize) -> Bytes;
    fn rocksdb_iter_value(iterator: Handle, len: &mut usize) -> Bytes;
    fn rocksdb_iter_get_error(iterator: Handle, error: Error);
    fn rocksdb_iter_destroy(iterator: Handle);
}

/// The C interface has no version call, but the loaded library's name carries it.
pub fn version() -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let version = maps.lines().find_map(|line| Some(line.split_once("librocksdb.so.")?.1));
    version.unwrap_or("unknown").into()
}

fn checked<T>(call: impl FnOnce(Error) -> T) -> Result<T> {
    let mut error = null_mut();
    let result = call(&mut error);
    if !error.is_null() {
        // SAFETY: RocksDB stored a C string. It leaks, as any error ends the process.
        let message = unsafe { CStr::from_ptr(error) };
        bail!("RocksDB: {}", message.to_string_lossy());
    }
    Ok(result)
}

/// # Safety
/// `owner` is of the type that `accessor` takes, and stays as it is while the bytes are used.
unsafe fn bytes<'a>(accessor: unsafe extern "C" fn(Handle, &mut usize) -> Bytes, owner: Handle) -> &'a [u8] {
    let mut len = 0;
    // SAFETY: the caller's promise.
    unsafe {
        let start = accessor(owner, &mut len);
        std::slice::from_raw_parts(start, len)
    }
}

/// Copies and frees the result of a get.
///
/// # Safety
/// `slice` is null or an owned pinnable slice.
unsafe fn take(slice: Handle, into: &mut Vec<u8>) -> bool {
    if !slice.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            bytes(rocksdb_pinnableslice_value, slice).clone_into(into);
            rocksdb_pinnableslice_destroy(slice);
        }
    }
    !slice.is_null()
}

/// The option objects are never freed: a process opens one store and ends.
struct Rocks {
    db: Handle,
    transactional: bool,
    read: Handle,
    write: Handle,
    transaction: Handle,
    directory: PathBuf,
}

// SAFETY: a RocksDB database is thread-safe, and the options are only read.
unsafe impl Sync for Rocks {}

fn open(settings: &Settings) -> Result<Box<dyn Store>> {
    let path = super::c_path(&settings.path)?;
    let (options, table) = (rocksdb_options_create(), rocksdb_block_based_options_create());
    let (write, locking) = (rocksdb_writeoptions_create(), rocksdb_transactiondb_options_create());
    let cache = rocksdb_cache_create_lru(super::cache_size(settings));
    // SAFETY: each handle was just created, and is of the type that the call takes.
    let db = checked(|error| unsafe {
        rocksdb_block_based_options_set_block_cache(table, cache);
        rocksdb_block_based_options_set_filter_policy(table, rocksdb_filterpolicy_create_bloom_full(10.0));
        rocksdb_options_set_block_based_table_factory(options, table);
        rocksdb_options_set_create_if_missing(options, 1);
        rocksdb_options_set_compression(options, 0);
        rocksdb_options_set_max_background_jobs(options, 6);
        rocksdb_options_set_bytes_per_sync(options, 1 << 20);
        rocksdb_options_set_level_compaction_dynamic_level_bytes(options, 1);
        rocksdb_writeoptions_set_sync(write, settings.durable.into());
        rocksdb_transactiondb_options_set_transaction_lock_timeout(locking, 100_000);
        if settings.transactions {
            rocksdb_transactiondb_open(options, locking, path.as_ptr(), error)
        } else {
            rocksdb_open(options, path.as_ptr(), error)
        }
    })?;
    Ok(Box::new(Rocks {
        db,
        transactional: settings.transactions,
        read: rocksdb_readoptions_create(),
        write,
        transaction: rocksdb_transaction_options_create(),
        directory: settings.path.clone(),
    }))
}

impl Rocks {
    /// Picks the function that matches the type of `db`.
    fn either<F>(&self, plain: F, transactional: F) -> F {
        if self.transactional { transactional } else { plain }
    }
}

impl Store for Rocks {
    fn session(&self) -> Result<Box<dyn Session + '_>> {
        Ok(Box::new(Client { store: self, batch: rocksdb_writebatch_create(), txn: null_mut() }))
    }

    fn data_bytes(&self) -> Result<u64> {
        super::file_bytes(&self.directory, ".sst")
    }

    fn settle(&self) -> Result<()> {
        if !self.transactional {
            // SAFETY: the database is open, and null bounds mean all keys.
            unsafe { rocksdb_compact_range(self.db, null(), 0, null(), 0) };
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        let flush =
            self.either::<unsafe extern "C" fn(_, _, Error)>(rocksdb_flush, rocksdb_transactiondb_flush);
        let close = self.either::<unsafe extern "C" fn(_)>(rocksdb_close, rocksdb_transactiondb_close);
        // SAFETY: the database is open, and sessions, which borrow it, have ended.
        checked(|error| unsafe {
            flush(self.db, rocksdb_flushoptions_create(), error);
            close(self.db);
        })
    }
}

struct Client<'a> {
    store: &'a Rocks,
    batch: Handle,
    /// Null until the first transaction, and then reused.
    txn: Handle,
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        // SAFETY: both are ours and are not used again.
        unsafe {
            rocksdb_writebatch_destroy(self.batch);
            if !self.txn.is_null() {
                rocksdb_transaction_destroy(self.txn);
            }
        }
    }
}

impl Session for Client<'_> {
    fn get(&mut self, key: &Key, value: &mut Vec<u8>) -> Result<bool> {
        let Rocks { db, read, .. } = *self.store;
        let get = self.store.either::<unsafe extern "C" fn(_, _, _, _, Error) -> _>(
            rocksdb_get_pinned,
            rocksdb_transactiondb_get_pinned,
        );
        // SAFETY: the database is open, and a get returns an owned slice or null.
        checked(|error| unsafe { take(get(db, read, key.as_ptr(), KEY_SIZE, error), value) })
    }

    /// RocksDB's own put is a batch of one, too.
    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()> {
        self.put_all(&[(*key, value)])
    }

    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()> {
        let write = self
            .store
            .either::<unsafe extern "C" fn(_, _, _, Error)>(rocksdb_write, rocksdb_transactiondb_write);
        // SAFETY: the database is open, the batch is ours, and it copies each row.
        checked(|error| unsafe {
            rocksdb_writebatch_clear(self.batch);
            for (key, value) in rows {
                rocksdb_writebatch_put(self.batch, key.as_ptr(), KEY_SIZE, value.as_ptr(), value.len());
            }
            write(self.store.db, self.store.write, self.batch, error);
        })
    }

    fn update(&mut self, keys: &[Key], change: Change) -> Result<()> {
        let Rocks { db, read, write, transaction, transactional, .. } = *self.store;
        anyhow::ensure!(transactional, "RocksDB was opened without transactions");
        let mut old = Vec::new();
        // SAFETY: `db` is an open `TransactionDB`, and the transaction is ours.
        unsafe {
            let txn = rocksdb_transaction_begin(db, write, transaction, self.txn);
            self.txn = txn;
            for (nth, key) in keys.iter().map(|key| key.as_ptr()).enumerate() {
                let slice = checked(|error| {
                    rocksdb_transaction_get_pinned_for_update(txn, read, key, KEY_SIZE, 1, error)
                })?;
                anyhow::ensure!(take(slice, &mut old), "a loaded key is missing");
                let new = change(nth, &old)?;
                checked(|error| {
                    rocksdb_transaction_put(txn, key, KEY_SIZE, new.as_ptr(), VALUE_SIZE, error)
                })?;
            }
            checked(|error| rocksdb_transaction_commit(txn, error))
        }
    }

    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned> {
        let create = self.store.either::<unsafe extern "C" fn(_, _) -> _>(
            rocksdb_create_iterator,
            rocksdb_transactiondb_create_iterator,
        );
        // SAFETY: the database is open, and each row is used before the iterator moves.
        checked(|error| unsafe {
            let (rows, mut scanned) = (create(self.store.db, self.store.read), Scanned::default());
            rocksdb_iter_seek(rows, from.as_ptr(), KEY_SIZE);
            while scanned.rows < limit && rocksdb_iter_valid(rows) != 0 {
                scanned.visit(bytes(rocksdb_iter_key, rows), bytes(rocksdb_iter_value, rows));
                rocksdb_iter_next(rows);
            }
            rocksdb_iter_get_error(rows, error);
            rocksdb_iter_destroy(rows);
            scanned
        })
    }
}
