//! The addresses that pools are mapped at, and the tags that stand for them in references.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::{ptr, slice};

use farlane_fabric::parts::{lock, random};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::error::During;
use crate::{Error, Result};

/// Every pool lies in here, where Linux puts nothing unasked: above a program that is not
/// position-independent and a sanitizer's shadow, and below all else.
pub const ZONE: Range<u64> = 0x1100_0000_0000..0x5000_0000_0000;
/// A pool begins at a multiple of this. It may grow across the next, if that is free.
pub const SLOT: u64 = 1 << 36;
const HOMES: Range<u64> = ZONE.start..0x4100_0000_0000;
/// Pools that can be anywhere try these first, to stay out of the way of pinned ones.
const LODGINGS: Range<u64> = HOMES.end..0x4f00_0000_0000;

/// No address of a program's has the top bit set, and small negative numbers have higher tags.
pub const TAGS: Range<u16> = 0x8000..0xfe00;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Pools that one process uses are apt to be open together, so a new one avoids their tags.
static SEEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

pub fn note_tag(tag: u16) {
    lock(&SEEN).insert(tag);
}

pub fn new_tag() -> u16 {
    let (mut seen, first) = (lock(&SEEN), TAGS.start + random::<u16>() % TAGS.len() as u16);
    (first..TAGS.end).chain(TAGS.start..first).find(|&tag| seen.insert(tag)).unwrap_or(first)
}

pub fn is_home(address: u64) -> bool {
    HOMES.contains(&address) && address.is_multiple_of(SLOT)
}

/// An address for a new pinned pool, which is free now.
pub fn new_home(len: u64) -> Result<u64> {
    Mapping::among(slots(HOMES), len).map(|probe| probe.base)
}

/// Every slot of a range, from a random one on.
fn slots(range: Range<u64>) -> impl Iterator<Item = u64> {
    let (count, first) = ((range.end - range.start) / SLOT, u64::from(random::<u32>()));
    (0..count).map(move |index| range.start + (first + index) % count * SLOT)
}

/// One process's view of a pool. It is private, so the file sees nothing of what is written here.
///
/// What lies beyond the last commit is anonymous memory, which no full disk can turn into `SIGBUS`.
pub struct Mapping {
    base: u64,
    len: u64,
    /// Up to here it is of the file.
    shown: u64,
}

impl Mapping {
    /// Zeros, at any address. It is a random one, so that a program which wrongly depends on it
    /// fails at once and not some day.
    pub fn anywhere(len: u64) -> Result<Self> {
        Self::among(slots(LODGINGS).chain(slots(HOMES)), len)
    }

    /// Zeros, at this address.
    pub fn at(base: u64, len: u64) -> Result<Self> {
        let mut mapping = Self { base, len: 0, shown: 0 };
        match mapping.grow(len) {
            Err(Errno::EXIST) => Err(Error::AddressTaken(base)),
            grown => grown.during("map the pool").map(|()| mapping),
        }
    }

    fn among(bases: impl Iterator<Item = u64>, len: u64) -> Result<Self> {
        let mut tries = bases.map(|base| Self::at(base, len));
        let found = tries.find(|it| !matches!(it, Err(Error::AddressTaken(_))));
        found.unwrap_or_else(|| Err(Error::Full("too many pools are open; close some".into())))
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    fn pointer(&self, offset: u64) -> *mut u8 {
        ptr::with_exposed_provenance_mut((self.base + offset) as usize)
    }

    /// Adds zeros, in place.
    pub fn grow(&mut self, len: u64) -> Result<(), Errno> {
        let (end, more) = (self.pointer(self.len).cast(), (len - self.len) as usize);
        let flags = PRIVATE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: this replaces no other mapping.
        let added = unsafe { mm::mmap_anonymous(end, more, ACCESS, flags) }?;
        // Valgrind and emulators take the address only as a hint.
        if added != end {
            // SAFETY: nothing else knows of that mapping.
            let _ = unsafe { mm::munmap(added, more) };
            return Err(Errno::EXIST);
        }
        self.len = len;
        Ok(())
    }

    /// Gives up what lies beyond `len`.
    pub fn shrink(&mut self, len: u64) {
        if len < self.len {
            // SAFETY: the range is this mapping's, and nothing borrows it.
            let _ = unsafe { mm::munmap(self.pointer(len).cast(), (self.len - len) as usize) };
            (self.len, self.shown) = (len, self.shown.min(len));
        }
    }

    /// Shows the file in a range, in place of whatever was there. This frees the page tables too.
    pub fn show(&mut self, file: BorrowedFd, range: Range<u64>) -> Result<()> {
        let part = self.bytes_mut(range.clone());
        let (start, flags) = (part.as_mut_ptr().cast(), PRIVATE | MapFlags::FIXED);
        // SAFETY: the range is this mapping's, and nothing borrows it.
        unsafe { mm::mmap(start, part.len(), ACCESS, flags, file, range.start) }
            .during("map the pool")?;
        if range.start <= self.shown {
            self.shown = self.shown.max(range.end);
        }
        Ok(())
    }

    /// Drops the private copies in a range, so that the file shows again.
    pub fn revert(&mut self, range: Range<u64>) -> Result<(), Errno> {
        let part = self.bytes_mut(range.start.min(self.shown)..range.end.min(self.shown));
        // SAFETY: as above.
        unsafe { mm::madvise(part.as_mut_ptr().cast(), part.len(), Advice::LinuxDontNeed) }
    }

    #[inline]
    pub fn bytes(&self, range: Range<u64>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is mapped. The file under it changes only when no reader of an older
        // commit is left, and then to what is seen here. A C program keeps its threads off what
        // farlane reads: the heap's own words, and everything during a commit.
        unsafe { slice::from_raw_parts(self.pointer(range.start), (range.end - range.start) as _) }
    }

    #[inline]
    pub fn bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        let len = self.bytes(range.clone()).len();
        // SAFETY: as above, and the mapping is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.pointer(range.start), len) }
    }

    pub fn copy(&mut self, from: Range<u64>, to: u64) {
        let (source, len) = (self.bytes(from.clone()).as_ptr(), from.end - from.start);
        // SAFETY: both ranges are mapped, and nothing borrows them.
        unsafe { self.bytes_mut(to..to + len).as_mut_ptr().copy_from(source, len as usize) }
    }

    /// The word at an offset that was read from the pool, and so may be anything.
    #[inline]
    pub fn word(&self, offset: u64) -> Result<u64> {
        Ok(u64::from_le_bytes(self.bytes(self.word_at(offset)?).try_into().expect("it has 8")))
    }

    #[inline]
    pub fn set_word(&mut self, offset: u64, value: u64) -> Result<()> {
        self.bytes_mut(self.word_at(offset)?).copy_from_slice(&value.to_le_bytes());
        Ok(())
    }

    #[inline]
    fn word_at(&self, offset: u64) -> Result<Range<u64>> {
        if (crate::format::IMAGE..=self.len - 8).contains(&offset) {
            Ok(offset..offset + 8)
        } else {
            Err(Error::damaged("its heap was overwritten, as by a write after a free"))
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
