//! Connecting, again and again, with the host's name looked up afresh each time.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use farlane_fabric::parts::{self, Backoff};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use super::listen::{local_address, unix_address};
use super::{Engine, Timer};
use crate::endpoint::{Endpoint, Place};
use crate::link::{Carrier, kernel};
use crate::mailbox::Letter;
use crate::pattern::Rule;
use crate::pipe::PipeId;
use crate::{Error, Failure, Happened, Kind, Options, Result};

pub(super) struct Dial {
    endpoint: Endpoint,
    /// Where the peer is, if `endpoint` is only a proxy's.
    pub beyond: Option<Place>,
    /// The attempts that have failed since one last got through its handshake.
    pub backoff: Backoff,
    /// One of them was cut off in its handshake, as a peer whose identity is taken is.
    pub was_turned_away: bool,
}

impl Engine {
    pub fn connect(&mut self, text: &str) -> Result<()> {
        let endpoint: Endpoint = text.parse()?;
        self.check_connect(text, &endpoint)?;
        // A second pipe would only give that peer two turns, or every message twice.
        let is_once = matches!(self.pattern.kind, Kind::Dealer | Kind::Req | Kind::Pub | Kind::Sub);
        let is_dialled =
            |id: &PipeId| *self.pipes[*id].endpoint == *text && !self.pipes[*id].is_leaving;
        if is_once && self.dials.keys().any(is_dialled) {
            return Ok(());
        }
        let options = self.options.clone();
        let (endpoint, beyond) = match (endpoint, options.network.socks.as_str()) {
            (Endpoint::Tcp { place, .. }, proxy) if !proxy.is_empty() => {
                (format!("tcp://{proxy}").parse()?, Some(place))
            }
            (endpoint, _) => (endpoint, None),
        };
        if options.peer_identity.is_some() {
            self.options = Arc::new(Options { peer_identity: None, ..Options::clone(&options) });
        }
        let (is_immediate, id) = (options.immediate, self.pipes.add(text.into(), options));
        if let Endpoint::Inproc(name) = &endpoint {
            self.connect_inproc(id, name);
            return Ok(());
        }
        // The fabric finds fault with an address, a lane or a credential at once.
        if let Endpoint::Far(_) = endpoint {
            let line = self.fabric().and_then(|fabric| fabric.connect(text, id));
            let line = line.inspect_err(|_| self.pipes.release(id))?;
            self.link(id, Carrier::Fabric(line), true);
        }
        let is_far = matches!(endpoint, Endpoint::Far(_));
        self.dials.insert(
            id,
            Dial { endpoint, beyond, backoff: Backoff::default(), was_turned_away: false },
        );
        if !is_immediate {
            self.pattern.add(id, &mut self.pipes);
            self.announce();
        }
        if !is_far {
            self.dial(id);
        }
        Ok(())
    }

    fn check_connect(&self, text: &str, endpoint: &Endpoint) -> Result<()> {
        let failed = |errno| Error::system(format!("connect to {text}"), errno);
        match endpoint {
            Endpoint::Tcp { place, .. } if place.port == 0 || place.host == "*" => {
                return Err(Error::invalid(format!(
                    "bad endpoint {text:?}: only a bind can have a *"
                )));
            }
            Endpoint::Ipc(path) => _ = unix_address(path).map_err(failed)?,
            _ => {}
        }
        match (&self.pattern.rule, &self.options.peer_identity) {
            (Rule::Route(routes), Some(identity)) if routes.find(identity).is_some() => {
                Err(Error::invalid(
                    "a peer has that identity already; disconnect it, or choose another",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Makes one attempt.
    pub(super) fn dial(&mut self, id: PipeId) {
        let outcome = match self.dials[&id].endpoint.clone() {
            Endpoint::Tcp { place: Place { host, port }, .. } => match host.parse::<IpAddr>() {
                Ok(ip) => self.dial_tcp(id, SocketAddr::new(ip, port)),
                Err(_) => self.resolve(id, host, port),
            },
            Endpoint::Ipc(path) => self.dial_ipc(id, &path),
            Endpoint::Far(_) => {
                let endpoint = self.pipes[id].endpoint.clone();
                let line = self.fabric().and_then(|fabric| fabric.connect(&endpoint, id));
                let line = line.map_err(|error| Failure::Fabric(error.to_string().into()));
                line.map(|line| _ = self.link(id, Carrier::Fabric(line), true))
            }
            Endpoint::Inproc(_) => unreachable!("a name is never dialled"),
        };
        if let Err(failure) = outcome {
            self.lose(id, failure);
        }
    }

    /// A lookup can take seconds, so it has a thread of its own.
    fn resolve(&mut self, id: PipeId, host: String, port: u16) -> Result<(), Failure> {
        let mailbox = self.mailbox.clone();
        let lookup = move || {
            let addresses = (host, port).to_socket_addrs().into_iter().flatten();
            mailbox.post(Letter::Resolved(id, addresses.collect()));
        };
        parts::spawn_quiet("farlane-resolve", lookup).map(drop).or(Err(Errno::AGAIN.into()))
    }

    pub(super) fn resolved(&mut self, id: PipeId, addresses: &[SocketAddr]) {
        let Some(dial) = self.dials.get(&id) else { return };
        let has_ipv6 = self.pipes[id].options.network.ipv6;
        let usable: Vec<_> = addresses.iter().filter(|it| has_ipv6 || it.is_ipv4()).collect();
        // Each failure moves on to the host's next address.
        let address = (dial.backoff.failures() as usize)
            .checked_rem(usable.len())
            .map(|place| *usable[place]);
        let address = address.or(addresses.first().copied()).ok_or(Errno::HOSTUNREACH.into());
        if let Err(failure) = address.and_then(|address| self.dial_tcp(id, address)) {
            self.lose(id, failure);
        }
    }

    /// The pipe is that of a connect, or one that joins another to RDMA.
    pub(super) fn dial_tcp(&mut self, id: PipeId, address: SocketAddr) -> Result<(), Failure> {
        let options = self.pipes[id].options.clone();
        let socket = kernel::open_tcp(address, &options.network)?;
        kernel::tune_tcp(socket.as_fd(), &options.network)?;
        if let Some(Dial { endpoint: Endpoint::Tcp { source: Some(source), .. }, .. }) =
            self.dials.get(&id)
        {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &local_address(source, address.is_ipv6())?)?;
        }
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno.into()),
        }
        if self.link(id, Carrier::Kernel(kernel::Socket::new(socket, Some(address))), true)
            && self.dials.contains_key(&id)
        {
            self.tell_of(id, Happened::ConnectDelayed);
            self.set_timer(Timer::Stage(id), options.connect_timeout);
        }
        Ok(())
    }

    fn dial_ipc(&mut self, id: PipeId, path: &str) -> Result<(), Failure> {
        let socket = parts::stream(AddressFamily::UNIX)?;
        kernel::set_buffers(socket.as_fd(), &self.pipes[id].options.network)?;
        net::connect(&socket, &unix_address(path)?)?;
        if self.link(id, Carrier::Kernel(kernel::Socket::new(socket, None)), true) {
            self.begin(id, None);
        }
        Ok(())
    }

    /// Sets the next attempt. False if there is to be none.
    pub(super) fn redial(&mut self, id: PipeId) -> bool {
        let options = &self.pipes[id].options;
        let (Some(dial), Some(first)) = (self.dials.get_mut(&id), options.reconnect) else {
            return false;
        };
        let pause =
            dial.backoff.pause([first.max(Duration::from_millis(1)), options.reconnect_max]);
        self.set_timer(Timer::Stage(id), pause);
        self.tell_of(id, Happened::ConnectRetried(pause));
        true
    }
}
