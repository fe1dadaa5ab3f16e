//! A server's sessions: their leases, and how they come back after a restart. It does no I/O.
//!
//! `claims` carries out their operations, within what `quota` allows, and `listing` shows them.

mod claims;
mod listing;
mod quota;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use farlane_fabric::Peer;
use farlane_fabric::parts::Timers;
use foldhash::fast::FixedState;
use hashbrown::HashTable;
use quota::Accounts;
pub(crate) use quota::Policy;
pub use quota::Quota;
use serde::{Deserialize, Serialize};
use slab::Slab;

use crate::limits::{COUNTER_BITS, LEASES, MAX_CLIENTS};
use crate::table::{ClaimId, State, Table};
use crate::wire::control::{Hello, Secret, Welcome};
use crate::wire::op::Op;
use crate::{Error, Result};

pub(crate) struct Service {
    pub table: Table,
    sessions: Slab<Session>,
    tickets: HashMap<Secret, u32>,
    accounts: Accounts,
    timers: Timers<Timer>,
    hasher: FixedState,
    /// The sessions from before a restart that have neither declared their claims nor ended.
    awaited: usize,
    /// The epoch of the last token, as of the last [`revision`](Self::revision).
    epoch: u64,
    /// It rises whenever the [`record`](Self::record) changes.
    pub revision: u64,
    /// For the caller to take: the sessions that have answers to send, and those that have ended.
    pub answered: Vec<u32>,
    pub ended: Vec<u32>,
}

struct Session {
    ticket: Secret,
    lease: Duration,
    /// The revision that first had it.
    revision: u64,
    /// Who it is, and whose account it is on. One from before a restart has none until it is back.
    owner: Option<(Peer, usize)>,
    /// Without a connection it is not known to be admitted still, and can only release.
    is_attached: bool,
    is_awaited: bool,
    /// By transaction.
    claims: HashTable<ClaimId>,
    answers: Vec<Op>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    Lease(u32),
    Quota(usize),
}

/// What must outlast a server.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    /// No token has had a higher one.
    pub epoch: u64,
    /// Every session that may still trust a lock.
    pub sessions: Vec<Lease>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lease {
    ticket: Secret,
    lease_ms: u64,
}

impl Service {
    /// Takes over from the server that left this record, which ended before `now`.
    pub fn new(record: &Record, policy: Policy, seed: u64, now: Instant) -> Self {
        let (epoch, hasher) = (record.epoch + 1, FixedState::with_seed(seed));
        let mut service = Self {
            table: Table::new(epoch << COUNTER_BITS, hasher.clone()),
            sessions: Slab::new(),
            tickets: HashMap::new(),
            accounts: Accounts::new(policy),
            timers: Timers::default(),
            hasher,
            awaited: record.sessions.len(),
            epoch,
            revision: 1,
            answered: Vec::new(),
            ended: Vec::new(),
        };
        for &Lease { ticket, lease_ms } in &record.sessions {
            let id = service.open(ticket, Duration::from_millis(lease_ms).min(*LEASES.end()), now);
            service.sessions[id as usize].is_awaited = true;
        }
        service
    }

    /// It has the next epoch too, so that the count may run over into that before it is saved again.
    pub fn record(&self) -> Record {
        let lease = |(_, it): (_, &Session)| Lease {
            ticket: it.ticket,
            lease_ms: it.lease.as_millis() as u64,
        };
        Record { epoch: self.epoch + 1, sessions: self.sessions.iter().map(lease).collect() }
    }

    fn open(&mut self, ticket: Secret, lease: Duration, now: Instant) -> u32 {
        let id = self.sessions.insert(Session {
            ticket,
            lease,
            revision: self.revision,
            owner: None,
            is_attached: false,
            is_awaited: false,
            claims: HashTable::new(),
            answers: Vec::new(),
        }) as u32;
        self.tickets.insert(ticket, id);
        self.timers.set(Timer::Lease(id), now + lease);
        id
    }

    /// Gives a client its session, or a new one with the ticket `fresh`. The welcome may be sent once
    /// the revision that comes with it is durable, and no operation is to be taken before.
    pub fn attach(
        &mut self,
        hello: &Hello,
        peer: &Peer,
        fresh: Secret,
        now: Instant,
    ) -> Result<(Welcome, u64)> {
        let id = match hello.ticket {
            Some(ticket) => *self.tickets.get(&ticket).ok_or(Error::LeaseEnded)?,
            None => {
                crate::session::check_lease(hello.lease())?;
                self.accounts.check_room(peer.tenant())?;
                if self.sessions.len() >= MAX_CLIENTS {
                    let text = format!(
                        "the server has {MAX_CLIENTS} clients, which is its limit; let threads share one"
                    );
                    return Err(Error::Limit(text.into()));
                }
                self.revision += 1;
                self.open(fresh, hello.lease(), now)
            }
        };
        let session = &mut self.sessions[id as usize];
        let account = match &session.owner {
            Some((owner, account)) if owner.tenant() == peer.tenant() => *account,
            Some(_) => return Err(Error::Refused("the session is another tenant's".into())),
            None => self.accounts.enrol(peer.tenant(), now),
        };
        (session.owner, session.is_attached) = (Some((peer.clone(), account)), true);
        session.answers.clear();
        let welcome = Welcome {
            session: id,
            ticket: session.ticket,
            secret: None,
            declare: session.is_awaited,
        };
        Ok((welcome, session.revision))
    }

    /// A session's connection has ended. Its claims stay for as long as its lease.
    pub fn detach(&mut self, id: u32) {
        self.sessions[id as usize].is_attached = false;
    }

    /// A client renews only once it has declared all that it had.
    fn renew(&mut self, id: u32, now: Instant) {
        self.timers.set(Timer::Lease(id), now + self.sessions[id as usize].lease);
        self.stop_awaiting(id, now);
        if self.table.count >> COUNTER_BITS > self.epoch {
            (self.epoch, self.revision) = (self.table.count >> COUNTER_BITS, self.revision + 1);
        }
    }

    /// Ends a session now, which is safe only if its client is known to trust no lock.
    pub fn end(&mut self, id: u32, now: Instant) {
        let claims = std::mem::take(&mut self.sessions[id as usize].claims);
        // Its waits go first, so that none of them is granted on the way.
        let (holds, waits): (Vec<_>, Vec<_>) =
            claims.into_iter().partition(|&it| self.table.claims[it as usize].state == State::Held);
        waits.into_iter().chain(holds).for_each(|claim| self.drop_claim(claim));
        self.stop_awaiting(id, now);
        self.timers.cancel(Timer::Lease(id));
        let Session { ticket, owner, .. } = self.sessions.remove(id as usize);
        self.tickets.remove(&ticket);
        if let Some((_, account)) = owner
            && self.accounts.leave(account)
        {
            self.timers.cancel(Timer::Quota(account));
        }
        self.revision += 1;
        self.ended.push(id);
    }

    /// With the last that was awaited, the waits join their lines in the order that they first came.
    fn stop_awaiting(&mut self, id: u32, now: Instant) {
        if !std::mem::take(&mut self.sessions[id as usize].is_awaited) {
            return;
        }
        self.awaited -= 1;
        if self.awaited == 0 {
            let aside = self.table.claims.iter().filter(|(_, it)| it.state == State::Aside);
            let mut waits: Vec<_> =
                aside.map(|(claim, it)| (it.number, claim as ClaimId)).collect();
            waits.sort_unstable();
            waits.into_iter().for_each(|(_, claim)| self.admit(claim, &|| now));
        }
    }

    pub fn set_policy(&mut self, policy: Policy, now: Instant) {
        for account in self.accounts.set_policy(policy, now) {
            self.let_through(account, now);
        }
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn advance(&mut self, now: Instant) {
        while let Some(timer) = self.timers.take_due(now) {
            match timer {
                Timer::Lease(id) => self.end(id, now),
                Timer::Quota(account) => self.let_through(account, now),
            }
        }
    }

    /// What waits to be sent to a session's client, and how many claims it has.
    pub fn answers(&mut self, id: u32) -> Option<(&mut Vec<Op>, usize)> {
        self.sessions.get_mut(id as usize).map(|it| (&mut it.answers, it.claims.len()))
    }
}
