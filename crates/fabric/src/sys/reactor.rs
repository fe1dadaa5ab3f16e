//! The epoll set that a poller sleeps on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::error::{During, Result};

/// Whom a descriptor's events are for. Places are reused, so an event may be spurious.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Connection(u32),
    Listener(u32),
    Foreign(RawFd),
    Waker,
    Credentials,
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Connection(index) => Self::from(index),
            Token::Listener(index) => 1 << 32 | Self::from(index),
            Token::Foreign(fd) => 2 << 32 | Self::from(fd as u32),
            Token::Waker => 3 << 32,
            Token::Credentials => 4 << 32,
        }
    }
}

impl From<u64> for Token {
    fn from(data: u64) -> Self {
        match data >> 32 {
            0 => Self::Connection(data as u32),
            1 => Self::Listener(data as u32),
            2 => Self::Foreign(data as RawFd),
            3 => Self::Waker,
            _ => Self::Credentials,
        }
    }
}

/// Room for the events of one wait.
pub type Readiness = [MaybeUninit<epoll::Event>; 128];

/// The kernel takes a timeout in milliseconds that fit 31 bits.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub fn timespec(time: Duration) -> Timespec {
    let time = time.min(LONGEST_WAIT);
    Timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}

pub struct Reactor(OwnedFd);

impl Reactor {
    pub fn new() -> Result<Self> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).during("make a poller")
    }

    /// Reports the descriptor's edges from now on, and its present state once.
    pub fn watch(&self, fd: BorrowedFd, token: impl Into<u64>, events: EventFlags) -> Result<()> {
        let (data, events) = (EventData::new_u64(token.into()), events | EventFlags::ET);
        match epoll::add(&self.0, fd, data, events) {
            Err(Errno::EXIST) => epoll::modify(&self.0, fd, data, events),
            added => added,
        }
        .during("watch a descriptor")
    }

    /// As `watch`, and cheaper, for a descriptor that is watched already.
    pub fn rewatch(&self, fd: BorrowedFd, token: impl Into<u64>, events: EventFlags) {
        let _ =
            epoll::modify(&self.0, fd, EventData::new_u64(token.into()), events | EventFlags::ET);
    }

    /// Makes the set itself readable for as long as the descriptor is.
    pub fn watch_level(&self, fd: BorrowedFd) -> Result<()> {
        epoll::add(&self.0, fd, EventData::new_u64(0), EventFlags::IN).during("watch a descriptor")
    }

    pub fn unwatch(&self, fd: BorrowedFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// `None` if a signal came first.
    pub fn wait<'a>(
        &self,
        room: &'a mut Readiness,
        timeout: Option<Duration>,
    ) -> Option<impl Iterator<Item = (u64, EventFlags)> + use<'a>> {
        let millis =
            timeout.map_or(-1, |it| it.min(LONGEST_WAIT).as_nanos().div_ceil(1_000_000) as i64);
        let (fd, start, len) = (i64::from(self.0.as_raw_fd()), room.as_mut_ptr(), room.len());
        // SAFETY: the kernel fills in no more events than there is room for, and says how many. The
        // call is made here because rustix leaves its last argument unset, which valgrind reports.
        let ready = unsafe {
            let count = libc::syscall(libc::SYS_epoll_pwait, fd, start, len, millis, 0i64, 0i64);
            room[..usize::try_from(count).ok()?].assume_init_ref()
        };
        Some(ready.iter().map(|event| (event.data.u64(), event.flags)))
    }

    /// Waits for an event, and leaves it. `None` if a signal was handled first; unlike
    /// [`wait`](Self::wait), it carries on when the process is stopped and continued.
    pub fn sleep(&self, timeout: Option<Duration>) -> Option<()> {
        let mut set = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut set, timeout.map(timespec).as_ref()).ok().map(drop)
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable from when it is raised until it is lowered.
#[derive(Debug)]
pub struct Flag(OwnedFd);

impl Flag {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .during("make an eventfd")
    }

    pub fn raise(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// True if it was raised.
    pub fn lower(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that becomes readable at a set time.
pub struct Alarm(OwnedFd);

impl Alarm {
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        time::timerfd_create(TimerfdClockId::Monotonic, flags).map(Self).during("make a timer")
    }

    /// Rings once after `delay`, and not when it was set to before.
    pub fn set(&self, delay: Duration) {
        let once = Itimerspec { it_interval: Timespec::default(), it_value: timespec(delay) };
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }

    /// Silences it, and says whether it has yet to ring.
    pub fn is_pending(&self) -> bool {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
        time::timerfd_gettime(&self.0).is_ok_and(|time| time.it_value != Timespec::default())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
