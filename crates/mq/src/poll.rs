//! Waiting for several sockets and descriptors at once.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::parts::{Held, Reactor, Spinner, timespec};
use nix::sys::signal::SigSet;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::engine::{Engine, Nap};
use crate::kind::Role;
use crate::socket::Core;
use crate::{Error, Result, Socket};

/// How often the kernel is asked, while there is memory to poll too.
const ASK_EVERY: Duration = Duration::from_micros(10);

bitflags::bitflags! {
    /// What a socket or a descriptor can do without waiting. The values are libzmq's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Ready: u16 {
        /// Receive, or read.
        const READ = 1;
        /// Send, or write.
        const WRITE = 2;
        /// A descriptor has failed or hung up. This is reported whether it is wanted or not.
        const ERROR = 4;
        /// A descriptor has urgent data.
        const URGENT = 8;
    }
}

const EVENTS: [(Ready, PollFlags); 3] =
    [(Ready::READ, PollFlags::IN), (Ready::WRITE, PollFlags::OUT), (Ready::URGENT, PollFlags::PRI)];

impl Ready {
    pub(crate) fn of(engine: &mut Engine, wanted: Self) -> Self {
        let (is_over, mut ready) = (engine.is_withdrawn(), Self::empty());
        let Engine { pattern, pipes, options, .. } = engine;
        ready.set(
            Self::READ,
            wanted.contains(Self::READ) && (pattern.can_receive(pipes, options) || is_over),
        );
        ready.set(Self::WRITE, wanted.contains(Self::WRITE) && pattern.can_send(pipes, options));
        ready
    }

    fn from_events(events: PollFlags) -> Self {
        let found =
            EVENTS.iter().filter(|(_, event)| events.contains(*event)).map(|(ready, _)| *ready);
        let has_failed = events.intersects(PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL);
        found.chain(has_failed.then_some(Self::ERROR)).collect()
    }

    fn to_events(self) -> PollFlags {
        EVENTS.iter().filter(|(ready, _)| self.contains(*ready)).map(|(_, event)| *event).collect()
    }
}

/// One thing to [`poll`], what is wanted of it, and what was found.
pub struct Item<'a> {
    source: Source<'a>,
    wanted: Ready,
    ready: Ready,
}

enum Source<'a> {
    Socket(&'a mut Core),
    Descriptor(BorrowedFd<'a>),
}

impl<'a> Item<'a> {
    /// A socket of any kind and any context.
    pub fn socket<R: Role>(socket: &'a mut Socket<R>, wanted: Ready) -> Self {
        Self { source: Source::Socket(&mut socket.core), wanted, ready: Ready::empty() }
    }

    /// Anything that the kernel can poll.
    pub fn descriptor(descriptor: BorrowedFd<'a>, wanted: Ready) -> Self {
        Self { source: Source::Descriptor(descriptor), wanted, ready: Ready::empty() }
    }

    /// What the last poll found.
    pub fn ready(&self) -> Ready {
        self.ready
    }
}

/// Waits until some item is ready, and says how many are. That is 0 if `timeout` ran out first.
///
/// A signal ends the wait if any of the sockets is [interruptible](crate::Options::interruptible), or
/// if there is no socket.
pub fn poll(items: &mut [Item], timeout: Option<Duration>) -> Result<usize> {
    poll_masked(items, timeout, None)
}

/// With a `mask`, the kernel is always asked, and signals are blocked as that says while it is.
pub(crate) fn poll_masked(
    items: &mut [Item],
    timeout: Option<Duration>,
    mask: Option<&SigSet>,
) -> Result<usize> {
    let (mut sockets, mut descriptors, mut spinner) = (Vec::new(), Vec::new(), None);
    for Item { source, wanted, ready } in items {
        *ready = Ready::empty();
        match source {
            Source::Descriptor(descriptor) => descriptors.push((*descriptor, *wanted, ready)),
            Source::Socket(core) => {
                let (engine, cell, own) = core.parts()?;
                spinner.get_or_insert(own);
                sockets.push(Polled { engine, nap: &cell.nap, wanted: *wanted, ready });
            }
        }
    }
    let reactors: Vec<Arc<Reactor>> = sockets.iter().map(|it| it.engine.reactor.clone()).collect();
    let own =
        reactors.iter().map(|reactor| PollFd::from_borrowed_fd(reactor.as_fd(), PollFlags::IN));
    let foreign =
        descriptors.iter().map(|(fd, wanted, _)| PollFd::from_borrowed_fd(*fd, wanted.to_events()));
    let mut round = Round { fds: own.chain(foreign).collect(), sockets, mask };
    let result = round.wait(timeout, spinner);
    for ((.., ready), fd) in descriptors.iter_mut().zip(&round.fds[round.sockets.len()..]) {
        **ready = Ready::from_events(fd.revents());
    }
    round.sockets.iter_mut().for_each(|socket| socket.engine.leave());
    result
}

struct Polled<'a> {
    engine: Held<'a, Engine>,
    nap: &'a Nap,
    wanted: Ready,
    ready: &'a mut Ready,
}

struct Round<'a> {
    sockets: Vec<Polled<'a>>,
    /// The sockets' epoll sets, and then the program's descriptors.
    fds: Vec<PollFd<'a>>,
    mask: Option<&'a SigSet>,
}

impl Round<'_> {
    fn wait(
        &mut self,
        timeout: Option<Duration>,
        mut spinner: Option<&mut Spinner>,
    ) -> Result<usize> {
        let has_foreign = self.fds.len() > self.sockets.len() || self.mask.is_some();
        if let (count @ 1.., false) = (self.count(true)?, has_foreign) {
            return Ok(count);
        }
        let (start, mut asked_at) = (Instant::now(), None);
        let (deadline, mut now) = (timeout.and_then(|timeout| start.checked_add(timeout)), start);
        let woke_peer =
            self.sockets.iter_mut().fold(false, |woke, it| woke | it.engine.begin_wait());
        loop {
            let asks_kernel = self.sockets.iter().any(|it| it.engine.pipes.active_sockets > 0);
            let is_late = deadline.is_some_and(|deadline| now >= deadline);
            if asks_kernel || is_late || asked_at.map_or(has_foreign, |at| now - at >= ASK_EVERY) {
                self.ask(Some(Duration::ZERO))?;
                asked_at = Some(now);
            }
            asked_at.get_or_insert(start);
            let count = self.count(false)?;
            if count > 0 || is_late {
                spinner
                    .filter(|_| timeout != Some(Duration::ZERO))
                    .into_iter()
                    .for_each(|it| it.learn(start, now));
                return Ok(count);
            }
            self.sockets.iter_mut().for_each(|it| it.engine.watchdog.expect_back(now));
            match &mut spinner {
                Some(spinner) if spinner.has_time(start, now, woke_peer) => {
                    now = spinner.give_way(now)
                }
                _ => {
                    spinner.iter_mut().for_each(|spinner| spinner.note_sleep());
                    self.sleep(now, deadline)?;
                    now = Instant::now();
                    asked_at = Some(now);
                }
            }
        }
    }

    /// How many items are ready. A socket is judged anew only at `first`, or if it has news.
    fn count(&mut self, first: bool) -> Result<usize> {
        for Polled { engine, wanted, ready, .. } in &mut self.sockets {
            engine.enter()?;
            if !first {
                engine.look();
            }
            if engine.take_news() || first {
                **ready = Ready::of(engine, *wanted);
            }
            // One that is busy must not hide what has come to another.
            if first && ready.is_empty() && engine.look() && engine.take_news() {
                **ready = Ready::of(engine, *wanted);
            }
            engine.pipes.pace.work += 1;
        }
        let foreign = self.fds[self.sockets.len()..].iter().filter(|fd| !fd.revents().is_empty());
        Ok(self.sockets.iter().filter(|it| !it.ready.is_empty()).count() + foreign.count())
    }

    fn sleep(&mut self, now: Instant, deadline: Option<Instant>) -> Result<()> {
        let until =
            self.sockets.iter_mut().filter_map(|it| it.engine.park(now)).chain(deadline).min();
        self.sockets.iter().for_each(|it| it.nap.begin());
        let asked = self.ask(until.map(|until| until.saturating_duration_since(now)));
        let now = Instant::now();
        self.sockets.iter_mut().for_each(|it| it.nap.end(&mut it.engine.watchdog, now));
        asked
    }

    /// Asks the kernel, and has the sockets take in what it or their timers have for them.
    fn ask(&mut self, timeout: Option<Duration>) -> Result<()> {
        let is_interruptible = |it: &Polled| it.engine.options.interruptible;
        match ppoll(&mut self.fds, timeout, self.mask) {
            Err(Errno::INTR)
                if self.sockets.is_empty() || self.sockets.iter().any(is_interruptible) =>
            {
                return Err(Error::Interrupted);
            }
            Ok(()) | Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::system("poll", errno)),
        }
        let now = Instant::now();
        for (Polled { engine, .. }, fd) in self.sockets.iter_mut().zip(&self.fds) {
            if !fd.revents().is_empty() || engine.next_timer().is_some_and(|at| at <= now) {
                engine.check(Some(Duration::ZERO));
            }
        }
        Ok(())
    }
}

/// The C library's is a point of cancellation, and rustix has none with a mask.
fn ppoll(
    fds: &mut [PollFd],
    timeout: Option<Duration>,
    mask: Option<&SigSet>,
) -> Result<(), Errno> {
    const KERNEL_MASK: usize = 8;
    let mut timeout = timeout.map(timespec);
    let timeout = timeout.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let mask = mask.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: each of the three is null, or a local or borrowed value with the kernel's layout.
    let count = unsafe {
        libc::syscall(libc::SYS_ppoll, fds.as_mut_ptr(), fds.len(), timeout, mask, KERNEL_MASK)
    };
    if count < 0 { Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())) } else { Ok(()) }
}

impl fmt::Debug for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Item").field("wanted", &self.wanted).field("ready", &self.ready).finish()
    }
}
