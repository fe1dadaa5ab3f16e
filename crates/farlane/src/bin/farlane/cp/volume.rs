//! A volume, as an end of a copy.
//!
//! A copy goes into a draft, which gets its name only when it is whole and durable. Only a file
//! or a device that its node was given has to be overwritten in place.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use farlane::store::limits::SECTOR;
use farlane::store::{Completion, ErrorKind, Medium, Memory, Node, Options, Queue, Request};
use farlane::{Address, Lane};

use super::pump::{Sink, Source, Window};
use crate::Misuse;

/// Long runs are split into requests of this length, so that they overlap in time.
const PART: usize = 512 << 10;

pub struct Volume {
    queue: Queue,
    /// How much of it counts.
    len: u64,
    /// The data that is known to lie ahead, and how far that knowledge goes.
    data: VecDeque<Range<u64>>,
    mapped: u64,
    /// For a draft: its name to be, and whether it may replace a volume.
    publish: Option<(String, bool)>,
    complaint: String,
}

impl Volume {
    fn new(queue: Queue, complaint: String) -> Self {
        let len = queue.info().size;
        Self { queue, len, data: VecDeque::new(), mapped: 0, publish: None, complaint }
    }

    pub fn open(address: &Address, memory: &Memory, options: &Options) -> Result<Self> {
        let queue = Queue::open(&address.to_string(), memory, options)?;
        Ok(Self::new(queue, format!("cannot read {address}")))
    }

    /// Opens what is to take `len` bytes, if it is known how many.
    pub fn create(
        address: &Address,
        len: Option<u64>,
        force: bool,
        memory: &Memory,
        options: &Options,
    ) -> Result<Self> {
        let (text, name) = (address.to_string(), address.name());
        ensure!(!name.is_empty(), Misuse("name the volume, as in far:///disk".into()));
        let old = match Node::connect(&text, options)?.describe(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            described => Some(described?),
        };
        match &old {
            Some(old) if old.read_only => {
                bail!(
                    "{address} is read-only; it takes a node with --writable, and a credential that may write"
                )
            }
            Some(_) if !force => bail!("{address} exists; say --force to overwrite it"),
            _ => {}
        }
        let complaint = format!("cannot write {address}");
        if old.as_ref().is_none_or(|old| !old.given) {
            let medium = old.map_or(Medium::File, |old| old.medium);
            let queue = Queue::draft(&text, len.unwrap_or(0), medium, memory, options)
                .context(complaint.clone())?;
            return Ok(Self { publish: Some((name.into(), force)), ..Self::new(queue, complaint) });
        }
        let mut volume = Self::new(Queue::open(&text, memory, options)?, complaint);
        ensure!(
            volume.queue.info().queues == 1,
            "{address} is open in another queue; close that first"
        );
        len.map_or(Ok(()), |len| volume.fit(len, true))
            .with_context(|| volume.complaint.clone())?;
        Ok(volume)
    }

    /// Makes room up to `end`. If that `is_last`, a volume that can end there does.
    fn fit(&mut self, end: u64, is_last: bool) -> Result<()> {
        let (size, medium) = (self.queue.info().size, self.queue.info().medium);
        if medium == Medium::Device {
            ensure!(end <= size, "the source has more than the device's {size} bytes");
        } else if end > size || (is_last && end < size) {
            self.queue.resize(end)?;
        }
        Ok(())
    }

    /// A device goes on after the copy's end, which may be within a sector.
    fn whole_sectors(&self, end: u64) -> u64 {
        end.next_multiple_of(SECTOR).min(self.queue.info().size)
    }

    fn transfer(
        &mut self,
        window: &Window,
        request: fn(u64, Range<usize>) -> Request,
    ) -> Result<()> {
        let mut requests = Vec::new();
        for (offset, memory) in window.requests() {
            let len = (self.whole_sectors(offset + memory.len() as u64) - offset) as usize;
            let part = |start| {
                request(
                    offset + start as u64,
                    memory.start + start..memory.start + len.min(start + PART),
                )
            };
            requests.extend((0..len).step_by(PART).map(part));
        }
        self.run(requests).map(drop)
    }

    /// Gives the last completion, if all went well.
    fn run(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Option<Completion>> {
        let mut completions = Vec::new();
        let pushed = requests.into_iter().try_for_each(|request| self.queue.push(0, request));
        while !self.queue.is_empty() {
            self.queue.poll(&mut completions, None)?;
        }
        pushed.and_then(|()| self.queue.check_writes())?;
        completions.iter().try_for_each(|completion| completion.result.clone())?;
        Ok(completions.pop())
    }

    fn data_from(&mut self, offset: u64) -> Result<Option<Range<u64>>> {
        loop {
            while self.data.pop_front_if(|data| data.end <= offset).is_some() {}
            if !self.data.is_empty() || self.mapped >= self.len {
                return Ok(self.data.front().cloned());
            }
            let asked = Request::map(self.mapped..self.whole_sectors(self.len));
            let map = self.run([asked])?.and_then(|it| it.map).expect("a map gives one");
            (self.data, self.mapped) = (map.data.into(), map.end);
        }
    }

    fn write(&mut self, window: &mut Window) -> Result<()> {
        let (len, end) = (window.len, window.end());
        self.fit(end, len == 0 || !end.is_multiple_of(SECTOR))?;
        window.bytes()[len..len.next_multiple_of(SECTOR as usize)].fill(0);
        if self.publish.is_none() {
            let trim = |hole: Range<u64>| Request::trim(hole.start..self.whole_sectors(hole.end));
            self.run(window.holes().map(trim).collect::<Vec<_>>())?;
        }
        self.transfer(window, Request::write)
    }
}

impl Source for Volume {
    fn len(&self) -> Option<u64> {
        Some(self.len)
    }

    fn lane(&self) -> Option<Lane> {
        Some(self.queue.connection().lane)
    }

    fn fill(&mut self, window: &mut Window) -> Result<()> {
        (window.plan(self.len, |offset| self.data_from(offset)))
            .and_then(|()| self.transfer(window, Request::read))
            .with_context(|| self.complaint.clone())
    }
}

impl Sink for Volume {
    fn lane(&self) -> Option<Lane> {
        Source::lane(self)
    }

    fn put(&mut self, window: &mut Window) -> Result<()> {
        if let (0, Some(first @ Range { start: 0, .. })) =
            (window.offset, window.data.first().cloned())
        {
            crate::volume::warn_of_qcow2("the source", &window.bytes()[first]);
        }
        self.write(window).with_context(|| self.complaint.clone())
    }

    fn flush(&mut self) -> Result<()> {
        self.run([Request::flush()]).map(drop).with_context(|| self.complaint.clone())
    }

    fn read_back(&mut self, len: u64) -> Result<&mut dyn Source> {
        self.len = len;
        Ok(self)
    }

    fn finish(mut self: Box<Self>, _: u64) -> Result<()> {
        let Some((name, replace)) = &self.publish else { return Ok(()) };
        self.queue.publish(name, *replace).context(self.complaint)
    }
}
