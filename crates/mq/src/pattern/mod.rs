//! What each kind of socket does with its pipes: whom a message goes to, and which ones count.
//!
//! A pattern never waits. Where a call would have to, it says [`Error::NotReady`](crate::Error).

mod balance;
mod publisher;
mod receiving;
mod routes;
mod sending;
mod subscriber;

use balance::Balance;
use farlane_fabric::parts::random;
pub(crate) use publisher::Publisher;
use routes::Routes;
pub(crate) use sending::Occasion;
pub(crate) use subscriber::Subscriber;

use crate::pipe::{PipeId, Pipes};
use crate::queue::Queue;
use crate::{Error, Kind, Options, Violation};

pub(crate) struct Pattern {
    pub kind: Kind,
    pub rule: Rule,
    /// For PUSH, DEALER and REQ.
    balance: Balance,

    /// The message that is being sent: where it goes, and its parts so far.
    target: Target,
    audience: Vec<PipeId>,
    draft: Queue,
    parts: usize,

    /// The pipe whose first message has been begun.
    reading: Option<PipeId>,
    /// Pipes that are to finish sending and go.
    pub dismissed: Vec<PipeId>,
}

/// What a kind has to remember.
pub(crate) enum Rule {
    /// PUSH, PULL and DEALER.
    Plain,
    Pair(Option<PipeId>),
    Request {
        awaits_reply: bool,
        number: u32,
    },
    /// Whom a reply is owed to, and the parts before the request's own.
    Reply {
        requester: Option<PipeId>,
        envelope: Queue,
    },
    Route(Routes),
    Publish(Publisher),
    Subscribe(Subscriber),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// No message has been begun.
    Unset,
    One(PipeId),
    /// Whichever peer is first to give credit.
    Backlog,
    /// Those in `audience`, who may be none.
    Audience,
}

impl Pattern {
    pub fn new(kind: Kind) -> Self {
        let rule = match kind {
            Kind::Push | Kind::Pull | Kind::Dealer => Rule::Plain,
            Kind::Pair => Rule::Pair(None),
            Kind::Req => Rule::Request { awaits_reply: false, number: random() },
            Kind::Rep => Rule::Reply { requester: None, envelope: Queue::default() },
            Kind::Router | Kind::Stream => Rule::Route(Routes::new()),
            Kind::Pub | Kind::XPub => Rule::Publish(Publisher::new(kind == Kind::XPub)),
            Kind::Sub | Kind::XSub => Rule::Subscribe(Subscriber::default()),
        };
        Self {
            kind,
            rule,
            balance: Balance::default(),
            target: Target::Unset,
            audience: Vec::new(),
            draft: Queue::default(),
            parts: 0,
            reading: None,
            dismissed: Vec::new(),
        }
    }

    #[inline(always)]
    fn balances(&self) -> bool {
        matches!(self.kind, Kind::Push | Kind::Dealer | Kind::Req)
    }

    pub fn unsupported(&self, action: &'static str) -> Error {
        Error::Unsupported { kind: self.kind, action }
    }

    /// The pipe that has the place that a peer with this identity would take, and keeps it.
    pub fn rival(
        &self,
        id: PipeId,
        identity: &[u8],
        pipes: &Pipes,
        options: &Options,
    ) -> Option<PipeId> {
        let rival = match &self.rule {
            Rule::Pair(peer) => *peer,
            Rule::Route(routes) if !options.handover && !routes.is_named(&pipes[id]) => {
                routes.find(identity)
            }
            _ => None,
        };
        rival.filter(|&rival| rival != id)
    }

    /// Lets a pipe be sent to. It may have no link yet.
    pub fn add(&mut self, id: PipeId, pipes: &mut Pipes) {
        match &mut self.rule {
            Rule::Pair(Some(_)) => return,
            Rule::Pair(peer) => *peer = Some(id),
            Rule::Route(routes) => routes.add(&mut pipes[id], self.kind == Kind::Stream),
            Rule::Publish(publisher) => publisher.add(id),
            Rule::Subscribe(subscriber) => subscriber.add(id),
            _ => self.balance.members += 1,
        }
        pipes[id].is_member = true;
        self.note_room(id, pipes);
    }

    /// A member's link has opened, to a peer that has no rival.
    pub fn opened(&mut self, id: PipeId, identity: &[u8], pipes: &mut Pipes, options: &Options) {
        match &mut self.rule {
            Rule::Route(routes) => {
                let before = pipes[id].identity.clone();
                self.dismissed.extend(routes.identify(&mut pipes[id], identity));
                let pipe = &mut pipes[id];
                let _ = pipe.link.origin().map(|origin| origin.identity.set(pipe.identity.clone()));
                if before != pipe.identity {
                    pipes.counts.abandoned += pipes.drop_waiting(id);
                }
            }
            Rule::Subscribe(subscriber) => subscriber.replay(id, pipes),
            // The peer of a connect may be another than before, and says afresh what it wants.
            Rule::Publish(publisher) => {
                pipes.counts.overflowed += publisher.remove(id, options);
                publisher.add(id);
                if options.manual {
                    pipes.counts.abandoned += pipes.drop_waiting(id);
                }
                if !options.welcome.is_empty() {
                    pipes.write(id, &mut Queue::default(), options.welcome[..].into());
                }
            }
            _ => {}
        }
        if options.probe && self.kind.has_identity() {
            pipes.write(id, &mut Queue::default(), [][..].into());
        }
        self.notify(id, pipes, options);
        self.note_room(id, pipes);
    }

    /// Tells a STREAM socket's program that a peer has come or gone.
    pub fn notify(&mut self, id: PipeId, pipes: &mut Pipes, options: &Options) {
        if self.kind == Kind::Stream && options.notify {
            pipes[id].inbox.queue.push(0, [][..].into());
            pipes.list(id);
        }
    }

    /// Sends to a pipe no more. What has come from it can still be received.
    pub fn remove(&mut self, id: PipeId, pipes: &mut Pipes, options: &Options) {
        if !std::mem::take(&mut pipes[id].is_member) {
            return;
        }
        match &mut self.rule {
            Rule::Pair(peer) => *peer = None,
            Rule::Route(routes) => routes.remove(&pipes[id]),
            Rule::Publish(publisher) => pipes.counts.overflowed += publisher.remove(id, options),
            Rule::Subscribe(subscriber) => subscriber.remove(id),
            _ => {
                self.balance.members -= 1;
                self.balance.prune(pipes);
            }
        }
    }

    /// A pipe may have more room or credit than it had.
    #[inline]
    pub fn note_room(&mut self, id: PipeId, pipes: &mut Pipes) {
        pipes[id].overflowed = false;
        if self.balances() {
            self.balance.enrol(id, pipes);
        }
    }

    /// Messages have come to a pipe's inbox.
    #[inline(always)]
    pub fn note_arrivals(
        &mut self,
        id: PipeId,
        pipes: &mut Pipes,
        options: &Options,
    ) -> Result<(), Violation> {
        match &mut self.rule {
            Rule::Publish(publisher) => return publisher.absorb(id, pipes, options),
            Rule::Plain if self.kind == Kind::Push => pipes.counts.unwanted += pipes.skip_all(id),
            _ if pipes.marks.conflate => self.conflate(id, pipes),
            _ => pipes.list(id),
        }
        Ok(())
    }

    /// How many messages wait for any peer to give credit, and how many peers there are to give it.
    pub fn backlog(&self) -> (usize, usize) {
        (self.balance.backlog.messages, self.balance.members)
    }

    /// Gives up the message that was being sent, and that which was being received.
    pub fn abandon_parts(&mut self, pipes: &mut Pipes) {
        pipes.counts.abandoned += u64::from(self.parts > 0);
        self.reset_draft();
        self.reading = None;
    }

    pub fn abandon_backlog(&mut self, pipes: &mut Pipes) {
        pipes.counts.abandoned += std::mem::take(&mut self.balance.backlog).messages as u64;
    }

    pub fn is_reading(&self, id: PipeId) -> bool {
        self.reading == Some(id)
    }

    pub fn trim(&mut self) {
        self.balance.backlog.trim();
        self.draft.trim();
    }
}
