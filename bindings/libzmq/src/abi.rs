//! How arguments come from C, and how results and errors go back.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::time::Duration;

use farlane_mq::Error;

use crate::zmq;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T, E = Errno> = std::result::Result<T, E>;

impl Errno {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const BADF: Self = Self(libc::EBADF);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const FAULT: Self = Self(libc::EFAULT);
    pub const INVAL: Self = Self(libc::EINVAL);
    pub const NOMEM: Self = Self(libc::ENOMEM);
    pub const NOTSOCK: Self = Self(libc::ENOTSOCK);
    pub const NOTSUP: Self = Self(libc::ENOTSUP);
    pub const PROTONOSUPPORT: Self = Self(libc::EPROTONOSUPPORT);

    pub const FSM: Self = Self(zmq::HAUSNUMERO + 51);
    pub const NOCOMPATPROTO: Self = Self(zmq::HAUSNUMERO + 52);
    pub const TERM: Self = Self(zmq::HAUSNUMERO + 53);
    pub const MTHREAD: Self = Self(zmq::HAUSNUMERO + 54);

    /// Fails with this unless the condition holds.
    #[inline(always)]
    pub fn unless(self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::NotReady => Self::AGAIN,
            Error::Interrupted => Self(libc::EINTR),
            Error::Terminated | Error::Forked => Self::TERM,
            Error::NoTransport(scheme) if &*scheme == "udp" => Self::NOCOMPATPROTO,
            Error::NoTransport(_) => Self::PROTONOSUPPORT,
            Error::NoEndpoint(_) => Self(libc::ENOENT),
            Error::Unsupported { .. } => Self::NOTSUP,
            Error::OutOfTurn(_) => Self::FSM,
            Error::Unroutable => Self(libc::EHOSTUNREACH),
            Error::TooLarge { .. } => Self(libc::EMSGSIZE),
            Error::System { errno, .. } => Self(errno),
            // No program that was written for libzmq could explain it.
            Error::Fabric(error) => {
                complain(format_args!("{error}"));
                Self::INVAL
            }
            _ => Self::INVAL,
        }
    }
}

/// Writes a line to standard error in one piece, since many processes may share it.
pub fn complain(text: std::fmt::Arguments) {
    let line = format!("farlane[{}]: {text}\n", std::process::id());
    let _ = io::stderr().write_all(line.as_bytes());
}

/// What a call gives to C, and the value by which it says that it has failed.
pub trait Answer {
    const FAILURE: Self;
}

impl Answer for c_int {
    const FAILURE: Self = -1;
}

impl Answer for c_long {
    const FAILURE: Self = -1;
}

impl<T> Answer for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

/// Runs a call, and turns its error or its panic into `errno`.
#[inline(always)]
pub fn answer<T: Answer>(call: impl FnOnce() -> Result<T>) -> T {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    outcome.unwrap_or(Err(Errno(libc::ENOTRECOVERABLE))).unwrap_or_else(|Errno(number)| {
        nix::errno::Errno::set_raw(number);
        T::FAILURE
    })
}

/// As [`answer`], for a call that gives 0.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    answer(|| call().map(|()| 0))
}

/// A negative number is for ever.
pub fn millis(count: impl Into<i64>) -> Option<Duration> {
    u64::try_from(count.into()).ok().map(Duration::from_millis)
}

/// A string from C, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<'a>(Option<&'a c_char>);

impl<'a> Text<'a> {
    pub fn is_null(self) -> bool {
        self.0.is_none()
    }

    pub fn get(self) -> Result<&'a str> {
        // SAFETY: only C makes one, and ends it with a zero.
        let text = unsafe { CStr::from_ptr(self.0.ok_or(Errno::INVAL)?) };
        text.to_str().or(Err(Errno::INVAL))
    }
}

/// The start of an array from C, whose length comes as another argument. An empty one may be null.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T> Array<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// # Safety
    /// C has said that it has `len` elements, which last as long as the slice is kept.
    #[inline(always)]
    pub unsafe fn slice<'a>(&self, len: usize) -> Result<&'a [T]> {
        // SAFETY: the caller vouches for it.
        self.pointer(len).map(|slice| unsafe { slice.as_ref() })
    }

    /// # Safety
    /// As for [`slice`](Self::slice), and they may be written.
    #[inline(always)]
    pub unsafe fn slice_mut<'a>(self, len: usize) -> Result<&'a mut [T]> {
        // SAFETY: the caller vouches for it.
        self.pointer(len).map(|mut slice| unsafe { slice.as_mut() })
    }

    #[inline(always)]
    fn pointer(&self, len: usize) -> Result<NonNull<[T]>> {
        let start = NonNull::new(self.0).or((len == 0).then(NonNull::dangling));
        let len = len.min(isize::MAX as usize / size_of::<T>());
        Ok(NonNull::slice_from_raw_parts(start.ok_or(Errno::FAULT)?, len))
    }
}
