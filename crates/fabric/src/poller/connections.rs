//! A poller's connections, and which of them need looking at.
//!
//! An *active* connection is polled on every turn. A quiet one is *parked*: it costs nothing
//! until its descriptor speaks, so a thousand idle connections do not slow a busy one.

use std::time::Instant;

use rustix::event::epoll::EventFlags;
use slab::Slab;

use crate::session::{Glance, Mailbox, Session};
use crate::setup::Task;
use crate::{ConnectionId, Error, Event, Events, ListenerId, Result};

#[repr(u8)]
pub(super) enum State {
    Handshake {
        task: Task,
        listener: Option<ListenerId>,
    },
    Open(Box<Session>),
    /// Events are left, and after them `Closed` with this reason.
    Ended(Box<Mailbox>, Error),
}

pub(super) struct Entry {
    pub id: ConnectionId,
    pub state: State,
    /// The program is told nothing until something arrives.
    pub hidden: bool,
    pub paused: bool,
    /// Which poll came before the last write to a socket, and when that write was.
    pub last_write: Option<(u64, Instant)>,
    active: bool,
    /// Used since the last sweep.
    used: bool,
    listed: bool,
}

impl Entry {
    pub fn new(id: ConnectionId, state: State) -> Self {
        let (hidden, paused, last_write) = (false, false, None);
        Self { id, state, hidden, paused, last_write, active: false, used: false, listed: false }
    }

    #[inline]
    pub fn session(&mut self) -> Result<&mut Session> {
        match &mut self.state {
            State::Open(session) => Ok(session),
            State::Ended(_, reason) => Err(reason.clone()),
            State::Handshake { .. } => {
                Err(Error::invalid("the connection is not open yet; poll until it is"))
            }
        }
    }

    #[inline]
    fn has_events(&mut self) -> bool {
        let (mailbox, ended) = match &self.state {
            State::Open(session) => (&session.mailbox, false),
            State::Ended(mailbox, _) => (&**mailbox, true),
            State::Handshake { .. } => return false,
        };
        self.hidden &= !mailbox.has_arrivals();
        !self.hidden
            && (!mailbox.news.is_empty() || (!self.paused && (ended || mailbox.has_arrivals())))
    }
}

#[derive(Default)]
pub(super) struct Connections {
    pub entries: Slab<Entry>,
    active: Vec<u32>,
    /// How many of the active ones learn of arrivals only from the kernel.
    pub active_sockets: usize,
    /// What a look at them all costs.
    pub poll_cost: usize,
    /// Those with events for the program.
    unread: Vec<u32>,
    /// How many have ended and still have events.
    pub uncollected: usize,
    /// Whether any was used since the last tick.
    pub stirred: bool,
    /// How many glances and turns there have been.
    pub looks: u64,
}

impl Connections {
    #[inline]
    pub fn get(&mut self, id: ConnectionId) -> Result<&mut Entry> {
        match self.entries.get_mut(id.index as usize) {
            Some(entry) if entry.id == id => Ok(entry),
            _ => Err(Error::Closed),
        }
    }

    /// The session with this id if it is active, which is thereby used.
    #[inline]
    pub fn reuse(&mut self, id: ConnectionId) -> Option<&mut Session> {
        match self.entries.get_mut(id.index as usize)? {
            Entry { id: found, state: State::Open(session), active: true, used, .. }
                if *found == id =>
            {
                (*used, self.stirred) = (true, true);
                Some(session)
            }
            _ => None,
        }
    }

    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether a turn finds all that comes on any of them. Other lanes than shm have words on a socket.
    pub fn are_polled(&mut self) -> bool {
        self.active.len() == self.entries.len() && !self.any_active(|it| it.link.shm().is_none())
    }

    pub fn has_events(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Notes that an entry was used, and may have events.
    #[inline]
    pub fn touch(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        (entry.used, self.stirred) = (true, true);
        if !entry.active
            && let State::Open(session) = &mut entry.state
        {
            entry.active = true;
            session.link.unpark();
            self.active_sockets += usize::from(session.link.is_socket());
            self.poll_cost += session.link.poll_cost();
            self.active.push(index);
        }
        self.list(index);
    }

    #[inline]
    pub fn list(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        if !entry.listed && entry.has_events() {
            entry.listed = true;
            self.unread.push(index);
        }
    }

    /// Passes up to `most` small messages of each active connection straight to the program.
    /// No connection may have events waiting.
    #[inline(always)]
    pub fn glance(&mut self, events: &mut Events, most: usize) -> Glance {
        let mut outcome = Glance::Idle;
        self.looks += 1;
        for &index in &self.active {
            let Entry { state: State::Open(session), paused, hidden, used, .. } =
                &mut self.entries[index as usize]
            else {
                unreachable!("only open ones are active")
            };
            if *paused || *hidden {
                return Glance::Busy;
            }
            match session.glance(events, most) {
                Glance::Idle => {}
                Glance::Passed => (*used, self.stirred, outcome) = (true, true, Glance::Passed),
                Glance::Busy => return Glance::Busy,
            }
        }
        outcome
    }

    /// Gives each active connection a turn. True if any had work.
    #[inline]
    pub fn turn(&mut self) -> bool {
        // Asking a lone socket directly saves the system call that would ask epoll first.
        let eager = self.active_sockets == 1;
        let (mut worked, mut position) = (false, 0);
        self.looks += 1;
        while let Some(&index) = self.active.get(position) {
            let entry = &mut self.entries[index as usize];
            let State::Open(session) = &mut entry.state else {
                unreachable!("only open ones are active")
            };
            if eager && session.link.is_socket() {
                session.link.signal(EventFlags::IN);
            }
            match session.turn() {
                Ok(false) => position += 1,
                Ok(true) => {
                    (worked, entry.used, self.stirred) = (true, true, true);
                    self.list(index);
                    position += 1;
                }
                Err(reason) => {
                    worked = true;
                    self.end(index, reason);
                }
            }
        }
        worked
    }

    /// Writes what the active connections hold back. True if some is still held.
    pub fn flush(&mut self) -> bool {
        self.any_active(|session| {
            session.flush();
            session.backlog() > 0
        })
    }

    pub fn woke_a_peer(&mut self) -> bool {
        self.any_active(|session| session.link.shm().is_some_and(|shm| shm.woke_peer()))
    }

    fn any_active(&mut self, mut visit: impl FnMut(&mut Session) -> bool) -> bool {
        let mut any = false;
        for &index in &self.active {
            any |= self.entries[index as usize].session().is_ok_and(&mut visit);
        }
        any
    }

    /// Parks the connections that have no work, apart from those used since the last call
    /// unless `all`.
    pub fn park(&mut self, all: bool) {
        self.active.retain(|&index| {
            let entry = &mut self.entries[index as usize];
            let State::Open(session) = &mut entry.state else { return false };
            if (!std::mem::take(&mut entry.used) || all) && session.park() {
                entry.active = false;
                self.active_sockets -= usize::from(session.link.is_socket());
                self.poll_cost -= session.link.poll_cost();
            }
            entry.active
        });
    }

    fn deactivate(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        if std::mem::take(&mut entry.active)
            && let State::Open(session) = &entry.state
        {
            self.active_sockets -= usize::from(session.link.is_socket());
            self.poll_cost -= session.link.poll_cost();
            self.active.retain(|&other| other != index);
        }
    }

    #[inline]
    pub fn set_paused(&mut self, id: ConnectionId, paused: bool) {
        if self.get(id).is_ok_and(|entry| std::mem::replace(&mut entry.paused, paused) && !paused) {
            self.list(id.index);
        }
    }

    pub fn close(&mut self, id: ConnectionId) {
        match self.get(id).map(|entry| &mut entry.state) {
            Ok(State::Open(session)) => {
                session.close();
                self.touch(id.index);
            }
            Ok(State::Handshake { .. }) => self.end(id.index, Error::Closed),
            Ok(State::Ended(..)) | Err(_) => {}
        }
    }

    /// Cuts a connection or a handshake off. What it has for the program is still delivered.
    #[cold]
    pub fn end(&mut self, index: u32, reason: Error) {
        self.deactivate(index);
        let entry = &mut self.entries[index as usize];
        self.uncollected += usize::from(!matches!(entry.state, State::Ended(..)));
        let nothing = State::Ended(Box::new(Mailbox::new(entry.id)), reason.clone());
        match std::mem::replace(&mut entry.state, nothing) {
            State::Open(session) => {
                let (info, (mailbox, reason)) = (session.info.clone(), session.end(reason));
                tracing::debug!(peer = %info.peer, "connection ended: {reason}");
                entry.state = State::Ended(Box::new(mailbox), reason);
            }
            // The program never heard of it.
            State::Handshake { listener: Some(_), .. } => entry.hidden = true,
            State::Handshake { listener: None, .. } => {}
            ended @ State::Ended(..) => entry.state = ended,
        }
        self.list(index);
        if self.entries[index as usize].hidden {
            self.take_out(index);
        }
    }

    pub fn insert(&mut self, entry: Entry) {
        self.uncollected += usize::from(matches!(entry.state, State::Ended(..)));
        self.entries.insert(entry);
    }

    fn take_out(&mut self, index: u32) -> Entry {
        let entry = self.entries.remove(index as usize);
        self.uncollected -= usize::from(matches!(entry.state, State::Ended(..)));
        entry
    }

    /// Takes an entry out with all its events.
    pub fn remove(&mut self, index: u32) -> Entry {
        self.deactivate(index);
        self.unread.retain(|&other| other != index);
        Entry { listed: false, last_write: None, ..self.take_out(index) }
    }

    /// Hands over some events of each connection that has any.
    #[inline]
    pub fn deliver(&mut self, events: &mut Events) {
        let mut kept = 0;
        for position in 0..self.unread.len() {
            let index = self.unread[position];
            let entry = &mut self.entries[index as usize];
            let mut has_backlog = false;
            match &mut entry.state {
                State::Open(session) => has_backlog = session.deliver(events, entry.paused),
                State::Ended(mailbox, reason) => {
                    mailbox.deliver(events, entry.paused);
                    if !entry.paused && !mailbox.has_arrivals() {
                        events.0.push_back(Event::Closed {
                            connection: entry.id,
                            reason: reason.clone(),
                        });
                        self.take_out(index);
                        continue;
                    }
                }
                State::Handshake { .. } => {}
            }
            entry.listed = entry.has_events();
            self.unread[kept] = index;
            kept += usize::from(entry.listed);
            if has_backlog {
                self.touch(index);
            }
        }
        self.unread.truncate(kept);
    }

    /// Ends a connection if its peer's credential is no longer admitted.
    pub fn check_pass(&mut self, index: u32) {
        if let State::Open(session) = &mut self.entries[index as usize].state
            && let Err(reason) = session.check_pass()
        {
            tracing::warn!("ended the connection of {}: {reason}", session.info.peer);
            self.end(index, reason);
        }
    }

    pub fn check_passes(&mut self) {
        let all: Vec<_> = self.entries.iter().map(|(index, _)| index as u32).collect();
        all.into_iter().for_each(|index| self.check_pass(index));
    }

    /// Lets a tick pass on every connection. True if any wants another.
    pub fn tick(&mut self) -> bool {
        let mut again = std::mem::take(&mut self.stirred);
        let (mut busy, mut failed) = (Vec::new(), Vec::new());
        for (index, entry) in &mut self.entries {
            let State::Open(session) = &mut entry.state else { continue };
            match session.tick() {
                Ok(wanted) => again |= wanted,
                Err(reason) => failed.push((index as u32, reason)),
            }
            busy.extend((session.backlog() > 0).then_some(index as u32));
        }
        busy.into_iter().for_each(|index| self.touch(index));
        failed.into_iter().for_each(|(index, reason)| self.end(index, reason));
        again
    }
}
