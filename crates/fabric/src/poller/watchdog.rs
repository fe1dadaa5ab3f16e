//! The timer that tells the helper that the program has stayed away.
//!
//! A program that keeps calling keeps pushing the timer back, so the helper never wakes and
//! never takes a core from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sys::reactor::Alarm;

/// How long the program may stay away. Pushing the timer back costs a system call each half of it.
pub const AWAY: Duration = Duration::from_millis(1);

/// The same, while bytes are held back in the hope of more.
pub const HOLD: Duration = Duration::from_micros(200);

pub(super) struct Watchdog {
    alarm: Arc<Alarm>,
    rings_at: Instant,
    renew_at: Instant,
    /// The helper has taken over, and the program has not called since.
    pub covered: bool,
}

impl Watchdog {
    pub fn new(alarm: Arc<Alarm>) -> Self {
        let now = Instant::now();
        Self { alarm, rings_at: now, renew_at: now, covered: true }
    }

    /// Has the helper take over within `limit`, but not before half the last limit has passed.
    #[inline]
    pub fn expect_back(&mut self, now: Instant, limit: Duration) {
        if self.covered || now >= self.renew_at || self.rings_at > now + limit {
            self.alarm.set(limit);
            (self.rings_at, self.renew_at, self.covered) = (now + limit, now + limit / 2, false);
        }
    }
}
