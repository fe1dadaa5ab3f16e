//! What Python's threads share, and use one at a time.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use farlane_fabric::parts::{self, Generation};
use farlane_failure::{Result, Status};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::calls::{blocking, blocking_unless, in_slices, is_in_handler};

/// Once a thread has had to wait for its turn, so many slices of waits are this short.
const SHORT_TURNS: (u32, Duration) = (1000, Duration::from_millis(1));

pub struct Handle<T: Send> {
    value: Mutex<Option<T>>,
    short_turns: AtomicU32,
    is_closed: AtomicBool,
    /// It was closed beneath a call, which is left to drop the value.
    is_abandoned: AtomicBool,
    process: Generation,
}

impl<T: Send> Handle<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: Mutex::new(Some(value)),
            short_turns: 0.into(),
            is_closed: false.into(),
            is_abandoned: false.into(),
            process: Generation::current(),
        }
    }

    #[inline]
    fn turn(&self) -> Result<MutexGuard<'_, Option<T>>> {
        let wait = |time| {
            self.short_turns.store(SHORT_TURNS.0, Relaxed);
            self.value.try_lock_for(time).ok_or_else(|| Status::TimedOut.because("it is in use"))
        };
        self.value.try_lock().map_or_else(|| in_slices(Duration::MAX, wait), Ok)
    }

    /// Waits for its turn. The GIL must not be held.
    #[inline]
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, T>> {
        if !self.process.is_current() {
            return Err(
                Status::Forked.because("it belongs to the parent process; make another after fork")
            );
        }
        MutexGuard::try_map(self.turn()?, |it| it.as_mut().filter(|_| !self.is_closed()))
            .map_err(|_| Status::Closed.because("it has been closed; make another"))
    }

    /// How much of a slice the thread that has the turn may wait for.
    #[inline]
    pub fn shorten(&self, slice: Duration) -> Duration {
        let Some(left) = self.short_turns.load(Relaxed).checked_sub(1) else { return slice };
        self.short_turns.store(left, Relaxed);
        slice.min(SHORT_TURNS.1)
    }

    #[inline]
    pub fn run<R: Send>(&self, py: Python, work: impl FnOnce() -> Result<R> + Send) -> PyResult<R> {
        let call = || {
            let result = work();
            self.drop_if_abandoned();
            result
        };
        blocking_unless(py, || self.is_closed(), call)
    }

    #[inline]
    pub fn with<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut T) -> Result<R> + Send,
    ) -> PyResult<R> {
        self.run(py, || work(&mut *self.lock()?))
    }

    /// Makes short attempts until one does not time out. Other threads have turns between them.
    #[inline]
    pub fn wait<R: Send>(
        &self,
        py: Python,
        timeout: Duration,
        mut attempt: impl FnMut(&mut T, Duration) -> Result<R> + Send,
    ) -> PyResult<R> {
        self.run(py, || {
            in_slices(timeout, |slice| attempt(&mut *self.lock()?, self.shorten(slice)))
        })
    }

    /// Raises whatever would end a wait.
    pub fn check(&self, py: Python) -> PyResult<()> {
        self.run(py, || Ok(parts::is_asked())).map(drop)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    #[inline]
    pub fn drop_if_abandoned(&self) {
        if self.is_abandoned.load(SeqCst) {
            drop(self.value.try_lock().and_then(|mut it| it.take()));
        }
    }

    /// It ends any call that is under way, and waits for that. A signal handler cannot wait, since
    /// the call may be beneath it.
    pub fn close(&self, py: Python, finish: impl FnOnce(T) -> Result<()> + Send) -> PyResult<()> {
        self.is_closed.store(true, SeqCst);
        if !self.process.is_current() {
            return Ok(());
        }
        blocking(py, || {
            let turn = if is_in_handler() { self.value.try_lock() } else { self.turn().ok() };
            let Some(mut value) = turn else {
                self.is_abandoned.store(true, SeqCst);
                return Ok(());
            };
            value.take().map_or(Ok(()), finish)
        })
    }

    pub fn discard(&self, py: Python) -> PyResult<()> {
        self.close(py, |_| Ok(()))
    }
}

impl<T: Send> Drop for Handle<T> {
    /// Parting from a peer may wait, which other threads should not.
    fn drop(&mut self) {
        if let Some(value) = self.value.get_mut().take() {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
