//! One socket's state, which the program's thread and the context's helper take turns to drive.
//!
//! `drive` has the waiting. A connection comes by `listen`, or by `dial` and perhaps a `tunnel`. It
//! passes through `greet` and `moving`, is served by `transfer`, and ends in `parting`.

mod dial;
mod drive;
mod greet;
mod inproc;
mod listen;
mod moving;
mod parting;
mod transfer;
mod tunnel;
mod watchdog;

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use drive::{Deadline, Waiting};
use farlane_fabric::parts::{Reactor, Timers};
use rustix::event::epoll::EventFlags;
use slab::Slab;
pub(crate) use watchdog::Nap;
use watchdog::{Bell, Watchdog};

use crate::context::Shared;
use crate::limits::{LEAST_HEADWAY, TRIM_AFTER};
use crate::link::{Carrier, Fabric, Link, News};
use crate::mailbox::{Letter, Mailbox};
use crate::monitor::Observer;
use crate::pattern::Pattern;
use crate::pipe::{Marks, PipeId, Pipes};
use crate::{Event, Happened, Kind, Options, Result};

/// How long a pipe is polled after its last use.
const SWEEP: Duration = Duration::from_millis(1);

pub(crate) struct Engine {
    pub pattern: Pattern,
    pub pipes: Pipes,
    pub options: Arc<Options>,
    pub mailbox: Arc<Mailbox>,
    pub watchdog: Watchdog,
    /// A call that was not ready may be now.
    has_news: bool,
    pub phase: Phase,
    pub observer: Option<Observer>,
    pub outer: Option<drive::Outer>,

    context: Arc<Shared>,
    pub reactor: Arc<Reactor>,
    timers: Timers<Timer>,
    listeners: Slab<listen::Listener>,
    dials: HashMap<PipeId, dial::Dial>,
    /// The pipes that wait for a second connection, by the secret that it will show.
    joins: HashMap<[u8; 16], PipeId>,
    /// What is read goes here first.
    scratch: Vec<u8>,

    rhythm: drive::Rhythm,
    checked_at: Instant,
    swept_at: Instant,
    is_trimming: bool,
    /// It is closing, and all its pipes have been told to leave.
    has_let_go: bool,
    /// The pipe that all others were last seen to wait for, and how far it had got.
    favoured: Option<(PipeId, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Open,
    /// It asks its peers to send no more.
    Withdrawing,
    /// The context has been shut down.
    Terminated,
    /// The program has dropped it, and it sends what is left until then.
    Closing(Option<Instant>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    /// The pipe's stage has had its time, or its next attempt to connect is due.
    Stage(PipeId),
    Heart(PipeId),
    /// A pipe that is leaving has had its time, or is to see whether it has finished.
    Linger(PipeId),
    Leaving(PipeId),
    /// The backlog of a socket that is closing has had its time.
    Backlog,
    /// The listener had to leave peers waiting.
    Accept(usize),
    Headway,
    Trim,
}

/// Whom a descriptor's events are for. Places are reused, so an event may be spurious.
#[derive(Clone, Copy)]
enum Token {
    Mailbox,
    Fabric,
    Listener(usize),
    Control(u32),
    Ring(u32),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Mailbox => 0,
            Token::Fabric => 1 << 32,
            Token::Listener(index) => 2 << 32 | index as Self,
            Token::Control(index) => 3 << 32 | Self::from(index),
            Token::Ring(index) => 4 << 32 | Self::from(index),
        }
    }
}

impl From<u64> for Token {
    fn from(data: u64) -> Self {
        match (data >> 32, data as u32) {
            (0, _) => Self::Mailbox,
            (1, _) => Self::Fabric,
            (2, index) => Self::Listener(index as usize),
            (3, index) => Self::Control(index),
            (_, index) => Self::Ring(index),
        }
    }
}

impl Engine {
    pub fn new(kind: Kind, context: Arc<Shared>, slot: usize) -> Result<Self> {
        let (reactor, mailbox) = (Arc::new(Reactor::new()?), Arc::new(Mailbox::new()?));
        reactor.watch(mailbox.as_fd(), Token::Mailbox, EventFlags::IN)?;
        let (mut options, mut pipes, now) = (Options::default(), Pipes::default(), Instant::now());
        if matches!(kind, Kind::Sub | Kind::XSub) {
            // Subscriptions are not worth waiting for.
            options.linger = Some(Duration::ZERO);
        }
        pipes.marks = Marks::new(kind, &options);
        pipes.show_socket(kind);
        Ok(Self {
            pattern: Pattern::new(kind),
            pipes,
            options: Arc::new(options),
            mailbox,
            watchdog: Watchdog::new(Bell::new(context.clone(), reactor.clone(), slot)?),
            has_news: false,
            phase: Phase::Open,
            observer: None,
            outer: None,
            context,
            reactor,
            timers: Timers::default(),
            listeners: Slab::new(),
            dials: HashMap::new(),
            joins: HashMap::new(),
            scratch: Vec::new(),
            rhythm: drive::Rhythm::default(),
            checked_at: now,
            swept_at: now,
            is_trimming: false,
            has_let_go: false,
            favoured: None,
        })
    }

    pub fn configure(&mut self, options: Options) -> Result<()> {
        options.check()?;
        let (old, new) = (self.pipes.marks, Marks::new(self.pattern.kind, &options));
        (self.options, self.pipes.marks) = (Arc::new(options), new);
        for id in if old == new { Vec::new() } else { self.pipes.ids() } {
            let pipe = &mut self.pipes[id];
            if old.receive != new.receive {
                pipe.receiving.remark(new.receive, !matches!(pipe.link, Link::Inproc(_)));
                self.pipes.replenish(id);
            }
            self.note_room(id);
        }
        self.pipes.relieve();
        Ok(())
    }

    /// Takes in what the kernel and the timers have to say, waiting up to `timeout` for it. Says how
    /// many things that was, or `None` if a signal came.
    pub fn check(&mut self, timeout: Option<Duration>) -> Option<usize> {
        let mut room = [MaybeUninit::uninit(); _];
        let ready = self.reactor.wait(&mut room, timeout);
        let (now, mut count) = (Instant::now(), ready.as_ref().map(|_| 0));
        self.checked_at = now;
        if now - self.swept_at >= SWEEP {
            self.swept_at = now;
            self.pipes.park(false);
        }
        for (token, events) in ready.into_iter().flatten() {
            self.dispatch(token.into(), events);
            count = count.map(|count| count + 1);
        }
        // Those that set themselves again do so for a later time than `now`.
        while let Some(timer) = self.timers.take_due(now) {
            self.fire(timer);
        }
        count
    }

    fn dispatch(&mut self, token: Token, events: EventFlags) {
        match token {
            Token::Mailbox => self.read_letters(),
            Token::Fabric => {
                self.pipes.fabric.iter_mut().for_each(|fabric| fabric.is_active = true)
            }
            Token::Listener(index) => self.accept(index),
            Token::Control(index) | Token::Ring(index) => {
                let Some(id) = self.pipes.at(index) else { return };
                let Link::Stream(connection) = &mut self.pipes[id].link else { return };
                match (token, &mut connection.control.carrier) {
                    (Token::Ring(_), _) => _ = connection.ring().map(|shm| shm.ring.signal(events)),
                    (_, Carrier::Kernel(socket)) => {
                        socket.signal(events);
                        connection.note_control_news();
                    }
                    _ => {}
                }
                self.pipes.touch(id);
            }
        }
    }

    #[cold]
    pub fn read_letters(&mut self) {
        for letter in self.mailbox.collect() {
            match letter {
                Letter::Wake(id) if self.pipes.get(id).is_some() => {
                    self.pipes.touch(id);
                    self.turn(id);
                }
                Letter::Wake(_) => {}
                Letter::Caller(caller) => self.admit_caller(caller),
                Letter::Resolved(id, addresses) => self.resolved(id, &addresses),
                Letter::Terminate if self.is_closing() => {}
                Letter::Terminate => {
                    self.phase = Phase::Terminated;
                    self.announce();
                }
            }
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Stage(id) => self.time_out(id),
            Timer::Heart(id) => self.beat(id),
            Timer::Linger(id) => self.remove(id),
            Timer::Leaving(id) => self.try_to_leave(id),
            Timer::Backlog => self.pattern.abandon_backlog(&mut self.pipes),
            Timer::Accept(index) => self.accept(index),
            Timer::Headway => self.check_headway(),
            Timer::Trim => {
                self.is_trimming = false;
                self.pipes.stirred = self.pipes.trim();
                self.pattern.trim();
                if !self.pipes.stirred {
                    self.scratch = Vec::new();
                }
            }
        }
    }

    /// When a timer is next due. Trimming runs only while something is in use, so an idle socket
    /// never wakes.
    pub fn next_timer(&mut self) -> Option<Instant> {
        if self.pipes.stirred && !std::mem::replace(&mut self.is_trimming, true) {
            self.set_timer(Timer::Trim, TRIM_AFTER);
        }
        if self.favoured.is_none() && self.pipes.favoured().is_some() {
            self.favoured = self.pipes.favoured();
            self.set_timer(Timer::Headway, LEAST_HEADWAY.1);
        }
        self.timers.next()
    }

    /// One that is too far off to reckon never fires.
    fn set_timer(&mut self, timer: Timer, after: impl Into<Option<Duration>>) {
        match after.into().and_then(|after| Instant::now().checked_add(after)) {
            Some(at) => self.timers.set(timer, at),
            None => self.timers.cancel(timer),
        }
    }

    fn fabric(&mut self) -> Result<&mut Fabric> {
        if self.pipes.fabric.is_none() {
            let mut fabric = Box::new(Fabric::new()?);
            self.reactor.watch(fabric.descriptor()?, Token::Fabric, EventFlags::IN)?;
            self.pipes.fabric = Some(fabric);
        }
        Ok(self.pipes.fabric.as_mut().expect("it was just made"))
    }

    #[inline(never)]
    fn poll_fabric(&mut self) {
        self.pipes.fabric.iter_mut().for_each(|fabric| fabric.poll());
        while let Some(news) = self.pipes.fabric.as_mut().and_then(|fabric| fabric.next()) {
            match news {
                News::Accepted(listener, line, info) => self.accept_far(listener, line, &info),
                News::Connected(id, line, info) => self.far_is_up(id, line, &info),
                News::Ended(id, line, failure) if !self.pipes[id].link.is_open() => {
                    self.far_has_failed(id, line, failure);
                }
                News::Stirred(id) | News::Ended(id, ..) => {
                    self.pipes[id].connection().note_control_news();
                    self.pipes.touch(id);
                }
            }
        }
    }

    fn note_room(&mut self, id: PipeId) {
        self.pattern.note_room(id, &mut self.pipes);
        self.announce();
    }

    fn tell(&mut self, endpoint: &Arc<str>, descriptor: Option<RawFd>, what: Happened) {
        let event = Event { endpoint: endpoint.clone(), descriptor, what };
        tracing::debug!("{} {event}", self.pattern.kind);
        if let Some(observer) = &mut self.observer {
            observer(event);
        }
    }

    fn tell_of(&mut self, id: PipeId, what: Happened) {
        let pipe = &self.pipes[id];
        let descriptor = if let Link::Stream(it) = &pipe.link { it.descriptor() } else { None };
        self.tell(&pipe.endpoint.clone(), descriptor, what);
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing(_))
    }
}
