//! Lets a language's runtime end the blocking calls of a thread, as for Ctrl-C.

use std::cell::Cell;
use std::time::Duration;

/// How long a wait goes on before it asks, if no signal wakes it.
const SLICE: Duration = Duration::from_millis(50);

thread_local!(static STOPS: Cell<Option<*const dyn Fn() -> bool>> = const { Cell::new(None) });

/// Runs `work`, whose waits call `stops` whenever they wake with no news, and fail if it says so.
#[inline]
pub fn watched<T>(stops: &dyn Fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<*const dyn Fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            STOPS.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is taken away before that ends.
    let stops: *const dyn Fn() -> bool = unsafe { std::mem::transmute(stops) };
    let _restore = Restore(STOPS.replace(Some(stops)));
    work()
}

/// The timeout for one sleep of a wait.
#[inline]
pub fn shorten(timeout: Option<Duration>) -> Option<Duration> {
    match timeout {
        Some(timeout) if timeout <= SLICE => Some(timeout),
        _ => STOPS.get().map(|_| SLICE).or(timeout),
    }
}

/// Whether to give up. The caller holds no lock, since the runtime may run any code meanwhile.
pub fn is_asked() -> bool {
    // SAFETY: `watched` is further up this thread's stack.
    STOPS.get().is_some_and(|stops| unsafe { (*stops)() })
}
