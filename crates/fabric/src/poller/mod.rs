//! The post-and-poll core.
//!
//! The state is one [`Engine`] behind one lock. The program's calls drive it (`drive`), and a
//! `watchdog` hands it to a `helper` thread when they stop coming.

mod arrivals;
mod batch;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
pub(crate) mod baton;
mod connections;
mod drive;
mod engine;
mod foreign;
mod helper;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
pub(crate) mod idle;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
pub(crate) mod lobby;
pub(crate) mod post;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
pub(crate) mod timers;
pub(crate) mod watchdog;

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use batch::Batch;
use baton::{Baton, Held};
use connections::{Entry, State};
use engine::Engine;
pub use foreign::Waker;
use helper::Shared;
pub use idle::Idle;
use idle::Spinner;
use rustix::event::epoll::EventFlags;

use crate::counters::Counters;
use crate::error::During;
use crate::interrupt;
use crate::setup::{Channel, Dialer, Listening, Policy};
use crate::sys::fork::Generation;
use crate::sys::reactor::{Alarm, Flag, Reactor, Token};
use crate::{
    Address, Buffer, ConnectionId, Domain, Error, Events, ListenerId, Op, Options, Rejected, Result,
};

const BROKEN: &str = "an earlier call on this poller panicked";

/// One thread's view of many connections: it takes operations and messages, and yields events.
///
/// The calling thread does the work. If it stays away for some milliseconds, a background thread
/// takes over until it is back: peers are accepted and served, and backlogs drain, whatever the
/// program is busy with. For more cores, make more pollers.
///
/// Dropping a poller [closes](Self::close) its connections, and waits until they are closed.
///
/// ```
/// use farlane_fabric::{Domain, Event, Events, Options, Poller};
///
/// # fn main() -> farlane_fabric::Result<()> {
/// let (domain, mut poller, mut events) = (Domain::new()?, Poller::new()?, Events::new());
/// let (_, address) = poller.listen(&domain, "far://127.0.0.1:0", &Options::new())?;
/// let client = poller.connect(&domain, &address.to_string(), &Options::new())?;
/// loop {
///     poller.poll(&mut events, None)?;
///     for event in &mut events {
///         match event {
///             Event::Connected { connection, .. } if connection == client => poller.send(client, b"hello")?,
///             Event::Message { message, .. } => return Ok(assert_eq!(&*message, b"hello")),
///             Event::Closed { reason, .. } => return Err(reason),
///             _ => {}
///         }
///     }
/// }
/// # }
/// ```
pub struct Poller {
    shared: Arc<Shared>,
    helper: Option<JoinHandle<()>>,
    spinner: Spinner,
    /// The engine has the flag, and so can tell whether anybody else does.
    waker: Weak<Flag>,
    outer: Option<foreign::Outer>,
    generation: Generation,
}

/// How well a poller's spinning has paid. See [`Poller::polls`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Polls {
    /// Looks at its connections that gave the program events.
    pub hits: u64,
    /// Looks that gave none.
    pub misses: u64,
}

/// A connection between two pollers. Nothing serves it meanwhile, and dropping it aborts it.
pub struct Detached(Entry);

impl Poller {
    /// A poller with no connections.
    pub fn new() -> Result<Self> {
        let (reactor, alarm, waker) =
            (Arc::new(Reactor::new()?), Arc::new(Alarm::new()?), Arc::new(Flag::new()?));
        reactor.watch(waker.as_fd(), Token::Waker, EventFlags::IN)?;
        let shared = Arc::new(Shared {
            engine: Baton::new(Engine::new(reactor.clone(), alarm.clone(), waker.clone())),
            reactor,
            alarm,
            asleep: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let helping = shared.clone();
        let helper =
            crate::sys::spawn_quiet("farlane", move || helping.help()).during("start a thread")?;
        let (spinner, generation) = (Spinner::default(), Generation::current());
        Ok(Self {
            shared,
            helper: Some(helper),
            spinner,
            waker: Arc::downgrade(&waker),
            outer: None,
            generation,
        })
    }

    /// Chooses how [`poll`](Self::poll) waits.
    pub fn set_idle(&mut self, idle: Idle) {
        self.spinner.idle = idle;
        let _ = self.with_engine(|engine| engine.sweep_every = idle.sweep_every());
    }

    /// Accepts peers into `domain` from now on, and gives the address that they should use.
    ///
    /// `far:///NAME` takes a local name, and `far://HOST:PORT/NAME` a port, which may be 0.
    /// Without a name, a listener accepts whatever name a peer asks for.
    pub fn listen(
        &mut self,
        domain: &Domain,
        address: &str,
        options: &Options,
    ) -> Result<(ListenerId, Address)> {
        let listening = Listening::open(domain, &address.parse()?, options)?;
        let address = listening.address.clone();
        Ok((self.with_engine(|engine| engine.add_listener(listening))??, address))
    }

    /// Frees a listener's name and port. The connections that it accepted stay.
    pub fn unlisten(&mut self, listener: ListenerId) {
        let _ = self.with_engine(|engine| engine.remove_listener(listener));
    }

    /// Starts to connect, to a listener that need not exist yet. [`Event::Connected`] or
    /// [`Event::Closed`] follows.
    ///
    /// [`Event::Connected`]: crate::Event::Connected
    /// [`Event::Closed`]: crate::Event::Closed
    pub fn connect(
        &mut self,
        domain: &Domain,
        address: &str,
        options: &Options,
    ) -> Result<ConnectionId> {
        let address: Address = address.parse()?;
        if address.host.is_none() && address.local_listener().is_empty() {
            return Err(Error::invalid("far:/// names nothing; write far:///NAME"));
        }
        let dialer = Dialer::new(domain, address, options)?;
        self.with_engine(|engine| engine.start_handshake(options, |waiter| dialer.dial(waiter)))?
    }

    /// Connects over a stream socket whose other end is given to [`accept_over`](Self::accept_over).
    ///
    /// A Unix socket gives shm, between trusted users as always. A TCP socket gives tcp, and
    /// the program answers for who is on it. No credential is used.
    #[doc(hidden)]
    pub fn connect_over(
        &mut self,
        domain: &Domain,
        socket: OwnedFd,
        options: &Options,
    ) -> Result<ConnectionId> {
        let (dialer, channel) =
            (Dialer::for_supplied_channel(domain, options)?, Channel::supplied(socket)?);
        self.with_engine(|engine| {
            engine.start_handshake(options, |waiter| dialer.dial_over(channel, waiter))
        })?
    }

    /// The other end of [`connect_over`](Self::connect_over).
    #[doc(hidden)]
    pub fn accept_over(
        &mut self,
        domain: &Domain,
        socket: OwnedFd,
        options: &Options,
    ) -> Result<ConnectionId> {
        let (policy, channel) =
            (Arc::new(Policy::for_supplied_channel(domain, options)?), Channel::supplied(socket)?);
        self.with_engine(|engine| {
            engine.start_handshake(options, |waiter| policy.admit(channel, waiter))
        })?
    }

    /// Adds events to `events`, waiting up to `timeout` for the first; `None` waits for ever.
    /// Each connection gets a fair share. A signal may end the wait early.
    #[inline]
    pub fn poll(&mut self, events: &mut Events, timeout: Option<Duration>) -> Result<()> {
        self.poll_with(None, events, timeout)
    }

    /// How often this poller has looked for events so far, and how often there were any.
    pub fn polls(&self) -> Polls {
        self.engine().map_or(Polls::default(), |engine| Polls {
            hits: engine.hits,
            misses: engine.connections.looks.saturating_sub(engine.hits),
        })
    }

    /// Pauses or resumes a connection and polls, in one call.
    #[inline]
    pub(crate) fn poll_with(
        &mut self,
        pause: Option<(ConnectionId, bool)>,
        events: &mut Events,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.check_ours()?;
        let mut engine = self.shared.engine.take().expect(BROKEN);
        if let Some((connection, paused)) = pause {
            engine.connections.set_paused(connection, paused);
        }
        engine.poll(events, interrupt::shorten(timeout), &mut self.spinner, &self.shared.asleep);
        drop(engine);
        let is_stopped =
            events.0.is_empty() && timeout != Some(Duration::ZERO) && interrupt::is_asked();
        if is_stopped { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Sends a copy of `bytes` as one message, or says [`Error::Full`] if the peer has given no
    /// credit for it.
    ///
    /// It goes out at once after a pause, and within 200 µs as part of a burst. No completion
    /// follows: [`Op::flush`] proves that it has arrived.
    #[inline]
    pub fn send(&mut self, connection: ConnectionId, bytes: &[u8]) -> Result<()> {
        let mut engine = self.engine()?;
        if engine.send_small(connection, bytes) {
            return Ok(());
        }
        Batch::send_one(engine, connection, bytes)
    }

    /// Borrows a buffer to fill and [send](Self::send_buffer) on this connection.
    ///
    /// On shm, a large one is memory that the peer can already see, so put nothing else in it.
    /// It holds zeros, or a message that was sent to this peer before.
    pub fn buffer(&mut self, connection: ConnectionId, len: usize) -> Result<Buffer> {
        self.engine()?.connections.get(connection)?.session()?.buffer(len)
    }

    /// As [`send`](Self::send), but gives the buffer away instead of copying it.
    pub fn send_buffer(
        &mut self,
        connection: ConnectionId,
        buffer: Buffer,
    ) -> Result<(), Rejected> {
        match self.engine() {
            Ok(engine) => Batch::of_one(engine).send_buffer(connection, buffer),
            Err(error) => Err(Rejected { error, buffer: Some(buffer) }),
        }
    }

    /// Tells the peer's program `value`, after every earlier write on this connection has
    /// landed or failed. It takes credit as a message does.
    pub fn notify(&mut self, connection: ConnectionId, value: u64) -> Result<()> {
        Batch::of_one(self.engine()?).notify(connection, value)
    }

    /// Starts an operation, whose [`Completion`](crate::Completion) will carry `tag`.
    ///
    /// Keys, rights, alignment and every range are checked first, so an operation that is
    /// rejected has changed nothing.
    #[inline]
    pub fn post(&mut self, connection: ConnectionId, tag: u64, op: Op) -> Result<(), Rejected> {
        match self.engine() {
            Ok(engine) => Batch::of_one(engine).post(connection, tag, op),
            Err(error) => Err(op.reject(error)),
        }
    }

    /// Starts a batch of sends and posts.
    pub fn batch(&mut self) -> Result<Batch<'_>> {
        self.engine().map(Batch::of_many)
    }

    /// Holds back a connection's messages, notifications and `Closed`, or lets them through
    /// again. Its sender soon runs out of credit; operations and other connections go on.
    pub fn pause(&mut self, connection: ConnectionId, paused: bool) {
        let _ = self.with_engine(|engine| engine.connections.set_paused(connection, paused));
    }

    /// Finishes what was accepted on a connection and then ends it. If the peer takes nothing
    /// for [`LINGER`](crate::limits::LINGER), it ends with [`Error::TimedOut`] instead.
    pub fn close(&mut self, connection: ConnectionId) {
        let _ = self.with_engine(|engine| {
            engine.connections.close(connection);
            engine.step();
        });
    }

    /// Ends a connection now. Its operations complete with [`Error::Cancelled`], and by then no
    /// peer can touch their buffers. This is the way to cancel, since a device cannot recall one
    /// operation alone.
    pub fn abort(&mut self, connection: ConnectionId) {
        let _ = self.with_engine(|engine| {
            if engine.connections.get(connection).is_ok() {
                engine.connections.end(connection.index, Error::Cancelled);
            }
        });
    }

    /// Takes an open connection out, with its operations and the events not yet yielded, to
    /// [`attach`](Self::attach) it to another poller.
    pub fn detach(&mut self, connection: ConnectionId) -> Result<Detached> {
        self.with_engine(|engine| engine.detach(connection))?.map(Detached)
    }

    /// Takes a connection in, under a new id. Its imports stay valid.
    pub fn attach(&mut self, connection: Detached) -> Result<ConnectionId> {
        self.with_engine(|engine| engine.attach(connection.0))?
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn unlisten_all(&mut self) {
        let _ = self.with_engine(|engine| engine.listeners.clear());
    }

    pub(crate) fn has_room_for(&mut self, connection: ConnectionId, op: &Op) -> Result<bool> {
        Ok(self.engine()?.connections.get(connection)?.session()?.has_room_for(op))
    }

    pub(crate) fn counters(&mut self, connection: ConnectionId) -> Result<Arc<Counters>> {
        Ok(self.engine()?.connections.get(connection)?.session()?.counters.clone())
    }

    #[inline]
    pub(crate) fn check_ours(&self) -> Result<()> {
        if self.generation.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    #[inline(always)]
    fn engine(&self) -> Result<Held<'_, Engine>> {
        self.check_ours()?;
        Ok(self.shared.engine.take().expect(BROKEN))
    }

    /// Changes the engine in a way that the helper must see, should the program now stay away.
    fn with_engine<T>(&mut self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut engine = self.engine()?;
        let result = change(&mut engine);
        if engine.watchdog.is_covered() {
            engine.expect_back(Instant::now());
        }
        Ok(result)
    }

    fn close_all(&mut self) {
        let Some(mut engine) = self.shared.engine.take() else { return };
        engine.listeners.clear();
        let ids: Vec<_> = engine.connections.entries.iter().map(|(_, entry)| entry.id).collect();
        for id in ids {
            // Each end must be an event, or the poll below would sleep through it.
            engine.connections.set_paused(id, false);
            engine.connections.close(id);
        }
        engine.connections.entries.iter_mut().for_each(|(_, entry)| entry.hidden = false);
        let is_open = |(_, entry): (usize, &Entry)| matches!(entry.state, State::Open(_));
        while engine.connections.entries.iter().any(is_open) {
            let timeout = Some(crate::limits::TICK);
            engine.poll(&mut Events::new(), timeout, &mut self.spinner, &self.shared.asleep);
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        let helper = self.helper.take();
        if self.check_ours().is_err() {
            // The thread was not forked, and its share of the engine keeps that from being dropped.
            return std::mem::forget(helper);
        }
        self.close_all();
        self.shared.stop.store(true, Ordering::SeqCst);
        self.shared.alarm.set(Duration::from_nanos(1));
        let _ = helper.map(JoinHandle::join);
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Poller").finish_non_exhaustive()
    }
}

impl fmt::Debug for Detached {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Detached").field(&self.0.id).finish()
    }
}
