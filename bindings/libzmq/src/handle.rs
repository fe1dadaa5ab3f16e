//! The pointers that C holds, each checked for what it points to.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::{Answer, Errno, Result};

/// Bindings ask a socket that they have closed for its type, to learn that it is closed. So the
/// memory of this many handles is kept after their values have gone.
const KEPT: usize = 1024;

static FREED: Mutex<VecDeque<Box<dyn Send>>> = Mutex::new(VecDeque::new());

pub trait Handled: Send + Sync + 'static {
    const TAG: [u8; 8];
    /// For a pointer to anything else.
    const STRANGER: Errno = Errno::FAULT;
}

#[repr(C)]
struct Tagged<T> {
    tag: AtomicU64,
    value: ManuallyDrop<T>,
}

/// Null, or a pointer that this library gave out.
#[repr(transparent)]
pub struct Handle<T>(*mut Tagged<T>);

// SAFETY: it gives only shared references, to a value that is `Send` and `Sync`.
unsafe impl<T: Handled> Send for Handle<T> {}

impl<T: Handled> Handle<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());
    const TAG: u64 = u64::from_ne_bytes(T::TAG);

    pub fn new(value: T) -> Self {
        let (tag, value) = (AtomicU64::new(Self::TAG), ManuallyDrop::new(value));
        Self(Box::into_raw(Box::new(Tagged { tag, value })))
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> usize {
        self.0.addr()
    }

    #[inline(always)]
    fn tag(&self) -> Result<&AtomicU64> {
        // SAFETY: whatever was given out starts with a tag.
        unsafe { self.0.cast::<AtomicU64>().as_ref() }.ok_or(T::STRANGER)
    }

    /// The value, which the program keeps alive for the length of its call.
    #[inline(always)]
    pub fn get<'a>(self) -> Result<&'a T> {
        T::STRANGER.unless(self.tag()?.load(Ordering::Acquire) == Self::TAG)?;
        // SAFETY: the tag says that it is a `T`, and has not been freed.
        Ok(unsafe { &(*self.0).value })
    }

    /// Drops the value.
    ///
    /// # Safety
    /// Nothing that [`get`](Self::get) gave is used again.
    pub unsafe fn free(self) -> Result<()> {
        let untagged =
            self.tag()?.compare_exchange(Self::TAG, 0, Ordering::AcqRel, Ordering::Relaxed);
        untagged.or(Err(T::STRANGER))?;
        // SAFETY: it came from a box, and only the one thread that removed the tag is here.
        let remains = unsafe {
            ManuallyDrop::drop(&mut (*self.0).value);
            Box::from_raw(self.0)
        };
        // In a forked child the lock may be held for ever.
        if let Ok(mut freed) = FREED.try_lock() {
            freed.truncate(KEPT - 1);
            freed.push_front(remains);
        }
        Ok(())
    }

    /// Frees the one in a variable of the program's, and clears that.
    pub fn destroy(variable: Option<&mut Self>) -> Result<()> {
        let variable = variable.ok_or(Errno::FAULT)?;
        // SAFETY: the program has said that it is done with it.
        unsafe { variable.free() }.map(|()| *variable = Self::NULL)
    }
}

impl<T: Handled> Answer for Handle<T> {
    const FAILURE: Self = Self::NULL;
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}
