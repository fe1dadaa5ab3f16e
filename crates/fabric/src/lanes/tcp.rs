//! The tcp lane. Large payloads go straight between the socket and their own memory.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::{Capabilities, Link, SYSTEM_CALL_COST, read_by_copy};
use crate::limits::REQUEST_RANGES;
use crate::memory::{Buffer, Gather, Heap, Span};
use crate::sys::{fork::PrivateFd, socket};
use crate::wire::frame::HEADER;
use crate::{Error, Result};

/// What one system call can bring in of small frames.
const BUFFER: usize = 128 << 10;

/// A buffer that one thread takes is often given back by another, where they would pile up.
const SPARE_BUFFERS: usize = 4;

/// A payload with this much still to come is worth a system call of its own.
const DIRECT_FROM: usize = 16 << 10;

/// What is read beyond such a payload: the next head, but little of the next payload.
const LOOKAHEAD: usize = 2048;

pub(super) const CUT_SHORT: &str = "it ended without closing the connection";

pub(crate) struct Tcp {
    socket: PrivateFd,
    /// Held only while the connection is busy.
    buffer: Option<Buffer>,
    /// The part of the buffer that has arrived and is not yet consumed.
    unread: Span,
    /// Nothing that may be a payload is read into the buffer.
    exact: bool,
    readable: bool,
    writable: bool,
    /// The end of the stream is queued, and no further edge will tell of it.
    hung_up: bool,
    failure: Option<Error>,
}

impl Tcp {
    pub fn new(socket: PrivateFd, exact: bool) -> Self {
        let (buffer, unread, failure) = (None, Span::EMPTY, None);
        Self {
            socket,
            buffer,
            unread,
            exact,
            readable: true,
            writable: true,
            hung_up: false,
            failure,
        }
    }

    fn buffer(&mut self) -> Result<Span> {
        match &self.buffer {
            Some(buffer) => Ok(buffer.span()),
            None => Ok(self.buffer.insert(Buffer::recycled(BUFFER)?).span()),
        }
    }

    /// # Safety
    /// The spans may be overwritten.
    unsafe fn receive(&mut self, spans: &[Span], room: usize) -> Result<usize> {
        // SAFETY: the caller vouches for the spans.
        match unsafe { socket::receive_spans(self.socket.as_fd(), spans) } {
            Ok(0) => Err(self.fail(Error::PeerLost(CUT_SHORT.into()))),
            Ok(count) => {
                self.readable = count == room || self.hung_up;
                Ok(count)
            }
            Err(Errno::AGAIN) => {
                self.readable = self.failure.is_some();
                self.failure.clone().map_or(Ok(0), Err)
            }
            Err(errno) => Err(self.fail(explain(errno))),
        }
    }

    /// The first failure is the one to report, since the kernel tells of it only once.
    fn fail(&mut self, error: Error) -> Error {
        (self.readable, self.hung_up) = (true, true);
        self.failure.get_or_insert(error).clone()
    }
}

pub(super) fn give_back(buffer: &mut Option<Buffer>) {
    if let Some(len) = buffer.take().map(|buffer| buffer.len()) {
        Heap::keep_only(SPARE_BUFFERS, len);
    }
}

fn explain(errno: Errno) -> Error {
    match errno {
        Errno::FAULT => Error::Fault,
        _ => Error::PeerLost(std::io::Error::from(errno).to_string().into()),
    }
}

impl Link for Tcp {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn watch(&self, watch: &mut dyn FnMut(BorrowedFd, EventFlags) -> Result<()>) -> Result<()> {
        watch(self.socket.as_fd(), EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP)
    }

    fn signal(&mut self, events: EventFlags) {
        self.hung_up |= events.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.readable |= events.contains(EventFlags::IN) || self.hung_up;
        self.writable |= events.contains(EventFlags::OUT) && self.failure.is_none();
    }

    fn is_socket(&self) -> bool {
        true
    }

    fn poll_cost(&self) -> usize {
        SYSTEM_CALL_COST
    }

    unsafe fn write(&mut self, spans: &[Span]) -> usize {
        if !self.writable {
            return 0;
        }
        let sent = socket::send_spans(self.socket.as_fd(), spans);
        self.writable = sent.is_ok();
        if let Err(errno) = sent
            && errno != Errno::AGAIN
        {
            self.fail(explain(errno));
        }
        sent.unwrap_or(0)
    }

    fn undelivered(&self) -> u64 {
        socket::unacknowledged(self.socket.as_fd())
    }

    #[inline]
    fn peek(&mut self) -> Result<Span> {
        self.peek_for(HEADER)
    }

    #[inline]
    fn peek_for(&mut self, wanted: usize) -> Result<Span> {
        if self.unread.is_empty() && self.readable {
            let buffer = self.buffer()?.take(if self.exact { wanted } else { BUFFER });
            // SAFETY: the buffer is this link's own, and all of it has been consumed.
            self.unread = buffer.take(unsafe { self.receive(&[buffer], buffer.len()) }?);
        }
        Ok(self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread = self.unread.skip(count);
    }

    unsafe fn read(&mut self, targets: &mut Gather) -> Result<usize> {
        let (wanted, pieces) = (targets.remaining(), targets.spans().len());
        if !self.unread.is_empty() || !self.readable || (wanted < DIRECT_FROM && !self.exact) {
            // SAFETY: the caller vouches for the targets.
            return unsafe { read_by_copy(self, targets) };
        }
        let lookahead = self.buffer()?.take(if self.exact { HEADER } else { LOOKAHEAD });
        let mut spans = [lookahead; REQUEST_RANGES + 1];
        spans[..pieces].copy_from_slice(targets.spans());
        // SAFETY: the caller vouches for the targets, and the buffer has all been consumed.
        let count = unsafe { self.receive(&spans[..=pieces], wanted + lookahead.len()) }?;
        self.unread = lookahead.take(count.saturating_sub(wanted));
        targets.advance(count.min(wanted));
        Ok(count.min(wanted))
    }

    fn park(&mut self, wants_room: bool) -> bool {
        let idle = self.unread.is_empty() && !self.readable && !(wants_room && self.writable);
        if idle {
            self.unread = Span::EMPTY;
            give_back(&mut self.buffer);
        }
        idle
    }
}
