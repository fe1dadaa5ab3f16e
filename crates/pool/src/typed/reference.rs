//! A pool and an offset, in one word.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

/// A reference to a `T` in a pool, which holds in every run.
///
/// It may be kept in another pool, and is followed in its own. Using one after its object was
/// freed is memory-safe, but reads or changes whatever is there now.
#[repr(transparent)]
pub struct Ref<T>(u64, PhantomData<fn() -> T>);

super::handle!(Ref<T>);

impl<T> Ref<T> {
    /// Leads nowhere.
    pub const NULL: Self = Self::from_bits(0);

    /// Whether it is [`Self::NULL`].
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub(crate) const fn from_bits(bits: u64) -> Self {
        Self(bits, PhantomData)
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }
}

impl<T> Default for Ref<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> PartialEq for Ref<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Ref<T> {}

impl<T> Hash for Ref<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
