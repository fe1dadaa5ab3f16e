//! The owner's side of a key: what it reaches, and whether it still does.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use super::pin::Pins;
use super::{Atomic, Backing, Descriptor, Pin, Protection, Rights, Unpinned};
use crate::error::{Error, Result};
use crate::memory::{Gather, MemoryFile, Pages, Span};
use crate::sys::fork::Generation;

/// The size of the file whose one word tells mapping peers that the key is revoked.
pub(crate) const STATUS_BYTES: usize = 8;

/// More than a lane that copies takes or gives at once.
const FILE_BYTES_AT_ONCE: usize = 256 << 10;

/// What a remote key reaches.
pub(crate) struct Grant {
    pub descriptor: Descriptor,
    span: Span,
    is_window: bool,
    /// `None` once revoked. Serving holds it shared for one copy or one system call, so a
    /// revocation never waits for a peer.
    gate: RwLock<Option<Live>>,
    revoked: AtomicBool,
    generation: Generation,
}

struct Live {
    /// What peers' devices use: regions of their own, and windows of the backing's. They end first.
    regions: Pins,
    windows: Pins,
    backing: Arc<Backing>,
    /// Made for the first peer that maps the region.
    status: OnceLock<MemoryFile>,
}

impl Grant {
    pub fn new(descriptor: Descriptor, backing: Arc<Backing>, span: Span, is_window: bool) -> Self {
        Self {
            descriptor,
            span,
            is_window,
            gate: RwLock::new(Some(Live {
                regions: Pins::default(),
                windows: Pins::default(),
                backing,
                status: OnceLock::new(),
            })),
            revoked: AtomicBool::new(false),
            generation: Generation::current(),
        }
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Ordering::Acquire)
    }

    /// Keeps the key valid and its memory mapped while the result lives.
    #[inline]
    pub fn enter(&self) -> Result<Entered<'_>> {
        let gate = self.gate.read().unwrap_or_else(PoisonError::into_inner);
        if gate.is_none() {
            return Err(Error::Revoked);
        }
        Ok(Entered { grant: self, gate })
    }

    /// Enters, and prepares the next bytes of a write that has been under way for some time.
    pub fn enter_to_write(&self, targets: &Gather) -> Result<Entered<'_>> {
        let entered = self.enter()?;
        if entered.live().backing.can_shrink {
            entered.prepare_first(&mut targets.spans().to_vec(), true)?;
        }
        Ok(entered)
    }

    /// Once this returns, neither this process nor its devices serve a byte under the key.
    pub fn revoke(&self) {
        // A forked child has only a copy of the key, and the status word is its parent's.
        if !self.generation.is_current() {
            return self.revoked.store(true, Ordering::Release);
        }
        // Held until the pins have ended too, so that no second revocation returns before then.
        let mut gate = self.gate.write().unwrap_or_else(PoisonError::into_inner);
        let live = gate.take();
        self.revoked.store(true, Ordering::Release);
        if let Some(status) = live.as_ref().and_then(|live| live.status.get()) {
            status.mapping.word(0).store(1, Ordering::SeqCst);
        }
    }
}

/// A grant that cannot be revoked for the moment.
pub(crate) struct Entered<'a> {
    grant: &'a Grant,
    gate: RwLockReadGuard<'a, Option<Live>>,
}

impl Entered<'_> {
    #[inline]
    fn live(&self) -> &Live {
        self.gate.as_ref().expect("`enter` saw the key live, and the lock is still held")
    }

    /// The bytes at `address`, checked against the key's range.
    #[inline]
    pub fn locate(&self, address: u64, length: u64) -> Result<Span> {
        let offset = self.grant.descriptor.extent.locate(address, length)?;
        Ok(self.grant.span.part(offset, length as usize))
    }

    /// Gets some of the key's bytes ready to be touched now.
    #[inline]
    pub fn prepare(&self, span: Span, to_write: bool) -> Result<()> {
        self.live().backing.prepare(span, to_write)
    }

    /// Prepares those of `spans` that are the key's. In a file, whose pages may have to be
    /// fetched, it cuts the list short instead of preparing much.
    pub fn prepare_first(&self, spans: &mut Vec<Span>, to_write: bool) -> Result<()> {
        let mut left = FILE_BYTES_AT_ONCE;
        if !self.live().backing.can_shrink {
            return self.prepare(Span::EMPTY, to_write);
        }
        for (index, span) in spans.iter_mut().enumerate() {
            if self.grant.span.contains(*span) {
                *span = span.take(left);
                self.prepare(*span, to_write)?;
                left -= span.len();
            }
            if left == 0 {
                spans.truncate(index + 1);
                break;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The word is one of the key's, which has the atomic right.
    pub unsafe fn apply(&self, atomic: Atomic, word: Span, address: u64) -> Result<u64> {
        self.prepare(word, true)?;
        // SAFETY: the word is the backing's, and the right made it writable.
        unsafe { self.live().backing.atomics.apply(atomic, word, address) }
    }

    /// Whether a peer that maps the region may use its processor's atomics on it.
    pub fn lends_atomics(&self) -> bool {
        self.grant.descriptor.rights().contains(Rights::REMOTE_ATOMIC)
            && self.live().backing.atomics.claim_for_processors()
    }

    /// How many bytes an [export](Self::export) may have to pin.
    pub fn left_to_pin(&self, protection: &Arc<dyn Protection>) -> usize {
        let Live { regions, backing, .. } = self.live();
        let is_done =
            regions.has(protection) || (self.grant.is_window && backing.pins.has(protection));
        if is_done { 0 } else { backing.span.len() }
    }

    /// What a peer's device can use, which must be let go of before this is, and whether it covers
    /// atomics. `None` if there is nothing for a device to do.
    pub fn export(
        &self,
        protection: &Arc<dyn Protection>,
        has_atomics: bool,
        may_reserve: bool,
    ) -> Option<Result<(Arc<Pin>, bool), Unpinned>> {
        let (Live { regions, windows, backing, .. }, span) = (self.live(), self.grant.span);
        let mut rights = self.grant.descriptor.rights() - Rights::LOCAL_WRITE;
        if let Err(why) = backing.check_pinnable(span) {
            return Some(Err(why));
        }
        let atomics = has_atomics
            && rights.contains(Rights::REMOTE_ATOMIC)
            && backing.atomics.is_open_to(protection);
        rights.set(Rights::REMOTE_ATOMIC, atomics);
        if span.is_empty() || rights.is_empty() {
            return None;
        }
        let window = || {
            protection
                .clone()
                .window(&|| backing.pin(protection).ok(), span, rights)
                .ok_or(Unpinned::Refused)
        };
        // SAFETY: the backing outlives the pin, and is writable if the rights say so.
        let region =
            || unsafe { protection.clone().pin(span, rights) }.map_err(|why| backing.explain(why));
        let window = (self.grant.is_window && may_reserve && backing.writable)
            .then(|| windows.get_or_make(protection, false, window));
        let pin = window
            .filter(Result::is_ok)
            .unwrap_or_else(|| regions.get_or_make(protection, true, region));
        if let Err(why) = pin {
            tracing::warn!("serving a region of {} bytes without the device: {why}", span.len());
        }
        Some(pin.map(|pin| (pin, atomics && backing.atomics.claim_for(protection))))
    }

    /// The memory and status files for a trusted peer, unless it has to be served.
    pub fn files(&self) -> Option<[BorrowedFd<'_>; 2]> {
        let Live { backing, status, .. } = self.live();
        let rights = self.grant.descriptor.rights() - Rights::LOCAL_WRITE;
        let memory =
            backing.file(rights).filter(|_| !self.grant.is_window && !rights.is_empty())?;
        if status.get().is_none() {
            let file = MemoryFile::new("farlane-status", STATUS_BYTES, Pages::default(), false);
            let _ = status.set(file.ok()?);
        }
        Some([memory, status.get()?.file.as_fd()])
    }
}
