//! The memory through which a queue's data passes when the volume cannot use its initiator's.
//!
//! A write is fetched whole before any of it reaches the volume, so a connection that breaks
//! tears nothing. Transfers are gathered, so that a burst of requests costs one operation each way.

use std::collections::VecDeque;
use std::ops::Range;

use farlane_fabric::{Batch, Block, ConnectionId, Domain, Import, Op, Region, Rights};
use memmap2::MmapOptions;

use super::disks::Task;
use crate::Result;
use crate::error::During;
use crate::limits::STAGING;

/// What each task's room is a multiple of, which suits direct I/O.
const UNIT: usize = 4096;

/// Set in the tag of an operation that fetches. The rest counts its blocks.
const FETCH: u64 = 1 << 63;

pub(super) struct Staging {
    region: Region,
    memory: Import,
    room: Room,
    /// The last task to ask found no room, and none has been freed since.
    is_full: bool,
    is_used: bool,
    /// Writes that wait for their data, and reads whose data is on its way, in the order posted.
    fetching: VecDeque<Task>,
    delivering: VecDeque<Task>,
    /// The blocks of the last of those, which have not been posted yet.
    to_fetch: Vec<Block>,
    to_deliver: Vec<Block>,
}

impl Staging {
    pub fn new(domain: &Domain, memory: Import) -> Result<Self> {
        let pages = MmapOptions::new().len(STAGING).map_anon().during("map staging memory")?;
        Ok(Self {
            region: domain.register(pages, Rights::LOCAL_WRITE)?,
            memory,
            room: Room::new(STAGING),
            is_full: false,
            is_used: true,
            fetching: VecDeque::new(),
            delivering: VecDeque::new(),
            to_fetch: Vec::new(),
            to_deliver: Vec::new(),
        })
    }

    /// Gives a task room, if there is any, and puts there what its request carried.
    pub fn place(&mut self, mut task: Task, carried: &[u8]) -> Option<Task> {
        task.staged = self.room.take((task.job.request.len as usize).next_multiple_of(UNIT));
        (self.is_full, self.is_used) = (task.staged.is_none(), true);
        task.job.bytes = self.region.as_ptr().wrapping_add(task.staged?);
        self.region.write_at(task.staged?, carried).expect("it carried no more than its length");
        Some(task)
    }

    pub fn release(&mut self, task: &Task) {
        let Block { local, len, .. } = self.block(task);
        self.room.give(local..local + len.next_multiple_of(UNIT));
        self.is_full = false;
    }

    fn block(&self, task: &Task) -> Block {
        let (request, base) = (task.job.request, self.memory.descriptor().base());
        let local = task.staged.expect("the task was placed");
        Block { local, remote: base + request.memory, len: request.len as usize }
    }

    /// Has a write's data brought from the initiator.
    pub fn fetch(&mut self, task: Task) {
        self.to_fetch.push(self.block(&task));
        self.fetching.push_back(task);
    }

    /// Has a read's data taken to the initiator, and its room released after that.
    pub fn deliver(&mut self, task: Task) {
        self.to_deliver.push(self.block(&task));
        self.delivering.push_back(task);
    }

    pub fn has_transfers(&self) -> bool {
        !self.to_fetch.is_empty() || !self.to_deliver.is_empty()
    }

    /// Starts the transfers that have been gathered.
    pub fn post(&mut self, batch: &mut Batch, id: ConnectionId) -> farlane_fabric::Result<()> {
        let local = self.region.local_key();
        if !self.to_fetch.is_empty() {
            let tag = FETCH | self.to_fetch.len() as u64;
            batch.post(id, tag, Op::read_blocks(local, &self.memory, &self.to_fetch))?;
            self.to_fetch.clear();
        }
        if !self.to_deliver.is_empty() {
            let tag = self.to_deliver.len() as u64;
            batch.post(id, tag, Op::write_blocks(local, &self.memory, &self.to_deliver))?;
            self.to_deliver.clear();
        }
        Ok(())
    }

    /// Takes the completion of a transfer, and says how many writes now have their data.
    pub fn complete(&mut self, tag: u64) -> u64 {
        if tag & FETCH != 0 {
            return tag & !FETCH;
        }
        for _ in 0..tag {
            let task = self.delivering.pop_front().expect("completions come in the order posted");
            self.release(&task);
        }
        0
    }

    pub fn next_fetched(&mut self) -> Task {
        self.fetching.pop_front().expect("completions come in the order posted")
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    pub fn is_empty(&self) -> bool {
        self.room.0.first() == Some(&(0..STAGING))
    }

    /// Whether it is empty, and has not been used since the last call.
    pub fn has_rested(&mut self) -> bool {
        !std::mem::take(&mut self.is_used) && self.is_empty()
    }
}

/// The free ranges, in order and apart. Taking the lowest that fits keeps to the same few pages,
/// which stay in the cache.
struct Room(Vec<Range<usize>>);

impl Room {
    fn new(len: usize) -> Self {
        Self(std::iter::once(0..len).collect())
    }

    fn take(&mut self, len: usize) -> Option<usize> {
        let index = self.0.iter().position(|free| free.len() >= len)?;
        let start = self.0[index].start;
        self.0[index].start += len;
        if self.0[index].is_empty() {
            self.0.remove(index);
        }
        Some(start)
    }

    fn give(&mut self, mut range: Range<usize>) {
        let index = self.0.partition_point(|free| free.start < range.start);
        if self.0.get(index).is_some_and(|next| next.start == range.end) {
            range.end = self.0.remove(index).end;
        }
        match self.0[..index].last_mut() {
            Some(previous) if previous.end == range.start => previous.end = range.end,
            _ => self.0.insert(index, range),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn room_is_never_given_twice_and_all_comes_back(
            steps in prop::collection::vec((any::<bool>(), 1..20usize), 0..200)
        ) {
            let (mut room, mut taken) = (Room::new(100), Vec::<Range<usize>>::new());
            for (gives, number) in steps {
                if gives && !taken.is_empty() {
                    room.give(taken.swap_remove(number % taken.len()));
                } else if let Some(start) = room.take(number) {
                    prop_assert!(taken.iter().all(|it| it.end <= start || start + number <= it.start));
                    taken.push(start..start + number);
                }
            }
            taken.into_iter().for_each(|range| room.give(range));
            prop_assert_eq!(room.take(100), Some(0));
        }
    }
}
