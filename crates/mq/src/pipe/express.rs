//! The hottest paths of all: a short message of one part, in the middle of a stream of them.
//!
//! Each gives up without a trace when the case is any other, and leaves it to the general path.

use super::{PipeId, Pipes};
use crate::Message;
use crate::link::Link;

impl Pipes {
    /// Sends to an active pipe that has credit. False if nothing was done.
    #[inline(always)]
    pub fn send_short(&mut self, id: PipeId, bytes: &[u8]) -> bool {
        let (Some(pipe), Ok(len)) =
            (self.slab.get_mut(id.index as usize), u8::try_from(bytes.len()))
        else {
            return false;
        };
        if pipe.id != id
            || !pipe.is_member
            || pipe.is_withdrawn
            || pipe.activity.is_none()
            || !pipe.sending.allows(0)
        {
            return false;
        }
        let queue = &mut pipe.outbox.queue;
        let is_sent = match &mut pipe.link {
            Link::Stream(connection) => match connection.ring() {
                Some(shm) => queue.is_empty() && shm.write_short(len, bytes),
                // It joins a burst that is being gathered.
                None => {
                    let fits = !queue.is_empty() && queue.size() < self.marks.gathered;
                    fits.then(|| queue.push_short(len, bytes)).is_some()
                }
            },
            Link::Inproc(end) => end.send_short(len, bytes),
            Link::Down => false,
        };
        if is_sent {
            (pipe.sending.sent, pipe.used) = (pipe.sending.sent + 1, true);
            self.counts.sent += 1;
            self.pace.work += 1;
        }
        is_sent
    }

    /// Takes the next message, if that is not its pipe's last nor earns it credit. False if nothing
    /// was done.
    #[inline(always)]
    pub fn take_short(&mut self, part: &mut Message) -> bool {
        let Some(&id) = self.ready.front() else { return false };
        let Some(pipe) = self.slab.get_mut(id.index as usize) else { return false };
        let is_taken = pipe.id == id
            && !pipe.receiving.is_due_next()
            && !self.intake.has_waiters()
            && pipe.inbox.take_short(part);
        if is_taken {
            pipe.receiving.took();
            self.counts.received += 1;
            self.pace.work += 1;
            if self.ready.len() > 1 {
                self.ready.rotate_left(1);
            }
        }
        is_taken
    }
}
