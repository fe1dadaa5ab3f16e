//! What can go wrong, and what to do about it.

use std::io;

use rustix::io::Errno;

use crate::{Lane, Rights};

/// The result of a call into the fabric.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. The same mistake gives the same error on every lane.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument, an address or a setting makes no sense.
    #[error("{0}")]
    Invalid(Box<str>),

    /// The range ends after the region does.
    #[error("{length} bytes at {address:#x} overrun the region by {excess} bytes; stay inside it")]
    Overrun {
        /// Where the range starts.
        address: u64,
        /// The range's length.
        length: u64,
        /// How far past the region's end it reaches.
        excess: u64,
    },

    /// The range starts before the region does.
    #[error("address {address:#x} is below the region's base {base:#x}; add the base to offsets")]
    Underrun {
        /// Where the range starts.
        address: u64,
        /// Where the region starts.
        base: u64,
    },

    /// The key does not grant this kind of access.
    #[error("the region lacks {0}; its owner must register it with that right")]
    Denied(Rights),

    /// An atomic operation names an address that is not a multiple of 8.
    #[error("an atomic needs an address that is a multiple of 8, and {0:#x} is not")]
    Misaligned(u64),

    /// The key was issued by a process that is no longer the one at the other end.
    #[error(
        "the descriptor is stale: its owner has restarted or is another process; get a new one"
    )]
    Stale,

    /// The key was revoked, or never issued.
    #[error("the key is revoked or was never issued; ask the region's owner for a new descriptor")]
    Revoked,

    /// The key belongs to another domain than the connection.
    #[error(
        "the key belongs to another domain than the connection; use a connection of its domain"
    )]
    WrongDomain,

    /// The file behind a region cannot supply or take the range.
    #[error("the file behind the region has shrunk, or its disk is full or failing; map it again")]
    Fault,

    /// A size is over its limit.
    #[error("{what}: {size} is over the limit of {limit}")]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// How many there were.
        size: u64,
        /// How many there may be.
        limit: u64,
    },

    /// The connection takes no more for now. Nothing was sent.
    #[error("the connection is out of credit or room; poll until it is ready, then try again")]
    Full,

    /// The time ran out.
    #[error("the peer did not answer in time")]
    TimedOut,

    /// Nobody answered at the address before the time ran out.
    #[error("{0}")]
    Unreachable(Box<str>),

    /// Another listener has the name or the port.
    #[error("{0} is taken by another listener; stop it or choose another")]
    InUse(Box<str>),

    /// One end did not admit the other, or its credential does not allow this.
    #[error("refused: {0}")]
    Refused(Box<str>),

    /// The lane that was asked for cannot be had.
    #[error("the {lane} lane is not available: {reason}")]
    NoLane {
        /// The lane.
        lane: Lane,
        /// Why not, and the remedy.
        reason: Box<str>,
    },

    /// The connection was closed in good order, by either end.
    #[error("the connection is closed")]
    Closed,

    /// The peer died, or the network did.
    #[error("the peer is gone: {0}")]
    PeerLost(Box<str>),

    /// This end aborted the connection. The operation may have taken effect in part.
    #[error("the operation was cancelled, and may have taken effect in part")]
    Cancelled,

    /// The peer broke the protocol and lost its connection.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),

    /// The poller was made before a `fork`, and this is the child.
    #[error("this connection belongs to the parent process; make a new one after fork")]
    Forked,

    /// The kernel refused.
    #[error("cannot {action}: {}{}", io::Error::from_raw_os_error(*.errno), remedy(*.errno))]
    System {
        /// What was being done.
        action: Box<str>,
        /// The kernel's error number.
        errno: i32,
    },
}

impl Error {
    pub(crate) fn invalid(text: impl Into<Box<str>>) -> Self {
        Self::Invalid(text.into())
    }

    pub(crate) fn refused(text: impl std::fmt::Display) -> Self {
        Self::Refused(text.to_string().into())
    }

    pub(crate) fn expelled() -> Self {
        Self::refused(
            "the peer no longer admits this credential: it is revoked, or its authority was \
             replaced; get a new one",
        )
    }

    pub(crate) fn read_only() -> Self {
        Self::refused("the credential is read-only here; get one that may write")
    }

    pub(crate) fn system(action: impl Into<Box<str>>, errno: Errno) -> Self {
        Self::System { action: action.into(), errno: errno.raw_os_error() }
    }

    /// Refuses a `size` over `limit`.
    #[inline]
    pub(crate) fn at_most(what: &'static str, size: usize, limit: usize) -> Result<()> {
        if size > limit {
            return Err(Self::TooLarge { what, size: size as u64, limit: limit as u64 });
        }
        Ok(())
    }
}

fn remedy(errno: i32) -> &'static str {
    match Errno::from_raw_os_error(errno) {
        Errno::MFILE | Errno::TOOMANYREFS => "; raise the descriptor limit with `ulimit -n`",
        Errno::NOMEM => "; free some memory, or raise `ulimit -v` or vm.max_map_count",
        Errno::FBIG => "; shared memory counts as a file, so raise `ulimit -f`",
        Errno::ADDRNOTAVAIL => "; use an address of this host",
        _ => "",
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: impl Into<Box<str>>) -> Result<T>;
}

impl<T> During<T> for Result<T, Errno> {
    fn during(self, action: impl Into<Box<str>>) -> Result<T> {
        self.map_err(|errno| Error::system(action, errno))
    }
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: impl Into<Box<str>>) -> Result<T> {
        self.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)).during(action)
    }
}
