//! Where references are followed: in a pool that is mapped, or in a peer's.

use std::borrow::Cow;
use std::ops::Range;
use std::slice;

use crate::format::IMAGE;
use crate::image::Image;
use crate::typed::shape_of;
use crate::{Error, Ref, Result, Stored, names};

/// A pool's contents. What is written against this reads a [`Pool`](crate::Pool) and the
/// [`View`](crate::View) of a remote one alike.
pub trait Source: Memory {
    /// A copy of the value behind a reference.
    #[inline]
    fn read<T: Stored>(&self, reference: Ref<T>) -> Result<T> {
        one(self, self.offset_of(reference)?)
    }

    /// The value of a root, if there is one of this name. A root that C made is read as the
    /// object that it points at, and has no type to check.
    fn root<T: Stored>(&self, name: &str, layout: u32) -> Result<Option<T>> {
        match names::root(self, name.as_bytes(), layout)? {
            Some(root) if root.shape != 0 && root.shape != shape_of::<T>() => {
                Err(Error::Type(name.into()))
            }
            Some(root) if root.value != 0 => self.read(Ref::from_bits(root.value)).map(Some),
            _ => Ok(None),
        }
    }
}

/// The private half of [`Source`].
pub trait Memory: Sized {
    /// The reference to offset 0.
    fn origin(&self) -> u64;

    fn size(&self) -> u64;

    fn items<T: Stored>(&self, offset: u64, count: u64) -> Result<Cow<'_, [T]>>;

    #[inline]
    fn offset_of<T>(&self, reference: Ref<T>) -> Result<u64> {
        match reference.to_bits().wrapping_sub(self.origin()) {
            offset if offset < self.size() => Ok(offset),
            _ if reference.is_null() => Err(Error::Dangling(0)),
            ..0x1_0000_0000_0000 => Err(Error::Dangling(reference.to_bits())),
            _ => Err(Error::OtherPool(reference.to_bits())),
        }
    }

    /// The bytes of so many items, if they are aligned and inside the image.
    #[inline]
    fn locate<T>(&self, offset: u64, count: u64) -> Result<Range<u64>> {
        let end = count.saturating_mul(size_of::<T>().max(1) as u64).saturating_add(offset);
        if offset >= IMAGE && end <= self.size() && offset.is_multiple_of(align_of::<T>() as u64) {
            Ok(offset..offset + count * size_of::<T>() as u64)
        } else {
            Err(Error::Dangling(self.origin().wrapping_add(offset)))
        }
    }
}

#[inline]
pub fn one<T: Stored>(memory: &impl Memory, offset: u64) -> Result<T> {
    memory.items(offset, 1).map(|items| items[0])
}

impl Image {
    #[inline]
    pub(crate) fn slice<T: Stored>(&self, offset: u64, count: u64) -> Result<&[T]> {
        let bytes = self.memory.bytes(self.locate::<T>(offset, count)?);
        // SAFETY: the bytes are as many as that and aligned, and any bytes are a `T`.
        Ok(unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), count as usize) })
    }

    #[inline]
    pub(crate) fn items_mut<T: Stored>(&mut self, offset: u64, count: u64) -> Result<&mut [T]> {
        let bytes = self.memory.bytes_mut(self.locate::<T>(offset, count)?);
        // SAFETY: as above, and a `T` has no padding that would leave bytes undefined.
        Ok(unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count as usize) })
    }
}

impl Memory for Image {
    #[inline]
    fn origin(&self) -> u64 {
        self.origin
    }

    #[inline]
    fn size(&self) -> u64 {
        self.memory.len()
    }

    #[inline]
    fn items<T: Stored>(&self, offset: u64, count: u64) -> Result<Cow<'_, [T]>> {
        self.slice(offset, count).map(Cow::Borrowed)
    }
}
