//! The background thread that drives a poller while the program stays away.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::baton::Baton;
use super::engine::Engine;
use super::idle::Spinner;
use super::watchdog::HOLD;
use crate::sys::reactor::{Alarm, Reactor, timespec};

/// What the program's thread and the helper share.
pub(super) struct Shared {
    pub engine: Baton<Engine>,
    pub reactor: Arc<Reactor>,
    pub alarm: Arc<Alarm>,
    /// The program holds the engine and is asleep in it. It will set the alarm on waking.
    pub asleep: AtomicBool,
    pub stop: AtomicBool,
}

/// What the helper waits for next, besides the alarm.
enum Next {
    /// The program is back.
    Nothing,
    /// The program is inside a call, and may leave it without setting the alarm.
    Retry,
    /// Any descriptor, or a timer that is due then.
    Work(Option<Instant>),
}

impl Shared {
    pub fn help(&self) {
        let mut spinner = Spinner::default();
        let (mut next, mut idle_since) = (Next::Nothing, Instant::now());
        loop {
            self.wait_for(&next);
            // Asked before `stop`, since asking silences the ring that announces a stop.
            let program_is_here = self.alarm.is_pending() || self.asleep.load(Ordering::SeqCst);
            if self.stop.load(Ordering::SeqCst) {
                return;
            }
            next = if program_is_here {
                Next::Nothing
            } else {
                self.cover(&mut spinner, &mut idle_since)
            };
        }
    }

    fn wait_for(&self, next: &Next) {
        let mut fds = [self.alarm.as_fd(), self.reactor.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let (count, timeout): (_, Option<Duration>) = match next {
            Next::Nothing => (1, None),
            Next::Retry => (1, Some(HOLD)),
            Next::Work(until) => {
                (2, until.map(|until| until.saturating_duration_since(Instant::now())))
            }
        };
        let _ = rustix::event::poll(&mut fds[..count], timeout.map(timespec).as_ref());
    }

    /// Drives the engine until it is idle or the program is back, holding it one turn at a time.
    fn cover(&self, spinner: &mut Spinner, idle_since: &mut Instant) -> Next {
        let mut taken_over = false;
        loop {
            let Some(mut turn) =
                self.engine.borrow().filter(|_| !self.stop.load(Ordering::Relaxed))
            else {
                return Next::Retry;
            };
            let engine = &mut *turn.value;
            if std::mem::replace(&mut taken_over, true) && !engine.watchdog.is_covered() {
                return Next::Nothing;
            }
            engine.watchdog.cover();
            engine.check(Some(Duration::ZERO));
            let (now, worked) = (engine.checked_at, engine.connections.turn());
            if engine.has_events()
                && let Some(flag) = engine.armed.take()
            {
                flag.raise();
            }
            if worked {
                spinner.learn(*idle_since, now);
                *idle_since = now;
            } else if spinner.has_time(*idle_since, now, false) {
                drop(turn);
                spinner.give_way(now);
            } else {
                engine.connections.park(true);
                if !engine.connections.has_active() {
                    spinner.note_sleep();
                    return Next::Work(engine.next_timer());
                }
            }
        }
    }
}
