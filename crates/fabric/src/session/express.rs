//! The hottest paths of all: small messages, on a connection that has nothing else to do.
//!
//! Each gives up without a trace when the case is any other, and leaves it to the general path.

use zerocopy::{FromZeros, IntoBytes, transmute};

use super::credit::Account;
use super::mailbox::{QUOTA, push_copy};
use super::outbox::COPY_UP_TO;
use super::{Phase, Session};
use crate::counters::Count;
use crate::lanes::{AnyLink, Link};
use crate::memory::Span;
use crate::wire::frame::{HEADER, Header};
use crate::{ConnectionId, Events};

/// What is left after a glance at a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Glance {
    /// Nothing had come.
    Idle,
    /// Messages had, and went to the program.
    Passed,
    /// There is work for a turn.
    Busy,
}

impl Session {
    /// Sends a copy of `bytes`. A reply does not wait to see whether a burst follows. False if
    /// nothing was done.
    #[inline(always)]
    pub fn send_small(&mut self, bytes: &[u8], is_reply: bool) -> bool {
        let is_usual = bytes.len() <= COPY_UP_TO
            && self.phase == Phase::Open
            && self.sending.allows(bytes.len())
            && self.pending.all_started();
        if is_usual {
            // SAFETY: the slice is borrowed for this call.
            unsafe { self.emit_copy(Span::of(bytes), is_reply) };
            self.charge(bytes.len());
        }
        is_usual
    }

    /// # Safety
    /// `payload` is mapped.
    #[inline(always)]
    pub(super) unsafe fn emit_copy(&mut self, payload: Span, at_once: bool) {
        let head: [u8; HEADER] = transmute!(Header::message(payload.len()));
        // SAFETY: the caller vouches for the payload.
        unsafe {
            let written = self.outbox.is_empty()
                && match &mut self.link {
                    AnyLink::Shm(shm) => shm.write_frame(&head, payload),
                    AnyLink::Rdma(rdma) => at_once && rdma.send_frame(head, payload),
                    AnyLink::Tcp(_) | AnyLink::Tls(_) => false,
                };
            if written {
                self.outbox.note_bypass(HEADER + payload.len());
            } else {
                self.outbox.copy_frame(head, payload);
            }
        }
        self.unconfirmed = true;
    }

    /// Moves small messages from the link straight to the program. The mailbox must be empty.
    #[inline(always)]
    pub fn glance(&mut self, events: &mut Events, most: usize) -> Glance {
        let is_calm = self.reader.is_between_frames()
            && self.outbox.is_empty()
            && self.pending.all_started()
            && self.pending.on_device == 0
            && self.link.backlog() == 0
            && self.phase == Phase::Open;
        if !is_calm {
            return Glance::Busy;
        }
        let (connection, account) = (self.mailbox.connection, &mut self.receiving);
        let mut run =
            Run { connection, account, events, most: most.min(QUOTA), count: 0, bytes: 0 };
        let is_all = match &mut self.link {
            AnyLink::Shm(link) => run.take_from(link),
            AnyLink::Rdma(link) => {
                link.advance();
                run.take_from(&mut **link)
            }
            AnyLink::Tcp(link) => run.take_from(&mut **link),
            AnyLink::Tls(link) => run.take_from(&mut **link),
        };
        let Run { count, bytes, .. } = run;
        if count == 0 {
            return if is_all { Glance::Idle } else { Glance::Busy };
        }
        self.receipts += 1;
        self.counters.add(Count::MessagesReceived, count as u64);
        self.counters.add(Count::BytesReceived, bytes as u64);
        let refunded = self.refund(count as u32, bytes);
        if is_all && !refunded { Glance::Passed } else { Glance::Busy }
    }
}

struct Run<'a> {
    connection: ConnectionId,
    account: &'a mut Account,
    events: &'a mut Events,
    most: usize,
    count: usize,
    bytes: usize,
}

impl Run<'_> {
    /// False if it stopped at something that is no small message, or at an error, which the turn
    /// that follows will meet again.
    #[inline(always)]
    fn take_from<L: Link + ?Sized>(&mut self, link: &mut L) -> bool {
        while self.count < self.most {
            let Ok(arrived) = link.peek() else { return false };
            if arrived.is_empty() {
                break;
            }
            // SAFETY: `peek` vouches for the bytes.
            let Some(payload) = (unsafe { whole_message(arrived) }) else { return false };
            if !self.account.allows(payload.len())
                // SAFETY: likewise.
                || unsafe { push_copy(&mut self.events.0, self.connection, payload) }.is_err()
            {
                return false;
            }
            self.account.charge(payload.len());
            link.consume(HEADER + payload.len());
            (self.count, self.bytes) = (self.count + 1, self.bytes + payload.len());
        }
        true
    }
}

/// The payload of the first frame, if that is a message and all of it has arrived.
///
/// # Safety
/// `arrived` is mapped.
#[inline(always)]
pub(super) unsafe fn whole_message(arrived: Span) -> Option<Span> {
    let (mut header, room) = (Header::new_zeroed(), arrived.len().checked_sub(HEADER)?);
    // SAFETY: the caller vouches for the source.
    unsafe { Span::of_mut(header.as_mut_bytes()).copy_from(arrived.take(HEADER)) };
    header.message_len().filter(|&len| len <= room).map(|len| arrived.part(HEADER, len))
}
