//! Finds the latest commit in a file that anything may have happened to. It writes nothing.

use std::collections::BTreeMap;
use std::io;

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Journal;
use crate::disk::Disk;
use crate::error::During;
use crate::format::{Commit, Entry, IMAGE, Identity, PAGE, Record, STATES, Sealed, State, ZEROS};
use crate::format::{cut_short, hash_page};
use crate::{Error, Result};

const READING: &str = "read the pool";

fn value<T: FromBytes + IntoBytes>(disk: &impl Disk, at: u64) -> io::Result<T> {
    let mut value = T::new_zeroed();
    disk.read(at, value.as_mut_bytes()).map(|()| value)
}

pub fn states(disk: &impl Disk) -> io::Result<[Option<State>; 2]> {
    let read = |at| value::<Sealed<State>>(disk, at).map(|it| it.open(0).filter(State::is_sound));
    Ok([read(STATES[0])?, read(STATES[1])?])
}

fn newest_state(disk: &impl Disk) -> Result<State> {
    let newest = states(disk).during(READING)?.into_iter().flatten().max_by_key(|it| it.sequence);
    newest.ok_or_else(|| Error::damaged("both copies of its state fail their checksums"))
}

impl<D: Disk> Journal<D> {
    /// Reads the header. [`Self::recover`] comes next.
    pub fn open(disk: D) -> Result<Self> {
        let len = disk.len().during(READING)?;
        let mut first = vec![0; len.min(PAGE) as usize];
        disk.read(0, &mut first).during(READING)?;
        let identity = Identity::parse(&first)?;
        if len < IMAGE {
            return Err(cut_short());
        }
        let state = newest_state(&disk)?;
        Ok(Self {
            disk,
            identity,
            latest: state.base,
            state,
            tail: state.log_at,
            pending: BTreeMap::new(),
            soiled: len,
            is_settled: false,
            failure: None,
        })
    }

    /// Reads the log, and has `show` look at the result. A writer may move the log meanwhile, and
    /// both are then done again.
    pub fn recover(&mut self, mut show: impl FnMut(&Self) -> Result<()>) -> Result<()> {
        loop {
            self.state = newest_state(&self.disk)?;
            let shown = self.read_log().and_then(|()| show(self));
            if newest_state(&self.disk)? == self.state {
                return shown;
            }
        }
    }

    /// Gives `memory` the pages that the image lacks. One that is the same stays shared.
    pub fn overlay(&self, memory: &mut [u8]) -> Result<()> {
        let mut logged = ZEROS;
        for (&offset, &at) in &self.pending {
            self.disk.read(at, &mut logged).during(READING)?;
            let page = &mut memory[offset as usize..][..PAGE as usize];
            if *page != logged {
                page.copy_from_slice(&logged);
            }
        }
        Ok(())
    }

    fn read_log(&mut self) -> Result<()> {
        let len = self.disk.len().during(READING)?;
        if len < self.state.log_end() {
            return Err(cut_short());
        }
        (self.latest, self.tail, self.soiled) = (self.state.base, self.state.log_at, len);
        self.pending.clear();
        let mut generation = self.latest.generation + 1 - self.state.carried;
        while let Some((commit, entries)) = self.next_record(generation).during(READING)? {
            self.accept(commit, &entries);
            generation += 1;
        }
        if self.is_clean() && self.state.carried == 1 {
            return Err(Error::damaged("its log fails its checksum"));
        }
        // Nobody may see a commit that a power cut could still undo.
        if self.is_clean() { Ok(()) } else { self.disk.sync().during("sync the pool") }
    }

    /// The record at the tail, if it is whole.
    fn next_record(&self, generation: u64) -> io::Result<Option<(Commit, Vec<Entry>)>> {
        let room = self.state.log_end() - self.tail;
        if room < PAGE {
            return Ok(None);
        }
        let head = value::<Sealed<Record>>(&self.disk, self.tail)?.open(self.state.salt);
        let Some(Record { commit, pages, checksum }) =
            head.filter(|Record { commit, pages, .. }| {
                commit.generation == generation
                    && commit.is_sound()
                    && (self.latest.size..=self.state.log_at).contains(&commit.size)
                    && *pages <= room.min(commit.size) / PAGE
                    && Record::len(*pages as usize) <= room
            })
        else {
            return Ok(None);
        };
        let mut entries = vec![Entry::new_zeroed(); pages as usize];
        self.disk.read(self.tail + size_of::<Sealed<Record>>() as u64, entries.as_mut_bytes())?;
        if xxh3_64(entries.as_bytes()) != checksum {
            return Ok(None);
        }
        let (places, mut page) = (self.tail + Record::head_len(pages).., ZEROS);
        for (&Entry { offset, hash }, at) in entries.iter().zip(places.step_by(PAGE as usize)) {
            self.disk.read(at, &mut page)?;
            let is_placed = (IMAGE..commit.size).contains(&offset) && offset.is_multiple_of(PAGE);
            if !is_placed || hash_page(offset, &page) != hash {
                return Ok(None);
            }
        }
        Ok(Some((commit, entries)))
    }
}
