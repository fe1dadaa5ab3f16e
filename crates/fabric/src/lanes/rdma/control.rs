//! The socket beside a device connection. It tells of death, and carries words of one byte for
//! when the device cannot.

use rustix::event::epoll::EventFlags;

use crate::lanes::AnyLink;
use crate::memory::Span;
use crate::{Error, Result};

/// Each word is answered before its sender says it again, so this many at once are a flood.
const MOST_WORDS: usize = 1024;

#[derive(Default)]
pub(crate) struct Control {
    /// `None` until the handshake is over.
    pub(super) stream: Option<AnyLink>,
    pub(super) ended: Option<Error>,
}

impl Control {
    pub(super) const FAREWELL: u8 = b'B';
    pub(super) const EXPELLED: u8 = b'X';

    pub fn say(&mut self, word: u8) {
        // SAFETY: the word outlives the call.
        let say = |stream: &mut AnyLink| unsafe { stream.write(&[Span::of(&[word])]) };
        if self.stream.as_mut().map_or(0, say) == 0 {
            self.ended.get_or_insert(Error::PeerLost("its control socket takes nothing".into()));
        }
    }

    /// The words that have come for the transport.
    pub(super) fn hear(&mut self, events: EventFlags) -> Vec<u8> {
        let mut words = Vec::new();
        if let (Some(stream), None) = (&mut self.stream, &self.ended) {
            stream.signal(events | EventFlags::IN);
            self.ended = collect(stream, &mut words).err();
        }
        words
    }
}

fn collect(stream: &mut AnyLink, words: &mut Vec<u8>) -> Result<()> {
    for _ in 0..MOST_WORDS {
        // SAFETY: a socket's link shows bytes of its own, which nothing changes.
        match unsafe { stream.peek()?.as_slice() }.first().copied() {
            Some(Control::FAREWELL) => return Err(Error::Closed),
            Some(Control::EXPELLED) => return Err(Error::expelled()),
            Some(word) => {
                words.push(word);
                stream.consume(1);
            }
            None if stream.park(false) => return Ok(()),
            None => {}
        }
    }
    Err(Error::Protocol("a flood on the control socket"))
}
