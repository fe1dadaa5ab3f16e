//! A guest's memory, as its front end describes it.

use std::fs::File;
use std::mem::replace;
use std::sync::Arc;

use libc::iovec;
use rustix::fs::{SealFlags, fcntl_add_seals};
use vhost::vhost_user::message::VhostUserMemoryRegion;
use virtio_queue::{Queue, QueueT};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap,
};

use crate::limits::MAX_GUEST_REGIONS;
use crate::target::door::stream::malformed;
use crate::{Error, Result};

#[derive(Default)]
pub struct Memory {
    guest: GuestMemoryMmap,
    /// As it was before regions were last removed. QEMU splits or joins regions by removing them
    /// and adding others, while its guest goes on using them.
    former: Option<GuestMemoryMmap>,
    is_shrinking: bool,
    is_recent: bool,
    regions: Vec<VhostUserMemoryRegion>,
}

/// Maps part of a file at a guest's address.
pub fn map(file: File, offset: u64, len: u64, at: u64) -> Result<GuestRegionMmap> {
    // Where this works, the front end cannot make an access fault. It is a trusted user's anyway.
    let _ = fcntl_add_seals(&file, SealFlags::SHRINK);
    let size = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    if offset.checked_add(len).zip(size).is_none_or(|(end, size)| end > size) {
        return Err(malformed("shared memory passes the end of its file"));
    }
    let file = Some(FileOffset::new(file, offset));
    GuestRegionMmap::from_range(GuestAddress(at), len as usize, file).map_err(cannot_map)
}

pub fn cannot_map(error: impl std::fmt::Display) -> Error {
    malformed(format_args!("cannot map the guest's memory: {error}"))
}

impl Memory {
    pub fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> Result<()> {
        if self.regions.len() == MAX_GUEST_REGIONS {
            return Err(malformed(format_args!(
                "a guest has {MAX_GUEST_REGIONS} regions of memory at most"
            )));
        }
        let mapped = map(file, region.mmap_offset, region.memory_size, region.guest_phys_addr)?;
        self.guest = self.guest.insert_region(Arc::new(mapped)).map_err(cannot_map)?;
        self.regions.push(*region);
        self.is_shrinking = false;
        Ok(())
    }

    /// Gives what is no longer needed.
    pub fn remove(&mut self, region: &VhostUserMemoryRegion) -> Result<impl Send + use<>> {
        let (start, len) = (region.guest_phys_addr, region.memory_size);
        let (rest, _) = self.guest.remove_region(GuestAddress(start), len).map_err(cannot_map)?;
        self.regions.retain(|it| { it.guest_phys_addr } != start);
        let (mut old, was_shrinking) =
            (Some(replace(&mut self.guest, rest)), replace(&mut self.is_shrinking, true));
        if !was_shrinking || self.former.is_none() {
            std::mem::swap(&mut self.former, &mut old);
        }
        self.is_recent = true;
        Ok(old)
    }

    /// Gives up the former memory, if no region has been removed since the last call.
    pub fn age(&mut self) -> Option<GuestMemoryMmap> {
        self.former.take_if(|_| !replace(&mut self.is_recent, false))
    }

    #[inline]
    pub fn holding(&self, start: GuestAddress, len: usize) -> &GuestMemoryMmap {
        self.former.as_ref().filter(|_| !self.guest.check_range(start, len)).unwrap_or(&self.guest)
    }

    #[inline]
    pub fn holding_ring(&self, queue: &Queue) -> &GuestMemoryMmap {
        self.former.as_ref().filter(|_| !queue.is_valid(&self.guest)).unwrap_or(&self.guest)
    }

    /// The guest's address for one of the front end's own.
    pub fn translate(&self, address: u64) -> Result<GuestAddress> {
        let inside = |region: &VhostUserMemoryRegion| {
            let offset =
                address.checked_sub(region.user_addr).filter(|&it| it < region.memory_size)?;
            Some(GuestAddress(region.guest_phys_addr + offset))
        };
        self.regions.iter().find_map(inside).ok_or_else(|| {
            malformed("a ring is outside the memory that is shared; give QEMU a memory-backend-memfd with share=on")
        })
    }

    /// Adds where a range of the guest's is in this process. `None` if not all of it is anywhere.
    #[inline]
    pub fn locate(&self, start: GuestAddress, len: u32, parts: &mut Vec<iovec>) -> Option<()> {
        let region = self
            .guest
            .find_region(start)
            .filter(|it| len > 0 && it.last_addr().0 - start.0 >= u64::from(len) - 1);
        if let Some(region) = region {
            let start = region.as_ptr().wrapping_add((start.0 - region.start_addr().0) as usize);
            parts.push(iovec { iov_base: start.cast(), iov_len: len as usize });
            return Some(());
        }
        for slice in self.holding(start, len as usize).get_slices(start, len as usize) {
            let slice = slice.ok()?;
            parts.push(iovec {
                iov_base: slice.ptr_guard_mut().as_ptr().cast(),
                iov_len: slice.len(),
            });
        }
        Some(())
    }
}
