//! What can go wrong, and what to do about it.

use std::io;

use rustix::io::Errno;

/// The result of a call on a socket.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A send that fails has sent nothing, and may be tried again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call would have had to wait, and its timeout is zero or has run out.
    #[error("the socket was not ready in time; poll it, or allow a longer timeout")]
    NotReady,

    /// A signal came, and the socket is [interruptible](crate::Options::interruptible).
    #[error("a signal interrupted the wait; call again")]
    Interrupted,

    /// The context was [shut down](crate::Context::shutdown).
    #[error("the context was shut down; drop the socket")]
    Terminated,

    /// The socket has [withdrawn](crate::Socket::withdraw), and has had its last message.
    #[error("the socket has withdrawn, and nothing more will come; drop it")]
    Withdrawn,

    /// An endpoint, a key or a setting makes no sense.
    #[error("{0}")]
    Invalid(Box<str>),

    /// The endpoint starts with none of the four schemes.
    #[error("{0:?} is no transport; use tcp://, ipc://, inproc:// or far://")]
    NoTransport(Box<str>),

    /// The socket is neither bound nor connected to this endpoint.
    #[error(
        "the socket has no endpoint {0:?}; give one as it was connected, or as bind returned it"
    )]
    NoEndpoint(Box<str>),

    /// A socket of this kind cannot do that.
    #[error("a {kind} socket cannot {action}")]
    Unsupported {
        /// The socket's kind.
        kind: crate::Kind,
        /// What was asked of it.
        action: &'static str,
    },

    /// A REQ or REP socket must send and receive in turn.
    #[error("{0}")]
    OutOfTurn(&'static str),

    /// No peer has the routing identity.
    #[error("no connected peer has that routing identity")]
    Unroutable,

    /// A size is over its [limit](crate::limits).
    #[error("{what}: {size} is over the limit of {limit}")]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// How many there were.
        size: usize,
        /// How many there may be.
        limit: usize,
    },

    /// The socket was made before a `fork`, and this is the child.
    #[error("this socket belongs to the parent process; make a new context after fork")]
    Forked,

    /// The kernel refused.
    #[error("cannot {action}: {}{}", io::Error::from_raw_os_error(*.errno), remedy(*.errno))]
    System {
        /// What was being done.
        action: Box<str>,
        /// The kernel's error number.
        errno: i32,
    },

    /// The fabric refused a `far://` endpoint.
    #[error(transparent)]
    Fabric(Box<farlane_fabric::Error>),
}

impl Error {
    pub(crate) fn invalid(text: impl Into<Box<str>>) -> Self {
        Self::Invalid(text.into())
    }

    pub(crate) fn system(action: impl Into<Box<str>>, errno: Errno) -> Self {
        Self::System { action: action.into(), errno: errno.raw_os_error() }
    }

    /// Refuses a `size` over `limit`.
    #[inline]
    pub(crate) fn at_most(what: &'static str, size: usize, limit: usize) -> Result<()> {
        if size > limit { Err(Self::TooLarge { what, size, limit }) } else { Ok(()) }
    }
}

impl From<farlane_fabric::Error> for Error {
    fn from(error: farlane_fabric::Error) -> Self {
        match error {
            farlane_fabric::Error::System { action, errno } => Self::System { action, errno },
            farlane_fabric::Error::Invalid(text) => Self::Invalid(text),
            error => Self::Fabric(Box::new(error)),
        }
    }
}

fn remedy(errno: i32) -> &'static str {
    match Errno::from_raw_os_error(errno) {
        Errno::MFILE => "; raise the descriptor limit with `ulimit -n`",
        Errno::ADDRINUSE => "; stop what has it, or choose another",
        Errno::ADDRNOTAVAIL | Errno::NODEV => {
            "; bind to an address or interface of this host, or *"
        }
        Errno::NAMETOOLONG => "; a socket's path has at most 107 bytes",
        _ => "",
    }
}
