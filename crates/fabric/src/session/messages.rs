//! Sending messages and notifications, and accepting those that arrive.

use super::Session;
use super::credit::Amount;
use super::outbox::{COPY_UP_TO, Keeper};
use super::pending::{Job, Operation};
use crate::counters::Count;
use crate::memory::Span;
use crate::wire::frame::Frame;
use crate::{Buffer, Error, Event, Message, Rejected, Result};

/// More than requests, replies and the most credit that can be owed add up to.
const OTHER_BACKLOG: usize = 32 << 20;

impl Session {
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.sending.has_room()
    }

    /// Refuses a message that the connection cannot take now.
    #[inline]
    pub(super) fn check_credit(&mut self, len: usize) -> Result<()> {
        self.check_open()?;
        let checked = self.sending.check(len);
        if let Err(Error::Full) = checked {
            self.counters.add(Count::Stalls, u64::from(!self.awaits_credit));
            self.awaits_credit = true;
        }
        checked
    }

    #[inline]
    pub(super) fn charge(&mut self, len: usize) {
        self.sending.charge(len);
        self.counters.add(Count::MessagesSent, 1);
        self.counters.add(Count::BytesSent, len as u64);
    }

    /// Sends a copy of `bytes`.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_credit(bytes.len())?;
        if !self.send_small(bytes, false) {
            self.send_large(bytes)?;
            self.charge(bytes.len());
        }
        Ok(())
    }

    fn send_large(&mut self, bytes: &[u8]) -> Result<()> {
        let shared = self.link.buffer(bytes.len());
        let direct = shared.is_none() && self.pending.all_started();
        // Had before anything is written, so that a lack of memory cannot leave half a message.
        let mut buffer = shared.map_or_else(|| Buffer::recycled(bytes.len()), Ok)?;
        if direct {
            self.unconfirmed = true;
            self.outbox.frame(Frame::Message { len: bytes.len() as u32 });
            // SAFETY: the slice is borrowed for this call, which ends by copying what is left.
            unsafe { self.outbox.splice(Span::of(bytes), Keeper::Caller) };
            self.flush();
            self.outbox.keep_last_in(buffer);
        } else {
            buffer.copy_from_slice(bytes);
            self.enqueue(Job::Message(Some(buffer)));
        }
        Ok(())
    }

    /// A buffer to fill and send. It holds zeros, or what this connection has sent before.
    pub fn buffer(&mut self, len: usize) -> Result<Buffer> {
        Error::at_most("bytes in a message to this peer", len, self.info.max_message)?;
        if let Some(buffer) = self.link.buffer(len) {
            return Ok(buffer);
        }
        let mut buffer = Buffer::recycled(len)?;
        buffer.fill(0);
        Ok(buffer)
    }

    pub fn send_buffer(&mut self, buffer: Buffer) -> Result<(), Rejected> {
        if let Err(error) = self.check_credit(buffer.len()) {
            return Err(Rejected { error, buffer: Some(buffer) });
        }
        self.charge(buffer.len());
        self.enqueue(Job::Message(Some(buffer)));
        Ok(())
    }

    pub fn notify(&mut self, value: u64) -> Result<()> {
        if self.may_only_read {
            return Err(Error::read_only());
        }
        self.check_credit(0)?;
        self.charge(0);
        self.enqueue(Job::Notify(value));
        Ok(())
    }

    /// Emits a message whose bytes are in `buffer`, or else in memory that its operation keeps.
    ///
    /// # Safety
    /// Without a buffer, `payload` stays mapped until it has been written.
    pub(super) unsafe fn emit_message(&mut self, mut payload: Span, mut buffer: Option<Buffer>) {
        self.unconfirmed = true;
        if buffer.as_ref().is_none_or(|buffer| buffer.mapping().is_none())
            && let Some(shared) = self.link.buffer(payload.len())
        {
            // SAFETY: the new buffer is unaliased, and the payload is kept as documented.
            unsafe { shared.span().copy_from(payload) };
            (payload, buffer) = (shared.span(), Some(shared));
        }
        if let Some(loan) = buffer.as_ref().and_then(|buffer| self.link.lend(buffer)) {
            self.outbox.frame(loan);
        } else if payload.len() <= COPY_UP_TO {
            // SAFETY: the payload is kept as documented.
            unsafe { self.emit_copy(payload, false) };
        } else {
            self.outbox.frame(Frame::Message { len: payload.len() as u32 });
            // SAFETY: likewise.
            unsafe { self.outbox.splice(payload, buffer.map_or(Keeper::Caller, Keeper::Buffer)) };
        }
    }

    /// Catches a peer that gives credit for what it has not read, or uses credit that it has not
    /// read of. Either would make the backlog grow without end.
    pub(super) fn check_backlog(&self) -> Result<()> {
        let allowed = self.sending.footprint(size_of::<Operation>()) + OTHER_BACKLOG;
        if self.outbox.footprint() + self.pending.waiting_bytes > allowed {
            return Err(Error::Protocol("credit that does not match what was read"));
        }
        Ok(())
    }

    /// Counts a message against the sender's credit, before any memory is spent on it.
    #[inline]
    pub(super) fn admit(&mut self, len: usize) -> Result<()> {
        if !self.receiving.allows(len) {
            return Err(Error::Protocol("a message beyond the sender's credit or the size limit"));
        }
        self.receiving.charge(len);
        self.counters.add(Count::MessagesReceived, 1);
        self.counters.add(Count::BytesReceived, len as u64);
        Ok(())
    }

    #[inline]
    pub(super) fn arrive(&mut self, message: Message) {
        let connection = self.mailbox.connection;
        self.mailbox.arrivals.push_back(Event::Message { connection, message });
    }

    /// Notes that the program has taken messages. True if credit for them is now to be written.
    #[inline]
    pub(super) fn refund(&mut self, messages: u32, bytes: usize) -> bool {
        let due = self.receiving.take(Amount { messages, bytes: bytes as u64 });
        due.map(|Amount { messages, bytes }| self.outbox.frame(Frame::Credit { messages, bytes }))
            .is_some()
    }
}
