//! Credit between farlane peers: how many messages one may have sent to the other in all.
//!
//! The receiver gives a *window* beyond what its program has taken. That is its receive mark. Where
//! the mark is not meant exactly, the window grows while the program keeps up, so that a long
//! round trip does not bound the rate; and while what waits would fit in a kernel's buffers, so that
//! a sender can finish and leave before its receiver reads.

use crate::limits::{MARK, MAX_WINDOW};

/// This end as a sender, on one connection.
#[derive(Default)]
pub(crate) struct Sending {
    pub sent: u64,
    /// `None` if the peer knows nothing of credit.
    pub limit: Option<u64>,
}

impl Sending {
    /// Whether one more would be within the limit and so many beyond.
    #[inline(always)]
    pub fn allows(&self, beyond: usize) -> bool {
        self.limit.is_none_or(|limit| self.sent < limit.saturating_add(beyond as u64))
    }
}

/// This end as a receiver.
pub(crate) struct Receiving {
    pub window: u64,
    grows: bool,
    /// The bytes that the peer wants taken in beyond the mark. It is 0 if that knows nothing of credit.
    pub slack: usize,
    /// What the inbox had counted when the connection opened.
    base: u64,
    /// How many more messages are taken before the next grant.
    due: u64,
    /// The last grant could not be sent.
    pub is_owed: bool,
}

/// The window of a receive mark.
pub(crate) fn window_of(mark: usize) -> u64 {
    if mark == 0 { u64::MAX } else { mark as u64 }
}

impl Receiving {
    pub fn new(mark: usize, may_grow: bool, base: u64) -> Self {
        let window = window_of(mark);
        Self {
            window,
            grows: may_grow && mark >= MARK,
            slack: 0,
            base,
            due: window.div_ceil(2),
            is_owed: false,
        }
    }

    /// Takes a new mark, on the same connection.
    pub fn remark(&mut self, mark: usize, may_grow: bool) {
        *self = Self { slack: self.slack, ..Self::new(mark, may_grow, self.base) };
    }

    /// Widens a window that so many waiting messages fill, if its mark is not meant exactly.
    #[inline(always)]
    pub fn widen(&mut self, waiting: usize) -> bool {
        let widens = waiting as u64 >= self.window && self.grows && self.window < MAX_WINDOW;
        // What a peer queued before it connected comes with no credit, and may be many windows.
        if widens {
            self.window = (waiting as u64 * 2).min(MAX_WINDOW);
        }
        widens
    }

    /// Notes that a message was taken. True if it is time to [grant](Self::grant).
    #[inline(always)]
    pub fn took(&mut self) -> bool {
        self.due -= 1;
        self.due == 0
    }

    /// Whether the next message that is taken makes it so.
    #[inline(always)]
    pub fn is_due_next(&self) -> bool {
        self.due == 1
    }

    /// The peer's new limit, when so many messages have come and so many of them still wait.
    pub fn grant(&mut self, arrived: u64, waiting: usize) -> u64 {
        if self.grows && (waiting as u64) < self.window / 2 && self.window < MAX_WINDOW {
            self.window = (self.window * 2).min(MAX_WINDOW);
        }
        self.due = self.window.div_ceil(2);
        (arrived - self.base).saturating_add(self.window).saturating_sub(waiting as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_widened_window_gives_credit_however_far_it_was_overrun() {
        for waiting in [MARK, 2 * MARK, 9 * MARK] {
            let mut receiver = Receiving::new(MARK, true, 0);
            assert!(receiver.widen(waiting));
            assert!(receiver.grant(waiting as u64, waiting) > waiting as u64);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// However sending and taking interleave, a low mark is kept, and a receiver that takes all
        /// leaves the sender credit. That holds with messages left from an earlier connection.
        #[test]
        fn a_mark_is_kept_and_credit_comes_back(
            mark in 1..9usize, left in 0..20usize, sends in prop::collection::vec(any::<bool>(), 0..200)
        ) {
            let mut sender = Sending { sent: 0, limit: Some(window_of(mark)) };
            let (mut receiver, mut waiting) = (Receiving::new(mark, true, left as u64), left);
            for sends in sends.into_iter().chain([false; 40]) {
                if sends && sender.allows(0) {
                    (sender.sent, waiting) = (sender.sent + 1, waiting + 1);
                } else if !sends && waiting > 0 {
                    waiting -= 1;
                    if receiver.took() {
                        let limit = receiver.grant(left as u64 + sender.sent, waiting);
                        sender.limit = sender.limit.max(Some(limit));
                    }
                }
                prop_assert!(waiting <= mark + left);
            }
            prop_assert!(sender.allows(0));
        }
    }
}
