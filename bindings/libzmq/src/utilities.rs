//! Versions, errors, counters, stopwatches and threads.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use farlane_fabric::parts::spawn_quiet;

use crate::abi::{Errno, Text};
use crate::zmq;

type Number<'a> = Option<&'a mut MaybeUninit<c_int>>;

#[unsafe(no_mangle)]
extern "C" fn zmq_version(major: Number, minor: Number, patch: Number) {
    let version = [zmq::VERSION_MAJOR, zmq::VERSION_MINOR, zmq::VERSION_PATCH];
    for (room, number) in [major, minor, patch].into_iter().zip(version) {
        room.into_iter().for_each(|room| _ = room.write(number));
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_has(capability: Text) -> c_int {
    matches!(capability.get(), Ok("ipc" | "curve")).into()
}

#[unsafe(no_mangle)]
extern "C" fn zmq_errno() -> c_int {
    nix::errno::Errno::last_raw()
}

/// Programs compare these with libzmq's, so they are the same.
#[unsafe(no_mangle)]
extern "C" fn zmq_strerror(number: c_int) -> *const c_char {
    match Errno(number) {
        Errno::FSM => c"Operation cannot be accomplished in current state".as_ptr(),
        Errno::NOCOMPATPROTO => c"The protocol is not compatible with the socket type".as_ptr(),
        Errno::TERM => c"Context was terminated".as_ptr(),
        Errno::MTHREAD => c"No thread available".as_ptr(),
        Errno(libc::EHOSTUNREACH) => c"Host unreachable".as_ptr(),
        // SAFETY: it takes any number.
        _ => unsafe { libc::strerror(number) },
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_atomic_counter_new() -> Box<AtomicI32> {
    Box::default()
}

#[unsafe(no_mangle)]
extern "C" fn zmq_atomic_counter_destroy(counter: &mut Option<Box<AtomicI32>>) {
    *counter = None;
}

#[unsafe(no_mangle)]
extern "C" fn zmq_atomic_counter_set(counter: &AtomicI32, value: c_int) {
    counter.store(value, Ordering::SeqCst);
}

#[unsafe(no_mangle)]
extern "C" fn zmq_atomic_counter_value(counter: &AtomicI32) -> c_int {
    counter.load(Ordering::SeqCst)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_atomic_counter_inc(counter: &AtomicI32) -> c_int {
    counter.fetch_add(1, Ordering::SeqCst)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_atomic_counter_dec(counter: &AtomicI32) -> c_int {
    (counter.fetch_sub(1, Ordering::SeqCst) != 1).into()
}

#[unsafe(no_mangle)]
extern "C" fn zmq_stopwatch_start() -> Box<Instant> {
    Box::new(Instant::now())
}

#[unsafe(no_mangle)]
extern "C" fn zmq_stopwatch_intermediate(start: &Instant) -> c_ulong {
    start.elapsed().as_micros() as c_ulong
}

#[unsafe(no_mangle)]
extern "C" fn zmq_stopwatch_stop(start: Box<Instant>) -> c_ulong {
    zmq_stopwatch_intermediate(&start)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_sleep(seconds: c_int) {
    nix::unistd::sleep(seconds.max(0).cast_unsigned());
}

#[unsafe(no_mangle)]
extern "C" fn zmq_threadstart(
    work: unsafe extern "C" fn(*mut c_void),
    argument: *mut c_void,
) -> Option<Box<JoinHandle<()>>> {
    let argument = argument.expose_provenance();
    // SAFETY: the program asked for this call.
    let run = move || unsafe { work(std::ptr::with_exposed_provenance_mut(argument)) };
    spawn_quiet("zmq-thread", run).ok().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_threadclose(thread: Option<Box<JoinHandle<()>>>) {
    let _ = thread.map(|thread| thread.join());
}
