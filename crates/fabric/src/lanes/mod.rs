//! The lanes, behind one trait.

pub(crate) mod ofi;
pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod tls;
pub(crate) mod verbs;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::str::FromStr;

use rdma::Rdma;
use rustix::event::epoll::EventFlags;
use shm::Shm;
use tcp::Tcp;
use tls::Tls;

use crate::memory::{Gather, Span};
use crate::wire::frame::Frame;
use crate::{Buffer, Error, Result};

/// A transport of the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// Shared memory, between processes of one host that trust each other.
    Shm,
    /// RDMA on InfiniBand or RoCE v2, through rdma-core.
    Verbs,
    /// Whatever libfabric reaches, such as EFA, Slingshot or Omni-Path.
    Ofi,
    /// A TCP connection, in TLS if the two ends have credentials.
    Tcp,
}

impl Lane {
    /// Every lane of this build, fastest first.
    pub const ALL: &[Self] = &[Self::Shm, Self::Verbs, Self::Ofi, Self::Tcp];

    /// The lane's name in addresses, flags and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Ofi => "ofi",
            Self::Tcp => "tcp",
        }
    }

    pub(crate) fn missing(self, reason: impl fmt::Display) -> Error {
        Error::NoLane { lane: self, reason: reason.to_string().into() }
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Lane {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lane = Self::ALL.iter().find(|lane| lane.name().eq_ignore_ascii_case(text.trim()));
        lane.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|lane| lane.name()).collect();
            Error::invalid(format!("{text:?} is no lane; use one of {}", names.join(", ")))
        })
    }
}

/// How a lane does its work. Every operation works on every lane, whatever these say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Reads and writes of an allocated region take none of its owner's processor time.
    pub direct_transfers: bool,
    /// Nor do atomics.
    pub direct_atomics: bool,
    /// A borrowed buffer reaches the receiver with no copy.
    pub shared_buffers: bool,
}

/// The [`Link::poll_cost`] of asking the kernel.
const SYSTEM_CALL_COST: usize = 64;

/// One connection's lane: an ordered, reliable stream of bytes each way. No method blocks.
///
/// Only reading reports a failure, and only after every byte that arrived before it, so that
/// the last messages of a peer that has gone are still delivered. It reports it again
/// if asked again.
pub(crate) trait Link: Send {
    fn capabilities(&self) -> Capabilities;

    /// Shows `watch` each descriptor that tells of new bytes, new room or death, with its edges.
    fn watch(&self, watch: &mut dyn FnMut(BorrowedFd, EventFlags) -> Result<()>) -> Result<()>;

    /// Passes on what epoll said of one of them.
    fn signal(&mut self, events: EventFlags);

    /// Whether arrivals show only through a descriptor.
    fn is_socket(&self) -> bool {
        false
    }

    /// How long a look for arrivals takes, if a look at shared memory takes 1.
    fn poll_cost(&self) -> usize {
        1
    }

    /// Takes as many bytes as there is room for, and says how many.
    ///
    /// # Safety
    /// The spans are mapped.
    unsafe fn write(&mut self, spans: &[Span]) -> usize;

    /// How many of the bytes that it took have yet to reach the peer's host.
    fn undelivered(&self) -> u64 {
        0
    }

    /// The next bytes that have arrived, if any. They stay mapped until the next call that
    /// reads, but the peer may be changing them.
    fn peek(&mut self) -> Result<Span>;

    /// As [`peek`](Self::peek), when the next `wanted` bytes are known to be bound for no region.
    fn peek_for(&mut self, _wanted: usize) -> Result<Span> {
        self.peek()
    }

    fn consume(&mut self, count: usize);

    /// Moves some of the next bytes into `targets`, and says how many.
    ///
    /// # Safety
    /// The targets may be overwritten.
    unsafe fn read(&mut self, targets: &mut Gather) -> Result<usize> {
        // SAFETY: the caller vouches for the targets.
        unsafe { read_by_copy(self, targets) }
    }

    /// Asks that new bytes, and new room if `wants_room`, show through a descriptor from now
    /// on. False if there already are some.
    fn park(&mut self, wants_room: bool) -> bool;

    /// Withdraws that request, to spare the peer the trouble.
    fn unpark(&mut self) {}
}

/// A link of any lane. On shm a virtual call would be a good part of a message's cost.
#[expect(clippy::large_enum_variant, reason = "a box would be one more pointer to follow")]
pub(crate) enum AnyLink {
    Shm(Shm),
    Rdma(Box<Rdma>),
    Tcp(Box<Tcp>),
    Tls(Box<Tls>),
}

impl AnyLink {
    #[inline]
    pub fn shm(&mut self) -> Option<&mut Shm> {
        if let Self::Shm(shm) = self { Some(shm) } else { None }
    }

    #[inline]
    pub fn rdma(&mut self) -> Option<&mut Rdma> {
        if let Self::Rdma(rdma) = self { Some(rdma) } else { None }
    }

    /// Whether the peer may be on another host, where it can vanish unannounced, and each write
    /// costs enough that a burst is better written at once.
    #[inline]
    pub fn is_remote(&self) -> bool {
        !matches!(self, Self::Shm(_))
    }

    /// A buffer that the peer can take a message from in place, if that is worth it.
    pub fn buffer(&mut self, len: usize) -> Option<Buffer> {
        match self {
            Self::Shm(shm) if len >= shm::LOAN_FROM => shm.sharing.buffer(len),
            Self::Rdma(rdma) if len >= rdma::FETCH_FROM && rdma.traits.fetches => {
                Some(rdma.outgoing.buffer(len)?.0)
            }
            _ => None,
        }
    }

    /// Leaves such a buffer to the peer, and gives the frame that tells it so.
    pub fn lend(&mut self, buffer: &Buffer) -> Option<Frame<'static>> {
        match self {
            Self::Shm(shm) => shm.sharing.lend(buffer),
            Self::Rdma(rdma) => rdma.outgoing.offer(buffer),
            Self::Tcp(_) | Self::Tls(_) => None,
        }
    }

    /// The lane's means of sharing memory with the peer, if it has them.
    pub fn sharing(&mut self) -> Option<&mut shm::Sharing> {
        self.shm().map(|shm| &mut shm.sharing)
    }

    /// How much it has taken and holds back until the next commit.
    #[inline]
    pub fn backlog(&self) -> usize {
        match self {
            Self::Shm(_) | Self::Tcp(_) => 0,
            Self::Rdma(rdma) => rdma.queue.backlog(),
            Self::Tls(tls) => tls.backlog(),
        }
    }

    /// Makes sure that the peer notices what was written. True if that took work off the backlog.
    #[inline]
    pub fn commit(&mut self) -> bool {
        match self {
            Self::Shm(shm) => shm.commit(),
            Self::Rdma(rdma) => return rdma.post(),
            Self::Tls(tls) => return tls.drain(),
            Self::Tcp(_) => {}
        }
        false
    }
}

impl Deref for AnyLink {
    type Target = dyn Link;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(link) => link,
            Self::Rdma(link) => &**link,
            Self::Tcp(link) => &**link,
            Self::Tls(link) => &**link,
        }
    }
}

impl DerefMut for AnyLink {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(link) => link,
            Self::Rdma(link) => &mut **link,
            Self::Tcp(link) => &mut **link,
            Self::Tls(link) => &mut **link,
        }
    }
}

/// # Safety
/// As for [`Link::read`].
unsafe fn read_by_copy<L: Link + ?Sized>(link: &mut L, targets: &mut Gather) -> Result<usize> {
    let arrived = link.peek()?;
    // SAFETY: `peek` vouches for the source, and the caller for the targets.
    let count = unsafe { targets.fill_from(arrived) };
    link.consume(count);
    Ok(count)
}
