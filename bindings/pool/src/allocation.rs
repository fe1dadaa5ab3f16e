//! The program's `malloc` and its kin. C++'s `new` calls them.
//!
//! An object stays where it was made: `free` and `realloc` go by its address. What the system's
//! libraries allocate for themselves, such as a stream's buffer, never goes to a pool. Nor
//! does a compiled pool take anything from a library that was built without the pass.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;

use farlane_pool::Error;

use crate::failure::{Code, Failure, Result, say};
use crate::pools::{self, Open, Place};
use crate::{api, compiled, loaded, scope};

const ALIGN: usize = 16;

unsafe extern "C" {
    safe fn __libc_malloc(len: usize) -> *mut c_void;
    safe fn __libc_calloc(count: usize, size: usize) -> *mut c_void;
    safe fn __libc_memalign(align: usize, len: usize) -> *mut c_void;
    fn __libc_realloc(object: *mut c_void, len: usize) -> *mut c_void;
    fn __libc_free(object: *mut c_void);
}

/// This library's own memory.
struct Ordinary;

#[global_allocator]
static ORDINARY: Ordinary = Ordinary;

// SAFETY: the C library's allocator keeps the same contract.
unsafe impl GlobalAlloc for Ordinary {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        __libc_memalign(layout.align(), layout.size()).cast()
    }

    unsafe fn dealloc(&self, object: *mut u8, _: Layout) {
        // SAFETY: it came from `alloc`.
        unsafe { __libc_free(object.cast()) }
    }
}

/// The code whose allocations belong to the process.
static SYSTEM: OnceLock<Vec<Range<u64>>> = OnceLock::new();

/// It comes before any pool is entered.
pub fn prepare() -> Result<()> {
    const LIBRARIES: [&str; 7] =
        ["libc.so", "ld-", "libgcc_s.", "libgomp", "libomp", "libdl.", "libfarlane."];
    const FUNCTIONS: [&std::ffi::CStr; 2] =
        [c"__cxa_allocate_exception", c"__cxa_allocate_dependent_exception"];
    let objects = loaded::objects();
    let mut spans = objects.iter().map(loaded::Object::span);
    let ours = spans.find(|span| span.contains(&(prepare as *const () as u64))).unwrap_or_default();
    // A program that is not position-independent has stubs for the functions that it points at.
    let is_stub = |at| at < 1 << 32 && objects[0].span().contains(&at);
    if loaded::symbol(c"malloc").is_some_and(|it| !ours.contains(&it.start) && !is_stub(it.start)) {
        let text = "the program's malloc is not farlane's; link the program itself with \
                    -lfarlane_pool, before any other allocator, or preload libfarlane_pool.so";
        return Err(Failure::new(Code::Invalid, text));
    }
    SYSTEM.get_or_init(|| {
        let is_system = |it: &&loaded::Object| {
            LIBRARIES.iter().any(|name| it.name.starts_with(name.as_bytes()))
        };
        let libraries = objects.iter().filter(is_system).map(loaded::Object::span);
        libraries.chain(FUNCTIONS.into_iter().filter_map(loaded::symbol)).collect()
    });
    Ok(())
}

#[inline]
fn pool_for(caller: u64) -> Option<&'static Place> {
    let is_programs =
        || SYSTEM.get().is_some_and(|code| !code.iter().any(|it| it.contains(&caller)));
    let place = (scope::is_entered() && is_programs()).then(scope::current)??;
    (place.is_pinned() || compiled::names::is_compiled(caller)).then_some(place)
}

/// A new object of zeros, or null; or nothing, if it is for the ordinary heap.
#[inline]
fn in_pool(caller: u64, len: usize, align: usize) -> Option<*mut c_void> {
    let place = pool_for(caller)?;
    place.with(|open| {
        let allocated = open.image.allocate(len as u64, align as u64);
        answer(place, open, allocated)
    })
}

fn answer(place: &Place, open: &mut Open, offset: farlane_pool::Result<u64>) -> *mut c_void {
    match offset {
        Ok(offset) => ptr::with_exposed_provenance_mut((place.base() + offset) as usize),
        Err(error @ (Error::Dangling(_) | Error::Damaged(_))) => give_up(open, error),
        Err(error) => {
            let is_quiet =
                std::mem::replace(&mut open.has_complained, true) || open.flags & api::QUIET != 0;
            Failure::from(error).report(&open.path, is_quiet);
            ptr::null_mut()
        }
    }
}

/// To go on could end in a commit of the damage.
fn give_up(open: &Open, error: Error) -> ! {
    match error {
        Error::Dangling(at) => say(format_args!(
            "{}: there is no object at offset {at:#x} to free; it was freed before, or rolled back",
            open.path
        )),
        error => say(format_args!("{}: {error}", open.path)),
    }
    std::process::abort()
}

/// Exports a function that also gets the address that it will return to, as one more argument.
macro_rules! with_caller {
    ($name:ident => $inner:ident, $x86_64:literal, $aarch64:literal) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(concat!("mov ", $x86_64, ", [rsp]"), "jmp {}", sym $inner);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(concat!("mov ", $aarch64, ", x30"), "b {}", sym $inner);
        }
    };
}

with_caller!(malloc => allocate, "rsi", "x1");
with_caller!(calloc => allocate_zeros, "rdx", "x2");
with_caller!(aligned_alloc => allocate_aligned, "rdx", "x2");
with_caller!(memalign => allocate_aligned, "rdx", "x2");
with_caller!(posix_memalign => allocate_into, "rcx", "x3");
with_caller!(realloc => reallocate, "rdx", "x2");
with_caller!(reallocarray => reallocate_array, "rcx", "x3");
with_caller!(strdup => duplicate, "rsi", "x1");
with_caller!(strndup => duplicate_part, "rdx", "x2");

extern "C" fn allocate(len: usize, caller: u64) -> *mut c_void {
    in_pool(caller, len, ALIGN).unwrap_or_else(|| __libc_malloc(len))
}

extern "C" fn allocate_zeros(count: usize, size: usize, caller: u64) -> *mut c_void {
    in_pool(caller, count.saturating_mul(size), ALIGN).unwrap_or_else(|| __libc_calloc(count, size))
}

extern "C" fn allocate_aligned(align: usize, len: usize, caller: u64) -> *mut c_void {
    let pooled = align.checked_next_power_of_two().and_then(|align| in_pool(caller, len, align));
    pooled.unwrap_or_else(|| __libc_memalign(align, len))
}

unsafe extern "C" fn allocate_into(
    place: *mut *mut c_void,
    align: usize,
    len: usize,
    caller: u64,
) -> c_int {
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return libc::EINVAL;
    }
    let object = allocate_aligned(align, len, caller);
    if object.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the caller gives a place for the pointer.
    unsafe { place.write(compiled::stored(place.addr() as u64, object)) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(object: *mut c_void) {
    let address = object.addr() as u64;
    let Some(place) = pools::around(address) else {
        // SAFETY: it is null, or the C library's.
        return unsafe { __libc_free(object) };
    };
    place.with(|open| {
        let offset = address - place.base();
        compiled::forget(address, || open.image.capacity(offset).unwrap_or(0));
        open.image.free(offset).unwrap_or_else(|error| give_up(open, error));
    });
}

unsafe extern "C" fn reallocate(object: *mut c_void, len: usize, caller: u64) -> *mut c_void {
    let address = object.addr() as u64;
    match pools::around(address) {
        _ if object.is_null() => allocate(len, caller),
        // SAFETY: the caller gives an object of its own.
        _ if len == 0 => unsafe {
            free(object);
            ptr::null_mut()
        },
        Some(place) => {
            let resize = |open: &mut Open| {
                let resized = open.image.resize(address - place.base(), len as u64);
                answer(place, open, resized)
            };
            place.with(resize).unwrap_or_else(|| api::closed(place, "realloc", ptr::null_mut()))
        }
        // SAFETY: it is the C library's, and the new object has at least the bytes that were kept.
        None => unsafe {
            let kept = if compiled::is_in_use() { malloc_usable_size(object).min(len) } else { 0 };
            let moved = __libc_realloc(object, len);
            if !moved.is_null() && moved != object {
                compiled::moved(moved.cast(), address, kept);
            }
            moved
        },
    }
}

unsafe extern "C" fn reallocate_array(
    object: *mut c_void,
    count: usize,
    size: usize,
    caller: u64,
) -> *mut c_void {
    // SAFETY: the caller's promise is the same.
    unsafe { reallocate(object, count.saturating_mul(size), caller) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(object: *mut c_void) -> usize {
    static NEXT: OnceLock<usize> = OnceLock::new();
    if let Some(place) = pools::around(object.addr() as u64) {
        let offset = object.addr() as u64 - place.base();
        return place.with(|open| open.image.capacity(offset).unwrap_or(0)).unwrap_or(0) as usize;
    }
    // SAFETY: the C library defines this function, and the object is its own.
    unsafe {
        let find = || {
            let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            libc::dlsym(library, c"malloc_usable_size".as_ptr()).expose_provenance()
        };
        std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_void) -> usize>(
            *NEXT.get_or_init(find),
        )(object)
    }
}

unsafe extern "C" fn duplicate(text: *const c_char, caller: u64) -> *mut c_char {
    // SAFETY: the caller gives a string.
    unsafe { duplicate_part(text, usize::MAX, caller) }
}

unsafe extern "C" fn duplicate_part(text: *const c_char, most: usize, caller: u64) -> *mut c_char {
    // SAFETY: the caller gives a string or so many bytes, and the copy has room for one more.
    unsafe {
        let len = libc::strnlen(text, most);
        let copy = allocate(len + 1, caller).cast::<c_char>();
        if !copy.is_null() {
            copy.copy_from_nonoverlapping(text, len);
            copy.add(len).write(0);
        }
        copy
    }
}
