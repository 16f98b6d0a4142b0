//! The traits that each type has. The compiler makes these assertions.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::iter::FusedIterator;
use std::ops::{Add, Deref, DerefMut, Sub};
use std::panic::{RefUnwindSafe, UnwindSafe};

use latchwork::latch::{self, Array, GroupStats, Latch, Plain, Shared};
use latchwork::log::{self, Log, Lsn, Reader, SyncMethod};
use latchwork::pool::{self, PAGE_SIZE, PageId, PageView, Pool};
use latchwork::{
    Blocked, CheckReport, Db, Durability, Error, Iter, Options, Snapshot, SnapshotHolder, Stats, Table,
    TableSize, Transaction, Watcher,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! have {
    ([$($kind:ty),*]: $($bounds:tt)*) => {
        const _: fn() = || {
            fn has<T: $($bounds)*>() {}
            $(has::<$kind>();)*
        };
    };
}

have!([Db, Table, Snapshot, Log, Pool, Array<u64>, Shared<u64>]: Clone + Debug + Send + Sync + Unpin + 'static);
have!([Transaction, Iter, Watcher, Reader, Latch<u64>]: Debug + Send + Sync + Unpin + 'static);
have!([Options, log::Options, pool::Options]: Clone + Debug + Default + Send + Sync + Unpin + 'static);
have!([Error]: std::error::Error + Send + Sync + Unpin + 'static);

have!(
    [Stats, CheckReport, Blocked, SnapshotHolder, TableSize, GroupStats, pool::Stats, Durability, SyncMethod, Lsn, PageId]:
    Clone + Debug + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static
);
have!([SnapshotHolder, TableSize, Durability, SyncMethod, Lsn, PageId]: Copy);
have!([TableSize, Durability, SyncMethod, Lsn]: Default);
have!([Lsn, PageId]: Display + Hash + Ord);
have!([Lsn]: Add<usize, Output = Lsn> + Sub<Output = u64>);

have!([Iter]: DoubleEndedIterator<Item = Result<(Vec<u8>, Vec<u8>), Error>> + FusedIterator);
have!([Reader]: Iterator<Item = Result<(Lsn, Vec<u8>), Error>>);

have!([Array<u64>]: Deref<Target = [Latch<u64>]>);
have!([Shared<u64>]: Deref<Target = Latch<u64>>);
have!([latch::ReadGuard<'static, u64>]: Deref<Target = u64> + Debug + Unpin);
have!([latch::WriteGuard<'static, u64>]: DerefMut<Target = u64> + Debug + Unpin);
have!([pool::ReadGuard<'static>]: Deref<Target = [u8; PAGE_SIZE]> + Debug + Unpin);
have!([pool::WriteGuard<'static>]: DerefMut<Target = [u8; PAGE_SIZE]> + Debug + Unpin);
have!([PageView<'static>]: Copy + Debug + Unpin + UnwindSafe + RefUnwindSafe);

have!([u8, i128, f64, [u32; 7], ()]: Plain);

/// `Plain` asks for these traits and no others, and gives them to generic code.
const _: fn() = || {
    fn from_parts<T: FromBytes + IntoBytes + Immutable + Send + Sync + 'static>() {
        fn handles<H: Clone + Debug + Send + Sync>() {}
        handles::<Array<T>>();
        handles::<Shared<T>>();
    }
    fn from_plain<T: Plain>() {
        from_parts::<T>();
    }
    from_plain::<u64>();
};
