//! Keeps a forked child from holding its parent's sockets open.
//!
//! Peers learn of a death from a closed socket, and a name is free once its socket is closed.
//! A child that inherited the socket would hide both. So every such descriptor is listed here,
//! and the child of a `fork` swaps them all for one that leads nowhere.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use super::lock;

static PRIVATE: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The list's lock, held across `fork` so that the child sees the list whole.
    static HELD: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(Some(lock(&PRIVATE))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(private)) = HELD.try_with(Cell::take) else { return };
    for &fd in private.iter() {
        // SAFETY: the child has one thread, and each number stays open, so its owner can still
        // close it. The number is closed first so that the swap works at the descriptor limit.
        unsafe {
            libc::close(fd);
            let nowhere = libc::eventfd(0, libc::EFD_CLOEXEC);
            if nowhere != fd {
                libc::dup3(nowhere, fd, libc::O_CLOEXEC);
                libc::close(nowhere);
            }
        }
    }
}

fn watch_forks() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers are plain functions, and in the child they only make system calls.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

/// Runs `work` with no `fork` meanwhile, so that no child inherits a lock that it takes. It must
/// not block, nor open or close a [`PrivateFd`].
pub(crate) fn prevented<T>(work: impl FnOnce() -> T) -> T {
    watch_forks();
    let _private = lock(&PRIVATE);
    work()
}

/// Tells the process that made a value from its forked children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        watch_forks();
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}

/// A descriptor that a forked child does not get.
#[derive(Debug)]
pub struct PrivateFd(ManuallyDrop<OwnedFd>);

impl PrivateFd {
    /// Lists the descriptor that `open` makes, with no `fork` in between. `open` must not block.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        watch_forks();
        let mut private = lock(&PRIVATE);
        let fd = open()?;
        private.insert(fd.as_raw_fd());
        Ok(Self(ManuallyDrop::new(fd)))
    }
}

impl AsFd for PrivateFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let mut private = lock(&PRIVATE);
        private.remove(&self.0.as_raw_fd());
        // SAFETY: the field is never used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
