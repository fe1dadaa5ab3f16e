//! Connections of the fabric as carriers: their messages are the pieces of a stream.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use farlane_fabric::{self as far, ConnectionId, Domain, Event, Events, Info, ListenerId, Poller};

use crate::pipe::PipeId;
use crate::{Failure, Result};

/// The longest piece, and the credit for them. What has come is held here until the pipe reads it,
/// as a kernel holds a socket's.
const PIECE: usize = 128 << 10;
const CREDIT: (u32, u64) = (1024, 512 << 10);

pub(crate) struct Fabric {
    poller: Poller,
    domain: Domain,
    events: Events,
    lines: HashMap<ConnectionId, Line>,
    /// Whether it is polled on every look, and was used since the last sweep.
    pub is_active: bool,
    used: bool,
}

#[derive(Default)]
struct Line {
    pipe: Option<PipeId>,
    arrived: VecDeque<far::Message>,
    /// How much of the first of them has been read.
    read: usize,
    is_paused: bool,
    is_full: bool,
    is_closing: bool,
    end: Option<Failure>,
}

/// What a poll has found.
pub(crate) enum News {
    /// It needs [`Fabric::assign`] or [`Fabric::abort`].
    Accepted(ListenerId, ConnectionId, Arc<Info>),
    Connected(PipeId, ConnectionId, Arc<Info>),
    /// Something has come for the pipe, or there is room.
    Stirred(PipeId),
    Ended(PipeId, ConnectionId, Failure),
}

fn options() -> far::Options {
    far::Options::new().credit(CREDIT.0, CREDIT.1).max_message(PIECE).timeout(Duration::ZERO)
}

impl Fabric {
    pub fn new() -> Result<Self> {
        let (poller, domain, lines) = (Poller::new()?, Domain::new()?, HashMap::new());
        Ok(Self { poller, domain, events: Events::new(), lines, is_active: true, used: true })
    }

    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.poller.descriptor()?)
    }

    /// Any call on the poller undoes what parking has arranged.
    fn poller(&mut self) -> &mut Poller {
        self.is_active = true;
        &mut self.poller
    }

    pub fn listen(&mut self, address: &str) -> Result<(ListenerId, far::Address)> {
        let domain = self.domain.clone();
        Ok(self.poller().listen(&domain, address, &options())?)
    }

    pub fn unlisten(&mut self, listener: ListenerId) {
        self.poller().unlisten(listener);
    }

    /// Makes one attempt.
    pub fn connect(&mut self, address: &str, pipe: PipeId) -> Result<ConnectionId> {
        let domain = self.domain.clone();
        let id = self.poller().connect(&domain, address, &options())?;
        Ok(self.assign(id, pipe))
    }

    /// Shakes hands over a TCP socket whose peer is known, as the end that `connected` or the other.
    pub fn join(&mut self, socket: OwnedFd, connected: bool, pipe: PipeId) -> Result<ConnectionId> {
        let shake = if connected { Poller::connect_over } else { Poller::accept_over };
        let domain = self.domain.clone();
        let id = shake(self.poller(), &domain, socket, &options())?;
        Ok(self.assign(id, pipe))
    }

    pub fn assign(&mut self, id: ConnectionId, pipe: PipeId) -> ConnectionId {
        self.lines.entry(id).or_default().pipe = Some(pipe);
        id
    }

    pub fn abort(&mut self, id: ConnectionId) {
        self.lines.remove(&id);
        self.poller().abort(id);
    }

    /// Finishes sending. A read then finds the end.
    pub fn close(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self.line(id).is_closing, true) {
            self.poller().close(id);
        }
    }

    fn line(&mut self, id: ConnectionId) -> &mut Line {
        self.lines.get_mut(&id).expect("a carrier keeps its line until it is aborted")
    }

    /// Looks for events, which [`next`](Self::next) then gives.
    pub fn poll(&mut self) {
        // It fails only after a fork, which every call on the socket has ruled out.
        let _ = self.poller.poll(&mut self.events, Some(Duration::ZERO));
        self.used |= !self.events.is_empty();
    }

    pub fn next(&mut self) -> Option<News> {
        loop {
            if let Some(news) = self.events.next().map(|event| self.digest(event))? {
                return Some(news);
            }
        }
    }

    fn digest(&mut self, event: Event) -> Option<News> {
        match event {
            Event::Connected { connection, listener: Some(listener), info, .. } => {
                Some(News::Accepted(listener, connection, info))
            }
            Event::Connected { connection, info, .. } => {
                Some(News::Connected(self.lines.get(&connection)?.pipe?, connection, info))
            }
            Event::Message { connection, message } => {
                let line = self.lines.get_mut(&connection)?;
                line.arrived.extend(Some(message).filter(|piece| !piece.is_empty()));
                // Taking a piece gave its sender the credit back, so only a pause holds it up.
                if line.arrived.len() > 1 && !std::mem::replace(&mut line.is_paused, true) {
                    self.poller.pause(connection, true);
                }
                line.pipe.map(News::Stirred)
            }
            Event::Ready { connection } => {
                let line = self.lines.get_mut(&connection)?;
                line.is_full = false;
                line.pipe.map(News::Stirred)
            }
            Event::Closed { connection, reason } => {
                let line = self.lines.get_mut(&connection)?;
                let failure = match reason {
                    far::Error::Unreachable(_) => Failure::Lost(libc::ECONNREFUSED),
                    reason => reason.into(),
                };
                Some(News::Ended(line.pipe?, connection, line.end.insert(failure).clone()))
            }
            _ => None,
        }
    }

    pub(super) fn read(
        &mut self,
        id: ConnectionId,
        target: &mut Vec<u8>,
        most: usize,
    ) -> Result<(), Failure> {
        let (line, mut room) = (self.line(id), most.min(target.capacity() - target.len()));
        if line.arrived.is_empty() {
            return line.end.clone().map_or(Ok(()), Err);
        }
        while let Some(piece) = line.arrived.front().filter(|_| room > 0) {
            let count = room.min(piece.len() - line.read);
            target.extend_from_slice(&piece[line.read..][..count]);
            (line.read, room) = (line.read + count, room - count);
            if line.read == piece.len() {
                line.arrived.pop_front();
                line.read = 0;
            }
        }
        if line.arrived.is_empty() && std::mem::take(&mut line.is_paused) {
            self.poller().pause(id, false);
        }
        Ok(())
    }

    pub(super) fn write(&mut self, id: ConnectionId, bytes: &[u8]) -> usize {
        let mut written = 0;
        for piece in bytes.chunks(PIECE) {
            if self.line(id).is_full || self.poller().send(id, piece).is_err() {
                self.line(id).is_full = true;
                break;
            }
            (written, self.used) = (written + piece.len(), true);
        }
        written
    }

    /// Whether a read would get anywhere, and whether a write might.
    pub(super) fn readiness(&self, id: ConnectionId) -> (bool, bool) {
        let line = &self.lines[&id];
        (!line.arrived.is_empty() || line.end.is_some(), !line.is_full)
    }

    pub fn park(&mut self, all: bool) {
        if self.is_active && (!std::mem::take(&mut self.used) || all) {
            self.is_active = self.poller.arm() != Ok(true);
        }
    }
}
