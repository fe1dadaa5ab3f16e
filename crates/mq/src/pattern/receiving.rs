//! A message's way in: each pipe in turn, less what the socket's kind has no use for.

use super::{Pattern, Rule};
use crate::pipe::{PipeId, Pipes};
use crate::queue::Queue;
use crate::wire::frame::MORE;
use crate::{Error, Kind, Message, Options, Result};

const AWAITS_NO_REPLY: Error =
    Error::OutOfTurn("a REQ socket must send a request before it receives");
const OWES_REPLY: Error =
    Error::OutOfTurn("a REP socket must send the reply before it receives again");

impl Pattern {
    /// Takes a short message, if that is simple. False if nothing was done.
    #[inline(always)]
    pub fn receive_short(&mut self, part: &mut Message, pipes: &mut Pipes) -> bool {
        matches!(self.kind, Kind::Pull | Kind::Dealer | Kind::Pair)
            && self.reading.is_none()
            && pipes.take_short(part)
    }

    /// Puts the next part in `part`. False if there is none yet.
    #[inline(always)]
    pub fn receive(
        &mut self,
        part: &mut Message,
        pipes: &mut Pipes,
        options: &Options,
    ) -> Result<bool> {
        let next = match (self.reading, self.kind) {
            (Some(id), _) => Some(id),
            (None, Kind::Pull | Kind::Dealer | Kind::Pair) => pipes.next_ready(),
            (None, Kind::Req | Kind::Rep | Kind::Sub | Kind::XSub) => {
                self.next_wanted(pipes, options)?
            }
            (None, _) => return self.receive_heading(part, pipes),
        };
        let Some(id) = next else { return Ok(false) };
        pipes.take(id, part);
        self.reading = part.more().then_some(id);
        if !part.more() {
            pipes.counts.received += 1;
            pipes.pass_turn(id);
            pipes.finish(id);
            match &mut self.rule {
                Rule::Request { awaits_reply, .. } => *awaits_reply = false,
                Rule::Reply { requester, .. } => *requester = Some(id),
                _ => {}
            }
        }
        Ok(true)
    }

    /// Whether a part would be given now.
    pub fn can_receive(&mut self, pipes: &mut Pipes, options: &Options) -> bool {
        match &self.rule {
            Rule::Publish(publisher) => publisher.has_notices(),
            _ => {
                self.reading.is_some()
                    || self.next_wanted(pipes, options).is_ok_and(|id| id.is_some())
            }
        }
    }

    /// Gives a part that the socket itself has made: an identity, or an XPUB's notice.
    fn receive_heading(&mut self, part: &mut Message, pipes: &mut Pipes) -> Result<bool> {
        match &mut self.rule {
            Rule::Route(_) => {
                let Some(id) = pipes.next_ready() else { return Ok(false) };
                let origin = pipes[id].inbox.origin.as_ref();
                part.assign(
                    origin.and_then(|it| it.identity.get()).unwrap_or(&pipes[id].identity),
                    origin,
                );
                (part.more, self.reading) = (true, Some(id));
            }
            Rule::Publish(publisher) if self.kind == Kind::XPub => {
                let Some(notice) = publisher.next_notice() else { return Ok(false) };
                pipes.counts.received += u64::from(!notice.more());
                *part = notice;
            }
            _ => return Err(self.unsupported("receive")),
        }
        Ok(true)
    }

    /// The pipe whose turn it is, having dropped the unwanted messages before its first.
    #[inline]
    fn next_wanted(&mut self, pipes: &mut Pipes, options: &Options) -> Result<Option<PipeId>> {
        match self.rule {
            Rule::Request { awaits_reply: false, .. } => return Err(AWAITS_NO_REPLY),
            Rule::Reply { requester: Some(_), .. } => return Err(OWES_REPLY),
            _ => {}
        }
        while let Some(id) = pipes.next_ready() {
            if self.wants(id, pipes, options) {
                return Ok(Some(id));
            }
            pipes[id].inbox.queue.pop_message();
            pipes.counts.unwanted += 1;
            pipes.pass_turn(id);
            pipes.finish(id);
        }
        Ok(None)
    }

    /// Judges a pipe's first message. A REQ or REP pops its envelope, and so has begun it.
    #[inline]
    fn wants(&mut self, id: PipeId, pipes: &mut Pipes, options: &Options) -> bool {
        let is_addressee =
            self.balance.last.is_some_and(|last| last == id || pipes.get(last).is_none());
        let inbox = &mut pipes[id].inbox.queue;
        let has_envelope = match &mut self.rule {
            Rule::Subscribe(subscriber) if self.kind == Kind::Sub => {
                return subscriber.wants(inbox.front().1.bytes) != options.invert;
            }
            Rule::Request { number, .. } => {
                is_addressee
                    && (!options.correlate || pop_if(inbox, &number.to_ne_bytes()))
                    && pop_if(inbox, &[])
            }
            Rule::Reply { envelope, .. } => {
                envelope.clear();
                loop {
                    let (header, part) = inbox.front();
                    if !header.has_more() {
                        break false;
                    }
                    envelope.push(MORE, part);
                    if inbox.pop().len == 0 {
                        break true;
                    }
                }
            }
            _ => return true,
        };
        self.reading = has_envelope.then_some(id);
        has_envelope
    }

    /// Keeps only the newest of a pipe's messages, unless the first is being received.
    #[cold]
    pub(super) fn conflate(&mut self, id: PipeId, pipes: &mut Pipes) {
        while self.reading != Some(id) && pipes[id].inbox.queue.messages > 1 {
            pipes.skip(id);
            pipes.counts.conflated += 1;
        }
        pipes.list(id);
    }
}

/// Pops a part if it is this one and is not the last.
#[inline]
fn pop_if(inbox: &mut Queue, expected: &[u8]) -> bool {
    let (header, part) = inbox.front();
    header.has_more() && part.bytes == expected && inbox.pop().has_more()
}
