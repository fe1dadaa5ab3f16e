//! Sharing one event loop with the rest of the program, in either direction.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::Poller;
use super::timers::Timer;
use crate::sys::reactor::{Flag, Reactor, Token};
use crate::{Event, Result};

/// Interrupts a poller's wait from any thread, or from a signal handler.
#[derive(Clone, Debug)]
pub struct Waker(pub(super) Arc<Flag>);

impl Waker {
    /// Makes the poller yield [`Event::Woken`].
    pub fn wake(&self) {
        self.0.raise();
    }
}

/// An epoll set around the poller's own, which is also readable when the helper has been quicker.
pub(super) struct Outer {
    set: Reactor,
    taken: Arc<Flag>,
}

impl Poller {
    /// A handle that interrupts this poller's wait.
    pub fn waker(&self) -> Waker {
        Waker(self.waker.upgrade().expect("the engine has it"))
    }

    /// Yields [`Event::Descriptor`] whenever `fd` *becomes* readable or writable, and once for
    /// its present state. So read or write until it would block, as with edge-triggered epoll.
    pub fn watch(&mut self, fd: impl AsFd, tag: u64) -> Result<()> {
        let (fd, mut engine) = (fd.as_fd(), self.engine()?);
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP;
        engine.reactor.watch(fd, Token::Foreign(fd.as_raw_fd()), events)?;
        engine.watched.insert(fd.as_raw_fd(), tag);
        Ok(())
    }

    /// Stops watching `fd`. Call it before closing the descriptor.
    pub fn unwatch(&mut self, fd: impl AsFd) {
        if let Ok(mut engine) = self.engine() {
            engine.reactor.unwatch(fd.as_fd());
            engine.watched.remove(&fd.as_fd().as_raw_fd());
            engine.seen.remove(&fd.as_fd().as_raw_fd());
        }
    }

    /// Yields [`Event::Timer`] once at `at`, or up to a millisecond later, in place of any
    /// earlier timer with this tag.
    pub fn set_timer(&mut self, tag: u64, at: Instant) -> Result<()> {
        self.cancel_timer(tag);
        self.with_engine(|engine| {
            engine.timers.set(Timer::Program(tag), at);
            engine.watchdog.hasten(Instant::now(), at);
        })
    }

    /// Makes sure that no later poll yields this timer.
    pub fn cancel_timer(&mut self, tag: u64) {
        if let Ok(mut engine) = self.engine() {
            engine.timers.cancel(Timer::Program(tag));
            engine
                .notices
                .retain(|event| !matches!(event, Event::Timer { tag: due } if *due == tag));
        }
    }

    /// A descriptor for another event loop to wait on, after [`arm`](Self::arm).
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.outer()?.set.as_fd())
    }

    /// Prepares to wait elsewhere. If this gives true, the [descriptor](Self::descriptor)
    /// becomes readable when there may be events. If false, poll first and arm again.
    ///
    /// It holds until the next call on the poller, of any kind.
    pub fn arm(&mut self) -> Result<bool> {
        let taken = self.outer()?.taken.clone();
        self.with_engine(|engine| {
            if engine.armed.replace(taken.clone()).is_none() {
                taken.lower();
            }
            engine.settle() && !engine.has_events()
        })
    }

    fn outer(&mut self) -> Result<&Outer> {
        if self.outer.is_none() {
            let (set, taken) = (Reactor::new()?, Arc::new(Flag::new()?));
            for inner in [self.shared.reactor.as_fd(), taken.as_fd()] {
                set.watch_level(inner)?;
            }
            self.outer = Some(Outer { set, taken });
        }
        Ok(self.outer.as_ref().expect("it was just made"))
    }
}
