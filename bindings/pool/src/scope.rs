//! Which pool a thread allocates in.

use std::cell::Cell;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use farlane_fabric::parts::lock;

use crate::pools::Place;

/// Each enter that has not been left, oldest first, with its thread.
static ENTERS: Mutex<Vec<(libc::pthread_t, &Place)>> = Mutex::new(Vec::new());
/// The pool of the last of them, for threads that have entered none.
static SHARED: AtomicPtr<Place> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    static OWN: Cell<Option<&'static Place>> = const { Cell::new(None) };
    static PAUSES: Cell<usize> = const { Cell::new(0) };
}

/// It reads nothing of the thread's, which the dynamic linker may be setting up.
#[inline]
pub fn is_entered() -> bool {
    !SHARED.load(Relaxed).is_null()
}

#[inline]
pub fn current() -> Option<&'static Place> {
    OWN.get().or_else(|| Place::of_handle(SHARED.load(Relaxed))).filter(|_| PAUSES.get() == 0)
}

fn change<T>(
    edit: impl FnOnce(&mut Vec<(libc::pthread_t, &'static Place)>, libc::pthread_t) -> T,
) -> T {
    // SAFETY: it has no preconditions.
    let (mut enters, thread) = (lock(&ENTERS), unsafe { libc::pthread_self() });
    let result = edit(&mut enters, thread);
    OWN.set(enters.iter().rfind(|enter| enter.0 == thread).map(|enter| enter.1));
    SHARED
        .store(enters.last().map_or(ptr::null_mut(), |it| ptr::from_ref(it.1).cast_mut()), Relaxed);
    result
}

pub fn enter(place: &'static Place) {
    change(|enters, thread| enters.push((thread, place)));
}

/// Whether this thread had entered it.
pub fn leave(place: &Place) -> bool {
    change(|enters, thread| {
        let last = enters.iter().rposition(|enter| enter.0 == thread && ptr::eq(enter.1, place));
        last.map(|index| enters.remove(index)).is_some()
    })
}

pub fn leave_everywhere(place: &Place) {
    change(|enters, _| enters.retain(|enter| !ptr::eq(enter.1, place)));
}

pub fn pause() {
    PAUSES.set(PAUSES.get() + 1);
}

/// Whether this thread had paused.
pub fn resume() -> bool {
    PAUSES.get().checked_sub(1).map(|pauses| PAUSES.set(pauses)).is_some()
}

/// In the child of a `fork`, nothing is entered.
pub fn forget() {
    if let Ok(mut enters) = ENTERS.try_lock() {
        enters.clear();
    }
    OWN.set(None);
    SHARED.store(ptr::null_mut(), Relaxed);
}
