//! Operations in a UDP datagram, under a tag that only the session's two ends can make.
//!
//! A server takes a client's datagrams only in rising order. So one that is repeated or overtaken is
//! merely lost, and a late acquire cannot follow its own release.

use siphasher::sip::SipHasher24;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::VERSION;
use super::op::Op;

/// A datagram of this many passes a link of 1,500 bytes, even inside a tunnel.
pub(crate) const MAX_OPS: usize = 40;
pub(crate) const MAX_DATAGRAM: usize = size_of::<Header>() + MAX_OPS * size_of::<Op>();

/// Answers may come in any order, but none from so far back that its transactions could be new again.
const OLDEST_ANSWER: u64 = 1 << 16;

const TAG: usize = 8;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    /// Of all that follows it.
    tag: U64,
    version: u8,
    is_answer: u8,
    _zero: [u8; 2],
    session: U32,
    /// A client counts its datagrams, and a server gives back the highest that it has taken.
    sequence: U64,
}

/// The session that a datagram claims to be of.
pub(crate) fn session_of(datagram: &[u8]) -> Option<u32> {
    Header::ref_from_prefix(datagram).ok().map(|(header, _)| header.session.get())
}

/// One end of a session's datagrams, for as long as one secret lasts.
pub(crate) struct Channel {
    session: u32,
    hasher: SipHasher24,
    is_server: bool,
    sequence: u64,
    /// The highest number that a switch has taken in the server's place.
    pub seen_elsewhere: u64,
}

impl Channel {
    pub fn new(session: u32, secret: &[u8; 16], is_server: bool) -> Self {
        let hasher = SipHasher24::new_with_key(secret);
        Self { session, hasher, is_server, sequence: 0, seen_elsewhere: 0 }
    }

    /// That of the last datagram that a server has taken.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Makes `datagram` one that has these operations.
    pub fn seal(&mut self, ops: &[Op], datagram: &mut Vec<u8>) {
        self.sequence += u64::from(!self.is_server);
        let header = Header {
            tag: 0.into(),
            version: VERSION,
            is_answer: self.is_server.into(),
            _zero: [0; 2],
            session: self.session.into(),
            sequence: self.sequence.max(self.seen_elsewhere).into(),
        };
        datagram.clear();
        datagram.extend_from_slice(header.as_bytes());
        datagram.extend_from_slice(ops.as_bytes());
        let tag = self.hasher.hash(&datagram[TAG..]);
        datagram[..TAG].copy_from_slice(&tag.to_le_bytes());
    }

    /// The operations of a datagram, if it is the other end's and is not stale.
    pub fn open<'a>(&mut self, datagram: &'a [u8]) -> Option<&'a [Op]> {
        let (header, ops) = Header::ref_from_prefix(datagram).ok()?;
        let sequence = header.sequence.get();
        let is_fresh = match self.is_server {
            true => sequence > self.sequence,
            false => sequence >= self.sequence.saturating_sub(OLDEST_ANSWER),
        };
        let is_for_us = (header.version, header.is_answer) == (VERSION, (!self.is_server).into());
        (is_fresh && is_for_us && header.tag == self.hasher.hash(&datagram[TAG..])).then_some(())?;
        self.sequence = self.sequence.max(sequence);
        <[Op]>::ref_from_bytes(ops).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_opens_once_unchanged_and_only_at_the_other_end() {
        let [mut client, mut server] = [false, true].map(|it| Channel::new(7, &[1; 16], it));
        let [mut first, mut second] = [Vec::new(), Vec::new()];
        client.seal(&[Op::new(1, 2, 3)], &mut first);
        client.seal(&[Op::new(4, 5, 6)], &mut second);
        for bit in 0..second.len() * 8 {
            let mut changed = second.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(server.open(&changed).is_none() && server.open(&second[..bit / 8]).is_none());
        }
        assert!(client.open(&second).is_none());
        assert!(Channel::new(7, &[2; 16], true).open(&second).is_none());
        assert_eq!(server.open(&second).unwrap()[0].transaction, 5);
        assert!(server.open(&second).is_none() && server.open(&first).is_none());
    }
}
