//! Registered memory and its keys.

mod atomic;
mod backing;
mod builder;
mod descriptor;
mod grant;
mod import;
mod key;
mod pin;
mod rights;
mod window;
mod word;

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

pub(crate) use atomic::Atomic;
pub(crate) use backing::Backing;
pub use builder::{Addressing, RegionBuilder};
pub use descriptor::{Descriptor, MemoryKind, RemoteKey};
pub(crate) use descriptor::{Extent, Issuer};
pub(crate) use grant::{Entered, Grant, STATUS_BYTES};
pub use import::Import;
pub(crate) use import::{Mapped, Route, WeakImport};
pub use key::LocalKey;
pub(crate) use key::part_of;
use key::{Registration, resolve};
pub use pin::Unpinned;
pub(crate) use pin::{Pin, Protection, Reservation, Target};
pub use rights::Rights;
pub use window::Window;
use window::Windows;
pub use word::Word;

use crate::memory::Span;
use crate::sys::lock;
use crate::{Domain, Error, Result};

/// Registered memory, with a range of addresses and rights.
///
/// Peers may be changing it at any moment, so it offers copies and atomics, and a slice of it
/// is `unsafe`. Its methods take offsets from the first byte, whatever the addressing.
/// Copies that overlap in time, whoever makes them, leave each byte as one of them had it.
/// Dropping it [revokes](Self::revoke) it.
pub struct Region {
    registration: Registration,
    windows: Arc<Windows>,
}

impl Region {
    fn new(domain: &Domain, backing: Backing, base: u64, rights: Rights) -> Result<Self> {
        let span = backing.span;
        let registration =
            Registration::new(domain, Arc::new(backing), span, (base, rights), false)?;
        Ok(Self { registration, windows: Arc::default() })
    }

    /// What a peer needs to reach the region.
    pub fn descriptor(&self) -> Descriptor {
        self.local_key().grant.descriptor
    }

    /// Names the region's bytes in operations.
    #[inline]
    pub fn local_key(&self) -> &LocalKey {
        &self.registration.key
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.span().len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.span().is_empty()
    }

    /// Fills `bytes` from the region.
    #[inline]
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self.reach(offset, bytes.len(), false)?;
        // SAFETY: the region keeps the source mapped, and `bytes` is the caller's to overwrite.
        unsafe { Span::of_mut(bytes).copy_from(source) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the region. Only a read-only mapping refuses its owner.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.reach(offset, bytes.len(), true)?;
        fence(Ordering::Release);
        // SAFETY: the region keeps the target mapped, and `reach` saw that it is writable.
        unsafe { target.copy_from(Span::of(bytes)) };
        Ok(())
    }

    /// A copy of the bytes at these offsets.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>> {
        let range = resolve(range, self.len());
        let mut bytes = crate::Buffer::zeroed(self.local_key().reach(range.clone())?.len())?;
        self.read_at(range.start, &mut bytes)?;
        Ok(bytes.into_vec())
    }

    /// The word at `offset`, to watch, or to change atomically along with peers.
    #[inline]
    pub fn word(&self, offset: usize) -> Result<Word<'_>> {
        let word = self.reach(offset, 8, true)?;
        // SAFETY: the region keeps the word mapped, and `reach` saw that it is writable.
        let word = unsafe { word.word() }.ok_or(Error::Misaligned(offset as u64))?;
        Ok(Word { backing: &self.local_key().backing, word })
    }

    /// Where the bytes are. They stay there for as long as the region lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span().start()
    }

    /// The bytes, in place.
    ///
    /// # Safety
    /// No peer, operation or thread changes them while the slice lives.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the region keeps them mapped, and the caller vouches for the rest.
        unsafe { self.span().as_slice() }
    }

    /// The bytes, in place, to change.
    ///
    /// # Safety
    /// No peer or operation touches them while the slice lives, and they are not a read-only mapping.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the region keeps them mapped, and the caller vouches for the rest.
        unsafe { self.span().as_mut_slice() }
    }

    /// A narrower key to the bytes at these offsets, with some of the region's rights.
    pub fn window(&self, range: impl RangeBounds<usize>, rights: Rights) -> Result<Window> {
        self.window_in(&self.registration.domain, range, rights)
    }

    /// A [`window`](Self::window) in another domain: how one region joins several.
    pub fn window_in(
        &self,
        domain: &Domain,
        range: impl RangeBounds<usize>,
        rights: Rights,
    ) -> Result<Window> {
        let (range, extent) = (resolve(range, self.len()), self.descriptor().extent);
        extent.require(rights)?;
        let span = self.local_key().reach(range.clone())?;
        let (backing, base) = (self.local_key().backing.clone(), extent.base + range.start as u64);
        let registration = Registration::new(domain, backing, span, (base, rights), true)?;
        let grant = registration.key.grant.clone();
        lock(&self.windows).insert(grant.descriptor.key, grant);
        Ok(Window { registration, siblings: Arc::downgrade(&self.windows) })
    }

    /// Another region of the same memory, in any domain and with some of this one's rights. It is
    /// revoked by itself, and unlike a window it is mapped by peers.
    ///
    /// So a peer that ignores its revocation can go on changing the memory, if it ever could.
    pub fn alias(&self, domain: &Domain, rights: Rights) -> Result<Self> {
        let (extent, backing) = (self.descriptor().extent, self.local_key().backing.clone());
        extent.require(rights)?;
        let span = backing.span;
        let registration = Registration::new(domain, backing, span, (extent.base, rights), false)?;
        Ok(Self { registration, windows: Arc::default() })
    }

    /// Ends the region's keys and its windows', as dropping does.
    ///
    /// A peer's mapping cannot be taken back, which is why this consumes the region: whatever
    /// such a peer still writes goes to memory that the program can no longer see.
    pub fn revoke(self) {}

    /// Revokes the region and gives back the memory that was [registered](Domain::register).
    ///
    /// `None` if that was no `T`, or if a window, a local key or an unfinished operation still
    /// refers to it; the memory is then freed along with the last of those.
    pub fn into_inner<T: 'static>(self) -> Option<T> {
        let backing = self.local_key().backing.clone();
        drop(self);
        Some(*Arc::into_inner(backing)?.into_brought()?.downcast().ok()?)
    }

    #[inline]
    fn span(&self) -> Span {
        self.local_key().grant.span()
    }

    #[inline]
    fn reach(&self, offset: usize, len: usize, to_write: bool) -> Result<Span> {
        let key = self.local_key();
        if to_write && !key.backing.writable {
            return Err(Error::Denied(Rights::LOCAL_WRITE));
        }
        let span = key.reach(offset..offset.saturating_add(len))?;
        key.backing.prepare(span, to_write)?;
        Ok(span)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        lock(&self.windows).values().for_each(|window| window.revoke());
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Region").field(&self.descriptor().extent).finish()
    }
}

impl From<&Region> for Descriptor {
    fn from(region: &Region) -> Self {
        region.descriptor()
    }
}
