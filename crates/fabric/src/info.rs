//! What a connection can say about itself.

use std::fmt;
use std::net::SocketAddr;

use crate::{Capabilities, Lane};

/// The facts that were settled when a connection was made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// Who is at the other end.
    pub peer: Peer,
    /// The lane that the connection took.
    pub lane: Lane,
    /// Why it took no faster one, if there is a faster one.
    pub why_not_faster: Option<String>,
    /// The RDMA device or libfabric provider that this end uses, if any.
    pub device: Option<String>,
    /// What the lane can do here, apart from any region's rights.
    pub capabilities: Capabilities,
    /// The name in the address that was connected to.
    pub name: String,
    /// The peer's [`Options::greeting`](crate::Options::greeting).
    pub greeting: Vec<u8>,
    /// The largest message that the peer takes.
    pub max_message: usize,
    /// The bytes of messages that the peer lets this end have outstanding, and so the most that
    /// this end may come to hold for a peer that stops reading.
    pub credit: u64,
}

/// Who is at the other end, as this host's kernel reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Its user, if it is on this host and was checked.
    pub uid: Option<u32>,
    /// Its process, if it came by a Unix socket from a pid namespace that is visible here.
    pub pid: Option<u32>,
    /// Its address, if it came by TCP.
    pub address: Option<SocketAddr>,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = [
            self.address.map(|address| address.to_string()),
            self.pid.map(|pid| format!("process {pid}")),
            self.uid.map(|uid| format!("user {uid}")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
