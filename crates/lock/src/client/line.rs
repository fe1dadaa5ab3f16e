//! The way to one node: its connection, which is made again when it breaks, and its datagrams.

use std::sync::Arc;
use std::time::Duration;

use farlane_fabric::parts::Backoff;
use farlane_fabric::{self as fabric, Address, ConnectionId, Event, Info, Lane};

use super::engine::{Engine, clock};
use super::{Transport, dialling, explain};
use crate::error::During;
use crate::limits::TRUSTED_PERCENT;
use crate::wire::control::{self, Answer, Welcome, Wish};
use crate::wire::datagram::Channel;
use crate::{Error, Result, udp};

/// The pause after an attempt to connect: at first, and at most.
const PAUSE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];

/// How long datagrams may go unanswered before the fabric is used instead, or a fifth of the lease.
const UDP_SILENCE: Duration = Duration::from_secs(1);

/// What an attempt that is under way is allowed, however short the timeout.
pub(super) const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum State {
    /// Until then.
    Down(Duration),
    Dialling(ConnectionId),
    Greeted(ConnectionId, Arc<Info>),
    Up(ConnectionId, Arc<Info>),
}

pub(super) struct Line {
    pub address: Address,
    /// What its cluster calls the node, once that is known.
    pub member: Option<Address>,
    pub state: State,
    /// When it was last up, or first wanted.
    pub fell_at: Duration,
    backoff: Backoff,
    /// While a lease is wanted and there is none: since when.
    pub wanted_at: Option<Duration>,
    /// The connection of a lease that has lapsed, and when the server will have ended it. Closing it
    /// sooner would tell a server on this host that the program has stopped.
    pub retired: Option<(ConnectionId, Duration)>,
    pub udp: Option<(Arc<udp::Socket>, Channel)>,
    is_udp_blocked: bool,
    /// Its last word was that it has no mandate.
    is_cut_off: bool,
}

impl Line {
    pub fn new(address: Address, member: Option<Address>) -> Self {
        let (fell_at, wanted_at, retired, udp, is_udp_blocked, is_cut_off) = Default::default();
        Self {
            address,
            member,
            state: State::Down(fell_at),
            fell_at,
            backoff: Backoff::default(),
            wanted_at,
            retired,
            udp,
            is_udp_blocked,
            is_cut_off,
        }
    }

    #[inline]
    pub fn connection(&self) -> Option<ConnectionId> {
        match self.state {
            State::Down(_) => None,
            State::Dialling(it) | State::Greeted(it, _) | State::Up(it, _) => Some(it),
        }
    }

    pub fn transport(&self) -> Option<(Transport, Lane)> {
        let State::Up(_, info) = &self.state else { return None };
        Some((if self.udp.is_some() { Transport::Udp } else { Transport::Fabric }, info.lane))
    }
}

impl Engine {
    /// Has a lease got at a node, unless there is one.
    #[inline]
    pub(super) fn want(&mut self, node: usize) {
        let line = &mut self.lines[node];
        if self.session.trusted_until(node).is_none() && line.wanted_at.is_none() {
            line.fell_at = *line.wanted_at.insert(clock());
            self.due = Duration::ZERO;
        }
    }

    #[cold]
    pub(super) fn on_event(&mut self, node: usize, event: Event) -> Result<()> {
        let line = &mut self.lines[node];
        match (event, &line.state) {
            (Event::Connected { connection, info, .. }, _) => {
                line.state = State::Greeted(connection, info)
            }
            (
                Event::Message { connection, message },
                State::Greeted(_, info) | State::Up(_, info),
            ) => {
                let info = info.clone();
                let answer = Answer::read(&message);
                line.is_cut_off = matches!(answer, Ok(Answer::Elsewhere { .. }));
                match answer {
                    Ok(Answer::Welcome(welcome)) => {
                        self.welcome(node, &welcome, connection, info)?
                    }
                    Ok(Answer::Elsewhere { cluster }) => {
                        cluster.iter().try_for_each(|chart| self.learn(node, Some(chart)))?;
                        return Err(super::cut_off(&self.lines[node].address));
                    }
                    // The node has been restarted, and its shards' next owners wait for this client.
                    Err(Error::LeaseEnded) if self.session.is_clustered() => {
                        self.session.abandon(node, clock());
                        self.drop_line(node, clock());
                    }
                    other => return Err(other.err().unwrap_or_else(control::no_locks)),
                }
            }
            (Event::Closed { reason, .. }, state) => {
                // If this end has cut it, a server on this host takes the client for dead.
                let was_cut = !matches!(reason, fabric::Error::PeerLost(_) | fabric::Error::Closed);
                let is_local = matches!(state, State::Up(_, info) if info.lane == Lane::Shm);
                line.is_udp_blocked &= !matches!(state, State::Up(..));
                return Err(if was_cut && is_local {
                    Error::LeaseEnded
                } else {
                    explain(&line.address, reason)
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn welcome(
        &mut self,
        node: usize,
        welcome: &Welcome,
        connection: ConnectionId,
        info: Arc<Info>,
    ) -> Result<()> {
        self.learn(node, welcome.cluster.as_ref())?;
        let line = &mut self.lines[node];
        if let (Some(secret), Some(far)) = (welcome.secret, info.peer.address) {
            let socket = udp::Socket::connect(far).during("open a UDP socket")?;
            line.udp = Some((socket.into(), Channel::new(welcome.session, &secret.0, false)));
        } else if self.options.transport == Transport::Udp {
            return Err(Error::Refused(
                "the server takes no UDP; use the fabric, or see its log".into(),
            ));
        }
        (line.state, line.backoff, self.due) =
            (State::Up(connection, info), Backoff::default(), Duration::ZERO);
        self.session.attach(node, welcome, clock());
        self.want(node);
        Ok(())
    }

    /// Ends the connection. Another is tried for as long as there is a lease, or hope of one.
    pub(super) fn hang_up(&mut self, node: usize, error: Error) {
        let (now, has_lease) = (clock(), self.session.trusted_until(node).is_some());
        let is_too_late =
            self.lines[node].wanted_at.is_some_and(|at| now - at >= self.options.timeout);
        let gives_up = match error {
            Error::LeaseEnded => has_lease || is_too_late,
            Error::Unreachable(_) => !has_lease && is_too_late,
            _ => !has_lease,
        };
        self.drop_line(node, now);
        if gives_up {
            self.fail(node, error);
        } else if error == Error::LeaseEnded {
            self.session.forget_ticket(node);
        }
    }

    pub(super) fn drop_line(&mut self, node: usize, now: Duration) {
        let line = &mut self.lines[node];
        line.connection().into_iter().for_each(|connection| self.poller.abort(connection));
        if matches!(line.state, State::Up(..)) {
            line.fell_at = now;
        }
        self.session.detach(node);
        (line.state, line.udp, self.due) =
            (State::Down(now + line.backoff.pause(PAUSE)), None, Duration::ZERO);
    }

    /// Ends the lease at a node, and every claim there.
    fn fail(&mut self, node: usize, error: Error) {
        self.session.lose(node);
        if !matches!(error, Error::Unreachable(_) | Error::LeaseEnded) {
            self.give_up_on(node);
        }
        (self.lines[node].wanted_at, self.lines[node].is_udp_blocked) = (None, false);
        // Those who wait for the first lease must hear of it too.
        if self.session.has_losses || !self.has_any_lease() {
            (self.failure, self.session.has_losses) = (error, true);
        }
    }

    /// Never while the fabric is still to be tried.
    fn give_up_at(&self, node: usize) -> Option<Duration> {
        let wanted_at = self.lines[node].wanted_at.filter(|_| self.leave_udp_at(node).is_none());
        wanted_at.map(|at| at.saturating_add(self.options.timeout.max(LEAST_TIMEOUT)))
    }

    fn leave_udp_at(&self, node: usize) -> Option<Duration> {
        let may_leave = self.lines[node].udp.is_some() && self.options.transport == Transport::Auto;
        let silent_since = self.session.silent_since(node).filter(|_| may_leave);
        silent_since.map(|at| at + UDP_SILENCE.min(self.session.lease() / 5))
    }

    fn dial_at(&self, node: usize) -> Option<Duration> {
        let line = &self.lines[node];
        let is_wanted = line.wanted_at.is_some() || self.session.trusted_until(node).is_some();
        if let (State::Down(at), true) = (&line.state, is_wanted) { Some(*at) } else { None }
    }

    pub(super) fn next_time_of(&self, node: usize) -> Option<Duration> {
        let retired = self.lines[node].retired.map(|(_, at)| at);
        [self.give_up_at(node), self.leave_udp_at(node), self.dial_at(node), retired]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does what is due.
    pub(super) fn maintain_line(&mut self, node: usize, now: Duration) {
        let (is_due, line) =
            (|time: Option<Duration>| time.is_some_and(|it| it <= now), &mut self.lines[node]);
        if let Some(end) = self.session.trusted_until(node) {
            line.wanted_at = None;
            if end <= now {
                let margin = self.session.lease() * (100 - TRUSTED_PERCENT) / 100;
                let retired = line.connection().map(|connection| (connection, end + margin));
                let older = std::mem::replace(&mut line.retired, retired);
                older.into_iter().for_each(|(connection, _)| self.poller.abort(connection));
                line.state = State::Down(now);
                self.hang_up(node, Error::LeaseEnded);
            }
        }
        if let Some((connection, _)) = self.lines[node].retired.take_if(|(_, at)| *at <= now) {
            self.poller.abort(connection);
        }
        if is_due(self.give_up_at(node)) {
            let Line { address, udp, is_cut_off, .. } = &self.lines[node];
            let what =
                if udp.is_some() { "datagrams; is UDP blocked?" } else { "request for a lease" };
            let silent = Error::Unreachable(format!("{address} did not answer the {what}").into());
            self.hang_up(node, if *is_cut_off { super::cut_off(address) } else { silent });
        }
        if is_due(self.leave_udp_at(node)) {
            let line = &mut self.lines[node];
            (line.is_udp_blocked, line.wanted_at) = (true, line.wanted_at.map(|_| now));
            self.drop_line(node, now);
        }
        if is_due(self.dial_at(node)) {
            self.dial(node).unwrap_or_else(|error| self.hang_up(node, error));
        }
    }

    fn dial(&mut self, node: usize) -> Result<()> {
        let line = &mut self.lines[node];
        let datagrams = self.options.transport != Transport::Fabric && !line.is_udp_blocked;
        let options =
            dialling(Wish::Session(self.session.hello(node, datagrams))).timeout(Duration::ZERO);
        line.state = State::Dialling(self.poller.connect(
            &self.domain,
            &line.address.to_string(),
            &options,
        )?);
        Ok(())
    }
}
