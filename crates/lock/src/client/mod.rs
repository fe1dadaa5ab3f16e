//! The end that takes locks.
//!
//! An `engine` joins the session to a `line` to each node of its `cluster`. The program's threads drive it while they wait,
//! and otherwise a thread of its own does, which `shared` arranges.

mod cluster;
mod engine;
mod guard;
mod line;
mod listing;
mod shared;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::Engine;
use farlane_fabric::{self as fabric, Address, NODE};
pub use guard::{Guard, Lost, Pending};
pub use listing::list;
use shared::Owner;

use crate::limits::LEASE;
use crate::wire::control::{self, Wish};
use crate::{Error, Request, Result, session};

/// How a client's operations travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory on the server's host. Elsewhere UDP, or the fabric if that does not get through.
    #[default]
    Auto,
    /// Datagrams, which are authenticated and not encrypted.
    Udp,
    /// The connection of the fabric, on whichever lane its address gets.
    Fabric,
}

/// A client's settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    lease: Duration,
    timeout: Duration,
    transport: Transport,
}

impl Default for Options {
    fn default() -> Self {
        Self { lease: LEASE, timeout: Duration::from_secs(5), transport: Transport::Auto }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long the client keeps its locks once the server no longer hears from it; by default 5 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How long to wait for a server to give a lease, at first or after one has ended; by default 5 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How operations travel.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }
}

/// A lease at a server, under which any number of threads and tasks take locks. Clones share it.
///
/// It renews the lease by itself, and keeps its holds and waits through a lost connection or a
/// restart of the server. In a cluster it has a lease at each node that it uses, and its holds and
/// waits follow their locks from node to node. A lock is not reentrant: a second request for it waits like anyone's.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

impl Client {
    /// Gets a lease from the server at `address`, whose name is ignored: `far:///` for this host's node.
    pub fn connect(address: &str, options: &Options) -> Result<Self> {
        session::check_lease(options.lease)?;
        let mut address = route(address)?;
        if options.transport == Transport::Udp {
            address = address.with_option("lane=tcp")?;
        }
        let client = Self(Arc::new(Owner::new(Engine::new(address, options.clone())?)?));
        client.0.wait(engine::LEASE, None, Engine::has_lease).map(|()| client)
    }

    /// [`Transport::Udp`] or [`Transport::Fabric`], as of now, and the lane of the connection. `None`
    /// while there is none.
    pub fn transport(&self) -> Option<(Transport, fabric::Lane)> {
        self.0.with(|engine| engine.transport()).ok().flatten()
    }

    /// Waits for a lock.
    #[inline]
    pub fn acquire(&self, request: Request) -> Result<Guard> {
        self.request(request).wait()
    }

    /// Takes a lock only if it is free now, and nobody is waiting for it.
    pub fn try_acquire(&self, request: Request) -> Result<Option<Guard>> {
        match self.acquire(request.timeout(Duration::ZERO)) {
            Err(Error::TimedOut) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Asks for a lock, and returns at once. Await the result or [wait](Pending::wait) for it; dropping
    /// it cancels the request.
    #[inline]
    pub fn request(&self, request: Request) -> Pending {
        let timeout = request.timeout.filter(|it| !it.is_zero());
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let asked =
            request.name.check().and_then(|()| self.0.with(|engine| engine.acquire(request))?);
        Pending::new(self, asked, deadline)
    }

    /// Waits for all these locks, or takes none, and cannot deadlock with others who do the same.
    ///
    /// They are taken in the order of their [names](crate::Name), which is that of the guards. One
    /// that is named twice is taken once, in the stronger mode. Timeouts count from this call.
    pub fn acquire_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Guard>> {
        let guards = in_order(requests).map(|request| self.acquire(request));
        guards.collect::<Result<_>>().and_then(all_held)
    }

    /// As [`acquire_all`](Self::acquire_all), for async code.
    pub async fn request_all(
        &self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Vec<Guard>> {
        let mut guards = Vec::new();
        for request in in_order(requests) {
            guards.push(self.request(request).await?);
        }
        all_held(guards)
    }

    /// Lets requests and releases share datagrams until the result is dropped, or something is waited for.
    pub fn batch(&self) -> Batch<'_> {
        let _ = self.0.with(|engine| engine.batches += 1);
        Batch(self)
    }
}

/// Each has what is left of its timeout when it is taken from the iterator.
fn in_order(requests: impl IntoIterator<Item = Request>) -> impl Iterator<Item = Request> {
    let (mut requests, start) = (Vec::from_iter(requests), Instant::now());
    requests.sort_by(|a, b| a.name.cmp(&b.name).then(b.mode.cmp(&a.mode)));
    requests.dedup_by(|later, first| later.name == first.name);
    requests.into_iter().map(move |it| Request {
        timeout: it.timeout.map(|it| it.saturating_sub(start.elapsed())),
        ..it
    })
}

/// A lease may have ended between two of them, and the later been granted under the next.
fn all_held(guards: Vec<Guard>) -> Result<Vec<Guard>> {
    if guards.first().is_none_or(Guard::is_held) { Ok(guards) } else { Err(Error::LeaseEnded) }
}

/// See [`Client::batch`].
#[derive(Debug)]
#[must_use]
pub struct Batch<'a>(&'a Client);

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let _ = self.0.0.with(|engine| {
            engine.batches -= 1;
            engine.speak();
        });
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

fn cut_off(address: &Address) -> Error {
    Error::Unreachable(
        format!("{address} is cut off from its cluster's etcd; see `farlane cluster status`")
            .into(),
    )
}

fn route(address: &str) -> Result<Address> {
    Ok(address.parse::<Address>()?.with_name("")?.or_node())
}

fn dialling(wish: Wish) -> fabric::Options {
    fabric::Options::new().greeting(wish.greeting()).max_message(control::MAX_ANSWER)
}

fn explain(address: &Address, error: fabric::Error) -> Error {
    match error {
        fabric::Error::Unreachable(_) if address.via() == Some(NODE) => Error::Unreachable(
            "no node answers on this host; start one with `farlane serve`".into(),
        ),
        error => error.into(),
    }
}
