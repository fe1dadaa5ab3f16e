//! The listener's side of the handshake.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;

use super::device::Trying;
use super::secure;
use super::trust::Trust;
use super::{Agreement, Channel, Established, Known, Prepared, Waiter};
use crate::address::Tuning;
use crate::auth::{self, Access, Identity, Keyring, Resource};
use crate::error::During;
use crate::lanes::shm::Rings;
use crate::limits::HANDSHAKE_TIME;
use crate::session::Scope;
use crate::wire::handshake::{
    Choice, Hello, Offer, Opening, Ready, Refusal, Terms, Trial, VERSION,
};
use crate::{Address, Domain, Error, Lane, Options, Peer, Result, sys};

/// Whom a listener admits, and what it offers them.
pub(crate) struct Policy {
    id: u64,
    domain: Domain,
    pub options: Options,
    trust: Trust,
    pub(super) keyring: Option<Arc<Keyring>>,
    /// The only name that peers may ask for, unless it is empty. They need not ask for any.
    pub(super) name: String,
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
    known: Known,
    scope: Scope,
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
            keyring: Keyring::for_address(address)?,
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
        let address = Address { insecure: true, ..Address::default() };
        Ok(Self { vouched: true, ..Self::new(domain, &address, options)? })
    }

    pub async fn admit(
        self: Arc<Self>,
        mut channel: Channel,
        waiter: Waiter,
    ) -> Result<Established> {
        let deadline = Instant::now() + HANDSHAKE_TIME;
        let Admitted { known, scope, name, choice, lane, prepared } =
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
        let agreement = Agreement {
            known,
            scope,
            lane,
            why_not_faster,
            name: &name,
            ours,
            theirs: choice.terms,
        };
        Ok(Established::new(prepared, channel, agreement))
    }

    async fn negotiate(
        &self,
        channel: &mut Channel,
        waiter: &Waiter,
        deadline: Instant,
    ) -> Result<Admitted> {
        let (hello, known) = self.identify(channel, waiter, deadline).await?;
        let scope = self.scope_of(&known.peer)?;
        if known.pass.is_some() || known.peer.uid.is_some() {
            waiter.note_admitted();
        }
        channel.takes_files = true;
        crate::address::check_name(&hello.name).map_err(Error::invalid)?;
        if !self.name.is_empty() && !hello.name.is_empty() && hello.name != self.name {
            let (asked, offered) = (&hello.name, &self.name);
            return Err(Error::refused(format_args!(
                "the listener there has {offered:?}, not {asked:?}"
            )));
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
        channel.leave_tls_if_local();
        let terms = Terms { read_only: scope.read_only, ..self.options.terms.clone() };
        let (domain, tuning) = (&self.domain_on_devices(&known.peer)?, &self.tuning);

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
            let trying = Trying { lane, insisted: true, domain, tuning, waiter, deadline };
            if let Some(prepared) = prepare(trying, &choice, &terms, channel).await? {
                return Ok(Admitted { known, scope, name: hello.name, choice, lane, prepared });
            }
        }
    }

    /// Reads the peer's hello, and finds out who it is or refuses it.
    async fn identify(
        &self,
        channel: &mut Channel,
        waiter: &Waiter,
        deadline: Instant,
    ) -> Result<(Hello, Known)> {
        let (far, keyring) = (channel.ends.map(|[_, far]| far), self.keyring.as_ref());
        let (hello, mut peer, pass): (Hello, _, _);
        if far.is_some() && channel.hears_tls(waiter, deadline).await? {
            pass = secure::fresh_pass(keyring.ok_or_else(|| channel.refuse_tls())?, waiter).await;
            let identity = channel.secure_as_listener(&pass, waiter, deadline).await?;
            peer = Peer { address: far, credentials: vec![identity], ..Peer::default() };
            hello = channel.receive(waiter, deadline).await?;
        } else {
            hello = channel.receive(waiter, deadline).await?;
            peer = self.identify_in_plain(channel, &hello)?;
            let Some(keyring) = keyring.filter(|_| hello.credential) else {
                return Ok((hello, Known { peer, pass: None }));
            };
            pass = secure::fresh_pass(keyring, waiter).await;
            channel.send(waiter, deadline, &Opening::Challenge { tls: true }, &[]).await?;
            peer.credentials.push(channel.secure_as_listener(&pass, waiter, deadline).await?);
        }
        for certificate in &hello.behalf {
            let identity = auth::decode(certificate).and_then(|it| pass.identify(it));
            peer.credentials.push(identity.ok_or_else(secure::wrong)?);
        }
        pass.check(&peer)?;
        Ok((hello, Known { peer, pass: Some(pass) }))
    }

    fn identify_in_plain(&self, channel: &Channel, hello: &Hello) -> Result<Peer> {
        match channel.ends {
            Some(_) if self.keyring.is_some() && hello.insecure => Err(secure::met_tls()),
            Some(_) if self.keyring.is_some() => Err(secure::missing()),
            Some([_, far]) if self.vouched || (self.insecure && hello.insecure) => {
                Ok(Peer { address: Some(far), ..Peer::default() })
            }
            Some(_) if self.insecure => Err(Error::refused(
                "the listener is insecure; if that is acceptable, say ?insecure in this address too",
            )),
            _ => self.trust.admit(channel, "listener"),
        }
    }

    fn scope_of(&self, peer: &Peer) -> Result<Scope> {
        let Some(tenant) = peer.tenant() else { return Ok(Scope::whole(&self.domain)) };
        let access = match self.options.checks_tenants {
            true => Access::Write,
            false => peer.access(Resource::Region, &self.name),
        };
        if access == Access::None {
            let name = if self.name.is_empty() { "*" } else { &self.name };
            let tenant = peer.narrowest(Resource::Region, &self.name).unwrap_or(tenant);
            return Err(Error::refused(format_args!(
                "tenant {tenant} has no permit for this listener; get a credential with --region {name:?}"
            )));
        }
        // One tenant that acts for another gets the keys of neither.
        let mut tenants = peer.credentials.iter().filter_map(Identity::tenant);
        let own = if tenants.all(|it| it == tenant) {
            self.domain.tenant(tenant)
        } else {
            Domain::new()
        }?;
        Ok(Scope::of_tenant(&self.domain, own, self.options.published, access == Access::Read))
    }

    /// A device's keys can be guessed, so peers share them only if they have the same permits.
    fn domain_on_devices(&self, peer: &Peer) -> Result<Domain> {
        match (peer.tenant(), &peer.credentials[..]) {
            (None, _) => Ok(self.domain.clone()),
            (Some(tenant), [only]) => self.domain.tenant(tenant)?.tenant(only.id()),
            (Some(_), _) => Domain::new(),
        }
    }
}

/// Answers a choice. `None` if the lane does not work.
async fn prepare(
    trying: Trying<'_>,
    choice: &Choice,
    terms: &Terms,
    channel: &mut Channel,
) -> Result<Option<Prepared>> {
    let Trying { lane, waiter, deadline, .. } = trying;
    let ready = |card| Ready { terms: terms.clone(), card };
    let prepared = match lane {
        Lane::Shm => {
            let file = channel.files.pop().ok_or(Errno::MFILE).during("receive the rings")?;
            Prepared::Shm(Rings::join(file.as_fd())?)
        }
        Lane::Tcp => Prepared::Tcp,
        Lane::Verbs | Lane::Ofi => {
            let card = choice.card.as_ref().ok_or(Error::Protocol("a choice without its card"))?;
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
