//! How much a socket takes in, from whom, and whose message the program gets next.
//!
//! A pipe that may take in no more *stalls*: it is not read, so its peer's writes back up.

use std::collections::VecDeque;

use super::{PipeId, Pipes};
use crate::Message;
use crate::limits::{ALLOWANCE, ALLOWANCES};
use crate::link::Link;
use crate::wire::command::Command;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stall {
    /// Its own inbox is over the mark.
    Mark,
    /// The socket is at its limit of bytes.
    Bytes,
}

#[derive(Default)]
pub(super) struct Intake {
    /// The bytes in all inboxes, whole messages or not.
    held: usize,
    /// The pipes that wait for those to fall.
    waiting: VecDeque<PipeId>,
    /// Unfinished messages alone can fill the socket. Then this pipe may finish its own.
    favoured: Option<PipeId>,
}

impl Intake {
    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl Pipes {
    /// How many bytes may be read for a pipe now. If none, it has stalled.
    #[inline(always)]
    pub fn allowance(&mut self, id: PipeId) -> usize {
        let pipe = &self.slab[id.index as usize];
        let room = self.marks.receive_bytes.saturating_sub(self.intake.held);
        if pipe.stall.is_some() {
            0
        } else if room > 0 && pipe.inbox.queue.messages as u64 <= pipe.receiving.window {
            room.max(ALLOWANCE)
        } else {
            self.allowance_when_full(id)
        }
    }

    #[cold]
    fn allowance_when_full(&mut self, id: PipeId) -> usize {
        let (pipe, intake) = (&mut self.slab[id.index as usize], &mut self.intake);
        let claim = pipe.connection().data().decoder.claim();
        let has_allowance = pipe.charged.saturating_add(claim) < ALLOWANCE
            && intake.held < self.marks.receive_bytes.saturating_add(ALLOWANCES);
        if pipe.inbox.queue.messages as u64 > pipe.receiving.window {
            pipe.stall = Some(Stall::Mark);
        } else if has_allowance {
            return ALLOWANCE - pipe.charged;
        } else if intake.favoured.map_or(self.ready.is_empty(), |favoured| favoured == id) {
            // Only a peer that has begun a message has one to finish.
            if claim > 0 || !pipe.inbox.is_between_messages() {
                intake.favoured = Some(id);
            }
            return claim.max(ALLOWANCE);
        } else {
            pipe.stall = Some(Stall::Bytes);
            intake.waiting.push_back(id);
        }
        0
    }

    /// The pipe that all others are waiting for, and how much of its message has come.
    pub fn favoured(&self) -> Option<(PipeId, usize)> {
        self.intake.favoured.map(|id| (id, self[id].charged))
    }

    pub fn others_wait(&self) -> bool {
        self.intake.has_waiters()
    }

    #[inline(always)]
    pub fn end_favour(&mut self, id: PipeId) {
        self.intake.favoured.take_if(|favoured| *favoured == id);
    }

    /// Brings the count of bytes up to date with a pipe's inbox.
    #[inline(always)]
    pub fn recount(&mut self, id: PipeId) {
        let pipe = &mut self.slab[id.index as usize];
        let size = match &mut pipe.link {
            Link::Inproc(_) => return,
            Link::Stream(connection) => pipe.inbox.size() + connection.data().decoder.held(),
            Link::Down => pipe.inbox.size().min(pipe.charged),
        };
        self.intake.held = self.intake.held - std::mem::replace(&mut pipe.charged, size) + size;
        if !self.intake.waiting.is_empty() {
            self.relieve();
        }
    }

    /// Lets the pipe that has waited longest read again, if there is room or nothing to take.
    #[cold]
    pub fn relieve(&mut self) {
        let is_stuck = self.ready.is_empty() && self.intake.favoured.is_none();
        if self.intake.held < self.marks.receive_bytes || is_stuck {
            while let Some(id) = self.intake.waiting.pop_front() {
                let stall =
                    self.get(id).and_then(|pipe| pipe.stall.take_if(|it| *it == Stall::Bytes));
                if stall.is_some() {
                    return self.touch(id);
                }
            }
        }
    }

    /// Lets a farlane peer go on past the mark, as far as the kernel would let a libzmq peer.
    #[inline(always)]
    pub fn give_slack(&mut self, id: PipeId) {
        let pipe = &mut self.slab[id.index as usize];
        if pipe.inbox.queue.size() < pipe.receiving.slack / 2
            && pipe.receiving.widen(pipe.inbox.queue.messages)
        {
            self.replenish(id);
        }
    }

    /// Gives a pipe that has new messages its turn.
    #[inline(always)]
    pub fn list(&mut self, id: PipeId) {
        let pipe = &mut self.slab[id.index as usize];
        if !pipe.is_ready && pipe.inbox.queue.messages > 0 {
            pipe.is_ready = true;
            self.ready.push_back(id);
        }
    }

    /// The pipe whose turn it is. It stays so until [`pass_turn`](Self::pass_turn).
    #[inline(always)]
    pub fn next_ready(&mut self) -> Option<PipeId> {
        loop {
            let id = *self.ready.front()?;
            match self.get(id) {
                Some(pipe) if pipe.inbox.queue.messages > 0 => return Some(id),
                Some(pipe) => pipe.is_ready = false,
                None => {}
            }
            self.ready.pop_front();
            self.relieve();
        }
    }

    /// Pops a part. After the last, call [`finish`](Self::finish).
    #[inline(always)]
    pub fn take(&mut self, id: PipeId, part: &mut Message) {
        let inbox = &mut self.slab[id.index as usize].inbox;
        inbox.queue.pop_into(part, inbox.origin.as_ref());
        self.pace.work += 1 + (part.len() >> 10);
    }

    /// Ends the turn of the pipe that [`next_ready`](Self::next_ready) gave.
    #[inline(always)]
    pub fn pass_turn(&mut self, id: PipeId) {
        let pipe = &mut self.slab[id.index as usize];
        if pipe.inbox.queue.messages == 0 {
            pipe.is_ready = false;
            self.ready.pop_front();
        } else if self.ready.len() > 1 {
            self.ready.rotate_left(1);
        }
    }

    /// Notes that a whole message has left a pipe's inbox. The pipe may go with it.
    #[inline(always)]
    pub fn finish(&mut self, id: PipeId) {
        let pipe = &mut self.slab[id.index as usize];
        pipe.inbox.note_taken();
        let is_empty = pipe.inbox.queue.is_empty();
        let is_last = is_empty && pipe.is_spent;
        if pipe.receiving.took() {
            self.replenish(id);
        }
        // The count may stay too high while nobody is waiting for it to fall.
        if is_empty || !self.intake.waiting.is_empty() {
            self.recount(id);
        }
        if is_last {
            self.slab.remove(id.index as usize);
        }
    }

    /// Drops what is left of the first message in a pipe's inbox.
    pub fn skip(&mut self, id: PipeId) {
        self[id].inbox.queue.pop_message();
        self.finish(id);
    }

    /// Drops all the whole messages there, and says how many. The pipe may go with them.
    pub fn skip_all(&mut self, id: PipeId) -> u64 {
        let count = self[id].inbox.queue.messages;
        (0..count).for_each(|_| self.skip(id));
        count as u64
    }

    /// Gives the peer credit for what has been taken, and reads again if that had stopped.
    #[cold]
    pub fn replenish(&mut self, id: PipeId) {
        let pipe = &mut self.slab[id.index as usize];
        let limit = pipe.receiving.grant(pipe.inbox.arrived(), pipe.inbox.queue.messages);
        if pipe.stall.take_if(|stall| *stall == Stall::Mark).is_some() {
            self.touch(id);
        }
        let gives_credit = self[id].sending.limit.is_some() && !self[id].is_leaving;
        self[id].receiving.is_owed = gives_credit && !self.command(id, Command::Credit(limit));
    }
}
