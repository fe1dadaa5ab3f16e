//! A process that answers for all its descendants, and for the signals that are meant for them.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{WaitOptions, wait};

/// The signals that ask a program to end, and those that it may use for anything.
pub const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS: [Signal; 3] = [Signal::SIGCHLD, Signal::SIGUSR1, Signal::SIGUSR2];

pub struct Family {
    signals: SignalFd,
    /// The signals that were blocked before.
    pub mask: SigSet,
    /// The children that the process had already, such as a shell's `>(gzip)` before its `exec`.
    pub strangers: Vec<Pid>,
}

/// A signal for the command. One from the terminal has reached it already.
pub struct Order {
    pub signal: Signal,
    pub is_delivered: bool,
}

impl Family {
    /// Makes this process the parent of every descendant that loses its own.
    pub fn new() -> Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // SAFETY: the default runs no code. If it were ignored, no status could be had.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        // A blocked signal is heard even if it is ignored, as under `nohup`.
        let set: SigSet = ENDING.into_iter().chain(OTHERS).filter(|&it| !is_ignored(it)).collect();
        let mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self {
            signals: SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            mask,
            strangers: if has_children() { children().collect() } else { Vec::new() },
        })
    }

    /// Waits for a signal, for a child to end, for `other` to be readable, or for `timeout`.
    pub fn wait(&self, other: Option<BorrowedFd>, timeout: Duration) -> Option<Order> {
        let all = other.into_iter().chain([self.signals.as_fd()]);
        let mut all: Vec<_> = all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        let _ = poll(&mut all, Timespec::try_from(timeout).ok().as_ref());
        let heard = self.signals.read_signal().ok()??;
        let signal =
            Signal::try_from(heard.ssi_signo as i32).ok().filter(|&it| it != Signal::SIGCHLD)?;
        Some(Order {
            signal,
            is_delivered: heard.ssi_code == libc::SI_KERNEL && signal != Signal::SIGHUP,
        })
    }

    /// Buries those that have ended, and says how `child` did if it is one.
    pub fn reap(&self, child: Pid) -> Option<ExitStatus> {
        let ended = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?);
        let (_, status) = ended.filter(|(pid, _)| pid.as_raw_pid() == child.as_raw()).last()?;
        Some(ExitStatus::from_raw(status.as_raw()))
    }

    /// Kills every descendant, and waits until they are gone. True if there were any.
    pub fn end(&self) -> bool {
        // Each one's children come here when it dies, so no other number is ever used.
        let mut had_any = false;
        while has_children() {
            let ours = Vec::from_iter(children().filter(|it| !self.strangers.contains(it)));
            if ours.is_empty() && !self.strangers.is_empty() {
                break;
            }
            ours.into_iter().for_each(|child| _ = nix::sys::signal::kill(child, Signal::SIGKILL));
            self.wait(None, Duration::from_millis(10));
            had_any = true;
        }
        had_any
    }
}

/// Buries the children that have ended, and says whether any is left.
fn has_children() -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            left => return left.is_ok(),
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: this only reads the action, into a local for which zero is a valid value.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let me = std::process::id().to_string();
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        // The name before the last bracket may hold anything.
        let status = std::fs::read(entry.path().join("stat")).ok()?;
        let parent =
            status.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').nth(2)?;
        (parent == me.as_bytes()).then(|| Pid::from_raw(pid))
    })
}
