//! Trying a device's lane. Two hosts that each have a card need not have a path between the
//! cards, so a lane is taken only once a packet has gone each way.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::{Channel, Waiter};
use crate::address::Tuning;
use crate::lanes::ofi::{self, Ofi};
use crate::lanes::rdma::{Rdma, Transport};
use crate::lanes::verbs::{self, Verbs};
use crate::wire::handshake::{Card, Verdict};
use crate::{Domain, Error, Lane, Result};

/// How long a lane that nobody asked for has to prove itself.
const TRIAL: Duration = Duration::from_secs(2);

/// Nothing wakes a handshake for a packet, so it looks again after a tenth of the time so far.
const SOONEST: Duration = Duration::from_micros(100);

/// Refuses settings that no peer could make work.
pub(super) fn check(lane: Option<Lane>, tuning: &Tuning) -> Result<()> {
    match lane {
        Some(Lane::Verbs) => verbs::check(tuning),
        Some(Lane::Ofi) => ofi::check(tuning),
        None if tuning.gid_index.is_some() => verbs::check(tuning),
        None if tuning.device.is_some() => {
            verbs::check(tuning).or_else(|error| ofi::check(tuning).map_err(|_| error))
        }
        _ => Ok(()),
    }
}

/// One end's part in trying a lane.
pub(super) struct Trying<'a> {
    pub lane: Lane,
    /// No other lane will do.
    pub insisted: bool,
    pub domain: &'a Domain,
    pub tuning: &'a Tuning,
    pub waiter: &'a Waiter,
    pub deadline: Instant,
}

impl Trying<'_> {
    /// Whatever keeps this end from having a device is a reason to try the next lane.
    pub fn open(&self, channel: &Channel, theirs: Option<&Card>) -> Result<Box<Rdma>> {
        let [near, _] = channel.ends.ok_or(Error::Protocol("a device's lane on a Unix socket"))?;
        let peer = theirs.map(|card| &card.place);
        let open = || {
            let transport: Box<dyn Transport> = match self.lane {
                Lane::Verbs => Box::new(Verbs::open(self.domain, self.tuning, near.ip(), peer)?),
                _ => Box::new(Ofi::open(self.tuning, self.insisted, near.ip(), peer)?),
            };
            let mut rdma = Box::new(Rdma::new(transport)?);
            theirs.map_or(Ok(()), |card| rdma.connect(card)).map(|()| rdma)
        };
        open().map_err(|error| {
            if let Error::System { .. } = error { self.lane.missing(error) } else { error }
        })
    }

    /// The client sends a packet, waits for one, and tells the listener how that went.
    pub async fn lead(&self, channel: &mut Channel, rdma: &mut Rdma, theirs: &Card) -> Result<()> {
        let start = Instant::now();
        let left = self.deadline.saturating_duration_since(start);
        let end = start + if self.insisted { left * 9 / 10 } else { TRIAL.min(left / 3) };
        let mut outcome = rdma.connect(theirs).map(|()| rdma.greet()).map(|()| false);
        while outcome == Ok(false) && Instant::now() < end {
            self.waiter.sleep_until(next_look(start)).await;
            outcome = rdma.is_greeted();
        }
        channel
            .send(self.waiter, self.deadline, &Verdict { works: outcome == Ok(true) }, &[])
            .await?;
        let cause = match outcome {
            Ok(true) => return Ok(()),
            Err(error @ Error::NoLane { .. }) => return Err(error),
            Err(error) => format!(" ({error})"),
            Ok(false) => String::new(),
        };
        let device = rdma.device();
        Err(self.lane.missing(format_args!("no packet came back through {device}{cause}; check that the two ports are on one network, or set device")))
    }

    /// The listener answers the client's packet until it hears the verdict, and gives the link if
    /// that is good. A link that fails is dropped at once, since it could still take in packets.
    pub async fn follow(
        &self,
        channel: &mut Channel,
        rdma: Box<Rdma>,
    ) -> Result<Option<Box<Rdma>>> {
        let (start, mut answered, mut link) = (Instant::now(), false, Some(rdma));
        while !channel.has_input() {
            link = link.and_then(|mut rdma| {
                if rdma.is_greeted().ok()? && !std::mem::replace(&mut answered, true) {
                    rdma.greet();
                }
                Some(rdma)
            });
            let until = next_look(start).min(self.deadline);
            self.waiter.ready(channel.socket.as_fd(), EventFlags::IN, until).await.or_else(
                |error| {
                    if until < self.deadline && error == Error::TimedOut {
                        Ok(())
                    } else {
                        Err(error)
                    }
                },
            )?;
        }
        match channel.receive::<Verdict>(self.waiter, self.deadline).await? {
            Verdict { works: true } => {
                link.map(Some).ok_or(Error::PeerLost("the device failed".into()))
            }
            Verdict { works: false } => Ok(None),
        }
    }
}

fn next_look(start: Instant) -> Instant {
    Instant::now() + (start.elapsed() / 10).max(SOONEST)
}
