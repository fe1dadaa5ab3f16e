//! Memory files and their mappings.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::Span;
use crate::error::{During, Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// A mapping, unmapped on drop.
#[derive(Debug)]
pub struct Mapping(Span);

impl Mapping {
    pub fn new(file: BorrowedFd, len: usize, writable: bool) -> Result<Self> {
        Self::with_flags(file, len, writable, MapFlags::empty())
            .during(format!("map {len} bytes of shared memory"))
    }

    /// Zeros that no other process has, on this NUMA node if there is room.
    pub fn private(len: usize, numa_node: Option<u32>) -> Result<Self, Errno> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        if let Some(node) = numa_node.map(|node| node as usize) {
            let mut nodes = vec![0u64; node / 64 + 1];
            nodes[node / 64] = 1 << (node % 64);
            // SAFETY: this changes no byte, and the kernel reads one bit fewer than it is told.
            // Where a sandbox refuses, the memory is merely further away.
            unsafe {
                libc::syscall(
                    libc::SYS_mbind,
                    start,
                    len,
                    libc::MPOL_PREFERRED,
                    nodes.as_ptr(),
                    nodes.len() * 64 + 1,
                    0,
                );
            }
        }
        Ok(Self(Span::new(start.cast(), len)))
    }

    /// Maps a memory file that a peer sent, provided that it cannot shrink below `len`.
    pub fn of_peer(file: BorrowedFd, len: usize, writable: bool) -> Result<Self> {
        if !is_sealed(file, len) {
            return Err(Error::Protocol("a memory file that is too short or could shrink"));
        }
        Self::new(file, len, writable)
    }

    fn with_flags(
        file: BorrowedFd,
        len: usize,
        writable: bool,
        flags: MapFlags,
    ) -> Result<Self, Errno> {
        if len == 0 {
            return Ok(Self(Span::EMPTY));
        }
        let protection =
            if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED | flags, file, 0)
        }?;
        Ok(Self(Span::new(start.cast(), len)))
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }

    /// The word at `offset`. In a read-only mapping it allows relaxed loads only.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the mapping outlives the reference.
        unsafe { self.0.part(offset, 8).word() }.expect("offsets of words are multiples of 8")
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: this value made the mapping, and users of its span keep the value alive.
            let _ = unsafe { mm::munmap(self.0.start().cast(), self.0.len()) };
        }
    }
}

/// Whether `file` holds `len` bytes and always will, so that touching them cannot fault.
pub(crate) fn is_sealed(file: BorrowedFd, len: usize) -> bool {
    fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        && fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 >= len as u64)
}

/// What backs a memory file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pages {
    pub huge: bool,
    pub prefault: bool,
}

/// A nameless file of fixed size, mapped writably here. It vanishes with its last user.
#[derive(Debug)]
pub struct MemoryFile {
    pub file: OwnedFd,
    pub mapping: Mapping,
}

impl MemoryFile {
    /// Unless `peers_write`, the kernel lets nobody but this mapping change the bytes.
    pub fn new(name: &str, len: usize, pages: Pages, peers_write: bool) -> Result<Self> {
        Self::create(name, len, pages, peers_write).map_err(|errno| match errno {
            Errno::NOMEM | Errno::INVAL | Errno::NOSYS | Errno::NODEV if pages.huge => {
                Error::invalid(format!(
                    "{} free huge pages of 2 MiB are needed; reserve them with \
                     `sysctl vm.nr_hugepages=N`, or do without",
                    len.div_ceil(HUGE_PAGE)
                ))
            }
            _ => Error::system(format!("allocate {len} bytes of shared memory"), errno),
        })
    }

    fn create(name: &str, len: usize, pages: Pages, peers_write: bool) -> Result<Self, Errno> {
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        flags.set(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, pages.huge);
        let unit = if pages.huge { HUGE_PAGE } else { 1 };
        let len = len.checked_next_multiple_of(unit).filter(|&len| isize::try_from(len).is_ok());
        let len = len.ok_or(Errno::NOMEM)?;

        let file = fs::memfd_create(name, flags)?;
        fs::ftruncate(&file, len as u64)?;
        let populate = if pages.prefault { MapFlags::POPULATE } else { MapFlags::empty() };
        let mapping = Mapping::with_flags(file.as_fd(), len, true, populate)?;

        let mut seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, !peers_write);
        fs::fcntl_add_seals(&file, seals)?;
        Ok(Self { file, mapping })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a kernel with NUMA; scripts/test runs it in a guest"]
    fn private_memory_prefers_its_node() {
        let mapping = Mapping::private(4096, Some(0)).unwrap();
        let policy = format!("{:x} prefer:0", mapping.span().start().addr());
        assert!(std::fs::read_to_string("/proc/self/numa_maps").unwrap().contains(&policy));
    }
}
