//! The control channel: a stream socket that carries the handshake.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Waiter;
use crate::address::Endpoint;
use crate::error::During;
use crate::lanes::{AnyLink, tcp::Tcp, tls::Tls};
use crate::sys::{self, fork::PrivateFd, reactor::Flag, socket};
use crate::wire::handshake::{self, PREAMBLE};
use crate::{Error, Result};

pub(crate) struct Channel {
    pub(super) socket: PrivateFd,
    /// This end's address and the other's, unless it is a Unix socket.
    pub(super) ends: Option<[SocketAddr; 2]>,
    /// The files that came with the last message.
    pub(super) files: Vec<OwnedFd>,
    /// Until this is set, the kernel discards any that come.
    pub(super) takes_files: bool,
    /// While this is set, messages go inside it.
    pub(super) tls: Option<Box<rustls::Connection>>,
}

pub(super) fn hung_up() -> Error {
    Error::PeerLost("it hung up in the handshake".into())
}

pub(super) fn lost(error: impl Into<io::Error>) -> Error {
    Error::PeerLost(error.into().to_string().into())
}

impl Channel {
    /// Takes over a connected stream socket.
    pub fn new(socket: PrivateFd) -> Result<Self> {
        let mut ends = None;
        if let Ok(near) = SocketAddr::try_from(net::getsockname(&socket).map_err(lost)?) {
            let far = net::getpeername(&socket).map_err(lost)?.and_then(|far| far.try_into().ok());
            let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
            ends = Some([near, far.ok_or(lost(Errno::NOTCONN))?].map(plain));
            sockopt::set_tcp_nodelay(&socket, true).map_err(lost)?;
        }
        Ok(Self { socket, ends, files: Vec::new(), takes_files: false, tls: None })
    }

    /// Takes over a socket that the program connected.
    pub fn supplied(socket: OwnedFd) -> Result<Self> {
        if sockopt::socket_type(&socket) != Ok(SocketType::STREAM) {
            return Err(Error::invalid("a channel must be a connected TCP or Unix stream socket"));
        }
        Self::new(PrivateFd::open(|| Ok::<_, Error>(socket))?)
    }

    pub(super) async fn connect(
        waiter: &Waiter,
        to: SocketAddr,
        deadline: Instant,
    ) -> Result<Self> {
        let socket = socket::stream(family_of(to)).during("open a socket")?;
        loop {
            match net::connect(&socket, &to) {
                Ok(()) | Err(Errno::ISCONN) => break,
                Err(Errno::INPROGRESS | Errno::ALREADY) => {
                    waiter.ready(socket.as_fd(), EventFlags::OUT, deadline).await?;
                }
                Err(errno) => {
                    return Err(Error::Unreachable(io::Error::from(errno).to_string().into()));
                }
            }
        }
        let channel = Self::new(socket)?;
        // Dialling a free local port often enough ends with a socket connected to itself.
        if channel.ends.is_some_and(|[near, far]| near == far) {
            return Err(lost(Errno::CONNREFUSED));
        }
        Ok(channel)
    }

    pub(super) async fn send(
        &mut self,
        waiter: &Waiter,
        deadline: Instant,
        message: &impl Serialize,
        mut files: &[BorrowedFd<'_>],
    ) -> Result<()> {
        let bytes = handshake::encode(message);
        if self.tls.is_some() {
            return self.send_sealed(waiter, deadline, &bytes).await;
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match socket::send_files(self.socket.as_fd(), rest, files) {
                Ok(sent) => (rest, files) = (&rest[sent..], &[]),
                Err(Errno::AGAIN) => {
                    waiter.ready(self.socket.as_fd(), EventFlags::OUT, deadline).await?
                }
                Err(errno) => return Err(lost(errno)),
            }
        }
        Ok(())
    }

    /// The host at the other end, unless it is a Unix socket.
    pub fn host(&self) -> Option<IpAddr> {
        self.ends.map(|[_, far]| far.ip())
    }

    /// Whether reading would give something, if only the end.
    pub(super) fn has_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.is_handshaking() && !tls.wants_read())
            || net::recv(&self.socket, &mut [0], net::RecvFlags::PEEK | net::RecvFlags::DONTWAIT)
                != Err(Errno::AGAIN)
    }

    /// What is left of a TCP channel once the handshake is over.
    pub(super) fn into_link(self, exact: bool) -> AnyLink {
        match self.tls {
            Some(tls) => AnyLink::Tls(Box::new(Tls::new(self.socket, tls))),
            None => AnyLink::Tcp(Box::new(Tcp::new(self.socket, exact))),
        }
    }

    /// Reads one message and not a byte more, since frames may follow it.
    pub(super) async fn receive<T: DeserializeOwned>(
        &mut self,
        waiter: &Waiter,
        deadline: Instant,
    ) -> Result<T> {
        self.files.clear();
        let mut preamble = [0; PREAMBLE];
        self.fill(waiter, deadline, &mut preamble).await?;
        let mut body = vec![0; handshake::body_len(&preamble)?];
        self.fill(waiter, deadline, &mut body).await?;
        handshake::decode(&body)
    }

    async fn fill(
        &mut self,
        waiter: &Waiter,
        deadline: Instant,
        mut room: &mut [u8],
    ) -> Result<()> {
        if self.tls.is_some() {
            return self.fill_sealed(waiter, deadline, room).await;
        }
        while !room.is_empty() {
            match socket::receive_files(self.socket.as_fd(), room, self.takes_files) {
                Ok(socket::Received { bytes: 0, .. }) => return Err(hung_up()),
                Ok(socket::Received { bytes, files }) => {
                    room = &mut room[bytes..];
                    if let Some(files) = files {
                        self.files = files;
                    }
                }
                Err(Errno::AGAIN) => {
                    waiter.ready(self.socket.as_fd(), EventFlags::IN, deadline).await?
                }
                Err(errno) => return Err(lost(errno)),
            }
        }
        Ok(())
    }
}

pub(super) fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// The endpoint's addresses, IPv4 first. This may block.
pub(super) fn resolve_now(endpoint: &Endpoint) -> Result<Vec<SocketAddr>> {
    let found = (endpoint.host.as_str(), endpoint.port).to_socket_addrs();
    let unknown =
        |error| Error::Unreachable(format!("cannot resolve {}: {error}", endpoint.host).into());
    let mut addresses: Vec<_> = found.map_err(unknown)?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// Resolves a host name on a thread of its own, since the resolver cannot be polled.
pub(super) async fn resolve(
    waiter: &Waiter,
    endpoint: &Endpoint,
    deadline: Instant,
) -> Result<Vec<SocketAddr>> {
    if let Ok(ip) = endpoint.host.parse() {
        return Ok(vec![SocketAddr::new(ip, endpoint.port)]);
    }
    let lookup = Arc::new((OnceLock::new(), Flag::new()?));
    let (shared, endpoint) = (lookup.clone(), endpoint.clone());
    let work = move || {
        let _ = shared.0.set(resolve_now(&endpoint));
        shared.1.raise();
    };
    sys::spawn_quiet("farlane-resolve", work).during("start a thread")?;
    loop {
        match lookup.0.get() {
            Some(result) => return result.clone(),
            None => waiter.ready(lookup.1.as_fd(), EventFlags::IN, deadline).await?,
        }
    }
}
