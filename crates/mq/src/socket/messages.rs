//! Sending and receiving.

use std::time::Duration;

use super::{Core, Socket};
use crate::engine::Engine;
use crate::kind::{Receives, Sends, Works};
use crate::message::Part;
use crate::pattern::{Occasion, Pattern};
use crate::{Error, Message, Result};

bitflags::bitflags! {
    /// How one part is sent or received.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// Say [`Error::NotReady`] instead of waiting.
        const DONT_WAIT = 1;
        /// Another part of the same message follows.
        const MORE = 2;
    }
}

impl Flags {
    #[inline(always)]
    fn timeout(self, configured: Option<Duration>) -> Option<Duration> {
        if self.contains(Self::DONT_WAIT) { Some(Duration::ZERO) } else { configured }
    }
}

impl<R: Sends> Socket<R> {
    /// Sends a copy of `bytes` as a message, or as the last part of one.
    ///
    /// It returns when the message is queued. That waits for room only where the pattern does not
    /// drop, and only at a message's first part.
    #[inline]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.send_with(bytes, Flags::empty())
    }

    /// As [`send`](Self::send), with flags.
    #[inline]
    pub fn send_with(&mut self, bytes: impl AsRef<[u8]>, flags: Flags) -> Result<()> {
        self.core.send(bytes.as_ref().into(), flags)
    }

    /// As [`send_with`](Self::send_with), but a large part is shared instead of copied where it can be.
    #[inline]
    pub fn send_message(&mut self, part: &Message, flags: Flags) -> Result<()> {
        self.core.send(part.into(), flags)
    }

    /// Waits until every message that it has accepted has left for a peer, or has been
    /// [counted](Self::counts) as dropped. After `timeout` it says [`Error::NotReady`].
    pub fn flush(&mut self, timeout: Option<Duration>) -> Result<()> {
        let is_done = |engine: &mut Engine, _| match engine.pattern.backlog() {
            (0, _) if !engine.pipes.have_unsent() => Ok(()),
            _ => Err(Error::NotReady),
        };
        self.core.call(|_| timeout, Engine::catch_up, is_done)
    }

    /// Sends these as the parts of one message. If one is refused, none of them is sent.
    pub fn send_parts(&mut self, parts: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        let (mut parts, mut has_begun) = (parts.into_iter().peekable(), false);
        parts.peek().ok_or_else(|| Error::invalid("a message has at least one part; give one"))?;
        while let Some(part) = parts.next() {
            let flags = if parts.peek().is_some() { Flags::MORE } else { Flags::empty() };
            if let Err(error) = self.send_with(part, flags) {
                if has_begun {
                    self.core.engine()?.pattern.reset_draft();
                }
                return Err(error);
            }
            has_begun = true;
        }
        Ok(())
    }
}

impl<R: Receives> Socket<R> {
    /// Waits for the next part. If it has [more](Message::more), those have come too.
    #[inline]
    pub fn recv(&mut self) -> Result<Message> {
        let mut part = Message::new();
        self.core.recv(&mut part, Flags::empty()).map(|()| part)
    }

    /// As [`recv`](Self::recv), with flags, and in the buffer of `part` where that suits.
    #[inline]
    pub fn recv_into(&mut self, part: &mut Message, flags: Flags) -> Result<()> {
        if self.core.is_streaming && self.core.recv_short(part) {
            return Ok(());
        }
        self.core.recv(part, flags)
    }

    /// Waits for all the parts of the next message.
    pub fn recv_parts(&mut self) -> Result<Vec<Message>> {
        let mut parts = vec![self.recv()?];
        while parts.last().is_some_and(Message::more) {
            parts.push(self.recv()?);
        }
        Ok(parts)
    }
}

impl<R: Works> Socket<R> {
    /// Takes back its credit, so that it can leave with no job lost.
    ///
    /// Its farlane peers deal it no more, and it takes on no new peer. Go on receiving, and replying,
    /// until [`Error::Withdrawn`]. A libzmq peer cannot be asked, and loses what it sends after that.
    pub fn withdraw(&mut self) -> Result<()> {
        self.core.change(Engine::withdraw)
    }
}

impl Core {
    #[inline(always)]
    fn send(&mut self, Part { bytes, owner }: Part, flags: Flags) -> Result<()> {
        let is_short = bytes.len() <= u8::MAX.into() && !flags.contains(Flags::MORE);
        if is_short && self.is_streaming && self.send_short(bytes) {
            return Ok(());
        }
        self.send_part(bytes, owner, flags)
    }

    fn send_short(&mut self, bytes: &[u8]) -> bool {
        self.express(
            #[inline(always)]
            |engine| engine.pattern.send_short(bytes, &mut engine.pipes),
        )
    }

    fn recv_short(&mut self, part: &mut Message) -> bool {
        self.express(
            #[inline(always)]
            |engine| engine.pattern.receive_short(part, &mut engine.pipes),
        )
    }

    /// Makes a call that cannot fail, and may do nothing.
    #[inline(always)]
    fn express(&mut self, call: impl FnOnce(&mut Engine) -> bool) -> bool {
        let Some(mut engine) =
            self.generation.is_current().then(|| self.cell.engine.take()).flatten()
        else {
            return false;
        };
        let is_done = engine.is_calm() && call(&mut engine);
        if is_done {
            engine.leave();
        }
        is_done
    }

    /// A part's fields come in registers. Copying them out of memory just after they were stored
    /// there stalls the processor, as copying a `Result` does.
    fn send_part(&mut self, bytes: &[u8], owner: Option<&Message>, flags: Flags) -> Result<()> {
        let more = flags.contains(Flags::MORE);
        self.sending(
            flags,
            #[inline(always)]
            move |pattern, occasion| pattern.send(Part { bytes, owner }, more, occasion),
        )
    }

    #[inline(always)]
    pub(super) fn sending<T>(
        &mut self,
        flags: Flags,
        mut attempt: impl FnMut(&mut Pattern, Occasion) -> Result<T>,
    ) -> Result<T> {
        self.call(
            move |options| flags.timeout(options.send_timeout),
            Engine::catch_up,
            #[inline(always)]
            move |Engine { pattern, pipes, options, .. }, has_looked| {
                attempt(pattern, Occasion { pipes, options, has_looked })
            },
        )
    }

    fn recv(&mut self, part: &mut Message, flags: Flags) -> Result<()> {
        self.call(
            move |options| flags.timeout(options.receive_timeout),
            |_| false,
            #[inline(always)]
            move |engine, _| match engine.pattern.receive(
                part,
                &mut engine.pipes,
                &engine.options,
            )? {
                true => Ok(()),
                false if engine.is_withdrawn() => Err(Error::Withdrawn),
                false => Err(Error::NotReady),
            },
        )
    }
}
