//! The handle that a program has.

mod loan;
mod messages;
mod topics;

use std::fmt;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::parts::{Generation, Held, Spinner};
pub use loan::Loan;
pub use messages::Flags;

use crate::context::Cell;
use crate::engine::{Deadline, Engine, Waiting};
use crate::kind::{Any, Fixed, Role};
use crate::pattern::Rule;
use crate::{Context, Counts, Error, Event, Kind, Monitor, Options, Ready, Result};

const BROKEN: &str = "an earlier call on this socket panicked";

/// A ZeroMQ socket: any number of peers, and a pattern that says how messages go among them.
///
/// Use it through [`Push`](crate::Push), [`Sub`](crate::Sub) and the other aliases. It belongs to one
/// thread at a time. Dropping it frees its endpoints at once, and leaves what it has accepted to be
/// sent in the background.
#[repr(transparent)]
pub struct Socket<R: Role = Any> {
    pub(crate) core: Core,
    role: PhantomData<R>,
}

/// The same for every role.
pub(crate) struct Core {
    cell: Arc<Cell>,
    generation: Generation,
    /// Its kind has express paths.
    is_streaming: bool,
    spinner: Spinner,
    context: Context,
}

impl<R: Fixed> Socket<R> {
    /// A socket with no endpoints.
    pub fn new(context: &Context) -> Result<Self> {
        Socket::of_kind(context, R::KIND)
            .map(|Socket { core, .. }| Self { core, role: PhantomData })
    }
}

impl Socket<Any> {
    /// A socket whose kind is known only at run time.
    pub fn of_kind(context: &Context, kind: Kind) -> Result<Self> {
        let (cell, generation) = (context.add(kind)?, context.shared().generation);
        let is_streaming = matches!(kind, Kind::Push | Kind::Pull | Kind::Dealer | Kind::Pair);
        let core = Core {
            cell,
            generation,
            is_streaming,
            spinner: Spinner::default(),
            context: context.clone(),
        };
        Ok(Self { core, role: PhantomData })
    }
}

impl<R: Role> Socket<R> {
    /// Accepts peers at an endpoint, and gives it back with any `*` filled in.
    ///
    /// | Endpoint | Is |
    /// |---|---|
    /// | `tcp://HOST:PORT` | an address, an interface or `*`, and a port or `*` |
    /// | `ipc://PATH` | a Unix socket: a file, `@NAME` for an abstract one, or `*` |
    /// | `inproc://NAME` | a name in this context |
    /// | `far://...` | an [address](farlane_fabric::Address) of the fabric, on any lane |
    pub fn bind(&mut self, endpoint: &str) -> Result<String> {
        self.core.change(|engine| engine.bind(endpoint, None)).map(|bound| bound.to_string())
    }

    /// As [`bind`](Self::bind), on a kernel socket that listens at a `tcp://` or `ipc://` endpoint
    /// already, such as one from systemd. It keeps a duplicate, and makes it non-blocking.
    pub fn bind_listener(&mut self, endpoint: &str, listener: impl AsFd) -> Result<String> {
        let bound = self.core.change(|engine| engine.bind(endpoint, Some(listener.as_fd())));
        bound.map(|bound| bound.to_string())
    }

    /// Connects to an endpoint that need not be bound yet, in the background, and again whenever the
    /// connection is lost. `tcp://SOURCE:PORT;HOST:PORT` connects from that address.
    pub fn connect(&mut self, endpoint: &str) -> Result<()> {
        self.core.change(|engine| engine.connect(endpoint))
    }

    /// Undoes a bind or a connect. Messages for its peers get the [`linger`](Options::linger) time,
    /// and those from them that have not been received are dropped.
    pub fn disconnect(&mut self, endpoint: &str) -> Result<()> {
        self.core.change(|engine| engine.disconnect(endpoint))
    }

    /// Changes its settings, or none of them if one is wrong.
    pub fn configure(&mut self, change: impl FnOnce(&mut Options)) -> Result<()> {
        let mut options = Options::clone(&*self.options()?);
        change(&mut options);
        // The linger time may still be set once the context has shut down.
        let mut engine = self.core.engine()?;
        let result = engine.configure(options);
        engine.leave_changed();
        result
    }

    /// Its settings.
    pub fn options(&mut self) -> Result<Arc<Options>> {
        Ok(self.core.engine()?.options.clone())
    }

    /// The same socket, as one whose kind is known only at run time.
    pub fn as_any(&mut self) -> &mut Socket {
        // SAFETY: a socket of any role is a transparent wrapper of a `Core`.
        unsafe { &mut *std::ptr::from_mut(self).cast() }
    }

    /// Its kind.
    pub fn kind(&mut self) -> Result<Kind> {
        Ok(self.core.engine()?.pattern.kind)
    }

    /// What has become of its messages so far.
    pub fn counts(&mut self) -> Result<Counts> {
        Ok(self.core.engine()?.pipes.counts)
    }

    /// The identity that a ROUTER or a STREAM last gave a peer. A STREAM gives one as it connects.
    #[doc(hidden)]
    pub fn newest_peer(&mut self) -> Result<Option<Vec<u8>>> {
        let Rule::Route(routes) = &self.core.engine()?.pattern.rule else { return Ok(None) };
        Ok(Some(routes.newest.to_vec()).filter(|identity| !identity.is_empty()))
    }

    /// Its events from now on, in place of any earlier monitor or observer.
    pub fn monitor(&mut self) -> Result<Monitor> {
        let (monitor, observer) = Monitor::new();
        self.observe(observer).map(|()| monitor)
    }

    /// Has its events shown to `observer` instead, on whichever thread finds them. The socket can do
    /// nothing else meanwhile. The observer is dropped when the socket has finished sending.
    pub fn observe(&mut self, observer: impl FnMut(Event) + Send + 'static) -> Result<()> {
        let earlier = self.core.engine()?.observer.replace(Box::new(observer));
        drop(earlier);
        Ok(())
    }

    /// What it can do now without waiting.
    ///
    /// After this, the [descriptor](Self::descriptor) becomes readable when there may be more.
    pub fn ready(&mut self) -> Result<Ready> {
        let mut engine = self.core.engine()?;
        engine.arm();
        engine.enter()?;
        let ready = Ready::of(&mut engine, Ready::all());
        engine.leave();
        Ok(ready)
    }

    /// A descriptor for another event loop to wait on.
    ///
    /// It says only that something may have changed, and says it once. So wait on it only after
    /// [`ready`](Self::ready), or a call that gave [`Error::NotReady`].
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self.core.engine()?.descriptor()?.as_raw_fd();
        // SAFETY: the engine keeps it open until the socket is dropped.
        Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
    }
}

impl Core {
    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<Held<'_, Engine>> {
        hold(&self.cell, self.generation)
    }

    pub(crate) fn parts(&mut self) -> Result<(Held<'_, Engine>, &Cell, &mut Spinner)> {
        Ok((hold(&self.cell, self.generation)?, &self.cell, &mut self.spinner))
    }

    /// Whether it can do that, as far as is known without looking.
    pub(crate) fn is_ready(&mut self, wanted: Ready) -> Result<bool> {
        Ok(Ready::of(&mut *self.engine()?, wanted) == wanted)
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let mut engine = self.engine()?;
        engine.enter()?;
        let result = change(&mut engine);
        engine.leave_changed();
        result
    }

    /// Tries a call until it no longer says `NotReady`, or its time is up. Before it waits, it is tried
    /// once more if `catch_up` says so. It is told whether the pipes have been polled since it began.
    #[inline(always)]
    fn call<T>(
        &mut self,
        timeout: impl FnOnce(&Options) -> Option<Duration>,
        catch_up: impl FnOnce(&mut Engine) -> bool,
        mut attempt: impl FnMut(&mut Engine, bool) -> Result<T>,
    ) -> Result<T> {
        let mut engine = hold(&self.cell, self.generation)?;
        engine.enter()?;
        let failure = match attempt(&mut engine, false) {
            Ok(value) => {
                engine.leave();
                return Ok(value);
            }
            Err(failure) => failure,
        };
        let deadline = Deadline::After(timeout(&engine.options));
        let waiting = Waiting { deadline, spinner: &mut self.spinner, nap: &self.cell.nap };
        let goes_on = matches!(failure, Error::NotReady).then(|| catch_up(&mut engine));
        persist(engine, goes_on.ok_or(failure), waiting, attempt)
    }
}

#[inline(always)]
fn hold(cell: &Cell, generation: Generation) -> Result<Held<'_, Engine>> {
    if generation.is_current() { Ok(cell.engine.take().expect(BROKEN)) } else { Err(Error::Forked) }
}

#[inline(never)]
fn persist<T>(
    mut engine: Held<Engine>,
    has_news: Result<bool>,
    mut waiting: Waiting,
    mut attempt: impl FnMut(&mut Engine, bool) -> Result<T>,
) -> Result<T> {
    let mut has_news = has_news.inspect_err(|_| engine.leave())?;
    let (mut is_overdue, mut is_last) = (false, false);
    let failure = loop {
        let waited = match (is_overdue, has_news) {
            (true, _) => Err(Error::NotReady),
            (_, true) => Ok(()),
            _ => engine.wait(&mut waiting),
        };
        match waited {
            Ok(()) => {}
            // Another event loop may do the waiting from here.
            Err(Error::NotReady) if engine.outer.is_some() && engine.arm() => is_last = true,
            Err(failure) => break failure,
        }
        match attempt(&mut engine, true) {
            Ok(value) => {
                engine.leave();
                return Ok(value);
            }
            Err(Error::NotReady) if !is_last => {}
            Err(failure) => break failure,
        }
        // News that is of no use may never stop coming.
        match engine.carry_on() {
            Ok(news) => (has_news, is_overdue) = (news, waiting.deadline.has_passed()),
            Err(failure) => break failure,
        }
    };
    engine.leave();
    Err(failure)
}

impl Drop for Core {
    fn drop(&mut self) {
        // A forked child's copy touches nothing: the context's list keeps the engine from dropping.
        if !self.generation.is_current() {
            return;
        }
        // One that a panic has broken can finish nothing.
        let closed = self.cell.engine.take().map(|mut engine| {
            engine.close();
            if !engine.has_closed() {
                engine.watchdog.expect_within(Instant::now(), Duration::ZERO);
            }
            engine.has_closed()
        });
        if closed != Some(false) {
            self.context.shared().remove(&self.cell);
        }
    }
}

impl<R: Role> fmt::Debug for Socket<R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Socket").finish_non_exhaustive()
    }
}
