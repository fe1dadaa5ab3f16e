//! UDP sockets that never block. A datagram that cannot be sent is lost, as any may be.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use farlane_fabric::parts::PrivateFd;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::wire::datagram::MAX_DATAGRAM;

/// What a server asks of the kernel for datagrams that wait; it may get less.
const SERVER_BUFFER: usize = 8 << 20;

/// A longer datagram is cut to this, and then fails its tag.
pub(crate) type Room = [u8; MAX_DATAGRAM];

pub(crate) struct Socket(PrivateFd);

impl Socket {
    fn open(address: SocketAddr) -> Result<PrivateFd, Errno> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        PrivateFd::open(|| net::socket_with(family, SocketType::DGRAM, flags, None))
    }

    pub fn bind(address: SocketAddr) -> Result<Self, Errno> {
        let socket = Self::open(address)?;
        sockopt::set_socket_recv_buffer_size(&socket, SERVER_BUFFER)?;
        net::bind(&socket, &address).map(|()| Self(socket))
    }

    pub fn connect(address: SocketAddr) -> Result<Self, Errno> {
        let socket = Self::open(address)?;
        net::connect(&socket, &address).map(|()| Self(socket))
    }

    pub fn send(&self, datagram: &[u8]) {
        let _ = net::send(&self.0, datagram, SendFlags::empty());
    }

    pub fn send_to(&self, datagram: &[u8], to: &SocketAddr) {
        let _ = net::sendto(&self.0, datagram, SendFlags::empty(), to);
    }

    pub fn receive<'a>(&self, room: &'a mut Room) -> Option<(&'a [u8], SocketAddr)> {
        let (len, _, from) = net::recvfrom(&self.0, &mut room[..], RecvFlags::empty()).ok()?;
        Some((&room[..len], from?.try_into().ok()?))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
