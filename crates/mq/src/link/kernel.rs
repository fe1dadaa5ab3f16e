//! The kernel's stream sockets, for `tcp://` and `ipc://`.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use farlane_fabric::parts::{self, PrivateFd};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, sockopt};

use crate::{Failure, Network};

/// The edges that a connected socket is watched for.
pub(crate) const EDGES: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP);

pub(crate) struct Socket {
    fd: PrivateFd,
    /// The peer's address, if it is TCP.
    pub far: Option<SocketAddr>,
    /// Whether a call may get anywhere, as far as epoll has said.
    pub is_readable: bool,
    pub is_writable: bool,
    /// The end is in sight, so a short read is not the last.
    pub has_hung_up: bool,
}

impl Socket {
    pub fn new(fd: PrivateFd, far: Option<SocketAddr>) -> Self {
        Self { fd, far, is_readable: false, is_writable: false, has_hung_up: false }
    }

    pub fn signal(&mut self, events: EventFlags) {
        self.has_hung_up |=
            events.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.is_readable |= self.has_hung_up || events.contains(EventFlags::IN);
        self.is_writable |= events.contains(EventFlags::OUT);
    }

    pub(super) fn read(&mut self, target: &mut Vec<u8>, most: usize) -> Result<(), Failure> {
        if !self.is_readable {
            return Ok(());
        }
        let (len, room) = (target.len(), target.spare_capacity_mut());
        let most = most.min(room.len());
        match net::recv(&self.fd, &mut room[..most], RecvFlags::DONTWAIT) {
            Ok((_, 0)) => Err(Failure::HUNG_UP),
            Ok((_, count)) => {
                // SAFETY: the kernel has filled that much of the spare capacity.
                unsafe { target.set_len(len + count) };
                self.is_readable = count == most || self.has_hung_up;
                Ok(())
            }
            Err(Errno::AGAIN) => {
                self.is_readable = false;
                Ok(())
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// A failure is left for a read to find.
    pub(super) fn write(&mut self, pieces: &[IoSlice]) -> usize {
        if !self.is_writable {
            return 0;
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let written = match pieces {
            [piece] => net::send(&self.fd, piece, flags),
            _ => net::sendmsg(&self.fd, pieces, &mut SendAncillaryBuffer::default(), flags),
        };
        self.is_writable = written.is_ok();
        written.unwrap_or(0)
    }

    /// Drops what has come, since closing with that unread would reset the connection.
    pub fn drain(&mut self) {
        let _ = net::recv(&self.fd, &mut [0; 16 << 10], RecvFlags::DONTWAIT);
    }

    /// Whether bytes have been written that the peer's host does not have yet.
    pub fn has_unsent(&self) -> bool {
        self.far.is_some() && parts::unacknowledged(self.as_fd()) > 0
    }

    /// Whether the peer's kernel lives, and takes no more because its program is not reading.
    pub fn is_held_up(&self) -> bool {
        if self.far.is_none() {
            return !self.is_writable && !self.has_hung_up;
        }
        let mut unsent: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &mut unsent) };
        unsent > 0 && unsent as u64 == parts::unacknowledged(self.as_fd())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A socket for `address`, with the settings that must come before it binds or connects.
pub(crate) fn open_tcp(address: SocketAddr, network: &Network) -> Result<PrivateFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = parts::stream(family)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
        sockopt::set_ipv6_tclass(&socket, network.type_of_service.into())?;
    }
    sockopt::set_ip_tos(&socket, network.type_of_service)?;
    if !network.device.is_empty() {
        nix::sys::socket::setsockopt(
            &socket,
            nix::sys::socket::sockopt::BindToDevice,
            &(&network.device).into(),
        )
        .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
    }
    set_buffers(socket.as_fd(), network).map(|()| socket)
}

pub(crate) fn set_buffers(socket: BorrowedFd, network: &Network) -> Result<(), Errno> {
    network
        .send_buffer
        .map_or(Ok(()), |size| sockopt::set_socket_send_buffer_size(socket, size))?;
    network.receive_buffer.map_or(Ok(()), |size| sockopt::set_socket_recv_buffer_size(socket, size))
}

/// The settings of a TCP socket that has connected, or will.
pub(crate) fn tune_tcp(socket: BorrowedFd, network: &Network) -> Result<(), Errno> {
    sockopt::set_tcp_nodelay(socket, true)?;
    network.keepalive.map_or(Ok(()), |on| sockopt::set_socket_keepalive(socket, on))?;
    network.keepalive_idle.map_or(Ok(()), |time| sockopt::set_tcp_keepidle(socket, time))?;
    network.keepalive_interval.map_or(Ok(()), |time| sockopt::set_tcp_keepintvl(socket, time))?;
    network.keepalive_count.map_or(Ok(()), |count| sockopt::set_tcp_keepcnt(socket, count))?;
    network.retransmit_timeout.map_or(Ok(()), |time| {
        sockopt::set_tcp_user_timeout(socket, time.as_millis().min(i32::MAX as u128) as u32)
    })
}
