//! DSLR: a bakery in one word. A claim takes a ticket by fetch-and-add, and reads until it is called.
//!
//! The word has four counters of 16 bits: the shared and the exclusive tickets that have been taken,
//! and those that have been returned. The paper's leases are left out, since no client fails here.

use std::time::Duration;

use farlane::lock::Mode;

use super::{Protocol, Verb};

/// No ticket is valid once either mode has had so many, which leaves room for those being given back.
const COUNT_MAX: u16 = 1 << 15;

/// The pause between reads, for each claim that is ahead.
const PAUSE: Duration = Duration::from_micros(5);

/// The longest pause while the counters wait to be reset. It is random, so that the reset finds a
/// moment when no void ticket is out.
const BACKOFF_MICROS: u64 = 200;

/// From a counter of tickets taken to that of those returned.
const RETURNED: u32 = 32;

pub struct Dslr {
    mode: Mode,
    /// The word as this claim's ticket found it.
    ticket: u64,
    stage: Stage,
}

enum Stage {
    Taking,
    GivingBack,
    Waiting,
    Returning,
    Resetting,
}

/// The shared and the exclusive counter in the low half.
fn counts(word: u64) -> [u16; 2] {
    [word as u16, (word >> 16) as u16]
}

fn is_spent(word: u64) -> bool {
    counts(word).iter().any(|&count| count >= COUNT_MAX)
}

impl Dslr {
    fn one(&self) -> u64 {
        if self.mode == Mode::Shared { 1 } else { 1 << 16 }
    }

    fn wait(&mut self, word: u64) -> Option<(Duration, Verb)> {
        let (taken, returned) = (counts(self.ticket), counts(word >> RETURNED));
        // Later readers may have come and gone.
        let [readers, writers] = [0, 1].map(|it| u32::from(taken[it].saturating_sub(returned[it])));
        let is_called = writers == 0 && (readers == 0 || self.mode == Mode::Shared);
        self.stage = Stage::Waiting;
        (!is_called).then(|| (PAUSE * (readers + writers), Verb::Read))
    }
}

impl Protocol for Dslr {
    fn acquire(mode: Mode) -> (Self, Verb) {
        let claim = Self { mode, ticket: 0, stage: Stage::Taking };
        let verb = Verb::Add(claim.one());
        (claim, verb)
    }

    fn release(&mut self) -> Verb {
        self.stage = Stage::Returning;
        Verb::Add(self.one() << RETURNED)
    }

    fn hear(&mut self, word: u64) -> Option<(Duration, Verb)> {
        // Whoever took the last ticket resets the word, once all have been returned.
        let taken = u64::from((self.ticket + self.one()) as u32);
        let drained = taken << RETURNED | taken;
        match self.stage {
            Stage::Taking if is_spent(word) => {
                self.stage = Stage::GivingBack;
                Some((Duration::ZERO, Verb::Add(self.one().wrapping_neg())))
            }
            Stage::Taking => {
                self.ticket = word;
                self.wait(word)
            }
            Stage::GivingBack => {
                self.stage = Stage::Taking;
                Some((
                    Duration::from_micros(fastrand::u64(..BACKOFF_MICROS)),
                    Verb::Add(self.one()),
                ))
            }
            Stage::Waiting => self.wait(word),
            Stage::Returning if !is_spent(taken) => None,
            Stage::Resetting if word == drained => None,
            Stage::Returning | Stage::Resetting => {
                self.stage = Stage::Resetting;
                Some((Duration::ZERO, Verb::Swap { expected: drained, new: 0 }))
            }
        }
    }
}
