//! What has come from one peer. A message shows only once all its parts are there.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::limits::{MAX_MESSAGE, MAX_PARTS};
use crate::queue::Queue;
use crate::wire::frame::MORE;
use crate::{Message, Origin, Violation};

/// From this size a part goes straight to the buffer that the program will get.
const OWN_BUFFER_FROM: usize = 512;

#[derive(Default)]
pub(crate) struct Inbox {
    /// Whole messages.
    pub queue: Queue,
    unfinished: Queue,
    parts: usize,
    /// How many messages have been taken.
    taken: u64,
    /// Where the first message came from; and for later connections, which is their first.
    pub origin: Option<Arc<Origin>>,
    later: VecDeque<(u64, Arc<Origin>)>,
}

impl Inbox {
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.queue.size() + self.unfinished.size()
    }

    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        self.parts == 0
    }

    /// How many messages have come in all.
    #[inline]
    pub fn arrived(&self) -> u64 {
        self.taken + self.queue.messages as u64
    }

    /// Says where the messages come from that arrive from now on.
    pub fn set_origin(&mut self, origin: Arc<Origin>) {
        let first = self.arrived();
        self.later.retain(|(other, _)| *other != first);
        match self.queue.messages {
            0 => self.origin = Some(origin),
            _ => self.later.push_back((first, origin)),
        }
    }

    #[inline]
    pub fn push(
        &mut self,
        flags: u8,
        bytes: &[u8],
        origin: Option<&Arc<Origin>>,
    ) -> Result<(), Violation> {
        if bytes.len() >= OWN_BUFFER_FROM {
            return self.push_message(flags, Message::copy_of(bytes, origin));
        }
        self.add(flags, bytes.len(), |queue| queue.push(flags, bytes.into()))
    }

    #[inline]
    pub fn push_message(&mut self, flags: u8, part: Message) -> Result<(), Violation> {
        match part.len() {
            ..OWN_BUFFER_FROM => {
                self.add(flags, part.len(), |queue| queue.push(flags, part[..].into()))
            }
            len => self.add(flags, len, |queue| queue.attach(flags, part)),
        }
    }

    #[inline(always)]
    fn add(
        &mut self,
        flags: u8,
        len: usize,
        push: impl FnOnce(&mut Queue),
    ) -> Result<(), Violation> {
        if flags == MORE || self.parts > 0 {
            self.parts += 1;
            if self.parts > MAX_PARTS || self.unfinished.size() + len > MAX_MESSAGE {
                return Err(Violation::TooLarge);
            }
        }
        if flags == MORE {
            push(&mut self.unfinished);
        } else {
            if std::mem::take(&mut self.parts) > 0 {
                self.queue.take_from(&mut self.unfinished);
            }
            push(&mut self.queue);
        }
        Ok(())
    }

    /// Drops the message that was begun. False if there was none.
    pub fn abandon(&mut self) -> bool {
        self.unfinished = Queue::default();
        std::mem::take(&mut self.parts) > 0
    }

    /// Pops a short message that has others of the same origin behind it. False if there is none.
    #[inline(always)]
    pub fn take_short(&mut self, part: &mut Message) -> bool {
        let is_taken = self.later.is_empty() && self.queue.pop_short(part, self.origin.as_ref());
        self.taken += u64::from(is_taken);
        is_taken
    }

    /// Notes that the last part of a message has been popped.
    #[inline(always)]
    pub fn note_taken(&mut self) {
        self.taken += 1;
        if let Some((_, origin)) = self.later.pop_front_if(|(first, _)| *first == self.taken) {
            self.origin = Some(origin);
        }
    }

    pub fn trim(&mut self) {
        self.queue.trim();
        self.unfinished.trim();
    }
}
