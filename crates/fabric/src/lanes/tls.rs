//! The tcp lane inside TLS. Every byte is copied to be sealed, and again once it is opened.

use std::io::{self, BufRead, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use rustix::event::epoll::EventFlags;
use rustls::Connection;

use super::tcp::{CUT_SHORT, Tcp, give_back};
use super::{Capabilities, Link};
use crate::memory::{Buffer, Span};
use crate::sys::fork::PrivateFd;
use crate::{Error, Result};

/// The most that TLS seals as one record.
const RECORD: usize = 16 << 10;

/// More than sealing adds to a record, with a change of keys before it.
const OVERHEAD: usize = 256;

/// What one system call sends: three records, which fit one of the kernel's largest segments.
/// While more were sealed, the receiver would fall asleep and have to be woken.
const SEALED: usize = 64 << 10;

/// More than the pieces that rustls takes a record in, so that a peer whose records hold no data
/// cannot keep the poller.
const PIECES_AT_ONCE: usize = 64;

pub(crate) struct Tls {
    tcp: Tcp,
    tls: Box<Connection>,
    /// The length of the opened record that `tls` keeps, and the part that is not yet consumed.
    lent: usize,
    unread: Span,
    /// Held only while the connection is busy, and the part that the socket has yet to take.
    sealed: Option<Buffer>,
    unsent: Span,
    failure: Option<Error>,
}

impl Tls {
    /// Takes over a finished handshake, with whatever it has read ahead.
    pub fn new(socket: PrivateFd, tls: Box<Connection>) -> Self {
        let tcp = Tcp::new(socket, false);
        Self {
            tcp,
            tls,
            lent: 0,
            unread: Span::EMPTY,
            sealed: None,
            unsent: Span::EMPTY,
            failure: None,
        }
    }

    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Gives the socket what is sealed. True if it took any.
    pub fn drain(&mut self) -> bool {
        if self.unsent.is_empty() {
            return false;
        }
        // SAFETY: the span is part of `sealed`, which stays while any of it is unsent.
        let sent = unsafe { self.tcp.write(&[self.unsent]) };
        self.unsent = self.unsent.skip(sent);
        sent > 0
    }

    /// Seals the first bytes of `spans`, once all that was sealed before has gone. Says how many.
    ///
    /// # Safety
    /// The spans are mapped.
    unsafe fn seal(&mut self, spans: &[Span]) -> io::Result<usize> {
        let sealed = match &mut self.sealed {
            Some(sealed) => sealed,
            none => none.insert(Buffer::recycled(SEALED).map_err(io::Error::other)?),
        };
        let total: usize = spans.iter().map(|span| span.len()).sum();
        let (mut more, mut source, mut taken) = (spans.iter(), Span::EMPTY, 0);
        let (mut stage, mut room) = ([MaybeUninit::<u8>::uninit(); RECORD], &mut sealed[..]);
        while taken < total && room.len() >= RECORD + OVERHEAD {
            let mut plain = source.take(RECORD);
            if plain.len() == RECORD {
                source = source.skip(RECORD);
            } else {
                plain = Span::new(stage.as_mut_ptr().cast(), RECORD).take(total - taken);
                // SAFETY: the caller vouches for the spans, which have that much left.
                unsafe { plain.fill_from(&mut source, &mut more) };
            }
            // SAFETY: the bytes are mapped and initialised. Others may be changing them, but this
            // slice is only the source of one copy, as in `Span::copy_from`.
            self.tls.writer().write_all(unsafe { plain.as_slice() })?;
            // Taking each record out at once lets the next have its memory, which is in the cache.
            self.tls.write_tls(&mut room)?;
            taken += plain.len();
        }
        let len = SEALED - room.len();
        self.unsent = sealed.span().take(len);
        Ok(taken)
    }

    /// Moves on to the next record that is open already, if there is one.
    fn next_record(&mut self) -> Result<bool> {
        self.tls.reader().consume(std::mem::take(&mut self.lent));
        match self.tls.reader().into_first_chunk() {
            Ok([]) => Err(Error::PeerLost(CUT_SHORT.into())),
            Ok(record) => {
                (self.lent, self.unread) = (record.len(), Span::of(record));
                Ok(true)
            }
            Err(_) => self.failure.clone().map_or(Ok(false), Err),
        }
    }

    /// Passes some of what has arrived to rustls. False if nothing has.
    fn feed(&mut self) -> Result<bool> {
        let sealed = self.tcp.peek()?;
        if sealed.is_empty() {
            return Ok(false);
        }
        // SAFETY: the bytes are in the tcp link's own buffer, which nothing changes meanwhile.
        let taken = self.tls.read_tls(&mut unsafe { sealed.as_slice() });
        if taken.map(|count| self.tcp.consume(count)).is_err()
            || self.tls.process_new_packets().is_err()
        {
            let text = "a TLS record was refused, so something on the way may have changed it";
            self.failure = Some(Error::PeerLost(text.into()));
        }
        Ok(true)
    }
}

impl Link for Tls {
    fn capabilities(&self) -> Capabilities {
        self.tcp.capabilities()
    }

    fn watch(&self, watch: &mut dyn FnMut(BorrowedFd, EventFlags) -> Result<()>) -> Result<()> {
        self.tcp.watch(watch)
    }

    fn signal(&mut self, events: EventFlags) {
        self.tcp.signal(events);
    }

    fn is_socket(&self) -> bool {
        true
    }

    fn poll_cost(&self) -> usize {
        self.tcp.poll_cost()
    }

    unsafe fn write(&mut self, spans: &[Span]) -> usize {
        self.drain();
        if !self.unsent.is_empty() || self.failure.is_some() {
            return 0;
        }
        // SAFETY: the caller vouches for the spans.
        let taken = unsafe { self.seal(spans) }.unwrap_or_else(|error| {
            self.failure = Some(Error::PeerLost(format!("TLS failed: {error}").into()));
            0
        });
        self.drain();
        taken
    }

    fn undelivered(&self) -> u64 {
        self.unsent.len() as u64 + self.tcp.undelivered()
    }

    fn peek(&mut self) -> Result<Span> {
        for _ in 0..PIECES_AT_ONCE {
            if !self.unread.is_empty() || self.next_record()? || !self.feed()? {
                break;
            }
        }
        Ok(self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread = self.unread.skip(count);
    }

    fn park(&mut self, wants_room: bool) -> bool {
        let idle = self.unread.is_empty()
            && self.next_record() == Ok(false)
            && self.tcp.park(wants_room || !self.unsent.is_empty());
        if idle && self.unsent.is_empty() {
            give_back(&mut self.sealed);
        }
        idle
    }
}

impl Drop for Tls {
    /// Sends TLS's own last word, if the socket takes it at once. The peer goes by `bye` alone.
    fn drop(&mut self) {
        let mut alert = Vec::new();
        self.tls.send_close_notify();
        if self.unsent.is_empty() && self.tls.write_tls(&mut alert).is_ok() {
            // SAFETY: the bytes outlive the call.
            unsafe { self.tcp.write(&[Span::of(&alert)]) };
        }
    }
}
