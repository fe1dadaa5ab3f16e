//! Binding and connecting within a context. There is no handshake, and no second attempt.

use std::sync::Arc;

use rustix::io::Errno;

use super::Engine;
use super::listen::{Door, Listener};
use crate::link::inproc::{Caller, Hello};
use crate::link::{End, Link, Note};
use crate::pipe::PipeId;
use crate::pipe::credit::window_of;
use crate::{Error, Failure, Kind, Options, Result};

impl Engine {
    fn hello(&self, options: &Options) -> Hello {
        Hello { identity: options.identity.clone(), window: window_of(self.pipes.marks.receive) }
    }

    pub(super) fn bind_inproc(
        &mut self,
        name: &Arc<str>,
        options: Arc<Options>,
    ) -> Result<Arc<str>> {
        let callers = self.context.names.bind(name, &self.mailbox, self.hello(&options));
        let callers =
            callers.ok_or_else(|| Error::system(format!("bind {name}"), Errno::ADDRINUSE))?;
        let hello = self.hello(&options);
        self.listeners.insert(Listener {
            endpoint: name.clone(),
            asked: None,
            options,
            door: Door::Inproc,
        });
        for mut caller in callers {
            caller.end.note(Note::Hello(hello.clone()));
            self.admit_caller(caller);
        }
        Ok(name.clone())
    }

    pub(super) fn admit_caller(&mut self, Caller { name, mut end, hello }: Caller) {
        let Some((_, listener)) = self.listeners.iter().find(|(_, it)| it.endpoint == name) else {
            return self.pipes.counts.abandoned += end.desert() as u64;
        };
        let id = self.pipes.add(listener.endpoint.clone(), listener.options.clone());
        self.link_inproc(id, end, hello.window);
        if self.open(id, &hello.identity) {
            // The mark may have changed since the name was bound.
            self.pipes.replenish(id);
            self.turn(id);
        }
    }

    pub(super) fn connect_inproc(&mut self, id: PipeId, name: &Arc<str>) {
        let (end, hello) = self.context.names.connect(name, self.hello(&self.options), true);
        self.link_inproc(id, end, hello.as_ref().map_or(0, |hello| hello.window));
        match hello {
            // It cannot be sent to before it has an identity.
            None if self.pattern.kind == Kind::Router => self.pattern.add(id, &mut self.pipes),
            hello => _ = self.open(id, &hello.unwrap_or_default().identity),
        }
    }

    fn link_inproc(&mut self, id: PipeId, mut end: End, window: u64) {
        end.claim(&self.mailbox, id, self.pattern.kind.publishes());
        let pipe = &mut self.pipes[id];
        (pipe.link, pipe.sending.limit) = (Link::Inproc(end), Some(window));
        self.pipes.touch(id);
    }

    /// Takes all that has come. True if anything had.
    pub(super) fn read_inproc(&mut self, id: PipeId) -> Result<bool, Failure> {
        let pipe = &mut self.pipes[id];
        let Link::Inproc(end) = &mut pipe.link else { unreachable!("the caller has looked") };
        if !end.has_news() {
            return Ok(false);
        }
        let before = pipe.inbox.queue.messages;
        let notes = end.receive(&mut pipe.inbox.queue);
        let count = pipe.inbox.queue.messages - before;
        self.pipes.has_caught_up = true;
        if let Some(Note::Hello(Hello { identity, .. })) = notes.first()
            && self.pattern.kind == Kind::Router
            && !self.open(id, identity)
        {
            return Ok(true);
        }
        if count > 0 {
            self.note_arrivals(id)?;
        }
        for note in notes {
            match note {
                Note::Credit(limit) | Note::Hello(Hello { window: limit, .. }) => {
                    self.credit(id, limit)
                }
                Note::Withdraw => self.let_withdraw(id),
                Note::Withdrawn => self.note_withdrawn(id),
                Note::Bye => return Err(Failure::HUNG_UP),
            }
        }
        Ok(true)
    }
}
