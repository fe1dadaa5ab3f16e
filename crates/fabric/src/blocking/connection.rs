//! A connection with blocking calls.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Deadline, Endpoint};
use crate::counters::{Count, Counters};
use crate::memory::Span;
use crate::op::Way;
use crate::region::{Atomic, Mapped, Route};
use crate::{Block, Op, Options, Outcome, Rejected, Result};
use crate::{Buffer, Completion, Descriptor, Domain, Error, Import, Info, Lane, Local, Message};

/// One connection, for messages and for operations on any of the peer's regions. Each call
/// returns when it is done. Dropping it closes it, and waits for what was sent to go out.
pub struct Connection {
    pub(crate) endpoint: Endpoint,
    info: Arc<Info>,
    /// `None` if it had ended before it was accepted.
    counters: Option<Arc<Counters>>,
    timeout: Option<Duration>,
}

impl Domain {
    /// Connects to a listener, waiting up to `timeout` for one to appear.
    pub fn connect(&self, address: &str, timeout: Duration) -> Result<Connection> {
        self.connect_with(address, &Options::new().timeout(timeout))
    }

    /// As [`connect`](Self::connect), with more settings.
    pub fn connect_with(&self, address: &str, options: &Options) -> Result<Connection> {
        let mut endpoint = Endpoint::dial(self, address, options)?;
        loop {
            match endpoint.info.clone() {
                Some(info) => return Ok(Connection::new(endpoint, info)),
                None => endpoint.check_open().and_then(|()| endpoint.pump(true, None))?,
            };
        }
    }
}

impl Connection {
    pub(super) fn new(mut endpoint: Endpoint, info: Arc<Info>) -> Self {
        let counters = endpoint.poller.counters(endpoint.id).ok();
        Self { endpoint, info, counters, timeout: None }
    }

    /// Who the peer is, which lane was taken, and why no faster one.
    pub fn info(&self) -> &Arc<Info> {
        &self.info
    }

    /// The lane that was taken.
    pub fn lane(&self) -> Lane {
        self.info.lane
    }

    /// Limits how long each later call waits; by default it waits for as long as the peer lives.
    ///
    /// An operation that times out ends the connection, since nothing less makes sure that it
    /// touches no more memory. Other calls that time out have done nothing.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Sends a copy of `bytes`, waiting for credit if need be. See [`Poller::send`](crate::Poller::send).
    #[inline]
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.until_taken(|Endpoint { poller, id, .. }| poller.send(*id, bytes))
    }

    /// Borrows a buffer to fill and send. See [`Poller::buffer`](crate::Poller::buffer).
    pub fn buffer(&mut self, len: usize) -> Result<Buffer> {
        self.endpoint.check_open()?;
        self.endpoint.poller.buffer(self.endpoint.id, len)
    }

    /// Sends a buffer without copying it, waiting for credit if need be.
    pub fn send_buffer(&mut self, buffer: Buffer) -> Result<(), Rejected> {
        let mut buffer = Some(buffer);
        let sent = self.until_taken(|endpoint| endpoint.offer(&mut buffer));
        sent.map_err(|error| Rejected { error, buffer })
    }

    /// Tells the peer's program `value`, after every earlier write. See [`Poller::notify`](crate::Poller::notify).
    pub fn notify(&mut self, value: u64) -> Result<()> {
        self.until_taken(|Endpoint { poller, id, .. }| poller.notify(*id, value))
    }

    /// The next message. After the last one, it gives the reason that the connection ended.
    #[inline]
    pub fn receive(&mut self) -> Result<Message> {
        self.until_arrived(Endpoint::take_message)
    }

    /// The value of the next notification.
    pub fn wait(&mut self) -> Result<u64> {
        self.until_arrived(Endpoint::take_notification)
    }

    /// Gets a region of the peer's ready for operations.
    pub fn import(&mut self, descriptor: &Descriptor) -> Result<Import> {
        Ok(self.finish(Op::import(descriptor))?.into_import().expect("an import gives one"))
    }

    /// Fills `bytes` from `address`.
    #[inline]
    pub fn read(&mut self, import: &Import, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is this call's to overwrite.
        unsafe { self.transfer(Way::Read, import, address, Span::of_mut(bytes)) }
    }

    /// Copies `bytes` to `address`.
    #[inline]
    pub fn write(&mut self, import: &Import, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice is borrowed for this call, and a write only reads it.
        unsafe { self.transfer(Way::Write, import, address, Span::of(bytes)) }
    }

    /// Fills many blocks of `bytes` at once. See [`Op::read_blocks`].
    pub fn read_blocks(
        &mut self,
        import: &Import,
        blocks: &[Block],
        bytes: &mut [u8],
    ) -> Result<()> {
        // SAFETY: the slice is this call's to overwrite, and `run` waits for the completion.
        let local = unsafe { Local::borrowed(Span::of_mut(bytes)) };
        self.finish(Op::read_blocks(local, import, blocks)).map(drop)
    }

    /// Copies many blocks of `bytes` at once. See [`Op::write_blocks`].
    pub fn write_blocks(&mut self, import: &Import, blocks: &[Block], bytes: &[u8]) -> Result<()> {
        // SAFETY: likewise, and a write only reads it.
        let local = unsafe { Local::borrowed(Span::of(bytes)) };
        self.finish(Op::write_blocks(local, import, blocks)).map(drop)
    }

    /// See [`Op::fetch_add`].
    #[inline]
    pub fn fetch_add(&mut self, import: &Import, address: u64, addend: u64) -> Result<u64> {
        self.atomic(import, address, Atomic::FetchAdd(addend))
    }

    /// See [`Op::compare_swap`].
    #[inline]
    pub fn compare_swap(
        &mut self,
        import: &Import,
        address: u64,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.atomic(import, address, Atomic::CompareSwap { expected, new })
    }

    /// Waits until every earlier message and notification has arrived.
    pub fn flush(&mut self) -> Result<()> {
        self.finish(Op::flush()).map(drop)
    }

    /// Carries out any operation.
    pub fn run(&mut self, op: Op) -> Result<Completion, Rejected> {
        let mut deadline = Deadline::new(self.timeout);
        if let Err(error) = self.make_room_for(&op, &mut deadline) {
            return Err(op.reject(error));
        }
        let endpoint = &mut self.endpoint;
        endpoint.poller.post(endpoint.id, 0, op)?;
        let mut failure = None;
        // No way leads out of here before the completion: `transfer` relies on that.
        loop {
            if let Some(mut completion) = endpoint.completions.pop_front() {
                completion.result = completion.result.map_err(|error| failure.unwrap_or(error));
                return Ok(completion);
            }
            let left = if failure.is_some() { Ok(None) } else { deadline.left() };
            if let Err(error) = left.and_then(|left| endpoint.pump(false, left)) {
                endpoint.poller.abort(endpoint.id);
                failure.get_or_insert(error);
            }
        }
    }

    fn make_room_for(&mut self, op: &Op, deadline: &mut Deadline) -> Result<()> {
        while !self.endpoint.has_room_for(op)? {
            self.endpoint.pump(false, deadline.left()?)?;
        }
        Ok(())
    }

    fn finish(&mut self, op: Op) -> Result<Outcome> {
        self.run(op)?.result
    }

    /// The mapping to use directly. Nothing is ever pending here that it could overtake, so
    /// the poller need not be involved.
    #[inline]
    fn mapping<'a>(&self, import: &'a Import, for_atomic: bool) -> Option<(&'a Mapped, &Counters)> {
        let usable = self.endpoint.poller.check_ours().is_ok() && import.is_of(self.endpoint.id);
        let Route::Mapped(mapped) = import.route(for_atomic) else { return None };
        Some((mapped, self.counters.as_deref().filter(|counters| usable && counters.is_open())?))
    }

    /// # Safety
    /// `local` is mapped for this call, and for a read may be overwritten.
    #[inline]
    unsafe fn transfer(
        &mut self,
        way: Way,
        import: &Import,
        address: u64,
        local: Span,
    ) -> Result<()> {
        if let Some((mapped, counters)) = self.mapping(import, false) {
            // SAFETY: the caller vouches for the local side.
            unsafe { mapped.transfer(way, address, local) }?;
            counters.add(Count::Operations, 1);
            counters.add(way.count(), local.len() as u64);
            return Ok(());
        }
        // SAFETY: likewise, and `run` does not return before the completion.
        let local = unsafe { Local::borrowed(local) };
        let op = if way == Way::Read {
            Op::read(local, import, address)
        } else {
            Op::write(local, import, address)
        };
        self.finish(op).map(drop)
    }

    #[inline]
    fn atomic(&mut self, import: &Import, address: u64, atomic: Atomic) -> Result<u64> {
        if let Some((mapped, counters)) = self.mapping(import, true) {
            return mapped.atomic(address, atomic).inspect(|_| counters.add(Count::Operations, 1));
        }
        Ok(self.finish(Op::atomic(import, address, atomic))?.value().expect("an atomic gives one"))
    }

    #[inline]
    fn until_taken(&mut self, mut offer: impl FnMut(&mut Endpoint) -> Result<()>) -> Result<()> {
        let mut deadline = Deadline::new(self.timeout);
        loop {
            self.endpoint.check_open()?;
            match offer(&mut self.endpoint) {
                Err(Error::Full) => self.endpoint.pump(false, deadline.left()?)?,
                result => return result,
            };
        }
    }

    #[inline]
    fn until_arrived<T>(&mut self, take: impl Fn(&mut Endpoint) -> Result<Option<T>>) -> Result<T> {
        let mut deadline = Deadline::new(self.timeout);
        loop {
            match take(&mut self.endpoint)? {
                Some(arrival) => return Ok(arrival),
                None => self.endpoint.pump(true, deadline.left()?)?,
            };
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.info.peer)
            .field("lane", &self.info.lane)
            .finish()
    }
}
