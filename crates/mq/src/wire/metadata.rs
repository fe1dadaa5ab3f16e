//! The properties that end a handshake, and the one by which farlane peers know each other.

use farlane_fabric::Lane;

use super::{put_short, take_short};
use crate::limits::MAX_PROPERTIES;

pub(crate) const SOCKET_TYPE: &[u8] = b"Socket-Type";
pub(crate) const IDENTITY: &[u8] = b"Identity";
pub(crate) const OFFER: &[u8] = b"Farlane";

pub(crate) fn put(bytes: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    put_short(bytes, name);
    bytes.extend_from_slice(&(value.len() as u32).to_be_bytes());
    bytes.extend_from_slice(value);
}

/// The names and values, unless they are malformed.
pub(crate) fn parse(mut bytes: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let mut properties = Vec::new();
    while !bytes.is_empty() {
        let name = take_short(&mut bytes).filter(|_| properties.len() < MAX_PROPERTIES)?;
        let len = u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?);
        properties.push((name, bytes.split_off(..len as usize)?));
    }
    Some(properties)
}

/// What a farlane socket says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The only lane that it will take, where tcp means that it stays on ZMTP.
    pub lane: Option<Lane>,
    /// The messages that it gives credit for at first.
    pub window: u64,
    /// What its peer shows to join it on another lane.
    pub secret: [u8; 16],
    /// The most bytes that it wants its peer to take in beyond a mark.
    pub slack: u32,
}

/// Later versions only add to the end, so this tells a reader what is there.
const VERSION: u8 = 1;

const LANES: [Option<Lane>; 5] =
    [None, Some(Lane::Tcp), Some(Lane::Shm), Some(Lane::Verbs), Some(Lane::Ofi)];

impl Offer {
    pub fn to_bytes(self) -> Vec<u8> {
        let lane = LANES.iter().position(|lane| *lane == self.lane).unwrap_or(1) as u8;
        let (window, slack) = (self.window.to_be_bytes(), self.slack.to_be_bytes());
        [&[VERSION, lane][..], &window, &self.secret, &slack].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[1..=u8::MAX, lane], bytes) = bytes.split_first_chunk()? else { return None };
        let (window, bytes) = bytes.split_first_chunk()?;
        let (&secret, bytes) = bytes.split_first_chunk()?;
        Some(Self {
            lane: LANES.get(usize::from(lane)).copied().unwrap_or(Some(Lane::Tcp)),
            window: u64::from_be_bytes(*window),
            secret,
            slack: u32::from_be_bytes(*bytes.first_chunk()?),
        })
    }
}
