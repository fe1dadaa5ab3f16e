//! Memory that the two ends of a shm connection share beyond its rings.
//!
//! A large message travels as a *loan*: the sender fills a memory file of its own, which the
//! receiver maps once and reads in place. Each connection has its own files, so a peer never
//! sees a message meant for another.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;

use super::control::Control;
use super::layout::Direction;
use crate::error::During;
use crate::limits::{LOAN_BYTES, MAX_LOANS, MAX_MESSAGE};
use crate::memory::{Buffer, Loan, Mapping, MemoryFile, Pages, Receipt};
use crate::sys::cache::prefetch_to_write;
use crate::sys::fork::Generation;
use crate::wire::frame::Frame;
use crate::{Error, Message, Result};

/// Below this, two copies through the ring cost less than a buffer's upkeep.
pub const LOAN_FROM: usize = 32 << 10;

/// A buffer that this end fills.
struct Outgoing {
    mapping: Arc<Mapping>,
    /// Kept until the peer has been sent it.
    file: Option<OwnedFd>,
}

pub(crate) struct Sharing {
    pub(super) control: Control,
    /// The connection's memory file, which has the loan flags.
    flags: Arc<Mapping>,
    directions: [Direction; 2],
    outgoing: Vec<Option<Outgoing>>,
    incoming: Vec<Option<Arc<Mapping>>>,
    generation: Generation,
}

impl Sharing {
    pub(super) fn new(control: Control, flags: Arc<Mapping>, directions: [Direction; 2]) -> Self {
        let (outgoing, incoming) = (Vec::new(), Vec::new());
        Self { control, flags, directions, outgoing, incoming, generation: Generation::current() }
    }

    pub fn send_files(&self, files: &[BorrowedFd]) -> bool {
        self.control.send_files(files)
    }

    pub fn take_files(&mut self) -> Result<Vec<OwnedFd>> {
        self.control.take_files()
    }

    pub(super) fn lent_flag(&self, slot: usize) -> &AtomicU64 {
        self.flags.word(self.directions[0].loan_flag(slot))
    }

    /// The slot's buffer, if neither the program nor the peer has it.
    fn spare(&self, slot: usize) -> Option<&Arc<Mapping>> {
        let mapping = &self.outgoing[slot].as_ref()?.mapping;
        (Arc::strong_count(mapping) == 1 && self.lent_flag(slot).load(Ordering::Acquire) == 0)
            .then_some(mapping)
    }

    /// A buffer that can be lent, unless the peer is keeping too many or memory is short.
    pub fn buffer(&mut self, len: usize) -> Option<Buffer> {
        let size = len.next_power_of_two();
        let slots = || 0..self.outgoing.len();
        // The first that fits, so that a stream keeps to a few buffers, which stay in the cache.
        let fitting =
            slots().find_map(|slot| self.spare(slot).filter(|spare| spare.span().len() == size));
        let mapping = match fitting {
            Some(mapping) => mapping.clone(),
            None => self.make(size)?,
        };
        // The program's last use of the buffer came before its release of the count.
        std::sync::atomic::fence(Ordering::Acquire);
        // SAFETY: this end made the mapping, and its count shows that no other buffer has it.
        Some(unsafe { Buffer::shared(mapping, len) })
    }

    #[cold]
    fn make(&mut self, size: usize) -> Option<Arc<Mapping>> {
        let held: usize =
            self.outgoing.iter().flatten().map(|buffer| buffer.mapping.span().len()).sum();
        let slots = || 0..self.outgoing.len();
        let empty =
            slots().find(|&slot| self.outgoing[slot].is_none()).unwrap_or(self.outgoing.len());
        let slot = if held < LOAN_BYTES && empty < MAX_LOANS {
            empty
        } else {
            let spares = slots().filter_map(|slot| Some((self.spare(slot)?.span().len(), slot)));
            spares.max().filter(|(freed, _)| held - freed < LOAN_BYTES)?.1
        };
        let MemoryFile { file, mapping } =
            MemoryFile::new("farlane-message", size, Pages::default(), false).ok()?;
        let mapping = Arc::new(mapping);
        self.outgoing.resize_with(self.outgoing.len().max(slot + 1), || None);
        self.outgoing[slot] = Some(Outgoing { mapping: mapping.clone(), file: Some(file) });
        Some(mapping)
    }

    /// Lends the buffer to the peer if it is one of this connection's, and gives the frame that
    /// says so.
    pub fn lend(&mut self, buffer: &Buffer) -> Option<Frame<'static>> {
        let mapping = buffer.mapping()?;
        let (slot, outgoing) =
            self.outgoing.iter_mut().enumerate().find_map(|(slot, outgoing)| {
                Some((
                    slot,
                    outgoing.as_mut().filter(|outgoing| Arc::ptr_eq(&outgoing.mapping, mapping))?,
                ))
            })?;
        if let Some(file) = &outgoing.file
            && !self.control.send_files(&[file.as_fd()])
        {
            return None;
        }
        let fresh = outgoing.file.take().is_some();
        self.lent_flag(slot).store(1, Ordering::Relaxed);
        Some(Frame::Loan { slot: slot as u8, fresh, len: buffer.len() as u32 })
    }

    /// Drops the buffers that nobody has, with a frame for each that tells the peer to.
    /// True if some are left for later.
    pub fn trim(&mut self, mut tell: impl FnMut(Frame)) -> bool {
        for slot in 0..self.outgoing.len() {
            if self.spare(slot).is_some() {
                self.outgoing[slot] = None;
                tell(Frame::Forget { slot: slot as u8 });
            }
        }
        self.outgoing.iter().any(Option::is_some)
    }

    /// The message that a loan frame announces. A fresh buffer is mapped `writable` if asked.
    pub fn borrow(&mut self, slot: u8, fresh: bool, len: usize, writable: bool) -> Result<Message> {
        // Both ends' flags were last written by the peer, and are next written here: when an earlier
        // message is dropped, and when this one is answered.
        for direction in self.directions {
            prefetch_to_write(self.flags.word(direction.loan_flag(0)).as_ptr().cast());
        }
        if fresh {
            let files = self.take_files()?;
            let file = files.first().ok_or(Errno::MFILE).during("receive a large message")?;
            let size = rustix::fs::fstat(file).during("receive a large message")?.st_size as usize;
            let mapping = Mapping::of_peer(file.as_fd(), size.min(MAX_MESSAGE), writable)?;
            *self.returned(slot)? = Some(Arc::new(mapping));
        }
        let mapping = self.returned(slot)?.clone().filter(|mapping| len <= mapping.span().len());
        let mapping = mapping.ok_or(Error::Protocol("a loan of more than its buffer"))?;
        let flag = (self.flags.clone(), self.directions[1].loan_flag(slot.into()));
        Ok(Message::lent(Loan {
            bytes: mapping.span().take(len),
            _mapping: mapping,
            _receipt: Receipt { flag, generation: self.generation },
        }))
    }

    pub fn forget(&mut self, slot: u8) -> Result<()> {
        *self.returned(slot)? = None;
        Ok(())
    }

    /// A slot of the peer's that no message here is using, which bounds the mappings it causes.
    fn returned(&mut self, slot: u8) -> Result<&mut Option<Arc<Mapping>>> {
        self.incoming.resize(MAX_LOANS, None);
        self.incoming
            .get_mut(usize::from(slot))
            .filter(|mapping| {
                mapping.as_ref().is_none_or(|mapping| Arc::strong_count(mapping) == 1)
            })
            .ok_or(Error::Protocol("a loan of a buffer that is not the sender's to lend"))
    }
}
