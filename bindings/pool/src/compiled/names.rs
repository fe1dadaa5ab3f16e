//! A pointer to a vtable, a function or a constant is kept as a key: a hash of its name, and an
//! offset. It leads to the same thing in every build that has that name.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farlane_fabric::parts::lock;
use foldhash::HashMap;

use super::{HOT, shadow};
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
    /// The objects that have tables.
    code: Vec<Range<u64>>,
}

/// The addresses of the tables.
static TABLES: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// It is made when it is needed. One that is outdated is leaked, since a thread may be using it.
static INDEX: AtomicPtr<Index> = AtomicPtr::new(ptr::null_mut());

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_register(table: *const Row) {
    let mut tables = lock(&TABLES);
    let spans: Vec<_> = loaded::objects().iter().map(loaded::Object::span).collect();
    let libraries =
        spans[1..].iter().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    for ([start, len], span) in
        HOT.code.iter().zip([spans[0].clone(), libraries.unwrap_or_default()])
    {
        start.store(span.start, Relaxed);
        len.store(span.end - span.start, Relaxed);
    }
    // The program has not run yet, so an address in a variable was put there by the linker.
    // SAFETY: the file that has the table is calling.
    for row in unsafe { rows(table) }.filter(|row| row.address % 8 == 0) {
        for place in (row.address..).step_by(8).take(row.size.min(OFFSETS) as usize / 8) {
            // SAFETY: the word is in that variable.
            let word = unsafe { ptr::with_exposed_provenance::<u64>(place as usize).read() };
            if word >= 1 << 32 && spans.iter().any(|span| span.contains(&word)) {
                shadow::set(place, word);
            }
        }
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

/// # Safety
/// The table is there for as long as the result is used. It ends with a row that has no name.
unsafe fn rows<'a>(table: *const Row) -> impl Iterator<Item = &'a Row> {
    // SAFETY: as the caller says.
    let rows = (0..).map(move |index| unsafe { &*table.add(index) });
    // Everyday numbers can be taken for low addresses.
    rows.take_while(|row| !row.name.is_null()).filter(|row| row.address >= 1 << 32)
}

#[cold]
fn build() -> &'static Index {
    let (tables, mut found, mut by_address) = (lock(&TABLES), HashMap::default(), Vec::new());
    // SAFETY: a table is there until it is unregistered.
    for row in tables.iter().flat_map(|&table| unsafe { rows(ptr::with_exposed_provenance(table)) })
    {
        // SAFETY: as above.
        let name = unsafe { CStr::from_ptr(row.name) }.to_bytes();
        let symbol = Symbol { address: row.address, size: row.size.clamp(1, OFFSETS), name };
        let key = KEYS << 56 | xxhash_rust::xxh3::xxh3_64(name) >> 24 << 16;
        by_address.push((row.address, key));
        // Copies of a literal or of a C++ definition are as good as each other. Any other name that
        // two things have is of no use. A file that only declares one may not know its size.
        let has_copies =
            name.starts_with(b"\"") || name.starts_with(b"_Z") && !name.contains(&b' ');
        let entry = found.entry(key).or_insert(Some(symbol));
        let same = entry.filter(|it| it.address == symbol.address || has_copies && it.name == name);
        *entry = same.map(|it| Symbol { size: it.size.max(symbol.size), ..it });
    }
    let by_key: HashMap<_, _> =
        found.into_iter().filter_map(|(key, it)| Some((key, it?))).collect();
    by_address.retain(|(_, key)| by_key.contains_key(key));
    by_address.sort_unstable();
    let mut code: Vec<_> = loaded::objects().iter().map(loaded::Object::span).collect();
    code.retain(|span| tables.iter().any(|&table| span.contains(&(table as u64))));
    let index = Box::leak(Box::new(Index { by_key, by_address, code }));
    INDEX.store(index, Release);
    index
}

/// Whether this code is in a program or a library that the pass has been through.
#[inline]
pub fn is_compiled(address: u64) -> bool {
    index().code.iter().any(|span| span.contains(&address))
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
    let Index { by_key, by_address, .. } = index();
    let &(start, key) = by_address[..by_address.partition_point(|it| it.0 <= address)].last()?;
    // A vtable with no functions is pointed at by its end.
    let Symbol { size, name, .. } = by_key[&key];
    let end = size + u64::from(name.starts_with(b"_ZT") && size < OFFSETS);
    (address - start < end).then(|| key + (address - start))
}
