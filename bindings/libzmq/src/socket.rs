//! Sockets: opening, one call at a time, endpoints, and closing.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use farlane_fabric::parts::lock;
use farlane_mq::{self as mq, Kind, Message};

use crate::abi::{Errno, Result, Text, answer, status};
use crate::context::{Context, Seat};
use crate::handle::{Handle, Handled};
use crate::monitor;
use crate::options::Settings;

/// Programs are told to keep a socket to one thread at a time, but on libzmq they get away with
/// closing one while it waits, from another thread or a signal handler. Here that takes effect when
/// the call returns, and any other second call fails.
pub struct Socket {
    /// Its `ZMQ_TYPE`.
    pub number: c_int,
    /// It catches a call that is waiting. Two that begin at one instant would take an atomic
    /// exchange to tell apart, in every call.
    is_busy: AtomicBool,
    is_doomed: AtomicBool,
    /// A linger time that was set while it was busy, on the way to closing it.
    pub last_linger: Mutex<Option<Option<Duration>>>,
    /// Where a poll that has claimed it keeps the claim.
    pub place: AtomicUsize,
    state: UnsafeCell<State>,
    /// The fields drop in order, so the context counts it until it has closed.
    pub seat: Seat,
}

// SAFETY: only a `Claim` reaches the state, and the program makes one call at a time.
unsafe impl Sync for Socket {}

impl Handled for Socket {
    const TAG: [u8; 8] = *b"zsocket.";
    const STRANGER: Errno = Errno::NOTSOCK;
}

pub struct State {
    pub socket: mq::Socket,
    pub settings: Settings,
    /// The last part that was received has more after it.
    pub has_more: bool,
    /// A call has failed with `ETERM`. From then on options do too.
    pub has_ended: bool,
    /// The buffer of `zmq_recv`.
    pub part: Message,
    pub last_endpoint: String,
    /// It has never had an endpoint or a monitor, nor given out its descriptor.
    pub is_unused: bool,
    has_io_threads: bool,
}

/// The use of a socket for one call.
pub struct Claim {
    pub handle: Handle<Socket>,
    pub outer: &'static Socket,
}

impl Claim {
    #[inline(always)]
    pub fn new(handle: Handle<Socket>) -> Result<Self> {
        let outer = handle.get()?;
        Errno::BUSY.unless(!outer.is_busy.load(Ordering::Acquire))?;
        outer.is_busy.store(true, Ordering::Relaxed);
        Ok(Self { handle, outer })
    }

    #[cold]
    fn close(&mut self) {
        let (outer, home) = (self.outer, self.outer.seat.0.clone());
        if let Some(linger) = *lock(&outer.last_linger) {
            let _ = self.socket.configure(|options| options.linger = linger);
        }
        // SAFETY: this is the only claim, and it is being dropped.
        let _ = unsafe { self.handle.free() };
        home.doomed.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for Claim {
    #[inline(always)]
    fn drop(&mut self) {
        match self.outer.is_doomed.load(Ordering::Acquire) {
            true => self.close(),
            false => self.outer.is_busy.store(false, Ordering::Release),
        }
    }
}

impl Deref for Claim {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: this is the socket's only claim.
        unsafe { &*self.outer.state.get() }
    }
}

impl DerefMut for Claim {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.outer.state.get() }
    }
}

impl State {
    /// Makes a call that finds out if the context has been shut down.
    #[inline(always)]
    pub fn call<T>(&mut self, call: impl FnOnce(&mut mq::Socket) -> mq::Result<T>) -> Result<T> {
        call(&mut self.socket).map_err(|error| self.fail(error))
    }

    #[cold]
    pub fn fail(&mut self, error: mq::Error) -> Errno {
        let errno = error.into();
        self.has_ended |= errno == Errno::TERM;
        errno
    }

    fn prepare_for(&mut self, endpoint: &str) -> Result<()> {
        self.is_unused = false;
        let needs_one = endpoint.starts_with("tcp://") || endpoint.starts_with("ipc://");
        Errno::MTHREAD.unless(self.has_io_threads || !needs_one)
    }

    fn bind(&mut self, endpoint: &str) -> Result<()> {
        self.prepare_for(endpoint)?;
        self.last_endpoint = match self.settings.listener {
            Some(given) if !endpoint.starts_with("inproc://") => {
                // SAFETY: the program has handed this descriptor over.
                let listener = unsafe { BorrowedFd::borrow_raw(given) };
                let bound = self.call(|socket| socket.bind_listener(endpoint, listener))?;
                // SAFETY: as above; and it is forgotten here, so it is closed once.
                drop(self.settings.listener.take().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
                bound
            }
            _ => self.call(|socket| socket.bind(endpoint))?,
        };
        Ok(())
    }

    fn connect(&mut self, endpoint: &str) -> Result<()> {
        self.prepare_for(endpoint)?;
        self.call(|socket| socket.connect(endpoint))?;
        endpoint.clone_into(&mut self.last_endpoint);
        Ok(())
    }
}

/// A socket of farlane's that behaves as libzmq's does before any option is set.
pub fn open(context: &mq::Context, kind: Kind) -> Result<mq::Socket> {
    let mut socket = mq::Socket::of_kind(context, kind)?;
    socket.configure(|it| (it.interruptible, it.network.leaves_file) = (true, true))?;
    monitor::watch(&mut socket, None)?;
    Ok(socket)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_socket(context: Handle<Context>, number: c_int) -> Handle<Socket> {
    answer(|| {
        let (seat, defaults) = context.get()?.seat()?;
        let kind = *Kind::ALL.get(number as usize).ok_or(Errno::INVAL)?;
        let mut socket = open(&seat.0.context, kind)?;
        let settings = Settings::new(&mut socket, defaults)?;
        Ok(Handle::new(Socket {
            number,
            is_busy: AtomicBool::new(false),
            is_doomed: AtomicBool::new(false),
            last_linger: Mutex::default(),
            place: AtomicUsize::new(0),
            state: UnsafeCell::new(State {
                socket,
                settings,
                has_more: false,
                has_ended: false,
                part: Message::new(),
                last_endpoint: String::new(),
                is_unused: true,
                has_io_threads: defaults.io_threads > 0,
            }),
            seat,
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_close(socket: Handle<Socket>) -> c_int {
    status(|| {
        let (outer, claim) = (socket.get()?, Claim::new(socket));
        outer.seat.0.doomed.fetch_add(usize::from(!outer.is_doomed()), Ordering::Relaxed);
        let was_doomed = outer.is_doomed.swap(true, Ordering::AcqRel);
        drop(claim);
        Errno::NOTSOCK.unless(!was_doomed)
    })
}

impl Socket {
    /// Whether it has been closed, and waits only for a call to return.
    pub fn is_doomed(&self) -> bool {
        self.is_doomed.load(Ordering::Relaxed)
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_bind(socket: Handle<Socket>, endpoint: Text) -> c_int {
    status(|| Claim::new(socket)?.bind(endpoint.get()?))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_connect(socket: Handle<Socket>, endpoint: Text) -> c_int {
    status(|| Claim::new(socket)?.connect(endpoint.get()?))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_disconnect(socket: Handle<Socket>, endpoint: Text) -> c_int {
    status(|| {
        let (mut claim, endpoint) = (Claim::new(socket)?, endpoint.get()?);
        match claim.call(|socket| socket.disconnect(endpoint)) {
            // libzmq reads no further than the scheme.
            Err(Errno::INVAL)
                if endpoint.strip_prefix("tcp://").is_some_and(|it| !it.is_empty()) =>
            {
                Err(Errno(libc::ENOENT))
            }
            outcome => outcome,
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_unbind(socket: Handle<Socket>, endpoint: Text) -> c_int {
    zmq_disconnect(socket, endpoint)
}
