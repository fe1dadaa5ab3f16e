//! What a queue knows about the durability of its writes. It does no I/O.

use crate::wire::io::{Operation, Request};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Ledger {
    /// How many changes have completed without being durable, and how many of those now are, or
    /// have been given up.
    written: u64,
    settled: u64,
    /// Whether anything at all has been changed in this incarnation.
    is_changed: bool,
    /// How often writes may have been lost, and how many of those times the program knows of.
    losses: u64,
    reported: u64,
}

/// How the ledger stood when a request was pushed.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    written: u64,
    reported: u64,
}

impl Ledger {
    #[inline]
    pub fn mark(&self) -> Mark {
        Mark { written: self.written, reported: self.reported }
    }

    /// Takes a request that the target carried out. A flush fails if it comes too late for
    /// something that it was meant to cover.
    #[inline]
    pub fn succeeded(&mut self, request: &Request, mark: Mark) -> Result<()> {
        if request.operation.changes() {
            self.is_changed = true;
            self.written += u64::from(!request.through);
        } else if request.operation == Operation::Flush {
            self.settled = self.settled.max(mark.written);
            self.reported = self.losses;
            if self.losses > mark.reported {
                return Err(writes_lost());
            }
        }
        Ok(())
    }

    /// The target has made everything durable of its own accord.
    pub fn flushed(&mut self) {
        self.settled = self.written;
    }

    /// The volume has a new incarnation, which has what was flushed if it `is_the_same`. True if
    /// that may have lost something.
    pub fn restarted(&mut self, is_the_same: bool) -> bool {
        let is_lost = self.settled < self.written || (self.is_changed && !is_the_same);
        self.losses += u64::from(is_lost);
        (self.settled, self.is_changed) = (self.written, false);
        is_lost
    }

    pub fn has_unreported_loss(&self) -> bool {
        self.losses > self.reported
    }

    pub fn check_never_lost(&self) -> Result<()> {
        if self.losses == 0 { Ok(()) } else { Err(writes_lost()) }
    }
}

pub(super) fn writes_lost() -> Error {
    ErrorKind::WritesLost.because(
        "the target restarted or was cut off, and writes that were not flushed may be lost; \
         write them again",
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Against a target that really loses what was not flushed: a flush succeeds only if
        /// nothing is lost that the program had not been told of when it asked.
        #[test]
        fn no_loss_goes_unreported(steps in prop::collection::vec(0..5, 0..60)) {
            let request = |operation, through| Request { operation, through, offset: 0, len: 0, memory: 0 };
            let (mut ledger, mut flushes) = (Ledger::default(), Vec::new());
            let (mut is_dirty, mut losses, mut told) = (false, 0, 0);
            for step in steps {
                match step {
                    0 | 1 => {
                        ledger.succeeded(&request(Operation::Write, step == 1), ledger.mark()).unwrap();
                        is_dirty |= step == 0;
                    }
                    2 => flushes.push((ledger.mark(), told)),
                    3 if !flushes.is_empty() => {
                        let (mark, known) = flushes.remove(0);
                        let result = ledger.succeeded(&request(Operation::Flush, false), mark);
                        prop_assert!(result.is_err() || losses == known);
                        (is_dirty, told) = (false, losses);
                    }
                    _ => {
                        let is_lost = std::mem::take(&mut is_dirty);
                        losses += usize::from(is_lost);
                        prop_assert!(ledger.restarted(true) || !is_lost);
                    }
                }
            }
        }
    }
}
