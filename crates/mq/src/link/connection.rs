//! One connection to a peer in another process, from its first byte to its last.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Instant;

use farlane_fabric::Lane;
use farlane_fabric::parts::Meeting;

use super::{Carrier, End, Fabric, Shm, Stream};
use crate::Origin;
use crate::pipe::{Outbox, PipeId};
use crate::zmtp::{Handshake, Heart};

pub(crate) struct Connection {
    /// Where the messages go once they have moved.
    pub lane: Option<Stream>,
    /// What the connection began on. After a move it keeps the heartbeats, which no full queue
    /// can then hold up.
    pub control: Stream,
    /// What is needed until it is open.
    pub setup: Option<Box<Setup>>,
    pub heart: Heart,
    /// The peer is older than ZMTP 3.1.
    pub is_3_0: bool,
    /// The control stream of a connection that has moved may have something to read, or has ended.
    pub has_control_news: bool,
    pub has_lost_control: bool,
    /// How often the program had waited before the last write, and when that write was.
    pub last_write: Option<(u64, Instant)>,
}

/// One of a connection's streams. The two are the same unless it has moved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Control,
    Data,
}

pub(crate) struct Setup {
    pub stage: Stage,
    pub handshake: Handshake,
    /// This end connected, and the other bound.
    pub is_dialled: bool,
    /// It is no peer, but the second connection by which that pipe moves to RDMA.
    pub joins: Option<PipeId>,
    pub origin: Origin,
}

pub(crate) enum Stage {
    /// The carrier is not up yet.
    Connecting,
    /// It is up as far as a SOCKS proxy, which has said this much.
    Tunnel(Vec<u8>),
    /// With as much of the peer's as has come.
    Greeting(Vec<u8>),
    Commands,
    /// With the way to the ZAP handler.
    Approval(End),
    Moving(Moving),
}

pub(crate) struct Moving {
    pub lane: Lane,
    /// At the end that bound, while it waits for a guest on shm.
    pub meeting: Option<Meeting>,
    /// The new carrier, and whether it is up at this end and at the other.
    pub carrier: Option<Carrier>,
    pub is_up: bool,
    pub is_met: bool,
}

impl Connection {
    pub fn new(carrier: Carrier, setup: Setup) -> Self {
        Self {
            lane: None,
            control: Stream::new(carrier),
            setup: Some(Box::new(setup)),
            heart: Heart::default(),
            is_3_0: false,
            has_control_news: false,
            has_lost_control: false,
            last_write: None,
        }
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.setup.is_none()
    }

    /// For a connection that is known not to be open.
    pub fn setup(&mut self) -> &mut Setup {
        self.setup.as_mut().expect("it is not open yet")
    }

    pub fn moving(&mut self) -> Option<&mut Moving> {
        if let Stage::Moving(moving) = &mut self.setup.as_mut()?.stage {
            Some(moving)
        } else {
            None
        }
    }

    pub fn is_host_of_move(&self) -> bool {
        self.setup.as_ref().is_some_and(|it| !it.is_dialled && matches!(it.stage, Stage::Moving(_)))
    }

    #[inline(always)]
    pub fn is_greeting(&self) -> bool {
        self.setup.as_ref().is_some_and(|setup| matches!(setup.stage, Stage::Greeting(_)))
    }

    #[inline(always)]
    pub fn carries_messages(&self, side: Side) -> bool {
        self.is_open() && (side == Side::Data || self.lane.is_none())
    }

    /// Notes that the first stream may have something to read, or room.
    pub fn note_control_news(&mut self) {
        self.has_control_news = self.lane.is_some() && !self.has_lost_control;
    }

    /// The stream that the messages take.
    #[inline(always)]
    pub fn data(&mut self) -> &mut Stream {
        self.lane.as_mut().unwrap_or(&mut self.control)
    }

    #[inline(always)]
    pub fn stream(&mut self, side: Side) -> &mut Stream {
        if side == Side::Data { self.data() } else { &mut self.control }
    }

    #[inline(always)]
    pub fn ring(&mut self) -> Option<&mut Shm> {
        if let Carrier::Shm(shm) = &mut self.lane.as_mut()?.carrier { Some(shm) } else { None }
    }

    /// Whether a turn would certainly find nothing to do on it, short of writing the outbox.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        !self.has_control_news
            && !self.has_lost_control
            && self.ring().is_some_and(|shm| matches!(shm.ring.available(), Ok(0)))
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        self.control.carrier.kernel().map(|socket| socket.as_fd().as_raw_fd())
    }

    /// Whether bytes wait that are not in the pipe's outbox.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.control.has_backlog()
    }

    /// Writes what its carriers will take. True if they took anything.
    pub fn flush(&mut self, outbox: &mut Outbox, mut fabric: Option<&mut Fabric>) -> bool {
        let wrote = self.has_backlog() && self.control.flush_ahead(fabric.as_deref_mut());
        (self.is_open() && self.data().flush(outbox, fabric)) || wrote
    }

    pub(super) fn park(&mut self, reads: bool, writes: bool, fabric: Option<&Fabric>) -> bool {
        let (writes, has_backlog) = (writes && self.is_open(), self.has_backlog());
        let Some(lane) = &mut self.lane else {
            let waits =
                matches!(&self.setup, Some(setup) if matches!(setup.stage, Stage::Approval(_)));
            return self.control.carrier.park(reads && !waits, writes || has_backlog, fabric);
        };
        lane.carrier.park(reads, writes, fabric) && !self.has_control_news
    }
}
