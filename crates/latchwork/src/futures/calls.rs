//! The futures that are each one call, or one wait.

use std::path::Path;
use std::time::Duration;

use super::call;
use crate::log::Awaited;
use crate::os::helpers::{Unblocked, unblock};
use crate::{
    Cache, Db, Error, Job, Lock, LockGuard, Options, Queue, Result, Snapshot, Table, Transaction, Unseen,
};

impl Options {
    /// [`open`](Self::open), as a future.
    pub async fn open_async(&self, path: impl AsRef<Path>) -> Result<Db> {
        let (options, path) = (self.clone(), path.as_ref().to_owned());
        unblock(move || options.open(path)).await
    }
}

impl Db {
    /// [`sync`](Self::sync), as a future.
    pub async fn sync_async(&self) -> Result<()> {
        let db = self.clone();
        let end = call(self, move || Ok(db.engine()?.tree.log.end())).await?;
        self.pending(self.engine()?, (), Awaited { end, position: None }).await
    }

    /// [`close`](Self::close), as a future. It begins at once, and goes on if the future is dropped. Without it, dropping
    /// the last handle closes the database on that thread.
    pub fn close_async(self) -> impl Future<Output = Result<()>> + Send {
        Unblocked::regardless(|| self.close())
    }
}

impl Table {
    /// [`get`](Self::get), as a future.
    pub async fn get_async(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let (table, key) = (self.clone(), key.as_ref().to_vec());
        call(self.db(), move || table.get(&key)).await
    }

    /// [`put`](Self::put), as a future.
    pub async fn put_async(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        let (table, key, value) = (self.clone(), key.as_ref().to_vec(), value.as_ref().to_vec());
        call(self.db(), move || table.put(&key, &value)).await
    }

    /// [`delete`](Self::delete), as a future.
    pub async fn delete_async(&self, key: impl AsRef<[u8]>) -> Result<()> {
        let (table, key) = (self.clone(), key.as_ref().to_vec());
        call(self.db(), move || table.delete(&key)).await
    }

    /// [`add`](Self::add), as a future.
    pub async fn add_async(&self, key: impl AsRef<[u8]>, amount: i64) -> Result<i64> {
        let (table, key) = (self.clone(), key.as_ref().to_vec());
        call(self.db(), move || table.add(&key, amount)).await
    }
}

impl Snapshot {
    /// [`get`](Self::get), as a future.
    pub async fn get_async(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let (snapshot, table, key) = (self.clone(), table.clone(), key.as_ref().to_vec());
        call(self.db(), move || snapshot.get(&table, &key)).await
    }
}

impl Transaction {
    /// [`get`](Self::get), as a future. Writes need none, since they stay in memory until the commit.
    pub async fn get_async(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let (reader, table, key) = (self.reader(), table.clone(), key.as_ref().to_vec());
        call(self.snapshot().db(), move || reader.get(&table, &key)).await
    }

    /// [`commit`](Self::commit), as a future. If that is dropped, the commit takes effect whole or not at all.
    pub async fn commit_async(self) -> Result<()> {
        self.end_async(true).await
    }

    pub(super) async fn end_async(self, keep_writes: bool) -> Result<()> {
        let (db, mut open) = (self.snapshot().db().clone(), Some(self));
        call(&db, move || {
            let ended = open.as_ref().expect("it ends once").end_in_place(keep_writes);
            // Its snapshot need not last through the wait for the disk.
            open.take_if(|_| !matches!(ended, Err(Error::WouldBlock)));
            ended
        })
        .await
    }
}

impl Cache {
    /// [`get`](Self::get), as a future.
    pub async fn get_async(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let (cache, key) = (self.clone(), key.as_ref().to_vec());
        call(self.db(), move || cache.get(&key)).await
    }

    /// [`set`](Self::set), as a future.
    pub async fn set_async(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Option<Duration>,
    ) -> Result<()> {
        let (cache, key, value) = (self.clone(), key.as_ref().to_vec(), value.as_ref().to_vec());
        call(self.db(), move || cache.set(&key, &value, ttl)).await
    }

    /// [`delete`](Self::delete), as a future.
    pub async fn delete_async(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        let (cache, key) = (self.clone(), key.as_ref().to_vec());
        call(self.db(), move || cache.delete(&key)).await
    }
}

impl Queue {
    /// [`push`](Self::push), as a future.
    pub async fn push_async(&self, value: impl AsRef<[u8]>) -> Result<u64> {
        let value = value.as_ref().to_vec();
        self.push_owned(value, Duration::ZERO, 0).await
    }

    /// [`claim`](Self::claim), as a future. Dropping that loses no job, so your runtime's timeout will do.
    pub async fn claim_async(&self) -> Result<Job> {
        Ok(self.claim_until(|| false).await?.expect("a wait that is never over ends with a job"))
    }

    /// The same, which gives `None` if it is polled when the wait `is_over`. For this project's bindings.
    #[doc(hidden)]
    pub async fn claim_until(&self, is_over: impl Fn() -> bool) -> Result<Option<Job>> {
        let queue = self.clone();
        Ok(call(self.db(), move || queue.begin_claim())
            .await?
            .wait_async(is_over)
            .await?
            .map(Unseen::into_job))
    }
}

impl Job {
    /// [`ack`](Self::ack), as a future.
    pub async fn ack_async(&self) -> Result<()> {
        let job = self.claim_only();
        call(self.db(), move || job.ack()).await
    }

    /// [`release`](Self::release), as a future.
    pub async fn release_async(&self, delay: Duration) -> Result<()> {
        let job = self.claim_only();
        call(self.db(), move || job.release(delay)).await
    }

    /// [`extend`](Self::extend), as a future.
    pub async fn extend_async(&self, lease: Duration) -> Result<()> {
        let job = self.claim_only();
        call(self.db(), move || job.extend(lease)).await
    }
}

impl Lock {
    /// [`acquire`](Self::acquire), as a future. Dropping that gives up its place in the line.
    pub async fn acquire_async(&self) -> Result<LockGuard> {
        Ok(self.acquire_until(|| false).await?.expect("a wait that is never over ends with the lock"))
    }

    /// See [`Queue::claim_until`].
    #[doc(hidden)]
    pub async fn acquire_until(&self, is_over: impl Fn() -> bool) -> Result<Option<LockGuard>> {
        let lock = self.clone();
        call(self.db(), move || lock.begin_acquire_async()).await?.wait_async(is_over).await
    }
}
