//! A worker's connections to doors, and their turns.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::Poller;
use slab::Slab;

use super::buffers::{Pool, Purse};
use super::doors::Ticket;
use super::seat::{Lobby, Seat};
use super::strangers::Stranger;
use super::stream::Stream;
use super::{Arrival, Protocol, nbd, nvme, vhost};
use crate::target::disks::{Disks, Owner, Task};
use crate::target::worker::{Barrier, CHECK_VISITORS, RETRY_VISITORS};
use crate::volume::{Job, Orphan};
use crate::wire::io::Outcome;
use crate::{Error, Result};

/// How often deadlines, exports and credentials are looked at.
pub(super) const CHECK_EVERY: Duration = Duration::from_secs(1);

/// How long a visitor waits for what other connections hold.
const RETRY_AFTER: Duration = Duration::from_millis(2);

/// Added to a visitor's tag for a descriptor that only gives it a turn. The tag 0 is the disks'.
const DOORBELL: u64 = 1 << 32;

pub(super) trait Visitor {
    /// Its socket has become readable.
    fn hear(&mut self);

    /// An error ends it.
    fn take_turn(&mut self, means: &mut Means) -> Result<Turn>;

    /// An error ends it. `is_short` says that others wait for buffers.
    fn check(&mut self, now: Instant, is_short: bool) -> Result<()>;

    /// Begins no more requests, and ends when the others are answered.
    fn leave(&mut self);

    /// Hangs up. It is kept until the disk is done with its memory, and gets no more turns.
    fn end(&mut self, poller: &mut Poller);

    fn presence(&self) -> Presence;

    fn lobby(&self) -> &Lobby;

    fn seat(&self) -> Option<&Seat>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Here,
    /// Its client has hung up, and has left requests that are yet to begin.
    Parting,
    /// It will begin no more.
    Gone,
}

/// When a visitor wants its next turn, unless something happens first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Idle,
    Again,
    /// It waits for something that tells nobody.
    Later,
    Done,
}

/// What a visitor needs of its worker.
pub(super) struct Means<'a> {
    pub poller: &'a mut Poller,
    /// Nobody else is served by its thread.
    pub is_alone: bool,
    disks: &'a mut Disks,
    index: usize,
    jobs: &'a mut Jobs,
}

#[derive(Default)]
struct Jobs {
    on_disk: usize,
    finished: Vec<(u32, Outcome)>,
}

impl Means<'_> {
    pub fn doorbell(&self) -> u64 {
        (self.index as u64 + 1) | DOORBELL
    }

    /// Gives the disk a job, which comes back from [`finished`](Self::finished) under `slot`.
    ///
    /// # Safety
    /// Until then, or until the visitor is dropped, the job's bytes stay mapped, and for a read
    /// may be overwritten.
    pub unsafe fn start(&mut self, seat: &Seat, job: Job, slot: usize) {
        let task = Task { owner: Owner::Visitor(self.index), tag: slot as u32, job, staged: None };
        self.jobs.on_disk += 1;
        // SAFETY: the caller vouches for the bytes, and is not dropped while this is counted.
        unsafe { self.disks.start(&seat.volume, task) };
    }

    pub fn finished(&mut self) -> Option<(usize, Outcome)> {
        self.jobs.finished.pop().map(|(slot, outcome)| (slot as usize, outcome))
    }
}

/// Its parts are dropped in order, so the volume is free before anybody is told.
struct Entry {
    visitor: Box<dyn Visitor>,
    stranger: Option<Stranger>,
    orphan: Option<Orphan>,
    presence: Presence,
    jobs: Jobs,
    is_listed: bool,
    has_ended: bool,
    barriers: Vec<Arc<Barrier>>,
    _ticket: Ticket,
}

impl Entry {
    fn end(&mut self, reason: Option<&Error>, poller: &mut Poller) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let Lobby { house, sign, peer, .. } = self.visitor.lobby();
        reason.inspect(|why| {
            house.strangers.warn(format_args!("{} dismissed {peer}: {why}", sign.protocol))
        });
        self.note(Presence::Gone);
        self.visitor.end(poller);
    }

    #[inline]
    fn note(&mut self, presence: Presence) {
        if self.presence == Presence::Gone
            || std::mem::replace(&mut self.presence, presence) == presence
        {
            return;
        }
        let may_change = presence == Presence::Parting || self.jobs.on_disk > 0;
        self.orphan = self.visitor.seat().filter(|_| may_change).map(|it| Orphan::new(&it.volume));
        self.orphan.take_if(|_| presence == Presence::Gone).into_iter().for_each(Orphan::let_land);
    }

    /// True if it waits for something that tells nobody.
    #[inline]
    fn take_turn(
        &mut self,
        index: usize,
        is_alone: bool,
        poller: &mut Poller,
        disks: &mut Disks,
    ) -> bool {
        let mut means = Means { poller, is_alone, disks, index, jobs: &mut self.jobs };
        let turn = if self.has_ended { Ok(Turn::Idle) } else { self.visitor.take_turn(&mut means) };
        self.stranger.take_if(|_| self.visitor.seat().is_some());
        match turn {
            Ok(Turn::Done) | Err(_) => self.end(turn.as_ref().err(), poller),
            _ => self.note(self.visitor.presence()),
        }
        self.is_listed = turn == Ok(Turn::Again);
        turn == Ok(Turn::Later)
    }
}

#[derive(Default)]
pub(in crate::target) struct Visitors {
    entries: Slab<Entry>,
    ready: Vec<usize>,
    /// Those that get a turn when a timer is due.
    late: BTreeSet<usize>,
    pool: Rc<Pool>,
    /// Whether any has waited for buffers since the last check.
    was_short: bool,
    /// Which timers are set.
    checks: bool,
    retries: bool,
}

impl Visitors {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn admit(&mut self, Arrival { knock, ticket }: Arrival, poller: &mut Poller) {
        let (index, lobby) = (self.entries.vacant_key(), Lobby::new(&knock));
        let (purse, tag) = (Purse::new(self.pool.clone(), knock.sign.clone()), index as u64 + 1);
        let (protocol, caller) = (knock.sign.protocol, knock.caller);
        let visitor = match protocol {
            Protocol::Nbd => {
                let server = nbd::Server::new(caller.owes_tls());
                Stream::open(caller, server, lobby, purse, poller, tag)
            }
            Protocol::Nvme => {
                let queue = nvme::Queue::new(caller.near.expect("it came by TCP"));
                Stream::open(caller, queue, lobby, purse, poller, tag)
            }
            Protocol::Vhost => vhost::Backend::open(caller, lobby, purse, poller, tag),
        };
        match visitor {
            Ok(visitor) => {
                let (jobs, barriers, is_listed, has_ended) = Default::default();
                self.entries.insert(Entry {
                    visitor,
                    stranger: knock.stranger,
                    orphan: None,
                    presence: Presence::Here,
                    jobs,
                    is_listed,
                    has_ended,
                    barriers,
                    _ticket: ticket,
                });
                self.with(index, |_| {});
                set_timer(&mut self.checks, poller, CHECK_VISITORS, CHECK_EVERY);
            }
            Err(error) => knock.house.refuse(&ticket.sign, &error),
        }
    }

    /// Does something to a visitor, if it is still here, and gives it a turn.
    #[inline]
    fn with(&mut self, index: usize, action: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(index) else { return };
        action(entry);
        if !std::mem::replace(&mut entry.is_listed, true) {
            self.ready.push(index);
        }
    }

    fn with_all(&mut self, mut action: impl FnMut(&mut Entry)) {
        let indices: Vec<_> = self.entries.iter().map(|(index, _)| index).collect();
        indices.into_iter().for_each(|index| self.with(index, &mut action));
    }

    #[inline]
    pub fn hear(&mut self, tag: u64, readable: bool) {
        let Some(index) = (tag & !DOORBELL).checked_sub(1) else { return };
        self.with(index as usize, |entry| {
            if readable && tag & DOORBELL == 0 {
                entry.visitor.hear();
            }
        });
    }

    pub fn back_from_disk(&mut self, index: usize, slot: u32, outcome: Outcome) {
        self.with(index, |Entry { jobs, .. }| {
            jobs.on_disk -= 1;
            jobs.finished.push((slot, outcome));
        });
    }

    pub fn take_turns(&mut self, has_queues: bool, poller: &mut Poller, disks: &mut Disks) {
        let is_alone = !has_queues && self.entries.len() == 1;
        self.ready.retain(|&index| {
            let entry = &mut self.entries[index];
            let (is_late, is_short) =
                (entry.take_turn(index, is_alone, poller, disks), self.pool.was_short.take());
            self.was_short |= is_short;
            if is_late || is_short {
                self.late.insert(index);
                set_timer(&mut self.retries, poller, RETRY_VISITORS, RETRY_AFTER);
            }
            let is_listed = entry.is_listed;
            if entry.has_ended && entry.jobs.on_disk == 0 {
                self.entries.remove(index);
            }
            is_listed
        });
    }

    pub fn retry(&mut self) {
        self.retries = false;
        std::mem::take(&mut self.late).into_iter().for_each(|index| self.with(index, |_| {}));
    }

    pub fn check(&mut self, poller: &mut Poller) {
        let (now, is_short) = (Instant::now(), std::mem::take(&mut self.was_short));
        self.with_all(|entry| {
            let visitor = &mut entry.visitor;
            let confirmed = visitor.seat().map_or(Ok(()), |seat| visitor.lobby().confirm(seat));
            if let Err(reason) = confirmed.and_then(|()| visitor.check(now, is_short)) {
                entry.end(Some(&reason), poller);
            }
        });
        self.checks = false;
        if self.pool.trim() || !self.is_empty() {
            set_timer(&mut self.checks, poller, CHECK_VISITORS, CHECK_EVERY);
        }
    }

    /// Holds a barrier while a visitor that has ended, or that a fence has shut out, could still
    /// change the barrier's volume.
    pub fn meet(&mut self, barrier: &Arc<Barrier>) {
        for (_, entry) in &mut self.entries {
            let volume = entry.visitor.seat().map(|seat| &seat.volume);
            let Some(volume) = volume.filter(|it| it.incarnation == barrier.volume) else {
                continue;
            };
            let barrier = barrier.clone();
            if entry.has_ended || entry.presence == Presence::Parting {
                entry.barriers.push(barrier);
            } else if entry.jobs.on_disk > 0
                && (entry.presence == Presence::Gone || !volume.fencing.admits(0))
            {
                volume.flights.after(move || drop(barrier));
            }
        }
    }

    pub fn leave(&mut self) {
        self.with_all(|entry| entry.visitor.leave());
    }

    pub fn cut(&mut self, reason: &Error, poller: &mut Poller) {
        self.with_all(|entry| entry.end(Some(reason), poller));
    }
}

fn set_timer(is_set: &mut bool, poller: &mut Poller, tag: u64, after: Duration) {
    if !std::mem::replace(is_set, true) {
        let _ = poller.set_timer(tag, Instant::now() + after);
    }
}
