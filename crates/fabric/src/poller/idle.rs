//! What a thread does when there is nothing to do: spin briefly if that pays, then sleep.

use std::time::{Duration, Instant};

/// How a poller waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Spin briefly while that has been paying, giving way to other threads, and then sleep. An
    /// idle process uses no processor time.
    #[default]
    Adaptive,
    /// As `Adaptive`, but spin for this long: for a program that knows an event to be near.
    Expect(Duration),
    /// Spin until there is an event or the time is up. It takes a whole core.
    Poll,
    /// Sleep at once. Waking costs tens of microseconds.
    Sleep,
}

impl Idle {
    /// How long a connection is polled after its last use.
    pub(super) fn sweep_every(self) -> Duration {
        Duration::from_millis(if self == Self::Poll { 100 } else { 1 })
    }
}

/// The usual spin, which is about what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(60);

/// A peer that has just been woken takes this long to answer at worst.
const SPIN_FOR_SLEEPER: Duration = Duration::from_micros(200);

/// A busy host can take longer to wake a core than either spin lasts. Two peers then sleep in turn,
/// each while the other wakes, and neither finds out that spinning would pay again. So while
/// waits are no longer than this, one now and then spins for as long.
const LIVELY: Duration = Duration::from_millis(1);

/// Such spins take at most one part in this many of the time.
const LONG_SPIN_SHARE: u32 = 10;

/// A yield that takes four times as long as the quickest let another thread run. These bound that
/// time, since a thread that never has its core to itself sees no quick one.
const SWITCH: [Duration; 2] = [Duration::from_nanos(1500), Duration::from_micros(5)];

/// A yield that takes longer than this met a thread that uses all the time it gets. A sleeper
/// is woken ahead of such a thread, and a yielder is not.
const HOG: Duration = Duration::from_millis(1);

/// What a yield saves over a sleep, and the most that is set against the yields that meet a hog.
/// Threads that sleep starve those that yield, so a crowd must not give up at the first mishap.
const SAVING: Duration = Duration::from_micros(10);
const MOST_SAVED: Duration = Duration::from_millis(30);

/// How long yielding stops once it has cost more than it saved: at first, and at most.
const RESPITE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(500)];

/// Without yields, a spin pays only while the peer has another core. One that fails is tried
/// again after more and more sleeps, up to this many.
const MOST_SKIPS: u32 = 64;

/// Keeps the core, and touches nothing that another is writing, for a time too short to sleep.
#[inline]
pub fn spin_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        std::hint::spin_loop();
    }
}

pub struct Spinner {
    pub idle: Idle,
    /// Halved by each spin that ends in sleep, and restored by a wait that a spin would have covered.
    budget: Duration,
    /// The last yield let another thread run, so the one that is waited for may need this core.
    pub crowded: bool,
    switch: Duration,
    saved: Duration,
    respite: Duration,
    resume_at: Instant,
    /// During a respite, how many sleeps go by before the next spin, and did before the last.
    skips: u32,
    backoff: u32,
    slept: bool,
    /// Whether the next spin is a long one, and when one may next be.
    spins_long: bool,
    long_spin_at: Instant,
}

impl Default for Spinner {
    fn default() -> Self {
        Self {
            idle: Idle::default(),
            budget: SPIN,
            crowded: false,
            switch: SWITCH[1],
            saved: MOST_SAVED,
            respite: RESPITE[0],
            resume_at: Instant::now(),
            skips: 0,
            backoff: 0,
            slept: false,
            spins_long: false,
            long_spin_at: Instant::now(),
        }
    }
}

impl Spinner {
    /// Whether to poll for a microsecond before so much as reading the clock.
    #[inline]
    pub fn starts_hot(&self) -> bool {
        !self.crowded && self.idle != Idle::Sleep
    }

    /// Whether a wait that began at `start` should spin on rather than sleep.
    pub fn has_time(&self, start: Instant, now: Instant, woke_peer: bool) -> bool {
        let budget =
            if woke_peer && !self.budget.is_zero() { SPIN_FOR_SLEEPER } else { self.budget };
        match self.idle {
            Idle::Poll => true,
            Idle::Sleep => false,
            _ if now < self.resume_at => self.skips == 0 && now - start < self.budget,
            Idle::Expect(time) => now - start < time,
            Idle::Adaptive if self.spins_long && !self.crowded => now - start < LIVELY,
            Idle::Adaptive => now - start < budget,
        }
    }

    /// Lets any other thread that wants this core have it, and gives the time after that.
    pub fn give_way(&mut self, now: Instant) -> Instant {
        if self.idle == Idle::Poll || now < self.resume_at {
            return Instant::now();
        }
        std::thread::yield_now();
        let after = Instant::now();
        self.switch = self.switch.min((after - now) * 4).max(SWITCH[0]);
        self.crowded = (self.switch..HOG).contains(&(after - now));
        if after - now <= HOG {
            self.saved = (self.saved + SAVING).min(MOST_SAVED);
        } else if let Some(left) = self.saved.checked_sub(after - now) {
            self.saved = left;
        } else {
            let met_again = now - self.resume_at < self.respite * 4;
            self.respite = if met_again { (self.respite * 4).min(RESPITE[1]) } else { RESPITE[0] };
            self.resume_at = after + self.respite;
        }
        after
    }

    /// Takes the threads that it has yielded to for its suppliers, and so for no hogs.
    pub fn forgive(&mut self, now: Instant) {
        (self.saved, self.respite) = (MOST_SAVED, RESPITE[0]);
        self.resume_at = self.resume_at.min(now);
    }

    pub fn note_sleep(&mut self) {
        self.slept = true;
        if self.skips == 0 {
            self.backoff = (self.backoff * 2).clamp(1, MOST_SKIPS);
            self.skips = self.backoff + 1;
        }
        self.skips -= 1;
    }

    /// Learns from a wait that went as far as pausing.
    pub fn learn(&mut self, start: Instant, now: Instant) {
        let (waited, slept) = (now - start, std::mem::take(&mut self.slept));
        if !slept {
            (self.skips, self.backoff) = (0, 0);
        }
        if self.spins_long {
            self.long_spin_at = start + waited.min(LIVELY) * LONG_SPIN_SHARE;
        }
        self.spins_long = slept && waited <= LIVELY && now >= self.long_spin_at;
        self.budget = match self.budget / 2 {
            _ if waited <= LIVELY => SPIN,
            half if half < SWITCH[0] => Duration::ZERO,
            half => half,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a wait for something that takes `time` ends in sleep.
    fn sleeps(spinner: &mut Spinner, now: &mut Instant, time: Duration) -> bool {
        let sleeps = !spinner.has_time(*now, *now + time, true);
        if sleeps {
            spinner.note_sleep();
        }
        spinner.learn(*now, *now + time);
        *now += time;
        sleeps
    }

    #[test]
    fn a_peer_that_is_slow_to_wake_is_outwaited_now_and_then() {
        let (mut spinner, mut now) = (Spinner::default(), Instant::now());
        let waking = SPIN_FOR_SLEEPER * 2;
        let outwaited = (0..1000).filter(|_| !sleeps(&mut spinner, &mut now, waking)).count();
        assert!((50..=100).contains(&outwaited), "{outwaited}");
        assert!(spinner.has_time(now, now + SPIN / 2, false), "it must be awake for a quick peer");
    }

    #[test]
    fn spinning_stops_while_events_are_rare() {
        let (mut spinner, mut now) = (Spinner::default(), Instant::now());
        assert!((0..20).all(|_| sleeps(&mut spinner, &mut now, LIVELY * 2)));
        assert!(!spinner.has_time(now, now, true));
    }
}
