//! The end that asks for I/O.
//!
//! A [`Queue`] keeps the requests and what is known of their durability. Its `link` keeps the
//! connection, and makes it again when it breaks. [`Volume`] and [`Node`] are plain calls.

mod homes;
mod ledger;
mod link;
mod node;
mod queue;
mod request;
mod volume;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use farlane_fabric::{Address, Domain, NODE, Region, Rights};
pub use node::Node;
pub use queue::Queue;
pub use request::{Completion, Request};
pub use volume::Volume;

use crate::wire::control::Pass;
use crate::{Error, ErrorKind, Result};

/// An initiator's settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    timeout: Duration,
    reconnect: Duration,
    pass: Pass,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(5),
            reconnect: Duration::from_secs(30),
            pass: Pass::default(),
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long to wait at first for the target to appear; by default 5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long requests wait for a target that is gone to come back; by default 30 s.
    pub fn reconnect_timeout(mut self, patience: Duration) -> Self {
        self.reconnect = patience;
        self
    }

    /// The token of the lock that the volume is [fenced](Node::fence) by.
    ///
    /// If it is the highest so far, then by the time that the volume is open it is the only one that
    /// can change it, durably, and every older change has landed. With a lower one, it can only be read.
    pub fn token(mut self, token: u64) -> Self {
        self.pass.token = token;
        self
    }

    /// The lock that the token is of. On a volume of another lock, the token then counts as none.
    pub fn lock(mut self, name: impl Into<String>) -> Self {
        self.pass.lock = Some(name.into());
        self
    }
}

/// A region that targets read into and write from. Requests name ranges of it.
///
/// Clones are handles to the same bytes, so several queues can share them. Every target that is
/// shown them can reach them all.
#[derive(Clone, Debug)]
pub struct Memory(Arc<(Region, Domain)>);

impl Memory {
    /// Allocates `len` zeros, which take pages as they are used.
    pub fn new(len: usize) -> Result<Self> {
        let domain = Domain::new()?;
        let rights = Rights::LOCAL_WRITE | Rights::REMOTE_READ | Rights::REMOTE_WRITE;
        Ok(Self(Arc::new((domain.allocate(len, rights)?, domain))))
    }

    fn domain(&self) -> &Domain {
        &self.0.1
    }
}

impl Deref for Memory {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.0.0
    }
}

/// The address to dial. One that names neither a host nor a listener leads to this host's node.
fn route(address: &str) -> Result<Address> {
    Ok(address.parse::<Address>()?.or_node())
}

/// Explains a failure to connect in terms of nodes, where the fabric would speak of listeners.
fn explain(address: &Address, error: farlane_fabric::Error) -> Error {
    match (&error, farlane_fabric::runtime_directory()) {
        (farlane_fabric::Error::Unreachable(_), Ok(directory)) if address.via() == Some(NODE) => {
            ErrorKind::Unreachable.because(format_args!(
                "no node answers on this host, in {directory:?}; start one with `farlane serve`"
            ))
        }
        _ => error.into(),
    }
}
