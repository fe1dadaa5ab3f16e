//! Messages that wait, kept as the frames that they are on the wire.
//!
//! So a burst of small ones is one run of bytes, which a single copy or system call moves. The body
//! of a large part is *attached* instead: it stays in its own buffer, which others may share.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::message::Part;
use crate::wire::command::Command;
use crate::wire::frame::{self, COMMAND, Header};
use crate::{Message, Origin};

/// From these sizes a part is attached: if it has a buffer already, and if it must be given one.
const SHARE_FROM: usize = 1 << 10;
const ATTACH_FROM: usize = 16 << 10;

/// Bytes that have been popped are not moved over until there are this many.
const COMPACT_FROM: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Queue {
    bytes: Vec<u8>,
    head: usize,
    /// Each with the place in `bytes` where its header ends.
    attached: VecDeque<(usize, Message)>,
    attached_bytes: usize,
    /// How many last parts there are.
    pub messages: usize,
}

/// Some of a queue's bytes that lie together.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub bytes: &'a [u8],
    /// Whether they are the whole of an attached body.
    pub is_body: bool,
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Its length on the wire.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.bytes.len() - self.head + self.attached_bytes
    }

    #[inline(always)]
    pub fn push(&mut self, flags: u8, Part { bytes, owner }: Part) {
        match owner {
            Some(message) if bytes.len() >= SHARE_FROM => self.attach(flags, message.clone()),
            None if bytes.len() >= ATTACH_FROM => self.attach(flags, bytes.into()),
            _ => {
                Header { flags, len: bytes.len() }.put(&mut self.bytes);
                self.bytes.extend_from_slice(bytes);
                self.messages += usize::from(flags == 0);
            }
        }
    }

    /// Adds a message of one part, whose length is `len`.
    #[inline(always)]
    pub fn push_short(&mut self, len: u8, bytes: &[u8]) {
        self.bytes.reserve(2 + bytes.len());
        let (header, body) = self.bytes.spare_capacity_mut()[..2 + bytes.len()].split_at_mut(2);
        header.write_copy_of_slice(&[0, len]);
        body.write_copy_of_slice(bytes);
        // SAFETY: that much of the spare capacity has just been filled.
        unsafe { self.bytes.set_len(self.bytes.len() + 2 + bytes.len()) };
        self.messages += 1;
    }

    /// Starts to take the room ahead out of the cache of the thread that last read it.
    #[inline(always)]
    pub fn claim_ahead(&self) {
        for ahead in [768, 832] {
            farlane_fabric::parts::prefetch_to_write(
                self.bytes.as_ptr_range().end.wrapping_add(ahead),
            );
        }
    }

    pub fn attach(&mut self, flags: u8, body: Message) {
        Header { flags, len: body.len() }.put(&mut self.bytes);
        self.attached_bytes += body.len();
        self.attached.push_back((self.bytes.len(), body));
        self.messages += usize::from(flags == 0);
    }

    pub fn push_command(&mut self, command: Command) {
        let mut body = Vec::new();
        command.put(&mut body);
        frame::put(&mut self.bytes, COMMAND, &[body]);
    }

    /// Adds frames that have been checked, and make so many whole messages.
    #[inline(always)]
    pub fn push_run(&mut self, frames: &[u8], messages: usize) {
        self.bytes.extend_from_slice(frames);
        self.messages += messages;
    }

    /// Adds a copy of another, whose attached bodies it then shares.
    #[inline(always)]
    pub fn append(&mut self, other: &Self) {
        if !other.is_empty() {
            let start = self.bytes.len();
            self.push_run(&other.bytes[other.head..], other.messages);
            let moved = |(at, body): &(usize, Message)| (at - other.head + start, body.clone());
            self.attached.extend(other.attached.iter().map(moved));
            self.attached_bytes += other.attached_bytes;
        }
    }

    /// Moves all of another here.
    pub fn take_from(&mut self, other: &mut Self) {
        if self.is_empty() {
            std::mem::swap(self, other);
        } else {
            self.append(other);
            other.clear();
        }
    }

    /// Shows `write` its frames with one more header after them, unless a body is attached.
    #[inline]
    pub fn with_header(&mut self, header: Header, write: impl FnOnce(&[u8]) -> bool) -> bool {
        let len = self.bytes.len();
        header.put(&mut self.bytes);
        let written = self.attached.is_empty() && write(&self.bytes[self.head..]);
        self.bytes.truncate(len);
        written
    }

    /// The first frame's header, where that ends, and whether its body is attached.
    #[inline(always)]
    fn first(&self) -> (Header, usize, bool) {
        let (header, size) = Header::parse(&self.bytes[self.head..]).expect("there is a frame");
        let end = self.head + size;
        (header, end, self.attached.front().is_some_and(|(at, _)| *at == end))
    }

    /// The first frame. There must be one, as for each call that pops.
    #[inline(always)]
    pub fn front(&self) -> (Header, Part<'_>) {
        match self.first() {
            (header, _, true) => (header, (&self.attached[0].1).into()),
            (header, end, false) => (header, self.bytes[end..][..header.len].into()),
        }
    }

    /// The first frame's length on the wire.
    pub fn front_size(&self) -> usize {
        let (header, end, _) = self.first();
        end - self.head + header.len
    }

    pub fn pop(&mut self) -> Header {
        let (header, end, is_attached) = self.first();
        if is_attached {
            self.detach();
        }
        self.pass(header, if is_attached { end } else { end + header.len });
        header
    }

    #[inline(always)]
    pub fn pop_into(&mut self, message: &mut Message, origin: Option<&Arc<Origin>>) {
        let (header, mut end, is_attached) = self.first();
        if is_attached {
            *message = self.detach();
        } else {
            message.assign(&self.bytes[end..][..header.len], origin);
            end += header.len;
        }
        message.more = header.has_more();
        self.pass(header, end);
    }

    /// Pops a message of one short part into the buffer that `message` has, unless it is the last.
    /// No short part is ever attached.
    #[inline(always)]
    pub fn pop_short(&mut self, message: &mut Message, origin: Option<&Arc<Origin>>) -> bool {
        let [0, len, ref rest @ ..] = self.bytes[self.head..] else { return false };
        let len = usize::from(len);
        if len >= rest.len() || !message.overwrite(&rest[..len], origin) {
            return false;
        }
        (self.head, self.messages) = (self.head + 2 + len, self.messages - 1);
        true
    }

    /// Pops to the end of a message or a command.
    pub fn pop_message(&mut self) {
        while self.pop().has_more() {}
    }

    fn detach(&mut self) -> Message {
        let (_, body) = self.attached.pop_front().expect("the caller has seen it");
        self.attached_bytes -= body.len();
        body
    }

    #[inline(always)]
    fn pass(&mut self, header: Header, end: usize) {
        self.messages -= usize::from(header.ends_message());
        self.head = end;
        if end == self.bytes.len() {
            self.bytes.clear();
            self.head = 0;
        } else if end >= COMPACT_FROM && end > self.bytes.len() / 4 * 3 {
            self.compact();
        }
    }

    #[cold]
    fn compact(&mut self) {
        let head = std::mem::take(&mut self.head);
        self.bytes.drain(..head);
        self.attached.iter_mut().for_each(|(at, _)| *at -= head);
    }

    /// Its bytes in their order on the wire, after the first `skip`.
    pub fn pieces(&self, mut skip: usize) -> impl Iterator<Item = Piece<'_>> {
        let mut start = self.head;
        let bodies = self.attached.iter().map(|(at, body)| (*at, &body[..]));
        let all = bodies.chain([(self.bytes.len(), &[][..])]).flat_map(move |(at, body)| {
            let frames = &self.bytes[std::mem::replace(&mut start, at)..at];
            [Piece { bytes: frames, is_body: false }, Piece { bytes: body, is_body: true }]
        });
        all.filter_map(move |Piece { bytes, is_body }| {
            let skipped = skip.min(bytes.len());
            skip -= skipped;
            let piece = Piece { bytes: &bytes[skipped..], is_body: is_body && skipped == 0 };
            (!piece.bytes.is_empty()).then_some(piece)
        })
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        if !self.is_empty() {
            self.bytes.clear();
            self.attached.clear();
            (self.head, self.attached_bytes, self.messages) = (0, 0, 0);
        }
    }

    /// Gives back the memory that it does not need.
    pub fn trim(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Whatever is attached, appended or compacted, it holds the frames that were pushed.
        #[test]
        fn it_is_a_queue_of_frames(
            steps in vec((0..4, 0..2u8, prop_oneof![0..300usize, 9000..20_000usize]), 0..60)
        ) {
            let (mut queue, mut model) = (Queue::default(), VecDeque::new());
            for (number, (step, flags, len)) in steps.into_iter().enumerate() {
                let (body, mut other) = (Message::from(vec![number as u8; len]), Queue::default());
                match step {
                    0 => queue.push(flags, body[..].into()),
                    1 => {
                        other.push(flags, (&body).into());
                        queue.take_from(&mut other);
                    }
                    _ => if let Some((flags, body)) = model.pop_front() {
                        let mut popped = Message::new();
                        queue.pop_into(&mut popped, None);
                        prop_assert_eq!((popped.more(), popped), (flags == 1, body));
                    },
                }
                model.extend((step < 2).then_some((flags, body)));
                let mut wire = Vec::new();
                model.iter().for_each(|(flags, body)| frame::put(&mut wire, *flags, &[&body[..]]));
                let skip = len.min(wire.len());
                let pieces: Vec<_> = queue.pieces(skip).map(|piece| piece.bytes).collect();
                prop_assert!(pieces.concat() == wire[skip..] && queue.size() == wire.len());
                prop_assert_eq!(queue.messages, model.iter().filter(|it| it.0 == 0).count());
            }
        }
    }
}
