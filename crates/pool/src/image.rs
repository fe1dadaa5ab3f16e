//! An open pool of any kind, as bytes at offsets. It ties the mapping to the journal.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use farlane_fabric::parts::{Generation, random};
use zerocopy::FromBytes;

use crate::dirty::PageMap;
use crate::disk::{Storage, above_stdio, draft};
use crate::error::During;
use crate::format::{Commit, FIRST_SIZE, GRAIN, Identity, LOG, PAGE};
use crate::heap::{self, Heap};
use crate::journal::{self, Changes, Journal};
use crate::space::{self, Mapping};
use crate::turns::Turns;
use crate::{Error, Kind, Options, Result};

/// Finding the written pages takes time for each page that was merely read, too. Once that has
/// cost what it would to fault those in again, which is about so many scans, they are unmapped.
const SCANS_FOR_A_REFAULT: u32 = 24;
/// A scan this short is lost beside the sync.
const NEGLIGIBLE: Duration = Duration::from_micros(15);

pub struct Image {
    pub(crate) memory: Mapping,
    pub(crate) journal: Journal<Storage>,
    pub(crate) origin: u64,
    turns: Turns,
    /// Only the writer has one.
    page_map: Option<PageMap>,
    /// The time in scans since the pool was last unmapped.
    scanning: Duration,
    limit: u64,
    process: Generation,
}

pub struct Written {
    pub ranges: Vec<Range<u64>>,
    /// How long it took to find them.
    scan: Duration,
}

impl Image {
    /// With no `kind` it opens any, at any address.
    pub fn open(path: &Path, kind: Option<Kind>, options: &Options) -> Result<Self> {
        let file = open_file(path, kind, options)?;
        let turns = match options.read_only {
            true => Turns::of_reader(file.as_fd())?,
            false => Turns::of_writer(file.as_fd(), options.wait)?,
        };
        let journal = Journal::open(Storage::new(file))?;
        let identity = journal.identity;
        let memory = match kind {
            Some(kind) if kind != identity.kind() => return Err(Error::Kind(identity.kind())),
            Some(Kind::Pinned) => Mapping::at(identity.home, journal.latest.size)?,
            _ => Mapping::anywhere(journal.latest.size)?,
        };
        space::note_tag(identity.tag);
        let mut image = Self {
            memory,
            journal,
            origin: identity.origin(),
            turns,
            page_map: None,
            scanning: Duration::ZERO,
            limit: options.limit,
            process: Generation::current(),
        };
        image.load()?;
        heap::end(&image.memory)?;
        if !options.read_only {
            image.page_map = Some(PageMap::open());
            if !image.journal.is_clean() {
                image.apply(&[])?;
            }
            // A program that never closes its pool would have a long log read at every start.
            if image.journal.is_long() {
                image.journal.tidy()?;
            }
        }
        Ok(image)
    }

    /// Shows the latest commit in the file, and nothing else.
    fn load(&mut self) -> Result<()> {
        self.journal.recover(|journal| show(journal, &mut self.memory))?;
        self.turns.hold_from(self.journal.latest.generation)
    }

    pub fn identity(&self) -> &Identity {
        &self.journal.identity
    }

    pub fn generation(&self) -> u64 {
        self.journal.latest.generation
    }

    /// Where it is mapped.
    pub fn addresses(&self) -> Range<u64> {
        self.memory.base()..self.memory.base() + self.memory.len()
    }

    pub fn is_writer(&self) -> bool {
        self.page_map.is_some()
    }

    pub fn set_limit(&mut self, bytes: u64) {
        self.limit = Options::new().limit(bytes).limit;
    }

    fn heap(&mut self) -> Heap<'_, impl FnMut(&mut Mapping, u64) -> Result<()>> {
        let (limit, reserves) = (self.limit, self.is_writer() && self.process.is_current());
        let mut journal = reserves.then_some(&mut self.journal);
        let grow = move |memory: &mut Mapping, needed: u64| {
            let (least, most) = (needed.next_multiple_of(GRAIN), limit - limit % GRAIN);
            if least > most {
                let text =
                    format!("the pool is at its limit of {limit} bytes; free objects, or raise it");
                return Err(Error::Full(text.into()));
            }
            let ample =
                (memory.len() + memory.len() / 8).next_multiple_of(GRAIN).clamp(least, most);
            let mut grow_to = |len| {
                journal.as_mut().map_or(Ok(()), |journal| journal.reserve(len))?;
                extend(memory, len)
            };
            grow_to(ample).or_else(|_| grow_to(least))
        };
        Heap { memory: &mut self.memory, grow }
    }

    /// The offset of a new object, of zeros. `align` is a power of two.
    pub fn allocate(&mut self, len: u64, align: u64) -> Result<u64> {
        self.heap().allocate(len, align)
    }

    pub fn resize(&mut self, object: u64, len: u64) -> Result<u64> {
        self.heap().resize(object, len)
    }

    pub fn free(&mut self, object: u64) -> Result<()> {
        self.heap().free(object)
    }

    pub fn capacity(&self, object: u64) -> Result<u64> {
        heap::capacity(&self.memory, object)
    }

    /// Tells whether offsets lie in objects. It is quick for those that come in order.
    pub fn occupancy(&self) -> impl FnMut(u64) -> bool {
        heap::occupancy(&self.memory)
    }

    /// Visits each allocated object, with its offset.
    pub fn for_each_object(&self, mut visit: impl FnMut(u64, &[u64])) -> Result<()> {
        heap::for_each_object(&self.memory, |object| visit(object.start, self.words(object)))
    }

    pub fn words(&self, range: Range<u64>) -> &[u64] {
        <[u64]>::ref_from_bytes(self.memory.bytes(range)).expect("the range is of whole words")
    }

    /// What may have been written since the last commit.
    pub fn written(&self) -> Result<Written> {
        self.check_process()?;
        let (page_map, start) = (self.page_map.as_ref().ok_or(Error::ReadOnly)?, Instant::now());
        Ok(Written { ranges: page_map.written(&self.memory), scan: start.elapsed() })
    }

    /// Nothing may have been written since `written` was found.
    pub fn commit(&mut self, Written { ranges: written, scan }: Written) -> Result<()> {
        let old_size = self.journal.latest.size;
        let changes = self.changes(&written)?;
        self.journal.commit(self.memory.bytes(0..self.memory.len()), &changes)?;

        // It is durable. What fails below costs memory or time, and is tried again at the next.
        if self.memory.len() > old_size {
            let _ = self.memory.show(self.journal.disk.file.as_fd(), old_size..self.memory.len());
        }
        if self.apply(&written).is_ok() && self.journal.is_applied() && scan > NEGLIGIBLE {
            self.scanning += scan;
            if self.scanning > scan * SCANS_FOR_A_REFAULT {
                self.scanning = Duration::ZERO;
                let _ = show(&self.journal, &mut self.memory);
            }
        }
        Ok(())
    }

    fn changes(&self, written: &[Range<u64>]) -> Result<Changes> {
        // Freeing many objects writes many pages, and must not take a full disk's room.
        let is_large = written.iter().map(|range| range.end - range.start).sum::<u64>() > LOG / 2;
        let free = if is_large { heap::free_pages(&self.memory)? } else { Vec::new() };
        let is_free = |page: &u64| {
            let range = free.get(free.partition_point(|range| range.end <= *page));
            range.is_some_and(|range| range.contains(page)) && !self.journal.is_pending(*page)
        };
        let pages = written.iter().flat_map(|range| range.clone().step_by(PAGE as usize));
        let memory = self.memory.bytes(0..self.memory.len());
        self.journal.compare(memory, pages.filter(|page| !is_free(page)))
    }

    /// Brings the file's image up to date if its readers allow, and shares these ranges with it.
    fn apply(&mut self, private: &[Range<u64>]) -> Result<()> {
        if self.turns.has_readers_before(self.generation()) {
            return Ok(());
        }
        self.journal.apply(self.memory.bytes(0..self.memory.len()))?;
        private.iter().try_for_each(|it| self.memory.revert(it.clone())).during("unmap pages")
    }

    /// Goes back to the commit that this process has.
    pub fn rollback(&mut self) -> Result<()> {
        self.check_process()?;
        if !self.is_writer() {
            return Err(Error::ReadOnly);
        }
        self.journal.unreserve()?;
        show(&self.journal, &mut self.memory)
    }

    pub fn stop_writing(&mut self) -> Result<()> {
        self.check_process()?;
        if self.page_map.take().is_none() {
            return Ok(());
        }
        let _ = self.journal.tidy();
        self.turns = Turns::of_reader(self.journal.disk.file.as_fd())?;
        self.turns.hold_from(self.generation())
    }

    /// Takes a reader to the latest commit. A writer has it already.
    pub fn refresh(&mut self) -> Result<()> {
        self.check_process()?;
        if self.is_writer() {
            return Ok(());
        }
        self.turns = Turns::of_reader(self.journal.disk.file.as_fd())?;
        self.load()
    }

    fn check_process(&self) -> Result<()> {
        self.process.is_current().then_some(()).ok_or(Error::Forked)
    }
}

/// Leaves the log empty, so that the next open has nothing to read. Nothing depends on that.
impl Drop for Image {
    fn drop(&mut self) {
        if self.rollback().is_ok() && (self.journal.is_clean() || self.apply(&[]).is_ok()) {
            let _ = self.journal.tidy();
        }
    }
}

fn show(journal: &Journal<Storage>, memory: &mut Mapping) -> Result<()> {
    let size = journal.latest.size;
    if size > memory.len() {
        extend(memory, size)?;
    }
    memory.shrink(size);
    memory.show(journal.disk.file.as_fd(), 0..size)?;
    journal.overlay(memory.bytes_mut(0..size))
}

fn extend(memory: &mut Mapping, len: u64) -> Result<()> {
    memory.grow(len).map_err(|errno| {
        let text = format!(
            "the pool cannot be mapped at {len} bytes: {errno}; close other pools, or raise the \
             process's limits on memory"
        );
        Error::Full(text.into())
    })
}

fn open_file(path: &Path, kind: Option<Kind>, options: &Options) -> Result<File> {
    let mut how = File::options();
    // A pipe would wait for its other end.
    how.read(true).write(!options.read_only).custom_flags(libc::O_NONBLOCK);
    let file = match (how.open(path), kind) {
        (Err(error), Some(kind)) if error.kind() == ErrorKind::NotFound && options.create => {
            create(path, kind)?;
            how.open(path)
        }
        (opened, _) => opened,
    };
    let file = File::from(file.and_then(|file| Ok(above_stdio(file)?)).during("open the pool")?);
    let is_regular = file.metadata().during("examine the pool")?.is_file();
    is_regular.then_some(file).ok_or(Error::Foreign)
}

fn create(path: &Path, kind: Kind) -> Result<()> {
    let home = if kind == Kind::Pinned { space::new_home(FIRST_SIZE)? } else { 0 };
    let identity = Identity::new(kind, space::new_tag(), home, random());
    let commit = Commit { generation: 1, size: FIRST_SIZE, digest: 0 };
    match draft::create(path, 0o666, |disk| journal::format(disk, identity, commit, &[])) {
        // Another process was first.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created.during("create the pool"),
    }
}
