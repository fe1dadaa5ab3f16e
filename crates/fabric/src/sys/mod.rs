//! What the fabric needs from Linux beyond single system calls.

pub(crate) mod backoff;
pub(crate) mod cache;
pub(crate) mod foreign;
pub(crate) mod fork;
pub(crate) mod reactor;
pub(crate) mod socket;
pub(crate) mod socket_owner;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use zerocopy::{FromBytes, IntoBytes};

/// An unguessable value.
pub fn random<T: FromBytes + IntoBytes>() -> T {
    let mut value = T::new_zeroed();
    getrandom::fill(value.as_mut_bytes()).expect("the kernel supplies random bytes");
    value
}

/// Locks a mutex whose data is whole between any two statements, so that a panic elsewhere
/// is no reason to fail here.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Replaces a private file durably, all at once or not at all. One thread may do so at a time.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (draft, directory) = (path.with_added_extension("draft"), path.with_file_name("."));
    let directory = File::open(directory)?;
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(bytes).and_then(|()| file.sync_data())?;
    fs::rename(&draft, path).and_then(|()| directory.sync_all())
}

/// Starts a thread that leaves signals to the program's own threads.
pub fn spawn_quiet<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<std::thread::JoinHandle<T>> {
    // SAFETY: both sets are locals, for which zero is a valid value. The new thread inherits
    // the full mask, and this thread's is put back before returning.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}
