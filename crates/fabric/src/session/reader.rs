//! Cuts the incoming stream into frames, and lands each payload where it belongs.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::Session;
use super::credit::Amount;
use super::device::Fetch;
use super::express::whole_message;
use super::mailbox::{QUOTA, push_copy};
use super::serving::total_of;
use crate::memory::{Gather, Span};
use crate::region::Grant;
use crate::wire::frame::{Frame, HEADER, head_len};
use crate::{Buffer, Error, Event, Result};

/// The payload that one connection lands in one turn, so that a large transfer delays the
/// other connections by little.
const TURN_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Reader {
    /// A private copy of as much of a head as has arrived.
    head: Vec<u8>,
    landing: Option<Landing>,
    /// Where the rest of the payload goes. Empty between payloads.
    pub targets: Gather,
}

impl Reader {
    #[inline]
    pub fn is_between_frames(&self) -> bool {
        self.head.is_empty() && self.landing.is_none()
    }
}

/// What a payload is for.
enum Landing {
    Message(Buffer),
    /// A message that is not in the stream, but must keep its place in it.
    Fetch(Fetch),
    /// The answer to the oldest request, whose operation holds the targets.
    Data,
    Write(Arc<Grant>),
    /// A write of one word, which is gathered first so that nobody sees half of it.
    Word(Arc<Grant>, Span, Buffer),
    /// A write that is refused, with the bytes that are still to be thrown away.
    Refused(Error, usize),
}

impl Session {
    /// Takes in up to a quota of frames. True if any byte came.
    #[inline]
    pub(super) fn receive(&mut self) -> Result<bool> {
        let mut bytes = 0;
        // Messages that wait must drain, or all later ones would take the way through the mailbox.
        for _ in 0..if self.mailbox.has_arrivals() { QUOTA / 8 } else { QUOTA } {
            let step = match self.reader.landing {
                None => self.read_head()?,
                Some(_) => self.land()?,
            };
            bytes += step;
            if step == 0 || bytes >= TURN_BYTES {
                break;
            }
        }
        Ok(bytes > 0)
    }

    #[inline]
    fn read_head(&mut self) -> Result<usize> {
        let arrived = match &self.reader.head[..] {
            [] => self.link.peek()?,
            head => self.link.peek_for(head_len(head)? - head.len())?,
        };
        if arrived.is_empty() {
            return Ok(0);
        }
        if self.reader.head.is_empty()
            // SAFETY: `peek` vouches for the bytes.
            && let Some(payload) = unsafe { whole_message(arrived) }
        {
            self.admit(payload.len())?;
            // SAFETY: likewise.
            unsafe { push_copy(&mut self.mailbox.arrivals, self.mailbox.connection, payload) }?;
            self.link.consume(HEADER + payload.len());
            return Ok(HEADER + payload.len());
        }
        self.collect_head(arrived)
    }

    #[inline(never)]
    fn collect_head(&mut self, arrived: Span) -> Result<usize> {
        let mut head = std::mem::take(&mut self.reader.head);
        let mut used = 0;
        while used < arrived.len() && head.len() < head_len(&head)? {
            let (have, part) = (head.len(), arrived.skip(used).take(head_len(&head)? - head.len()));
            head.resize(have + part.len(), 0);
            // SAFETY: `peek` vouches for the source.
            unsafe { Span::of_mut(&mut head[have..]).copy_from(part) };
            used += part.len();
        }
        self.link.consume(used);
        if head.len() == head_len(&head)? {
            self.handle(Frame::parse(&head)?)?;
            head.clear();
        }
        self.reader.head = head;
        Ok(used)
    }

    fn handle(&mut self, frame: Frame) -> Result<()> {
        const NOT_SHARED: Error = Error::Protocol("a loan on a lane that shares no memory");
        match frame {
            Frame::Message { len } => {
                self.admit(len as usize)?;
                let buffer = Buffer::recycled(len as usize)?;
                self.reader.targets.push(buffer.span());
                self.expect(Landing::Message(buffer))
            }
            Frame::Notify { .. } if self.scope.read_only => {
                Err(Error::Protocol("a notification from a peer that may only read"))
            }
            Frame::Notify { value } => {
                let event = Event::Notified { connection: self.mailbox.connection, value };
                self.admit(0).map(|()| self.mailbox.arrivals.push_back(event))
            }
            Frame::Loan { slot, fresh, len } => {
                self.admit(len as usize)?;
                let message = self.link.sharing().ok_or(NOT_SHARED)?.borrow(
                    slot,
                    fresh,
                    len as usize,
                    false,
                )?;
                self.arrive(message);
                Ok(())
            }
            Frame::Forget { slot } => self.link.sharing().ok_or(NOT_SHARED)?.forget(slot),
            Frame::Fetch { len, from } => {
                self.admit(len as usize)?;
                let mut fetch = self.start_fetch(len as usize, from)?;
                // The turn may end here, and then only the device's answer brings the next.
                self.go_on_fetching(&mut fetch);
                self.reader.landing = Some(Landing::Fetch(fetch));
                Ok(())
            }
            Frame::Fetched => self.fetched(),
            Frame::Release { key } => self.released(key),
            Frame::Credit { messages, bytes } => {
                self.sending.refund(Amount { messages, bytes }).map(|()| self.tell_if_ready())
            }
            Frame::Heartbeat => Ok(()),
            Frame::Bye => Err(Error::Closed),
            Frame::Expelled => Err(Error::expelled()),

            Frame::Import { key, issuer } => {
                let reply = self.serve_import(key, issuer);
                self.reply(reply)
            }
            Frame::Read { key, ranges } => {
                total_of(ranges)?;
                let reply = self.serve_read(key, ranges);
                self.reply(reply)
            }
            Frame::Write { key, ranges } => {
                let total = total_of(ranges)?;
                self.owed.bytes += total;
                let placed = self.place_write(key, ranges);
                let landing = match (placed, self.reader.targets.spans()) {
                    (Ok(grant), &[word]) if total == size_of::<u64>() => {
                        let buffer = Buffer::recycled(total)?;
                        self.reader.targets.clear();
                        self.reader.targets.push(buffer.span());
                        Landing::Word(grant, word, buffer)
                    }
                    (Ok(grant), _) => Landing::Write(grant),
                    (Err(error), _) => Landing::Refused(error, total),
                };
                self.expect(landing)
            }
            Frame::Atomic { key, address, atomic } => {
                let reply = self.serve_atomic(key, address, atomic);
                self.reply(reply)
            }
            Frame::Flush => self.reply(Ok(Frame::Done)),

            Frame::Data { len } => {
                self.place_data(len as usize).and_then(|()| self.expect(Landing::Data))
            }
            Frame::Done | Frame::Refused(_) | Frame::Value(_) | Frame::Imported { .. } => {
                self.answered(frame)
            }
        }
    }

    /// Waits for the rest of a payload, or finishes with it if there is no more.
    fn expect(&mut self, landing: Landing) -> Result<()> {
        if self.reader.targets.remaining() > 0 || matches!(landing, Landing::Refused(_, 1..)) {
            self.reader.landing = Some(landing);
            return Ok(());
        }
        self.reader.targets.clear();
        match landing {
            Landing::Message(buffer) => self.arrive(buffer.into()),
            Landing::Fetch(fetch) => {
                self.arrive(fetch.buffer.into());
                self.outbox.frame(Frame::Fetched);
            }
            Landing::Data => {}
            Landing::Write(_) => self.answer_write()?,
            Landing::Word(grant, word, buffer) => {
                let landed = grant.enter().and_then(|entered| {
                    entered.prepare(word, true)?;
                    // It may be a flag for what was written before.
                    fence(Ordering::Release);
                    // SAFETY: the key allows the write, and stays valid while it is entered.
                    unsafe { word.copy_from(buffer.span()) };
                    Ok(())
                });
                match landed {
                    Ok(()) => self.answer_write()?,
                    Err(error) => self.reply(Err(error))?,
                }
            }
            Landing::Refused(error, _) => self.reply(Err(error))?,
        }
        Ok(())
    }

    /// Takes in some of the current payload, and says how much.
    #[inline(never)]
    fn land(&mut self) -> Result<usize> {
        let Some(mut landing) = self.reader.landing.take() else { return Ok(0) };
        let targets = &mut self.reader.targets;
        let count = match &mut landing {
            Landing::Fetch(fetch) => {
                if !self.go_on_fetching(fetch) {
                    self.reader.landing = Some(landing);
                    return self.link.rdma().map_or(Ok(()), |rdma| rdma.check_alive()).map(|()| 0);
                }
                fetch.buffer.len().max(1)
            }
            Landing::Message(_) | Landing::Word(..) | Landing::Data => {
                // SAFETY: the buffer, or the oldest operation, keeps the targets for this purpose.
                unsafe { self.link.read(targets) }?
            }
            Landing::Write(grant) => match grant.enter_to_write(targets) {
                // SAFETY: the key allows the write, and stays valid while it is entered.
                Ok(_entered) => unsafe { self.link.read(targets) }?,
                Err(error) => {
                    let left = targets.remaining();
                    targets.clear();
                    self.reader.landing = Some(Landing::Refused(error, left));
                    return self.land();
                }
            },
            Landing::Refused(_, left) => {
                let count = self.link.peek_for(*left)?.len().min(*left);
                self.link.consume(count);
                *left -= count;
                count
            }
        };
        self.expect(landing)?;
        Ok(count)
    }
}
