//! The server's thread: it joins connections and datagrams to the service's sessions.

mod links;

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use farlane_fabric::parts::Spinner;
use farlane_fabric::{
    self as fabric, Address, ConnectionId, Detached, Domain, Event, Events, Idle, Info, Poller,
};
use foldhash::HashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::liaison::Liaison;
use super::office::Office;
use crate::cluster::View;
use crate::service::{IN_ORDER, Policy, Record, Service, id_of};
use crate::wire::control::{self, Answer, Chart, Welcome};
use crate::wire::datagram::{self, Channel, MAX_DATAGRAM, MAX_OPS};
use crate::wire::op::{self, Op};
use crate::{Error, Result, udp};

/// The operations in one message of the fabric.
const MESSAGE_OPS: usize = 256;

/// How many datagrams are taken before the connections get a turn.
const DATAGRAMS_AT_ONCE: usize = 64;

/// While datagrams are coming, idle connections are looked at only this often.
const LOOK_EVERY: Duration = Duration::from_micros(50);

/// Timers.
const SERVICE: u64 = 0;
const JOURNAL: u64 = 1;

pub(super) enum Order {
    Listen(String, mpsc::Sender<Result<Address>>),
    Adopt(Box<Detached>, Arc<Info>),
    Udp(udp::Socket),
    Policy(Policy),
    /// The journal has, or has not, made this revision durable.
    Written(u64, Result<()>),
    View(Arc<View>),
    Mandate(u64, Duration),
    Stop,
}

/// How a session's client is reached.
struct Link {
    connection: Option<ConnectionId>,
    /// What it is told once that revision is durable. It is not listened to before.
    welcome: Option<(Welcome, u64)>,
    /// With where its last datagram came from.
    datagrams: Option<(Channel, Option<SocketAddr>)>,
    /// A client on this host that has used its connection keeps it for as long as it trusts a lock.
    /// So the kernel's word that it has gone is enough.
    is_local: bool,
    has_spoken: bool,
}

pub(super) struct Driver {
    poller: Poller,
    service: Service,
    links: HashMap<u32, Link>,
    sessions: HashMap<ConnectionId, u32>,
    udp: Option<udp::Socket>,
    /// When a datagram last came, while they are being spun for.
    heard_at: Option<Instant>,
    spinner: Spinner,
    /// How it waits while it has a client.
    idle: Idle,
    datagram: Vec<u8>,
    timer: Option<Instant>,
    scribe: mpsc::Sender<(u64, Record)>,
    /// The last revision that is durable, and whether the journal is busy or resting.
    durable: u64,
    is_writing: bool,
    unwelcomed: Vec<u32>,
    liaison: Liaison,
    office: Option<Office>,
}

pub(super) fn say_last(poller: &mut Poller, connection: ConnectionId, answer: &Answer) {
    let _ = poller.send(connection, &control::encode(answer));
    poller.close(connection);
}

/// A name's bytes may look like one too.
#[inline]
fn renews(ops: &[Op]) -> bool {
    ops.iter().any(|op| op.action == op::RENEW)
}

impl Driver {
    pub fn new(
        poller: Poller,
        idle: Idle,
        service: Service,
        office: Option<Office>,
        scribe: mpsc::Sender<(u64, Record)>,
    ) -> Self {
        Self {
            poller,
            service,
            office,
            links: HashMap::default(),
            sessions: HashMap::default(),
            udp: None,
            heard_at: None,
            spinner: Spinner::default(),
            idle,
            datagram: Vec::new(),
            timer: None,
            scribe,
            durable: 0,
            is_writing: false,
            unwelcomed: Vec::new(),
            liaison: Liaison::default(),
        }
    }

    pub fn run(mut self, orders: &mpsc::Receiver<Order>) {
        let (mut events, mut room, mut look_at) = (Events::new(), [0; MAX_DATAGRAM], None);
        loop {
            self.keep_house();
            let now = self.heard_at.map(|heard_at| self.spin_for_datagrams(heard_at, &mut room));
            if self.heard_at.is_some() && now < look_at {
                continue;
            }
            let timeout = self.heard_at.map(|_| Duration::ZERO);
            self.poller.poll(&mut events, timeout).expect("a thread does not outlive a fork");
            look_at = now.filter(|_| events.is_empty()).map(|now| now + LOOK_EVERY);
            for event in &mut events {
                match event {
                    Event::Woken if !orders.try_iter().all(|order| self.obey(order)) => {
                        return self.leave();
                    }
                    event => self.on_event(event),
                }
                self.deliver();
            }
        }
    }

    /// Sets the service's timer, and has the journal catch up. A server that nobody uses writes nothing.
    #[inline]
    fn keep_house(&mut self) {
        let idle = if self.links.is_empty() { Idle::Sleep } else { self.idle };
        if std::mem::replace(&mut self.spinner.idle, idle) != idle {
            self.poller.set_idle(idle);
        }
        if self.office.as_ref().is_some_and(|office| office.is_due(&self.service)) {
            self.review();
        }
        if let Some(next) =
            self.service.next_time().filter(|&next| self.timer.is_none_or(|it| next < it))
        {
            self.timer = self.poller.set_timer(SERVICE, next).ok().map(|()| next);
        }
        if !self.is_writing && self.is_unsaved() {
            self.is_writing =
                self.scribe.send((self.service.revision, self.service.record())).is_ok();
        }
    }

    #[inline]
    fn is_unsaved(&self) -> bool {
        self.office.is_none()
            && (self.service.revision > self.durable.max(1) || !self.unwelcomed.is_empty())
    }

    #[cold]
    fn review(&mut self) {
        let Some(office) = &mut self.office else { return };
        office.check(&mut self.service, true);
        self.durable = office.review(&mut self.service);
        office.record().into_iter().for_each(|record| _ = self.scribe.send((0, record)));
        self.deliver();
        self.welcome();
    }

    /// Whether it may go on. If not, every link has been cut.
    #[inline]
    fn has_mandate(&mut self, is_precise: impl FnOnce() -> bool) -> bool {
        let Some(office) = &mut self.office else { return true };
        office.check(&mut self.service, is_precise()) || {
            self.deliver();
            false
        }
    }

    fn chart(&mut self) -> Option<Chart> {
        self.office.as_mut()?.chart(&self.service)
    }

    fn leave(self) {
        if self.is_unsaved() {
            let _ = self.scribe.send((self.service.revision, self.service.record()));
        }
    }

    /// False if it is to stop.
    fn obey(&mut self, order: Order) -> bool {
        match order {
            Order::Listen(address, done) => {
                let options = fabric::Options::new()
                    .max_message(64 << 10)
                    .any_name(true)
                    .checks_tenants(true);
                let listening = Domain::new()
                    .and_then(|domain| self.poller.listen(&domain, &address, &options));
                let _ = done.send(listening.map(|(_, address)| address).map_err(Error::from));
            }
            Order::Adopt(connection, info) => {
                self.poller.attach(*connection).into_iter().for_each(|it| self.greet(it, &info));
            }
            Order::Udp(socket) => self.udp = self.poller.watch(&socket, 0).ok().map(|()| socket),
            Order::Policy(policy) => self.service.set_policy(policy, Instant::now()),
            Order::View(view) => {
                self.office.iter_mut().for_each(|office| office.view = Some(view.clone()));
                self.review();
            }
            Order::Mandate(member, until) => {
                self.office.iter_mut().for_each(|it| it.extend(member, until))
            }
            Order::Written(_, outcome) if self.office.is_some() => {
                outcome.unwrap_or_else(|error| {
                    tracing::warn!("the cluster's epoch is not saved here: {error}")
                })
            }
            Order::Written(revision, outcome) => self.written(revision, outcome),
            Order::Stop => return false,
        }
        self.deliver();
        true
    }

    #[inline]
    fn on_event(&mut self, event: Event) {
        self.has_mandate(|| match &event {
            Event::Message { message, .. } => <[Op]>::ref_from_bytes(message).is_ok_and(renews),
            _ => true,
        });
        match event {
            Event::Message { connection, message } if self.liaison.is_on(connection) => {
                self.liaison.hear(&message, &mut self.service, &mut self.poller)
            }
            Event::Closed { connection, .. } if self.liaison.is_on(connection) => {
                self.service.lose_switch(Instant::now())
            }
            Event::Message { connection, message } => {
                let Some(&session) = self.sessions.get(&connection) else { return };
                let link =
                    self.links.get_mut(&session).expect("a session with a connection has a link");
                match <[Op]>::ref_from_bytes(&message) {
                    Ok(ops) if link.welcome.is_none() && self.service.is_reading(session) => {
                        link.has_spoken = true;
                        self.service.hear(session, IN_ORDER, ops, &Instant::now);
                    }
                    _ => self.poller.abort(connection),
                }
            }
            Event::Connected { connection, info, .. } => self.greet(connection, &info),
            Event::Ready { connection } => {
                self.service.answered.extend(self.sessions.get(&connection))
            }
            Event::Closed { connection, reason } => self.lose(connection, &reason),
            Event::Descriptor { readable: true, .. } => {
                _ = self.heard_at.get_or_insert_with(Instant::now)
            }
            Event::Timer { tag: SERVICE } => {
                self.timer = None;
                self.service.advance(Instant::now());
            }
            Event::Timer { tag: JOURNAL } => self.is_writing = false,
            _ => {}
        }
    }

    /// Takes the datagrams that have come, and gives the time. It stops spinning when none does.
    #[inline]
    fn spin_for_datagrams(&mut self, heard_at: Instant, room: &mut udp::Room) -> Instant {
        let count = (0..DATAGRAMS_AT_ONCE).map_while(|_| self.take_datagram(room)).count();
        let now = Instant::now();
        if count > 0 {
            self.heard_at = Some(now);
        } else if self.spinner.has_time(heard_at, now, false) {
            return self.spinner.give_way(now);
        } else {
            self.heard_at = None;
        }
        now
    }

    /// `None` if there is none.
    #[inline]
    fn take_datagram(&mut self, room: &mut udp::Room) -> Option<()> {
        let (datagram, from) = self.udp.as_ref()?.receive(room)?;
        if let Some(session) = datagram::session_of(datagram).map(id_of)
            && let Some(Link { datagrams: Some((channel, far)), welcome: None, .. }) =
                self.links.get_mut(&session)
            && let Some(ops) = channel.open(datagram)
        {
            *far = Some(from);
            let sequence = channel.sequence();
            if self.has_mandate(|| renews(ops)) {
                self.service.hear(session, sequence, ops, &Instant::now);
                self.deliver();
            }
        }
        Some(())
    }

    /// Sends the service's answers and notes, and lets go of the sessions that it has ended or cut.
    #[inline]
    fn deliver(&mut self) {
        self.liaison.speak(&mut self.service, &mut self.poller);
        while let Some(session) = self.service.cut.pop() {
            self.cut(session);
        }
        for index in 0..self.service.answered.len() {
            self.send_answers(self.service.answered[index]);
        }
        self.service.answered.clear();
        while let Some(session) = self.service.ended.pop() {
            if let Some(connection) = self.links.remove(&session).and_then(|link| link.connection) {
                self.sessions.remove(&connection);
                say_last(&mut self.poller, connection, &Answer::Ended);
            }
        }
    }

    /// What cannot be sent for want of a link is dropped, since the client asks again on its next.
    #[inline]
    fn send_answers(&mut self, session: u32) {
        let Some((answers, seen)) = self.service.answers(session) else { return };
        match (self.links.get_mut(&session), &self.udp) {
            (Some(Link { datagrams: Some((channel, Some(far))), .. }), Some(udp)) => {
                channel.seen_elsewhere = seen;
                for ops in answers.chunks(MAX_OPS) {
                    channel.seal(ops, &mut self.datagram);
                    udp.send_to(&self.datagram, far);
                }
            }
            (
                Some(&mut Link {
                    connection: Some(connection),
                    datagrams: None,
                    welcome: None,
                    ..
                }),
                _,
            ) => {
                let sent = answers
                    .chunks(MESSAGE_OPS)
                    .take_while(|ops| self.poller.send(connection, ops.as_bytes()).is_ok());
                let count: usize = sent.map(<[Op]>::len).sum();
                if count < answers.len() {
                    return drop(answers.drain(..count));
                }
            }
            _ => {}
        }
        answers.clear();
    }
}
