//! Moves data from a source to a sink through a few windows of memory, leaving out zeros.

use std::ops::Range;
use std::sync::mpsc;

use anyhow::Result;
use farlane::Lane;
use farlane::store::Memory;
use indicatif::ProgressBar;
use xxhash_rust::xxh3::Xxh3;

const WINDOW: usize = farlane::store::limits::MAX_TRANSFER;

/// One being filled, one being written, and one to spare.
const WINDOWS: usize = 3;
pub const MEMORY: usize = WINDOWS * WINDOW;

/// The unit of holes.
const BLOCK: usize = 4096;

pub trait Source {
    /// How many bytes there are, if that is known beforehand.
    fn len(&self) -> Option<u64>;

    fn lane(&self) -> Option<Lane> {
        None
    }

    /// Reads on from the window's offset, which it may first move past a hole. It leaves the
    /// window empty at the end.
    fn fill(&mut self, window: &mut Window) -> Result<()>;

    /// Writes everything to a file by a way of its own, if it has a quicker one.
    fn write_to(&mut self, _file: &super::Writer, _progress: &ProgressBar) -> Option<Result<u64>> {
        None
    }
}

pub trait Sink: Send {
    fn lane(&self) -> Option<Lane> {
        None
    }

    fn as_file(&self) -> Option<&super::Writer> {
        None
    }

    /// Takes a window's data and holes. The last window is empty, and ends where the source does.
    fn put(&mut self, window: &mut Window) -> Result<()>;

    /// Gets it all to the medium, as far as that can be done before it has a name.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn read_back(&mut self, len: u64) -> Result<&mut dyn Source>;

    /// Makes the copy known as whole.
    fn finish(self: Box<Self>, len: u64) -> Result<()>;
}

/// A stretch of the source, in a part of the memory that nothing else is using.
pub struct Window {
    memory: Memory,
    base: usize,
    /// Where the window before it ended. From there to `offset` is a hole.
    after: u64,
    pub offset: u64,
    pub len: usize,
    /// The parts of it that are not holes.
    pub data: Vec<Range<usize>>,
}

impl Window {
    fn new(memory: &Memory, index: usize) -> Self {
        Self {
            memory: memory.clone(),
            base: index * WINDOW,
            after: 0,
            offset: 0,
            len: 0,
            data: Vec::new(),
        }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.len as u64
    }

    /// All its room.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the window keeps the memory, and no other window has this part. A target
        // touches it only during requests, for which whoever has the window waits.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().add(self.base), WINDOW) }
    }

    /// Each part that is data: its offset in the source, and its range in the memory.
    pub fn requests(&self) -> impl Iterator<Item = (u64, Range<usize>)> {
        let place = |it: &Range<usize>| {
            (self.offset + it.start as u64, self.base + it.start..self.base + it.end)
        };
        self.data.iter().map(place)
    }

    /// Calls `visit` with the offset and the bytes of each part that is data.
    pub fn each(&mut self, mut visit: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<()> {
        (0..self.data.len()).try_for_each(|index| {
            let part = self.data[index].clone();
            visit(self.offset + part.start as u64, &mut self.bytes()[part])
        })
    }

    /// The holes from the end of the window before to the end of this one.
    pub fn holes(&self) -> impl Iterator<Item = Range<u64>> {
        let at = |offset: usize| self.offset + offset as u64;
        let starts = [self.after].into_iter().chain(self.data.iter().map(move |it| at(it.end)));
        let ends = self.data.iter().map(move |it| at(it.start)).chain([self.end()]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|hole| !hole.is_empty())
    }

    /// Calls `write` with the offset and the bytes of all that it covers, in order, holes too.
    pub fn spell_out(&mut self, mut write: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        static ZEROS: [u8; 64 << 10] = [0; _];
        for offset in (self.after..self.offset).step_by(ZEROS.len()) {
            write(offset, &ZEROS[..ZEROS.len().min((self.offset - offset) as usize)])?;
        }
        let (offset, len) = (self.offset, self.len);
        for hole in self.holes().collect::<Vec<_>>() {
            self.bytes()[hole.start.saturating_sub(offset) as usize..(hole.end - offset) as usize]
                .fill(0);
        }
        write(offset, &self.bytes()[..len])
    }

    /// Chooses what to read of a source of `len` bytes, given its first data from any offset on.
    pub fn plan(
        &mut self,
        len: u64,
        mut data_from: impl FnMut(u64) -> Result<Option<Range<u64>>>,
    ) -> Result<()> {
        let mut next = |from: u64| -> Result<_> {
            let found = if from < len { data_from(from)? } else { None };
            Ok(found.filter(|it| it.start < len).map(|it| {
                let start = (it.start / BLOCK as u64 * BLOCK as u64).max(from);
                start..it.end.max(start + 1).next_multiple_of(BLOCK as u64).min(len)
            }))
        };
        let mut found = next(self.offset)?;
        self.offset = found.as_ref().map_or(len, |it| it.start);
        self.len = WINDOW.min((len - self.offset) as usize);
        while let Some(range) = found.filter(|it| it.start < self.end()) {
            let end = range.end.min(self.end());
            self.data.push((range.start - self.offset) as usize..(end - self.offset) as usize);
            found = if end < self.end() { next(end)? } else { None };
        }
        Ok(())
    }

    /// Becomes the window that follows `offset`.
    fn advance(&mut self, source: &mut dyn Source, offset: u64) -> Result<()> {
        (self.after, self.offset, self.len) = (offset, offset, 0);
        self.data.clear();
        source.fill(self)?;
        for part in std::mem::take(&mut self.data) {
            for start in part.clone().step_by(BLOCK) {
                let end = part.end.min(start + BLOCK);
                if self.bytes()[start..end] == [0; BLOCK][..end - start] {
                    continue;
                }
                match self.data.last_mut() {
                    Some(last) if last.end == start => last.end = end,
                    _ => self.data.push(start..end),
                }
            }
        }
        Ok(())
    }

    /// Only blocks that are not zeros count, so where the holes are makes no difference.
    fn add_to(&mut self, digest: &mut Xxh3) -> Result<()> {
        self.each(|offset, bytes| {
            for (block, offset) in bytes.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
                digest.update(&offset.to_le_bytes());
                digest.update(block);
            }
            Ok(())
        })?;
        if self.len == 0 {
            digest.update(&self.offset.to_le_bytes());
        }
        Ok(())
    }
}

/// Reads one window while a second thread writes the one before. Gives the length, and a digest
/// if it `is_to_verify`.
pub fn copy(
    source: &mut dyn Source,
    sink: &mut dyn Sink,
    memory: &Memory,
    is_to_verify: bool,
    progress: &ProgressBar,
) -> Result<(u64, Option<u128>)> {
    if let Some(file) = sink.as_file().filter(|_| !is_to_verify)
        && let Some(written) = source.write_to(file, progress)
    {
        return Ok((written?, None));
    }
    let ((to_writer, filled), (to_reader, emptied)) = (mpsc::channel::<Window>(), mpsc::channel());
    std::thread::scope(move |scope| {
        let writer = scope.spawn(move || {
            filled.into_iter().try_for_each(|mut window| {
                sink.put(&mut window)?;
                progress.set_position(window.end());
                let _ = to_reader.send(window);
                anyhow::Ok(())
            })
        });
        let (mut offset, mut digest) = (0, is_to_verify.then(Xxh3::new));
        for mut window in (0..WINDOWS).map(|index| Window::new(memory, index)).chain(emptied) {
            window.advance(source, offset)?;
            digest.as_mut().map_or(Ok(()), |digest| window.add_to(digest))?;
            offset = window.end();
            let is_last = window.len == 0;
            if to_writer.send(window).is_err() || is_last {
                break;
            }
        }
        drop(to_writer);
        writer.join().expect("the writer does not panic")?;
        Ok((offset, digest.map(|it| it.digest128())))
    })
}

pub fn digest(source: &mut dyn Source, memory: &Memory) -> Result<u128> {
    let (mut window, mut digest) = (Window::new(memory, 0), Xxh3::new());
    loop {
        window.advance(source, window.end())?;
        window.add_to(&mut digest)?;
        if window.len == 0 {
            return Ok(digest.digest128());
        }
    }
}
