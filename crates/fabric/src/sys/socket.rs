//! Socket calls that never block and never raise `SIGPIPE`.

use std::io::{IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};

use super::fork::PrivateFd;
use crate::memory::Span;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The most descriptors that travel together: a region's memory file and its status.
const MAX_FILES: usize = 2;

pub fn stream(family: AddressFamily) -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

pub fn accept(listener: BorrowedFd) -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::accept_with(listener, FLAGS))
}

pub(crate) fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn header_for(spans: &[Span]) -> libc::msghdr {
    // SAFETY: zero is a valid value for every field.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_iov = spans.as_ptr().cast_mut().cast();
    header.msg_iovlen = spans.len() as _;
    header
}

/// Sends from the spans. One that is not mapped gives `EFAULT`.
pub(crate) fn send_spans(socket: BorrowedFd, spans: &[Span]) -> Result<usize, Errno> {
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    // SAFETY: a span is laid out as an `iovec`, and the kernel only reads through it.
    let sent = unsafe {
        match spans {
            [span] => libc::send(fd, span.start().cast(), span.len(), flags),
            _ => libc::sendmsg(fd, &header_for(spans), flags),
        }
    };
    usize::try_from(sent).map_err(|_| last_errno())
}

/// # Safety
/// The spans may be overwritten.
pub(crate) unsafe fn receive_spans(socket: BorrowedFd, spans: &[Span]) -> Result<usize, Errno> {
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT);
    // SAFETY: a span is laid out as an `iovec`, and the caller vouches for the bytes.
    let received = unsafe {
        match spans {
            [span] => libc::recv(fd, span.start().cast(), span.len(), flags),
            _ => libc::recvmsg(fd, &mut header_for(spans), flags),
        }
    };
    usize::try_from(received).map_err(|_| last_errno())
}

/// The bytes in a TCP socket's send queue.
pub fn unacknowledged(socket: BorrowedFd) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count as u64
}

/// Sends `bytes`, with `files` attached to the first of them.
pub(crate) fn send_files(
    socket: BorrowedFd,
    bytes: &[u8],
    files: &[BorrowedFd],
) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(files)));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)
}

/// What [`receive_files`] got.
pub(crate) struct Received {
    pub bytes: usize,
    /// `Some` if files came with the bytes, though those over the descriptor limit are lost.
    pub files: Option<Vec<OwnedFd>>,
}

pub(crate) fn receive_files(
    socket: BorrowedFd,
    bytes: &mut [u8],
    wanted: bool,
) -> Result<Received, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control =
        if wanted { RecvAncillaryBuffer::new(&mut space) } else { RecvAncillaryBuffer::default() };
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let result = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut files = result.flags.contains(ReturnFlags::CTRUNC).then(Vec::new);
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.get_or_insert_default().extend(received);
        }
    }
    Ok(Received { bytes: result.bytes, files })
}
