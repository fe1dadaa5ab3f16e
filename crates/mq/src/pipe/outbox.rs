//! What waits to be written to one peer, and how far the writing has got.

use crate::limits::UNSENT_COMMANDS;
use crate::queue::{Piece, Queue};
use crate::wire::command::Command;

#[derive(Default)]
pub(crate) struct Outbox {
    pub queue: Queue,
    /// How much of the first frame has been written.
    written: usize,
    /// Whether earlier parts of its message have.
    begun: bool,
    /// Commands that were pushed since the outbox was last written from, in bytes.
    commands: usize,
}

impl Outbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Adds a command that can be done without, unless the peer has long read nothing.
    pub fn offer(&mut self, command: Command) -> bool {
        let (before, has_room) = (self.queue.size(), self.commands < UNSENT_COMMANDS);
        if has_room {
            self.queue.push_command(command);
            self.commands += self.queue.size() - before;
        }
        has_room
    }

    pub fn unwritten(&self) -> impl Iterator<Item = Piece<'_>> {
        self.queue.pieces(self.written)
    }

    /// Notes that so many bytes have been written.
    pub fn advance(&mut self, count: usize) {
        (self.written, self.commands) = (self.written + count, 0);
        if self.written == self.queue.size() {
            (self.written, self.begun) = (0, false);
            return self.queue.clear();
        }
        while self.written >= self.queue.front_size() {
            self.written -= self.queue.front_size();
            self.begun = self.queue.pop().has_more();
        }
    }

    /// Drops the messages that have not been begun, and says how many.
    pub fn drop_waiting(&mut self) -> usize {
        self.retain(|is_begun, is_command| is_begun || is_command)
    }

    /// Keeps what the next connection can take: whole messages. Says how many it dropped.
    pub fn rewind(&mut self) -> usize {
        let dropped = self.retain(|is_begun, is_command| !is_begun && !is_command);
        (self.written, self.begun, self.commands) = (0, false, 0);
        dropped
    }

    fn retain(&mut self, keeps: impl Fn(bool, bool) -> bool) -> usize {
        let (mut old, mut is_begun) =
            (std::mem::take(&mut self.queue), self.written > 0 || self.begun);
        let before = old.messages;
        while !old.is_empty() {
            let (header, body) = old.front();
            if keeps(is_begun, header.is_command()) {
                self.queue.push(header.flags, body);
            }
            is_begun &= old.pop().has_more();
        }
        before - self.queue.messages
    }
}
