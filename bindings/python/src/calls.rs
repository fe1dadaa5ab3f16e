//! Runs work without the GIL, so that a signal or a cancelled task can still end it.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farlane_fabric::parts;
use farlane_failure::{Failure, Result, Status};
use pyo3::exceptions::{PyException, PySystemExit};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

thread_local! {
    static CANCELLED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// From then on, a wait that is ended by closing ends its thread in silence.
pub static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The exception in `farlane.errors` that has the name of its status.
pub fn raise(failure: impl Into<Failure>) -> PyErr {
    let Failure { status, text, errno } = failure.into();
    let make = |py: Python| {
        let class = py.import("farlane.errors")?.getattr(format!("{status:?}Error"))?;
        if errno == 0 { class.call1((text,)) } else { class.call1((errno, text)) }
            .map(PyErr::from_value)
    };
    Python::attach(make).unwrap_or_else(|error| error)
}

fn run_handlers(py: Python) -> Option<PyErr> {
    let (outer, raised) = (IN_HANDLER.replace(true), py.check_signals().err());
    IN_HANDLER.set(outer);
    raised
}

/// Whether a signal handler is running above one of this thread's calls.
pub fn is_in_handler() -> bool {
    IN_HANDLER.get()
}

/// Ends a `with`. A failure to close does not replace the exception in flight, but is noted on it.
#[inline]
pub fn leave(arguments: &Bound<PyTuple>, closed: PyResult<()>) -> PyResult<()> {
    let Err(failure) = closed else { return Ok(()) };
    let (py, exception) = (arguments.py(), arguments.get_item(1).ok());
    match exception.filter(|it| !it.is_none() && !it.is_instance_of::<PySystemExit>()) {
        Some(exception) if failure.is_instance_of::<PyException>(py) => {
            exception.call_method1("add_note", (failure.to_string(),)).map(drop)
        }
        _ => Err(failure),
    }
}

/// `is_closed` gives one more reason to stop.
#[inline]
pub fn blocking_unless<T: Send>(
    py: Python,
    is_closed: impl Fn() -> bool + Send,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let (result, reason) = py.detach(move || {
        let reason = OnceCell::new();
        let find = || match is_closed()
            || CANCELLED.with_borrow(|it| it.as_ref().is_some_and(|it| it.load(Relaxed)))
        {
            true if IS_EXITING.load(Relaxed) => Some(PySystemExit::new_err(())),
            true => {
                Some(raise(Status::Closed.because("it was closed or cancelled during the call")))
            }
            false => Python::try_attach(run_handlers).flatten(),
        };
        let stops = || reason.get().is_some() || find().map(|it| reason.set(it)).is_some();
        (parts::watched(&stops, work), reason.into_inner())
    });
    reason.map_or_else(|| result.map_err(raise), Err)
}

pub fn blocking<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    blocking_unless(py, || false, work)
}

/// For waits that the fabric does not see: tries with short timeouts, until one does not time out.
#[inline]
pub fn in_slices<T>(
    timeout: Duration,
    mut attempt: impl FnMut(Duration) -> Result<T>,
) -> Result<T> {
    let (mut left, start) = (timeout, (timeout != Duration::MAX).then(Instant::now));
    loop {
        match attempt(parts::shorten(Some(left)).unwrap_or(left)) {
            Err(failure) if failure.status == Status::TimedOut => {
                left = start.map_or(left, |start| timeout.saturating_sub(start.elapsed()));
                if left.is_zero() || parts::is_asked() {
                    return Err(failure);
                }
            }
            result => return result,
        }
    }
}

/// `None` has no end.
#[inline]
pub fn seconds(seconds: Option<f64>) -> PyResult<Duration> {
    match seconds.unwrap_or(f64::INFINITY) {
        seconds @ 0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        seconds => Err(raise(Status::Invalid.because(format_args!(
            "a time is 0 or more seconds, not {seconds}; give None for no limit"
        )))),
    }
}

/// Lets one thread end the calls of another.
#[pyclass(frozen, module = "farlane._native")]
#[derive(Default)]
pub struct Cancellation(Arc<AtomicBool>);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn run<'py>(&self, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (outer, result) = (CANCELLED.replace(Some(self.0.clone())), work.call0());
        CANCELLED.set(outer);
        result
    }

    fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}
