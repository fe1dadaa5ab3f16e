//! What Python's threads share, and use one at a time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use farlane_fabric::parts::Generation;
use farlane_failure::{Result, Status};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::calls::{blocking, blocking_unless, in_slices};

pub struct Handle<T> {
    value: Mutex<Option<T>>,
    is_closed: AtomicBool,
    process: Generation,
}

impl<T: Send> Handle<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: Mutex::new(Some(value)),
            is_closed: false.into(),
            process: Generation::current(),
        }
    }

    /// Waits for its turn. The GIL must not be held.
    #[inline]
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, T>> {
        if !self.process.is_current() {
            return Err(
                Status::Forked.because("it belongs to the parent process; make another after fork")
            );
        }
        let wait = |time| {
            self.value.try_lock_for(time).ok_or_else(|| Status::TimedOut.because("it is in use"))
        };
        let guard = self.value.try_lock().map_or_else(|| in_slices(Duration::MAX, wait), Ok)?;
        MutexGuard::try_map(guard, |it| it.as_mut().filter(|_| !self.is_closed()))
            .map_err(|_| Status::Closed.because("it has been closed; make another"))
    }

    #[inline]
    pub fn with<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut T) -> Result<R> + Send,
    ) -> PyResult<R> {
        let call = || {
            let result = self.lock().and_then(|mut value| work(&mut value));
            drop(self.take_if_closed());
            result
        };
        blocking_unless(py, || self.is_closed(), call)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    #[inline]
    pub fn take_if_closed(&self) -> Option<T> {
        (self.is_closed() && self.process.is_current()).then(|| self.value.try_lock()?.take())?
    }

    /// It does not wait for a call that is under way, which may be this thread's own, below a signal
    /// handler. That call ends soon, and drops the value in place of `finish`.
    pub fn close(&self, py: Python, finish: impl FnOnce(T) -> Result<()> + Send) -> PyResult<()> {
        self.is_closed.store(true, SeqCst);
        blocking(py, || self.take_if_closed().map_or(Ok(()), finish))
    }

    pub fn discard(&self, py: Python) -> PyResult<()> {
        self.close(py, |_| Ok(()))
    }
}
