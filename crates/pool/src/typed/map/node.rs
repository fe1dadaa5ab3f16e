//! A node of a map: its length, then its keys, its values, and its children unless it is a leaf.

use std::cmp::Ordering;
use std::marker::PhantomData;

use crate::source::one;
use crate::{Error, Key, Pool, Result, Source, Stored, heap};

/// Every node but the top has at least `HALF` entries, and all have at most `FULL`.
pub const HALF: usize = 15;
pub const FULL: usize = 2 * HALF + 1;
/// No pool has room for a deeper tree.
pub const DEPTH: usize = 12;

pub fn too_deep() -> Error {
    Error::damaged("a map is not a tree, as after a use of a freed object")
}

pub struct Node<K, V> {
    pub at: u64,
    pub len: usize,
    pub is_leaf: bool,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K, V> Clone for Node<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Node<K, V> {}

impl<K: Key, V: Stored> Node<K, V> {
    const KEYS: u64 = heap::ALIGN;
    const VALUES: u64 = (Self::KEYS + (FULL * size_of::<K>()) as u64).next_multiple_of(heap::ALIGN);
    const CHILDREN: u64 = (Self::VALUES + (FULL * size_of::<V>()) as u64).next_multiple_of(8);

    pub fn new(pool: &mut Pool, is_leaf: bool) -> Result<Self> {
        const {
            assert!(align_of::<(K, V)>() as u64 <= heap::ALIGN, "entries are aligned to 16 at most")
        };
        let children = if is_leaf { 0 } else { 8 * (FULL as u64 + 1) };
        let at = pool.0.allocate(Self::CHILDREN + children, heap::ALIGN)?;
        let mut node = Self { at, len: 0, is_leaf, types: PhantomData };
        node.set_len(pool, 0).map(|()| node)
    }

    #[inline]
    pub fn read(source: &impl Source, at: u64) -> Result<Self> {
        let [len, is_leaf] = one::<[u32; 2]>(source, at)?;
        let node = Self { at, len: len as usize, is_leaf: is_leaf != 0, types: PhantomData };
        if node.len <= FULL { Ok(node) } else { Err(too_deep()) }
    }

    fn set_len(&mut self, pool: &mut Pool, len: usize) -> Result<()> {
        self.len = len;
        pool.0.items_mut(self.at, 1).map(|head| head[0] = [len as u32, self.is_leaf.into()])
    }

    /// The index of the key, or else of the child that would have it.
    #[inline]
    pub fn search(self, source: &impl Source, query: &K::Query) -> Result<Result<usize, usize>> {
        let keys = source.items::<K>(self.at + Self::KEYS, self.len as u64)?;
        let mut failure = None;
        let place = keys.binary_search_by(|key| {
            key.compare(query, source).unwrap_or_else(|error| {
                failure = Some(error);
                Ordering::Equal
            })
        });
        failure.map_or(Ok(place), Err)
    }

    fn place<T>(self, part: u64, index: usize) -> u64 {
        self.at + part + (index * size_of::<T>()) as u64
    }

    /// A leaf's are 0.
    #[inline]
    pub fn child(self, source: &impl Source, index: usize) -> Result<u64> {
        if self.is_leaf { Ok(0) } else { one(source, self.place::<u64>(Self::CHILDREN, index)) }
    }

    pub fn set_child(self, pool: &mut Pool, index: usize, child: u64) -> Result<()> {
        if self.is_leaf {
            return Ok(());
        }
        pool.0.items_mut(self.place::<u64>(Self::CHILDREN, index), 1).map(|it| it[0] = child)
    }

    #[inline]
    pub fn value(self, source: &impl Source, index: usize) -> Result<V> {
        one(source, self.place::<V>(Self::VALUES, index))
    }

    pub fn value_mut(self, pool: &mut Pool, index: usize) -> Result<&mut V> {
        pool.0.items_mut(self.place::<V>(Self::VALUES, index), 1).map(|it| &mut it[0])
    }

    pub fn entry(self, source: &impl Source, index: usize) -> Result<(K, V)> {
        Ok((one(source, self.place::<K>(Self::KEYS, index))?, self.value(source, index)?))
    }

    /// Puts an entry in the place of another, and gives that.
    pub fn replace(self, pool: &mut Pool, index: usize, (key, value): (K, V)) -> Result<(K, V)> {
        let old = self.entry(pool, index)?;
        pool.0.items_mut(self.place::<K>(Self::KEYS, index), 1)?[0] = key;
        self.value_mut(pool, index).map(|place| *place = value).map(|()| old)
    }

    /// Adds an entry, with a child before or after it.
    pub fn insert(
        &mut self,
        pool: &mut Pool,
        index: usize,
        entry: (K, V),
        child: (Side, u64),
    ) -> Result<()> {
        if index > self.len || self.len == FULL {
            return Err(too_deep());
        }
        self.set_len(pool, self.len + 1)?;
        self.rotate(pool, index, child.0, Side::After)?;
        self.replace(pool, index, entry)?;
        self.set_child(pool, index + child.0 as usize, child.1)
    }

    /// Takes an entry out, with the child before or after it.
    pub fn remove(&mut self, pool: &mut Pool, index: usize, side: Side) -> Result<((K, V), u64)> {
        if index >= self.len {
            return Err(too_deep());
        }
        let taken = (self.entry(pool, index)?, self.child(pool, index + side as usize)?);
        self.rotate(pool, index, side, Side::Before)?;
        self.set_len(pool, self.len - 1).map(|()| taken)
    }

    /// Moves what is from `index` on by one place.
    fn rotate(self, pool: &mut Pool, index: usize, child: Side, towards: Side) -> Result<()> {
        fn part<T: Stored>(pool: &mut Pool, at: u64, count: usize, towards: Side) -> Result<()> {
            let items = pool.0.items_mut::<T>(at, count as u64)?;
            match towards {
                Side::Before => items.rotate_left(1),
                Side::After => items.rotate_right(1),
            }
            Ok(())
        }
        part::<K>(pool, self.place::<K>(Self::KEYS, index), self.len - index, towards)?;
        part::<V>(pool, self.place::<V>(Self::VALUES, index), self.len - index, towards)?;
        let first = index + child as usize;
        match self.is_leaf {
            true => Ok(()),
            false => part::<u64>(
                pool,
                self.place::<u64>(Self::CHILDREN, first),
                self.len + 1 - first,
                towards,
            ),
        }
    }

    /// Moves the entries of `other` from `index` on to the end, each with the child after it.
    pub fn append(&mut self, pool: &mut Pool, other: &mut Self, index: usize) -> Result<()> {
        for index in index..other.len {
            let (entry, child) = (other.entry(pool, index)?, other.child(pool, index + 1)?);
            self.insert(pool, self.len, entry, (Side::After, child))?;
        }
        other.set_len(pool, index)
    }
}

#[derive(Clone, Copy)]
pub enum Side {
    Before = 0,
    After = 1,
}
