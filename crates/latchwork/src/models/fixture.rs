//! What the models stand on: a private region, and data that notices unordered access.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::disk::MemoryDisk;
use super::execution::as_each_thread;
use crate::disk::Files;
use crate::os::sync::{AtomicU32, futex_wait, futex_wake};
use crate::shm::{Client, Contents, Layout, OpenLock, Region, SalvageNote, Sharing, WaitLimits};

/// A region and a disk, which each execution finds as they were saved.
pub struct World {
    pub region: Arc<Region>,
    pub disk: Arc<MemoryDisk>,
    saved: Vec<u8>,
}

struct LaidOutBy<F>(F);

impl<P, F: Fn(&mut Layout) -> P> Contents for LaidOutBy<F> {
    type Offsets = P;

    fn max_clients(&self) -> usize {
        8
    }

    fn sizes(&self, _budget: u64) -> [u64; 3] {
        [0; 3]
    }

    fn lay_out(&self, layout: &mut Layout, _sizes: [u64; 3]) -> (P, SalvageNote) {
        (self.0(layout), SalvageNote::default())
    }
}

impl World {
    /// Makes a region with a slot for each thread, and returns the places that `lay_out` chose.
    pub fn new<P>(lay_out: impl Fn(&mut Layout) -> P) -> (Self, P) {
        let settings = crate::latch::settings(WaitLimits::default(), false);
        let contents = LaidOutBy(lay_out);
        let open_lock = OpenLock::take(Path::new("model"), Sharing::Private, &contents, settings).unwrap();
        let entered = open_lock.enter(&contents, |region, places| Ok((Arc::clone(region), places)));
        let (region, places) = entered.unwrap();
        (Self::around(region, Arc::default()), places)
    }

    /// Gives each thread a slot in `region`.
    pub fn around(region: Arc<Region>, disk: Arc<MemoryDisk>) -> Self {
        as_each_thread(|| assert!(Client::current(&region).is_ok()));
        // It takes the lease, so no execution spends its steps on looking for deaths.
        region.reaper().check_liveness(None);
        Self { region, disk, saved: Vec::new() }
    }

    pub fn client(&self) -> Client<'_> {
        Client::current(&self.region).unwrap()
    }

    pub fn files(&self) -> Files {
        Files(self.disk.clone())
    }

    pub fn save(&mut self) {
        let mapping = self.region.mapping();
        // SAFETY: the region is this thread's alone, and mapped whole.
        self.saved = unsafe { std::slice::from_raw_parts(mapping.base(), mapping.len()) }.to_vec();
        self.disk.save();
    }

    /// Undoes the last execution's changes to plain bytes. Its atomics were the checker's.
    pub fn restore(&self) {
        // SAFETY: as in `save`, and the last execution's references have ended with it.
        unsafe {
            self.region.mapping().base().copy_from_nonoverlapping(self.saved.as_ptr(), self.saved.len())
        };
        self.disk.restore();
    }
}

/// Stands for guarded data. An access fails if it overlaps a conflicting one or, under loom, is not
/// ordered after it: a stale load then shows the other as still inside.
#[derive(Default)]
pub struct Witness {
    inside: AtomicU32,
}

impl Witness {
    const WRITER: u32 = 1 << 8;

    pub fn read(&self) {
        assert!(self.inside.load(Relaxed) < Self::WRITER, "a read races with a write");
        self.visit(1);
    }

    pub fn write(&self) {
        assert!(self.inside.load(Relaxed) == 0, "a write races with another access");
        self.visit(Self::WRITER);
    }

    fn visit(&self, weight: u32) {
        self.inside.fetch_add(weight, Relaxed);
        self.inside.fetch_sub(weight, Relaxed);
    }
}

/// Something that one thread of a model waits for another to have done.
#[derive(Default)]
pub struct Event(AtomicU32);

impl Event {
    pub fn set(&self) {
        // Pairs with the acquire in `wait`.
        self.0.store(1, Release);
        futex_wake(&self.0, u32::MAX);
    }

    pub fn wait(&self) {
        while self.0.load(Acquire) == 0 {
            futex_wait(&self.0, 0, u64::MAX);
        }
    }
}
