//! DrTM: compare-and-swap on one word, tried again until it succeeds.
//!
//! The word counts its readers, or marks a writer. In the paper readers share a lease instead, which
//! a writer must wait out; a count lets it in as soon as they have gone.

use std::time::Duration;

use farlane::lock::Mode;

use super::{Protocol, Verb};

const WRITER: u64 = 1 << 63;

pub struct Drtm {
    /// What this claim adds to the word.
    mark: u64,
    /// What the swap under way expects. `None` for the release.
    expected: Option<u64>,
}

impl Drtm {
    fn swap(&mut self, expected: u64) -> Verb {
        self.expected = Some(expected);
        Verb::Swap { expected, new: expected + self.mark }
    }
}

impl Protocol for Drtm {
    fn acquire(mode: Mode) -> (Self, Verb) {
        let mut claim =
            Self { mark: if mode == Mode::Shared { 1 } else { WRITER }, expected: None };
        let verb = claim.swap(0);
        (claim, verb)
    }

    fn release(&mut self) -> Verb {
        self.expected = None;
        Verb::Add(self.mark.wrapping_neg())
    }

    fn hear(&mut self, word: u64) -> Option<(Duration, Verb)> {
        self.expected.filter(|&expected| expected != word)?;
        let may_join = self.mark != WRITER && word != WRITER;
        Some((Duration::ZERO, self.swap(if may_join { word } else { 0 })))
    }
}
