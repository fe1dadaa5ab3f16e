//! A pool whose contents have Rust types.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use super::shape_of;
use crate::image::Image;
use crate::source::Memory;
use crate::{Error, Kind, Options, Ref, Result, Source, Stored};

/// An open pool. What was not committed when it is dropped is discarded.
pub struct Pool(pub(super) Image);

impl Pool {
    /// Opens a pool as of its latest commit, whatever happened to its last writer.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Image::open(path.as_ref(), Some(Kind::Typed), options).map(Self)
    }

    /// Makes all changes since the last commit durable at once.
    ///
    /// After [`Error::Full`] they are still in memory, and can be committed when there is room.
    pub fn commit(&mut self) -> Result<()> {
        self.0.commit(self.0.written()?)
    }

    /// Discards all changes since the last commit. References made since then dangle.
    pub fn rollback(&mut self) -> Result<()> {
        self.0.rollback()
    }

    /// Takes a reader to the latest commit.
    pub fn refresh(&mut self) -> Result<()> {
        self.0.refresh()
    }

    /// Makes a writer into a reader, so that there can be another. It keeps what it sees, and what it
    /// has not committed stays in its own memory.
    pub fn stop_writing(&mut self) -> Result<()> {
        self.0.stop_writing()
    }

    /// The number of the commit that it has. A new pool has 1.
    pub fn generation(&self) -> u64 {
        self.0.generation()
    }

    /// The value of a root, which `make` gives if there is none yet.
    pub fn root_or_insert<T: Stored>(
        &mut self,
        name: &str,
        layout: u32,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(value) = self.root(name, layout)? {
            return Ok(value);
        }
        let value = make(self)?;
        self.set_root(name, layout, value).map(|()| value)
    }

    /// Makes a root, or gives it another value of its type.
    pub fn set_root<T: Stored>(&mut self, name: &str, layout: u32, value: T) -> Result<()> {
        let word = self.0.root(name.as_bytes(), layout, shape_of::<T>())?;
        let reference = Ref::from_bits(self.0.memory.word(word)?);
        if !reference.is_null() {
            return self.get_mut(reference).map(|place| *place = value);
        }
        let reference = self.allocate(value)?;
        self.0.memory.set_word(word, reference.to_bits())
    }

    /// Takes a root away, and gives its value. What that leads to is the caller's to free.
    pub fn remove_root<T: Stored>(&mut self, name: &str, layout: u32) -> Result<Option<T>> {
        let Some(value) = self.root(name, layout)? else { return Ok(None) };
        let word = self.0.root(name.as_bytes(), layout, shape_of::<T>())?;
        self.free(Ref::<T>::from_bits(self.0.memory.word(word)?))?;
        self.0.remove_root(name.as_bytes(), layout).map(|_| Some(value))
    }

    /// Puts a value in the pool.
    pub fn allocate<T: Stored>(&mut self, value: T) -> Result<Ref<T>> {
        let reference = self.allocate_zeros(1)?;
        self.get_mut(reference).map(|place| *place = value).map(|()| reference)
    }

    /// Gives an object's bytes back. What it refers to stays.
    pub fn free<T: Stored>(&mut self, reference: Ref<T>) -> Result<()> {
        self.0.free(self.offset_of(reference)?).map_err(|error| match error {
            Error::Dangling(_) => Error::Dangling(reference.to_bits()),
            other => other,
        })
    }

    /// Follows a reference.
    #[inline]
    pub fn get<T: Stored>(&self, reference: Ref<T>) -> Result<&T> {
        self.0.slice(self.offset_of(reference)?, 1).map(|items| &items[0])
    }

    /// Follows a reference, to change what is there.
    #[inline]
    pub fn get_mut<T: Stored>(&mut self, reference: Ref<T>) -> Result<&mut T> {
        self.0.items_mut(self.offset_of(reference)?, 1).map(|items| &mut items[0])
    }

    pub(super) fn allocate_zeros<T>(&mut self, count: u64) -> Result<Ref<T>> {
        let len = count.saturating_mul(size_of::<T>() as u64);
        self.0.allocate(len, align_of::<T>() as u64).map(|offset| self.reference(offset))
    }

    pub(super) fn reference<T>(&self, offset: u64) -> Ref<T> {
        Ref::from_bits(self.origin() + offset)
    }
}

impl Source for Pool {}

impl Memory for Pool {
    #[inline]
    fn origin(&self) -> u64 {
        self.0.origin()
    }

    #[inline]
    fn size(&self) -> u64 {
        self.0.size()
    }

    #[inline]
    fn items<T: Stored>(&self, offset: u64, count: u64) -> Result<Cow<'_, [T]>> {
        self.0.items(offset, count)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Pool").field("generation", &self.generation()).finish_non_exhaustive()
    }
}
