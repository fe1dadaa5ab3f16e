//! Frames on a carrier, as they are, or sealed, or with no headers at all.

use std::io::IoSlice;

use farlane_fabric::ConnectionId;

use super::kernel::Socket;
use super::{Fabric, Shm};
use crate::Failure;
use crate::limits::MAX_HANDSHAKE;
use crate::pipe::Outbox;
use crate::wire::command::Command;
use crate::wire::frame::{self, COMMAND};
use crate::zmtp::{Cipher, Decoder};

/// The most pieces in one system call, and the most calls in one flush, so that others get a turn.
const PIECES: usize = 64;
const WRITES: usize = 4;

/// How much is sealed ahead of what the carrier has taken.
const AHEAD: usize = 64 << 10;

const HAS_FABRIC: &str = "a connection of the fabric has its poller";

/// An ordered, reliable stream of bytes each way. No method blocks.
///
/// Only reading reports a failure, and only after every byte that came before it.
pub(crate) enum Carrier {
    Shm(Box<Shm>),
    Kernel(Socket),
    Fabric(ConnectionId),
}

impl Carrier {
    pub fn kernel(&self) -> Option<&Socket> {
        if let Self::Kernel(socket) = self { Some(socket) } else { None }
    }

    /// Whether a read may get anywhere.
    #[inline(always)]
    pub fn is_readable(&mut self, fabric: Option<&Fabric>) -> bool {
        match self {
            Self::Shm(shm) => !matches!(shm.ring.available(), Ok(0)),
            Self::Kernel(socket) => socket.is_readable,
            Self::Fabric(id) => fabric.expect(HAS_FABRIC).readiness(*id).0,
        }
    }

    /// Appends up to `most` bytes, as far as `target` has room without growing.
    #[inline(always)]
    pub fn read(
        &mut self,
        target: &mut Vec<u8>,
        most: usize,
        fabric: Option<&mut Fabric>,
    ) -> Result<(), Failure> {
        match self {
            Self::Shm(shm) => shm.read(target, most),
            Self::Kernel(socket) => socket.read(target, most),
            Self::Fabric(id) => fabric.expect(HAS_FABRIC).read(*id, target, most),
        }
    }

    /// Takes as many bytes as there is room for, and says how many.
    fn write(&mut self, pieces: &[IoSlice], fabric: Option<&mut Fabric>) -> usize {
        match self {
            Self::Shm(shm) => shm.ring.write(&pieces[0]),
            Self::Kernel(socket) => socket.write(pieces),
            Self::Fabric(id) => fabric.expect(HAS_FABRIC).write(*id, &pieces[0]),
        }
    }

    pub(super) fn park(&mut self, reads: bool, writes: bool, fabric: Option<&Fabric>) -> bool {
        let (is_readable, is_writable) = match self {
            Self::Shm(shm) => return shm.ring.park(reads, writes),
            Self::Kernel(socket) => (socket.is_readable, socket.is_writable),
            Self::Fabric(id) => fabric.expect(HAS_FABRIC).readiness(*id),
        };
        !(reads && is_readable || writes && is_writable)
    }
}

pub(crate) enum Framing {
    Plain,
    Curve(Box<Cipher>),
    /// A STREAM socket's: the bodies alone.
    Raw,
}

pub(crate) struct Stream {
    pub carrier: Carrier,
    pub decoder: Decoder,
    pub framing: Framing,
    /// Bytes that go before any in the outbox, and how many of them have gone.
    pub ahead: Vec<u8>,
    written: usize,
}

impl Stream {
    pub fn new(carrier: Carrier) -> Self {
        let mut decoder = Decoder::default();
        (decoder.max_part, decoder.max_command) = (MAX_HANDSHAKE, MAX_HANDSHAKE);
        decoder.has_loans = matches!(carrier, Carrier::Shm(_));
        Self { carrier, decoder, framing: Framing::Plain, ahead: Vec::new(), written: 0 }
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.ahead.is_empty()
    }

    /// Adds a command, on a stream that carries no messages now.
    pub fn say(&mut self, command: Command) {
        let mut body = Vec::new();
        command.put(&mut body);
        self.put(COMMAND, &body);
    }

    fn put(&mut self, flags: u8, body: &[u8]) {
        match &mut self.framing {
            Framing::Plain => frame::put(&mut self.ahead, flags, &[body]),
            Framing::Curve(cipher) => cipher.seal(&mut self.ahead, flags, body),
            Framing::Raw => self.ahead.extend_from_slice(body),
        }
    }

    /// True if the carrier took anything.
    pub fn flush_ahead(&mut self, fabric: Option<&mut Fabric>) -> bool {
        let count = self.carrier.write(&[IoSlice::new(&self.ahead[self.written..])], fabric);
        self.written += count;
        if self.written == self.ahead.len() {
            self.ahead.clear();
            self.written = 0;
        }
        count > 0
    }

    /// Likewise.
    pub fn flush(&mut self, outbox: &mut Outbox, mut fabric: Option<&mut Fabric>) -> bool {
        if let Carrier::Shm(shm) = &mut self.carrier {
            return shm.flush(outbox);
        }
        let mut writes = 0;
        while writes < WRITES && !outbox.is_empty() && !self.has_backlog() {
            let wrote = match self.framing {
                Framing::Plain => self.write_pieces(outbox, fabric.as_deref_mut()),
                _ => {
                    while !outbox.is_empty() && self.ahead.len() < AHEAD {
                        let (header, body) = outbox.queue.front();
                        self.put(header.flags, body.bytes);
                        outbox.advance(outbox.queue.front_size());
                    }
                    self.flush_ahead(fabric.as_deref_mut());
                    true
                }
            };
            if !wrote {
                break;
            }
            writes += 1;
        }
        writes > 0
    }

    fn write_pieces(&mut self, outbox: &mut Outbox, fabric: Option<&mut Fabric>) -> bool {
        let (mut pieces, mut count) = ([IoSlice::new(&[]); PIECES], 0);
        for (place, piece) in pieces.iter_mut().zip(outbox.unwritten()) {
            (*place, count) = (IoSlice::new(piece.bytes), count + 1);
        }
        let written = self.carrier.write(&pieces[..count], fabric);
        if written > 0 {
            outbox.advance(written);
        }
        written > 0
    }

    pub fn trim(&mut self) {
        if self.ahead.is_empty() {
            self.ahead = Vec::new();
        }
    }
}
