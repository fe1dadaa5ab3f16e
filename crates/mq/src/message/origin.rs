//! What is known of a message's sender.

use std::os::fd::RawFd;
use std::sync::OnceLock;

use farlane_fabric::Lane;

/// The connection that a message came by, as its handshake left it.
#[derive(Debug, Default)]
pub struct Origin {
    /// Each value has a zero byte after it. The first of a name counts, so what this end knows
    /// comes before what the peer says.
    properties: Vec<[Box<[u8]>; 2]>,
    pub(crate) descriptor: Option<RawFd>,
    pub(crate) lane: Option<Lane>,
    /// What a ROUTER calls the peer. Its pipe may go on to a peer of another name.
    pub(crate) identity: OnceLock<Box<[u8]>>,
}

impl Origin {
    /// A property, by a name in any case: `Peer-Address`, `User-Id` and others from the ZAP handler,
    /// or `Socket-Type` and others from the peer's metadata.
    ///
    /// In memory a zero byte follows the value, so C can take it as a string.
    pub fn property(&self, name: &str) -> Option<&[u8]> {
        let found = self.properties.iter().find(|[it, _]| it.eq_ignore_ascii_case(name.as_bytes()));
        found.map(|[_, value]| &value[..value.len() - 1])
    }

    /// The lane of the fabric that it took, or `None` for plain ZMTP.
    pub fn lane(&self) -> Option<Lane> {
        self.lane
    }

    /// The kernel's socket for `tcp://` or `ipc://`, which is closed once the connection has ended.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.descriptor
    }

    pub(crate) fn add(&mut self, name: &[u8], value: &[u8]) {
        self.properties.push([name.into(), [value, &[0]].concat().into()]);
    }
}
