//! A growing array.

use std::borrow::Cow;
use std::marker::PhantomData;

use crate::source::one;
use crate::{Pool, Ref, Result, Source, Stored, heap};

crate::stored! {
    struct Head {
        /// The offset of the items, or 0 if there is room for none.
        items: u64,
        len: u64,
        capacity: u64,
    }
}

/// A growing array in a pool. It is a reference, so its copies are the same array.
#[repr(transparent)]
pub struct Vector<T>(Ref<Head>, PhantomData<fn() -> T>);

super::handle!(Vector<T>);

impl<T: Stored> Vector<T> {
    /// An empty one.
    pub fn new(pool: &mut Pool) -> Result<Self> {
        const { assert!(align_of::<T>() as u64 <= heap::ALIGN, "items are aligned to 16 at most") };
        Ok(Self(pool.allocate_zeros(1)?, PhantomData))
    }

    /// One of `len` items whose bytes are zeros. They take no memory until they are written.
    pub fn zeros(pool: &mut Pool, len: u64) -> Result<Self> {
        let this = Self::new(pool)?;
        let items = pool.0.allocate(len.saturating_mul(size_of::<T>() as u64), heap::ALIGN);
        let items = items.inspect_err(|_| _ = this.free(pool))?;
        pool.get_mut(this.0).map(|head| *head = Head { items, len, capacity: len }).map(|()| this)
    }

    /// How many items it has.
    pub fn len(self, source: &impl Source) -> Result<u64> {
        Ok(source.read(self.0)?.len)
    }

    /// The item at an index, if it has one.
    pub fn get(self, source: &impl Source, index: u64) -> Result<Option<T>> {
        let Head { items, len, .. } = source.read(self.0)?;
        let offset = items.saturating_add(index.saturating_mul(size_of::<T>() as u64));
        (index < len).then(|| one(source, offset)).transpose()
    }

    /// All the items: borrowed from a local pool, or copied from a remote one.
    pub fn items(self, source: &impl Source) -> Result<Cow<'_, [T]>> {
        let Head { items, len, .. } = source.read(self.0)?;
        if len == 0 { Ok(Cow::Borrowed(&[])) } else { source.items(items, len) }
    }

    /// All the items, to change.
    pub fn items_mut(self, pool: &mut Pool) -> Result<&mut [T]> {
        let Head { items, len, .. } = pool.read(self.0)?;
        if len == 0 { Ok(&mut []) } else { pool.0.items_mut(items, len) }
    }

    /// Adds an item at the end.
    pub fn push(self, pool: &mut Pool, item: T) -> Result<()> {
        self.extend(pool, &[item])
    }

    /// Adds items at the end: all, or on an error none.
    pub fn extend(self, pool: &mut Pool, more: &[T]) -> Result<()> {
        let mut head = pool.read(self.0)?;
        let len = head.len.saturating_add(more.len() as u64);
        if len > head.capacity {
            let mut grow = |capacity: u64| {
                let bytes = capacity.saturating_mul(size_of::<T>().max(1) as u64);
                let items = match head.items {
                    0 => pool.0.allocate(bytes, heap::ALIGN)?,
                    items => pool.0.resize(items, bytes)?,
                };
                Result::<_>::Ok(Head { items, capacity, ..head })
            };
            head = grow(len.max(head.capacity.saturating_mul(2))).or_else(|_| grow(len))?;
        }
        if len > 0 {
            pool.0.items_mut(head.items, len)?[head.len as usize..].copy_from_slice(more);
        }
        pool.get_mut(self.0).map(|place| *place = Head { len, ..head })
    }

    /// Takes the last item off.
    pub fn pop(self, pool: &mut Pool) -> Result<Option<T>> {
        let last = self.len(pool)?.saturating_sub(1);
        let item = self.get(pool, last)?;
        self.truncate(pool, last).map(|()| item)
    }

    /// Keeps so many items at most.
    pub fn truncate(self, pool: &mut Pool, len: u64) -> Result<()> {
        pool.get_mut(self.0).map(|head| head.len = head.len.min(len))
    }

    /// Gives its bytes back. What its items refer to stays.
    pub fn free(self, pool: &mut Pool) -> Result<()> {
        let items = pool.read(self.0)?.items;
        pool.free(self.0)?;
        if items == 0 { Ok(()) } else { pool.0.free(items) }
    }
}
