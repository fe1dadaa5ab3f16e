//! Whether a pipe has room, and getting a message on its way.

use std::time::{Duration, Instant};

use super::{Marks, Pipe, PipeId, Pipes};
use crate::limits::{LOAN_FROM, MARK};
use crate::link::{COSTLY_FROM, Link, Note};
use crate::message::Part;
use crate::queue::Queue;
use crate::wire::command::Command;

/// A send this long after the last write is not part of a burst.
const PAUSE: Duration = Duration::from_micros(50);

/// A burst is written when it has come to this.
pub(super) const BURST: usize = 128 << 10;

/// What a system call counts as, in small sends. A kibibyte counts as one.
const SYSTEM_CALL: usize = 16;

/// What the pipes tell the engine of the program's calls, and what it tells them.
#[derive(Default)]
pub(crate) struct Pace {
    /// The work done since the clock was last read.
    pub work: usize,
    /// Something has been held back since then, and must not be left for long.
    pub holds: bool,
    /// How often the program has waited. A send after a wait starts no burst.
    pub waits: u64,
}

impl Pace {
    pub fn hold(&mut self) {
        (self.holds, self.work) = (true, usize::MAX / 2);
    }
}

impl Pipe {
    /// Whether a message that is for this peer and no other can be queued.
    #[inline(always)]
    pub fn has_room(&self, marks: &Marks) -> bool {
        let queue = &self.outbox.queue;
        let is_under = |slack| queue.messages < marks.send || queue.size() < slack;
        self.is_member
            && !self.is_withdrawn
            && queue.size() < marks.send_bytes
            && match &self.link {
                Link::Inproc(_) => self.sending.allows(marks.send),
                Link::Down => is_under(0),
                Link::Stream(_) if marks.send < MARK && self.heeds_credit() => {
                    self.sending.allows(marks.send)
                }
                Link::Stream(connection) if connection.lane.is_some() => is_under(marks.slack),
                Link::Stream(connection) if connection.is_open() => {
                    is_under(marks.slack.min(BURST))
                }
                Link::Stream(_) => is_under(0),
            }
    }

    /// Whether the peer has asked for a message that could go to any. One that knows nothing of
    /// credit is always asking, and inproc's own marks say when to stop.
    #[inline(always)]
    pub fn has_credit(&self) -> bool {
        self.sending.allows(0) || !self.heeds_credit() || matches!(self.link, Link::Inproc(_))
    }

    #[inline(always)]
    fn has_unwritten(&self) -> bool {
        !self.outbox.is_empty() || matches!(&self.link, Link::Stream(it) if it.has_backlog())
    }

    /// While this end reads nothing, it cannot see the credit that it is given.
    #[inline(always)]
    fn heeds_credit(&self) -> bool {
        self.sending.limit.is_some() && self.stall.is_none()
    }
}

impl Pipes {
    /// Sends a message, which is the parts in `draft` and then `last`.
    #[inline(always)]
    pub fn write(&mut self, id: PipeId, draft: &mut Queue, last: Part) {
        let pipe = &mut self.slab[id.index as usize];
        pipe.sending.sent += 1;
        self.counts.sent += 1;
        self.pace.work += 1 + (last.bytes.len() >> 10);
        let is_written = match &mut pipe.link {
            Link::Stream(connection) => connection.ring().is_some_and(|shm| {
                (pipe.outbox.is_empty() && shm.write_message(draft, last.bytes))
                    || ((COSTLY_FROM..LOAN_FROM).contains(&last.bytes.len())
                        && shm.make_room(&mut pipe.outbox, draft.size() + last.bytes.len())
                        && shm.write_message(draft, last.bytes))
            }),
            Link::Inproc(end) => {
                self.counts.abandoned += u64::from(!end.send(draft, last));
                true
            }
            Link::Down => false,
        };
        if !is_written {
            self.queue(id, draft, last);
        }
        self.touch(id);
    }

    #[inline(always)]
    fn queue(&mut self, id: PipeId, draft: &Queue, last: Part) {
        if self.marks.conflate {
            self.counts.conflated += self.drop_waiting(id);
        }
        let pipe = &mut self.slab[id.index as usize];
        let (was_empty, queue) = (pipe.outbox.is_empty(), &mut pipe.outbox.queue);
        queue.append(draft);
        queue.push(0, last);
        let is_full = queue.size() >= BURST
            || (queue.messages >= self.marks.send && queue.size() >= self.marks.slack);
        if was_empty || is_full || !pipe.link.gathers() {
            self.push(id, was_empty, is_full);
        }
    }

    /// Drops the messages for a peer that have not been begun, and says how many.
    pub fn drop_waiting(&mut self, id: PipeId) -> u64 {
        let pipe = &mut self[id];
        let dropped =
            if pipe.outbox.queue.messages > 0 { pipe.outbox.drop_waiting() as u64 } else { 0 };
        pipe.sending.sent -= dropped;
        dropped
    }

    /// Whether any message has yet to be written whole.
    pub fn have_unsent(&self) -> bool {
        let is_sealed =
            |link: &Link| matches!(link, Link::Stream(it) if it.is_open() && it.has_backlog());
        self.iter().any(|pipe| pipe.outbox.queue.messages > 0 || is_sealed(&pipe.link))
    }

    /// Writes what was queued at once after a pause, and with the rest of its burst otherwise.
    fn push(&mut self, id: PipeId, was_empty: bool, at_once: bool) {
        let pipe = &mut self.slab[id.index as usize];
        let gathers = pipe.link.gathers();
        let Link::Stream(connection) = &mut pipe.link else { return };
        if !connection.is_open() {
            return;
        }
        let is_recent =
            |(waits, at): (u64, Instant)| waits == self.pace.waits && at.elapsed() < PAUSE;
        let holds_back = gathers && !at_once && connection.last_write.is_some_and(is_recent);
        if !holds_back && connection.flush(&mut pipe.outbox, self.fabric.as_deref_mut()) && gathers
        {
            connection.last_write = Some((self.pace.waits, Instant::now()));
            self.pace.work += SYSTEM_CALL;
        }
        if was_empty && (!pipe.outbox.is_empty() || connection.has_backlog()) {
            self.pace.hold();
        }
    }

    /// Sends a command in order with the messages, on a link that is open. If it is one that can be
    /// done without, false says that it was.
    ///
    /// Behind other bytes it waits for the pipe's turn, which alone tells senders of the room it makes.
    pub fn command(&mut self, id: PipeId, command: Command) -> bool {
        let pipe = &mut self.slab[id.index as usize];
        let is_first = !pipe.has_unwritten();
        let is_signal =
            matches!(command, Command::Credit(_) | Command::Ping { .. } | Command::Pong(_));
        match (&mut pipe.link, command) {
            (Link::Down, _) => return false,
            (Link::Inproc(end), Command::Credit(limit)) => end.note(Note::Credit(limit)),
            (Link::Inproc(end), Command::Withdraw) => end.note(Note::Withdraw),
            (Link::Inproc(end), Command::Withdrawn) => end.note(Note::Withdrawn),
            (Link::Inproc(_), _) => {}
            _ if is_signal => {
                if !pipe.outbox.offer(command) {
                    return false;
                }
            }
            _ => pipe.outbox.queue.push_command(command),
        }
        if is_first {
            self.push(id, true, is_signal);
        }
        self.touch(id);
        true
    }

    /// Writes what the link will take. True if it took anything.
    #[inline]
    pub fn flush(&mut self, id: PipeId) -> bool {
        let pipe = &mut self.slab[id.index as usize];
        match (pipe.has_unwritten(), &mut pipe.link) {
            (true, Link::Stream(connection)) => {
                connection.flush(&mut pipe.outbox, self.fabric.as_deref_mut())
            }
            _ => false,
        }
    }
}
