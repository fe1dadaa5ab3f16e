//! Requests, as a program describes them, and what they come to.

use std::ops::Range;

use crate::wire::io::{self, Operation};
use crate::{ErrorKind, Map, Result};

/// Something to [push](crate::Queue::push) on a queue. It gives exactly one completion.
///
/// Its range in the volume starts and ends at a multiple of 512 or at the volume's end.
///
/// Requests that are in flight together are carried out in any order. If they overlap and one of
/// them changes the volume, the result is undefined in the sectors that they share.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    operation: Operation,
    through: bool,
    offset: u64,
    /// In memory if it moves data, and otherwise in the volume.
    range: Range<u64>,
}

impl Request {
    #[inline]
    fn transfer(operation: Operation, offset: u64, memory: Range<usize>) -> Self {
        Self { operation, through: false, offset, range: memory.start as u64..memory.end as u64 }
    }

    fn on(operation: Operation, range: Range<u64>) -> Self {
        Self { operation, through: false, offset: range.start, range }
    }

    /// Fills a range of the queue's memory from `offset` in the volume.
    #[inline]
    pub fn read(offset: u64, memory: Range<usize>) -> Self {
        Self::transfer(Operation::Read, offset, memory)
    }

    /// Writes a range of the queue's memory, which must not change until the completion, at
    /// `offset` in the volume.
    #[inline]
    pub fn write(offset: u64, memory: Range<usize>) -> Self {
        Self::transfer(Operation::Write, offset, memory)
    }

    /// Makes durable every change to the volume that completed before this was pushed, on
    /// whichever queue.
    ///
    /// What a killed target had lost by then is reported only to the queue that wrote it. So a
    /// program that writes on several queues flushes each of them.
    pub fn flush() -> Self {
        Self::on(Operation::Flush, 0..0)
    }

    /// Makes a range read as zeros, and frees its space where the medium can.
    pub fn trim(range: Range<u64>) -> Self {
        Self::on(Operation::Trim, range)
    }

    /// Makes a range read as zeros, and keeps space for it where the medium can.
    pub fn write_zeroes(range: Range<u64>) -> Self {
        Self::on(Operation::WriteZeroes, range)
    }

    /// Asks which parts of a range hold data. The completion has the [`Map`].
    pub fn map(range: Range<u64>) -> Self {
        Self::on(Operation::Map, range)
    }

    /// Makes a write, a trim or a write of zeroes durable by the time that it completes.
    pub fn through(self) -> Self {
        Self { through: true, ..self }
    }

    #[inline]
    pub(super) fn to_wire(&self) -> Result<io::Request> {
        let Self { operation, through, offset, ref range } = *self;
        let len = range.end.checked_sub(range.start).ok_or_else(|| {
            ErrorKind::Invalid.because(format_args!("the range {range:?} ends before it starts"))
        })?;
        let memory = if operation.moves_data() { range.start } else { 0 };
        Ok(io::Request { operation, through, offset, len, memory })
    }
}

/// The end of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The tag that it was pushed with.
    pub tag: u64,
    /// How it went.
    pub result: Result<()>,
    /// The answer to a [`Request::map`] that succeeded.
    pub map: Option<Map>,
}
