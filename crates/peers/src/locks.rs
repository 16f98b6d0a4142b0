//! The latch workload on two other locks: glibc's between processes, `parking_lot`'s in one.

use std::mem::MaybeUninit;

use anyhow::{Result, ensure};
use latchwork_bench::harness::{Board, Client, Mapping, Workload};
use latchwork_bench::latch::{contend, verify_counter};

#[repr(C)]
struct Guarded {
    lock: libc::pthread_rwlock_t,
    counter: u64,
}

pub struct Pthread {
    memory: Mapping,
    readers: u64,
}

impl Pthread {
    pub fn new(readers: u64) -> Result<Self> {
        let this = Self { memory: Mapping::new(size_of::<Guarded>(), None)?, readers };
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first, and nobody uses the lock yet.
        let failed = unsafe {
            libc::pthread_rwlockattr_init(attributes)
                | libc::pthread_rwlockattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED)
                | libc::pthread_rwlock_init(this.memory.start().cast(), attributes)
        };
        ensure!(failed == 0, "cannot make a process-shared pthread_rwlock");
        Ok(this)
    }

    #[inline]
    fn locked<T>(
        &self,
        take: unsafe extern "C" fn(*mut libc::pthread_rwlock_t) -> i32,
        work: impl FnOnce(*mut u64) -> T,
    ) -> Result<T> {
        let guarded = self.memory.start().cast::<Guarded>();
        // SAFETY: `new` initialised the lock, and it is released by the thread that took it.
        unsafe {
            ensure!(take(&raw mut (*guarded).lock) == 0, "cannot take the pthread_rwlock");
            let result = work(&raw mut (*guarded).counter);
            libc::pthread_rwlock_unlock(&raw mut (*guarded).lock);
            Ok(result)
        }
    }

    #[inline]
    fn read(&self) -> Result<u64> {
        // SAFETY: the lock keeps writers out.
        self.locked(libc::pthread_rwlock_rdlock, |counter| unsafe { *counter })
    }

    #[inline]
    fn change(&self, change: impl FnOnce(u64) -> u64) -> Result<()> {
        // SAFETY: the lock keeps all others out.
        self.locked(libc::pthread_rwlock_wrlock, |counter| unsafe { *counter = change(*counter) })
    }
}

impl Workload for Pthread {
    type Host = ();

    fn open(&self) -> Result<()> {
        Ok(())
    }

    fn prepare(&self, (): &(), _: &Board) -> Result<()> {
        self.change(|_| 0)
    }

    fn client(&self, _: Option<&()>, client: &Client) -> Result<()> {
        contend(client, self.readers, || self.read(), || self.change(|count| count + 1))
    }

    fn verify(&self, (): &(), board: &Board) -> Result<()> {
        verify_counter(self.read()?, board)
    }
}

/// Aligned so that nothing else shares the lock's cache line.
#[repr(align(128))]
pub struct ParkingLot {
    pub counter: parking_lot::RwLock<u64>,
    pub readers: u64,
}

impl Workload for ParkingLot {
    type Host = ();

    fn threaded(&self) -> bool {
        true
    }

    fn open(&self) -> Result<()> {
        Ok(())
    }

    fn prepare(&self, (): &(), _: &Board) -> Result<()> {
        *self.counter.write() = 0;
        Ok(())
    }

    fn client(&self, _: Option<&()>, client: &Client) -> Result<()> {
        let add_one = || {
            *self.counter.write() += 1;
            Ok(())
        };
        contend(client, self.readers, || Ok(*self.counter.read()), add_one)
    }

    fn verify(&self, (): &(), board: &Board) -> Result<()> {
        verify_counter(*self.counter.read(), board)
    }
}
