//! What can go wrong, and what to do about it.

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. An acquire that fails holds nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The lock could not be had within the request's [timeout](crate::Request::timeout).
    #[error("the lock was not free in time; wait longer, or see who has it with `farlane locks`")]
    TimedOut,

    /// The lease ended, and with it every hold and wait. The client's next request gets a new one.
    #[error(
        "the lease ended, and with it every lock and wait of this client; stop what they guarded, \
         and acquire them again"
    )]
    LeaseEnded,

    /// The holds and waits of a client, a tenant or the server are at their [limit](crate::limits).
    #[error("{0}")]
    Limit(Box<str>),

    /// The server did not admit this client, or its credential has no permit for the lock.
    #[error("{0}")]
    Refused(Box<str>),

    /// No server answered in time.
    #[error("{0}")]
    Unreachable(Box<str>),

    /// A name, an address or a setting makes no sense.
    #[error("{0}")]
    Invalid(Box<str>),

    /// The client was made before a `fork`, and this is the child.
    #[error("this client and its locks belong to the parent process; connect again after fork")]
    Forked,

    /// The kernel refused, or the server's directory is damaged.
    #[error("{0}")]
    System(Box<str>),
}

impl From<farlane_fabric::Error> for Error {
    fn from(error: farlane_fabric::Error) -> Self {
        use farlane_fabric::Error::*;
        let text = error.to_string().into();
        match error {
            Invalid(_) | TooLarge { .. } | InUse(_) => Self::Invalid(text),
            Unreachable(_) | TimedOut | PeerLost(_) | Closed | Cancelled => Self::Unreachable(text),
            Refused(_) | NoLane { .. } | Revoked | Protocol(_) => Self::Refused(text),
            Forked => Self::Forked,
            _ => Self::System(text),
        }
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> During<T> for Result<T, E> {
    fn during(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| Error::System(format!("cannot {action}: {}", error.into()).into()))
    }
}
