//! The shared buffers in which a socket sends large parts.
//!
//! A peer that has mapped a buffer can read it for ever. So each buffer belongs to one *audience*,
//! and is only ever used for messages to exactly those peers.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use farlane_fabric::limits::MAX_MESSAGE;
use farlane_fabric::parts::{MemoryFile, Pages};
use rustix::mm::{Advice, madvise};

use super::{PipeId, Pipes};
use crate::Message;
use crate::limits::{LOAN_FROM, SOCKET_LOANS};
use crate::link::Shm;
use crate::message::Part;
use crate::wire::command::Command;

#[derive(Default)]
pub(super) struct Loans {
    kept: Vec<Kept>,
    bytes: usize,
}

struct Kept {
    /// The whole buffer. It has clones while a message in it is being built or queued.
    memory: Message,
    /// The peers on shm that have it, in order, each with its slot there.
    seats: Vec<(PipeId, u8)>,
    /// Its one peer may write it.
    is_exclusive: bool,
    /// One of the peers has gone, and may be holding it still.
    is_spoilt: bool,
    was_used: bool,
}

/// Memory in which a part is being built.
pub(crate) struct Buffer {
    pub part: Message,
    /// The whole of it and its file, if it is shared memory that has no audience yet.
    unseated: Option<(Message, OwnedFd)>,
}

impl Buffer {
    /// A buffer that nobody else can see.
    pub fn private(part: Message) -> Self {
        Self { part, unseated: None }
    }

    /// A new shared one.
    pub fn shared(len: usize, is_exclusive: bool) -> Option<Self> {
        let size = Some(len.next_power_of_two())
            .filter(|size| (LOAN_FROM..=MAX_MESSAGE).contains(size))?;
        let MemoryFile { file, mapping } =
            MemoryFile::new("farlane-message", size, Pages::default(), is_exclusive).ok()?;
        // SAFETY: this changes no byte. It only takes the page faults in one go, which is faster.
        let _ = unsafe { madvise(mapping.span().start().cast(), len, Advice::LinuxPopulateWrite) };
        let memory = Message::lendable(mapping);
        Some(Self { part: memory.prefix(len), unseated: Some((memory, file)) })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: a buffer is new, or was free: its only clone is the one that `Kept` never reads,
        // and every peer had given it back.
        unsafe { self.part.fill() }
    }
}

impl Loans {
    pub fn spoil(&mut self, gone: PipeId) {
        for kept in &mut self.kept {
            kept.is_spoilt |= kept.seats.extract_if(.., |(id, _)| *id == gone).count() > 0;
        }
    }
}

impl Pipes {
    /// The buffer that a large part for this audience should go in, unless it is best left as it is.
    #[inline(always)]
    pub fn lodge(&mut self, audience: &[PipeId], part: Part) -> Option<Message> {
        if part.bytes.len() < LOAN_FROM {
            return None;
        }
        let Some(mut buffer) = self.buffer(audience, part.bytes.len()) else {
            return (part.owner.is_none() && audience.len() > 1).then(|| part.bytes.into());
        };
        buffer.bytes_mut().copy_from_slice(part.bytes);
        Some(buffer.part)
    }

    /// A buffer that those of this audience who are on shm can be lent, if the budgets allow one.
    pub fn buffer(&mut self, audience: &[PipeId], len: usize) -> Option<Buffer> {
        let (size, is_exclusive) = (len.next_power_of_two(), audience.len() == 1);
        if len < LOAN_FROM {
            return None;
        }
        // The first that fits, so that a stream keeps to a few buffers, which stay in the cache.
        for index in 0..self.loans.kept.len() {
            let kept = &self.loans.kept[index];
            let on_shm = audience.iter().filter(|&&id| self.is_on_shm(id));
            if (kept.memory.len(), kept.is_exclusive, kept.is_spoilt) == (size, is_exclusive, false)
                && on_shm.eq(kept.seats.iter().map(|(id, _)| id))
                && self.is_free(index)
            {
                return Some(Buffer::private(self.take_kept(index).prefix(len)));
            }
        }
        let peers = self.make_room(audience)?;
        let mut buffer = Buffer::shared(len, is_exclusive)?;
        self.seat(&peers, &mut buffer, is_exclusive);
        Some(buffer)
    }

    /// Gives a buffer that was built for nobody in particular to this audience.
    pub fn adopt(&mut self, audience: &[PipeId], buffer: &mut Buffer) {
        if buffer.unseated.is_some()
            && let Some(peers) = self.make_room(audience)
        {
            self.seat(&peers, buffer, false);
        }
    }

    fn seat(&mut self, peers: &[PipeId], buffer: &mut Buffer, is_exclusive: bool) {
        let (memory, file) = buffer.unseated.take().expect("it has no audience yet");
        let file = Arc::new(file);
        let seat = |&id: &PipeId| (id, self.shm(id).seat(&memory, file.clone(), is_exclusive));
        let seats = peers.iter().map(seat).collect();
        self.loans.bytes += memory.len();
        self.loans.kept.push(Kept {
            memory,
            seats,
            is_exclusive,
            is_spoilt: false,
            was_used: true,
        });
    }

    /// The audience's peers on shm, if there are any, and each can be given one more buffer.
    fn make_room(&mut self, audience: &[PipeId]) -> Option<Vec<PipeId>> {
        let peers: Vec<_> = audience.iter().copied().filter(|&id| self.is_on_shm(id)).collect();
        loop {
            let crowded = peers.iter().copied().find(|&id| !self.shm(id).has_seat());
            let is_full =
                self.loans.kept.len() >= SOCKET_LOANS.0 || self.loans.bytes >= SOCKET_LOANS.1;
            if peers.is_empty() || (crowded.is_none() && !is_full) {
                return Some(peers).filter(|peers| !peers.is_empty());
            }
            let index = (0..self.loans.kept.len()).find(|&index| {
                let helps =
                    |crowded| self.loans.kept[index].seats.iter().any(|(id, _)| *id == crowded);
                crowded.is_none_or(helps) && self.is_free(index)
            });
            self.evict(index?);
        }
    }

    /// Frees the buffers that were not used since the last call. True if some are left.
    pub(super) fn trim_loans(&mut self) -> bool {
        for index in (0..self.loans.kept.len()).rev() {
            if !std::mem::take(&mut self.loans.kept[index].was_used) && self.is_free(index) {
                self.evict(index);
            }
        }
        !self.loans.kept.is_empty()
    }

    fn take_kept(&mut self, index: usize) -> &Message {
        let kept = &mut self.loans.kept[index];
        kept.was_used = true;
        for &(id, slot) in &kept.seats {
            self.slab[id.index as usize].connection().ring().expect(SEATED).reserve(slot);
        }
        &kept.memory
    }

    fn evict(&mut self, index: usize) {
        let kept = self.loans.kept.remove(index);
        self.loans.bytes -= kept.memory.len();
        for (id, slot) in kept.seats {
            self.shm(id).unseat(slot);
            self.command(id, Command::Forget(slot));
        }
    }

    fn is_free(&mut self, index: usize) -> bool {
        let kept = &mut self.loans.kept[index];
        kept.memory.is_alone()
            && kept.seats.iter().all(|&(id, slot)| {
                !self.slab[id.index as usize].connection().ring().expect(SEATED).ring.is_lent(slot)
            })
    }

    fn is_on_shm(&self, id: PipeId) -> bool {
        self.slab.get(id.index as usize).is_some_and(|pipe| pipe.id == id && pipe.link.is_shm())
    }

    fn shm(&mut self, id: PipeId) -> &mut Shm {
        self[id].connection().ring().expect(SEATED)
    }
}

const SEATED: &str = "a pipe loses its seats with its link";
