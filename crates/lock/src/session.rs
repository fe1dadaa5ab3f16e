//! A client's lease and claims, and what it must say of them until it is answered. It does no I/O.
//!
//! Times are those of a clock that runs while the host is suspended.

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use crate::limits::{LEASES, MAX_CLIENT_CLAIMS, TRUSTED_PERCENT, WINDOW};
use crate::wire::control::{Hello, Secret, Welcome};
use crate::wire::op::{self, Op, Refusal};
use crate::{Error, Request, Result};

/// A transaction's low bits are its claim's place here, and the rest a count.
const PLACE_BITS: u32 = (2 * MAX_CLIENT_CLAIMS).ilog2();

const RENEWALS_A_LEASE: u32 = 4;

/// How long a datagram's answer is waited for, besides two round trips; and the most that this doubles
/// to. Waits are asked about at the same pace, in case their grant was lost.
const PATIENCE: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

/// How many waits are asked about at a time.
const ASKED_AGAIN: usize = 256;

pub(crate) struct Session {
    lease: Duration,
    ticket: Option<Secret>,
    /// `None` until the first renewal is answered. No claim is sent before.
    trusted_until: Option<Duration>,
    claims: Slab<Claim>,
    /// The counts in the last transaction, and in the last of an earlier lease.
    count: u64,
    count_before: u64,
    link: Option<Link>,
    /// The claims that have been granted, refused or released, for the caller to take.
    pub news: Vec<u64>,
}

/// What belongs to one connection. Its lists may hold transactions that have since moved on.
#[derive(Default)]
struct Link {
    is_lossy: bool,
    unsent: VecDeque<u64>,
    /// When each was sent, and for the how manieth time.
    sent: VecDeque<(Duration, u64, u8)>,
    unanswered: usize,
    /// The claims that a restarted server has yet to confirm.
    undeclared: usize,
    waits: VecDeque<u64>,
    ask_at: Duration,
    ask_after: Duration,
    renew_at: Duration,
    round_trip: Duration,
    patience: Duration,
    /// When the first thing was sent since the server was last heard.
    silent_since: Option<Duration>,
}

struct Claim {
    transaction: u64,
    request: Request,
    state: State,
    /// Its token, or its stamp while it waits.
    number: u64,
    sends: u8,
    is_unsent: bool,
    is_unanswered: bool,
    is_undeclared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Asking,
    Waiting,
    Held,
    Refused(Refusal),
    Releasing,
}

/// What has become of a claim.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Pending,
    Held(u64),
    Refused(Error),
    Released,
    /// It went with its lease.
    Lost,
}

pub(crate) fn check_lease(lease: Duration) -> Result<()> {
    let (least, most) = (LEASES.start(), LEASES.end());
    let complain = || {
        Error::Invalid(format!("a lease is from {least:?} to {most:?}, and not {lease:?}").into())
    };
    LEASES.contains(&lease).then_some(()).ok_or_else(complain)
}

#[inline]
fn find(claims: &mut Slab<Claim>, transaction: u64) -> Option<&mut Claim> {
    claims.get_mut(place_of(transaction)).filter(|claim| claim.transaction == transaction)
}

#[inline]
fn place_of(transaction: u64) -> usize {
    transaction as usize % (1 << PLACE_BITS)
}

impl Link {
    #[inline]
    fn queue(&mut self, claim: &mut Claim) {
        if !std::mem::replace(&mut claim.is_unsent, true) {
            self.unsent.push_back(claim.transaction);
        }
    }

    /// What was last said of a claim needs no answer any more.
    #[inline]
    fn settle(&mut self, claim: &mut Claim) {
        self.unanswered -= usize::from(std::mem::take(&mut claim.is_unanswered));
        self.undeclared -= usize::from(std::mem::take(&mut claim.is_undeclared));
    }

    fn back_off(&mut self, lease: Duration) {
        self.patience = (self.patience * 2).min(PATIENCE[1].min(lease / 16)).max(self.patience);
    }
}

impl Session {
    pub fn new(lease: Duration) -> Self {
        // The server is told whole milliseconds.
        let lease = Duration::from_millis(lease.as_millis() as u64);
        let (claims, news) = Default::default();
        Self {
            lease,
            ticket: None,
            trusted_until: None,
            claims,
            count: 0,
            count_before: 0,
            link: None,
            news,
        }
    }

    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub fn hello(&self, datagrams: bool) -> Hello {
        Hello { lease_ms: self.lease.as_millis() as u64, ticket: self.ticket, datagrams }
    }

    /// Starts on a new connection, which knows nothing of what the last one was told.
    pub fn attach(&mut self, welcome: &Welcome) {
        let mut link =
            Link { is_lossy: welcome.secret.is_some(), patience: PATIENCE[0], ..Link::default() };
        for (_, claim) in &mut self.claims {
            claim.is_undeclared =
                welcome.declare && matches!(claim.state, State::Held | State::Waiting);
            (claim.is_unsent, claim.is_unanswered) = (false, false);
            link.undeclared += usize::from(claim.is_undeclared);
            if claim.state == State::Waiting {
                claim.state = State::Asking;
            }
            if claim.is_undeclared || matches!(claim.state, State::Asking | State::Releasing) {
                link.queue(claim);
            }
        }
        link.unsent.make_contiguous().sort_unstable();
        (self.ticket, self.link) = (Some(welcome.ticket), Some(link));
    }

    pub fn detach(&mut self) {
        self.link = None;
    }

    /// For a session that ended before it had a lease, and so before it sent any claim.
    pub fn forget_ticket(&mut self) {
        self.ticket = None;
    }

    /// Forgets the lease and every claim. What is asked for next needs a new one.
    pub fn reset(&mut self) {
        *self = Self { count: self.count, count_before: self.count, ..Self::new(self.lease) };
    }

    pub fn trusted_until(&self) -> Option<Duration> {
        self.trusted_until
    }

    #[inline]
    pub fn has_lapsed(&self, now: Duration) -> bool {
        self.trusted_until.is_some_and(|end| now >= end)
    }

    pub fn silent_since(&self) -> Option<Duration> {
        self.link.as_ref()?.silent_since
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.link.as_ref().map_or(0, |link| link.unsent.len())
    }

    /// Gives the new claim's transaction.
    #[inline]
    pub fn acquire(&mut self, request: Request) -> Result<u64> {
        let entry = self.claims.vacant_entry();
        if entry.key() >> PLACE_BITS != 0 {
            return Err(explain(Refusal::ClientLimit, MAX_CLIENT_CLAIMS as u64, &request));
        }
        self.count += 1;
        let transaction = self.count << PLACE_BITS | entry.key() as u64;
        let claim = entry.insert(Claim {
            transaction,
            request,
            state: State::Asking,
            number: 0,
            sends: 0,
            is_unsent: false,
            is_unanswered: false,
            is_undeclared: false,
        });
        self.link.iter_mut().for_each(|link| link.queue(claim));
        Ok(transaction)
    }

    /// Gives a claim up, whatever its state.
    #[inline]
    pub fn release(&mut self, transaction: u64) {
        let Some(claim) = find(&mut self.claims, transaction) else { return };
        self.link.iter_mut().for_each(|link| link.settle(claim));
        // A request that was refused may have been granted when it was repeated.
        if claim.sends <= u8::from(matches!(claim.state, State::Refused(_))) {
            return drop(self.claims.remove(place_of(transaction)));
        }
        claim.state = State::Releasing;
        self.link.iter_mut().for_each(|link| link.queue(claim));
    }

    #[inline]
    pub fn status(&mut self, transaction: u64, now: Duration) -> Status {
        let age = self.count.wrapping_sub(transaction >> PLACE_BITS) % (1 << (64 - PLACE_BITS));
        let (is_old, has_lapsed) = (age >= self.count - self.count_before, self.has_lapsed(now));
        match find(&mut self.claims, transaction) {
            None if is_old => Status::Lost,
            None => Status::Released,
            Some(_) if has_lapsed => Status::Lost,
            Some(Claim { state: State::Held, number, .. }) => Status::Held(*number),
            Some(Claim { state: State::Refused(reason), number, request, .. }) => {
                Status::Refused(explain(*reason, *number, request))
            }
            Some(_) => Status::Pending,
        }
    }

    /// Adds what there is to say, as far as it fits in `room` operations. `now` may be early.
    #[inline]
    pub fn speak(&mut self, now: Duration, room: usize, ops: &mut Vec<Op>) {
        let has_lapsed = self.has_lapsed(now);
        let Some(link) = self.link.as_mut().filter(|_| !has_lapsed) else { return };
        if now >= link.renew_at && link.undeclared == 0 {
            ops.push(Op::new(op::RENEW, now.as_nanos() as u64, 0));
            link.renew_at =
                now + if link.is_lossy { link.patience } else { self.lease / RENEWALS_A_LEASE };
            link.back_off(self.lease);
        }
        while self.trusted_until.is_some()
            && link.unanswered < WINDOW
            && let Some(&transaction) = link.unsent.front()
        {
            if let Some(claim) = find(&mut self.claims, transaction) {
                let before = ops.len();
                claim.put(ops);
                if ops.len() > room {
                    ops.truncate(before);
                    break;
                }
                claim.is_unsent = false;
                if ops.len() > before {
                    link.unanswered +=
                        usize::from(!std::mem::replace(&mut claim.is_unanswered, true));
                    claim.sends = claim.sends.checked_add(1).unwrap_or(2);
                    link.sent.extend(link.is_lossy.then_some((now, transaction, claim.sends)));
                }
            }
            link.unsent.pop_front();
        }
        if !ops.is_empty() {
            link.silent_since.get_or_insert(now);
        }
    }

    /// Takes the server's answers, which may be repeated or out of order.
    #[inline]
    pub fn hear(&mut self, ops: &[Op], clock: impl Fn() -> Duration) {
        for op in ops {
            match op.action {
                op::RENEWED => self.renewed(Duration::from_nanos(op.transaction.get()), clock()),
                _ => self.answered(op, &clock),
            }
        }
        let Some(link) = &mut self.link else { return };
        (link.silent_since, link.patience) = (None, PATIENCE[0] + 2 * link.round_trip);
        let mut is_settled = |&mut (_, transaction, sends): &mut _| {
            find(&mut self.claims, transaction)
                .is_none_or(|it| !it.is_unanswered || it.sends != sends)
        };
        while link.sent.pop_front_if(&mut is_settled).is_some() {}
        let mut is_over =
            |it: &mut u64| find(&mut self.claims, *it).is_none_or(|it| it.state != State::Waiting);
        while link.waits.pop_front_if(&mut is_over).is_some() {}
    }

    /// A lease that has lapsed stays so, since the program may have been told.
    fn renewed(&mut self, sent: Duration, now: Duration) {
        let is_in_time = !self.has_lapsed(now) && sent <= now;
        let Some(link) = self.link.as_mut().filter(|_| is_in_time) else { return };
        let end = Some(sent + self.lease * TRUSTED_PERCENT / 100);
        if end > self.trusted_until {
            (self.trusted_until, link.renew_at) = (end, sent + self.lease / RENEWALS_A_LEASE);
            // An answer may have lain unread, so the estimate rises only slowly.
            link.round_trip =
                (now - sent).min(link.round_trip * 2 + PATIENCE[0]).min(self.lease / 16);
        }
    }

    #[inline]
    fn answered(&mut self, op: &Op, clock: &impl Fn() -> Duration) {
        let transaction = op.transaction.get();
        let (Some(link), Some(claim)) = (&mut self.link, find(&mut self.claims, transaction))
        else {
            return;
        };
        match (op.action, claim.state) {
            (op::GRANTED, State::Asking | State::Waiting | State::Held) => {
                claim.state = State::Held
            }
            (op::QUEUED, State::Waiting) => {}
            (op::QUEUED, State::Asking) => {
                claim.state = State::Waiting;
                if link.is_lossy {
                    if link.waits.is_empty() {
                        (link.ask_at, link.ask_after) = (clock() + link.patience, link.patience);
                    }
                    link.waits.push_back(transaction);
                }
            }
            (op::REFUSED, State::Asking | State::Waiting) => {
                // The network may have repeated it, and one copy have gone round a switch.
                claim.sends = claim.sends.max(1 + u8::from(link.is_lossy));
                claim.state = State::Refused(op.reason())
            }
            // A hold that the server will not take back is guarded only until the lease ends.
            (op::REFUSED, State::Held) if claim.is_undeclared => {
                return self.trusted_until = Some(Duration::ZERO);
            }
            (op::RELEASED, State::Releasing) => {}
            (op::AGAIN, _) if op.value == 0 && claim.is_unanswered => return link.queue(claim),
            _ => return,
        }
        claim.number = op.value.get();
        link.settle(claim);
        self.news.extend((op.action != op::QUEUED).then_some(transaction));
        if op.action == op::RELEASED {
            self.claims.remove(place_of(transaction));
        }
    }

    /// Has what may have been lost said again.
    pub fn advance(&mut self, now: Duration) {
        let Some(link) = self.link.as_mut().filter(|link| link.is_lossy) else { return };
        let (patience, before) = (link.patience, link.unsent.len());
        while let Some((_, transaction, sends)) =
            link.sent.pop_front_if(|(at, ..)| *at + patience <= now)
        {
            if let Some(claim) = find(&mut self.claims, transaction)
                .filter(|it| it.is_unanswered && it.sends == sends)
            {
                (claim.is_unanswered, link.unanswered) = (false, link.unanswered - 1);
                link.queue(claim);
            }
        }
        if link.unsent.len() > before {
            link.back_off(self.lease);
        }
        if now >= link.ask_at && !link.waits.is_empty() {
            let mut asked = Vec::new();
            while asked.len() < ASKED_AGAIN
                && let Some(transaction) = link.waits.pop_front()
            {
                if let Some(claim) =
                    find(&mut self.claims, transaction).filter(|it| it.state == State::Waiting)
                {
                    link.queue(claim);
                    asked.push(transaction);
                }
            }
            link.waits.extend(asked);
            link.ask_after = (link.ask_after * 2).min(PATIENCE[1]);
            link.ask_at = now + link.ask_after;
        }
    }

    /// When there is next something to do, if nothing is heard before.
    pub fn next_time(&self) -> Option<Duration> {
        let times = self.link.iter().flat_map(|link| {
            [
                (link.undeclared == 0).then_some(link.renew_at),
                link.sent.front().map(|(at, ..)| *at + link.patience),
                (!link.waits.is_empty()).then_some(link.ask_at),
            ]
        });
        times.chain([self.trusted_until]).flatten().min()
    }
}

impl Claim {
    /// Adds what the client wants of it now, if there is anything to say.
    #[inline]
    fn put(&self, ops: &mut Vec<Op>) {
        let action = match self.state {
            State::Asking if self.request.is_try() => op::TRY,
            State::Asking | State::Waiting => op::ACQUIRE,
            State::Held if self.is_undeclared => op::DECLARE,
            State::Releasing => op::RELEASE,
            State::Held | State::Refused(_) => return,
        };
        let Request { name, mode, priority, .. } = &self.request;
        Op::new(action, self.transaction, self.number).put(name, *mode, *priority, ops);
    }
}

#[cold]
fn explain(reason: Refusal, limit: u64, request: &Request) -> Error {
    let full = |who: &str, remedy: &str| {
        Error::Limit(
            format!("{who} has {limit} holds and waits, which is its limit; release some{remedy}")
                .into(),
        )
    };
    match reason {
        Refusal::Busy => Error::TimedOut,
        Refusal::ClientLimit => full("this client", ", or raise `per-client` at the node"),
        Refusal::TenantLimit => full("this tenant", ", or raise `locks` in its quota"),
        Refusal::ServerLimit => full("the server", ""),
        Refusal::NoPermit => {
            let name = request.name.to_string();
            Error::Refused(format!("this tenant may not take {name:?} in that mode; get a credential with --lock {name:?}").into())
        }
        Refusal::Malformed => {
            Error::Refused("the server did not understand the request; upgrade it".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_datagram_is_released_though_it_was_sent_once() {
        let (mut session, secret, now) =
            (Session::new(*LEASES.end()), Secret([0; 16]), Duration::ZERO);
        session.attach(&Welcome {
            session: 0,
            ticket: secret,
            secret: Some(secret),
            declare: false,
        });
        let mut ops = Vec::new();
        session.speak(now, 8, &mut ops);
        session.hear(&[Op::new(op::RENEWED, 0, 0)], || now);
        let transaction = session.acquire(Request::exclusive(1).timeout(Duration::ZERO)).unwrap();
        session.speak(now, 8, &mut ops);
        session.hear(&[Op::refusal(transaction, Refusal::Busy, 0)], || now);
        session.release(transaction);
        session.speak(now, 8, &mut ops);
        assert!(ops.iter().map(|op| op.action).eq([op::RENEW, op::TRY, op::RELEASE]));
    }
}
