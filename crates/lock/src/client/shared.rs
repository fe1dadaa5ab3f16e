//! How the program's threads and the client's own take turns with the engine.
//!
//! A caller does its own sending, and listens for its answer while it spins. The client's thread looks
//! in now and then while calls keep coming. It listens only while someone sleeps, or nobody calls.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farlane_fabric::parts::{self, Flag, Generation, Spinner, Timers, lock, spawn_quiet, timespec};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::engine::{Engine, clock};
use crate::error::During;
use crate::{Error, Result};

/// How often the thread looks in while calls keep coming.
const TICK: Duration = Duration::from_millis(20);

pub(super) struct Owner {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

struct Shared {
    state: Mutex<State>,
    bell: Flag,
}

struct State {
    engine: Engine,
    spinner: Spinner,
    /// Those of the sleepers that have one.
    deadlines: Timers<u64>,
    helper: Helper,
    was_called: bool,
    is_closed: bool,
}

/// What the client's thread is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Helper {
    Ticking,
    /// For whatever comes, until then.
    Listening(Duration),
    /// Its bell has been rung.
    Roused,
}

struct Unparker(thread::Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn this_thread() -> Waker {
    thread_local!(static WAKER: Waker = Arc::new(Unparker(thread::current())).into());
    WAKER.with(Waker::clone)
}

impl Owner {
    pub fn new(mut engine: Engine) -> Result<Self> {
        let events =
            engine.poller.descriptor()?.try_clone_to_owned().during("watch a connection")?;
        let alarm = time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)
            .during("make a timer")?;
        let (spinner, deadlines) = Default::default();
        let state = State {
            engine,
            spinner,
            deadlines,
            helper: Helper::Roused,
            was_called: false,
            is_closed: false,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), bell: Flag::new()? });
        let helped = shared.clone();
        let thread = spawn_quiet("farlane-lease", move || helped.help(&events, &alarm))
            .during("start a thread")?;
        Ok(Self { shared, thread: Some(thread), generation: Generation::current() })
    }

    #[inline]
    pub fn with<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        self.turn(|state| call(&mut state.engine))
    }

    #[inline]
    fn turn<T>(&self, call: impl FnOnce(&mut State) -> T) -> Result<T> {
        if !self.generation.is_current() {
            return Err(Error::Forked);
        }
        Ok(self.shared.locked(|state| {
            let result = call(state);
            state.was_called = true;
            if state.needs_helper() {
                state.helper = Helper::Roused;
                self.shared.bell.raise();
            }
            result
        }))
    }

    /// Spins and then sleeps until `check` has a result, which news of `transaction` may bring.
    #[inline]
    pub fn wait<T>(
        &self,
        transaction: u64,
        deadline: Option<Instant>,
        check: impl Fn(&mut Engine) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut start = None;
        loop {
            let (result, sleeps) = self.turn(|state| {
                // It may have come with an earlier answer.
                let early = (start.is_none() && state.engine.has_answer(transaction))
                    .then(|| check(&mut state.engine));
                let result = early.flatten().or_else(|| {
                    state.engine.listen(true);
                    check(&mut state.engine)
                });
                if result.is_some() {
                    start.into_iter().for_each(|start| state.spinner.learn(start, Instant::now()));
                    return (result, false);
                }
                let now = Instant::now();
                if deadline.is_some_and(|deadline| now >= deadline) {
                    return (Some(Err(Error::TimedOut)), false);
                }
                if state.spinner.has_time(*start.get_or_insert(now), now, true) {
                    state.spinner.give_way(now);
                    return (None, false);
                }
                state.spinner.note_sleep();
                state.put_to_sleep(transaction, deadline, &this_thread());
                (None, true)
            })?;
            match result {
                Some(result) => return result,
                None if sleeps => {
                    parts::shorten(None).map_or_else(thread::park, thread::park_timeout);
                    if parts::is_asked() {
                        return Err(Error::TimedOut);
                    }
                }
                None => {}
            }
        }
    }

    /// As [`wait`](Self::wait), for a task. `None` says that `waker` will be told.
    pub fn poll<T>(
        &self,
        transaction: u64,
        deadline: Option<Instant>,
        waker: &Waker,
        check: impl Fn(&mut Engine) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let outcome = self.turn(|state| {
            state.engine.listen(false);
            let is_late =
                || deadline.filter(|&it| it <= Instant::now()).map(|_| Err(Error::TimedOut));
            let result = check(&mut state.engine).or_else(is_late);
            if result.is_none() {
                state.put_to_sleep(transaction, deadline, waker);
            }
            result
        });
        outcome?.transpose()
    }
}

impl State {
    fn put_to_sleep(&mut self, transaction: u64, deadline: Option<Instant>, waker: &Waker) {
        let earlier = self.engine.sleepers.insert(transaction, waker.clone());
        self.engine.woken.extend(earlier.filter(|earlier| !earlier.will_wake(waker)));
        deadline.into_iter().for_each(|deadline| self.deadlines.set(transaction, deadline));
    }

    fn next_time(&self) -> Duration {
        let deadline =
            self.deadlines.next().map(|at| clock() + at.saturating_duration_since(Instant::now()));
        self.engine.next_time().min(deadline.unwrap_or(Duration::MAX))
    }

    /// Whether a call has left the thread waiting for the wrong things.
    #[inline]
    fn needs_helper(&mut self) -> bool {
        match (self.helper, self.engine.sleepers.is_empty()) {
            (Helper::Roused, _) | (Helper::Ticking, true) => false,
            (Helper::Ticking, false) | (Helper::Listening(_), true) => true,
            (Helper::Listening(until), false) => {
                self.next_time() < until || self.engine.poller.arm() != Ok(true)
            }
        }
    }

    /// The thread's turn. It gives when the next is due.
    fn serve(&mut self) -> Duration {
        self.engine.serve();
        let (engine, now) = (&mut self.engine, Instant::now());
        if engine.sleepers.is_empty() {
            self.deadlines = Timers::default();
        }
        while let Some(transaction) = self.deadlines.take_due(now) {
            engine.woken.extend(engine.sleepers.remove(&transaction));
        }
        let until = self.next_time();
        if std::mem::take(&mut self.was_called) && self.engine.sleepers.is_empty() {
            self.helper = Helper::Ticking;
            return until.min(clock() + TICK);
        }
        self.helper = Helper::Listening(until);
        if self.engine.poller.arm() == Ok(true) { until } else { Duration::ZERO }
    }
}

impl Shared {
    /// Wakes the sleepers that the call has news for, once the lock is free.
    #[inline]
    fn locked<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = call(&mut state);
        if !state.engine.woken.is_empty() {
            let woken = std::mem::take(&mut state.engine.woken);
            drop(state);
            woken.into_iter().for_each(Waker::wake);
        }
        result
    }

    fn help(&self, events: &OwnedFd, alarm: &OwnedFd) {
        loop {
            self.bell.lower();
            let turn = self.locked(|state| {
                let until = (!state.is_closed).then(|| state.serve())?;
                Some((until, state.engine.sockets(), state.helper != Helper::Ticking))
            });
            let Some((until, udp, listens)) = turn else { return };
            let it_value = timespec(until.saturating_sub(clock()).max(Duration::from_nanos(1)));
            let times = Itimerspec { it_value, it_interval: timespec(Duration::ZERO) };
            let _ = time::timerfd_settime(alarm, TimerfdTimerFlags::empty(), &times);

            let heard =
                udp.iter().map(|socket| socket.as_fd()).chain([events.as_fd()]).filter(|_| listens);
            let all = heard.chain([self.bell.as_fd(), alarm.as_fd()]);
            let _ = poll(
                &mut Vec::from_iter(all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN))),
                None,
            );
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("it is dropped once");
        // A forked child has no such thread, whose share keeps the engine from being dropped.
        if !self.generation.is_current() {
            return std::mem::forget(thread);
        }
        self.shared.locked(|state| {
            state.is_closed = true;
            state.engine.leave();
        });
        self.shared.bell.raise();
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
