//! An ordered map: a B-tree, whose few levels suit a reader that pays a round trip for each.

mod change;
mod node;

use std::cmp::Ordering;
use std::marker::PhantomData;

use node::{DEPTH, Node, too_deep};

use crate::{Pool, Ref, Result, Source, Stored};

/// A type that a [`Map`] can be ordered by: an integer, an array of bytes, or [`Text`](crate::Text).
pub trait Key: Stored {
    /// What is looked for, such as `str`.
    type Query: ?Sized;

    /// Makes the key that a map keeps.
    fn store(query: &Self::Query, pool: &mut Pool) -> Result<Self>;

    /// Where this key stands beside `query`.
    fn compare(self, query: &Self::Query, source: &impl Source) -> Result<Ordering>;

    /// Frees what `store` allocated.
    fn release(self, _: &mut Pool) -> Result<()> {
        Ok(())
    }
}

macro_rules! plain_keys {
    ($([$($generics:tt)*] $key:ty),+) => {$(
        impl<$($generics)*> Key for $key {
            type Query = Self;

            fn store(query: &Self, _: &mut Pool) -> Result<Self> {
                Ok(*query)
            }

            #[inline]
            fn compare(self, query: &Self, _: &impl Source) -> Result<Ordering> {
                Ok(self.cmp(query))
            }
        }
    )+};
}

plain_keys!([] u8, [] u16, [] u32, [] u64, [] u128, [] i8, [] i16, [] i32, [] i64, [] i128);
plain_keys!([const N: usize] [u8; N]);

crate::stored! {
    struct Head {
        /// The offset of the top node, or 0 if the map is empty.
        top: u64,
        len: u64,
    }
}

/// An ordered map in a pool. It is a reference, so its copies are the same map.
#[repr(transparent)]
pub struct Map<K, V>(Ref<Head>, PhantomData<fn() -> (K, V)>);

super::handle!(Map<K, V>);

impl<K: Key, V: Stored> Map<K, V> {
    /// An empty one.
    pub fn new(pool: &mut Pool) -> Result<Self> {
        Ok(Self(pool.allocate_zeros(1)?, PhantomData))
    }

    /// How many entries it has.
    pub fn len(self, source: &impl Source) -> Result<u64> {
        Ok(source.read(self.0)?.len)
    }

    /// The value of a key, if it has one.
    #[inline]
    pub fn get(self, source: &impl Source, key: &K::Query) -> Result<Option<V>> {
        self.find(source, key)?.map(|(node, index)| node.value(source, index)).transpose()
    }

    /// The same, to change.
    pub fn get_mut<'a>(self, pool: &'a mut Pool, key: &K::Query) -> Result<Option<&'a mut V>> {
        self.find(pool, key)?.map(|(node, index)| node.value_mut(pool, index)).transpose()
    }

    #[inline]
    fn find(self, source: &impl Source, key: &K::Query) -> Result<Option<(Node<K, V>, usize)>> {
        let mut next = source.read(self.0)?.top;
        for _ in 0..DEPTH {
            if next == 0 {
                return Ok(None);
            }
            let node = Node::read(source, next)?;
            match node.search(source, key)? {
                Ok(index) => return Ok(Some((node, index))),
                Err(index) => next = node.child(source, index)?,
            }
        }
        Err(too_deep())
    }

    /// All the entries, in order.
    pub fn iter<S: Source>(self, source: &S) -> Result<Entries<'_, S, K, V>> {
        let (mut entries, top) = self.before_all(source)?;
        entries.descend(top, |_| Ok(Err(0))).map(|()| entries)
    }

    /// The entries from a key on, in order.
    pub fn iter_from<'a, S: Source>(
        self,
        source: &'a S,
        key: &K::Query,
    ) -> Result<Entries<'a, S, K, V>> {
        let (mut entries, top) = self.before_all(source)?;
        entries.descend(top, |node| node.search(source, key)).map(|()| entries)
    }

    fn before_all<S: Source>(self, source: &S) -> Result<(Entries<'_, S, K, V>, u64)> {
        let Head { top, len } = source.read(self.0)?;
        Ok((Entries { source, path: Vec::new(), left: len.min(source.size()) }, top))
    }
}

/// The entries of a [`Map`], in order.
pub struct Entries<'a, S, K, V> {
    source: &'a S,
    /// The nodes from the top down, each with the index of its next entry.
    path: Vec<(Node<K, V>, usize)>,
    /// It ends a walk through a damaged tree.
    left: u64,
}

impl<S: Source, K: Key, V: Stored> Entries<'_, S, K, V> {
    fn descend(
        &mut self,
        mut next: u64,
        choose: impl Fn(Node<K, V>) -> Result<Result<usize, usize>>,
    ) -> Result<()> {
        while next != 0 {
            if self.path.len() == DEPTH {
                return Err(too_deep());
            }
            let node = Node::read(self.source, next)?;
            let place = choose(node)?;
            next = place.map_or_else(|index| node.child(self.source, index), |_| Ok(0))?;
            self.path.push((node, place.unwrap_or_else(|index| index)));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<Option<(K, V)>> {
        while let Some((node, index)) = self.path.pop() {
            if index < node.len {
                self.left = self.left.checked_sub(1).ok_or_else(too_deep)?;
                self.path.push((node, index + 1));
                self.descend(node.child(self.source, index + 1)?, |_| Ok(Err(0)))?;
                return node.entry(self.source, index).map(Some);
            }
        }
        Ok(None)
    }
}

impl<S: Source, K: Key, V: Stored> Iterator for Entries<'_, S, K, V> {
    type Item = Result<(K, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().inspect_err(|_| self.path.clear()).transpose()
    }
}
