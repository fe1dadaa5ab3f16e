//! The shm lane: a ring each way in one memory file, and a Unix socket beside them.

#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod bare;
mod control;
mod layout;
mod ring;
mod sharing;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

pub use bare::Ring;
use control::Control;
use layout::{Direction, FILE_BYTES, Half};
use ring::{Consumer, Producer, Word, Words};
use rustix::event::epoll::EventFlags;
pub use sharing::LOAN_FROM;
pub(crate) use sharing::Sharing;

use super::{Capabilities, Link};
use crate::Result;
use crate::memory::{Mapping, MemoryFile, Pages, Span};
use crate::sys::fork::PrivateFd;

/// A long stream is cut into records of this size, so that both ends copy at once.
const RECORD: usize = (16 << 10) - ring::STAMP;

/// How far ahead a stream claims the ring for writing: in frames, and at most in lines.
const CLAIM_AHEAD: u64 = 12;
const FURTHEST_CLAIM: u64 = 64;

/// From this size the C library copies with instructions that write whole lines without fetching them.
const WHOLE_LINES: usize = 2 << 10;

/// A connection's memory file, before it has a peer.
pub(crate) struct Rings {
    mapping: Mapping,
    /// The ring that this end writes, and the one that it reads.
    directions: [Direction; 2],
}

impl Rings {
    /// For the end that connects, with the file to send.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let MemoryFile { file, mapping } =
            MemoryFile::new("farlane-rings", FILE_BYTES, Pages::default(), true)?;
        Ok((
            Self { mapping, directions: [Direction::FromConnector, Direction::FromListener] },
            file,
        ))
    }

    /// For the end that listens.
    pub fn join(file: BorrowedFd) -> Result<Self> {
        let mapping = Mapping::of_peer(file, FILE_BYTES, true)?;
        Ok(Self { mapping, directions: [Direction::FromListener, Direction::FromConnector] })
    }
}

pub(crate) struct Shm {
    outgoing: Half,
    producer: Producer,
    incoming: Half,
    consumer: Consumer,
    uncommitted: bool,
    /// Frames written since anything was read.
    streak: usize,
    woke_peer: bool,
    pub(super) sharing: Sharing,
}

impl Shm {
    pub fn new(socket: PrivateFd, Rings { mapping, directions }: Rings) -> Self {
        // SAFETY: `sharing` keeps the mapping for as long as the halves beside it live.
        let [outgoing, incoming] =
            directions.map(|direction| unsafe { Half::new(&mapping, direction) });
        Self {
            outgoing,
            producer: Producer::default(),
            incoming,
            consumer: Consumer::default(),
            uncommitted: false,
            streak: 0,
            woke_peer: false,
            sharing: Sharing::new(Control::new(socket), Arc::new(mapping), directions),
        }
    }

    /// Writes a whole frame as one record, if there is room.
    ///
    /// # Safety
    /// `body` is mapped.
    #[inline(always)]
    pub unsafe fn write_frame(&mut self, head: &[u8], body: Span) -> bool {
        let len = head.len() + body.len();
        let place = self.producer.reserve(&self.outgoing, len);
        if place.len < len {
            return false;
        }
        let record = self.outgoing.bytes(place);
        // SAFETY: the record is reserved for this end, and the caller vouches for the body. The
        // first line is written last, since the peer's polling takes it away again each time.
        unsafe {
            record.skip(head.len()).copy_from(body);
            record.take(head.len()).copy_from(Span::of(head));
        }
        self.producer.publish(&self.outgoing, len);
        // The fence in `commit` waits for the line to come from the reader's cache, unless it was
        // asked for early. In a conversation that would only make the reader fetch it back.
        self.streak += 1;
        if self.streak > 2 && len < WHOLE_LINES {
            let lines = ring::lines_for(len);
            let first = (CLAIM_AHEAD * lines).min(FURTHEST_CLAIM);
            for line in (first..first + lines).map_while(|it| self.producer.free_line::<Half>(it)) {
                self.outgoing.claim(line);
            }
        }
        self.uncommitted = true;
        true
    }

    /// Wakes the peer, if it is asleep and something was written.
    #[inline]
    pub fn commit(&mut self) {
        if std::mem::take(&mut self.uncommitted) && self.outgoing.take(Word::WantsData) {
            self.sharing.control.wake_peer();
            self.woke_peer = true;
        }
    }

    /// Whether `commit` has woken the peer since this was last asked.
    pub fn woke_peer(&mut self) -> bool {
        std::mem::take(&mut self.woke_peer)
    }
}

impl Link for Shm {
    fn capabilities(&self) -> Capabilities {
        Capabilities { direct_transfers: true, direct_atomics: true, shared_buffers: true }
    }

    fn watch(&self, watch: &mut dyn FnMut(BorrowedFd, EventFlags) -> Result<()>) -> Result<()> {
        watch(self.sharing.control.socket(), EventFlags::IN | EventFlags::RDHUP)
    }

    fn signal(&mut self, events: EventFlags) {
        self.sharing.control.drain(events != EventFlags::IN);
    }

    unsafe fn write(&mut self, spans: &[Span]) -> usize {
        let total: usize = spans.iter().map(|span| span.len()).sum();
        let (mut spans, mut source, mut written) = (spans.iter(), Span::EMPTY, 0);
        while written < total {
            let place = self.producer.reserve(&self.outgoing, RECORD.min(total - written));
            if place.len == 0 {
                break;
            }
            // SAFETY: the record is reserved for this end, and the caller vouches for the spans.
            unsafe { self.outgoing.bytes(place).fill_from(&mut source, &mut spans) };
            self.producer.publish(&self.outgoing, place.len);
            self.uncommitted = true;
            written += place.len;
        }
        written
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Span> {
        let unread = self.consumer.peek(&self.incoming)?;
        match &self.sharing.control.ended {
            _ if unread.len > 0 => Ok(self.incoming.bytes(unread)),
            None => Ok(Span::EMPTY),
            Some(error) => Err(error.clone()),
        }
    }

    #[inline(always)]
    fn consume(&mut self, count: usize) {
        self.streak = 0;
        if self.consumer.consume(&self.incoming, count) {
            self.sharing.control.wake_peer();
            self.woke_peer = true;
        }
    }

    fn park(&mut self, wants_room: bool) -> bool {
        self.sharing.control.ended.is_none()
            && self.consumer.park(&self.incoming)
            && (!wants_room || self.producer.park(&self.outgoing))
    }

    fn unpark(&mut self) {
        self.incoming.lower(Word::WantsData);
        self.outgoing.lower(Word::WantsRoom);
    }
}
