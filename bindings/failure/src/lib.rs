//! Every service's errors as one set of kinds, for C's codes and Python's exceptions.

use std::fmt::Display;
use std::io;

/// How a call went. Later releases may add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    /// It succeeded.
    Ok = 0,
    /// It failed in a way that no other status names.
    Failed = 1,
    /// An argument, an address or a setting makes no sense, or is over its limit.
    Invalid = 2,
    /// A range passes the end, or is not aligned. Nothing was changed.
    OutOfRange = 3,
    /// The time ran out.
    TimedOut = 4,
    /// Nobody answered at the address. A request that fails so may have taken effect.
    Unreachable = 5,
    /// The connection has ended, or the handle was closed.
    Closed = 6,
    /// The peer, a credential or the rights do not allow it.
    Refused = 7,
    /// The region was revoked, or its owner has restarted.
    Revoked = 8,
    /// The volume has had a newer token.
    Fenced = 9,
    /// The lease ended, and with it every lock of the client.
    LeaseEnded = 10,
    /// Nothing has that name.
    NotFound = 11,
    /// Something has that name already.
    Exists = 12,
    /// Another is using it.
    Busy = 13,
    /// A disk, a pool or a quota has no room.
    Full = 14,
    /// A file is damaged, foreign or from a later release.
    Damaged = 15,
    /// Writes that were not yet durable may be gone.
    WritesLost = 16,
    /// The handle belongs to the parent of this process.
    Forked = 17,
    /// The kernel refused.
    SystemCall = 18,
}

/// An error of any service.
#[derive(Debug)]
pub struct Failure {
    /// Its kind.
    pub status: Status,
    /// Its cause and its remedy.
    pub text: String,
    /// The kernel's number for it, or 0.
    pub errno: i32,
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Failure>;

impl Status {
    /// A failure of this kind.
    pub fn because(self, text: impl Display) -> Failure {
        Failure { status: self, text: text.to_string(), errno: 0 }
    }
}

fn system(errno: Option<i32>, text: impl Display) -> Failure {
    let errno = errno.unwrap_or(0);
    let is_missing = io::Error::from_raw_os_error(errno).kind() == io::ErrorKind::NotFound;
    let status = if is_missing { Status::NotFound } else { Status::SystemCall };
    Failure { errno, ..status.because(text) }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        system(error.raw_os_error(), error)
    }
}

impl From<farlane_fabric::Error> for Failure {
    fn from(error: farlane_fabric::Error) -> Self {
        use farlane_fabric::Error::*;
        let status = match error {
            System { errno, .. } => return system(Some(errno), error),
            Invalid(_) | TooLarge { .. } | WrongDomain => Status::Invalid,
            Overrun { .. } | Underrun { .. } | Misaligned(_) => Status::OutOfRange,
            TimedOut => Status::TimedOut,
            Unreachable(_) => Status::Unreachable,
            Closed | PeerLost(_) | Cancelled | Protocol(_) => Status::Closed,
            Denied(_) | Refused(_) | NoLane { .. } => Status::Refused,
            Stale | Revoked => Status::Revoked,
            InUse(_) => Status::Busy,
            Forked => Status::Forked,
            _ => Status::Failed,
        };
        status.because(error)
    }
}

impl From<farlane_mq::Error> for Failure {
    fn from(error: farlane_mq::Error) -> Self {
        use farlane_mq::Error::*;
        let status = match error {
            Fabric(error) => return (*error).into(),
            System { errno, .. } => return system(Some(errno), error),
            NotReady => Status::TimedOut,
            Terminated | Withdrawn => Status::Closed,
            Unroutable => Status::Unreachable,
            Forked => Status::Forked,
            _ => Status::Invalid,
        };
        status.because(error)
    }
}

impl From<farlane_store::Error> for Failure {
    fn from(error: farlane_store::Error) -> Self {
        use farlane_store::ErrorKind::*;
        let status = match error.kind() {
            Invalid | TooLarge => Status::Invalid,
            OutOfRange | Misaligned => Status::OutOfRange,
            ReadOnly | Refused => Status::Refused,
            Fenced => Status::Fenced,
            NoSpace => Status::Full,
            FlushFailed | WritesLost => Status::WritesLost,
            NotFound | Replaced => Status::NotFound,
            Exists => Status::Exists,
            InUse => Status::Busy,
            Unreachable => Status::Unreachable,
            _ => Status::Failed,
        };
        status.because(error)
    }
}

impl From<farlane_lock::Error> for Failure {
    fn from(error: farlane_lock::Error) -> Self {
        use farlane_lock::Error::*;
        let status = match error {
            TimedOut => Status::TimedOut,
            LeaseEnded => Status::LeaseEnded,
            Limit(_) => Status::Full,
            Refused(_) => Status::Refused,
            Unreachable(_) => Status::Unreachable,
            Invalid(_) => Status::Invalid,
            Forked => Status::Forked,
            _ => Status::Failed,
        };
        status.because(error)
    }
}

impl From<farlane_pool::Error> for Failure {
    fn from(error: farlane_pool::Error) -> Self {
        use farlane_pool::Error::*;
        let status = match error {
            Fabric(error) => return error.into(),
            System { ref cause, .. } => return system(cause.raw_os_error(), &error),
            Foreign | Newer(_) | Damaged(_) | Dangling(_) => Status::Damaged,
            Busy => Status::Busy,
            Full(_) => Status::Full,
            ReadOnly => Status::Refused,
            Unsure(_) => Status::WritesLost,
            Forked => Status::Forked,
            _ => Status::Invalid,
        };
        status.because(error)
    }
}
