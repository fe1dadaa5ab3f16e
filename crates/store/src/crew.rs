//! Threads that each own a poller and some state, and are told things by message.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(crate) use farlane_fabric::parts::Mailbox;
use farlane_fabric::{Events, Idle, Poller, Polls};
use nix::sys::signal::{SigSet, Signal};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::Serialize;

use crate::error::During;
use crate::{ErrorKind, Result};

/// How one polling thread has fared.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ThreadReport {
    /// The processor that it kept to, if any.
    pub cpu: Option<usize>,
    /// How often it found work.
    #[serde(flatten)]
    pub polls: Polls,
}

/// How a poller waits, which depends on whether a disk is about to answer.
///
/// Waking a core adds a fifth to what a fast disk takes to flush, and a request passes through two
/// pollers on its way back. So they spin for as long as such a disk would take.
pub(crate) struct Waiting {
    usual: Idle,
    current: Idle,
}

impl Waiting {
    const DISK: Duration = Duration::from_micros(500);

    pub fn new(poller: &mut Poller, usual: Idle) -> Self {
        poller.set_idle(usual);
        Self { usual, current: usual }
    }

    #[inline]
    pub fn update(&mut self, poller: &mut Poller, expects_disk: bool) {
        let expects = expects_disk && self.usual == Idle::Adaptive;
        self.set(poller, if expects { Idle::Expect(Self::DISK) } else { self.usual });
    }

    /// For a thread that has no queue, and so nothing to spin for.
    pub fn rest(&mut self, poller: &mut Poller) {
        self.set(poller, Idle::Sleep);
    }

    #[inline]
    fn set(&mut self, poller: &mut Poller, idle: Idle) {
        if std::mem::replace(&mut self.current, idle) != idle {
            poller.set_idle(idle);
        }
    }
}

/// What a thread works from. Its poller yields `Woken` when there are orders.
pub(crate) struct Desk<T> {
    pub poller: Poller,
    pub waiting: Waiting,
    pub orders: mpsc::Receiver<T>,
    pub mailbox: Mailbox<T>,
}

impl<T> Desk<T> {
    pub fn new() -> Result<Self> {
        Self::idling(Idle::default())
    }

    fn idling(idle: Idle) -> Result<Self> {
        let mut poller = Poller::new()?;
        let (mailbox, orders) = Mailbox::new(&poller);
        let waiting = Waiting::new(&mut poller, idle);
        Ok(Self { mailbox, poller, waiting, orders })
    }

    #[inline]
    pub fn poll(&mut self, events: &mut Events, timeout: Option<Duration>) {
        self.poller.poll(events, timeout).expect("a thread does not outlive a fork");
    }
}

/// The polling threads of a data path.
pub(crate) struct Crew<T> {
    pub mailboxes: Vec<Mailbox<T>>,
    threads: Vec<JoinHandle<Option<ThreadReport>>>,
}

impl<T: Send + 'static> Crew<T> {
    /// Starts a thread on each of `cpus`; or with none, one that roams for every two processors,
    /// up to four. If one fails to start, the others are given the `last` order.
    pub fn start(
        cpus: &[usize],
        idle: Idle,
        work: impl FnOnce(Desk<T>) -> Polls + Clone + Send + 'static,
        last: fn() -> T,
    ) -> Result<Self> {
        let roaming = thread::available_parallelism().map_or(1, |count| count.get() / 2);
        let places = match cpus {
            [] => vec![None; roaming.clamp(1, 4)],
            cpus => cpus.iter().copied().map(Some).collect(),
        };
        let mut crew = Self { mailboxes: Vec::new(), threads: Vec::new() };
        for cpu in places {
            if let Err(error) = crew.add(cpu, idle, work.clone()) {
                crew.mailboxes.iter().for_each(|mailbox| mailbox.post(last()));
                return Err(error);
            }
        }
        Ok(crew)
    }

    fn add(
        &mut self,
        cpu: Option<usize>,
        idle: Idle,
        work: impl FnOnce(Desk<T>) -> Polls + Send + 'static,
    ) -> Result<()> {
        let (tell, hear) = mpsc::channel();
        self.threads.push(spawn("farlane-io", move || {
            // A socket that is given a file's pages has no other way to keep from raising it.
            let _ = SigSet::from(Signal::SIGPIPE).thread_block();
            // The poller comes second, so that its own thread keeps to the same processor.
            let desk = cpu.map_or(Ok(()), pin).and_then(|()| Desk::idling(idle));
            let _ = tell.send(desk.as_ref().map(|desk| desk.mailbox.clone()).map_err(Clone::clone));
            Some(ThreadReport { cpu, polls: work(desk.ok()?) })
        })?);
        self.mailboxes.push(hear.recv().expect("the thread answers")?);
        Ok(())
    }

    /// Waits for the threads to end.
    pub fn join(self) -> Vec<ThreadReport> {
        self.threads.into_iter().filter_map(join).collect()
    }
}

pub(crate) fn spawn<R: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<JoinHandle<R>> {
    thread::Builder::new().name(name.into()).spawn(work).during("start a thread")
}

pub(crate) fn join<R>(thread: JoinHandle<R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        ErrorKind::Invalid.because(format_args!(
            "this process cannot run on processor {cpu}; `taskset -cp $$` lists those that it can"
        ))
    })
}

/// The first of the threads that have the least to do.
pub(crate) fn least_busy(loads: &[usize]) -> usize {
    (0..loads.len()).min_by_key(|&index| loads[index]).expect("a crew has a thread")
}
