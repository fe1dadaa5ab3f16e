//! How a socket's watchdog reaches the context's helper.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Instant;

use farlane_fabric::parts::{self, Reactor};
use rustix::event::epoll::EventFlags;

use crate::Result;
use crate::context::Shared;

pub(crate) type Watchdog = parts::Watchdog<Bell>;

pub(crate) struct Bell {
    context: Arc<Shared>,
    /// The socket's epoll set, which the helper watches while it covers.
    reactor: Arc<Reactor>,
    slot: usize,
}

impl Bell {
    pub fn new(context: Arc<Shared>, reactor: Arc<Reactor>, slot: usize) -> Result<Self> {
        context.helper.reactor.watch(reactor.as_fd(), slot as u64, EventFlags::IN)?;
        Ok(Self { context, reactor, slot })
    }
}

impl parts::Bell for Bell {
    fn set(&self, _: Instant, at: Instant) {
        self.context.helper.schedule(self.slot, Some(at));
    }

    fn note_cover(&self, is_covered: bool) {
        let events = if is_covered { EventFlags::IN } else { EventFlags::empty() };
        self.context.helper.reactor.rewatch(self.reactor.as_fd(), self.slot as u64, events);
    }
}

/// Whether the program is asleep with the engine in its hands. The helper then leaves the socket
/// alone, and the program sets the watchdog again on waking.
#[derive(Default)]
pub(crate) struct Nap(AtomicU8);

impl Nap {
    const AWAKE: u8 = 0;
    const ASLEEP: u8 = 1;
    const VISITED: u8 = 2;

    pub fn begin(&self) {
        self.0.store(Self::ASLEEP, Ordering::SeqCst);
    }

    /// For the helper. True if the program is asleep, and will learn of the visit.
    pub fn visit(&self) -> bool {
        let visited = |state| (state != Self::AWAKE).then_some(Self::VISITED);
        self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, visited).is_ok()
    }

    pub fn end(&self, watchdog: &mut parts::Watchdog<impl parts::Bell>, now: Instant) {
        if self.0.swap(Self::AWAKE, Ordering::SeqCst) == Self::VISITED {
            watchdog.note_unset(now);
        }
        watchdog.expect_back(now);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    struct Appointment<'a>(&'a Cell<Option<Instant>>);

    impl parts::Bell for Appointment<'_> {
        fn set(&self, _: Instant, at: Instant) {
            self.0.set(Some(at));
        }
    }

    #[test]
    fn a_visit_that_finds_the_program_asleep_is_not_the_last() {
        let (appointment, nap) = (Cell::new(None), Nap::default());
        let (mut watchdog, now) = (parts::Watchdog::new(Appointment(&appointment)), Instant::now());
        watchdog.expect_back(now);
        assert!(!nap.visit());
        nap.begin();
        assert!(appointment.take().is_some() && nap.visit());
        nap.end(&mut watchdog, now);
        assert!(appointment.get().is_some() && !nap.visit());
    }
}
