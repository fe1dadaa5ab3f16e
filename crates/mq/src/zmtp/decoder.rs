//! Cuts a stream of bytes into frames, however it arrives.

use std::sync::Arc;

use crate::limits::LOAN_FROM;
use crate::wire::frame::{COMMAND, Header, LONGEST_HEADER, Whereabouts};
use crate::{Failure, Message, Origin, Violation};

/// A claim alone gets this much address space, and no memory. More follows as bytes do.
const FIRST_ROOM: usize = 16 << 20;

pub(crate) struct Frame<'a> {
    pub flags: u8,
    pub body: Body<'a>,
}

pub(crate) enum Body<'a> {
    /// It came in one piece.
    Here(&'a [u8]),
    Gathered(Message),
    Lent {
        slot: u8,
        fresh: bool,
        writable: bool,
        len: usize,
    },
}

#[derive(Default)]
pub(crate) struct Decoder {
    /// The longest part that the peer may send, and the longest command.
    pub max_part: usize,
    pub max_command: usize,
    /// Whether large parts have their [`Whereabouts`].
    pub has_loans: bool,
    pub origin: Option<Arc<Origin>>,
    /// The start of a header that was cut, and how much there is of it.
    head: ([u8; LONGEST_HEADER + 1], usize),
    partial: Option<(Header, Message)>,
}

impl Decoder {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.head.1 == 0 && self.partial.is_none()
    }

    /// Takes the whole messages of short parts that start `input`, and says how many they are.
    /// It must be between frames, and between messages.
    #[inline(always)]
    pub fn skim<'a>(&self, input: &mut &'a [u8]) -> (&'a [u8], usize) {
        let (mut at, mut end, mut count) = (0, 0, 0);
        while let Some(&[flags @ (0 | 1), len]) = input.get(at..).and_then(<[u8]>::first_chunk) {
            at += 2 + usize::from(len);
            if at > input.len() || usize::from(len) > self.max_part {
                break;
            }
            if flags == 0 {
                (end, count) = (at, count + 1);
            }
        }
        (input.split_off(..end).expect("it was checked"), count)
    }

    /// Takes bytes up to the end of the next frame. `None` if they run out first.
    #[inline]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, Failure> {
        if self.partial.is_none() {
            let Some((header @ Header { flags, len }, place)) = self.take_head(input)? else {
                return Ok(None);
            };
            if let Whereabouts::Lent { slot, fresh, writable } = place {
                return Ok(Some(Frame { flags, body: Body::Lent { slot, fresh, writable, len } }));
            }
            if let Some(body) = input.split_off(..len) {
                return Ok(Some(Frame { flags, body: Body::Here(body) }));
            }
            let message = Message::with_room(len.min(FIRST_ROOM), self.origin.as_ref());
            self.partial = Some((header, message.ok_or(Failure::Lost(libc::ENOMEM))?));
        }
        self.fill(|buffer, most| {
            let piece = input.split_off(..most.min(input.len())).expect("it is no longer");
            buffer.extend_from_slice(piece);
            Ok(())
        })
    }

    /// How much is missing of a body that has begun.
    #[inline(always)]
    pub fn missing(&self) -> usize {
        self.partial.as_ref().map_or(0, |(header, message)| header.len - message.len())
    }

    /// What the frame that has begun has yet to bring, if its header is known.
    pub fn claim(&self) -> usize {
        Header::parse(&self.head.0[..self.head.1]).map_or(self.missing(), |(header, _)| header.len)
    }

    /// How much there is of the body that has begun.
    #[inline]
    pub fn held(&self) -> usize {
        self.partial.as_ref().map_or(0, |(_, message)| message.len())
    }

    /// Has `read` append up to so many bytes to that body, and gives the frame if that ends it.
    #[inline]
    pub fn fill(
        &mut self,
        read: impl FnOnce(&mut Vec<u8>, usize) -> Result<(), Failure>,
    ) -> Result<Option<Frame<'static>>, Failure> {
        let (Header { flags, len }, message) = self.partial.as_mut().expect("a body has begun");
        let (flags, missing) = (*flags, *len - message.len());
        message.edit(|buffer| {
            let room = missing.min(FIRST_ROOM / 2);
            if buffer.capacity() - buffer.len() < room {
                let more = missing.min(buffer.capacity());
                buffer.try_reserve_exact(more).map_err(|_| Failure::Lost(libc::ENOMEM))?;
            }
            read(buffer, room)
        })?;
        let whole = self.partial.take_if(|(header, message)| header.len == message.len());
        Ok(whole.map(|(_, message)| Frame { flags, body: Body::Gathered(message) }))
    }

    #[inline(always)]
    fn take_head(&mut self, input: &mut &[u8]) -> Result<Option<(Header, Whereabouts)>, Failure> {
        if self.head.1 == 0
            && let Some((header, place, size)) = self.parse_head(input)?
        {
            *input = &input[size..];
            return Ok(Some((header, place)));
        }
        while let Some(&byte) = input.split_off_first() {
            let (bytes, len) = &mut self.head;
            bytes[*len] = byte;
            *len += 1;
            if let Some((header, place, _)) = self.parse_head(&self.head.0[..self.head.1])? {
                self.head.1 = 0;
                return Ok(Some((header, place)));
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn parse_head(&self, bytes: &[u8]) -> Result<Option<(Header, Whereabouts, usize)>, Violation> {
        let Some((header, size)) = Header::parse(bytes) else { return Ok(None) };
        if header.flags > COMMAND {
            return Err(Violation::Framing);
        }
        if header.len > if header.is_command() { self.max_command } else { self.max_part } {
            return Err(Violation::TooLarge);
        }
        if header.len < LOAN_FROM || !self.has_loans || header.is_command() {
            return Ok(Some((header, Whereabouts::Here, size)));
        }
        Ok(bytes.get(size).map(|&place| (header, Whereabouts::parse(place), size + 1)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::wire::frame;

    fn decode(stream: &[u8], cut: usize) -> Result<Vec<(u8, Vec<u8>)>, Failure> {
        let (mut decoder, mut frames) =
            (Decoder { max_part: 999, max_command: 999, ..Decoder::default() }, vec![]);
        for mut input in stream.chunks(cut) {
            while !input.is_empty() {
                frames.extend(decoder.next(&mut input)?.map(|frame| match frame.body {
                    Body::Here(body) => (frame.flags, body.to_vec()),
                    Body::Gathered(body) => (frame.flags, body.to_vec()),
                    Body::Lent { .. } => unreachable!("it has no loans"),
                }));
            }
        }
        Ok(frames)
    }

    #[test]
    fn a_claim_over_the_limit_is_refused_from_its_header() {
        for flags in [0, COMMAND] {
            let claim = Header { flags, len: 1 << 62 }.long();
            assert_eq!(decode(&claim, 1), Err(Violation::TooLarge.into()));
        }
        assert_eq!(decode(&[COMMAND | 1, 0], 2), Err(Violation::Framing.into()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_are_the_same_however_they_are_cut(
            frames in vec((prop::sample::select(vec![0, 1, 4]), vec(any::<u8>(), 0..600)), 0..9),
            cut in 1..700usize,
        ) {
            let mut stream = Vec::new();
            frames.iter().for_each(|(flags, body)| frame::put(&mut stream, *flags, &[&body[..]]));
            prop_assert_eq!(decode(&stream, cut), Ok(frames));
        }

        #[test]
        fn any_bytes_give_the_same_verdict_however_they_are_cut(stream in vec(0..7u8, 0..99)) {
            prop_assert_eq!(decode(&stream, 1), decode(&stream, 100));
        }
    }
}
