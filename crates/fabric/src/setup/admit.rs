//! The listener's side of the handshake.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;

use super::device::Trying;
use super::trust::Trust;
use super::{Agreement, Channel, Established, Prepared, Waiter};
use crate::address::Tuning;
use crate::error::During;
use crate::lanes::shm::Rings;
use crate::limits::HANDSHAKE_TIME;
use crate::wire::handshake::{Choice, Hello, Offer, Ready, Refusal, Trial, VERSION};
use crate::{Address, Domain, Error, Lane, Options, Peer, Result, sys};

/// Whom a listener admits, and what it offers them.
pub(crate) struct Policy {
    id: u64,
    domain: Domain,
    pub options: Options,
    trust: Trust,
    /// The only name that peers may ask for, unless it is empty. They need not ask for any.
    name: String,
    insecure: bool,
    /// The program supplied the channel, and answers for who is on it.
    vouched: bool,
    pub(super) lane: Option<Lane>,
    pub(super) tuning: Tuning,
    pub(super) local: Option<String>,
    pub(super) network: Option<SocketAddr>,
}

/// A peer that has been admitted and has chosen.
struct Admitted {
    peer: Peer,
    name: String,
    choice: Choice,
    lane: Lane,
    prepared: Prepared,
}

impl Policy {
    pub(super) fn new(domain: &Domain, address: &Address, options: &Options) -> Result<Self> {
        domain.check_ours()?;
        options.check()?;
        Ok(Self {
            id: sys::random(),
            domain: domain.clone(),
            options: options.clone(),
            trust: Trust::from_environment()?,
            name: if options.any_name { String::new() } else { address.name.clone() },
            insecure: address.insecure,
            vouched: false,
            lane: address.forced_lane()?,
            tuning: address.tuning.or_environment()?,
            local: None,
            network: None,
        })
    }

    pub fn for_supplied_channel(domain: &Domain, options: &Options) -> Result<Self> {
        Ok(Self { vouched: true, ..Self::new(domain, &Address::default(), options)? })
    }

    pub async fn admit(
        self: Arc<Self>,
        mut channel: Channel,
        waiter: Waiter,
    ) -> Result<Established> {
        let deadline = Instant::now() + HANDSHAKE_TIME;
        let Admitted { peer, name, choice, lane, prepared } =
            match self.negotiate(&mut channel, &waiter, deadline).await {
                Ok(admitted) => admitted,
                Err(error @ (Error::PeerLost(_) | Error::TimedOut)) => return Err(error),
                Err(error) => {
                    let refused = if let Error::Refused(why) = &error {
                        why.to_string()
                    } else {
                        error.to_string()
                    };
                    let _ = channel.send(&waiter, deadline, &Refusal { refused }, &[]).await;
                    return Err(error);
                }
            };
        let ours = &self.options;
        let why_not_faster = choice.why_not_faster.as_deref();
        let agreement =
            Agreement { peer, lane, why_not_faster, name: &name, ours, theirs: choice.terms };
        Ok(Established::new(prepared, channel, &self.domain, agreement))
    }

    async fn negotiate(
        &self,
        channel: &mut Channel,
        waiter: &Waiter,
        deadline: Instant,
    ) -> Result<Admitted> {
        let hello: Hello = channel.receive(waiter, deadline).await?;
        let peer = self.identify(channel, &hello)?;
        channel.takes_files = true;
        crate::address::check_name(&hello.name).map_err(Error::invalid)?;
        if !self.name.is_empty() && !hello.name.is_empty() && hello.name != self.name {
            let (asked, offered) = (&hello.name, &self.name);
            return Err(Error::Refused(
                format!("the listener there has {offered:?}, not {asked:?}").into(),
            ));
        }
        if hello.version == 0 {
            return Err(Error::Protocol("a version that never was"));
        }

        let allows = |lane: &&Lane| self.lane.is_none_or(|only| only == **lane);
        let offer = Offer {
            version: hello.version.min(VERSION),
            listener: self.id,
            lanes: Lane::ALL.iter().filter(allows).map(Lane::to_string).collect(),
            local: self.local.clone(),
            network: self.network.map(|address| address.to_string()),
        };
        channel.send(waiter, deadline, &offer, &[]).await?;

        // Each lane may be tried once.
        let mut untried = offer.lanes;
        loop {
            let mut choice: Choice = channel.receive(waiter, deadline).await?;
            choice.terms = choice.terms.checked()?;
            let lane = untried
                .extract_if(.., |lane| *lane == choice.lane)
                .next()
                .and_then(|lane| lane.parse().ok());
            let lane = lane.filter(|&lane| (lane == Lane::Shm) == channel.ends.is_none());
            let lane = lane.ok_or(Error::Protocol(
                "the choice of a lane that was not offered on this channel",
            ))?;
            if let Some(prepared) = self.prepare(lane, &choice, channel, waiter, deadline).await? {
                return Ok(Admitted { peer, name: hello.name, choice, lane, prepared });
            }
        }
    }

    /// Answers a choice. `None` if the lane does not work.
    async fn prepare(
        &self,
        lane: Lane,
        choice: &Choice,
        channel: &mut Channel,
        waiter: &Waiter,
        deadline: Instant,
    ) -> Result<Option<Prepared>> {
        let ready = |card| Ready { terms: self.options.terms.clone(), card };
        let prepared = match lane {
            Lane::Shm => {
                let file = channel.files.pop().ok_or(Errno::MFILE).during("receive the rings")?;
                Prepared::Shm(Rings::join(file.as_fd())?)
            }
            Lane::Tcp => Prepared::Tcp,
            Lane::Verbs | Lane::Ofi => {
                let card =
                    choice.card.as_ref().ok_or(Error::Protocol("a choice without its card"))?;
                let trying = Trying {
                    lane,
                    insisted: true,
                    domain: &self.domain,
                    tuning: &self.tuning,
                    waiter,
                    deadline,
                };
                let rdma = match trying.open(channel, Some(card)) {
                    Err(Error::NoLane { reason, .. }) => {
                        let declined = Trial::Declined { declined: reason.into() };
                        return channel.send(waiter, deadline, &declined, &[]).await.map(|()| None);
                    }
                    rdma => rdma?,
                };
                channel.send(waiter, deadline, &ready(Some(rdma.card())), &[]).await?;
                return Ok(trying.follow(channel, rdma).await?.map(Prepared::Rdma));
            }
        };
        channel.send(waiter, deadline, &ready(None), &[]).await.map(|()| Some(prepared))
    }

    fn identify(&self, channel: &Channel, hello: &Hello) -> Result<Peer> {
        match channel.ends {
            Some([_, far]) if self.vouched || (self.insecure && hello.insecure) => {
                Ok(Peer { address: Some(far), ..Peer::default() })
            }
            Some(_) if self.insecure => Err(Error::Refused(
                "the listener is insecure; if that is acceptable, say ?insecure in this address too".into(),
            )),
            _ => self.trust.admit(channel, "listener"),
        }
    }
}
