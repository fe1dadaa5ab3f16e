//! ZeroMQ's sockets.

mod settings;

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use farlane_fabric::parts::{Generation, lock};
use farlane_failure::{Result, Status};
use farlane_mq::{self as mq, Context, Item, Kind, Message, Ready};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyTuple};

pub use settings::curve_keypair;

use crate::bytes::{Bytes, Span};
use crate::calls::{IS_EXITING, blocking, blocking_unless, in_slices, leave, raise, seconds};
use crate::handle::Handle;
use crate::memory::Memory;

const LINGER: Duration = Duration::from_secs(5);

/// The context of this process, and its sockets.
struct Home {
    process: Generation,
    context: Context,
    sockets: Vec<Weak<Handle<Open>>>,
}

static HOME: Mutex<Option<Home>> = Mutex::new(None);

struct Open {
    socket: mq::Socket,
    /// What its timeouts are set to.
    slice: Option<Duration>,
    more: bool,
}

/// A signal ends a slice as its timeout does.
fn sliced<T>(result: mq::Result<T>) -> Result<T> {
    Ok(result.map_err(
        |error| if error == mq::Error::Interrupted { mq::Error::NotReady } else { error },
    )?)
}

impl Open {
    /// The socket, whose calls will wait for so long.
    #[inline]
    fn within(&mut self, slice: Duration) -> Result<&mut mq::Socket> {
        if self.slice.replace(slice) != Some(slice) {
            let slice = Some(slice);
            self.socket.configure(|it| (it.send_timeout, it.receive_timeout) = (slice, slice))?;
        }
        Ok(&mut self.socket)
    }

    fn stop_lingering(&mut self) -> Result<()> {
        Ok(self.socket.configure(|it| it.linger = Some(Duration::ZERO))?)
    }

    fn finish(mut self) -> Result<()> {
        let linger = self.socket.options()?.linger.unwrap_or(Duration::MAX);
        let flushed = in_slices(linger, |slice| sliced(self.socket.flush(Some(slice))));
        self.stop_lingering()?;
        flushed.or_else(|failure| match failure.status {
            Status::TimedOut if linger.is_zero() => Ok(()),
            Status::TimedOut => Err(Status::TimedOut.because(format_args!(
                "the socket closed with messages that no peer took in {linger:?}; raise its linger, or \
                 set that to 0 to drop them unasked"
            ))),
            _ => Ok(()),
        })
    }
}

/// A ZeroMQ socket, of a kind such as "DEALER". It talks to any libzmq peer, and moves to shared
/// memory with another of farlane's on this host.
#[pyclass(frozen, module = "farlane")]
pub struct Socket(Arc<Handle<Open>>);

fn view(py: Python<'_>, message: Message) -> PyResult<Bound<'_, PyMemoryView>> {
    let message = Box::new(message);
    // SAFETY: a message's bytes stay in place while it does, and it is in its box.
    let memory = unsafe { Memory::new(Span::new(message.as_ptr(), message.len(), false), message) };
    PyMemoryView::from(Bound::new(py, memory)?.as_any())
}

#[pymethods]
impl Socket {
    #[new]
    #[pyo3(signature = (kind, **settings))]
    fn new(py: Python, kind: &str, settings: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let kind =
            Kind::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(kind)).ok_or_else(|| {
                let kinds: Vec<_> = Kind::ALL.iter().map(|it| it.name()).collect();
                raise(Status::Invalid.because(format_args!(
                    "{kind:?} is no kind of socket; choose from {}",
                    kinds.join(", ")
                )))
            })?;
        let mut options = mq::Options::default();
        (options.interruptible, options.linger) = (true, Some(LINGER));
        settings.map(|settings| settings::apply(&mut options, settings)).transpose()?;

        if !lock(&HOME).as_ref().is_some_and(|it| it.process.is_current()) {
            py.import("farlane._exit")?.call_method0("watch_child")?;
        }
        let make = || {
            let mut home = lock(&HOME);
            let home = match home.take().filter(|it| it.process.is_current()) {
                Some(kept) => home.insert(kept),
                None => home.insert(Home {
                    process: Generation::current(),
                    context: Context::new()?,
                    sockets: Vec::new(),
                }),
            };
            let mut socket = mq::Socket::of_kind(&home.context, *kind)?;
            socket.configure(|it| *it = options)?;
            let handle = Arc::new(Handle::new(Open { socket, slice: None, more: false }));
            if home.sockets.len() == home.sockets.capacity() {
                home.sockets.retain(|it| it.strong_count() > 0);
            }
            home.sockets.push(Arc::downgrade(&handle));
            mq::Result::<_>::Ok(Self(handle))
        };
        make().map_err(raise)
    }

    /// Accepts peers at an endpoint, and gives it back with any `*` filled in.
    fn bind(&self, py: Python, endpoint: &str) -> PyResult<String> {
        self.0.with(py, |open| Ok(open.socket.bind(endpoint)?))
    }

    /// Connects in the background, and again whenever the connection is lost.
    fn connect(&self, py: Python, endpoint: &str) -> PyResult<()> {
        self.0.with(py, |open| Ok(open.socket.connect(endpoint)?))
    }

    /// Undoes a bind or a connect.
    fn disconnect(&self, py: Python, endpoint: &str) -> PyResult<()> {
        self.0.with(py, |open| Ok(open.socket.disconnect(endpoint)?))
    }

    /// Receives the messages that start with `topic`.
    fn subscribe(&self, py: Python, topic: &[u8]) -> PyResult<()> {
        self.0.with(py, |open| Ok(open.socket.subscribe(topic)?))
    }

    fn unsubscribe(&self, py: Python, topic: &[u8]) -> PyResult<()> {
        self.0.with(py, |open| Ok(open.socket.unsubscribe(topic)?))
    }

    /// Waits until so many peers have subscribed, and gives how many have.
    #[pyo3(signature = (count, timeout=None))]
    fn wait_for_subscribers(
        &self,
        py: Python,
        count: usize,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        self.0.wait(py, seconds(timeout)?, |open, slice| {
            sliced(open.socket.wait_for_subscribers(count, Some(slice)))
        })
    }

    /// Sends a message of one part. The data may be changed as soon as this returns.
    #[pyo3(signature = (data, timeout=None))]
    fn send(&self, data: &Bound<PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let (bytes, timeout) = (Bytes::of(data)?, seconds(timeout)?);
        self.0.wait(data.py(), timeout, |open, slice| sliced(open.within(slice)?.send(bytes.get())))
    }

    /// Sends a message of several parts: all, or none.
    #[pyo3(signature = (parts, timeout=None))]
    fn send_parts(&self, parts: &Bound<PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let all = parts.try_iter()?.map(|part| Bytes::of(&part?)).collect::<PyResult<Vec<_>>>()?;
        self.0.wait(parts.py(), seconds(timeout)?, |open, slice| {
            sliced(open.within(slice)?.send_parts(all.iter().map(Bytes::get)))
        })
    }

    /// Waits for the next part, which is lent where it arrived. `more` says whether another follows.
    #[pyo3(signature = (timeout=None))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyMemoryView>> {
        let receive = |open: &mut Open, slice| {
            sliced(open.within(slice)?.recv()).inspect(|it| open.more = it.more())
        };
        view(py, self.0.wait(py, seconds(timeout)?, receive)?)
    }

    /// Waits for all the parts of the next message.
    #[pyo3(signature = (timeout=None))]
    fn recv_parts<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyMemoryView>>> {
        let receive = |open: &mut Open, slice| {
            sliced(open.within(slice)?.recv_parts()).inspect(|_| open.more = false)
        };
        self.0
            .wait(py, seconds(timeout)?, receive)?
            .into_iter()
            .map(|part| view(py, part))
            .collect()
    }

    /// Whether the last part that was received has another after it.
    #[getter]
    fn more(&self, py: Python) -> PyResult<bool> {
        self.0.with(py, |open| Ok(open.more))
    }

    /// Whether it can receive now, and whether it can send.
    fn ready(&self, py: Python) -> PyResult<(bool, bool)> {
        let ready = self.0.with(py, |open| Ok(open.socket.ready()?))?;
        Ok((ready.contains(Ready::READ), ready.contains(Ready::WRITE)))
    }

    /// It becomes readable when `ready` may have changed since that was last asked.
    fn fileno(&self, py: Python) -> PyResult<i32> {
        self.0.with(py, |open| Ok(open.socket.descriptor()?.as_raw_fd()))
    }

    /// Waits up to its linger for its messages to leave, and raises TimedOutError if some have not.
    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py, Open::finish)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// After Ctrl-C it does not linger.
    #[pyo3(signature = (*exception))]
    fn __exit__(&self, py: Python, exception: &Bound<PyTuple>) -> PyResult<()> {
        if exception.get_item(1).is_ok_and(|it| it.is_instance_of::<PyKeyboardInterrupt>()) {
            return self.0.close(py, |mut open| open.stop_lingering());
        }
        leave(exception, self.close(py))
    }
}

/// Waits until some of these sockets can receive, and gives those. After `timeout` it gives none.
#[pyfunction]
#[pyo3(signature = (sockets, timeout=None))]
pub fn poll(
    py: Python,
    mut sockets: Vec<Py<Socket>>,
    timeout: Option<f64>,
) -> PyResult<Vec<Py<Socket>>> {
    let (mut seen, timeout) = (HashSet::new(), seconds(timeout)?);
    sockets.retain(|socket| seen.insert(socket.as_ptr()));
    // All threads take turns in one order, so that no two wait for each other.
    let mut handles: Vec<_> = sockets.iter().map(|socket| &socket.get().0).collect();
    handles.sort_by_key(|it| Arc::as_ptr(it));
    let attempt = |slice| {
        let mut open = handles.iter().map(|it| it.lock()).collect::<Result<Vec<_>>>()?;
        let slice = handles.iter().fold(slice, |slice, it| it.shorten(slice));
        let mut items: Vec<_> =
            open.iter_mut().map(|it| Item::socket(&mut it.socket, Ready::READ)).collect();
        sliced(
            mq::poll(&mut items, Some(slice))
                .and_then(|count| count.checked_sub(1).ok_or(mq::Error::NotReady)),
        )?;
        let ready = handles.iter().zip(&items).filter(|(_, item)| !item.ready().is_empty());
        Ok(ready.map(|(it, _)| Arc::as_ptr(it).addr()).collect())
    };
    let wait = || {
        let ready: Result<HashSet<_>> = in_slices(timeout, attempt);
        handles.iter().for_each(|handle| handle.drop_if_abandoned());
        ready.or_else(|failure| {
            if failure.status == Status::TimedOut { Ok(HashSet::new()) } else { Err(failure) }
        })
    };
    let ready = blocking_unless(py, || handles.iter().any(|it| it.is_closed()), wait)?;
    sockets.retain(|it| ready.contains(&Arc::as_ptr(&it.get().0).addr()));
    Ok(sockets)
}

/// At exit: gives each socket, also one that was collected, its linger.
#[pyfunction]
pub fn close_sockets(py: Python) -> PyResult<()> {
    let Some(home) = lock(&HOME).take().filter(|it| it.process.is_current()) else { return Ok(()) };
    IS_EXITING.store(true, Relaxed);
    let closed = home.sockets.iter().filter_map(Weak::upgrade).map(|it| it.close(py, Open::finish));
    let closed = closed.fold(Ok(()), PyResult::and);
    let waited = blocking(py, || in_slices(LINGER, |slice| sliced(home.context.wait(slice))));
    // Dropping it would wait again, with no end to that.
    std::mem::forget(home);
    closed.and(waited)
}
