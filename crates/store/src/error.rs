//! What can go wrong, and what to do about it.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Deserializer, Serialize};

/// The result of a call or a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed: a kind for programs, and a message with the remedy for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    #[serde(deserialize_with = "printable")]
    message: String,
}

/// What kind of [`Error`] it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a name or a setting makes no sense.
    Invalid,
    /// A range passes the end of the volume, or of the initiator's memory. Nothing was changed.
    OutOfRange,
    /// A range is not one of whole sectors. Nothing was changed.
    Misaligned,
    /// A size or a count is over its [limit](crate::limits). Nothing was changed.
    TooLarge,
    /// A message is damaged, unknown or out of turn. Nothing was changed.
    Malformed,
    /// The volume cannot be changed.
    ReadOnly,
    /// The volume is bound to a lock, and the token is missing or is not the newest. This try changed
    /// nothing; one before a broken connection may have.
    Fenced,
    /// The disk or the target's memory is full. The request's own range may have changed in part.
    NoSpace,
    /// The disk failed this request.
    Io,
    /// The disk has failed a flush, and no later one succeeds until the target is restarted.
    FlushFailed,
    /// The target restarted, and writes that were complete but not flushed may be gone.
    WritesLost,
    /// No volume has that name.
    NotFound,
    /// A volume has that name already.
    Exists,
    /// Someone else is using the volume, the file, the directory or the address.
    InUse,
    /// The name now belongs to another volume than the one that was opened.
    Replaced,
    /// Nobody answered in time. A request that fails so may have taken effect.
    Unreachable,
    /// The peer did not admit this end, or has no lane in common with it.
    Refused,
    /// The queue has as many requests as it takes.
    Full,
    /// Anything else, including kinds that a later version has added.
    #[serde(other)]
    Other,
}

impl ErrorKind {
    #[cold]
    pub(crate) fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    /// What kind it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// A peer's words go into logs and onto terminals, where they must stay text.
pub(crate) fn printable<'de, D: Deserializer<'de>>(text: D) -> Result<String, D::Error> {
    let harmless = |c: char| if c.is_control() { '?' } else { c };
    Ok(String::deserialize(text)?.chars().take(8192).map(harmless).collect())
}

impl From<farlane_fabric::Error> for Error {
    fn from(error: farlane_fabric::Error) -> Self {
        use farlane_fabric::Error::*;
        let kind = match error {
            Invalid(_) => ErrorKind::Invalid,
            Overrun { .. } | Underrun { .. } => ErrorKind::OutOfRange,
            TooLarge { .. } => ErrorKind::TooLarge,
            InUse(_) => ErrorKind::InUse,
            Unreachable(_) | TimedOut | PeerLost(_) | Closed | Cancelled => ErrorKind::Unreachable,
            Refused(_) | NoLane { .. } | Stale | Revoked | WrongDomain | Denied(_) => {
                ErrorKind::Refused
            }
            Protocol(_) => ErrorKind::Malformed,
            _ => ErrorKind::Other,
        };
        kind.because(error)
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let (kind, remedy) = match error.raw_os_error().unwrap_or(0) {
                libc::ENOSPC | libc::EDQUOT => {
                    (ErrorKind::NoSpace, "; make room on the target's disk")
                }
                libc::EFBIG => (
                    ErrorKind::NoSpace,
                    "; the file system, or `ulimit -f`, allows no file so large",
                ),
                libc::ENOMEM => (ErrorKind::NoSpace, "; free some memory, or raise `ulimit -v`"),
                libc::EMFILE => (ErrorKind::Io, "; raise the descriptor limit with `ulimit -n`"),
                libc::EBUSY => (ErrorKind::InUse, "; unmount it, or stop whatever has it open"),
                _ => (ErrorKind::Io, ""),
            };
            kind.because(format_args!("cannot {action}: {error}{remedy}"))
        })
    }
}
