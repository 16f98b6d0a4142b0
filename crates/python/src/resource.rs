//! The library's objects, held so that closing the database can take them all away.
//!
//! Rules:
//! 1. A call works on a clone or a loan, so closing never takes anything from under it. The
//!    attachment ends with the last call in flight.
//! 2. The mutexes here are held only with the interpreter lock, and never while Python code runs.
//!    So none is contended, and no forked child inherits one locked.

use std::mem::replace;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::failure::Failure;
use crate::gil;

enum State<T> {
    Here(T),
    Lent,
    Ended,
    Closed,
}

impl<T> State<T> {
    #[cold]
    fn failure(&self) -> Failure {
        if matches!(self, Self::Closed) { Failure::Closed } else { Failure::Ended }
    }
}

fn lock<'m, T>(_py: Python<'_>, mutex: &'m Mutex<T>) -> MutexGuard<'m, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

trait Revocable: Send + Sync {
    fn revoke(&self, py: Python<'_>) -> Box<dyn Send>;
}

impl<T: Send + 'static> Revocable for Mutex<State<T>> {
    fn revoke(&self, py: Python<'_>) -> Box<dyn Send> {
        let mut state = lock(py, self);
        if matches!(*state, State::Ended) {
            Box::new(())
        } else {
            Box::new(replace(&mut *state, State::Closed))
        }
    }
}

/// The resources of one database; `None` once it is closed.
pub struct Registry(Mutex<Option<Vec<Weak<dyn Revocable>>>>);

impl Registry {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub fn keep<T: Send + 'static>(&self, py: Python<'_>, value: T) -> Resource<T> {
        let resource = Resource::new(value);
        if let Some(known) = &mut *lock(py, &self.0) {
            if known.len() == known.capacity() {
                known.retain(|resource| resource.strong_count() > 0);
                known.reserve(known.len());
            }
            known.push(Arc::downgrade(&resource.0) as _);
            return resource;
        }
        gil::dispose(py, resource.0.revoke(py));
        resource
    }

    pub fn is_closed(&self, py: Python<'_>) -> bool {
        lock(py, &self.0).is_none()
    }

    /// Takes every resource's contents, for the caller to drop.
    pub fn close(&self, py: Python<'_>) -> Vec<Box<dyn Send>> {
        let known = lock(py, &self.0).take().unwrap_or_default();
        known.iter().filter_map(Weak::upgrade).map(|resource| resource.revoke(py)).collect()
    }
}

pub struct Resource<T>(Arc<Mutex<State<T>>>);

impl<T> Resource<T> {
    /// One that no close takes away.
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(State::Here(value))))
    }

    /// A clone, to be moved into a [`gil::call`].
    #[inline]
    pub fn get(&self, py: Python<'_>) -> PyResult<T>
    where
        T: Clone,
    {
        let failure = match &*lock(py, &self.0) {
            State::Here(value) => return Ok(value.clone()),
            absent => absent.failure(),
        };
        Err(failure.into_exception(py))
    }

    /// The value itself; `None` while it is lent to another call.
    pub fn try_borrow<'a>(&'a self, py: Python<'a>) -> PyResult<Option<Loan<'a, T>>> {
        let mut state = lock(py, &self.0);
        match replace(&mut *state, State::Lent) {
            State::Here(value) => Ok(Some(Loan { py, lender: self, value: Some(value) })),
            State::Lent => Ok(None),
            absent => {
                let failure = absent.failure();
                *state = absent;
                drop(state);
                Err(failure.into_exception(py))
            }
        }
    }

    /// [`try_borrow`](Self::try_borrow), for what serves one caller at a time. `noun` names it.
    pub fn borrow_alone<'a>(&'a self, py: Python<'a>, noun: &str) -> PyResult<Loan<'a, T>> {
        self.try_borrow(py)?.ok_or_else(|| {
            PyRuntimeError::new_err(format!("this {noun} is in use; give each thread or task its own"))
        })
    }

    pub fn has_ended(&self, py: Python<'_>) -> bool {
        matches!(*lock(py, &self.0), State::Ended)
    }

    /// Drops the value, or has the call that it is lent to drop it.
    pub fn end(&self, py: Python<'_>) {
        let state = replace(&mut *lock(py, &self.0), State::Ended);
        gil::dispose(py, state);
    }
}

impl<T> Drop for Resource<T> {
    fn drop(&mut self) {
        Python::attach(|py| self.end(py));
    }
}

/// Gives the value back when it is dropped.
pub struct Loan<'a, T> {
    py: Python<'a>,
    lender: &'a Resource<T>,
    /// `None` only once the loan is over.
    value: Option<T>,
}

impl<T> Loan<'_, T> {
    /// Keeps the value, and so ends the resource.
    pub fn into_inner(mut self) -> T {
        self.lender.end(self.py);
        self.value.take().expect("the loan is not over")
    }
}

impl<T> Deref for Loan<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("the loan is not over")
    }
}

impl<T> DerefMut for Loan<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("the loan is not over")
    }
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        let Some(value) = self.value.take() else { return };
        let mut state = lock(self.py, &self.lender.0);
        if matches!(*state, State::Lent) {
            *state = State::Here(value);
        } else {
            drop(state);
            gil::dispose(self.py, value);
        }
    }
}
