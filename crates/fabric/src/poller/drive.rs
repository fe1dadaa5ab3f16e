//! How the program's calls drive the engine: waiting, writing, and keeping house on the way.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::connections::State;
use super::engine::Engine;
use super::idle::{Spinner, spin_for};
use super::watchdog::HOLD;
use crate::counters::table::Labels;
use crate::counters::{Counters, Kind};
use crate::session::{Glance, QUOTA, Session};
use crate::{ConnectionId, Error, Events};

/// How much work goes by between readings of the clock, in small operations on shm.
const ALLOWANCE: usize = 256;

/// What a system call counts as. A kibibyte moved counts as one.
const SYSTEM_CALL: usize = 16;

/// How often the kernel is asked about parked connections: by a poller that only sends or shares
/// its core, by one that is busy, and by one that is spinning anyway.
const CHECK_SENDING: Duration = Duration::from_micros(100);
const CHECK_BUSY: Duration = Duration::from_micros(25);
const CHECK_IDLE: Duration = Duration::from_micros(5);

/// The same, by a busy poller that has none.
const CHECK_QUIET: Duration = Duration::from_micros(500);

/// Looks at shared memory that take about a microsecond when there is nothing to do.
const HOT_TURNS: usize = 128;

/// A send this long after the last write is not part of a burst.
const PAUSE: Duration = Duration::from_micros(50);

/// A burst is written when it has come to this.
const BURST_BYTES: usize = 64 << 10;

/// This many messages with nothing sent between them are a stream.
const STREAM: usize = 16;

/// How long a reader that has caught up with a stream of millions a second leaves the ring alone.
const HEAD_START: Duration = Duration::from_micros(5);

#[cold]
fn of_this_thread() -> Counters {
    let name = rustix::thread::name().unwrap_or_default();
    Counters::new(Kind::Poller, Labels { name: &name.to_string_lossy(), ..Labels::default() })
}

impl Engine {
    /// Counts a call's work, and now and then does what a poll would have done. So a program
    /// that only sends still serves its peers, and is not taken to be away.
    #[inline]
    pub(super) fn spend(&mut self, work: usize) {
        self.inflow = 0;
        self.allowance = self.allowance.saturating_sub(work);
        if (self.allowance == 0 || self.watchdog.is_covered()) && self.keep_house(CHECK_SENDING) {
            self.connections.turn();
        }
    }

    /// True if it was time to look for news.
    #[inline(never)]
    fn keep_house(&mut self, every: Duration) -> bool {
        let now = Instant::now();
        self.allowance = ALLOWANCE;
        self.counters.get_or_insert_with(of_this_thread);
        // If the helper has covered, it has been seeing to everything until now.
        let is_time = !self.watchdog.is_covered() && now - self.kept_at >= every;
        if is_time {
            self.kept_at = now;
            if self.awaits_kernel() || now - self.checked_at >= CHECK_QUIET {
                self.check(Some(Duration::ZERO));
            }
        }
        if is_time || self.watchdog.is_covered() {
            self.expect_back(now);
        }
        is_time
    }

    #[inline]
    pub(super) fn expect_back(&mut self, now: Instant) {
        self.watchdog.expect_back_for(now, self.timers.next());
    }

    /// The open session with this id, having first looked for credit if it had none.
    #[inline]
    pub(super) fn session(&mut self, id: ConnectionId) -> Result<&mut Session, Error> {
        if !self.connections.get(id)?.session()?.has_credit() {
            self.connections.touch(id.index);
            self.step();
            self.spend(1);
        }
        self.connections.get(id)?.session()
    }

    /// Sends a small message on a connection that is in use, which is the hottest path of all.
    /// False if this is another case, and nothing was done.
    #[inline(always)]
    pub(super) fn send_small(&mut self, id: ConnectionId, bytes: &[u8]) -> bool {
        let Some(session) = self.connections.reuse(id) else { return false };
        let backlog_before = session.backlog();
        if !session.send_small(bytes, self.inflow > 0) {
            return false;
        }
        match session.backlog() {
            0 => _ = session.link.commit(),
            ..BURST_BYTES if backlog_before > 0 && session.link.is_remote() => {}
            _ => {
                self.push(id, backlog_before, bytes.len());
                return true;
            }
        }
        self.spend(1 + (bytes.len() >> 10));
        true
    }

    /// Gets what a call has queued on its way: at once after a pause, and with the rest of its
    /// burst otherwise.
    pub(super) fn push(&mut self, id: ConnectionId, backlog_before: usize, bytes: usize) {
        self.connections.touch(id.index);
        let entry = &mut self.connections.entries[id.index as usize];
        let State::Open(session) = &mut entry.state else { return };
        let mut work = 1 + (bytes >> 10);
        if session.backlog() == 0 || !session.link.is_remote() {
            session.flush();
        } else if backlog_before == 0 || session.backlog() >= BURST_BYTES {
            let in_burst = session.backlog() < BURST_BYTES
                && entry
                    .last_write
                    .is_some_and(|(poll, at)| poll == self.polls && at.elapsed() < PAUSE);
            if !in_burst && session.flush() {
                entry.last_write = Some((self.polls, Instant::now()));
                work += SYSTEM_CALL;
            }
        }
        if backlog_before == 0 && session.backlog() > 0 {
            self.watchdog.expect_within(Instant::now(), HOLD);
        }
        self.spend(work);
    }

    /// Ends a batch.
    pub(super) fn push_all(&mut self, work: usize) {
        if self.connections.flush() {
            self.watchdog.expect_within(Instant::now(), HOLD);
        }
        self.spend(work);
    }

    /// One turn of the active connections. True if any had work.
    #[inline]
    pub(super) fn step(&mut self) -> bool {
        if self.connections.active_sockets > 1 {
            self.check(Some(Duration::ZERO));
        }
        self.connections.turn()
    }

    #[inline]
    pub(super) fn poll(
        &mut self,
        events: &mut Events,
        timeout: Option<Duration>,
        spinner: &mut Spinner,
        asleep: &AtomicBool,
    ) {
        self.polls += 1;
        let (sockets, before) = (self.connections.active_sockets, events.len());
        let may_spin = sockets == 0 && timeout != Some(Duration::ZERO) && spinner.starts_hot();
        let turns =
            if may_spin { HOT_TURNS.div_ceil(self.connections.poll_cost.max(1)) } else { 1 };
        let mut work = 1;
        if sockets > 1 || self.has_events() || self.glance(events, turns) != Glance::Passed {
            let has_some = events.len() > before;
            self.take_turns(if has_some { 1 } else { turns });
            if !has_some && !self.has_events() {
                self.wait(timeout, spinner, asleep);
            }
            self.deliver(events);
            work += sockets * SYSTEM_CALL;
        }
        self.hits += u64::from(events.len() > before);
        self.allowance = self.allowance.saturating_sub(work + events.len() / 4);
        if self.allowance == 0 || self.watchdog.is_covered() {
            self.keep_house(CHECK_BUSY);
        }
    }

    /// Looks for small messages, up to `times` over.
    #[inline(always)]
    fn glance(&mut self, events: &mut Events, times: usize) -> Glance {
        // A reader on the heels of a stream takes each line from its writer while it is being
        // written. Both are several times faster if it lets the writer get ahead.
        if self.inflow > STREAM && times == HOT_TURNS && std::mem::take(&mut self.caught_up) {
            spin_for(HEAD_START);
        }
        let before = events.len();
        for time in 0..times {
            // When one has had to be waited for, looking for a second would only delay it.
            let found = self.connections.glance(events, if time == 0 { QUOTA } else { 1 });
            if found != Glance::Idle {
                self.inflow += events.len() - before;
                self.caught_up = events.len() - before < QUOTA && time < HOT_TURNS / 8;
                return found;
            }
        }
        Glance::Idle
    }

    /// Gives the active connections up to this many turns, until one has work.
    #[inline(never)]
    fn take_turns(&mut self, turns: usize) {
        let mut worked = self.step();
        for _ in 1..turns {
            if worked || self.has_events() {
                break;
            }
            worked = self.connections.turn();
        }
    }

    /// Serves, spins and sleeps until there is an event, the time is up, or a signal comes.
    #[inline(never)]
    fn wait(&mut self, timeout: Option<Duration>, spinner: &mut Spinner, asleep: &AtomicBool) {
        let mut now = Instant::now();
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        let (mut idle_since, mut woke_peer) = (now, self.connections.woke_a_peer());
        loop {
            let every = if spinner.crowded { CHECK_SENDING } else { CHECK_IDLE };
            if now - self.checked_at >= every || !self.connections.has_active() {
                self.check(Some(Duration::ZERO));
            }
            let worked = self.step();
            if worked || self.has_events() {
                spinner.learn(idle_since, now);
                (idle_since, woke_peer) = (now, self.connections.woke_a_peer());
            }
            if self.has_events() || deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            self.expect_back(now);
            if worked {
                now = Instant::now();
            } else if spinner.has_time(idle_since, now, woke_peer) {
                now = spinner.give_way(now);
            } else {
                spinner.note_sleep();
                let uninterrupted = self.sleep(now, deadline, asleep);
                now = self.checked_at;
                if !uninterrupted {
                    break;
                }
            }
        }
        if timeout != Some(Duration::ZERO) && !self.has_events() {
            spinner.learn(idle_since, now);
        }
        self.expect_back(now);
    }

    /// False if a signal came.
    fn sleep(&mut self, now: Instant, deadline: Option<Instant>, asleep: &AtomicBool) -> bool {
        self.connections.park(true);
        let until = if self.connections.has_active() {
            Some(now)
        } else {
            self.next_timer().into_iter().chain(deadline).min()
        };
        asleep.store(true, Ordering::SeqCst);
        let uninterrupted = self.check(until.map(|until| until.saturating_duration_since(now)));
        asleep.store(false, Ordering::SeqCst);
        // The helper ignores an alarm that rings during the sleep, so it may have to be set again.
        self.checked_at = Instant::now();
        self.expect_back(self.checked_at);
        uninterrupted
    }

    /// Does all that can be done without waiting, up to a point, and parks what it can. True if
    /// only a descriptor or a timer can bring more.
    pub(super) fn settle(&mut self) -> bool {
        self.check(Some(Duration::ZERO));
        if !self.connections.turn() {
            self.connections.park(true);
        }
        !self.connections.has_active()
    }
}
