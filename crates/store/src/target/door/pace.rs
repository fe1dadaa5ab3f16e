//! Letting a client that streams requests get ahead.
//!
//! A server on its heels takes each request from the socket as it is put there, and the two cores then
//! pass the socket's locks back and forth. That can halve the client's rate. Left alone for a moment, it
//! sends several at full speed, and is answered in one write.

use std::time::Duration;

use farlane_fabric::parts::spin_for;

const HEAD_START: Duration = Duration::from_micros(20);

/// A head start has paid if so many requests came of it, and the client was still sending while the
/// first were served. One that had nothing more to send has only been kept waiting.
const WORTHWHILE: u32 = 3;

/// What a head start that pays earns, what one that does not costs, and the most that is saved up.
const GAIN: u32 = 1;
const LOSS: u32 = 2;
const MOST_CREDIT: u32 = 16;

/// Once the credit is gone, so many rounds go without.
const REST: u32 = 512;

/// A *round* lasts until the socket is empty.
#[derive(Default)]
pub(super) struct Pace {
    requests: u32,
    /// More bytes came after the round's first request was begun.
    was_fed: bool,
    is_after_head_start: bool,
    credit: u32,
    rests: u32,
}

impl Pace {
    #[inline]
    pub fn note_request(&mut self) {
        self.requests = self.requests.saturating_add(1);
    }

    #[inline]
    pub fn note_bytes(&mut self) {
        self.was_fed |= self.requests > 0;
    }

    /// Ends a round, and waits if that is likely to pay. True if it did.
    #[inline]
    pub fn give_head_start(&mut self) -> bool {
        if self.end_round() {
            spin_for(HEAD_START);
        }
        self.is_after_head_start
    }

    fn end_round(&mut self) -> bool {
        let (requests, was_fed) =
            (std::mem::take(&mut self.requests), std::mem::take(&mut self.was_fed));
        self.rests = self.rests.saturating_sub(1);
        if !self.is_after_head_start {
            self.is_after_head_start = self.rests == 0 && requests > 1;
        } else if requests >= WORTHWHILE && was_fed {
            self.credit = (self.credit + GAIN).min(MOST_CREDIT);
        } else if let Some(credit) = self.credit.checked_sub(LOSS).filter(|_| requests > 1) {
            self.credit = credit;
        } else {
            *self = Self { rests: if self.credit < LOSS { REST } else { 0 }, ..Self::default() };
        }
        self.is_after_head_start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many head starts a client gets in so many rounds, each of which has these reads of requests.
    fn head_starts(pace: &mut Pace, rounds: u32, reads: &[u32]) -> usize {
        let mut round = || {
            for &requests in reads {
                pace.note_bytes();
                (0..requests).for_each(|_| pace.note_request());
            }
            pace.end_round()
        };
        (0..rounds).filter(|_| round()).count()
    }

    #[test]
    fn a_client_that_waits_for_each_answer_is_not_kept_waiting() {
        let mut pace = Pace::default();
        assert_eq!(head_starts(&mut pace, 1000, &[3, 1]), 1000);
        assert_eq!(head_starts(&mut pace, 10 * REST, &[1]), 0);
    }

    #[test]
    fn one_that_runs_out_of_requests_seldom_is() {
        assert_eq!(head_starts(&mut Pace::default(), 10 * REST, &[8]), 10);
    }
}
