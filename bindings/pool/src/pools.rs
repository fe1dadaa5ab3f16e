//! The pools of this process, found by address or by tag with no lock.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use farlane_fabric::parts::lock;
use farlane_pool::Kind;
use farlane_pool::parts::{Image, SLOT, ZONE};

use crate::compiled::HOT;
use crate::failure::{Code, Failure, Result};
use crate::symbols::Symbols;

const SLOTS: usize = ((ZONE.end - ZONE.start) / SLOT) as usize;

/// A slot of addresses, and the pool that begins there. A `farlane_pool *` points at one, so that
/// a handle or a pointer that outlives its pool leads to nothing worse than an empty place.
pub struct Place {
    /// The reference to its first byte.
    origin: AtomicU64,
    /// It is 0 when the place is empty.
    size: AtomicU64,
    /// Its pool was opened before a `fork`, when another thread may have held the lock.
    is_inherited: AtomicBool,
    open: Mutex<Option<Box<Open>>>,
}

pub struct Open {
    pub image: Image,
    pub path: String,
    pub flags: u32,
    pub symbols: Symbols,
    /// When this process's addresses were last recorded in it.
    pub recorded: Option<Instant>,
    /// Those addresses, in order.
    pub fleeting: Vec<Range<u64>>,
    /// Whether `malloc` has said why it fails.
    pub has_complained: bool,
    /// Whether a commit has said that a pointer would dangle.
    pub has_warned: bool,
}

static PLACES: [Place; SLOTS] = [const { Place::empty() }; SLOTS];
/// One more than the index of a place, or 0: of the last pool in each slot, and of each tag.
static BY_SLOT: [AtomicU16; SLOTS] = [const { AtomicU16::new(0) }; SLOTS];
static BY_TAG: [AtomicU16; 1 << 16] = [const { AtomicU16::new(0) }; 1 << 16];

#[inline]
fn follow(entry: &AtomicU16) -> Option<&'static Place> {
    PLACES.get(usize::from(entry.load(Acquire)).wrapping_sub(1))
}

/// The place whose pool has this address, or had it.
#[inline]
pub fn around(address: u64) -> Option<&'static Place> {
    BY_SLOT.get((address.wrapping_sub(ZONE.start) / SLOT) as usize).and_then(follow)
}

/// The reference to an address in an open pool.
#[inline]
pub fn to_reference(address: u64) -> Option<u64> {
    let place = around(address)?;
    let offset = address - place.base();
    (offset < place.size.load(Acquire)).then(|| place.origin.load(Relaxed) + offset)
}

/// The address of a reference into an open pool.
#[inline]
pub fn to_address(reference: u64) -> Option<u64> {
    let place = follow(&BY_TAG[(reference >> 48) as usize])?;
    let (size, offset) =
        (place.size.load(Acquire), reference.wrapping_sub(place.origin.load(Relaxed)));
    (offset < size).then(|| place.base() + offset)
}

/// In the child of a `fork`, the parent's pools stay mapped and are no longer heaps.
pub fn disown() {
    let open = PLACES.iter().filter(|place| place.size.load(Relaxed) > 0);
    open.for_each(|place| place.is_inherited.store(true, Relaxed));
}

impl Place {
    const fn empty() -> Self {
        Self {
            origin: AtomicU64::new(0),
            size: AtomicU64::new(0),
            is_inherited: AtomicBool::new(false),
            open: Mutex::new(None),
        }
    }

    pub fn of_handle(handle: *const Self) -> Option<&'static Self> {
        PLACES.get(handle.addr().wrapping_sub(PLACES.as_ptr().addr()) / size_of::<Self>())
    }

    fn index(&self) -> usize {
        (std::ptr::from_ref(self).addr() - PLACES.as_ptr().addr()) / size_of::<Self>()
    }

    #[inline]
    pub fn base(&self) -> u64 {
        ZONE.start + self.index() as u64 * SLOT
    }

    /// Puts a pool in its place.
    pub fn settle(open: Open) -> Result<&'static Self> {
        static SETTLING: Mutex<()> = Mutex::new(());
        let _alone = lock(&SETTLING);
        let (identity, base) = (*open.image.identity(), open.image.addresses().start);
        let place = &PLACES[((base - ZONE.start) / SLOT) as usize];
        if identity.kind() == Kind::Compiled && to_address(identity.origin()).is_some() {
            let text = "this process has that pool open already, or a snapshot of it, or another \
                        with the same tag; close that first";
            return Err(Failure::new(Code::Busy, text));
        }
        place.origin.store(identity.origin(), Relaxed);
        if identity.kind() == Kind::Compiled {
            BY_TAG[usize::from(identity.tag)].store(place.index() as u16 + 1, Release);
            HOT.offer(identity.origin(), base);
        }
        place.resize(open.image.addresses().end - base);
        *lock(&place.open) = Some(Box::new(open));
        Ok(place)
    }

    pub fn vacate(&self) {
        if let Some(mut open) = self.lock() {
            self.resize(0);
            HOT.withdraw(self.base());
            *open = None;
        }
    }

    /// Runs `work` on its pool, if it has one.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Open) -> T) -> Option<T> {
        let mut guard = self.lock()?;
        let open = guard.as_mut()?;
        let result = work(open);
        let size = open.image.addresses().end - self.base();
        if size != self.size.load(Relaxed) {
            self.resize(size);
        }
        Some(result)
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.origin.load(Relaxed) == self.base()
    }

    pub fn is_inherited(&self) -> bool {
        self.is_inherited.load(Relaxed)
    }

    fn lock(&self) -> Option<MutexGuard<'_, Option<Box<Open>>>> {
        (!self.is_inherited()).then(|| lock(&self.open))
    }

    fn resize(&self, size: u64) {
        let slots = &BY_SLOT[self.index()..][..size.div_ceil(SLOT) as usize];
        slots.iter().for_each(|slot| slot.store(self.index() as u16 + 1, Release));
        self.size.store(size, Release);
        HOT.resize(self.base(), size);
    }
}
