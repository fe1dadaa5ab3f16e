//! A pointer to a vtable, a function or a constant is kept as a key: a hash of its name, and an
//! offset. It leads to the same thing in every build that has that name.

use std::collections::hash_map::Entry;
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farlane_fabric::parts::lock;
use foldhash::HashMap;

use super::HOT;
use crate::loaded;

/// The top byte of a key, which no pool's tag has.
const KEYS: u64 = 0xfe;
const OFFSETS: u64 = 1 << 16;

/// A row of the table that each compiled file has. The last has no name.
#[repr(C)]
struct Row {
    address: u64,
    size: u64,
    name: *const c_char,
}

#[derive(Clone, Copy)]
struct Symbol {
    address: u64,
    size: u64,
    name: &'static [u8],
}

struct Index {
    by_key: HashMap<u64, Symbol>,
    /// Keys, in the order of their addresses.
    by_address: Vec<(u64, u64)>,
}

/// The addresses of the tables.
static TABLES: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// It is made when it is needed. One that is outdated is leaked, since a thread may be using it.
static INDEX: AtomicPtr<Index> = AtomicPtr::new(ptr::null_mut());

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_register(table: *const Row) {
    let mut tables = lock(&TABLES);
    if tables.is_empty() {
        let program = loaded::objects()[0].span();
        HOT.program[0].store(program.start, Relaxed);
        HOT.program[1].store(program.end - program.start, Relaxed);
    }
    tables.push(table.expose_provenance());
    INDEX.store(ptr::null_mut(), Release);
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_unregister(table: *const Row) {
    let mut tables = lock(&TABLES);
    if let Some(index) = tables.iter().rposition(|&it| it == table.addr()) {
        tables.swap_remove(index);
    }
    INDEX.store(ptr::null_mut(), Release);
}

#[inline]
fn index() -> &'static Index {
    // SAFETY: an index is never freed.
    unsafe { INDEX.load(Acquire).as_ref() }.unwrap_or_else(build)
}

#[cold]
fn build() -> &'static Index {
    let (tables, mut found) = (lock(&TABLES), HashMap::default());
    for &table in tables.iter() {
        // SAFETY: a table is there until it is unregistered, and ends with a row that has no name.
        let rows =
            (0..).map(|index| unsafe { &*ptr::with_exposed_provenance::<Row>(table).add(index) });
        // Everyday numbers can be taken for low addresses.
        for row in rows.take_while(|row| !row.name.is_null()).filter(|row| row.address >= 1 << 32) {
            // SAFETY: as above.
            let name = unsafe { CStr::from_ptr(row.name) }.to_bytes();
            let symbol = Symbol { address: row.address, size: row.size.clamp(1, OFFSETS), name };
            match found.entry(KEYS << 56 | xxhash_rust::xxh3::xxh3_64(name) >> 24 << 16) {
                Entry::Vacant(entry) => _ = entry.insert(Some(symbol)),
                // A name that two things have is of no use. A file that only declares one may not know its size.
                Entry::Occupied(mut entry) => {
                    let same = entry.get().filter(|it| it.address == symbol.address);
                    entry.insert(same.map(|it| Symbol { size: it.size.max(symbol.size), ..it }));
                }
            }
        }
    }
    let by_key: HashMap<_, _> =
        found.into_iter().filter_map(|(key, it)| Some((key, it?))).collect();
    let mut by_address: Vec<_> =
        by_key.iter().map(|(&key, symbol)| (symbol.address, key)).collect();
    by_address.sort_unstable();
    let index = Box::leak(Box::new(Index { by_key, by_address }));
    INDEX.store(index, Release);
    index
}

/// The key of all of what a key points into.
#[inline]
pub fn whole(key: u64) -> u64 {
    key & !(OFFSETS - 1)
}

#[inline]
fn find(key: u64) -> Option<&'static Symbol> {
    (key >> 56 == KEYS).then(|| index().by_key.get(&whole(key)))?
}

#[inline]
pub fn name_of(key: u64) -> Option<&'static [u8]> {
    find(key).map(|symbol| symbol.name)
}

pub fn to_address(key: u64) -> Option<u64> {
    find(key).map(|symbol| symbol.address + key % OFFSETS)
}

pub fn to_key(address: u64) -> Option<u64> {
    let Index { by_key, by_address } = index();
    let &(start, key) = by_address[..by_address.partition_point(|it| it.0 <= address)].last()?;
    // A vtable with no functions is pointed at by its end.
    let Symbol { size, name, .. } = by_key[&key];
    let end = size + u64::from(name.starts_with(b"_ZT") && size < OFFSETS);
    (address - start < end).then(|| key + (address - start))
}
