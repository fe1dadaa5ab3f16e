//! How connections come to a poller: listeners, handshakes, and moves from another poller.

use std::future::Future;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::connections::{Entry, State};
use super::engine::Engine;
use super::timers::Timer;
use crate::limits::{MAX_CONNECTIONS, MAX_UNCOLLECTED};
use crate::session::Session;
use crate::setup::{Channel, Established, Listening, Task, Waiter};
use crate::sys::reactor::Token;
use crate::sys::socket;
use crate::{ConnectionId, Error, Event, ListenerId, Options, Result};

/// How many peers a listener takes from one socket before the poller's other work goes on.
const ACCEPTS_AT_ONCE: usize = 32;

/// How long a listener that can take no more leaves peers waiting before it looks again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

impl Engine {
    pub fn add_listener(&mut self, listening: Listening) -> Result<ListenerId> {
        let id = ListenerId(next_serial());
        let slot = self.listeners.vacant_entry();
        for socket in listening.sockets() {
            self.reactor.watch(socket, Token::Listener(slot.key() as u32), EventFlags::IN)?;
        }
        slot.insert((id, listening));
        Ok(id)
    }

    pub fn find_listener(&self, id: ListenerId) -> Option<usize> {
        self.listeners.iter().find_map(|(index, (other, _))| (*other == id).then_some(index))
    }

    pub fn remove_listener(&mut self, id: ListenerId) {
        if let Some(index) = self.find_listener(id) {
            self.listeners.remove(index);
        }
        let unfinished = self.connections.entries.iter().filter_map(|(index, entry)| {
            matches!(entry.state, State::Handshake { listener, .. } if listener == Some(id))
                .then_some(index)
        });
        for index in unfinished.collect::<Vec<_>>() {
            self.connections.end(index as u32, Error::Cancelled);
        }
    }

    pub(super) fn accept(&mut self, index: usize, now: Instant) {
        let Some((id, listening)) = self.listeners.get(index) else { return };
        let (id, policy, sockets) = (*id, listening.policy.clone(), listening.sockets().count());
        for which in 0..sockets {
            let (is_local, mut resume_at) = (self.listeners[index].1.is_local(which), Some(now));
            for _ in 0..ACCEPTS_AT_ONCE {
                // Local peers can wait their turn. A port's queue has to be kept empty, since a
                // flood in it would hold up those behind; whoever finds no room tries again.
                if self.connections.uncollected >= MAX_UNCOLLECTED
                    || (is_local && !self.lobby.has_room(None, &mut self.connections, now))
                {
                    resume_at = Some(now + ACCEPT_PAUSE);
                    break;
                }
                let listening =
                    self.listeners[index].1.sockets().nth(which).expect("they were counted");
                match socket::accept(listening).map(Channel::new) {
                    Ok(Ok(channel))
                        if self.lobby.has_room(channel.host(), &mut self.connections, now) =>
                    {
                        let host = channel.host();
                        let admit = |waiter| policy.clone().admit(channel, waiter);
                        if let Ok(connection) = self.add_handshake(&policy.options, Some(id), admit)
                        {
                            self.lobby.enter(connection, host, &mut self.connections, now);
                            self.resume_handshake(connection.index);
                        }
                    }
                    Ok(_) | Err(Errno::CONNABORTED) => {}
                    Err(errno) => {
                        // Most likely descriptors have run out, which a later try may find mended.
                        resume_at = (errno != Errno::AGAIN).then(|| now + ACCEPT_PAUSE);
                        break;
                    }
                }
            }
            if let Some(at) = resume_at {
                self.timers.set(Timer::Accept(id), at);
            }
        }
    }

    /// Starts one that no listener brought.
    pub fn start_handshake<F>(
        &mut self,
        options: &Options,
        start: impl FnOnce(Waiter) -> F,
    ) -> Result<ConnectionId>
    where
        F: Future<Output = Result<Established>> + Send + 'static,
    {
        self.add_handshake(options, None, start).inspect(|id| self.resume_handshake(id.index))
    }

    fn add_handshake<F>(
        &mut self,
        options: &Options,
        listener: Option<ListenerId>,
        start: impl FnOnce(Waiter) -> F,
    ) -> Result<ConnectionId>
    where
        F: Future<Output = Result<Established>> + Send + 'static,
    {
        let entries = &mut self.connections.entries;
        Error::at_most("connections in one process", entries.len() + 1, MAX_CONNECTIONS)?;
        let id = ConnectionId { serial: next_serial(), index: entries.vacant_key() as u32 };
        let task = Task::new(Waiter::new(self.reactor.clone(), Token::Connection(id.index)), start);
        let mut entry = Entry::new(id, State::Handshake { task, listener });
        (entry.hidden, entry.paused) = (options.quiet, options.paused);
        entries.insert(entry);
        Ok(id)
    }

    pub(super) fn resume_handshake(&mut self, index: u32) {
        let Some(Entry { id, state: State::Handshake { task, listener }, .. }) =
            self.connections.entries.get_mut(index as usize)
        else {
            return;
        };
        let (id, listener) = (*id, *listener);
        let Poll::Ready(result) = task.resume() else {
            return self.timers.set(Timer::Handshake(index), task.resume_at());
        };
        self.timers.cancel(Timer::Handshake(index));
        match result.and_then(|established| self.open(id, listener, established)) {
            Ok(()) => {}
            Err(error) => {
                if listener.is_some() {
                    self.lobby.report(id, &error);
                }
                self.connections.end(index, error);
            }
        }
    }

    fn open(
        &mut self,
        connection: ConnectionId,
        listener: Option<ListenerId>,
        established: Established,
    ) -> Result<()> {
        let mut session = Box::new(Session::new(connection, established)?);
        let info = session.info.clone();
        self.watch_link(&mut session, connection)?;
        tracing::debug!(peer = %info.peer, lane = %info.lane, "connected");
        session.mailbox.news.push_back(Event::Connected { connection, listener, info });
        self.connections.entries[connection.index as usize].state = State::Open(session);
        self.connections.touch(connection.index);
        self.connections.check_pass(connection.index);
        Ok(())
    }

    fn watch_link(&mut self, session: &mut Session, id: ConnectionId) -> Result<()> {
        if let Some(pass) = session.pass.as_ref().filter(|_| !self.hears_of_credentials) {
            self.reactor.watch(pass.bell(), Token::Credentials, EventFlags::IN)?;
            self.hears_of_credentials = true;
        }
        session
            .link
            .watch(&mut |fd, events| self.reactor.watch(fd, Token::Connection(id.index), events))
    }

    pub(super) fn detach(&mut self, id: ConnectionId) -> Result<Entry> {
        let entry = self.connections.get(id)?;
        if let State::Handshake { .. } = entry.state {
            entry.session()?;
        }
        let entry = self.connections.remove(id.index);
        if let State::Open(session) = &entry.state {
            session.link.watch(&mut |fd, _| {
                self.reactor.unwatch(fd);
                Ok(())
            })?;
        }
        Ok(entry)
    }

    pub(super) fn attach(&mut self, mut entry: Entry) -> Result<ConnectionId> {
        let id = ConnectionId { index: self.connections.entries.vacant_key() as u32, ..entry.id };
        entry.id = id;
        match &mut entry.state {
            State::Open(session) => {
                session.mailbox.rename(id);
                self.watch_link(session, id)?;
            }
            State::Ended(mailbox, _) => mailbox.rename(id),
            State::Handshake { .. } => {}
        }
        self.connections.insert(entry);
        self.connections.touch(id.index);
        self.connections.check_pass(id.index);
        Ok(id)
    }
}
