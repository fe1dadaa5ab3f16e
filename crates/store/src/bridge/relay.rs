//! A bridge's polling thread, which passes messages between the ends of its pairs.

use std::collections::BTreeMap;

use farlane_fabric::{ConnectionId, Detached, Error, Event, Events, Polls};
use slab::Slab;

use super::Pair;
use super::setup::Notice;
use crate::ErrorKind;
use crate::crew::{Desk, Mailbox};
use crate::limits::MAX_HELD;
use crate::wire::control::Response;

pub(super) enum Order {
    /// The connections are the initiator's and the target's.
    Adopt {
        relay: usize,
        pair: Box<Pair>,
        connections: Box<[Detached; 2]>,
    },
    Leave,
}

pub(super) struct Relay {
    desk: Desk<Order>,
    setup: Mailbox<Notice>,
    /// Its place in the crew, which it learns with its first pair.
    index: usize,
    pairs: Slab<Pair>,
    /// The pair of each connection.
    keys: BTreeMap<ConnectionId, usize>,
}

impl Relay {
    pub fn new(desk: Desk<Order>, setup: Mailbox<Notice>) -> Self {
        Self { desk, setup, index: 0, pairs: Slab::new(), keys: BTreeMap::new() }
    }

    pub fn run(mut self) -> Polls {
        let mut events = Events::new();
        loop {
            self.desk.poll(&mut events, None);
            while let Some(event) = self.pass_on(&mut events) {
                match event {
                    Event::Ready { connection } => self.send_held(connection),
                    Event::Closed { connection, reason } => self.end(connection, &reason),
                    Event::Woken if !self.obey() => return self.desk.poller.polls(),
                    _ => {}
                }
            }
        }
    }

    /// False if it is time to end.
    fn obey(&mut self) -> bool {
        while let Ok(order) = self.desk.orders.try_recv() {
            let Order::Adopt { relay, mut pair, connections } = order else { return false };
            self.index = relay;
            match connections.map(|connection| self.desk.poller.attach(connection)) {
                [Ok(initiator), Ok(target)] => {
                    (pair.initiator.id, pair.target.id) = (initiator, target);
                    pair.initiator.outlet.say(&mut self.desk.poller, initiator, &Response::Done);
                    let key = self.pairs.insert(*pair);
                    self.keys.extend([(initiator, key), (target, key)]);
                }
                attached => {
                    attached.into_iter().flatten().for_each(|id| self.desk.poller.abort(id));
                    self.setup.post(Notice::Ended(relay));
                }
            }
        }
        true
    }

    /// Passes on a run of messages as one batch, and gives the event that follows them.
    #[inline]
    fn pass_on(&mut self, events: &mut Events) -> Option<Event> {
        let mut batch = self.desk.poller.batch().ok()?;
        for event in events {
            let Event::Message { connection: from, message } = event else { return Some(event) };
            let Some(&key) = self.keys.get(&from) else { continue };
            let Pair { initiator, target, .. } = &mut self.pairs[key];
            let to = if from == initiator.id { target } else { initiator };
            match to.outlet.pass_on(&message, |message| batch.send(to.id, message)) {
                Ok(()) if to.outlet.held() <= MAX_HELD => {}
                Ok(()) => {
                    let reason = Error::Protocol("more is unanswered than a queue may have");
                    return Some(Event::Closed { connection: to.id, reason });
                }
                // What it said before it ended is still to come, and then the news of that.
                Err(Error::Closed | Error::PeerLost(_)) => {}
                Err(reason) => return Some(Event::Closed { connection: to.id, reason }),
            }
        }
        None
    }

    fn send_held(&mut self, id: ConnectionId) {
        let Some(&key) = self.keys.get(&id) else { return };
        let Pair { initiator, target, .. } = &mut self.pairs[key];
        for end in [initiator, target] {
            end.outlet.send(&mut self.desk.poller, end.id);
        }
    }

    /// Ends the pair of a connection that is gone or has misbehaved, and frees what it held.
    fn end(&mut self, id: ConnectionId, reason: &Error) {
        let Some(&key) = self.keys.get(&id) else { return };
        let (Pair { mut initiator, target, address, .. }, poller) =
            (self.pairs.remove(key), &mut self.desk.poller);
        self.keys.remove(&initiator.id);
        self.keys.remove(&target.id);
        self.setup.post(Notice::Ended(self.index));
        poller.abort(id);
        if id == target.id {
            tracing::warn!("lost the target {address}: {reason}");
            let error = ErrorKind::Unreachable
                .because(format_args!("the bridge lost its target: {reason}"));
            // A target that closes in good order has said why.
            if *reason != Error::Closed {
                initiator.outlet.say(poller, initiator.id, &Response::leaving(error));
            }
            poller.close(initiator.id);
        } else if *reason == Error::Closed {
            poller.close(target.id);
        } else {
            tracing::warn!("lost the initiator ({}): {reason}", initiator.info.peer);
            poller.abort(target.id);
        }
    }
}
