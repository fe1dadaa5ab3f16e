//! A server's place in a cluster: the last view, and whether its mandate still stands.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use farlane_fabric::parts::Mailbox;

use super::Order;
use crate::cluster::{Change, View};
use crate::service::{Record, Service};
use crate::wire::control::Chart;

/// How far behind the coarse clock may be.
const COARSE: Duration = Duration::from_millis(20);

/// Where a member's server is told what the store says. Clones share it.
#[derive(Clone)]
pub struct Membership(pub(super) Mailbox<Order>);

impl Membership {
    /// The time, on the clock that mandates are given by. It runs while the host is suspended.
    pub fn now() -> Duration {
        read(ClockId::Boottime)
    }

    /// Views must be shown in the order that they came about.
    pub fn show(&self, view: Arc<View>) {
        self.0.post(Order::View(view));
    }

    /// Lets it serve as this member until then.
    pub fn extend(&self, member: u64, until: Duration) {
        self.0.post(Order::Mandate(member, until));
    }
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().expect("time since boot is not negative")
}

pub(super) type Proposals = Box<dyn Fn(Change) + Send>;

pub(super) struct Office {
    name: String,
    /// The highest epoch that the journal has been given, or had.
    noted: u64,
    is_noted: bool,
    /// Its own tokens may not be under the map's floor yet.
    is_new: bool,
    pub view: Option<Arc<View>>,
    chart: Option<Chart>,
    proposals: Proposals,
    /// The revision of the service at the last review.
    reviewed: u64,
    /// The member, and the end on the precise clock and on the coarse one.
    mandate: (u64, Duration, Duration),
    is_open: bool,
}

impl Office {
    pub fn new(name: &str, proposals: Proposals, record: &Record) -> Self {
        let (view, chart, reviewed, mandate, is_open) = Default::default();
        Self {
            name: name.into(),
            noted: record.epoch,
            is_noted: false,
            is_new: record.cluster.is_none(),
            view,
            chart,
            proposals,
            reviewed,
            mandate,
            is_open,
        }
    }

    pub fn extend(&mut self, member: u64, until: Duration) {
        let coarse = read(ClockId::MonotonicCoarse) + until.saturating_sub(Membership::now());
        self.mandate = (member, until, coarse.saturating_sub(COARSE));
    }

    /// Suspends the service if the mandate has lapsed, and says whether it stands.
    ///
    /// What others may rely on is that no renewal is answered and no session ended without one. That
    /// takes the clock that `is_precise`; the other costs less, and misses a suspended host.
    #[inline]
    pub fn check(&mut self, service: &mut Service, is_precise: bool) -> bool {
        let (member, until, coarse) = self.mandate;
        if self.is_open && !is_precise && read(ClockId::MonotonicCoarse) < coarse {
            return true;
        }
        let stands =
            Membership::now() < until && self.view.as_ref().is_some_and(|view| view.me == member);
        if std::mem::replace(&mut self.is_open, stands) && !stands {
            tracing::warn!("no lock is served here until the cluster's store answers again");
            service.suspend(Instant::now());
        }
        stands
    }

    #[inline]
    pub fn is_due(&self, service: &Service) -> bool {
        self.view.is_some() && (service.needs_review || service.revision != self.reviewed)
    }

    /// Gives the revision of the service that the store has.
    pub fn review(&mut self, service: &mut Service) -> u64 {
        let view = self.view.as_deref().expect("it is due");
        service.review(view, Instant::now()).into_iter().for_each(&self.proposals);
        (self.reviewed, service.needs_review, self.chart) = (service.revision, false, None);
        view.ledgers.get(&view.me).map_or(0, |ledger| ledger.revision)
    }

    /// What the node's own disk should have, if that has changed. It keeps the node from serving these
    /// locks alone, and tokens rising should the store be lost.
    pub fn record(&mut self) -> Option<Record> {
        let view = self
            .view
            .as_ref()
            .filter(|view| !self.is_new || self.noted == 0 || self.noted < view.map.floor)?;
        let epoch = view.map.epoch;
        (epoch > self.noted || (epoch == self.noted && !self.is_noted)).then(|| {
            (self.noted, self.is_noted, self.is_new) = (epoch, true, false);
            Record { epoch, sessions: Vec::new(), cluster: Some(self.name.clone()) }
        })
    }

    pub fn chart(&mut self, service: &Service) -> Option<Chart> {
        let view = self.view.as_deref()?;
        Some(self.chart.get_or_insert_with(|| service.chart(view)).clone())
    }
}
