//! What tells the context's helper that the program has stayed away from a socket.
//!
//! A program that keeps calling keeps pushing its time back, so the helper never wakes and never
//! takes a core from it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::parts::Reactor;
use rustix::event::epoll::EventFlags;

use crate::Result;
use crate::context::Shared;

pub(crate) struct Watchdog {
    context: Arc<Shared>,
    /// The socket's epoll set, which the helper watches while it covers.
    reactor: Arc<Reactor>,
    slot: usize,
    rings_at: Instant,
    renew_at: Instant,
    /// The helper has taken over, and the program has not called since.
    pub is_covered: bool,
}

impl Watchdog {
    pub fn new(context: Arc<Shared>, reactor: Arc<Reactor>, slot: usize) -> Result<Self> {
        context.helper.reactor.watch(reactor.as_fd(), slot as u64, EventFlags::IN)?;
        let now = Instant::now();
        Ok(Self { context, reactor, slot, rings_at: now, renew_at: now, is_covered: true })
    }

    /// Has the helper take over within `limit`, but not before half the last limit has passed.
    #[inline]
    pub fn expect_back(&mut self, now: Instant, limit: Duration) {
        if self.is_covered || now >= self.renew_at || self.rings_at > now + limit {
            self.set_covered(false);
            (self.rings_at, self.renew_at) = (now + limit, now + limit / 2);
            self.context.helper.schedule(self.slot, Some(self.rings_at));
        }
    }

    /// For the helper. If the program has been back, it gives when to try again instead.
    pub fn take_over(&mut self) -> Option<Instant> {
        let is_away = self.is_covered || Instant::now() >= self.rings_at;
        self.set_covered(is_away);
        (!is_away).then_some(self.rings_at)
    }

    fn set_covered(&mut self, is_covered: bool) {
        if std::mem::replace(&mut self.is_covered, is_covered) != is_covered {
            let events = if is_covered { EventFlags::IN } else { EventFlags::empty() };
            self.context.helper.reactor.rewatch(self.reactor.as_fd(), self.slot as u64, events);
        }
    }
}
