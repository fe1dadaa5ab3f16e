//! What the verbs and ofi lanes share: everything but the calls into their libraries.
//!
//! The stream of frames travels in packets, each of which the peer has given credit for, so none
//! ever finds the receiver not ready. Packets and one-sided work go through one [`Queue`], which
//! keeps their order. The handshake's socket stays open to tell of death.

mod control;
mod pool;
mod queue;
mod transport;
mod window;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub(crate) use control::Control;
pub(crate) use pool::{FETCH_FROM, Pinned, Pool};
pub(crate) use queue::{DEPTH, Finished, Queue, State, Verb, Work};
use rustix::event::epoll::EventFlags;
pub(crate) use transport::{Traits, Transport};
use window::{Stamp, Window};
use zerocopy::{FromZeros, IntoBytes};

use super::{AnyLink, Capabilities, Link};
use crate::counters::{Count, Counters};
use crate::memory::Span;
use crate::region::Protection;
use crate::sys;
use crate::wire::handshake::Card;
use crate::{Error, Result};

const STAMP: usize = size_of::<Stamp>();

pub(crate) struct Rdma {
    /// First, so that the device has let go before the memory below is freed.
    transport: Box<dyn Transport>,
    pub queue: Queue,
    /// Large messages that the peer fetches, and those that this end does.
    pub outgoing: Pool,
    pub incoming: Pool,
    pub protection: Arc<dyn Protection>,
    pub traits: Traits,
    pub counters: Option<Arc<Counters>>,
    control: Control,
    window: Window,
    /// What is left of the current packet.
    unread: Span,
    /// Packets that are finished with and not yet recycled, and how many were not the peer's.
    spent: usize,
    strays: usize,
    failure: Option<Error>,
}

impl Rdma {
    pub fn new(transport: Box<dyn Transport>) -> Result<Self> {
        let (traits, protection) = (transport.traits(), transport.protection());
        Ok(Self {
            queue: Queue::new(&protection, &traits)?,
            outgoing: Pool::outgoing(&protection, &traits),
            incoming: Pool::incoming(&protection, &traits),
            window: Window::new(sys::random(), traits.window),
            transport,
            protection,
            traits,
            counters: None,
            control: Control::default(),
            unread: Span::EMPTY,
            spent: 0,
            strays: 0,
            failure: None,
        })
    }

    /// What the peer needs to connect.
    pub fn card(&self) -> Card {
        let Traits { packet, window, max_transfer, fetches, .. } = self.traits;
        let (secret, place) = (self.window.secret, self.transport.place());
        Card { secret, packet, window: window[0], max_transfer, fetches, place }
    }

    pub fn connect(&mut self, theirs: &Card) -> Result<()> {
        if theirs.packet < 256 || theirs.window < window::SMALLEST || theirs.max_transfer < 4096 {
            return Err(Error::Protocol("impossible terms for a device"));
        }
        self.transport.connect(&theirs.place)?;
        self.window.open(theirs.secret, theirs.window);
        self.traits = self.transport.traits();
        self.traits.packet = self.traits.packet.min(theirs.packet);
        self.traits.max_transfer = self.traits.max_transfer.min(theirs.max_transfer);
        self.traits.fetches &= theirs.fetches;
        Ok(())
    }

    /// Sends an empty packet, to try the path.
    pub fn greet(&mut self) {
        // SAFETY: there are no spans.
        unsafe { self.send_packet(0, &mut { Span::EMPTY }, &mut [].iter()) };
        self.post();
    }

    /// Sends a whole frame as a packet of its own, if it fits and there is credit.
    ///
    /// # Safety
    /// `body` is mapped.
    #[inline(never)]
    pub unsafe fn send_frame(&mut self, head: [u8; 8], body: Span) -> bool {
        let len = head.len() + body.len();
        let fits = STAMP + len <= self.traits.packet && self.may_send();
        if fits {
            // SAFETY: the head is a local, and the caller vouches for the body.
            unsafe { self.send_packet(len, &mut Span::of(&head), &mut [body].iter()) };
            self.post();
        }
        fits
    }

    /// Whether a packet of the peer's has come.
    pub fn is_greeted(&mut self) -> Result<bool> {
        self.advance();
        self.post();
        self.check_alive().and_then(|()| self.peek()).map(|_| self.window.has_heard)
    }

    /// Takes over the handshake's socket.
    pub fn watch_over(&mut self, stream: AnyLink) {
        self.control.stream = Some(stream);
        self.transport.settle();
    }

    /// The device, as a person would want it named.
    pub fn device(&self) -> String {
        self.transport.describe()
    }

    /// Takes in what the device has finished, and gives buffers and credit back. True if the
    /// device had finished anything.
    #[inline]
    pub fn advance(&mut self) -> bool {
        if self.spent > 0 {
            self.recycle();
        }
        let finished = self.attempt(|it| it.transport.poll(&mut it.queue, &mut it.control));
        // The end is reported only after all that came before it.
        while self.control.ended.is_some()
            && self.attempt(|it| it.transport.poll(&mut it.queue, &mut it.control)) > 0
        {}
        if finished > 0 {
            self.queue.retire_sends();
        }
        if self.window.owes_a_packet() && self.queue.has_room_to_send(STAMP) {
            self.greet();
        }
        self.count_work();
        finished > 0
    }

    fn recycle(&mut self) {
        let (spent, strays) = (std::mem::take(&mut self.spent), std::mem::take(&mut self.strays));
        self.attempt(|it| it.transport.recycle(spent));
        self.window.refill(spent - strays, |change| self.transport.resize(change));
    }

    /// Hands the queue's new work to the device. True if it took any.
    pub fn post(&mut self) -> bool {
        let posted = self.queue.has_waiting()
            && self.attempt(|it| it.transport.post(&mut it.queue, &mut it.control));
        self.queue.retire_sends();
        posted
    }

    #[inline]
    fn count_work(&mut self) {
        if self.queue.tally != [0; 3]
            && let Some(counters) = &self.counters
        {
            let counts = [Count::Posts, Count::Completions, Count::Repairs];
            for (count, amount) in counts.into_iter().zip(std::mem::take(&mut self.queue.tally)) {
                counters.add(count, amount);
            }
        }
    }

    /// Calls on the device unless it has failed, and keeps a failure for reading to report.
    #[inline]
    fn attempt<T: Default>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> T {
        if self.failure.is_some() {
            return T::default();
        }
        call(self).unwrap_or_else(|error| {
            self.failure = Some(error);
            T::default()
        })
    }

    /// Why nothing more will come, if so. That the peer has gone explains any other failure.
    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        self.control.ended.as_ref().or(self.failure.as_ref()).cloned().map_or(Ok(()), Err)
    }

    /// Tells the peer that this end closes because it was asked to.
    pub fn say_farewell(&mut self) {
        self.control.say(Control::FAREWELL);
    }

    /// Tells the peer that its credential is no longer admitted.
    pub fn say_expelled(&mut self) {
        self.control.say(Control::EXPELLED);
    }

    /// Gives back what only a busy connection needs. True if some is left for later.
    pub fn trim(&mut self) -> bool {
        self.window.narrow();
        self.outgoing.trim() | self.incoming.trim()
    }

    /// Queues a packet of the next `len` bytes of `source` and then `more`.
    ///
    /// # Safety
    /// They are mapped.
    #[inline]
    unsafe fn send_packet(
        &mut self,
        len: usize,
        source: &mut Span,
        more: &mut std::slice::Iter<Span>,
    ) {
        let (packet, stamp) = (self.queue.send(STAMP + len), self.window.stamp());
        // SAFETY: the queue has just set the packet aside, and the caller vouches for the rest.
        unsafe {
            packet.take(STAMP).copy_from(Span::of(stamp.as_bytes()));
            packet.skip(STAMP).fill_from(source, more);
        }
    }

    fn may_send(&self) -> bool {
        self.window.may_send() && self.queue.has_room_to_send(self.traits.packet)
    }
}

impl Link for Rdma {
    fn capabilities(&self) -> Capabilities {
        self.traits.capabilities
    }

    fn watch(&self, watch: &mut dyn FnMut(BorrowedFd, EventFlags) -> Result<()>) -> Result<()> {
        watch(self.transport.descriptor(), EventFlags::IN)?;
        self.control.stream.as_ref().map_or(Ok(()), |stream| stream.watch(watch))
    }

    fn signal(&mut self, events: EventFlags) {
        self.transport.signal();
        for word in self.control.hear(events) {
            self.attempt(|it| it.transport.hear(word, &mut it.queue, &mut it.control));
        }
    }

    fn poll_cost(&self) -> usize {
        self.traits.poll_cost
    }

    unsafe fn write(&mut self, spans: &[Span]) -> usize {
        let total: usize = spans.iter().map(|span| span.len()).sum();
        let (mut more, mut source, mut written) = (spans.iter(), Span::EMPTY, 0);
        while written < total && self.may_send() {
            let len = (total - written).min(self.traits.packet - STAMP);
            // SAFETY: the caller vouches for the spans.
            unsafe { self.send_packet(len, &mut source, &mut more) };
            written += len;
        }
        written
    }

    fn undelivered(&self) -> u64 {
        self.queue.sends().map(|packet| (packet.len() - STAMP) as u64).sum()
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Span> {
        while self.unread.is_empty() {
            let Some(packet) = self.transport.packet() else {
                return self.check_alive().map(|()| Span::EMPTY);
            };
            let mut stamp = Stamp::new_zeroed();
            if packet.len() >= STAMP {
                // SAFETY: the packet stays mapped until it is recycled.
                unsafe { Span::of_mut(stamp.as_mut_bytes()).copy_from(packet.take(STAMP)) };
            }
            match self.window.admit(stamp) {
                Ok(true) => self.unread = packet.skip(STAMP),
                Ok(false) => self.strays += 1,
                Err(error) => return Err(self.failure.insert(error).clone()),
            }
            self.spent += usize::from(self.unread.is_empty());
        }
        Ok(self.unread)
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.unread = self.unread.skip(count);
        self.spent += usize::from(count > 0 && self.unread.is_empty());
    }

    fn park(&mut self, wants_room: bool) -> bool {
        // Armed first, so that whatever the look after it misses does wake the poller.
        self.attempt(|it| it.transport.arm(&it.queue, &mut it.control));
        !self.advance()
            && !self.post()
            && !self.queue.has_finished()
            && (self.queue.is_fetching()
                || (self.unread.is_empty() && !self.transport.has_packet()))
            && !(wants_room && self.may_send())
            && self.check_alive().is_ok()
    }
}
