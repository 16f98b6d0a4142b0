//! How a waker on any thread reaches an event loop: a descriptor that becomes readable, and a list of who was woken.

use std::mem::take;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

/// Readable while any future is worth another poll.
#[pyclass(module = "latchwork", name = "_Bell", frozen)]
pub struct Bell(Arc<Shared>);

struct Shared {
    descriptor: OwnedFd,
    woken: Mutex<Vec<usize>>,
}

impl Shared {
    fn woken(&self) -> MutexGuard<'_, Vec<usize>> {
        self.woken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Ring {
    bell: Arc<Shared>,
    id: usize,
}

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let mut woken = self.bell.woken();
        woken.push(self.id);
        let is_first = woken.len() == 1;
        drop(woken);
        if is_first {
            // It fails only if the count is full, and then the descriptor is readable.
            let _ = rustix::io::write(&self.bell.descriptor, &1u64.to_ne_bytes());
        }
    }
}

impl Bell {
    pub fn waker(&self, id: usize) -> Waker {
        Arc::new(Ring { bell: Arc::clone(&self.0), id }).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { descriptor, woken: Mutex::default() })))
    }

    /// Return its descriptor.
    fn fileno(&self) -> i32 {
        self.0.descriptor.as_raw_fd()
    }

    /// Return the `id` of each future that has been woken since the last call. A forked child must not call this.
    fn take(&self) -> Vec<usize> {
        // First, so that whoever finds the list empty afterwards makes it readable again.
        let _ = rustix::io::read(&self.0.descriptor, &mut [0; size_of::<u64>()]);
        take(&mut self.0.woken())
    }
}
