//! Bytes that move with no type: what was a pointer before is one afterwards.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use farlane_pool::parts::ZONE;
use foldhash::HashSet;

use super::{Site, farlane_pool_encode, farlane_pool_keep, names, shadow, suspects};
use crate::pools;

/// The pointers among `len` bytes that are at `bytes` and were at `from`, with their offsets.
///
/// # Safety
/// The bytes can be read for as long as the result is.
#[inline]
unsafe fn pointers(
    bytes: *const u8,
    from: u64,
    len: usize,
) -> impl DoubleEndedIterator<Item = (u64, u64)> {
    // SAFETY: each offset is of a word among them.
    let word =
        move |offset: u64| unsafe { bytes.add(offset as usize).cast::<u64>().read_unaligned() };
    shadow::within(from, len as u64).filter(move |&(offset, address)| word(offset) == address)
}

/// Bytes have moved from one place outside pools to another.
///
/// # Safety
/// They can be read at `to`.
#[inline]
pub unsafe fn moved(to: *const u8, from: u64, len: usize) {
    // SAFETY: as the caller says.
    let (pointers, to) = (unsafe { pointers(to, from, len) }, to.addr() as u64);
    let note = |(offset, address)| shadow::set(to + offset, address);
    // The two may overlap.
    if to > from { pointers.rev().for_each(note) } else { pointers.for_each(note) }
}

/// The program has copied `len` bytes from outside all pools.
#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_copied(to: *mut u8, from: u64, len: usize, site: Site) {
    let start = to.addr() as u64;
    // SAFETY: the program has just written those bytes, and each word here is among them.
    unsafe {
        if !ZONE.contains(&start) {
            return moved(to, from, len);
        }
        for (offset, address) in pointers(to, from, len) {
            let word = farlane_pool_keep(start + offset, address, site);
            to.add(offset as usize).cast::<u64>().write_unaligned(word);
        }
        for offset in (to.align_offset(8)..len.saturating_sub(7)).step_by(8) {
            farlane_pool_inspect(to.add(offset), site);
        }
    }
}

/// The program has copied to this byte of a pool. If that left an address in a pool, nothing tells
/// whether it is a pointer, so it is left as it is.
#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_inspect(byte: *const u8, site: Site) {
    let place = byte.map_addr(|address| address & !7).cast::<u64>();
    // SAFETY: the word is in the same page.
    let word = unsafe { ptr::read_volatile(place) };
    if ZONE.contains(&word) && farlane_pool_encode(word) != word {
        suspects::add(place.addr() as u64, word, site);
    }
}

/// `memcmp` said `verdict` of bytes in a pool and bytes outside, whose pointers have another form.
#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_compared(
    a: *const u8,
    b: *const u8,
    len: usize,
    verdict: c_int,
) -> c_int {
    let is_first = ZONE.contains(&(b.addr() as u64));
    let (outside, inside) = if is_first { (a, b) } else { (b, a) };
    // SAFETY: the program has just compared those bytes.
    let (found, outside, inside) = unsafe {
        let found = pointers(outside, outside.addr() as u64, len);
        (found, slice::from_raw_parts(outside, len), slice::from_raw_parts(inside, len))
    };
    let mut copy = None;
    for (offset, address) in found {
        let word =
            pools::to_reference(address).or_else(|| names::to_key(address)).unwrap_or(address);
        copy.get_or_insert_with(|| outside.to_vec())[offset as usize..][..8]
            .copy_from_slice(&word.to_ne_bytes());
    }
    copy.map_or(verdict, |copy| {
        copy.as_slice().cmp(inside) as c_int * if is_first { 1 } else { -1 }
    })
}

type Comparison = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// `qsort`, which moves items where no check sees it. In a pool that changes nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_qsort(
    items: *mut u8,
    count: usize,
    size: usize,
    compare: Comparison,
) {
    let start = items.addr() as u64;
    // SAFETY: the program gives so many items, and each word here is in one of them.
    unsafe {
        let fields =
            pointers(items, start, count * size).map(|(at, address)| (at % size as u64, address));
        let fields: HashSet<_> = fields.filter(|&(at, _)| at + 8 <= size as u64).collect();
        libc::qsort(items.cast(), count, size, compare);
        for field in fields.iter().map(|it| it.0).collect::<HashSet<_>>() {
            for at in (field..).step_by(size).take(count) {
                let word = items.add(at as usize).cast::<u64>().read_unaligned();
                if fields.contains(&(field, word)) {
                    shadow::set(start + at, word);
                }
            }
        }
    }
}
