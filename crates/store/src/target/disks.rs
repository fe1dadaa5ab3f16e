//! Jobs that may block: reads and writes go to the worker's io_uring, and all else to their
//! volume's threads. Where there is no io_uring, everything does.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use farlane_fabric::ConnectionId;
use io_uring::{IoUring, opcode, types};
use slab::Slab;

use super::worker::Order;
use crate::crew::{Desk, Mailbox};
use crate::error::During;
use crate::volume::{Flight, Job, Volume};
use crate::wire::io::{Operation, Outcome, Request};

/// The tasks that the ring takes at once, and so the room that it needs for completions.
const IN_RING: u32 = 1024;
const SUBMISSIONS: u32 = 256;

/// Whom a task goes back to.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Queue(ConnectionId),
    Visitor(usize),
}

/// A request that has begun.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub owner: Owner,
    pub tag: u32,
    pub job: Job,
    /// Its offset in the queue's staging memory, if its bytes are there.
    pub staged: Option<usize>,
}

impl Task {
    #[inline]
    pub fn awaits_data(&self, carried: &[u8]) -> bool {
        self.staged.is_some()
            && self.job.request.operation == Operation::Write
            && carried.is_empty()
    }
}

pub(super) struct Disks {
    ring: Option<IoUring>,
    in_ring: Slab<(Task, Flight)>,
    /// The ring has entries that the kernel has not taken.
    is_behind: bool,
    /// The tasks that will come back as orders.
    pub on_threads: usize,
    worker: Mailbox<Order>,
}

impl Disks {
    pub fn new(desk: &mut Desk<Order>) -> Self {
        // A filter of system calls may let a ring be made, and not be entered.
        let ring = (IoUring::builder().setup_cqsize(IN_RING).build(SUBMISSIONS))
            .and_then(|ring| ring.submit().map(|_| ring))
            .inspect_err(|error| {
                tracing::info!("threads do the file I/O, since io_uring fails: {error}")
            })
            .ok()
            .filter(|ring| desk.poller.watch(ring.as_fd(), 0).is_ok());
        Self {
            ring,
            in_ring: Slab::new(),
            is_behind: false,
            on_threads: 0,
            worker: desk.mailbox.clone(),
        }
    }

    /// The task comes back from [`reap`](Self::reap), or as an order.
    ///
    /// # Safety
    /// Until then, the job's bytes stay mapped, and for a read may be overwritten.
    pub unsafe fn start(&mut self, volume: &Arc<Volume>, task: Task) {
        if self.ring.as_mut().is_some_and(|ring| ring.submission().is_full()) {
            self.submit();
        }
        let flight = Flight::new(volume, &task.job.request);
        if let (Some(ring), Some(file)) = (&mut self.ring, flight.descriptor(&task.job.request))
            && self.in_ring.len() < IN_RING as usize
        {
            let (Job { request: Request { operation, offset, len, .. }, bytes, parts }, file) =
                (task.job, types::Fd(file));
            let entry = match (operation == Operation::Read, parts) {
                (true, 0) => opcode::Read::new(file, bytes, len as u32).offset(offset).build(),
                (false, 0) => opcode::Write::new(file, bytes, len as u32).offset(offset).build(),
                (true, _) => opcode::Readv::new(file, bytes.cast(), parts).offset(offset).build(),
                (false, _) => opcode::Writev::new(file, bytes.cast(), parts).offset(offset).build(),
            };
            let entry = entry.user_data(self.in_ring.vacant_key() as u64);
            // SAFETY: the caller vouches for the bytes, and the flight that is kept here keeps
            // the file open.
            if unsafe { ring.submission().push(&entry) }.is_ok() {
                self.in_ring.insert((task, flight));
                self.is_behind = true;
                // An idle disk starts on the first of a burst, and the rest follow in ever larger
                // groups. Held back for one system call, they would leave it waiting.
                if ring.submission().len() * 2 >= self.in_ring.len() {
                    self.submit();
                }
                return;
            }
        }
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.start_on_thread(flight, task) };
    }

    /// # Safety
    /// As for [`start`](Self::start).
    unsafe fn start_on_thread(&mut self, flight: Flight, task: Task) {
        self.on_threads += 1;
        let worker = self.worker.clone();
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            flight.run_later(task.job, move |outcome| worker.post(Order::Finished(task, outcome)))
        };
    }

    /// Hands the kernel what has been started. What it does not take now is offered again.
    #[inline]
    pub fn submit(&mut self) {
        if let Some(ring) = self.ring.as_mut().filter(|_| self.is_behind) {
            let _ = ring.submit();
            self.is_behind = !ring.submission().is_empty();
        }
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.on_threads > 0 || !self.in_ring.is_empty()
    }

    /// The next task that the ring has finished.
    #[inline]
    pub fn reap(&mut self) -> Option<(Task, Outcome)> {
        while !self.in_ring.is_empty() {
            let entry = self.ring.as_mut()?.completion().next()?;
            let (task, flight) = self.in_ring.remove(entry.user_data() as usize);
            let Request { operation, offset, len, .. } = task.job.request;
            match -entry.result() {
                _ if i64::from(entry.result()) == len as i64 => return Some((task, Ok(None))),
                errno @ (libc::EIO | libc::ENOSPC | libc::EDQUOT) => {
                    let verb = if operation == Operation::Read { "read" } else { "write" };
                    let action = format_args!("{verb} {len} bytes at offset {offset}");
                    return Some((task, Err(io::Error::from_raw_os_error(errno)).during(action)));
                }
                // It fell short, or was refused for a reason of the ring's own. A plain call
                // finishes it, or finds out why not.
                // SAFETY: the task has not come back yet, so its bytes are still vouched for.
                _ => unsafe { self.start_on_thread(flight, task) },
            }
        }
        None
    }
}
