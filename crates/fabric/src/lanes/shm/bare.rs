//! The shm lane with no session on it, for a service that has a protocol of its own.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use rustix::event::epoll::EventFlags;

use super::ring::LINE;
use super::{RECORD, Shm};
use crate::lanes::Link;
use crate::memory::Span;
use crate::{Message, Result};

/// A stream of bytes each way between two trusted processes, and loans of memory beside it.
pub struct Ring(pub(crate) Shm);

impl Ring {
    /// Becomes readable when the peer wakes this end, or dies. Pass that to [`signal`](Self::signal).
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.sharing.control.socket()
    }

    pub fn signal(&mut self, events: EventFlags) {
        self.0.signal(events);
    }

    /// Whether the peer has closed its end. What it wrote before can still be read.
    #[inline]
    pub fn is_deserted(&self) -> bool {
        self.0.sharing.control.ended.is_some()
    }

    /// Whether so many bytes would be taken, wherever the ring wraps.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        self.0.producer.has_room(&self.0.outgoing, len + (len / RECORD + 2) * LINE)
    }

    /// Writes all of both or nothing.
    #[inline(always)]
    pub fn write_whole(&mut self, head: &[u8], body: &[u8]) -> bool {
        // SAFETY: the body is borrowed for this call.
        (body.len() < RECORD && unsafe { self.0.write_frame(head, Span::of(body)) })
            || self.write_in_pieces(head, body)
    }

    #[inline(never)]
    fn write_in_pieces(&mut self, head: &[u8], body: &[u8]) -> bool {
        // SAFETY: both are borrowed for this call.
        self.has_room(head.len() + body.len())
            && unsafe { self.0.write(&[head, body].map(Span::of)) } > 0
    }

    /// Writes as much as there is room for, and says how much.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the bytes are borrowed for this call.
        unsafe { self.0.write(&[Span::of(bytes)]) }
    }

    /// Wakes the peer if it is asleep and something was written.
    #[inline]
    pub fn commit(&mut self) {
        self.0.commit();
    }

    /// Whether `commit` has woken the peer since this was last asked.
    pub fn woke_peer(&mut self) -> bool {
        self.0.woke_peer()
    }

    /// How many bytes can be read in one piece. An error follows the last.
    #[inline(always)]
    pub fn available(&mut self) -> Result<usize> {
        self.0.peek().map(Span::len)
    }

    /// Appends up to `most` of the [available](Self::available) bytes, as far as `target` has room
    /// without growing.
    #[inline(always)]
    pub fn read(&mut self, target: &mut Vec<u8>, most: usize) {
        let room = target.spare_capacity_mut();
        let source = self.0.incoming.bytes(self.0.consumer.unread()).take(most.min(room.len()));
        // SAFETY: the record is mapped, and that much of the spare capacity is filled from it.
        unsafe {
            Span::new(room.as_mut_ptr().cast(), source.len()).copy_from(source);
            target.set_len(target.len() + source.len());
        }
        self.0.consume(source.len());
    }

    /// Asks to be woken by bytes if it `reads`, and by room if it `writes`. False if there is no need.
    pub fn park(&mut self, reads: bool, writes: bool) -> bool {
        match reads {
            true => self.0.park(writes),
            false => !writes || self.is_deserted() || self.0.producer.park(&self.0.outgoing),
        }
    }

    pub fn unpark(&mut self) {
        self.0.unpark();
    }

    /// Marks a slot as lent, having sent the `file` of its new buffer if it has one. False if that
    /// cannot go now.
    pub fn lend(&mut self, slot: u8, file: Option<BorrowedFd>) -> bool {
        let sent = file.is_none_or(|file| self.0.sharing.send_files(&[file]));
        if sent {
            self.0.sharing.lent_flag(slot.into()).store(1, Ordering::Relaxed);
        }
        sent
    }

    /// Whether the peer has yet to give a slot back.
    pub fn is_lent(&self, slot: u8) -> bool {
        self.0.sharing.lent_flag(slot.into()).load(Ordering::Acquire) != 0
    }

    /// What the peer has lent in a slot. If it sent a `fresh` file, that is mapped, `writable` if asked.
    pub fn borrow(&mut self, slot: u8, fresh: bool, len: usize, writable: bool) -> Result<Message> {
        self.0.sharing.borrow(slot, fresh, len, writable)
    }

    /// Unmaps a buffer that the peer will not lend again.
    pub fn forget(&mut self, slot: u8) -> Result<()> {
        self.0.sharing.forget(slot)
    }
}
