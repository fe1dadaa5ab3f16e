//! Locks.

use std::mem::MaybeUninit;

use farlane_failure::Status;
use farlane_lock::{Client, Guard, Mode, Options, Request};

use crate::calls::{call, farlane_text, give, given, only, time};

/// Others may hold the lock in this way too.
pub const FARLANE_SHARED: u32 = 1;

/// A lease at a node, under which any number of threads take locks. It renews itself.
pub struct farlane_locks(Client);

/// A lock that is held.
pub struct farlane_guard(Guard);

/// Connects to a node, which on this host is "far:///". `lease` is for how many milliseconds the
/// locks are kept once the node no longer hears from this process, or 0 for 5,000.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_locks_connect(
    address: farlane_text,
    lease: u32,
    timeout: i64,
    locks: Option<&mut MaybeUninit<Box<farlane_locks>>>,
) -> Status {
    give(locks, || {
        let options = Options::new().timeout(time(timeout));
        let options = if lease == 0 { options } else { options.lease(time(lease.into())) };
        Ok(Box::new(farlane_locks(Client::connect(address.get()?, &options)?)))
    })
}

/// Its locks stay held until they are released.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_locks_free(locks: Option<Box<farlane_locks>>) {
    drop(locks);
}

/// Waits for a lock. With a timeout of 0 it takes it only if it is free.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_acquire(
    locks: Option<&farlane_locks>,
    name: farlane_text,
    flags: u32,
    timeout: i64,
    guard: Option<&mut MaybeUninit<Box<farlane_guard>>>,
) -> Status {
    give(guard, || {
        let mode = if only(flags, FARLANE_SHARED)? == 0 { Mode::Exclusive } else { Mode::Shared };
        let request = Request::new(name.get()?, mode);
        let request = if timeout < 0 { request } else { request.timeout(time(timeout)) };
        Ok(Box::new(farlane_guard(given(locks)?.0.acquire(request)?)))
    })
}

/// A number above that of every earlier grant of the lock.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_guard_token(guard: Option<&farlane_guard>) -> u64 {
    guard.map_or(0, |it| it.0.token())
}

/// Whether the lock can still be trusted. Once false, it stays so.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_guard_is_held(guard: Option<&farlane_guard>) -> bool {
    guard.is_some_and(|it| it.0.is_held())
}

/// Releases it and frees the guard, also when it says that the lease had ended.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_release(guard: Option<Box<farlane_guard>>) -> Status {
    call(|| Ok(given(guard)?.0.release()?))
}
