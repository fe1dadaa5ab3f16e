//! The poller's deadlines: its own and the program's.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::time::Instant;

use crate::ListenerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    Program(u64),
    /// The handshake at this index wants resuming.
    Handshake(u32),
    /// The listener had to leave peers waiting.
    Accept(ListenerId),
    Tick,
}

/// At most one time for each timer.
pub struct Timers<T> {
    order: BTreeSet<(Instant, T)>,
    times: HashMap<T, Instant>,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), times: HashMap::new() }
    }
}

impl<T: Copy + Ord + Hash> Timers<T> {
    pub fn set(&mut self, timer: T, at: Instant) {
        self.cancel(timer);
        self.times.insert(timer, at);
        self.order.insert((at, timer));
    }

    pub fn cancel(&mut self, timer: T) {
        if let Some(at) = self.times.remove(&timer) {
            self.order.remove(&(at, timer));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.order.first().map(|&(at, _)| at)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<T> {
        let &(_, timer) = self.order.first().filter(|(at, _)| *at <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}
