//! What each tenant may have, and what it has.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use serde::Deserialize;
use slab::Slab;

use crate::limits::{CLIENT_CLAIMS, MAX_CLAIMS, MAX_CLIENTS, TENANT_CLAIMS, TENANT_CLIENTS};
use crate::table::List;
use crate::{Error, Result};

/// A tenant may get this far ahead of its rate, which is more than a timer can be late.
const BURST: Duration = Duration::from_millis(10);

/// What one tenant's clients may have together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Quota {
    /// Requests a second. Further ones wait their turn before they join a lock's line.
    pub rate: Option<NonZeroU32>,
    /// Holds and waits. Further ones are refused.
    pub locks: usize,
    /// Clients. Further ones are refused.
    pub clients: usize,
}

impl Default for Quota {
    fn default() -> Self {
        Self { rate: None, locks: TENANT_CLAIMS, clients: TENANT_CLIENTS }
    }
}

#[derive(Clone)]
pub(crate) struct Policy {
    pub per_client: usize,
    /// By tenant, and under `*` for any other.
    pub quotas: BTreeMap<String, Quota>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { per_client: CLIENT_CLAIMS, quotas: BTreeMap::new() }
    }
}

impl Policy {
    fn quota(&self, tenant: Option<&str>) -> Quota {
        let Some(tenant) = tenant else {
            return Quota { rate: None, locks: MAX_CLAIMS, clients: MAX_CLIENTS };
        };
        self.quotas.get(tenant).or(self.quotas.get("*")).copied().unwrap_or_default()
    }
}

/// A tenant that has sessions; or all the clients that are no tenant's.
pub(super) struct Account {
    tenant: Option<String>,
    pub quota: Quota,
    sessions: usize,
    pub claims: usize,
    pub claims_in_switch: usize,
    /// The claims that wait for the rate, and when the rate will have paid for those before them.
    pub held_back: List,
    paid_at: Instant,
    /// The requests since the last [reckoning](Self::reckon), here and in a switch; when that was; and
    /// when the rate will have paid for those before it.
    pub spent: u64,
    reckoned_at: Instant,
    all_paid_at: Instant,
}

impl Account {
    #[inline]
    pub fn is_tenant(&self) -> bool {
        self.tenant.is_some()
    }

    /// Whether one more claim would go ahead at once.
    pub fn is_within_rate(&self, clock: &impl Fn() -> Instant) -> bool {
        self.quota.rate.is_none()
            || (self.held_back.first().is_none() && self.paid_at <= clock() + BURST)
    }

    /// Counts one claim against the rate, or says when to try again.
    pub fn spend(&mut self, now: Instant) -> Result<(), Instant> {
        let Some(rate) = self.quota.rate else { return Ok(()) };
        if self.paid_at > now + BURST {
            return Err(self.paid_at - BURST);
        }
        self.paid_at = self.paid_at.max(now) + Duration::from_secs(1) / rate.get();
        self.spent += 1;
        Ok(())
    }

    /// A server and its switch each allow the whole rate. If the two together have let through more than
    /// that, this gives how long both must pause.
    pub fn reckon(&mut self, now: Instant) -> Duration {
        let (spent, since) =
            (std::mem::take(&mut self.spent), std::mem::replace(&mut self.reckoned_at, now));
        let Some(rate) = self.quota.rate else { return Duration::ZERO };
        let cost = Duration::from_secs(spent.min(u32::MAX.into())) / rate.get();
        self.all_paid_at = self.all_paid_at.max(since) + cost;
        self.paid_at = self.paid_at.max(self.all_paid_at);
        self.all_paid_at.saturating_duration_since(now)
    }
}

pub(super) struct Accounts {
    pub policy: Policy,
    all: Slab<Account>,
    by_tenant: HashMap<Option<String>, usize>,
}

impl Accounts {
    pub fn new(policy: Policy) -> Self {
        Self { policy, all: Slab::new(), by_tenant: HashMap::new() }
    }

    /// Gives every account, since each may now let more through.
    pub fn set_policy(&mut self, policy: Policy, now: Instant) -> Vec<usize> {
        for (_, account) in &mut self.all {
            account.quota = policy.quota(account.tenant.as_deref());
            (account.spent, account.paid_at, account.all_paid_at) = (0, now, now);
        }
        self.policy = policy;
        self.all.iter().map(|(index, _)| index).collect()
    }

    pub fn tenants(&mut self) -> impl Iterator<Item = (usize, &mut Account)> {
        self.all.iter_mut().filter(|(_, account)| account.is_tenant())
    }

    pub fn check_room(&self, tenant: Option<&str>) -> Result<()> {
        let sessions =
            self.by_tenant.get(&tenant.map(String::from)).map_or(0, |&it| self[it].sessions);
        match (tenant, self.policy.quota(tenant).clients) {
            (Some(tenant), limit) if sessions >= limit => Err(Error::Limit(
                format!("tenant {tenant} has {limit} clients, which is its quota; close some, or raise `clients` at the node").into(),
            )),
            _ => Ok(()),
        }
    }

    /// Counts one more session, and gives its account.
    pub fn enrol(&mut self, tenant: Option<&str>, now: Instant) -> usize {
        let (quota, tenant) = (self.policy.quota(tenant), tenant.map(String::from));
        let index = *self.by_tenant.entry(tenant.clone()).or_insert_with(|| {
            self.all.insert(Account {
                tenant,
                quota,
                sessions: 0,
                claims: 0,
                claims_in_switch: 0,
                held_back: List::default(),
                paid_at: now,
                spent: 0,
                reckoned_at: now,
                all_paid_at: now,
            })
        });
        self.all[index].sessions += 1;
        index
    }

    /// Counts one fewer. True if the account has gone with it.
    pub fn leave(&mut self, index: usize) -> bool {
        self.all[index].sessions -= 1;
        self.all[index].sessions == 0
            && self.by_tenant.remove(&self.all.remove(index).tenant).is_some()
    }
}

impl Index<usize> for Accounts {
    type Output = Account;

    #[inline]
    fn index(&self, index: usize) -> &Account {
        &self.all[index]
    }
}

impl IndexMut<usize> for Accounts {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Account {
        &mut self.all[index]
    }
}
