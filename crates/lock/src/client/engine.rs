//! A session with its connection, which is made again when it breaks, and those who wait for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use farlane_fabric::{
    self as fabric, Address, ConnectionId, Domain, Event, Events, Info, Lane, Poller,
};
use rustix::time::{ClockId, clock_gettime};
use zerocopy::{FromBytes, IntoBytes};

use super::{Options, Transport, dialling, explain};
use crate::error::During;
use crate::limits::TRUSTED_PERCENT;
use crate::session::{Session, Status};
use crate::wire::control::{self, Answer, Wish};
use crate::wire::datagram::{Channel, MAX_DATAGRAM, MAX_OPS};
use crate::wire::op::{self, Op};
use crate::{Error, Request, Result, udp};

/// What a sleeper gives in place of a transaction, to be woken by the lease.
pub(super) const LEASE: u64 = 0;

/// The pause after an attempt to connect: at first, and at most.
const PAUSE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];

/// How long datagrams may go unanswered before the fabric is used instead, or a fifth of the lease.
const UDP_SILENCE: Duration = Duration::from_secs(1);

/// For how long a socket that was empty is taken to be so still, by a [glance](Engine::glance).
const QUIET: Duration = Duration::from_micros(2);

/// What an attempt that is under way is allowed, however short the timeout.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a client that is dropped waits for the server to take note.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) fn clock() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("time since boot is not negative")
}

enum Line {
    /// Until then.
    Down(Duration),
    Dialling(ConnectionId),
    Greeted(ConnectionId, Arc<Info>),
    Up(ConnectionId, Arc<Info>),
}

pub(super) struct Engine {
    pub poller: Poller,
    events: Events,
    domain: Domain,
    address: Address,
    options: Options,
    session: Session,
    line: Line,
    pause: Duration,
    /// While a lease is wanted and there is none: since when.
    wanted_at: Option<Duration>,
    /// The connection of a lease that has lapsed, and when the server will have ended it. Closing it
    /// sooner would tell a server on this host that the program has stopped.
    retired: Option<(ConnectionId, Duration)>,
    /// What ended the last lease, or the last attempt at one.
    pub failure: Error,
    pub udp: Option<(Arc<udp::Socket>, Channel)>,
    is_udp_blocked: bool,
    quiet_until: Duration,
    /// The clock as it was last read, and when there is next more to do than to listen.
    now: Duration,
    due: Duration,
    ops: Vec<Op>,
    datagram: Vec<u8>,
    room: Box<udp::Room>,
    pub batches: usize,
    /// By transaction: those who wait for an answer, and those who wait for a loss.
    pub sleepers: HashMap<u64, Waker>,
    watchers: HashMap<u64, Vec<Waker>>,
    /// Waking or dropping one may run the program's code, so that is left to the caller.
    pub woken: Vec<Waker>,
}

impl Engine {
    pub fn new(address: Address, options: Options) -> Result<Self> {
        let now = clock();
        Ok(Self {
            poller: Poller::new()?,
            events: Events::new(),
            domain: Domain::new()?,
            address,
            session: Session::new(options.lease),
            options,
            line: Line::Down(now),
            pause: PAUSE[0],
            wanted_at: Some(now),
            retired: None,
            failure: Error::LeaseEnded,
            udp: None,
            is_udp_blocked: false,
            quiet_until: now,
            now,
            due: now,
            ops: Vec::new(),
            datagram: Vec::new(),
            room: Box::new([0; MAX_DATAGRAM]),
            batches: 0,
            sleepers: HashMap::new(),
            watchers: HashMap::new(),
            woken: Vec::new(),
        })
    }

    pub fn has_lease(&mut self) -> Option<Result<()>> {
        match (self.session.trusted_until(), self.wanted_at) {
            (Some(_), _) => Some(Ok(())),
            (None, Some(_)) => None,
            (None, None) => Some(Err(self.failure.clone())),
        }
    }

    pub fn transport(&self) -> Option<(Transport, Lane)> {
        let Line::Up(_, info) = &self.line else { return None };
        Some((if self.udp.is_some() { Transport::Udp } else { Transport::Fabric }, info.lane))
    }

    #[inline]
    pub fn acquire(&mut self, request: Request) -> Result<u64> {
        if self.session.trusted_until().is_none() && self.wanted_at.is_none() {
            (self.wanted_at, self.due) = (Some(clock()), Duration::ZERO);
        }
        self.session.acquire(request).inspect(|_| self.speak_soon())
    }

    /// True if the claim was held until now.
    #[inline]
    pub fn release(&mut self, transaction: u64) -> bool {
        let was_held = matches!(self.session.status(transaction, self.now), Status::Held(_));
        self.session.release(transaction);
        self.speak_soon();
        if !(self.sleepers.is_empty() && self.watchers.is_empty()) {
            self.woken.extend(self.sleepers.remove(&transaction));
            self.woken.extend(self.watchers.remove(&transaction).into_iter().flatten());
        }
        // The clock is read once the release is on its way.
        was_held && !self.session.has_lapsed(clock())
    }

    #[inline]
    pub fn status(&mut self, transaction: u64) -> Status {
        self.now = clock();
        if self.now >= self.due || self.session.has_lapsed(self.now) {
            self.maintain();
        }
        self.session.status(transaction, self.now)
    }

    /// Whether that is likely to be other than pending, with no look at the clock.
    #[inline]
    pub fn has_answer(&mut self, transaction: u64) -> bool {
        self.session.status(transaction, self.now) != Status::Pending
    }

    pub fn remaining(&mut self, transaction: u64) -> Duration {
        let is_held = matches!(self.status(transaction), Status::Held(_));
        self.session
            .trusted_until()
            .filter(|_| is_held)
            .map_or(Duration::ZERO, |end| end - self.now)
    }

    /// Has `waker` told of a hold's loss. False if it is lost already.
    pub fn watch(&mut self, transaction: u64, waker: &Waker) -> bool {
        let is_held = !self.remaining(transaction).is_zero();
        let wakers = is_held.then(|| self.watchers.entry(transaction).or_default());
        wakers
            .filter(|all| !all.iter().any(|it| it.will_wake(waker)))
            .into_iter()
            .for_each(|all| all.push(waker.clone()));
        is_held
    }

    #[inline]
    fn speak_soon(&mut self) {
        if self.batches == 0 || self.session.unsent() >= MAX_OPS {
            self.speak();
        }
    }

    /// Sends what the session has to say.
    #[inline]
    pub fn speak(&mut self) {
        let Line::Up(connection, _) = self.line else { return };
        if self.udp.is_some() {
            self.now = clock();
        }
        loop {
            self.ops.clear();
            self.session.speak(self.now, MAX_OPS, &mut self.ops);
            match &mut self.udp {
                _ if self.ops.is_empty() => return,
                Some((socket, channel)) => {
                    channel.seal(&self.ops, &mut self.datagram);
                    socket.send(&self.datagram);
                    self.quiet_until = Duration::ZERO;
                }
                // The window is far within the credit. Any other failure is told as an event.
                None => _ = self.poller.send(connection, self.ops.as_bytes()),
            }
            if self.session.unsent() == 0 {
                return;
            }
        }
    }

    /// Takes what has come on the way that operations take, looking for a microsecond if it `lingers`.
    #[inline]
    pub fn listen(&mut self, lingers: bool) {
        if self.session.unsent() > 0 {
            self.speak();
        }
        match &mut self.udp {
            Some((socket, channel)) => {
                let datagram = socket.receive(&mut self.room);
                if datagram.is_none() && !lingers {
                    self.quiet_until = clock() + QUIET;
                }
                datagram
                    .and_then(|(it, _)| channel.open(it))
                    .into_iter()
                    .for_each(|ops| self.session.hear(ops, clock));
            }
            None => self.take_events(Duration::from_nanos(lingers.into())),
        }
        if self.session.unsent() > 0 {
            self.speak();
        }
        self.spread_news();
    }

    /// Listens for a caller that may be going through many requests, which need not each cost a system call.
    #[inline]
    pub fn glance(&mut self) {
        if self.udp.is_none() || self.session.unsent() > 0 || clock() >= self.quiet_until {
            self.listen(false);
        }
    }

    /// Takes all that has come, and does what is due.
    pub fn serve(&mut self) {
        self.take_events(Duration::ZERO);
        for _ in 0..crate::limits::WINDOW {
            let Some((socket, channel)) = &mut self.udp else { break };
            let Some((datagram, _)) = socket.receive(&mut self.room) else { break };
            channel.open(datagram).into_iter().for_each(|ops| self.session.hear(ops, clock));
        }
        self.now = clock();
        self.maintain();
        self.spread_news();
    }

    #[inline]
    fn spread_news(&mut self) {
        if !self.sleepers.is_empty() {
            let lease = self.session.trusted_until().map(|_| LEASE);
            let news = self.session.news.iter().chain(&lease);
            self.woken.extend(news.filter_map(|transaction| self.sleepers.remove(transaction)));
        }
        self.session.news.clear();
    }

    #[inline]
    fn take_events(&mut self, timeout: Duration) {
        let _ = self.poller.poll(&mut self.events, Some(timeout));
        while let Some(event) = self.events.next() {
            match (event, &self.line) {
                (Event::Message { connection, message }, &Line::Up(line, _))
                    if connection == line && !message.starts_with(b"{") =>
                {
                    self.session.hear(<[Op]>::ref_from_bytes(&message).unwrap_or_default(), clock);
                }
                (event, _) => self.on_event(event).unwrap_or_else(|error| self.hang_up(error)),
            }
        }
    }

    #[cold]
    fn on_event(&mut self, event: Event) -> Result<()> {
        let line = self.connection();
        match (event, &self.line) {
            (Event::Connected { connection, info, .. }, _) if Some(connection) == line => {
                self.line = Line::Greeted(connection, info);
            }
            (
                Event::Message { connection, message },
                Line::Greeted(_, info) | Line::Up(_, info),
            ) if Some(connection) == line => {
                let (Answer::Welcome(welcome), info) = (Answer::read(&message)?, info.clone())
                else {
                    return Err(control::no_locks());
                };
                if let (Some(secret), Some(far)) = (welcome.secret, info.peer.address) {
                    let socket = udp::Socket::connect(far).during("open a UDP socket")?;
                    self.udp =
                        Some((socket.into(), Channel::new(welcome.session, &secret.0, false)));
                } else if self.options.transport == Transport::Udp {
                    return Err(Error::Refused(
                        "the server takes no UDP; use the fabric, or see its log".into(),
                    ));
                }
                self.session.attach(&welcome);
                (self.line, self.pause, self.due) =
                    (Line::Up(connection, info), PAUSE[0], Duration::ZERO);
            }
            (Event::Closed { connection, reason }, _) if Some(connection) == line => {
                // If this end has cut it, a server on this host takes the client for dead.
                let was_cut = !matches!(reason, fabric::Error::PeerLost(_) | fabric::Error::Closed);
                self.is_udp_blocked &= !matches!(self.line, Line::Up(..));
                return Err(if was_cut && self.is_local() {
                    Error::LeaseEnded
                } else {
                    explain(&self.address, reason)
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn connection(&self) -> Option<ConnectionId> {
        match self.line {
            Line::Down(_) => None,
            Line::Dialling(it) | Line::Greeted(it, _) | Line::Up(it, _) => Some(it),
        }
    }

    fn is_local(&self) -> bool {
        matches!(&self.line, Line::Up(_, info) if info.lane == Lane::Shm)
    }

    /// Ends the connection. Another is tried for as long as there is a lease, or hope of one.
    fn hang_up(&mut self, error: Error) {
        let (now, has_lease) = (clock(), self.session.trusted_until().is_some());
        let is_too_late = self.wanted_at.is_some_and(|at| now - at >= self.options.timeout);
        let gives_up = match error {
            Error::LeaseEnded => has_lease || is_too_late,
            Error::Unreachable(_) => !has_lease && is_too_late,
            _ => !has_lease,
        };
        self.drop_line(now);
        if gives_up {
            self.fail(error);
        } else if error == Error::LeaseEnded {
            self.session.forget_ticket();
        }
    }

    fn drop_line(&mut self, now: Duration) {
        self.connection().into_iter().for_each(|connection| self.poller.abort(connection));
        self.session.detach();
        (self.line, self.udp, self.due) = (Line::Down(now + self.pause), None, Duration::ZERO);
        self.pause = (self.pause * 2).min(PAUSE[1]);
    }

    /// Ends the lease and every claim, and tells those who wait.
    fn fail(&mut self, error: Error) {
        self.session.reset();
        (self.failure, self.wanted_at, self.is_udp_blocked) = (error, None, false);
        self.woken.extend(self.sleepers.drain().map(|(_, waker)| waker));
        self.woken.extend(self.watchers.drain().flat_map(|(_, wakers)| wakers));
    }

    /// Never while the fabric is still to be tried.
    fn give_up_at(&self) -> Option<Duration> {
        let wanted_at = self.wanted_at.filter(|_| self.leave_udp_at().is_none());
        wanted_at.map(|at| at.saturating_add(self.options.timeout.max(LEAST_TIMEOUT)))
    }

    fn leave_udp_at(&self) -> Option<Duration> {
        let may_leave = self.udp.is_some() && self.options.transport == Transport::Auto;
        self.session
            .silent_since()
            .filter(|_| may_leave)
            .map(|at| at + UDP_SILENCE.min(self.session.lease() / 5))
    }

    fn dial_at(&self) -> Option<Duration> {
        let is_wanted = self.wanted_at.is_some() || self.session.trusted_until().is_some();
        if let (Line::Down(at), true) = (&self.line, is_wanted) { Some(*at) } else { None }
    }

    pub fn next_time(&self) -> Duration {
        let retired = self.retired.map(|(_, at)| at);
        let times = [
            self.session.next_time(),
            self.give_up_at(),
            self.leave_udp_at(),
            self.dial_at(),
            retired,
        ];
        times.into_iter().flatten().min().unwrap_or(Duration::MAX)
    }

    /// Does what is due.
    #[cold]
    fn maintain(&mut self) {
        let (now, is_due) =
            (self.now, |time: Option<Duration>, now| time.is_some_and(|it| it <= now));
        if let Some(end) = self.session.trusted_until() {
            self.wanted_at = None;
            if end <= now {
                let margin = self.session.lease() * (100 - TRUSTED_PERCENT) / 100;
                let retired = self.connection().map(|connection| (connection, end + margin));
                let older = std::mem::replace(&mut self.retired, retired);
                older.into_iter().for_each(|(connection, _)| self.poller.abort(connection));
                self.line = Line::Down(now);
                self.hang_up(Error::LeaseEnded);
            }
        }
        if let Some((connection, _)) = self.retired.take_if(|(_, at)| *at <= now) {
            self.poller.abort(connection);
        }
        if is_due(self.give_up_at(), now) {
            let what = if self.udp.is_some() {
                "datagrams; is UDP blocked?"
            } else {
                "request for a lease"
            };
            self.hang_up(Error::Unreachable(
                format!("{} did not answer the {what}", self.address).into(),
            ));
        }
        if is_due(self.leave_udp_at(), now) {
            (self.is_udp_blocked, self.wanted_at) = (true, self.wanted_at.map(|_| now));
            self.drop_line(now);
        }
        if is_due(self.dial_at(), now) {
            self.dial().unwrap_or_else(|error| self.hang_up(error));
        }
        self.session.advance(now);
        self.speak();
        self.due = self.next_time();
    }

    fn dial(&mut self) -> Result<()> {
        let datagrams = self.options.transport != Transport::Fabric && !self.is_udp_blocked;
        let options =
            dialling(Wish::Session(self.session.hello(datagrams))).timeout(Duration::ZERO);
        self.line = Line::Dialling(self.poller.connect(
            &self.domain,
            &self.address.to_string(),
            &options,
        )?);
        Ok(())
    }

    /// Tells the server that nothing is held any more, so that it need not wait for the lease.
    pub fn leave(&mut self) {
        if let Line::Up(connection, _) = self.line {
            let _ = self.poller.send(connection, Op::new(op::LEAVE, 0, 0).as_bytes());
            let end = clock() + FAREWELL;
            while let (Line::Up(..), Some(left)) = (&self.line, end.checked_sub(clock())) {
                self.take_events(left);
            }
        }
        let connections = self.connection().into_iter().chain(self.retired.map(|(it, _)| it));
        connections.for_each(|connection| self.poller.abort(connection));
    }
}
