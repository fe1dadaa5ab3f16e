//! A frame's header: a byte of flags, and a length of one byte or eight.

use std::ops::Deref;

pub(crate) const MORE: u8 = 1;
const LONG: u8 = 2;
pub(crate) const COMMAND: u8 = 4;

pub(crate) const LONGEST_HEADER: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// `MORE` or `COMMAND`, or whatever else a peer has set.
    pub flags: u8,
    pub len: usize,
}

impl Header {
    /// The header that starts `bytes` and its size, if it is all there.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Option<(Self, usize)> {
        match *bytes {
            [flags, len, ..] if flags & LONG == 0 => Some((Self { flags, len: len.into() }, 2)),
            [flags, ref rest @ ..] => {
                let len = u64::from_be_bytes(*rest.first_chunk()?) as usize;
                Some((Self { flags: flags & !LONG, len }, LONGEST_HEADER))
            }
            [] => None,
        }
    }

    #[inline(always)]
    pub fn put(self, bytes: &mut Vec<u8>) {
        match u8::try_from(self.len) {
            Ok(len) => bytes.extend_from_slice(&[self.flags, len]),
            Err(_) => bytes.extend_from_slice(&self.long()),
        }
    }

    #[inline(always)]
    pub fn long(self) -> [u8; LONGEST_HEADER] {
        let mut bytes = [self.flags | LONG; LONGEST_HEADER];
        bytes[1..].copy_from_slice(&(self.len as u64).to_be_bytes());
        bytes
    }

    #[inline(always)]
    pub fn has_more(self) -> bool {
        self.flags & MORE != 0
    }

    #[inline(always)]
    pub fn is_command(self) -> bool {
        self.flags & COMMAND != 0
    }

    /// Whether it is the last part of a message.
    #[inline(always)]
    pub fn ends_message(self) -> bool {
        self.flags == 0
    }
}

/// Adds a whole frame, whose body is in pieces.
pub(crate) fn put(bytes: &mut Vec<u8>, flags: u8, body: &[impl Deref<Target = [u8]>]) {
    Header { flags, len: body.iter().map(|piece| piece.len()).sum() }.put(bytes);
    body.iter().for_each(|piece| bytes.extend_from_slice(piece));
}

/// On shm, one byte follows the header of a large part, and says where its body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Whereabouts {
    /// Next in the stream.
    Here,
    Lent {
        slot: u8,
        /// The slot has a new buffer, whose file has been sent.
        fresh: bool,
        /// No other peer has the buffer, so this one may write it.
        writable: bool,
    },
}

impl Whereabouts {
    /// The slots that fit beside three flags.
    pub const SLOTS: usize = 32;

    pub fn to_byte(self) -> u8 {
        match self {
            Self::Here => 0,
            Self::Lent { slot, fresh, writable } => {
                1 | u8::from(fresh) << 1 | u8::from(writable) << 2 | slot << 3
            }
        }
    }

    pub fn parse(byte: u8) -> Self {
        match byte & 1 {
            0 => Self::Here,
            _ => Self::Lent { slot: byte >> 3, fresh: byte & 2 != 0, writable: byte & 4 != 0 },
        }
    }
}
