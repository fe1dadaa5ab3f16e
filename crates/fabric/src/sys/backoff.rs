//! Pauses between attempts.

use std::time::Duration;

/// The default is that of something that has not failed.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// How many pauses it has given.
    pub fn failures(self) -> u32 {
        self.failures
    }

    /// The pause after a failure: `first`, and then twice the last, up to `most`. Up to a quarter is
    /// added at random, so that those who lost one server together do not all come back together.
    pub fn pause(&mut self, [first, most]: [Duration; 2]) -> Duration {
        let pause = first.saturating_mul(1 << self.failures.min(20)).min(most).max(first);
        self.failures = self.failures.wrapping_add(1);
        pause.saturating_add(pause / 1024 * u32::from(super::random::<u8>()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_their_limit() {
        let (mut backoff, millis) = (Backoff::default(), Duration::from_millis);
        for least in [4, 8, 16].into_iter().chain([20; 40]).map(millis) {
            assert!((least..least * 5 / 4).contains(&backoff.pause([4, 20].map(millis))));
        }
    }
}
