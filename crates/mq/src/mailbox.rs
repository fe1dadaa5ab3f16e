//! How other threads reach a socket.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use farlane_fabric::parts::{Flag, lock};

use crate::Result;
use crate::link::inproc::Caller;
use crate::pipe::PipeId;

pub(crate) enum Letter {
    /// The pipe's inproc peer has news.
    Wake(PipeId),
    Caller(Caller),
    /// The addresses of the host that the pipe connects to, if it has any.
    Resolved(PipeId, Vec<SocketAddr>),
    Terminate,
}

pub(crate) struct Mailbox {
    letters: Mutex<Vec<Letter>>,
    /// Both are set while there are letters: one for a socket that is busy, and one for a sleeper.
    has_letters: AtomicBool,
    bell: Flag,
}

impl Mailbox {
    pub fn new() -> Result<Self> {
        Ok(Self {
            letters: Mutex::default(),
            has_letters: AtomicBool::new(false),
            bell: Flag::new()?,
        })
    }

    pub fn post(&self, letter: Letter) {
        let mut letters = lock(&self.letters);
        letters.push(letter);
        if !self.has_letters.swap(true, Ordering::Relaxed) {
            drop(letters);
            // It is watched for edges, so it need never be lowered.
            self.bell.raise();
        }
    }

    #[inline(always)]
    pub fn has_letters(&self) -> bool {
        self.has_letters.load(Ordering::Relaxed)
    }

    pub fn collect(&self) -> Vec<Letter> {
        let mut letters = lock(&self.letters);
        self.has_letters.store(false, Ordering::Relaxed);
        std::mem::take(&mut letters)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
