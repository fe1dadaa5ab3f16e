//! A volume with plain calls.

use std::ops::Range;

use super::{Completion, Memory, Options, Queue, Request};
use crate::limits::{MAX_TRANSFER, SECTOR};
use crate::{ErrorKind, Result, VolumeInfo};

/// A long call is made of requests of this length, so that its parts overlap in time.
const PART: usize = 512 << 10;

/// A volume whose calls return when they are done. Each copies its bytes once more than a
/// [`Queue`] would, and all else that is said there and at [`Request`] holds here.
///
/// A range starts and ends at a multiple of 512 or at the volume's end. One that does not, or
/// that passes the end, is refused and changes nothing.
#[derive(Debug)]
pub struct Volume {
    queue: Queue,
    completions: Vec<Completion>,
}

impl Volume {
    /// Opens the volume that `address` names, such as `far:///disk`.
    pub fn open(address: &str, options: &Options) -> Result<Self> {
        let queue = Queue::open(address, &Memory::new(MAX_TRANSFER)?, options)?;
        Ok(Self { queue, completions: Vec::new() })
    }

    /// The volume, as it was when this last connected.
    pub fn info(&self) -> &VolumeInfo {
        self.queue.info()
    }

    /// The peer and the lane of the last connection.
    pub fn connection(&self) -> &farlane_fabric::Info {
        self.queue.connection()
    }

    /// Fills `bytes` from the volume.
    pub fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.check(offset, bytes.len())?;
        for (index, round) in bytes.chunks_mut(MAX_TRANSFER).enumerate() {
            self.transfer(offset + (index * MAX_TRANSFER) as u64, round.len(), Request::read)?;
            self.queue.memory().read_at(0, round)?;
        }
        Ok(())
    }

    /// Copies `bytes` into the volume. They are durable after the next [`flush`](Self::flush).
    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write(offset, bytes, Request::write)
    }

    /// Copies `bytes` into the volume, and returns when they are durable.
    pub fn write_through_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write(offset, bytes, |offset, memory| Request::write(offset, memory).through())
    }

    /// See [`Request::flush`].
    pub fn flush(&mut self) -> Result<()> {
        self.run(Request::flush()).map(drop)
    }

    /// See [`Request::trim`].
    pub fn trim(&mut self, range: Range<u64>) -> Result<()> {
        self.run(Request::trim(range)).map(drop)
    }

    /// See [`Request::write_zeroes`].
    pub fn write_zeroes(&mut self, range: Range<u64>) -> Result<()> {
        self.run(Request::write_zeroes(range)).map(drop)
    }

    /// See [`Request::map`].
    pub fn map(&mut self, range: Range<u64>) -> Result<crate::Map> {
        Ok(self.run(Request::map(range))?.map.expect("a map gives one"))
    }

    fn write(
        &mut self,
        offset: u64,
        bytes: &[u8],
        request: fn(u64, Range<usize>) -> Request,
    ) -> Result<()> {
        // A read that was given up must not land on what is about to be written.
        self.settle()?;
        self.queue.reconnect()?;
        self.check(offset, bytes.len())?;
        for (index, round) in bytes.chunks(MAX_TRANSFER).enumerate() {
            self.queue.memory().write_at(0, round)?;
            self.transfer(offset + (index * MAX_TRANSFER) as u64, round.len(), request)?;
        }
        Ok(())
    }

    /// Has the target judge a range whose parts could otherwise fare differently.
    fn check(&mut self, offset: u64, len: usize) -> Result<()> {
        let end = offset.checked_add(len as u64).ok_or_else(|| {
            ErrorKind::OutOfRange.because(format_args!("no volume reaches offset {offset}"))
        })?;
        let is_usual = end <= self.info().size && (offset | end).is_multiple_of(SECTOR);
        if (1..=PART).contains(&len) || (is_usual && len > 0) {
            Ok(())
        } else {
            self.map(offset..end).map(drop)
        }
    }

    fn transfer(
        &mut self,
        offset: u64,
        len: usize,
        request: fn(u64, Range<usize>) -> Request,
    ) -> Result<()> {
        self.settle()?;
        for start in (0..len).step_by(PART) {
            self.queue.push(0, request(offset + start as u64, start..len.min(start + PART)))?;
        }
        self.wait()?;
        self.completions.drain(..).try_for_each(|completion| completion.result)
    }

    fn run(&mut self, request: Request) -> Result<Completion> {
        self.settle()?;
        self.queue.push(0, request)?;
        self.wait()?;
        let completion = self.completions.pop().expect("a request gives one");
        completion.result.clone().map(|()| completion)
    }

    /// Finishes the requests of a call that was interrupted. A loss is told only once, so it is kept.
    fn settle(&mut self) -> Result<()> {
        self.wait()?;
        let mut errors = self.completions.drain(..).filter_map(|it| it.result.err());
        errors.find(|error| error.kind() == ErrorKind::WritesLost).map_or(Ok(()), Err)
    }

    fn wait(&mut self) -> Result<()> {
        while !self.queue.is_empty() {
            self.queue.poll(&mut self.completions, None)?;
        }
        Ok(())
    }
}
