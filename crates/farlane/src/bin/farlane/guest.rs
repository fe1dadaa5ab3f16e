//! Starting a command of the user's, as a shell would have.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main`, so only this can see what was inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static LOOK: extern "C" fn() = {
    extern "C" fn look() {
        // SAFETY: ignoring a signal runs no code, and is what Rust does next.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        IGNORED_SIGPIPE.store(before == libc::SIG_IGN, Ordering::Relaxed);
    }
    look
};

/// A program and its arguments.
pub fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    if IGNORED_SIGPIPE.load(Ordering::Relaxed) {
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGPIPE, libc::SIG_IGN))) };
    }
    command.args(&words[1..]);
    command
}

/// Ends this process with the status that shells give for a command that could not be started.
pub fn fail(words: &[OsString], error: &io::Error) -> ! {
    eprintln!("farlane: cannot run {:?}: {error}", words[0]);
    std::process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
