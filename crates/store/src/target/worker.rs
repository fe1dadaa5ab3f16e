//! A polling thread, which owns some queues and visitors, and serves them in turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_utils::sync::WaitGroup;
use farlane_fabric::{ConnectionId, Detached, Domain, Event, Events, Polls};

use super::Session;
use super::control::Notice;
use super::disks::{Disks, Owner, Task};
use super::door::{Arrival, Visitors};
use super::queue::{Means, Queue};
use crate::ErrorKind;
use crate::crew::{Desk, Mailbox};
use crate::limits::LINGER;
use crate::wire::control::Origin;
use crate::wire::io::Outcome;

/// Timers.
const BARRIER: u64 = 0;
const TRIM: u64 = 1;
const GIVE_UP: u64 = 2;
pub(super) const CHECK_VISITORS: u64 = 3;
pub(super) const RETRY_VISITORS: u64 = 4;

/// How long a queue keeps staging memory that it does not use.
const TRIM_AFTER: Duration = Duration::from_secs(1);

/// A connection's end is reported after its messages. These polls take in more than it can have.
const POLLS_TO_DRAIN: u32 = 64;

pub(super) enum Order {
    Adopt {
        worker: usize,
        session: Session,
        connection: Box<Detached>,
    },
    Admit(Box<Arrival>),
    Barrier(Arc<Barrier>),
    /// Drop this, between two jobs.
    Roll(WaitGroup),
    /// One of the volume's own threads has done a task.
    Finished(Task, Outcome),
    /// Finish what has begun, give every queue back, and end.
    Leave,
}

/// Holds a control request back until nothing of an old connection can land any more.
///
/// Each worker first takes in whatever has happened to its connections, and ends those that
/// `origin` supersedes. Each queue that has ended then holds the barrier until the disk is done with
/// it, and each that a newer token has shut out until the disk is done with its changes. The last hold to go lets the request through.
pub(super) struct Barrier {
    /// The incarnation of the volume that the request concerns.
    pub volume: u64,
    pub origin: Option<Origin>,
    pub control: Mailbox<Notice>,
    pub waiting: ConnectionId,
}

impl Drop for Barrier {
    fn drop(&mut self) {
        self.control.post(Notice::Settled(self.waiting));
    }
}

pub(super) struct Worker {
    desk: Desk<Order>,
    domain: Domain,
    control: Mailbox<Notice>,
    /// Its place in the crew, which it learns with its first queue.
    index: usize,
    queues: BTreeMap<ConnectionId, Queue>,
    /// The queues that have something to do.
    ready: Vec<ConnectionId>,
    visitors: Visitors,
    disks: Disks,
    /// Each with the polls that it still waits for, once the kernel has been asked for news.
    barriers: Vec<(Arc<Barrier>, Option<u32>)>,
    trims: bool,
    leaving: bool,
}

impl Worker {
    pub fn new(mut desk: Desk<Order>, domain: Domain, control: Mailbox<Notice>) -> Self {
        let disks = Disks::new(&mut desk);
        let (queues, ready, barriers) = Default::default();
        Self {
            desk,
            domain,
            control,
            index: 0,
            queues,
            ready,
            visitors: Visitors::default(),
            disks,
            barriers,
            trims: false,
            leaving: false,
        }
    }

    pub fn run(mut self) -> Polls {
        let mut events = Events::new();
        while !self.leaving || !self.is_empty() {
            let is_busy = !self.ready.is_empty()
                || self.visitors.is_busy()
                || !self.barriers.is_empty()
                || self.disks.is_behind();
            match self.is_empty() {
                true => self.desk.waiting.rest(&mut self.desk.poller),
                false => self.desk.waiting.update(&mut self.desk.poller, self.disks.is_busy()),
            }
            self.desk.poll(&mut events, is_busy.then_some(Duration::ZERO));
            let mut has_orders = false;
            for event in &mut events {
                has_orders |= matches!(event, Event::Woken);
                self.on_event(event);
            }
            while let Some(order) = has_orders.then(|| self.desk.orders.try_recv().ok()).flatten() {
                self.obey(order);
            }
            while let Some((task, outcome)) = self.disks.reap() {
                self.back_from_disk(task, outcome);
            }
            if !self.barriers.is_empty() {
                self.pass_barriers();
            }
            self.take_turns();
            if self.visitors.is_busy() {
                self.visitors.take_turns(
                    !self.queues.is_empty(),
                    &mut self.desk.poller,
                    &mut self.disks,
                );
            }
            self.disks.submit();
        }
        self.desk.poller.polls()
    }

    fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.visitors.is_empty()
    }

    #[inline]
    fn back_from_disk(&mut self, task: Task, outcome: Outcome) {
        match task.owner {
            Owner::Queue(id) => self.with_queue(id, |queue, _| queue.back_from_disk(task, outcome)),
            Owner::Visitor(index) => self.visitors.back_from_disk(index, task.tag, outcome),
        }
    }

    /// Does something to a queue, if it is still here, and gives it a turn.
    #[inline]
    fn with_queue(&mut self, id: ConnectionId, action: impl FnOnce(&mut Queue, &mut Means)) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        action(
            queue,
            &mut Means {
                poller: &mut self.desk.poller,
                disks: &mut self.disks,
                domain: &self.domain,
            },
        );
        if !std::mem::replace(&mut queue.is_listed, true) {
            self.ready.push(id);
        }
    }

    fn with_all(&mut self, mut action: impl FnMut(&mut Queue, &mut Means)) {
        let ids: Vec<_> = self.queues.keys().copied().collect();
        ids.into_iter().for_each(|id| self.with_queue(id, &mut action));
    }

    #[inline]
    fn on_event(&mut self, event: Event) {
        match event {
            Event::Message { connection, message } => {
                self.with_queue(connection, |queue, means| queue.receive(message, means));
            }
            Event::Completed(done) => {
                self.with_queue(done.connection, |queue, means| queue.transferred(done, means));
            }
            Event::Ready { connection } => self.with_queue(connection, |_, _| {}),
            Event::Closed { connection, reason } => {
                self.with_queue(connection, |queue, means| queue.lose(reason, means));
            }
            Event::Timer { tag: BARRIER } => {
                self.barriers
                    .iter_mut()
                    .for_each(|(_, left)| _ = left.get_or_insert(POLLS_TO_DRAIN));
            }
            Event::Timer { tag: TRIM } => {
                self.trims = false;
                self.with_all(|queue, _| queue.trim());
            }
            Event::Timer { tag: GIVE_UP } => {
                let reason = ErrorKind::Unreachable.because("the target cannot wait for it");
                self.with_all(|queue, means| queue.cut(&reason, means));
                self.visitors.cut(&reason, &mut self.desk.poller);
            }
            Event::Descriptor { tag, readable, .. } => self.visitors.hear(tag, readable),
            Event::Timer { tag: CHECK_VISITORS } => self.visitors.check(&mut self.desk.poller),
            Event::Timer { tag: RETRY_VISITORS } => self.visitors.retry(),
            _ => {}
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Adopt { worker, session, connection } => {
                self.index = worker;
                match self.desk.poller.attach(*connection) {
                    Ok(id) => {
                        _ = self.queues.insert(id, Queue::new(id, session, &mut self.desk.poller))
                    }
                    Err(_) => {
                        self.control.post(Notice::Returned { worker, session, connection: None })
                    }
                }
            }
            Order::Admit(arrival) => self.visitors.admit(*arrival, &mut self.desk.poller),
            Order::Roll(call) => drop(call),
            Order::Barrier(barrier) => {
                self.barriers.push((barrier, None));
                self.set_timer(BARRIER, Duration::ZERO);
            }
            Order::Finished(task, outcome) => {
                self.disks.on_threads -= 1;
                self.back_from_disk(task, outcome);
            }
            Order::Leave => {
                self.leaving = true;
                self.with_all(|queue, _| queue.leave());
                self.visitors.leave();
                self.set_timer(GIVE_UP, LINGER);
            }
        }
    }

    fn set_timer(&mut self, tag: u64, after: Duration) {
        let _ = self.desk.poller.set_timer(tag, Instant::now() + after);
    }

    #[cold]
    fn pass_barriers(&mut self) {
        let is_due = |(_, left): &mut (_, Option<u32>)| {
            *left = left.map(|left| left - 1);
            *left == Some(0)
        };
        for (barrier, _) in self.barriers.extract_if(.., is_due).collect::<Vec<_>>() {
            self.with_all(|queue, means| queue.meet(&barrier, means));
            self.visitors.meet(&barrier);
        }
    }

    #[inline]
    fn take_turns(&mut self) {
        let Self { desk, disks, domain, queues, control, .. } = self;
        let (mut means, mut stages) = (Means { poller: &mut desk.poller, disks, domain }, false);
        self.ready.retain(|id| {
            let queue = queues.get_mut(id).expect("only this removes a queue");
            queue.is_listed = queue.take_turn(&mut means);
            stages |= queue.has_staging();
            if !queue.is_finished() {
                return queue.is_listed;
            }
            let queue = queues.remove(id).expect("it was just found");
            queue.hand_back(means.poller, |session, connection| {
                control.post(Notice::Returned { worker: self.index, session, connection });
            });
            false
        });
        if stages && !std::mem::replace(&mut self.trims, true) {
            self.set_timer(TRIM, TRIM_AFTER);
        }
    }
}
