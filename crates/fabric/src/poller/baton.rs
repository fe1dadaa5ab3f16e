//! A lock for two parties, which costs the usual one a single atomic instruction.
//!
//! A mutex needs a second one on release, to look for sleepers. Here the helper never waits,
//! and the program waits on a mutex that the helper holds for the length of its turn.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard};
use std::thread::panicking;

pub struct Baton<T> {
    /// It stays set if its holder panics.
    held: AtomicBool,
    /// The program is waiting.
    wanted: AtomicBool,
    helpers_turn: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: only whoever has set `held` reaches the value.
unsafe impl<T: Send> Sync for Baton<T> {}

pub struct Held<'a, T> {
    baton: &'a Baton<T>,
    was_panicking: bool,
    /// Sharing this shares the value.
    _value: std::marker::PhantomData<&'a mut T>,
}

/// The fields drop in this order, so the baton is free when the program's wait ends.
pub struct Turn<'a, T> {
    pub value: Held<'a, T>,
    _turn: MutexGuard<'a, ()>,
}

impl<T> Baton<T> {
    pub fn new(value: T) -> Self {
        let (held, wanted) = (AtomicBool::new(false), AtomicBool::new(false));
        Self { held, wanted, helpers_turn: Mutex::new(()), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    fn try_take(&self) -> Option<Held<'_, T>> {
        (!self.held.swap(true, Acquire)).then(|| Held {
            baton: self,
            was_panicking: panicking(),
            _value: std::marker::PhantomData,
        })
    }

    /// For the program. `None` if an earlier holder panicked.
    #[inline(always)]
    pub fn take(&self) -> Option<Held<'_, T>> {
        match self.try_take() {
            None => self.reclaim(),
            held => held,
        }
    }

    #[cold]
    fn reclaim(&self) -> Option<Held<'_, T>> {
        self.wanted.store(true, Relaxed);
        let _turn = self.helpers_turn.lock();
        self.wanted.store(false, Relaxed);
        self.try_take()
    }

    /// For the helper, unless the program has it or wants it.
    pub fn borrow(&self) -> Option<Turn<'_, T>> {
        let _turn = self.helpers_turn.try_lock().ok().filter(|_| !self.wanted.load(Relaxed))?;
        Some(Turn { value: self.try_take()?, _turn })
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only `Held` of its baton.
        unsafe { &*self.baton.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.baton.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.was_panicking || !panicking() {
            self.baton.held.store(false, Release);
        }
    }
}
