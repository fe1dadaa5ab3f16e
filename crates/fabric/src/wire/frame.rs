//! Frames: what an open connection carries, on every lane.
//!
//! A frame is an 8-byte header, an extension whose length the header gives, and for three
//! kinds a payload. The first two together are its *head*.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) use super::reply::{Reach, Refusal};
use crate::limits::REQUEST_RANGES;
use crate::region::{Atomic, Extent, Issuer, Target};
use crate::{Error, RemoteKey, Result, Rights};

pub(crate) const HEADER: usize = size_of::<Header>();
const MAX_EXTENSION: usize = size_of::<RemoteKey>() + REQUEST_RANGES * size_of::<Range>();

mod kind {
    pub const MESSAGE: u8 = 1;
    pub const NOTIFY: u8 = 2;
    pub const LOAN: u8 = 3;
    pub const FORGET: u8 = 4;
    pub const CREDIT: u8 = 5;
    pub const HEARTBEAT: u8 = 6;
    pub const BYE: u8 = 7;
    pub const FETCH: u8 = 8;
    pub const FETCHED: u8 = 9;
    pub const RELEASE: u8 = 10;
    pub const EXPELLED: u8 = 11;

    pub const IMPORT: u8 = 16;
    pub const READ: u8 = 17;
    pub const WRITE: u8 = 18;
    pub const FETCH_ADD: u8 = 19;
    pub const COMPARE_SWAP: u8 = 20;
    pub const FLUSH: u8 = 21;

    pub const DONE: u8 = 32;
    pub const REFUSED: u8 = 33;
    pub const VALUE: u8 = 34;
    pub const DATA: u8 = 35;
    pub const IMPORTED: u8 = 36;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Header {
    kind: u8,
    detail: u8,
    extension: U16,
    value: U32,
}

impl Header {
    #[inline]
    fn new(kind: u8, detail: u8, extension: usize, value: u32) -> Self {
        Self { kind, detail, extension: (extension as u16).into(), value: value.into() }
    }

    /// The whole head of a message, the one frame that is hot enough to skip [`Frame`].
    #[inline]
    pub fn message(len: usize) -> Self {
        Self::new(kind::MESSAGE, 0, 0, len as u32)
    }

    #[inline]
    pub fn message_len(self) -> Option<usize> {
        (self.kind == kind::MESSAGE && self.extension == 0).then_some(self.value.get() as usize)
    }

    /// The whole head of [`Frame::Refused`], which is as long as that of [`Frame::Done`].
    pub fn refused(refusal: Refusal) -> Self {
        Self::new(kind::REFUSED, refusal.0, 0, 0)
    }
}

/// How long a head is, given its first bytes. Short of a header, that is the header's length.
pub(crate) fn head_len(start: &[u8]) -> Result<usize> {
    match Header::read_from_prefix(start).map(|(header, _)| usize::from(header.extension.get())) {
        Ok(extension) if extension > MAX_EXTENSION => Err(Error::Protocol("an oversized frame")),
        Ok(extension) => Ok(HEADER + extension),
        Err(_) => Ok(HEADER),
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct Range {
    pub address: U64,
    pub len: U64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Frame<'a> {
    /// `len` bytes of payload follow.
    Message {
        len: u32,
    },
    Notify {
        value: u64,
    },
    /// A message in the sender's shared buffer `slot`, whose file comes along if it is `fresh`.
    Loan {
        slot: u8,
        fresh: bool,
        len: u32,
    },
    Forget {
        slot: u8,
    },
    Credit {
        messages: u32,
        bytes: u64,
    },
    Heartbeat,
    Bye,
    /// A message for the receiver's device to read.
    Fetch {
        len: u32,
        from: Target,
    },
    Fetched,
    /// One import of a reserved key is gone.
    Release {
        key: u64,
    },
    /// The receiver's credential is no longer admitted. Nothing follows.
    Expelled,

    Import {
        key: RemoteKey,
        issuer: Issuer,
    },
    Read {
        key: RemoteKey,
        ranges: &'a [Range],
    },
    /// The ranges' bytes follow, one after another.
    Write {
        key: RemoteKey,
        ranges: &'a [Range],
    },
    Atomic {
        key: RemoteKey,
        address: u64,
        atomic: Atomic,
    },
    Flush,

    Done,
    Refused(Refusal),
    Value(u64),
    /// `len` bytes of payload follow, and then `Done` or `Refused` says whether they count.
    Data {
        len: u32,
    },
    Imported {
        extent: Extent,
        reach: Reach,
    },
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    Some(<[U64; N]>::read_from_bytes(bytes).ok()?.map(U64::get))
}

impl<'a> Frame<'a> {
    /// Reads a whole head, which must be a private copy of what the peer wrote.
    pub fn parse(head: &'a [u8]) -> Result<Self> {
        Self::try_parse(head).ok_or(Error::Protocol("a malformed frame"))
    }

    fn try_parse(head: &'a [u8]) -> Option<Self> {
        let (Header { kind, detail, value, .. }, extension) =
            Header::read_from_prefix(head).ok()?;
        let value = value.get();
        let bare = |frame| extension.is_empty().then_some(frame);
        let keyed = || RemoteKey::read_from_prefix(extension).ok();
        match kind {
            kind::MESSAGE => bare(Self::Message { len: value }),
            kind::NOTIFY => words(extension).map(|[value]| Self::Notify { value }),
            kind::LOAN => words(extension).map(|[fresh]| Self::Loan {
                slot: detail,
                fresh: fresh != 0,
                len: value,
            }),
            kind::FORGET => bare(Self::Forget { slot: detail }),
            kind::CREDIT => words(extension).map(|[bytes]| Self::Credit { messages: value, bytes }),
            kind::HEARTBEAT => bare(Self::Heartbeat),
            kind::BYE => bare(Self::Bye),
            kind::FETCH => words(extension)
                .map(|[address, key]| Self::Fetch { len: value, from: Target { address, key } }),
            kind::FETCHED => bare(Self::Fetched),
            kind::RELEASE => words(extension).map(|[key]| Self::Release { key }),
            kind::EXPELLED => bare(Self::Expelled),
            kind::IMPORT => {
                let (key, rest) = keyed()?;
                Some(Self::Import { key, issuer: Issuer::read_from_bytes(rest).ok()? })
            }
            kind::READ | kind::WRITE => {
                let (key, rest) = keyed()?;
                let ranges = <[Range]>::ref_from_bytes(rest).ok()?;
                Some(if kind == kind::READ {
                    Self::Read { key, ranges }
                } else {
                    Self::Write { key, ranges }
                })
            }
            kind::FETCH_ADD => {
                let (key, rest) = keyed()?;
                let [address, addend] = words(rest)?;
                Some(Self::Atomic { key, address, atomic: Atomic::FetchAdd(addend) })
            }
            kind::COMPARE_SWAP => {
                let (key, rest) = keyed()?;
                let [address, expected, new] = words(rest)?;
                Some(Self::Atomic { key, address, atomic: Atomic::CompareSwap { expected, new } })
            }
            kind::FLUSH => bare(Self::Flush),
            kind::DONE => bare(Self::Done),
            kind::REFUSED => bare(Self::Refused(Refusal(detail))),
            kind::VALUE => words(extension).map(|[value]| Self::Value(value)),
            kind::DATA => bare(Self::Data { len: value }),
            kind::IMPORTED => {
                let [base, len, address, key] = words(extension)?;
                let extent = Extent { base, len, rights: Rights::from_bits_truncate(value as u8) };
                Some(Self::Imported {
                    extent,
                    reach: Reach::parse(detail, (value >> 8) as u8, Target { address, key }),
                })
            }
            _ => None,
        }
    }

    /// Appends the frame's head.
    #[inline]
    pub fn encode(self, out: &mut Vec<u8>) {
        let mut put = |kind, detail, value, prefix: &[u8], rest: &[u8]| {
            let header = Header::new(kind, detail, prefix.len() + rest.len(), value);
            out.extend_from_slice(header.as_bytes());
            out.extend_from_slice(prefix);
            out.extend_from_slice(rest);
        };
        let le = U64::new;
        match self {
            Self::Message { len } => put(kind::MESSAGE, 0, len, &[], &[]),
            Self::Notify { value } => put(kind::NOTIFY, 0, 0, &[], le(value).as_bytes()),
            Self::Loan { slot, fresh, len } => {
                put(kind::LOAN, slot, len, &[], le(fresh.into()).as_bytes())
            }
            Self::Forget { slot } => put(kind::FORGET, slot, 0, &[], &[]),
            Self::Credit { messages, bytes } => {
                put(kind::CREDIT, 0, messages, &[], le(bytes).as_bytes())
            }
            Self::Heartbeat => put(kind::HEARTBEAT, 0, 0, &[], &[]),
            Self::Bye => put(kind::BYE, 0, 0, &[], &[]),
            Self::Fetch { len, from } => {
                put(kind::FETCH, 0, len, &[], [from.address, from.key].map(le).as_bytes())
            }
            Self::Fetched => put(kind::FETCHED, 0, 0, &[], &[]),
            Self::Release { key } => put(kind::RELEASE, 0, 0, &[], le(key).as_bytes()),
            Self::Expelled => put(kind::EXPELLED, 0, 0, &[], &[]),
            Self::Import { key, issuer } => put(kind::IMPORT, 0, 0, &key.0, issuer.as_bytes()),
            Self::Read { key, ranges } => put(kind::READ, 0, 0, &key.0, ranges.as_bytes()),
            Self::Write { key, ranges } => put(kind::WRITE, 0, 0, &key.0, ranges.as_bytes()),
            Self::Atomic { key, address, atomic: Atomic::FetchAdd(addend) } => {
                put(kind::FETCH_ADD, 0, 0, &key.0, [address, addend].map(le).as_bytes());
            }
            Self::Atomic { key, address, atomic: Atomic::CompareSwap { expected, new } } => {
                put(kind::COMPARE_SWAP, 0, 0, &key.0, [address, expected, new].map(le).as_bytes());
            }
            Self::Flush => put(kind::FLUSH, 0, 0, &[], &[]),
            Self::Done => put(kind::DONE, 0, 0, &[], &[]),
            Self::Refused(refusal) => put(kind::REFUSED, refusal.0, 0, &[], &[]),
            Self::Value(value) => put(kind::VALUE, 0, 0, &[], le(value).as_bytes()),
            Self::Data { len } => put(kind::DATA, 0, len, &[], &[]),
            Self::Imported { extent: Extent { base, len, rights }, reach } => {
                let (route, notes, Target { address, key }) = reach.encode();
                let value = u32::from_le_bytes([rights.bits(), notes, 0, 0]);
                put(
                    kind::IMPORTED,
                    route,
                    value,
                    &[],
                    [base, len, address, key].map(le).as_bytes(),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..crate::seeded() })]

        #[test]
        fn whatever_parses_encodes_to_the_same_frame(
            kind in 0..40u8, detail: u8, value: u32, words in prop::collection::vec(any::<u64>(), 0..7)
        ) {
            let header = Header::new(kind, detail, words.len() * 8, value);
            let head = [header.as_bytes(), words.as_bytes()].concat();
            if let Ok(frame) = Frame::parse(&head) {
                let mut again = Vec::new();
                frame.encode(&mut again);
                prop_assert_eq!(head_len(&again), Ok(head.len()));
                prop_assert_eq!(Frame::parse(&again), Ok(frame));
            }
        }
    }

    #[test]
    fn the_layout_is_the_documented_one() {
        let mut bytes = Vec::new();
        Frame::Credit { messages: 0x0102, bytes: 3 }.encode(&mut bytes);
        assert_eq!(bytes, [5, 0, 8, 0, 2, 1, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0]);
    }
}
