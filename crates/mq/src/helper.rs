//! The thread that drives a context's sockets while their programs stay away.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use farlane_fabric::parts::{Alarm, HOLD, Reactor, Timers, lock};
use rustix::event::epoll::EventFlags;

use crate::Result;
use crate::context::Shared;

/// The alarm's token. A socket's is its slot.
const ALARM: u64 = u64::MAX;

/// How often the pause doubles between looks at a socket that the program has hold of.
const DOUBLINGS: u32 = 6;

pub(crate) struct Helper {
    /// It has the epoll set of each socket that is covered.
    pub reactor: Reactor,
    alarm: Alarm,
    agenda: Mutex<Agenda>,
    /// It is to end once the last socket has.
    is_stopping: AtomicBool,
}

#[derive(Default)]
struct Agenda {
    /// When each socket is next to be seen to.
    times: Timers<usize>,
    rings_at: Option<Instant>,
}

impl Helper {
    pub fn new() -> Result<Self> {
        let (reactor, alarm) = (Reactor::new()?, Alarm::new()?);
        reactor.watch(alarm.as_fd(), ALARM, EventFlags::IN)?;
        Ok(Self { reactor, alarm, agenda: Mutex::default(), is_stopping: AtomicBool::new(false) })
    }

    /// Sets when a socket is next seen to, in place of any earlier time.
    pub fn schedule(&self, slot: usize, at: Option<Instant>) {
        let mut agenda = lock(&self.agenda);
        match at {
            Some(at) => agenda.times.set(slot, at),
            None => agenda.times.cancel(slot),
        }
        self.wind(&mut agenda);
    }

    fn wind(&self, agenda: &mut Agenda) {
        if let Some(next) = agenda.times.next().filter(|&next| Some(next) != agenda.rings_at) {
            agenda.rings_at = Some(next);
            self.alarm
                .set(next.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
        }
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        self.schedule(usize::MAX, Some(Instant::now()));
    }

    pub fn run(&self, context: &Shared) {
        let (mut room, mut slots) = ([MaybeUninit::uninit(); _], Vec::new());
        while !(self.is_stopping.load(Ordering::SeqCst) && lock(&context.sockets).is_empty()) {
            // Those that have more to do at once stay in the list, and take turns with the others.
            let timeout = (!slots.is_empty()).then_some(Duration::ZERO);
            for (token, _) in self.reactor.wait(&mut room, timeout).into_iter().flatten() {
                match token {
                    ALARM => self.take_due(&mut slots),
                    slot => slots.push(slot as usize),
                }
            }
            slots.sort_unstable();
            slots.dedup();
            slots.retain(|&slot| self.cover(context, slot));
        }
    }

    fn take_due(&self, slots: &mut Vec<usize>) {
        let (mut agenda, now) = (lock(&self.agenda), Instant::now());
        slots.extend(std::iter::from_fn(|| agenda.times.take_due(now)));
        agenda.rings_at = None;
        self.wind(&mut agenda);
    }

    /// Gives a socket one round, unless its program is back. True if it needs another at once.
    fn cover(&self, context: &Shared, slot: usize) -> bool {
        let Some(cell) = lock(&context.sockets).get(slot).cloned() else { return false };
        if cell.nap.visit() {
            return false;
        }
        let Some(mut turn) = cell.engine.borrow() else {
            // The program is inside a call, and may leave it without setting a new time. If it stays
            // there it is waiting for a core, and looking in often would only take that from others.
            let misses = cell.misses.fetch_add(1, Ordering::Relaxed).min(DOUBLINGS);
            self.schedule(slot, Some(Instant::now() + HOLD * (1 << misses)));
            return false;
        };
        cell.misses.store(0, Ordering::Relaxed);
        let engine = &mut *turn.value;
        if let Some(time) = engine.watchdog.due_after(Instant::now()) {
            self.schedule(slot, Some(time));
            return false;
        }
        engine.watchdog.cover();
        let next = engine.serve();
        if engine.has_closed() {
            drop(turn);
            context.remove(&cell);
            return false;
        }
        let is_now = next.is_some_and(|next| next <= Instant::now());
        if !is_now {
            self.schedule(slot, next);
        }
        is_now
    }
}
