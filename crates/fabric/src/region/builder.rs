//! The ways to make a region.

use std::os::fd::AsFd;

use super::{Backing, Import, Region, Route};
use crate::memory::Pages;
use crate::{Domain, Error, Result, Rights};

/// Which addresses peers use for a region's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// The first byte has address 0.
    #[default]
    Zero,
    /// Each byte has its virtual address in the owner, so that pointers can be followed.
    Virtual,
    /// The first byte has this address.
    Base(u64),
}

/// Makes a region with settings other than the defaults. See [`Domain::region`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegionBuilder {
    domain: Domain,
    rights: Rights,
    addressing: Addressing,
    pages: Pages,
}

impl RegionBuilder {
    pub(crate) fn new(domain: &Domain, rights: Rights) -> Self {
        Self {
            domain: domain.clone(),
            rights,
            addressing: Addressing::Zero,
            pages: Pages::default(),
        }
    }

    /// Chooses the addresses that peers use.
    pub fn addressing(mut self, addressing: Addressing) -> Self {
        self.addressing = addressing;
        self
    }

    /// Makes [`allocate`](Self::allocate) use pages of 2 MiB, or fail if too few are reserved.
    pub fn huge_pages(mut self, huge: bool) -> Self {
        self.pages.huge = huge;
        self
    }

    /// Makes [`allocate`](Self::allocate) take all its memory now, and not on first touch.
    pub fn prefault(mut self, prefault: bool) -> Self {
        self.pages.prefault = prefault;
        self
    }

    /// Allocates `len` zeros. Trusted peers on this host map them, so this is the fast path.
    pub fn allocate(self, len: usize) -> Result<Region> {
        let backing = Backing::allocate(len, self.pages, self.rights.lets_peers_change())?;
        self.build(backing)
    }

    /// Registers memory that the program already has, such as a `Vec<u8>`. The owner serves
    /// every access, and [`Region::into_inner`] gives the memory back.
    pub fn register<T: AsMut<[u8]> + Send + 'static>(self, memory: T) -> Result<Region> {
        self.build(Backing::bring(memory))
    }

    /// Maps the whole of a file as it is now. Trusted peers on this host map it too, provided
    /// that the rights allow no change; otherwise the owner serves it.
    ///
    /// Do not truncate the file meanwhile. An access that the owner serves then fails with
    /// [`Error::Fault`], but a process that touches the lost pages itself gets `SIGBUS`.
    pub fn map_file(self, file: impl AsFd) -> Result<Region> {
        let backing = Backing::map_file(file.as_fd(), self.rights.lets_anyone_change())?;
        self.build(backing)
    }

    /// Registers a mapped import again, to offer another process's memory onwards with no copy
    /// and with no more rights than the import has. See [`Options::relay`](crate::Options::relay).
    ///
    /// If that process revokes it, served accesses fail. A device or a mapping reaches the memory
    /// that it has given up, until this region is dropped too.
    pub fn reexport(self, import: &Import) -> Result<Region> {
        let Some(backing) = import.backing() else {
            return Err(Error::invalid(
                "only a mapped import can be registered again; connect over shm",
            ));
        };
        let mut needed = self.rights - Rights::LOCAL_WRITE;
        if self.rights.contains(Rights::LOCAL_WRITE) {
            needed |= Rights::REMOTE_WRITE;
        }
        import.descriptor().extent.require(needed)?;
        if needed.contains(Rights::REMOTE_ATOMIC) && !matches!(import.route(true), Route::Mapped(_))
        {
            return Err(Error::invalid(
                "the owner's device has this region's atomics; leave that right out",
            ));
        }
        self.build(backing)
    }

    fn build(self, backing: Backing) -> Result<Region> {
        let base = match self.addressing {
            Addressing::Zero => 0,
            Addressing::Virtual => backing.span.start().addr() as u64,
            Addressing::Base(base) => base,
        };
        Region::new(&self.domain, backing, base, self.rights)
    }
}
