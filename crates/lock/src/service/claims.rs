//! Carrying out a session's operations.

use std::hash::BuildHasher;
use std::time::Instant;

use farlane_fabric::auth::{Access, Resource};

use super::{Service, Timer};
use crate::limits::{MAX_CLAIMS, MAX_CLIENT_CLAIMS};
use crate::table::{ClaimId, State};
use crate::wire::op::{self, Op, Refusal};
use crate::{Mode, Name};

/// A session's index that has had room for more than this gives its memory back when it is empty.
const KEPT: usize = 4096;

impl Service {
    /// Few operations need the time, so `clock` is asked only for those. It must give no time from
    /// before they came.
    #[inline]
    pub fn hear(&mut self, id: u32, mut ops: &[Op], clock: &impl Fn() -> Instant) {
        while let Some((op, name)) = Op::take(&mut ops) {
            let (transaction, is_attached) =
                (op.transaction.get(), self.sessions[id as usize].is_attached);
            let answer = match op.action {
                op::RELEASE => self.release(id, transaction),
                op::LEAVE => return self.end(id, clock()),
                _ if !is_attached => continue,
                op::ACQUIRE | op::TRY | op::DECLARE => self.claim(id, op, name, clock),
                op::RENEW => {
                    self.renew(id, clock());
                    Some(Op::new(op::RENEWED, transaction, 0))
                }
                _ => Some(Op::refusal(transaction, Refusal::Malformed, 0)),
            };
            answer.into_iter().for_each(|answer| self.answer(id, answer));
        }
    }

    #[inline]
    fn answer(&mut self, id: u32, op: Op) {
        let answers = &mut self.sessions[id as usize].answers;
        if answers.is_empty() {
            self.answered.push(id);
        }
        answers.push(op);
    }

    #[inline]
    fn announce_grants(&mut self) {
        for index in 0..self.table.granted.len() {
            let claim = &self.table.claims[self.table.granted[index] as usize];
            self.answer(claim.session, Op::new(op::GRANTED, claim.transaction, claim.number));
        }
        self.table.granted.clear();
    }

    #[inline]
    fn release(&mut self, id: u32, transaction: u64) -> Option<Op> {
        let (index, claims) = (&mut self.sessions[id as usize].claims, &self.table.claims);
        let is_it = |&claim: &ClaimId| claims[claim as usize].transaction == transaction;
        if let Ok(entry) = index.find_entry(self.hasher.hash_one(transaction), is_it) {
            let (claim, _) = entry.remove();
            if index.is_empty() && index.capacity() > KEPT {
                *index = Default::default();
            }
            self.drop_claim(claim);
        }
        Some(Op::new(op::RELEASED, transaction, 0))
    }

    /// For one that is no longer in its session's index.
    #[inline]
    pub(super) fn drop_claim(&mut self, claim: ClaimId) {
        let index = self.account_of(claim);
        let account = &mut self.accounts[index];
        account.claims -= 1;
        if self.table.claims[claim as usize].state == State::Aside && self.awaited == 0 {
            account.held_back.remove(&mut self.table.claims, claim);
        }
        self.table.remove(claim);
        self.announce_grants();
    }

    #[inline]
    fn account_of(&self, claim: ClaimId) -> usize {
        let session = &self.sessions[self.table.claims[claim as usize].session as usize];
        session.owner.as_ref().expect("a session that has claims has come").1
    }

    /// Gives the answer, unless that is a grant, which has gone out already.
    #[inline]
    fn claim(&mut self, id: u32, op: &Op, text: &[u8], clock: &impl Fn() -> Instant) -> Option<Op> {
        let (transaction, session) = (op.transaction.get(), &self.sessions[id as usize]);
        let hash = self.hasher.hash_one(transaction);
        let is_it = |&claim: &ClaimId| self.table.claims[claim as usize].transaction == transaction;
        if let Some(&claim) = session.claims.find(hash, is_it) {
            return Some(self.status(claim));
        }
        let is_declared = op.action == op::DECLARE;
        let Some(wish) = op.wish(text).filter(|_| session.is_awaited || !is_declared) else {
            return Some(Op::refusal(transaction, Refusal::Malformed, 0));
        };
        if let Err((reason, limit)) = self.check(id, &wish.0, wish.1, is_declared) {
            return Some(Op::refusal(transaction, reason, limit));
        }

        let claim = self.table.add(id, transaction, wish);
        let account = self.account_of(claim);
        if op.action == op::TRY {
            let may_go = self.awaited == 0 && self.table.is_free_for(claim);
            if !(may_go && self.accounts[account].is_within_rate(clock)) {
                self.table.remove(claim);
                return Some(Op::refusal(transaction, Refusal::Busy, 0));
            }
        }
        let rehash =
            |&it: &ClaimId| self.hasher.hash_one(self.table.claims[it as usize].transaction);
        self.sessions[id as usize].claims.insert_unique(hash, claim, rehash);
        self.accounts[account].claims += 1;

        if is_declared {
            self.table.restore(claim, op.value.get());
            return Some(self.status(claim));
        } else if self.awaited == 0 {
            self.admit(claim, clock);
        } else if op.value != 0 {
            self.table.claims[claim as usize].number = op.value.get();
        }
        (self.table.claims[claim as usize].state != State::Held).then(|| self.status(claim))
    }

    fn status(&self, claim: ClaimId) -> Op {
        let claim = &self.table.claims[claim as usize];
        let action = if claim.state == State::Held { op::GRANTED } else { op::QUEUED };
        Op::new(action, claim.transaction, claim.number)
    }

    /// A hold that `is_declared` was granted once, so a quota that has since been lowered spares it.
    #[inline]
    fn check(
        &self,
        id: u32,
        name: &Name,
        mode: Mode,
        is_declared: bool,
    ) -> Result<(), (Refusal, usize)> {
        let session = &self.sessions[id as usize];
        let (peer, account) = session.owner.as_ref().expect("it is attached");
        let account = &self.accounts[*account];
        let needed = if mode == Mode::Shared { Access::Read } else { Access::Write };
        if account.is_tenant() && name.with_text(|name| peer.access(Resource::Lock, name)) < needed
        {
            return Err((Refusal::NoPermit, 0));
        }
        let quotas = (self.accounts.policy.per_client, account.quota.locks);
        let (per_client, per_tenant) =
            if is_declared { (MAX_CLIENT_CLAIMS, MAX_CLAIMS) } else { quotas };
        let limits = [
            (Refusal::ClientLimit, session.claims.len(), per_client),
            (Refusal::TenantLimit, account.claims, per_tenant),
            (Refusal::ServerLimit, self.table.claims.len(), MAX_CLAIMS),
        ];
        limits
            .into_iter()
            .find(|(_, used, limit)| used >= limit)
            .map_or(Ok(()), |it| Err((it.0, it.2)))
    }

    /// Lets a claim join its line, now or when its tenant's rate allows.
    #[inline]
    pub(super) fn admit(&mut self, claim: ClaimId, clock: &impl Fn() -> Instant) {
        let index = self.account_of(claim);
        let account = &mut self.accounts[index];
        if account.quota.rate.is_none() {
            self.table.join(claim);
            return self.announce_grants();
        }
        account.held_back.push(&mut self.table.claims, claim);
        self.let_through(index, clock());
    }

    pub(super) fn let_through(&mut self, index: usize, now: Instant) {
        let account = &mut self.accounts[index];
        while let Some(claim) = account.held_back.first() {
            if let Err(time) = account.spend(now) {
                self.timers.set(Timer::Quota(index), time);
                break;
            }
            account.held_back.remove(&mut self.table.claims, claim);
            self.table.join(claim);
        }
        self.announce_grants();
    }
}
