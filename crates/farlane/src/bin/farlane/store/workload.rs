//! What one thread of `farlane store initiator` does.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use farlane::Polls;
use farlane::store::{ErrorKind, Queue, Request};
use hdrhistogram::Histogram;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "the names are DOCA's")]
pub enum Strategy {
    ReadThroughputTest,
    WriteThroughputTest,
    ReadWriteDataValidityTest,
    ReadOnlyDataValidityTest,
}

impl Strategy {
    pub fn validates(self) -> bool {
        matches!(self, Self::ReadWriteDataValidityTest | Self::ReadOnlyDataValidityTest)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("none is hidden").get_name())
    }
}

pub struct Workload<'a> {
    pub strategy: Strategy,
    pub size: usize,
    pub depth: usize,
    pub batch: usize,
    pub validate_writes: bool,
    pub content: Option<&'a File>,
    pub stop: &'a AtomicBool,
}

/// One thread's part of it.
pub struct Share {
    pub queue: Queue,
    pub blocks: Range<u64>,
    pub operations: u64,
}

pub struct Tally {
    /// In nanoseconds, one for each operation.
    pub latencies: Histogram<u64>,
    pub verified: u64,
    pub time: Duration,
    pub polls: Polls,
}

/// What a block should hold.
#[derive(Clone, Copy)]
enum Content {
    /// Nobody looks.
    Any,
    Given,
    /// Bytes that follow from this seed and the block's number.
    Pattern(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Read,
    Write,
    /// The read that follows a write, and is not counted as an operation.
    ReadBack,
}

/// A buffer, and the request that it is in. Each has blocks of its own, so none overlap.
#[derive(Clone, Copy)]
struct Slot {
    block: u64,
    step: Step,
    content: Content,
    since: Instant,
    /// The operations that it still has to begin.
    left: u64,
}

struct Run<'a> {
    workload: &'a Workload<'a>,
    queue: Queue,
    blocks: Range<u64>,
    tally: Tally,
    /// Room for a block as it should be, and as it is.
    scratch: [Vec<u8>; 2],
}

impl Workload<'_> {
    pub fn run(&self, Share { queue, blocks, operations }: Share) -> Result<Tally> {
        let latencies = Histogram::new(3)?;
        let tally = Tally { latencies, verified: 0, time: Duration::ZERO, polls: Polls::default() };
        let (count, scratch) =
            (blocks.end - blocks.start, [vec![0; self.size], vec![0; self.size]]);
        let (mut run, start) =
            (Run { workload: self, queue, blocks, tally, scratch }, Instant::now());
        loop {
            let left = operations.saturating_sub(run.tally.latencies.len());
            let pattern = Content::Pattern(fastrand::u64(..));
            match self.strategy {
                Strategy::ReadThroughputTest => run.pass(Step::Read, Content::Any, left)?,
                Strategy::WriteThroughputTest if self.validate_writes => {
                    run.pass(Step::Write, pattern, left)?
                }
                Strategy::WriteThroughputTest => run.pass(Step::Write, Content::Any, left)?,
                Strategy::ReadOnlyDataValidityTest => {
                    run.pass(Step::Read, Content::Given, count)?
                }
                Strategy::ReadWriteDataValidityTest => {
                    run.pass(Step::Write, pattern, count)?;
                    run.pass(Step::Read, pattern, count)?;
                }
            }
            run.tally.time = start.elapsed();
            let is_done = run.flush()? && run.tally.latencies.len() >= operations;
            if is_done || self.stop.load(Ordering::Relaxed) {
                return Ok(Tally { polls: run.queue.polls(), ..run.tally });
            }
        }
    }
}

impl Run<'_> {
    /// Runs operations over the blocks in turn. It ends early if writes were lost, or on a signal.
    fn pass(&mut self, step: Step, content: Content, operations: u64) -> Result<()> {
        let (Range { start: first, end }, mut now) = (self.blocks.clone(), Instant::now());
        let width = (self.workload.depth as u64).min(end - first);
        let slot = |index| {
            let left = operations / width + u64::from(index < operations % width);
            Slot { block: first + index, step, content, since: now, left }
        };
        let mut slots: Vec<_> = (0..width).map(slot).collect();
        let (mut ready, mut completions): (Vec<_>, _) = ((0..slots.len()).collect(), Vec::new());
        loop {
            let goes_on =
                !self.workload.stop.load(Ordering::Relaxed) && self.queue.check_writes().is_ok();
            for batch in ready.chunks(self.workload.batch).filter(|_| goes_on) {
                batch.iter().try_for_each(|&index| self.begin(index, &mut slots[index], now))?;
                self.queue.submit();
            }
            if self.queue.is_empty() {
                return Ok(());
            }
            ready.clear();
            self.queue.poll(&mut completions, None)?;
            now = Instant::now();
            for completion in completions.drain(..) {
                let (index, slot) = (completion.tag as usize, &mut slots[completion.tag as usize]);
                completion.result?;
                self.end(index, slot, now)?;
                if slot.step == Step::Write
                    && self.workload.validate_writes
                    && matches!(content, Content::Pattern(_))
                {
                    slot.step = Step::ReadBack;
                } else {
                    let next = slot.block + width;
                    (slot.step, slot.block) =
                        (step, if next < end { next } else { first + index as u64 });
                }
                ready.push(index);
            }
        }
    }

    fn begin(&mut self, index: usize, slot: &mut Slot, now: Instant) -> Result<()> {
        match slot.step {
            Step::ReadBack => {}
            _ if slot.left == 0 => return Ok(()),
            _ => (slot.left, slot.since) = (slot.left - 1, now),
        }
        let (size, is_write) = (self.workload.size, slot.step == Step::Write);
        if let (Content::Pattern(seed), Step::Write, Strategy::WriteThroughputTest) =
            (slot.content, slot.step, self.workload.strategy)
        {
            // A block is written many times, and must not pass for what it held before.
            slot.content = Content::Pattern(seed.wrapping_add(1 << 40));
        }
        if self.expect(slot)? {
            // A read that brought nothing must not pass either.
            if !is_write {
                self.scratch[0].iter_mut().for_each(|byte| *byte = !*byte);
            }
            self.queue.memory().write_at(index * size, &self.scratch[0])?;
        }
        let request = if is_write { Request::write } else { Request::read };
        Ok(self.queue.push(
            index as u64,
            request(slot.block * size as u64, index * size..(index + 1) * size),
        )?)
    }

    fn end(&mut self, index: usize, slot: &Slot, now: Instant) -> Result<()> {
        if slot.step != Step::ReadBack {
            self.tally.latencies.record((now - slot.since).as_nanos() as u64)?;
        }
        if slot.step != Step::Write && self.queue.check_writes().is_ok() && self.expect(slot)? {
            let [expected, found] = &mut self.scratch;
            self.queue.memory().read_at(index * self.workload.size, found)?;
            ensure!(found == expected, "block {} does not hold what it should", slot.block);
            self.tally.verified += 1;
        }
        Ok(())
    }

    /// Puts what a slot's block should hold in the scratch room. False if that does not matter.
    fn expect(&mut self, slot: &Slot) -> Result<bool> {
        let bytes = &mut self.scratch[0];
        match (slot.content, self.workload.content) {
            (Content::Any, _) => return Ok(false),
            (Content::Given, None) => bytes.fill(0),
            (Content::Given, Some(file)) => {
                file.read_exact_at(bytes, slot.block * self.workload.size as u64).with_context(
                    || format!("cannot read block {} of --storage-plain-content", slot.block),
                )?
            }
            (Content::Pattern(seed), _) => {
                fastrand::Rng::with_seed(seed.wrapping_add(slot.block)).fill(bytes)
            }
        }
        Ok(true)
    }

    /// False if writes were lost, so that what was being checked must be written again.
    fn flush(&mut self) -> Result<bool> {
        let mut completions = Vec::new();
        self.queue.push(0, Request::flush())?;
        self.queue.poll(&mut completions, None)?;
        match completions.remove(0).result {
            Err(error) if error.kind() == ErrorKind::WritesLost => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }
}
