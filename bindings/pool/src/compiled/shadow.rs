//! Which words outside pools were stored as pointers.
//!
//! Bytes that are copied have no type, and an integer may look like an address. So a store of a
//! pointer that would need converting leaves its value here, under its place. A word is a pointer
//! if it still has that value. Nothing need be cleared, so other stores cost nothing.

use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

const PAGE: u64 = 4096;
const FAN: usize = 1 << 12;

/// An entry has the pointer, and in its top bits how far the place is from being aligned.
type Leaf = [AtomicU64; PAGE as usize / 8];
type Table<T> = [AtomicPtr<T>; FAN];

static TOP: Table<Table<Table<Leaf>>> = [const { AtomicPtr::new(ptr::null_mut()) }; FAN];
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// `T` is a table or a leaf, of which zeros are an empty one.
#[inline]
fn below<T>(table: &Table<T>, index: u64, makes: bool) -> Option<&T> {
    let entry = &table[index as usize % FAN];
    let found = entry.load(Acquire);
    // SAFETY: what an entry points at is never freed.
    unsafe { if found.is_null() && makes { make(entry) } else { found }.as_ref() }
}

#[cold]
fn make<T>(entry: &AtomicPtr<T>) -> *mut T {
    IS_IN_USE.store(true, Relaxed);
    // SAFETY: a `T` is not empty.
    let new = unsafe { alloc_zeroed(Layout::new::<T>()) }.cast::<T>();
    if new.is_null() {
        handle_alloc_error(Layout::new::<T>());
    }
    let winner = entry.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).err();
    // SAFETY: another thread was first, so nothing has seen this one.
    winner.inspect(|_| drop(unsafe { Box::from_raw(new) })).unwrap_or(new)
}

#[inline]
fn leaf(place: u64, makes: bool) -> Option<&'static Leaf> {
    below(below(below(&TOP, place >> 36, makes)?, place >> 24, makes)?, place >> 12, makes)
}

#[inline]
pub fn set(place: u64, address: u64) {
    if let Some(leaf) = leaf(place, true) {
        leaf[(place % PAGE / 8) as usize].store(place << 61 | address, Relaxed);
    }
}

pub fn has(place: u64, word: u64) -> bool {
    let entry = |leaf: &Leaf| leaf[(place % PAGE / 8) as usize].load(Relaxed);
    leaf(place, false).is_some_and(|leaf| entry(leaf) == place << 61 | word)
}

/// The pointers that were stored within `len` bytes, each with its offset from `start`.
#[inline]
pub fn within(start: u64, len: u64) -> impl DoubleEndedIterator<Item = (u64, u64)> {
    let end = start + len;
    let pages = (start / PAGE..end.div_ceil(PAGE)).map(|page| page * PAGE);
    pages.filter_map(|page| Some((page, leaf(page, false)?))).flat_map(move |(page, leaf)| {
        let words = (start.max(page) - page) / 8..(end.min(page + PAGE) - page).div_ceil(8);
        words.filter_map(move |index| {
            let entry = leaf[index as usize].load(Relaxed);
            let place = page + 8 * index + (entry >> 61);
            (entry != 0 && place >= start && place + 8 <= end)
                .then(|| (place - start, entry << 3 >> 3))
        })
    })
}
