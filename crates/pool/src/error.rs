//! What can go wrong, and what to do about it.

use std::io;

use crate::Kind;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A file that cannot be opened is left untouched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file does not begin as a pool does.
    #[error("the file is not a pool; name a pool, or a file that does not exist yet")]
    Foreign,

    /// A later release wrote the file.
    #[error("the pool has format {0}, which this release cannot read; upgrade farlane")]
    Newer(u32),

    /// The file was cut short, or changed by something other than farlane.
    #[error("the pool is damaged: {0}; restore it from a snapshot")]
    Damaged(Box<str>),

    /// The pool has a writer already.
    #[error("the pool has a writer already; wait for it to close, or open the pool read-only")]
    Busy,

    /// The pool holds its references in another way than this program does.
    #[error("the pool is {0}, and this program is not; {remedy}", remedy = .0.remedy())]
    Kind(Kind),

    /// Something else is mapped where a pinned pool must be.
    #[error(
        "the pool is pinned at {0:#x}, and that address is taken; close what is there, or build \
         the pool with `farlane cc`, so that it opens at any address"
    )]
    AddressTaken(u64),

    /// A root was made under another layout version.
    #[error(
        "the root {root:?} has layout {stored}, and this program expects {expected}; open it with \
         the program that wrote it, or convert it to a root of another name"
    )]
    #[non_exhaustive]
    Layout {
        /// Its name.
        root: Box<str>,
        /// The version in the pool.
        stored: u32,
        /// The version asked for.
        expected: u32,
    },

    /// A root was made with another type.
    #[error("the root {0:?} holds another type; read it as the type that made it")]
    Type(Box<str>),

    /// The pool cannot grow, or its disk has no room. Nothing was changed.
    #[error("{0}")]
    Full(Box<str>),

    /// A reference leads to no object: it is null, or its object was freed.
    #[error("the reference {0:#x} leads to no object; it is null, or its object was freed")]
    Dangling(u64),

    /// A reference belongs to another pool.
    #[error("the reference {0:#x} belongs to another pool; follow it in the pool that made it")]
    OtherPool(u64),

    /// A reader cannot do that.
    #[error("the pool is open read-only; open it as its writer to do that")]
    ReadOnly,

    /// The disk failed during a commit, which may or may not have taken effect.
    #[error("the disk failed during a commit ({0}); open the pool again to see if it took effect")]
    Unsure(Box<str>),

    /// No remote lookup came between two commits in the time allowed.
    #[error("the pool kept changing during the lookup; allow more time, or read less at once")]
    Unsettled,

    /// The pool was opened before a `fork`, and this is the child.
    #[error("this pool belongs to the parent process; open it again after fork")]
    Forked,

    /// A name or a setting makes no sense.
    #[error("{0}")]
    Invalid(Box<str>),

    /// Publishing, or a remote read, failed.
    #[error(transparent)]
    Fabric(#[from] farlane_fabric::Error),

    /// The kernel refused.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's reason.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn damaged(how: impl Into<Box<str>>) -> Self {
        Self::Damaged(how.into())
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}
