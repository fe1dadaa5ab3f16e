//! Locks.

use farlane_failure::Status;
use farlane_lock::{self as lock, Client, Mode, Options, Priority, Request};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::calls::{blocking, leave, raise, seconds};
use crate::handle::Handle;

/// A lease at a node, under which any number of threads take locks. It renews itself.
#[pyclass(frozen, module = "farlane")]
pub struct Locks(Handle<Client>);

#[pymethods]
impl Locks {
    #[new]
    #[pyo3(signature = (address="far:///", *, lease=5.0, timeout=5.0))]
    fn new(py: Python, address: &str, lease: f64, timeout: Option<f64>) -> PyResult<Self> {
        let options = Options::new().lease(seconds(Some(lease))?).timeout(seconds(timeout)?);
        blocking(py, || Ok(Self(Handle::new(Client::connect(address, &options)?))))
    }

    /// Waits for a lock. With a timeout of 0 it takes it only if it is free.
    #[pyo3(signature = (name, *, shared=false, timeout=None, priority="normal"))]
    fn acquire(
        &self,
        py: Python,
        name: &str,
        shared: bool,
        timeout: Option<f64>,
        priority: &str,
    ) -> PyResult<Guard> {
        let priority = match priority {
            "low" => Priority::Low,
            "normal" => Priority::Normal,
            "high" => Priority::High,
            _ => {
                return Err(raise(
                    Status::Invalid.because("a priority is \"low\", \"normal\" or \"high\""),
                ));
            }
        };
        let mut request = Request::new(name, if shared { Mode::Shared } else { Mode::Exclusive })
            .priority(priority);
        if timeout.is_some() {
            request = request.timeout(seconds(timeout)?);
        }
        self.0.run(py, || {
            let pending = self.0.lock()?.request(request);
            let guard = pending.wait()?;
            Ok(Guard { token: guard.token(), held: Handle::new(guard) })
        })
    }

    /// Ends its waits. Locks that are held stay so until they are released.
    fn close(&self, py: Python) -> PyResult<()> {
        self.0.discard(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python, _exception: &Bound<PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}

/// A lock that is held, until it is released or collected.
#[pyclass(frozen, module = "farlane")]
pub struct Guard {
    held: Handle<lock::Guard>,
    /// A number above that of every earlier grant of the lock.
    #[pyo3(get)]
    token: u64,
}

#[pymethods]
impl Guard {
    /// For how many seconds it can be trusted if the node is not heard from again; 0 once it is lost.
    #[getter]
    fn remaining(&self, py: Python) -> f64 {
        self.held.with(py, |guard| Ok(guard.remaining())).unwrap_or_default().as_secs_f64()
    }

    /// Whether it can still be trusted. Once false, it stays so.
    #[getter]
    fn is_held(&self, py: Python) -> bool {
        self.remaining(py) > 0.0
    }

    /// It raises LeaseEndedError if the lock had been lost.
    fn release(&self, py: Python) -> PyResult<()> {
        self.held.close(py, |guard| Ok(guard.release()?))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, py: Python, exception: &Bound<PyTuple>) -> PyResult<()> {
        leave(exception, self.release(py))
    }
}
