//! Writing to a file on persistent memory, where a store is durable once its cache line is flushed.

use std::fs::File;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::format::GRAIN;

/// The file, mapped with `MAP_SYNC`: a page's blocks are durable before it can be written.
pub struct Window {
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns its mapping, and reaches it through `&mut self` only.
unsafe impl Send for Window {}
// SAFETY: as above.
unsafe impl Sync for Window {}

impl Window {
    /// The kernel refuses `MAP_SYNC` for a file that is not on DAX, or not open for writing.
    pub fn of(file: &File) -> Option<Self> {
        if !cfg!(target_arch = "x86_64") {
            return None;
        }
        let (len, access) = (GRAIN as usize, ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::SHARED_VALIDATE | MapFlags::SYNC;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, file, 0) }.ok()?;
        Some(Self { start: start.cast(), len })
    }

    /// The bytes are durable when it returns.
    pub fn write(&mut self, file: &File, at: u64, bytes: &[u8]) -> io::Result<()> {
        let (at, end) = (at as usize, at as usize + bytes.len());
        if end > self.len {
            let len = (file.metadata()?.len() as usize).max(end);
            // SAFETY: the mapping is this window's own, and nothing points into it.
            let start =
                unsafe { mm::mremap(self.start.cast(), self.len, len, MremapFlags::MAYMOVE) }?;
            (self.start, self.len) = (start.cast(), len);
        }
        let first = at - at % rustix::param::page_size();
        // SAFETY: the range is mapped, and is not `bytes`. Populating it first gives an error where
        // the copy would give `SIGBUS`.
        unsafe {
            mm::madvise(self.start.add(first).cast(), end - first, Advice::LinuxPopulateWrite)?;
            self.start.add(at).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            #[cfg(target_arch = "x86_64")]
            flush(self.start.add(at), bytes.len());
        }
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the mapping is this window's own.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

/// # Safety
/// The range is mapped.
#[cfg(target_arch = "x86_64")]
unsafe fn flush(start: *const u8, len: usize) {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid_count, _mm_clflush, _mm_sfence};
    use std::sync::LazyLock;

    const LINE: usize = 64;
    static HAS_CLWB: LazyLock<bool> = LazyLock::new(|| __cpuid_count(7, 0).ebx & 1 << 24 != 0);
    let slack = start.addr() % LINE;
    // SAFETY: each line holds a byte of the range, and the processor has the instruction.
    unsafe {
        for line in (0..len + slack).step_by(LINE).map(|offset| start.sub(slack).add(offset)) {
            if *HAS_CLWB {
                asm!("clwb [{}]", in(reg) line, options(nostack, preserves_flags));
            } else {
                _mm_clflush(line);
            }
        }
        _mm_sfence();
    }
}
