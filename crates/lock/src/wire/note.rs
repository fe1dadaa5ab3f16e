//! What a server and its switch tell each other. Each hears the other's notes whole, and in order.
//!
//! A lock is at one of the two, or on its way. The other never answers for it.

use serde::{Deserialize, Serialize};

use super::control::{Secret, SwitchSummary};
use crate::{Mode, Name, Priority};

/// What is left of a lock's score after each survey. With ten of those a second, a steady score is two
/// thirds of the requests in a second.
pub(crate) const DECAY: f32 = 0.85;

/// The different sets of permits that a switch tells apart. Class 0 may use everything.
pub(crate) const CLASSES: usize = 256;

#[derive(Serialize, Deserialize)]
#[serde(tag = "note", rename_all = "snake_case")]
pub(crate) enum ToSwitch {
    Enrol(Enrolment),
    /// The switch returns every lock on which that connection has a claim.
    Dismiss {
        number: u32,
    },
    Accounts {
        accounts: Vec<AccountTally>,
    },
    /// It answers a survey.
    Offers {
        tallies: Vec<ServerTally>,
        offers: Vec<Offer>,
    },
    /// It answers a want, and may leave out any lock.
    Lend {
        tallies: Vec<ServerTally>,
        loans: Vec<Loan>,
    },
    Recall {
        lock: Name,
    },
    Show,
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "note", rename_all = "snake_case")]
pub(crate) enum ToServer {
    /// It asks for the locks whose gain is above `bar`.
    Survey {
        tallies: Vec<SwitchTally>,
        bar: f32,
    },
    Want {
        locks: Vec<Name>,
    },
    /// The locks of the oldest `Lend` that had no answer are now served, or have been returned.
    Took,
    /// The tallies are from after the locks were closed.
    Return {
        tallies: Vec<SwitchTally>,
        loans: Vec<(Loan, Heat)>,
    },
    /// It has the locks that have claims, which stay in the switch.
    Shown {
        summary: SwitchSummary,
        loans: Vec<Loan>,
    },
    #[serde(other)]
    Unknown,
}

/// A connection that has datagrams.
#[derive(Serialize, Deserialize)]
pub(crate) struct Enrolment {
    /// What its claims and its datagrams call it.
    pub session: u64,
    pub secret: Secret,
    pub class: u8,
    /// That of its tenant, if its class is not 0.
    pub account: u32,
    pub tally: ServerTally,
}

/// What the server knows of a connection. A tally is sent only when it has changed.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ServerTally {
    pub number: u32,
    /// The highest that it has taken.
    pub sequence: u64,
    pub claims: u32,
    pub limit: u32,
}

/// What the switch knows of a connection whose datagrams it has seen.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SwitchTally {
    pub number: u32,
    /// The highest that it has taken, and that of the last release that it answered.
    pub sequence: u64,
    pub released: u64,
    pub claims: u32,
    /// The requests that it has let in, all told.
    pub spent: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AccountTally {
    pub account: u32,
    pub claims: u64,
    pub limit: u64,
    /// Requests a second, or 0 for any number; and how far ahead of that the tenant is.
    pub rate: u32,
    pub debt_us: u64,
}

/// How much a lock is used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Heat {
    /// Its requests, each counting for less as it ages.
    pub score: f32,
    /// The most claims that it has lately had at once.
    pub peak: f32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub lock: Name,
    pub heat: Heat,
}

/// A lock with its whole queue.
#[derive(Serialize, Deserialize)]
pub(crate) struct Loan {
    pub lock: Name,
    /// The last token or stamp, and the highest that the switch may give.
    pub count: u64,
    pub last: u64,
    pub arrivals: u64,
    /// The holders, the last `untold` of whom may not have heard of it, and then the waiters in turn.
    pub claims: Vec<LentClaim>,
    pub holders: u32,
    pub untold: u32,
    /// For each class from 1 on: 0 if it may not use the lock, 1 if it may share it, and otherwise 2.
    pub access: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LentClaim {
    pub session: u64,
    pub transaction: u64,
    pub mode: Mode,
    pub priority: Priority,
    /// Its token or its stamp.
    pub number: u64,
    pub rank: u64,
}

impl Heat {
    /// The slots that it takes to serve the lock, with room for a crowd to grow.
    pub fn slots(&self) -> u32 {
        let most = crate::limits::MAX_SWITCH_QUEUE;
        match self.peak.round() as u32 {
            peak @ ..=2 => peak.max(1),
            peak => (peak.min(most) * 3 / 2).next_power_of_two().min(most),
        }
    }

    /// What each of those slots would earn.
    pub fn gain(&self) -> f32 {
        self.score / self.slots() as f32
    }

    /// Contention comes in bursts, so it is remembered for longer than the rate is.
    pub fn cool(&mut self) {
        (self.score, self.peak) = (self.score * DECAY, self.peak * 0.98);
    }
}
