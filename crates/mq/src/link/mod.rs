//! What joins a pipe to its peer.
//!
//! Between processes that is a stream of ZMTP frames, whichever carrier it takes: a kernel's
//! socket, a shm ring, or a connection of the fabric. Within one it is a pair of queues.

mod connection;
mod fabric;
pub(crate) mod inproc;
pub(crate) mod kernel;
mod shm;
mod stream;

pub(crate) use connection::{Connection, Moving, Setup, Side, Stage};
pub(crate) use fabric::{Fabric, News};
pub(crate) use inproc::{End, Note};
pub(crate) use shm::{COSTLY_FROM, Shm};
pub(crate) use stream::{Carrier, Framing, Stream};

use crate::Origin;

pub(crate) enum Link {
    Down,
    Inproc(End),
    Stream(Box<Connection>),
}

impl Link {
    #[inline(always)]
    fn carrier(&self) -> Option<&Carrier> {
        let Self::Stream(connection) = self else { return None };
        Some(&connection.lane.as_ref().unwrap_or(&connection.control).carrier)
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.carrier(), Some(Carrier::Kernel(_)))
    }

    pub fn is_shm(&self) -> bool {
        matches!(self.carrier(), Some(Carrier::Shm(_)))
    }

    /// Whether a write costs so much that a burst is better gathered into one.
    #[inline(always)]
    pub fn gathers(&self) -> bool {
        !self.is_shm()
    }

    pub fn origin(&self) -> Option<&Origin> {
        let Self::Stream(connection) = self else { return None };
        connection.lane.as_ref().unwrap_or(&connection.control).decoder.origin.as_deref()
    }

    /// Whether it carries messages.
    pub fn is_open(&self) -> bool {
        match self {
            Self::Down => false,
            Self::Inproc(_) => true,
            Self::Stream(connection) => connection.is_open(),
        }
    }

    /// Whether it is open, and some of a frame has come.
    pub fn is_mid_message(&self) -> bool {
        matches!(self, Self::Stream(connection) if connection.is_open()
            && !connection.lane.as_ref().unwrap_or(&connection.control).decoder.is_between_frames())
    }

    /// Arranges to be told of what it `reads`, and of room if it `writes`. False if there is some
    /// of either now.
    pub fn park(&mut self, reads: bool, writes: bool, fabric: Option<&Fabric>) -> bool {
        match self {
            Self::Down => true,
            Self::Inproc(end) => end.park(),
            Self::Stream(connection) => connection.park(reads, writes, fabric),
        }
    }

    pub fn unpark(&mut self) {
        match self {
            Self::Down => {}
            Self::Inproc(end) => end.unpark(),
            Self::Stream(connection) => _ = connection.ring().map(|shm| shm.ring.unpark()),
        }
    }

    /// Whether a write has woken the peer since this was last asked.
    pub fn woke_peer(&mut self) -> bool {
        match self {
            Self::Down => false,
            Self::Inproc(end) => end.woke_peer(),
            Self::Stream(connection) => connection.ring().is_some_and(|shm| shm.ring.woke_peer()),
        }
    }

    pub fn trim(&mut self) {
        match self {
            Self::Down => {}
            Self::Inproc(end) => end.trim(),
            Self::Stream(connection) => connection.control.trim(),
        }
    }
}
