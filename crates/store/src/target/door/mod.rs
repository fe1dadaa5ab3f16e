//! Standard protocols in front of volumes.
//!
//! The control thread accepts at the `doors`, and counts the `strangers`. Each connection is then one of a worker's `visitors`,
//! and gets a `seat` at a volume that the `exports` show it. `nbd` and `nvme` do no I/O: a `stream`
//! moves their bytes, through `queues` and `buffers`, at a `pace`. `vhost` works in its guest's memory.

mod buffers;
mod doors;
mod exports;
mod nbd;
mod nvme;
mod pace;
mod queues;
mod seat;
mod strangers;
mod stream;
mod vhost;
mod visitors;

use std::fmt;
use std::path::PathBuf;

pub(super) use doors::{Arrival, Doors, House};
pub(super) use exports::Exports;
use serde::{Deserialize, Serialize};
pub(super) use visitors::Visitors;

/// Where a target answers a standard protocol.
///
/// A port is `HOST:PORT`, perhaps with `?insecure` or `?auth=FILE`, and has the rules of any
/// listener. It shows only the target's [`Export`]s. A Unix socket admits trusted users.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Door {
    /// NBD on a Unix socket, which shows every volume.
    NbdSocket(PathBuf),
    /// NBD on a port, in TLS if there is a credential.
    Nbd(String),
    /// NVMe over TCP, on a port that says `?insecure`.
    Nvme(String),
    /// vhost-user-blk.
    Vhost {
        /// The volume, which is looked up each time that a virtual machine connects.
        volume: String,
        /// The Unix socket.
        path: PathBuf,
        /// Whether changes are refused.
        read_only: bool,
    },
}

/// What a [`Door`] speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Protocol {
    /// The network block device protocol.
    Nbd,
    /// NVMe over TCP.
    Nvme,
    /// vhost-user-blk.
    Vhost,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Nbd => "NBD",
            Self::Nvme => "NVMe",
            Self::Vhost => "vhost-user",
        })
    }
}

/// Shows a volume at the doors on the network. Of several for one volume, the narrowest that fits
/// a client decides whether it may write, on NBD's Unix socket too.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Export {
    /// Its name. It need not exist yet.
    pub volume: String,
    /// Whether changes are refused.
    pub read_only: bool,
    /// The one kind of door that this concerns, if not all.
    pub protocol: Option<Protocol>,
    /// Unless this is empty, it concerns only the NVMe hosts with these NQNs.
    pub hosts: Vec<String>,
}

impl Export {
    /// Writable, at every door and for every host.
    pub fn new(volume: impl Into<String>) -> Self {
        Self { volume: volume.into(), read_only: false, protocol: None, hosts: Vec::new() }
    }
}

/// An open door, as it was when the target was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DoorInfo {
    /// What it speaks.
    pub protocol: Protocol,
    /// Its path, or `HOST:PORT` as it was bound.
    pub address: String,
    /// How many connections it has.
    pub connections: usize,
    /// The bytes of the buffers that they have taken, and not given back.
    pub buffered: usize,
}
