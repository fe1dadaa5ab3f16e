//! The fabric's shm lane as a carrier, with the loans that go each way on it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::parts::Ring;

use crate::limits::{HELD_LOANS, LOAN_FROM, PEER_LOANS};
use crate::pipe::Outbox;
use crate::queue::{Piece, Queue};
use crate::wire::frame::{Header, Whereabouts};
use crate::{Failure, Message, Origin};

/// Of a longer record only this much is read at first. It is mostly one large part, whose body can
/// then go straight to its own buffer.
const GLIMPSE: usize = 256;

/// From this size a part's copies cost more than all else that is done for it.
pub(crate) const COSTLY_FROM: usize = 2 << 10;

/// How long a send waits for the reader to make room, and how many then do not if it has made none.
const PATIENCE: Duration = Duration::from_micros(3);
const REST: u32 = 64;

pub(crate) struct Shm {
    pub ring: Ring,
    /// The last read ended inside a record, and not with a costly part, which others like it may follow.
    is_mid_run: bool,
    rests: u32,
    /// This end's buffers that the peer has or will have, by slot.
    seats: Vec<Option<Seat>>,
    /// What is to be said of the large body at the front of the outbox, and whether it has been.
    announcement: Option<(Whereabouts, bool)>,
    /// Shared with each loan from the peer.
    tally: Arc<()>,
    /// The peer's slots that are mapped writably here, one bit each.
    writable: u64,
}

struct Seat {
    start: usize,
    size: usize,
    /// Kept until the peer has been sent it.
    file: Option<Arc<OwnedFd>>,
    is_exclusive: bool,
    /// A part has been built in it for this peer, and not lent yet.
    is_reserved: bool,
}

impl Shm {
    pub fn new(ring: Ring) -> Self {
        let (seats, tally) = (Vec::new(), Arc::default());
        Self { ring, is_mid_run: false, rests: 0, seats, announcement: None, tally, writable: 0 }
    }

    /// It stops after a record that may end with a loan, so that the socket can weigh each against its
    /// limit.
    #[inline(always)]
    pub(super) fn read(&mut self, target: &mut Vec<u8>, most: usize) -> Result<(), Failure> {
        let (start, end) = (target.len(), target.len().saturating_add(most).min(target.capacity()));
        loop {
            let is_first = target.len() == start;
            let available = match self.ring.available() {
                Err(error) if is_first => return Err(error.into()),
                Ok(available @ 1..) => available,
                _ => return Ok(()),
            };
            // A target that has bytes already is such a body.
            let wanted =
                if self.is_mid_run || start > 0 { available } else { available.min(GLIMPSE) };
            let count = wanted.min(end - target.len());
            self.ring.read(target, count);
            self.is_mid_run = count < available && (start == 0 || target.len() < COSTLY_FROM);
            let may_lend = available == 1
                || matches!(target[start..].last_chunk(), Some([2 | 3, 0, 0, 0, 0, _, _, _, _, _]));
            if count < available || may_lend || target.len() == end {
                return Ok(());
            }
        }
    }

    /// Writes a whole message at once, if it can: the parts in `draft`, and then `last`.
    pub fn write_message(&mut self, draft: &mut Queue, last: &[u8]) -> bool {
        let is_written = draft.with_header(Header { flags: 0, len: last.len() }, |head| {
            if last.len() < LOAN_FROM {
                return self.ring.write_whole(head, last);
            }
            // A loan that is made and not told of would be made again by `flush`, and fail.
            let place = self.ring.has_room(head.len() + 1).then(|| self.lend(last));
            place.is_some_and(|it| {
                it != Whereabouts::Here && self.ring.write_whole(head, &[it.to_byte()])
            })
        });
        self.ring.commit();
        is_written
    }

    /// Waits a moment for a reader that is draining the ring. True if `len` more bytes can then go
    /// straight in. Otherwise the outbox has shrunk by twice that, or the reader is slow.
    ///
    /// A writer that ran ahead through the outbox would copy everything twice, out of cold memory, for
    /// as long as the stream lasted.
    pub fn make_room(&mut self, outbox: &mut Outbox, len: usize) -> bool {
        if self.rests > 0 {
            self.rests -= 1;
            return false;
        }
        let (start, enough) = (Instant::now(), outbox.queue.size().saturating_sub(2 * len));
        while start.elapsed() < PATIENCE {
            self.flush(outbox);
            match outbox.is_empty() {
                true if self.ring.has_room(len) => return true,
                false if outbox.queue.size() <= enough => return false,
                _ => std::hint::spin_loop(),
            }
        }
        self.rests = REST;
        false
    }

    /// As [`write_message`](Self::write_message), for one short part.
    #[inline(always)]
    pub fn write_short(&mut self, len: u8, bytes: &[u8]) -> bool {
        let is_written = self.ring.write_whole(&[0, len], bytes);
        self.ring.commit();
        is_written
    }

    /// True if the ring took anything.
    pub(super) fn flush(&mut self, outbox: &mut Outbox) -> bool {
        let mut wrote = false;
        while let Some(count) = { outbox.unwritten().next().and_then(|piece| self.write(piece)) } {
            outbox.advance(count);
            wrote = true;
        }
        self.ring.commit();
        wrote
    }

    /// How much of a piece is dealt with, unless there is no room.
    fn write(&mut self, Piece { bytes, is_body }: Piece) -> Option<usize> {
        if is_body && bytes.len() >= LOAN_FROM {
            let (place, is_said) =
                self.announcement.take().unwrap_or_else(|| (self.lend(bytes), false));
            let is_said = is_said || self.ring.write(&[place.to_byte()]) == 1;
            if is_said && place != Whereabouts::Here {
                return Some(bytes.len());
            }
            self.announcement = Some((place, is_said));
            is_said.then_some(())?;
        }
        let count = Some(self.ring.write(bytes)).filter(|&count| count > 0)?;
        self.announcement = None;
        Some(count)
    }

    fn lend(&mut self, body: &[u8]) -> Whereabouts {
        let is_it = |seat: &&mut Seat| seat.is_reserved && seat.start == body.as_ptr().addr();
        let mut seats = (0..).zip(&mut self.seats);
        match seats.find_map(|(slot, seat)| Some((slot, seat.as_mut().filter(is_it)?))) {
            Some((slot, seat)) if self.ring.lend(slot, seat.file.as_ref().map(|it| it.as_fd())) => {
                seat.is_reserved = false;
                Whereabouts::Lent {
                    slot,
                    fresh: seat.file.take().is_some(),
                    writable: seat.is_exclusive,
                }
            }
            _ => Whereabouts::Here,
        }
    }

    pub fn has_seat(&self) -> bool {
        let taken = || self.seats.iter().flatten();
        taken().count() < PEER_LOANS.0
            && taken().map(|seat| seat.size).sum::<usize>() < PEER_LOANS.1
    }

    /// Gives a new buffer a slot, and reserves it.
    pub fn seat(&mut self, memory: &[u8], file: Arc<OwnedFd>, is_exclusive: bool) -> u8 {
        let slot = self.seats.iter().position(Option::is_none).unwrap_or(self.seats.len());
        self.seats.resize_with(self.seats.len().max(slot + 1), || None);
        let (start, size, file) = (memory.as_ptr().addr(), memory.len(), Some(file));
        self.seats[slot] = Some(Seat { start, size, file, is_exclusive, is_reserved: true });
        slot as u8
    }

    pub fn reserve(&mut self, slot: u8) {
        self.seats[usize::from(slot)].as_mut().expect("it is seated").is_reserved = true;
    }

    pub fn unseat(&mut self, slot: u8) {
        self.seats[usize::from(slot)] = None;
    }

    /// Whether the peer has a loan that it has not given back.
    pub fn has_loans_out(&self) -> bool {
        (0..self.seats.len()).any(|slot| self.ring.is_lent(slot as u8))
    }

    /// A part that the peer has lent. Past the budget it is a copy, so the peer never runs short.
    pub fn borrow(
        &mut self,
        (slot, fresh, writable): (u8, bool, bool),
        len: usize,
        origin: Option<&Arc<Origin>>,
    ) -> Result<Message, Failure> {
        let bytes = self.ring.borrow(slot, fresh, len, writable)?;
        if fresh {
            self.writable = self.writable & !(1 << slot) | u64::from(writable) << slot;
        }
        Ok(match Arc::strong_count(&self.tally) {
            ..=HELD_LOANS => {
                Message::borrowed(bytes, &self.tally, self.writable >> slot & 1 == 1, origin)
            }
            _ => Message::copy_of(&bytes, origin),
        })
    }
}
