//! The memory behind a region, wherever it came from.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice};

use super::atomic::Arbiter;
use super::pin::Pins;
use super::{Import, Mapped, Pin, Protection, Rights, Unpinned};
use crate::error::{During, Error, Result};
use crate::memory::{Mapping, MemoryFile, Pages, Span};

/// Bytes that stay where they are for as long as this value lives.
pub(crate) struct Backing {
    pub span: Span,
    pub writable: bool,
    /// Whether someone could truncate the file beneath the bytes.
    pub can_shrink: bool,
    /// These two may hold pins, which must end before the source does.
    pub(super) atomics: Arbiter,
    pub(super) pins: Pins,
    source: Source,
}

enum Source {
    /// `file` is what a trusted peer may map.
    Mapped {
        _mapping: Mapping,
        file: Option<OwnedFd>,
        /// For a file that can be written: the one for peers that may only read, once there are any.
        read_only: Option<OnceLock<Option<OwnedFd>>>,
    },
    Brought(Brought),
    /// Another process's, for as long as it does not revoke it.
    Imported(Import),
}

/// A value of the program's, boxed and then left alone, so that pointers into it stay valid.
struct Brought(NonNull<dyn Any + Send>);

// SAFETY: the value is `Send`, and is touched only by whoever drops or unwraps this.
unsafe impl Send for Brought {}
// SAFETY: a shared reference gives no access to the value.
unsafe impl Sync for Brought {}

impl Brought {
    fn into_box(self) -> Box<dyn Any + Send> {
        let value = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the pointer came from `Box::leak`, and `drop` will not run.
        unsafe { Box::from_raw(value.as_ptr()) }
    }
}

impl Drop for Brought {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Backing {
    fn new(span: Span, writable: bool, can_shrink: bool, source: Source) -> Self {
        Self {
            span,
            writable,
            can_shrink,
            atomics: Arbiter::default(),
            pins: Pins::default(),
            source,
        }
    }

    pub fn allocate(len: usize, pages: Pages, peers_write: bool) -> Result<Self> {
        let MemoryFile { file, mapping } =
            MemoryFile::new("farlane-region", len, pages, peers_write)?;
        let span = mapping.span().part(0, len);
        let read_only = peers_write.then(OnceLock::new);
        let source = Source::Mapped { _mapping: mapping, file: Some(file), read_only };
        Ok(Self::new(span, true, false, source))
    }

    pub fn bring<T: AsMut<[u8]> + Send + 'static>(value: T) -> Self {
        let mut value = NonNull::from(Box::leak(Box::new(value)));
        // SAFETY: the box was just leaked, so nothing else refers to it.
        let span = Span::of_mut(unsafe { value.as_mut() }.as_mut());
        Self::new(span, true, false, Source::Brought(Brought(value)))
    }

    pub fn map_file(file: BorrowedFd, writable: bool) -> Result<Self> {
        let stat = fs::fstat(file).during("examine the file")?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(Error::invalid(
                "only a regular file can be a region; copy the data into one",
            ));
        }
        let mapping =
            Mapping::new(file, stat.st_size as usize, writable).map_err(|error| match error {
                Error::System { errno: libc::EACCES, .. } => Error::invalid(
                    "the file must be open for reading, and for writing too if the rights allow it",
                ),
                other => other,
            })?;
        let span = mapping.span();
        // A peer could keep writing a file after a revocation, so it maps only what it cannot write.
        let file = if writable { None } else { reopen_read_only(file) };
        let source = Source::Mapped { _mapping: mapping, file, read_only: None };
        Ok(Self::new(span, writable, true, source))
    }

    /// Another process's memory, mapped here.
    pub fn imported(import: Import, span: Span, writable: bool, can_shrink: bool) -> Self {
        let backing = Self::new(span, writable, can_shrink, Source::Imported(import));
        backing.atomics.claim_for_processors();
        backing
    }

    /// The file that a trusted peer with these rights may map, if there is one.
    pub fn file(&self, rights: Rights) -> Option<BorrowedFd<'_>> {
        match &self.source {
            Source::Mapped { file: Some(file), read_only: Some(copy), .. }
                if !rights.lets_peers_change() =>
            {
                // The mode keeps another user from opening it again to write.
                let reopen = || {
                    fs::fchmod(file, Mode::RUSR).ok().and_then(|()| reopen_read_only(file.as_fd()))
                };
                copy.get_or_init(reopen).as_ref().map(AsFd::as_fd)
            }
            Source::Mapped { file, .. } => file.as_ref().map(AsFd::as_fd),
            // Another's file cannot be made read-only.
            Source::Imported(import) if rights.lets_peers_change() == self.writable => {
                import.mapped()?.file.as_ref().map(AsFd::as_fd)
            }
            Source::Brought(_) | Source::Imported(_) => None,
        }
    }

    /// Pinning a file reads it all into memory, and hides writes to it from the kernel.
    pub fn check_pinnable(&self, part: Span) -> Result<(), Unpinned> {
        let memory = || {
            let host = rustix::system::sysinfo();
            host.totalram as usize * host.mem_unit as usize
        };
        if self.can_shrink && (self.writable || part.len() > memory() / 4) {
            Err(Unpinned::File)
        } else {
            Ok(())
        }
    }

    pub fn explain(&self, why: Unpinned) -> Unpinned {
        if self.can_shrink && why == Unpinned::Refused { Unpinned::File } else { why }
    }

    /// All the bytes, for a device to use on this process's behalf.
    pub fn pin(&self, protection: &Arc<dyn Protection>) -> Result<Arc<Pin>, Unpinned> {
        self.check_pinnable(self.span)?;
        let rights = if self.writable { Rights::LOCAL_WRITE } else { Rights::empty() };
        // SAFETY: whoever borrows the pin holds the backing too.
        self.pins
            .get_or_make(protection, false, || unsafe { protection.clone().pin(self.span, rights) })
    }

    pub fn into_brought(self) -> Option<Box<dyn Any + Send>> {
        match self.source {
            Source::Mapped { .. } | Source::Imported(_) => None,
            Source::Brought(brought) => Some(brought.into_box()),
        }
    }

    /// Faults in a file's pages, so that a truncated file or a full disk gives an error here
    /// and not `SIGBUS` in the copy that follows.
    #[inline]
    pub fn prepare(&self, span: Span, to_write: bool) -> Result<()> {
        if let Source::Imported(import) = &self.source {
            import.mapped().map_or(Ok(()), Mapped::check_valid)?;
        }
        if !self.can_shrink || span.is_empty() {
            return Ok(());
        }
        let slack = span.start().addr() % rustix::param::page_size();
        let advice = if to_write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: this advice changes no byte.
        match unsafe {
            mm::madvise(span.start().wrapping_sub(slack).cast(), span.len() + slack, advice)
        } {
            Err(Errno::FAULT | Errno::HWPOISON) => Err(Error::Fault),
            // Kernels before 5.14 do not know the advice, and the copy goes ahead unchecked.
            _ => Ok(()),
        }
    }
}

/// A descriptor of the same file that cannot write, and shares no offset or lock with `file`.
fn reopen_read_only(file: BorrowedFd) -> Option<OwnedFd> {
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
    fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
}
