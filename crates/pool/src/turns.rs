//! Who may change the file, told by locks that the kernel drops when their holder dies.
//!
//! The writer holds byte 0. A reader of generation `g` shares byte `1 + g`, and the writer leaves
//! the image alone while there is a reader of an older generation than its own.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use farlane_fabric::parts::PrivateFd;
use libc::{F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use rustix::fs::{Mode, OFlags};

use crate::disk::above_stdio;
use crate::error::During;
use crate::{Error, Result};

const REOPENING: &str = "open the pool through /proc";

/// The file, opened once more, since a mapping would keep its locks alive.
pub enum Turns {
    /// A forked child shares it, and so keeps the commit that it sees.
    Reader(OwnedFd),
    /// A forked child does not.
    Writer(PrivateFd),
}

fn reopen(file: BorrowedFd, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).and_then(above_stdio)
}

impl Turns {
    /// Keeps the image from changing, while a reader finds out which generation it has.
    pub fn of_reader(file: BorrowedFd) -> Result<Self> {
        let turns = Self::Reader(reopen(file, OFlags::RDONLY).during(REOPENING)?);
        turns.call(F_OFD_SETLK, F_RDLCK, 1, 0).during("lock the pool").map(|_| turns)
    }

    pub fn of_writer(file: BorrowedFd, wait: bool) -> Result<Self> {
        let turns = Self::Writer(PrivateFd::open(|| reopen(file, OFlags::RDWR)).during(REOPENING)?);
        match turns.call(if wait { F_OFD_SETLKW } else { F_OFD_SETLK }, F_WRLCK, 0, 1) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Error::Busy),
            locked => locked.during("lock the pool").map(|_| turns),
        }
    }

    /// After that, keeps it from going beyond this generation.
    pub fn hold_from(&self, generation: u64) -> Result<()> {
        self.call(F_OFD_SETLK, F_UNLCK, 1, generation).during("lock the pool").map(drop)
    }

    pub fn has_readers_before(&self, generation: u64) -> bool {
        !matches!(self.call(F_OFD_GETLK, F_WRLCK, 1, generation), Ok(F_UNLCK))
    }

    /// A `len` of 0 has no end.
    fn call(&self, command: c_int, kind: c_int, start: u64, len: u64) -> io::Result<c_int> {
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: start as _,
            l_len: len as _,
            l_pid: 0,
        };
        let file = match self {
            Self::Reader(file) => file.as_fd(),
            Self::Writer(file) => file.as_fd(),
        };
        // SAFETY: these commands take a pointer to a `flock`.
        while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(lock.l_type.into())
    }
}
