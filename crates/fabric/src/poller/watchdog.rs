//! The timer that tells a helper that the program has stayed away.
//!
//! A program that keeps calling keeps pushing the timer back, so the helper never wakes and
//! never takes a core from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sys::reactor::Alarm;

/// How long the program may stay away: at first, and once it has long been here without a break.
///
/// Moving a timer that is due before the kernel's next tick reprograms the processor's own, which stalls
/// a virtual machine for up to 20 µs. A later one moves in under one.
const AWAY: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(8)];

/// Between those, it may stay away for one part in this many of the time that it has been here.
const AWAY_SHARE: u32 = 8;

/// How long it may stay away while bytes are held back in the hope of more.
pub const HOLD: Duration = Duration::from_micros(200);

/// How a helper is reached.
pub trait Bell {
    /// Wakes it at that time, and not when it was last told.
    fn set(&self, now: Instant, at: Instant);

    /// It has taken over, or been relieved.
    fn note_cover(&self, _is_covered: bool) {}
}

impl Bell for Arc<Alarm> {
    fn set(&self, now: Instant, at: Instant) {
        Alarm::set(self, at - now);
    }
}

/// When one poller or socket is next to be seen to.
pub struct Watchdog<B> {
    bell: B,
    rings_at: Instant,
    renew_at: Instant,
    /// When the program was last seen, and when that was last after a break.
    seen_at: Instant,
    here_since: Instant,
    is_covered: bool,
}

impl<B: Bell> Watchdog<B> {
    /// It starts out covered.
    pub fn new(bell: B) -> Self {
        let now = Instant::now();
        Self { bell, rings_at: now, renew_at: now, seen_at: now, here_since: now, is_covered: true }
    }

    /// The helper has taken over, and the program has not called since.
    #[inline(always)]
    pub fn is_covered(&self) -> bool {
        self.is_covered
    }

    /// When the helper is due, unless it is already.
    pub fn due_after(&self, now: Instant) -> Option<Instant> {
        (!self.is_covered && now < self.rings_at).then_some(self.rings_at)
    }

    /// For the helper, as it takes over.
    pub fn cover(&mut self) {
        if !std::mem::replace(&mut self.is_covered, true) {
            self.bell.note_cover(true);
        }
    }

    /// The helper has come early and left again, so the bell is no longer set.
    pub fn note_unset(&mut self, now: Instant) {
        self.renew_at = now;
    }

    /// Has the helper take over unless the program is back in time.
    #[inline]
    pub fn expect_back(&mut self, now: Instant) {
        self.expect_back_for(now, None);
    }

    /// Likewise, and sooner than usual if something is `due` that only a driver would notice.
    #[inline]
    pub fn expect_back_for(&mut self, now: Instant, due: Option<Instant>) {
        if now > std::mem::replace(&mut self.seen_at, now) + AWAY[0] {
            self.here_since = now;
        }
        let earned = (now - self.here_since) / AWAY_SHARE;
        let limit = due.map_or(earned, |due| earned.min(due - now));
        self.expect_within(now, limit.clamp(AWAY[0], AWAY[1]));
    }

    /// Brings the helper forward for something that is `due` before it. Held bytes wait no longer for that.
    pub fn hasten(&mut self, now: Instant, due: Instant) {
        if self.due_after(due.max(now + HOLD)).is_some() {
            self.expect_back_for(now, Some(due));
        }
    }

    /// Has the helper take over within `limit`, but not before half the last limit has passed.
    #[inline]
    pub fn expect_within(&mut self, now: Instant, limit: Duration) {
        if self.is_covered || now >= self.renew_at || self.rings_at > now + limit {
            if std::mem::take(&mut self.is_covered) {
                self.bell.note_cover(false);
            }
            (self.rings_at, self.renew_at) = (now + limit, now + limit / 2);
            self.bell.set(now, self.rings_at);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// It counts how often it is set.
    impl Bell for Cell<u32> {
        fn set(&self, _: Instant, _: Instant) {
            self.update(|count| count + 1);
        }
    }

    const CALL: Duration = Duration::from_micros(100);

    /// Calls for a time, and gives how long the program may then stay away.
    fn call(watchdog: &mut Watchdog<Cell<u32>>, now: &mut Instant, time: Duration) -> Duration {
        for _ in 0..time.div_duration_f64(CALL) as u32 {
            *now += CALL;
            watchdog.expect_back(*now);
            assert!(watchdog.due_after(*now + CALL).is_some(), "the helper would wake");
        }
        watchdog.rings_at - *now
    }

    #[test]
    fn a_program_that_stays_seldom_moves_the_timer() {
        let (mut watchdog, mut now) = (Watchdog::new(Cell::new(0)), Instant::now());
        assert!(call(&mut watchdog, &mut now, AWAY[1]) <= AWAY[0]);
        call(&mut watchdog, &mut now, AWAY[1] * AWAY_SHARE);
        watchdog.bell.take();
        assert!(call(&mut watchdog, &mut now, AWAY[1] * 50) <= AWAY[1]);
        assert_eq!(watchdog.bell.get(), 100);
    }

    #[test]
    fn a_bell_that_has_rung_early_is_set_again() {
        let (mut watchdog, mut now) = (Watchdog::new(Cell::new(0)), Instant::now());
        call(&mut watchdog, &mut now, CALL * 2);
        assert_eq!(watchdog.bell.take(), 1);
        watchdog.note_unset(now);
        watchdog.expect_back(now);
        assert_eq!(watchdog.bell.take(), 1);
    }

    #[test]
    fn a_new_timer_brings_the_helper_forward_and_never_puts_it_off() {
        let (mut watchdog, mut now) = (Watchdog::new(Cell::new(0)), Instant::now());
        assert!(call(&mut watchdog, &mut now, AWAY[1] * 10) > AWAY[0]);
        watchdog.hasten(now, now);
        assert_eq!(watchdog.rings_at, now + AWAY[0]);
        watchdog.expect_within(now, HOLD);
        for due in [now, now + AWAY[1]] {
            watchdog.hasten(now + HOLD * 3 / 4, due);
            assert_eq!(watchdog.rings_at, now + HOLD);
        }
    }

    #[test]
    fn a_break_a_burst_or_a_timer_brings_the_helper_back_early() {
        let (mut watchdog, mut now) = (Watchdog::new(Cell::new(0)), Instant::now());
        assert!(call(&mut watchdog, &mut now, AWAY[1] * 10) > AWAY[0]);
        watchdog.expect_within(now, HOLD);
        assert!(call(&mut watchdog, &mut now, Duration::ZERO) <= HOLD);
        assert!(call(&mut watchdog, &mut now, CALL) > AWAY[0]);
        watchdog.expect_back_for(now, Some(now + AWAY[0] * 2));
        assert_eq!(call(&mut watchdog, &mut now, Duration::ZERO), AWAY[0] * 2);
        now += AWAY[0];
        assert!(call(&mut watchdog, &mut now, CALL) <= AWAY[0]);
    }
}
