//! What a switch is told of the sessions whose datagrams it may see, and what it says of them.

use std::time::{Duration, Instant};

use farlane_fabric::Peer;
use farlane_fabric::auth::{Identity, Permit, Resource};

use super::quota::Account;
use super::{Service, Session, id_of};
use crate::wire::note::{AccountTally, CLASSES, Enrolment, ServerTally, SwitchTally, ToSwitch};

/// A session's place in the switch.
#[derive(Default)]
pub(super) struct Seat {
    /// What the switch was last told, while it knows this connection.
    told: Option<ServerTally>,
    /// What it last said. It outlasts the switch, since a datagram may be later still.
    pub heard: SwitchTally,
    /// Whether the switch has known any of the session's connections.
    pub was_taken: bool,
    /// Its operations that wait for a lock to come back.
    pub parked: usize,
    /// The newest request that waits for a fresh count, and the survey that will have one.
    put_off: Option<(u64, u64)>,
}

impl Seat {
    /// Whether the session's datagrams come through the switch.
    #[inline]
    pub fn is_behind_switch(&self) -> bool {
        self.told.is_some_and(|told| told.number == self.heard.number)
    }
}

impl Session {
    fn tally(&self, limit: usize) -> ServerTally {
        let (claims, limit) = (self.claims.len() as u32, limit as u32);
        // A new switch must also know of what the last one released.
        let sequence = self.sequence.max(self.seat.heard.released);
        ServerTally { number: self.number, sequence, claims, limit }
    }
}

/// The peers that have the same permits for locks, and one of them.
#[derive(Default)]
pub(super) struct Class {
    permits: Vec<Vec<Permit>>,
    pub peer: Peer,
}

fn permits(peer: &Peer) -> Vec<Vec<Permit>> {
    let for_locks = |identity: &Identity| {
        identity.permits().iter().filter(|it| it.resource == Resource::Lock).cloned().collect()
    };
    peer.credentials.iter().filter(|it| it.tenant().is_some()).map(for_locks).collect()
}

fn account_tally(index: usize, account: &Account, debt: Duration) -> AccountTally {
    AccountTally {
        account: index as u32,
        debt_us: debt.as_micros() as u64,
        claims: account.claims as u64,
        limit: account.quota.locks as u64,
        rate: account.quota.rate.map_or(0, u32::from),
    }
}

impl Service {
    /// Tells the switch of a connection, if it has datagrams.
    pub(super) fn seat(&mut self, id: u32) {
        let session = &mut self.sessions[id as usize];
        let (Some(lender), Some(secret), Some((peer, account)), true) =
            (&mut self.lender, session.secret, &session.owner, session.is_attached)
        else {
            return;
        };
        let theirs = permits(peer);
        let class = match lender.classes.iter().position(|it| it.permits == theirs) {
            Some(class) => class,
            None if lender.classes.len() == CLASSES => return,
            None => {
                lender.classes.push(Class { permits: theirs, peer: peer.clone() });
                lender.classes.len() - 1
            }
        };
        let (class, account) = (class as u8, *account as u32);
        let tally = session.tally(self.accounts.policy.per_client);
        (session.seat.told, session.seat.was_taken) = (Some(tally), true);
        let enrolment = Enrolment { session: session.key, secret, class, account, tally };
        self.notes.push(ToSwitch::Enrol(enrolment));
        if class != 0 {
            let tally =
                account_tally(account as usize, &self.accounts[account as usize], Duration::ZERO);
            self.notes.push(ToSwitch::Accounts { accounts: vec![tally] });
        }
    }

    /// For a connection that has ended.
    pub(super) fn unseat(&mut self, id: u32) {
        let number = self.sessions[id as usize].number;
        if self.vacate(id) {
            self.notes.push(ToSwitch::Dismiss { number });
        }
        self.sessions[id as usize].seat.heard = SwitchTally::default();
    }

    /// Stops counting what the switch has of a session. True if it had a seat.
    pub(super) fn vacate(&mut self, id: u32) -> bool {
        let Session { seat, owner, .. } = &mut self.sessions[id as usize];
        let SwitchTally { sequence, released, claims, .. } = seat.heard;
        seat.heard = SwitchTally { sequence, released, ..SwitchTally::default() };
        owner.iter().for_each(|it| self.accounts[it.1].claims_in_switch -= claims as usize);
        seat.put_off = None;
        seat.told.take().is_some()
    }

    /// Those that have changed.
    pub(super) fn tallies(&mut self) -> Vec<ServerTally> {
        let changed = |(_, session): (_, &mut Session)| {
            let tally = session.tally(self.accounts.policy.per_client);
            (std::mem::replace(session.seat.told.as_mut()?, tally) != tally).then_some(tally)
        };
        self.sessions.iter_mut().filter_map(changed).collect()
    }

    pub(super) fn reckon_accounts(&mut self, now: Instant) {
        let tally = |(index, account): (_, &mut Account)| {
            let debt = account.reckon(now);
            account_tally(index, account, debt)
        };
        let accounts: Vec<_> = self.accounts.tenants().map(tally).collect();
        self.notes.extend((!accounts.is_empty()).then_some(ToSwitch::Accounts { accounts }));
    }

    /// For a request that is over a limit only by what the switch last said, which may have been
    /// released since. True once the switch has said so again.
    pub(super) fn is_recounted(&mut self, id: u32, transaction: u64) -> bool {
        let surveys = self.lender.as_ref().map_or(0, |lender| lender.surveys);
        let put_off = &mut self.sessions[id as usize].seat.put_off;
        // The next survey may have been made before the request.
        let (last, fresh_at) = *put_off.get_or_insert((transaction, surveys + 2));
        if transaction > last {
            *put_off = Some((transaction, surveys + 2));
        }
        transaction <= last && surveys >= fresh_at
    }

    pub(super) fn take_tallies(&mut self, tallies: Vec<SwitchTally>) {
        for tally in tallies {
            let session = self.sessions.get_mut(id_of(tally.number) as usize);
            if let Some(Session { seat, owner: Some((_, account)), .. }) = session
                && seat.told.is_some_and(|it| it.number == tally.number)
            {
                let (account, old) =
                    (&mut self.accounts[*account], std::mem::replace(&mut seat.heard, tally));
                seat.heard.released = tally.released.max(old.released);
                account.claims_in_switch += tally.claims as usize;
                account.claims_in_switch -= old.claims as usize;
                account.spent = account.spent.saturating_add(tally.spent.saturating_sub(old.spent));
            }
        }
    }
}
