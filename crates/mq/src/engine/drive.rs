//! How the program's calls drive the engine: looking, waiting, and keeping house on the way.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use farlane_fabric::parts::{Flag, HOLD, Reactor, Spinner, spin_for};

use super::{Engine, Nap, Phase};
use crate::link::Link;
use crate::{Counts, Error, Result};

/// How much work goes by between readings of the clock, in small messages.
const ALLOWANCE: usize = 256;

/// How often the kernel is asked about parked pipes: by a socket that is busy or shares its core,
/// and by one that is spinning anyway.
const CHECK_BUSY: Duration = Duration::from_micros(100);
const CHECK_IDLE: Duration = Duration::from_micros(5);

/// Looks at memory that take about two microseconds when there is nothing to do.
const HOT_LOOKS: usize = 256;

/// This many messages with nothing sent between them are a stream.
const STREAM: u64 = 16;

/// How long a reader that has caught up with a stream of millions a second leaves it alone.
const HEAD_START: Duration = Duration::from_micros(4);

/// A head start has paid if so many messages came in it. If not, so many waits do without.
const WORTHWHILE: u64 = 3;
const REST: u32 = 256;

/// What tells a fast stream from a conversation.
#[derive(Default)]
pub(super) struct Rhythm {
    /// The counts when the program was last seen to have sent.
    sent: u64,
    received: u64,
    /// The last wait was over almost at once.
    was_brief: bool,
    /// The count of messages received when a head start was last given, if the last wait gave one.
    gave_at: Option<u64>,
    /// How many more waits give none, because the last did not pay.
    rests: u32,
    /// The counts of those sent and received when a wait last went beyond its first looks.
    at_long_wait: (u64, u64),
}

/// The end of a call's patience. The clock is read only if the call has to wait.
pub(crate) enum Deadline {
    After(Option<Duration>),
    At(Option<Instant>),
}

impl Deadline {
    pub fn at(&mut self, now: Instant) -> Option<Instant> {
        let at = match *self {
            Self::After(timeout) => timeout.and_then(|timeout| now.checked_add(timeout)),
            Self::At(at) => at,
        };
        *self = Self::At(at);
        at
    }

    pub fn has_passed(&mut self) -> bool {
        let never = matches!(self, Self::After(None) | Self::At(None));
        self.is_immediate()
            || (!never && self.at(Instant::now()).is_some_and(|at| at <= Instant::now()))
    }

    fn is_immediate(&self) -> bool {
        matches!(self, Self::After(Some(Duration::ZERO)))
    }
}

/// What a waiting thread has besides the engine.
pub(crate) struct Waiting<'a> {
    pub deadline: Deadline,
    pub spinner: &'a mut Spinner,
    pub nap: &'a Nap,
}

/// An epoll set around the socket's own, for another event loop. Its bell rings when somebody else
/// has been quicker to find the news.
pub(crate) struct Outer {
    set: Reactor,
    bell: Flag,
    is_armed: bool,
}

impl Engine {
    /// Starts a call that sends or receives.
    #[inline(always)]
    pub fn enter(&mut self) -> Result<()> {
        if self.mailbox.has_letters() {
            self.read_letters();
        }
        if self.phase == Phase::Terminated { Err(Error::Terminated) } else { Ok(()) }
    }

    /// Whether there is nothing for that to do.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        !self.mailbox.has_letters() && !matches!(self.phase, Phase::Terminated)
    }

    /// Ends one. Now and then it does what a wait would have done, so a program that never waits
    /// still serves its peers, and is not taken to be away.
    #[inline(always)]
    pub fn leave(&mut self) {
        if self.pipes.pace.work >= ALLOWANCE || self.watchdog.is_covered() {
            self.keep_house();
        }
    }

    #[inline(never)]
    fn keep_house(&mut self) {
        self.dismiss();
        let now = Instant::now();
        // If the helper has covered, it has been seeing to everything until now.
        let is_time = !self.watchdog.is_covered() && now - self.checked_at >= CHECK_BUSY;
        if is_time {
            self.next_timer();
            self.check(Some(Duration::ZERO));
            self.look();
        }
        self.pipes.pace.work = 0;
        if std::mem::take(&mut self.pipes.pace.holds) {
            self.watchdog.expect_within(now, HOLD);
        } else if is_time || self.watchdog.is_covered() {
            self.watchdog.expect_back(now);
        }
    }

    /// Keeps house between two tries of one call. True if that has brought news.
    pub fn carry_on(&mut self) -> Result<bool> {
        self.has_news = false;
        self.pipes.pace.work += ALLOWANCE / 8;
        self.leave();
        self.enter().map(|()| self.has_news)
    }

    /// Ends a call that has changed something that the helper must see.
    pub fn leave_changed(&mut self) {
        self.pipes.pace.hold();
        self.leave();
    }

    /// Gives each active pipe a turn. True if any had work.
    #[inline]
    pub fn look(&mut self) -> bool {
        if self.pipes.fabric.as_ref().is_some_and(|fabric| fabric.is_active) {
            self.poll_fabric();
        }
        let (mut worked, mut position) = (false, 0);
        while let Some(&id) = self.pipes.active.get(position) {
            let pipe = &mut self.pipes[id];
            let is_quiet = match &mut pipe.link {
                Link::Stream(connection) => pipe.outbox.is_empty() && connection.is_quiet(),
                Link::Inproc(end) => !end.has_news(),
                Link::Down => true,
            };
            worked |= !is_quiet && self.turn(id);
            // A pipe that has ended has left its place to another.
            position += usize::from(is_quiet || self.pipes.active.get(position) == Some(&id));
        }
        self.pipes.looks[usize::from(worked)] += 1;
        worked
    }

    /// As `look`, having asked the kernel about the sockets that are in use.
    #[inline]
    pub fn look_afresh(&mut self) -> bool {
        match self.pipes.active_sockets {
            0 => {}
            // Asking a lone socket directly saves the system call that would ask epoll first.
            1 => self.pipes.expect_bytes(),
            _ => _ = self.check(Some(Duration::ZERO)),
        }
        self.look()
    }

    /// As `look_afresh`, for a send that has found no room. The peer's credit may be on a parked pipe.
    /// The send is always worth trying again, since it may now drop or put off its message.
    pub fn catch_up(&mut self) -> bool {
        if self.pipes.active.len() < self.pipes.len() && self.checked_at.elapsed() >= CHECK_IDLE {
            self.check(Some(Duration::ZERO));
        }
        self.look_afresh();
        true
    }

    /// Notes that a call that was not ready may be now.
    #[inline]
    pub(super) fn announce(&mut self) {
        self.has_news = true;
        if let Some(outer) = self.outer.as_mut().filter(|outer| outer.is_armed) {
            outer.is_armed = false;
            outer.bell.raise();
        }
    }

    /// Starts a wait for several sockets. True if this one has just woken a peer.
    pub fn begin_wait(&mut self) -> bool {
        self.pipes.pace.waits += 1;
        self.pipes.woke_a_peer()
    }

    /// Whether there has been news since this was last asked.
    #[inline]
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Serves, spins and sleeps until there is news.
    #[inline]
    pub fn wait(&mut self, waiting: &mut Waiting) -> Result<()> {
        self.has_news = false;
        self.pipes.pace.waits += 1;
        let polls_memory = self.pipes.active_sockets == 0 && self.pipes.fabric.is_none();
        if polls_memory && waiting.spinner.starts_hot() && !waiting.deadline.is_immediate() {
            self.give_head_start();
            for look in 0..HOT_LOOKS.checked_div(self.pipes.active.len()).unwrap_or(0) {
                if self.look() && self.has_news {
                    self.rhythm.was_brief = look < HOT_LOOKS / 16;
                    return Ok(());
                }
            }
        }
        self.rhythm.was_brief = false;
        self.look_afresh();
        if self.has_news { Ok(()) } else { self.wait_longer(waiting) }
    }

    /// A reader on the heels of a stream takes each line from its writer while it is being written.
    /// Both are several times faster if it lets the writer get ahead.
    #[inline]
    fn give_head_start(&mut self) {
        let (counts, rhythm) = (&self.pipes.counts, &mut self.rhythm);
        if rhythm.gave_at.take().is_some_and(|before| counts.received - before < WORTHWHILE) {
            rhythm.rests = REST;
        }
        rhythm.rests = rhythm.rests.saturating_sub(1);
        if counts.sent != rhythm.sent {
            (rhythm.sent, rhythm.received) = (counts.sent, counts.received);
        } else if counts.received - rhythm.received > STREAM
            && rhythm.was_brief
            && rhythm.rests == 0
            && self.pipes.has_caught_up
        {
            rhythm.gave_at = Some(counts.received);
            spin_for(HEAD_START);
        }
    }

    /// Whether the last long wait was followed by a stream in memory. Then the threads that took the
    /// core meanwhile were making it, and being woken ahead of them for each message would slow all.
    fn has_had_a_batch(&mut self) -> bool {
        let Counts { sent, received, .. } = self.pipes.counts;
        let before = std::mem::replace(&mut self.rhythm.at_long_wait, (sent, received));
        sent == before.0 && received - before.1 >= STREAM && self.pipes.active_sockets == 0
    }

    #[inline(never)]
    fn wait_longer(&mut self, Waiting { deadline, spinner, nap }: &mut Waiting) -> Result<()> {
        let mut now = Instant::now();
        let (is_immediate, deadline) = (deadline.is_immediate(), deadline.at(now));
        let (mut idle_since, woke_peer) = (now, self.pipes.woke_a_peer());
        if self.has_had_a_batch() && !woke_peer {
            spinner.forgive(now);
        }
        let outcome = loop {
            let every = if spinner.crowded && !is_immediate { CHECK_BUSY } else { CHECK_IDLE };
            if now - self.checked_at >= every || self.pipes.are_parked() {
                self.check(Some(Duration::ZERO));
                self.next_timer();
            }
            let worked = self.look_afresh();
            if self.has_news {
                break self.enter();
            } else if deadline.is_some_and(|deadline| now >= deadline) {
                break Err(Error::NotReady);
            }
            self.watchdog.expect_back(now);
            if worked {
                spinner.learn(idle_since, now);
                (idle_since, now) = (now, Instant::now());
            } else if spinner.has_time(idle_since, now, woke_peer) {
                now = spinner.give_way(now);
            } else {
                spinner.note_sleep();
                let is_interrupted = self.sleep(now, deadline, nap);
                now = self.checked_at;
                if is_interrupted {
                    break Err(Error::Interrupted);
                }
            }
        };
        if !is_immediate {
            spinner.learn(idle_since, now);
        }
        self.watchdog.expect_back(now);
        outcome
    }

    /// True if it is interruptible, and a signal was handled.
    fn sleep(&mut self, now: Instant, deadline: Option<Instant>, nap: &Nap) -> bool {
        let until = self.park(now).into_iter().chain(deadline).min();
        nap.begin();
        let timeout = until.map(|until| until.saturating_duration_since(now));
        let is_interrupted = self.options.interruptible && self.reactor.sleep(timeout).is_none();
        self.check(if self.options.interruptible { Some(Duration::ZERO) } else { timeout });
        self.checked_at = Instant::now();
        nap.end(&mut self.watchdog, self.checked_at);
        is_interrupted
    }

    /// Parks what it can, and says when there will be work that no descriptor tells of.
    pub fn park(&mut self, now: Instant) -> Option<Instant> {
        self.pipes.park(true);
        if self.pipes.are_parked() { self.next_timer() } else { Some(now) }
    }

    /// One round of all that there is to do, without waiting. Says when the next is needed, if no
    /// descriptor speaks first.
    pub fn serve(&mut self) -> Option<Instant> {
        let found = self.check(Some(Duration::ZERO));
        let worked = self.look();
        self.dismiss();
        self.go_on_closing();
        (self.pipes.pace.work, self.pipes.pace.holds) = (0, false);
        if worked || found != Some(0) { Some(self.checked_at) } else { self.park(self.checked_at) }
    }

    /// What another event loop waits on, after [`arm`](Self::arm).
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        if self.outer.is_none() {
            let (set, bell) = (Reactor::new()?, Flag::new()?);
            set.watch_level(self.reactor.as_fd())?;
            set.watch_level(bell.as_fd())?;
            // Whatever came before it was made is news too.
            let is_ready = self.pattern.can_receive(&mut self.pipes, &self.options)
                || self.pattern.can_send(&mut self.pipes, &self.options);
            self.outer = Some(Outer { set, bell, is_armed: true });
            if is_ready {
                self.announce();
            }
        }
        Ok(self.outer.as_ref().expect("it was just made").set.as_fd())
    }

    /// Catches up, and has the descriptor become readable at the next news. True if there was some
    /// on the way.
    pub fn arm(&mut self) -> bool {
        self.has_news = false;
        self.pipes.pace.waits += 1;
        self.check(Some(Duration::ZERO));
        self.look();
        let can_receive = self.pattern.can_receive(&mut self.pipes, &self.options);
        if let Some(outer) = &mut self.outer {
            if !std::mem::replace(&mut outer.is_armed, true) {
                outer.bell.lower();
            }
            // The program will not wait while it has a message to take.
            if !can_receive {
                self.pipes.park(true);
            }
            if !can_receive && !self.pipes.are_parked() {
                self.announce();
            }
        }
        self.has_news
    }
}
