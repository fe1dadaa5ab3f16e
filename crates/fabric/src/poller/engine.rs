//! A poller's state, which the program's thread and the helper take turns to drive.

use std::collections::{HashMap, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use slab::Slab;

use super::connections::{Connections, State};
use super::lobby::Lobby;
use super::timers::{Timer, Timers};
use super::watchdog::Watchdog;
use crate::counters::{Count, Counters};
use crate::limits::TICK;
use crate::setup::Listening;
use crate::sys::reactor::{Alarm, Flag, Reactor, Token};
use crate::{Event, Events, ListenerId};

pub(crate) struct Engine {
    pub(super) reactor: Arc<Reactor>,
    pub(super) connections: Connections,
    pub(super) listeners: Slab<(ListenerId, Listening)>,
    pub(super) lobby: Lobby,
    /// Whether it is told when a credential's file changes.
    pub(super) hears_of_credentials: bool,
    pub(super) timers: Timers<Timer>,
    pub(super) watchdog: Watchdog<Arc<Alarm>>,
    pub(super) waker: Arc<Flag>,

    /// The tags of the program's descriptors, and what has been seen of them since the last poll.
    pub(super) watched: HashMap<RawFd, u64>,
    pub(super) seen: HashMap<RawFd, EventFlags>,
    pub(super) notices: VecDeque<Event>,
    woken: bool,
    /// Raised by the helper when it takes events that the program is waiting for elsewhere.
    pub(super) armed: Option<Arc<Flag>>,

    /// How many polls there have been, and how many of them gave events.
    pub(super) polls: u64,
    pub(super) hits: u64,
    /// Where others read of those, once the program has used it.
    pub(super) counters: Option<Counters>,
    /// Small messages since the program last sent anything, and whether the last poll left none
    /// and hardly had to wait.
    pub(super) inflow: usize,
    pub(super) caught_up: bool,
    /// The work that may still be done before the clock is next read.
    pub(super) allowance: usize,
    /// When the kernel was last asked for news, and when that was last considered.
    pub(super) checked_at: Instant,
    pub(super) kept_at: Instant,
    swept_at: Instant,
    /// How long a connection stays active unused.
    pub(super) sweep_every: Duration,
    ticking: bool,
}

impl Engine {
    pub(super) fn new(reactor: Arc<Reactor>, alarm: Arc<Alarm>, waker: Arc<Flag>) -> Self {
        let now = Instant::now();
        Self {
            reactor,
            connections: Connections::default(),
            listeners: Slab::new(),
            lobby: Lobby::default(),
            hears_of_credentials: false,
            timers: Timers::default(),
            watchdog: Watchdog::new(alarm),
            waker,
            watched: HashMap::new(),
            seen: HashMap::new(),
            notices: VecDeque::new(),
            woken: false,
            armed: None,
            polls: 0,
            hits: 0,
            counters: None,
            inflow: 0,
            caught_up: false,
            allowance: 0,
            checked_at: now,
            kept_at: now,
            swept_at: now,
            sweep_every: super::idle::Idle::default().sweep_every(),
            ticking: false,
        }
    }

    /// Takes in what the kernel and the timers have to say, waiting up to `timeout` for it.
    /// False if a signal came.
    pub(super) fn check(&mut self, timeout: Option<Duration>) -> bool {
        if let Some(counters) = &self.counters {
            counters.set(Count::Hits, self.hits);
            counters.set(Count::Misses, self.connections.looks.saturating_sub(self.hits));
        }
        let mut room = [MaybeUninit::uninit(); _];
        let ready = self.reactor.wait(&mut room, timeout);
        let (now, uninterrupted) = (Instant::now(), ready.is_some());
        (self.checked_at, self.kept_at) = (now, now);
        if now - self.swept_at >= self.sweep_every {
            self.swept_at = now;
            self.connections.park(false);
        }
        for (token, events) in ready.into_iter().flatten() {
            self.dispatch(token.into(), events, now);
        }
        // Those that set themselves again do so for a later time than `now`.
        while let Some(timer) = self.timers.take_due(now) {
            self.fire(timer);
        }
        self.next_timer();
        uninterrupted
    }

    fn dispatch(&mut self, token: Token, events: EventFlags, now: Instant) {
        match token {
            Token::Connection(index) => {
                match self.connections.entries.get_mut(index as usize).map(|entry| &mut entry.state)
                {
                    Some(State::Open(session)) => {
                        session.link.signal(events);
                        self.connections.touch(index);
                    }
                    _ => self.resume_handshake(index),
                }
            }
            Token::Listener(index) => self.accept(index as usize, now),
            Token::Foreign(fd) => *self.seen.entry(fd).or_insert(EventFlags::empty()) |= events,
            Token::Credentials => self.connections.check_passes(),
            Token::Waker => self.woken |= self.waker.lower(),
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Program(tag) => self.notices.push_back(Event::Timer { tag }),
            Timer::Handshake(index) => self.resume_handshake(index),
            Timer::Accept(listener) => {
                if let Some(index) = self.find_listener(listener) {
                    self.accept(index, Instant::now() + Duration::from_nanos(1));
                }
            }
            Timer::Tick => {
                self.ticking = false;
                self.connections.stirred |= self.connections.tick();
            }
        }
    }

    /// When a timer is next due. Ticks run only while some connection has use for them, so a
    /// poller whose peers are all idle and on this host never wakes.
    pub(super) fn next_timer(&mut self) -> Option<Instant> {
        if self.connections.stirred && !self.ticking {
            (self.ticking, self.connections.stirred) = (true, false);
            self.timers.set(Timer::Tick, self.checked_at + TICK);
        }
        self.timers.next()
    }

    /// Whether the kernel could tell of anything more urgent than a newcomer or a death.
    pub(super) fn awaits_kernel(&mut self) -> bool {
        !self.watched.is_empty()
            || Arc::strong_count(&self.waker) > 1
            || !self.connections.are_polled()
    }

    #[inline]
    pub(super) fn has_events(&self) -> bool {
        self.connections.has_events() || self.has_notices()
    }

    #[inline]
    fn has_notices(&self) -> bool {
        self.woken || !self.notices.is_empty() || !self.seen.is_empty()
    }

    #[inline]
    pub(super) fn deliver(&mut self, events: &mut Events) {
        self.connections.deliver(events);
        if self.has_notices() {
            self.deliver_notices(events);
        }
    }

    #[cold]
    fn deliver_notices(&mut self, events: &mut Events) {
        events.0.append(&mut self.notices);
        for (fd, seen) in self.seen.drain() {
            let failed = seen.intersects(EventFlags::ERR | EventFlags::HUP);
            let readable = failed || seen.intersects(EventFlags::IN | EventFlags::RDHUP);
            let writable = failed || seen.contains(EventFlags::OUT);
            events.0.extend(self.watched.get(&fd).map(|&tag| Event::Descriptor {
                tag,
                readable,
                writable,
            }));
        }
        events.0.extend(std::mem::take(&mut self.woken).then_some(Event::Woken));
    }
}
