//! A session with its lines to the nodes, and those who wait for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use farlane_fabric::parts::random;
use farlane_fabric::{Address, Domain, Event, Events, Lane, Poller};
use rustix::time::{ClockId, clock_gettime};
use zerocopy::{FromBytes, IntoBytes};

use super::cluster::Cluster;
use super::line::{Line, State};
use super::{Options, Transport};
use crate::session::{Session, Status};
use crate::wire::control::Secret;
use crate::wire::datagram::{MAX_DATAGRAM, MAX_OPS};
use crate::wire::op::{self, Op};
use crate::{Error, Request, Result, udp};

/// What a sleeper gives in place of a transaction, to be woken by the lease.
pub(super) const LEASE: u64 = 0;

/// For how long a socket that was empty is taken to be so still, by a [glance](Engine::glance).
const QUIET: Duration = Duration::from_micros(2);

/// How long a client that is dropped waits for the servers to take note.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) fn clock() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("time since boot is not negative")
}

pub(super) struct Engine {
    pub poller: Poller,
    events: Events,
    pub domain: Domain,
    /// The address that it was given.
    pub first: Address,
    pub options: Options,
    pub session: Session,
    /// By node, as the session numbers them.
    pub lines: Vec<Line>,
    pub cluster: Option<Cluster>,
    /// What it knows of a cluster has proved wrong.
    pub is_astray: bool,
    pub looked_at: Duration,
    /// What ended the last claims that were lost, or the last attempt at a first lease.
    pub failure: Error,
    quiet_until: Duration,
    /// The clock as it was last read, and when there is next more to do than to listen.
    now: Duration,
    pub due: Duration,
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
    pub fn new(first: Address, options: Options) -> Result<Self> {
        let now = clock();
        let mut engine = Self {
            poller: Poller::new()?,
            events: Events::new(),
            domain: Domain::new()?,
            lines: vec![Line::new(first.clone(), None)],
            first,
            session: Session::new(options.lease, Secret(random())),
            options,
            cluster: None,
            is_astray: false,
            looked_at: now,
            failure: Error::LeaseEnded,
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
        };
        engine.want(0);
        Ok(engine)
    }

    pub fn has_any_lease(&self) -> bool {
        (0..self.lines.len()).any(|node| self.session.trusted_until(node).is_some())
    }

    pub fn has_lease(&mut self) -> Option<Result<()>> {
        match self.has_any_lease() {
            true => Some(Ok(())),
            false => self.lines[0].wanted_at.is_none().then(|| Err(self.failure.clone())),
        }
    }

    pub fn transport(&self) -> Option<(Transport, Lane)> {
        self.lines.iter().find_map(Line::transport)
    }

    pub fn sockets(&self) -> Vec<Arc<udp::Socket>> {
        self.lines.iter().filter_map(|line| Some(line.udp.as_ref()?.0.clone())).collect()
    }

    #[inline]
    pub fn acquire(&mut self, request: Request) -> Result<u64> {
        let (transaction, node) = self.session.acquire(request, clock)?;
        match node {
            Some(node) => {
                self.want(node);
                self.speak_soon(node);
            }
            None => self.due = Duration::ZERO,
        }
        Ok(transaction)
    }

    #[inline]
    pub fn release(&mut self, transaction: u64) {
        self.session.release(transaction).into_iter().for_each(|node| self.speak_soon(node));
        if !(self.sleepers.is_empty() && self.watchers.is_empty()) {
            self.woken.extend(self.sleepers.remove(&transaction));
            self.woken.extend(self.watchers.remove(&transaction).into_iter().flatten());
        }
    }

    /// Likewise. True if the claim was held until now.
    #[inline]
    pub fn release_held(&mut self, transaction: u64) -> bool {
        let was_held = matches!(self.session.status(transaction, self.now), Status::Held(_));
        let until = self.session.trust_in(transaction);
        self.release(transaction);
        // The clock is read once the release is on its way.
        was_held && until.is_some_and(|end| clock() < end)
    }

    #[inline]
    pub fn status(&mut self, transaction: u64) -> Status {
        self.now = clock();
        let status = self.session.status(transaction, self.now);
        if self.now < self.due && status != Status::Lost {
            return status;
        }
        self.maintain();
        self.session.status(transaction, self.now)
    }

    /// Whether that is likely to be other than pending, with no look at the clock.
    #[inline]
    pub fn has_answer(&mut self, transaction: u64) -> bool {
        self.session.status(transaction, self.now) != Status::Pending
    }

    pub fn remaining(&mut self, transaction: u64) -> Duration {
        let is_held = matches!(self.status(transaction), Status::Held(_));
        let until = self.session.trust_in(transaction).filter(|_| is_held);
        until.map_or(Duration::ZERO, |end| end - self.now)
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
    fn speak_soon(&mut self, node: usize) {
        if self.batches == 0 || self.session.unsent(node) >= MAX_OPS {
            self.speak_to(node);
        }
    }

    /// Sends the claims that wait to be sent.
    #[inline]
    pub fn speak(&mut self) {
        for node in 0..self.lines.len() {
            if self.session.unsent(node) > 0 {
                self.speak_to(node);
            }
        }
    }

    /// Sends what the session has to say to a node.
    #[inline]
    fn speak_to(&mut self, node: usize) {
        let Line { state: State::Up(connection, _), udp, .. } = &mut self.lines[node] else {
            return;
        };
        if udp.is_some() {
            self.now = clock();
        }
        loop {
            self.ops.clear();
            self.session.speak(node, self.now, MAX_OPS, &mut self.ops);
            match udp {
                _ if self.ops.is_empty() => return,
                Some((socket, channel)) => {
                    channel.seal(&self.ops, &mut self.datagram);
                    socket.send(&self.datagram);
                    self.quiet_until = Duration::ZERO;
                }
                // The window is far within the credit. Any other failure is told as an event.
                None => _ = self.poller.send(*connection, self.ops.as_bytes()),
            }
            if self.session.unsent(node) == 0 {
                return;
            }
        }
    }

    /// Takes what has come on the ways that operations take, looking for a microsecond if it `lingers`.
    #[inline]
    pub fn listen(&mut self, lingers: bool) {
        self.speak();
        let (mut is_by_udp, mut is_by_fabric, mut has_heard) = (false, false, false);
        for node in 0..self.lines.len() {
            let expects = self.lines.len() == 1 || self.session.expects(node);
            match self.lines[node].udp {
                Some(_) if expects => {
                    (is_by_udp, has_heard) = (true, self.take_datagram(node) || has_heard)
                }
                _ => is_by_fabric |= expects,
            }
        }
        if is_by_fabric || !is_by_udp {
            self.take_events(Duration::from_nanos((lingers && !is_by_udp).into()));
        } else if !has_heard && !lingers {
            self.quiet_until = clock() + QUIET;
        }
        self.speak();
        self.spread_news();
    }

    /// False if there is none.
    #[inline]
    fn take_datagram(&mut self, node: usize) -> bool {
        let Some((socket, channel)) = &mut self.lines[node].udp else { return false };
        let Some((datagram, _)) = socket.receive(&mut self.room) else { return false };
        channel.open(datagram).into_iter().for_each(|ops| self.session.hear(node, ops, clock));
        true
    }

    /// Listens for a caller that may be going through many requests, which need not each cost a system call.
    #[inline]
    pub fn glance(&mut self) {
        let is_unsent = |node| self.session.unsent(node) > 0;
        if self.quiet_until.is_zero()
            || (0..self.lines.len()).any(is_unsent)
            || clock() >= self.quiet_until
        {
            self.quiet_until = Duration::ZERO;
            self.listen(false);
        }
    }

    /// Takes all that has come, and does what is due.
    pub fn serve(&mut self) {
        self.take_events(Duration::ZERO);
        for node in 0..self.lines.len() {
            (0..crate::limits::WINDOW).all(|_| self.take_datagram(node));
        }
        self.now = clock();
        self.maintain();
    }

    #[inline]
    fn spread_news(&mut self) {
        if std::mem::take(&mut self.session.has_losses) {
            self.woken.extend(self.sleepers.drain().map(|(_, waker)| waker));
            self.woken.extend(self.watchers.drain().flat_map(|(_, wakers)| wakers));
        } else if !self.sleepers.is_empty() {
            let lease = self.has_any_lease().then_some(LEASE);
            let news = self.session.news.iter().chain(&lease);
            self.woken.extend(news.filter_map(|transaction| self.sleepers.remove(transaction)));
        }
        self.session.news.clear();
    }

    #[inline]
    fn take_events(&mut self, timeout: Duration) {
        let _ = self.poller.poll(&mut self.events, Some(timeout));
        while let Some(event) = self.events.next() {
            let (Event::Connected { connection, .. }
            | Event::Message { connection, .. }
            | Event::Closed { connection, .. }) = event
            else {
                continue;
            };
            let Some(node) = self.lines.iter().position(|it| it.connection() == Some(connection))
            else {
                continue;
            };
            match (event, &self.lines[node].state) {
                (Event::Message { message, .. }, State::Up(..)) if !message.starts_with(b"{") => {
                    self.session.hear(
                        node,
                        <[Op]>::ref_from_bytes(&message).unwrap_or_default(),
                        clock,
                    );
                }
                (event, _) => {
                    self.on_event(node, event).unwrap_or_else(|error| self.hang_up(node, error))
                }
            }
        }
    }

    pub fn next_time(&self) -> Duration {
        let lines = (0..self.lines.len()).map(|node| self.next_time_of(node));
        let times = lines.chain([
            self.session.next_time(),
            self.next_look(),
            self.due.is_zero().then_some(self.due),
        ]);
        times.flatten().min().unwrap_or(Duration::MAX)
    }

    /// Does what is due.
    #[cold]
    fn maintain(&mut self) {
        if std::mem::take(&mut self.is_astray) {
            self.start_over();
        }
        let (now, had_losses) = (self.now, std::mem::take(&mut self.session.has_losses));
        self.session.advance(now);
        if self.session.has_losses {
            self.failure = Error::LeaseEnded;
        }
        self.session.has_losses |= had_losses;
        self.look_around(now);
        for node in 0..self.lines.len() {
            self.maintain_line(node, now);
            self.speak_to(node);
        }
        self.spread_news();
        self.due = Duration::MAX;
        self.due = self.next_time();
    }

    /// Tells the servers that nothing is held any more, so that they need not wait for the leases.
    pub fn leave(&mut self) {
        for line in &self.lines {
            if let State::Up(connection, _) = line.state {
                let _ = self.poller.send(connection, Op::new(op::LEAVE, 0, 0).as_bytes());
            }
        }
        let told: Vec<_> = self
            .lines
            .iter()
            .filter(|it| it.transport().is_some())
            .filter_map(Line::connection)
            .collect();
        let end = clock() + FAREWELL;
        while self.lines.iter().filter_map(Line::connection).any(|it| told.contains(&it))
            && let Some(left) = end.checked_sub(clock())
        {
            self.take_events(left);
        }
        let connections =
            self.lines.iter().flat_map(|it| [it.connection(), it.retired.map(|(it, _)| it)]);
        connections.flatten().for_each(|connection| self.poller.abort(connection));
    }
}
