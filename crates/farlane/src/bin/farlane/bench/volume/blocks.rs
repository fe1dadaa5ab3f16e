//! Random blocks of a volume, each of which says at both ends which block it is.
//!
//! A timed read checks those two stamps. After the timing, every byte is read and compared.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use farlane::Address;
use farlane::store::{Completion, Medium, Memory, Options, Queue, Request};

use crate::bench::measure::{self, Meter, Reading};

pub const BLOCK: usize = 4096;
pub const SIZE: u64 = 256 << 20;
const COUNT: u64 = SIZE / BLOCK as u64;
const DEPTH: usize = 32;

/// How many blocks a request has when all are filled or verified.
const RUN: usize = 256;

/// Set in the stamps of a block that a timed write has reached.
const REWRITTEN: u64 = 1 << 63;

/// What lies between the stamps.
pub fn body() -> [u8; BLOCK] {
    let mut bytes = [0; BLOCK];
    fastrand::Rng::with_seed(7460).fill(&mut bytes);
    bytes
}

pub fn stamp(bytes: &mut [u8], stamp: u64) {
    for offset in [0, BLOCK - 8] {
        bytes[offset..][..8].copy_from_slice(&stamp.to_le_bytes());
    }
}

/// A file of all the blocks. One that is there is used only if this made it.
pub fn file(path: &Path) -> Result<File> {
    let (mut options, mut bytes) = (File::options(), body());
    let file = match options.read(true).write(true).clone().create_new(true).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let (file, mut first) = (options.open(path)?, [0; BLOCK]);
            let is_ours = file.metadata()?.len() == SIZE
                && file.read_exact_at(&mut first, 0).is_ok()
                && first[8..BLOCK - 8] == bytes[8..BLOCK - 8];
            ensure!(is_ours, "it has other data, which would be overwritten; name a new file");
            return Ok(file);
        }
        file => file?,
    };
    let mut writer = BufWriter::with_capacity(RUN * BLOCK, &file);
    for block in 0..COUNT {
        stamp(&mut bytes, block);
        writer.write_all(&bytes)?;
    }
    writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
    Ok(file)
}

pub struct Blocks {
    queue: Queue,
    random: fastrand::Rng,
    completions: Vec<Completion>,
    /// Which blocks must show that they were written.
    rewritten: Vec<bool>,
}

impl Blocks {
    fn new(queue: Queue) -> Result<Self> {
        queue.memory().write_at(0, &body().repeat(RUN))?;
        let (random, rewritten) = (fastrand::Rng::with_seed(1), vec![false; COUNT as usize]);
        Ok(Self { queue, random, completions: Vec::new(), rewritten })
    }

    fn empty(address: &Address, medium: Medium) -> Result<Self> {
        let memory = Memory::new(RUN * BLOCK)?;
        Self::new(Queue::draft(&address.to_string(), SIZE, medium, &memory, &Options::new())?)
    }

    pub fn draft(address: &Address, medium: Medium) -> Result<Self> {
        let mut blocks = Self::empty(address, medium)?;
        for first in (0..COUNT).step_by(RUN) {
            (0..RUN).try_for_each(|slot| blocks.set_stamps(slot, first + slot as u64))?;
            blocks.run(Request::write(first * BLOCK as u64, 0..RUN * BLOCK))?;
        }
        blocks.run(Request::flush())?;
        Ok(blocks)
    }

    /// A queue that has been used, on a volume that takes no memory.
    pub fn idle(address: &Address) -> Result<Self> {
        let mut blocks = Self::empty(address, Medium::File)?;
        blocks.run(Request::read(0, 0..RUN * BLOCK))?;
        Ok(blocks)
    }

    /// Opens a [`file`] that a node serves.
    pub fn open(address: &Address, is_direct: bool) -> Result<Self> {
        let queue = Queue::open(&address.to_string(), &Memory::new(RUN * BLOCK)?, &Options::new())?;
        ensure!(
            queue.info().direct || !is_direct,
            "the file takes no direct I/O; put it on a disk with --file"
        );
        Self::new(queue)
    }

    fn run(&mut self, request: Request) -> Result<()> {
        self.queue.push(0, request)?;
        self.queue.poll(&mut self.completions, None)?;
        Ok(self.completions.drain(..).try_for_each(|completion| completion.result)?)
    }

    #[inline]
    fn set_stamps(&self, slot: usize, stamp: u64) -> Result<()> {
        let set =
            |offset| self.queue.memory().write_at(slot * BLOCK + offset, &stamp.to_le_bytes());
        Ok(set(0).and_then(|()| set(BLOCK - 8))?)
    }

    #[inline]
    fn check_stamps(&self, slot: usize, block: u64) -> Result<()> {
        for offset in [0, BLOCK - 8] {
            let mut stamp = [0; 8];
            self.queue.memory().read_at(slot * BLOCK + offset, &mut stamp)?;
            ensure!(
                u64::from_le_bytes(stamp) & !REWRITTEN == block,
                "block {block} came back wrong"
            );
        }
        Ok(())
    }

    /// A request for a random block, and which block that is.
    #[inline]
    fn request(&mut self, slot: usize, is_write: bool) -> Result<(Request, u64)> {
        let (block, memory) = (self.random.u64(..COUNT), slot * BLOCK..(slot + 1) * BLOCK);
        if !is_write {
            return Ok((Request::read(block * BLOCK as u64, memory), block));
        }
        self.set_stamps(slot, block | REWRITTEN)?;
        self.rewritten[block as usize] = true;
        Ok((Request::write(block * BLOCK as u64, memory), block))
    }

    fn latency(
        &mut self,
        time: Duration,
        is_write: bool,
        adjust: fn(Request) -> Request,
    ) -> Result<Reading> {
        measure::latency(time, || {
            let (request, block) = self.request(0, is_write)?;
            self.run(adjust(request))?;
            if is_write { Ok(()) } else { self.check_stamps(0, block) }
        })
    }

    pub fn read_latency(&mut self, time: Duration) -> Result<Reading> {
        self.latency(time, false, std::convert::identity)
    }

    pub fn write_latency(&mut self, time: Duration) -> Result<Reading> {
        self.latency(time, true, std::convert::identity)
    }

    pub fn durable_latency(&mut self, time: Duration) -> Result<Reading> {
        self.latency(time, true, Request::through)
    }

    /// Keeps `DEPTH` requests in flight for a time, and gives how many completed a second.
    fn rate(&mut self, time: Duration, is_write: bool) -> Result<Reading> {
        let (mut blocks, mut completions) = ([0; DEPTH], Vec::new());
        let (mut free, mut count, meter): (Vec<_>, _, _) =
            ((0..DEPTH).collect(), 0, Meter::start());
        while !free.is_empty() || !self.queue.is_empty() {
            for slot in free.drain(..) {
                let request;
                (request, blocks[slot]) = self.request(slot, is_write)?;
                self.queue.push(slot as u64, request)?;
            }
            self.queue.poll(&mut completions, None)?;
            let goes_on = meter.elapsed() < time;
            for Completion { tag, result, .. } in completions.drain(..) {
                result?;
                if !is_write {
                    self.check_stamps(tag as usize, blocks[tag as usize])?;
                }
                free.extend(goes_on.then_some(tag as usize));
                count += 1;
            }
        }
        Ok(meter.rate(count))
    }

    pub fn read_rate(&mut self, time: Duration) -> Result<Reading> {
        self.rate(time, false)
    }

    pub fn write_rate(&mut self, time: Duration) -> Result<Reading> {
        self.rate(time, true)
    }

    pub fn verify(&mut self) -> Result<()> {
        let (mut expected, mut found) = (body(), [0; BLOCK]);
        for block in 0..COUNT {
            let slot = block as usize % RUN;
            if slot == 0 {
                self.run(Request::read(block * BLOCK as u64, 0..RUN * BLOCK))?;
            }
            self.queue.memory().read_at(slot * BLOCK, &mut found)?;
            // A file may have been written by an earlier run.
            let is_rewritten = self.rewritten[block as usize] || found[7] >> 7 == 1;
            stamp(&mut expected, block | if is_rewritten { REWRITTEN } else { 0 });
            ensure!(found == expected, "block {block} does not hold what was written");
        }
        Ok(())
    }
}
