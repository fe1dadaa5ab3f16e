//! The calls of `farlane/pool.h`, which says what each takes.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::Once;
use std::time::{Duration, Instant};

use farlane_pool::parts::{Image, Written};
use farlane_pool::{Error, Kind, Options};

use crate::failure::{Code, Failure, Result, say};
use crate::pools::{self, Open, Place};
use crate::symbols::Symbols;
use crate::{allocation, compiled, scope};

const CREATE: u32 = 1;
const READ_ONLY: u32 = 2;
const WAIT: u32 = 4;
const AUDIT: u32 = 8;
pub const QUIET: u32 = 16;
const ANY_PROGRAM: u32 = 32;

/// How often a commit looks at what the process has mapped, which takes about as long as one.
const RECORD_EVERY: Duration = Duration::from_secs(1);
/// An audit describes so many pointers, and counts the rest.
const DESCRIBED: u64 = 20;

/// # Safety
/// It is null, or a string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> &'a [u8] {
    // SAFETY: as the caller says.
    if pointer.is_null() { &[] } else { unsafe { CStr::from_ptr(pointer) }.to_bytes() }
}

pub fn closed<T>(place: &Place, call: &str, result: T) -> T {
    let closed = || Failure::new(Code::Invalid, "the pool is closed; open it again");
    if place.is_inherited() { Error::Forked.into() } else { closed() }.report(call, false);
    result
}

/// Runs a call on a pool, and gives its code.
fn call(
    pool: *const Place,
    name: &str,
    work: impl FnOnce(&'static Place, &mut Open) -> Result<()>,
) -> c_int {
    let Some(place) = Place::of_handle(pool) else {
        return Failure::new(Code::Invalid, "it was given no pool; check what open gives")
            .report(name, false);
    };
    let run = |open: &mut Open| match work(place, open) {
        Ok(()) => 0,
        Err(failure) => failure.report(&open.path, open.flags & QUIET != 0),
    };
    place.with(run).unwrap_or_else(|| closed(place, name, Code::Invalid as c_int))
}

fn open(path: &Path, mut flags: u32, kind: Kind) -> *const Place {
    static FORKS: Once = Once::new();
    extern "C" fn in_child() {
        scope::forget();
        pools::disown();
    }
    // SAFETY: the handler takes no lock that could be held.
    FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    if std::env::var_os("FARLANE_POOL_AUDIT").is_some_and(|value| value == "1") {
        flags |= AUDIT;
    }
    let has = |flag| flags & flag != 0;
    let settle = || {
        if flags >= 2 * ANY_PROGRAM {
            return Err(Failure::new(
                Code::Invalid,
                "a flag is unknown; upgrade libfarlane_pool.so",
            ));
        }
        allocation::prepare()?;
        let options = Options::new().create(has(CREATE)).read_only(has(READ_ONLY)).wait(has(WAIT));
        let mut image = Image::open(path, Some(kind), &options)?;
        let (path, symbols) =
            (path.display().to_string(), Symbols::bind(&mut image, !has(ANY_PROGRAM))?);
        let (recorded, fleeting, has_complained, has_warned) = Default::default();
        Place::settle(Open {
            image,
            path,
            flags,
            symbols,
            recorded,
            fleeting,
            has_complained,
            has_warned,
        })
    };
    let report = |failure: Failure| failure.report(&path.display().to_string(), has(QUIET));
    settle().map_err(report).map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_open(path: *const c_char, flags: u32) -> *const Place {
    // SAFETY: the caller gives a string.
    open(OsStr::from_bytes(unsafe { text(path) }).as_ref(), flags, Kind::Pinned)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_open_compiled(path: *const c_char, flags: u32) -> *const Place {
    // SAFETY: the caller gives a string.
    open(OsStr::from_bytes(unsafe { text(path) }).as_ref(), flags, Kind::Compiled)
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_close(pool: *const Place) {
    if let Some(place) = Place::of_handle(pool) {
        scope::leave_everywhere(place);
        place.with(|open| forget_suspects(open));
        place.vacate();
    }
}

fn forget_suspects(open: &Open) {
    let addresses = open.image.addresses();
    compiled::forget(addresses.start, || addresses.end - addresses.start);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_root(
    pool: *const Place,
    name: *const c_char,
    layout: u32,
) -> *mut *mut c_void {
    // SAFETY: the caller gives a string.
    let (name, mut address) = (unsafe { text(name) }, 0);
    call(pool, "farlane_pool_root", |place, open| {
        address = place.base() + open.image.root(name, layout, 0)?;
        Ok(())
    });
    ptr::with_exposed_provenance_mut(address as usize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_pool_remove_root(
    pool: *const Place,
    name: *const c_char,
    layout: u32,
) -> c_int {
    // SAFETY: the caller gives a string.
    let name = unsafe { text(name) };
    call(pool, "farlane_pool_remove_root", |_, open| {
        Ok(open.image.remove_root(name, layout).map(drop)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_enter(pool: *const Place) -> c_int {
    call(pool, "farlane_pool_enter", |place, _| {
        scope::enter(place);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_leave(pool: *const Place) -> c_int {
    let misplaced = || Failure::new(Code::Invalid, "this thread leaves it, and has not entered it");
    call(pool, "farlane_pool_leave", |place, _| {
        scope::leave(place).then_some(()).ok_or_else(misplaced)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_pause() {
    scope::pause();
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_resume() -> c_int {
    let misplaced = || Failure::new(Code::Invalid, "this thread has not paused");
    if scope::resume() { 0 } else { misplaced().report("farlane_pool_resume", false) }
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_commit(pool: *const Place) -> c_int {
    call(pool, "farlane_pool_commit", |_, open| {
        if !open.image.is_writer() {
            return Err(Error::ReadOnly.into());
        }
        if open.flags & AUDIT != 0 {
            audit(open)?;
        }
        open.has_warned |= compiled::warn(&open.path, open.image.addresses());
        if open.recorded.is_none_or(|time| time.elapsed() > RECORD_EVERY) {
            open.fleeting = open.image.record_addresses()?;
            open.symbols.look_again();
            open.recorded = Some(Instant::now());
        }
        let written = open.symbols.record(&mut open.image, &open.path)?;
        if !open.has_warned && open.flags & QUIET == 0 {
            open.has_warned = warn(open, &written);
        }
        Ok(open.image.commit(written)?)
    })
}

/// The audit, in the pages of one commit only. It says whether it found something.
fn warn(open: &Open, written: &Written) -> bool {
    let Open { image, fleeting, .. } = open;
    let lowest = fleeting.first().map_or(0, |it| it.start);
    let is_fleeting =
        |word| (lowest..1 << 48).contains(&word) && fleeting.iter().any(|it| it.contains(&word));
    let words =
        written.ranges.iter().flat_map(|it| (it.start..).step_by(8).zip(image.words(it.clone())));
    let mut is_occupied = image.occupancy();
    let found =
        words.filter(|&(_, &word)| is_fleeting(word)).find(|&(offset, _)| is_occupied(offset));
    found.inspect(|(offset, word)| {
        say(format_args!(
            "{}: warning: it keeps {word:#x} at offset {offset:#x}, which looks like a pointer that \
             would dangle in the next run; FARLANE_POOL_AUDIT=1 lists them all",
            open.path
        ))
    }).is_some()
}

fn reload(
    pool: *const Place,
    name: &str,
    load: fn(&mut Image) -> farlane_pool::Result<()>,
) -> c_int {
    call(pool, name, |_, open| {
        load(&mut open.image)?;
        open.recorded = None;
        open.symbols = Symbols::bind(&mut open.image, open.flags & ANY_PROGRAM == 0)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_rollback(pool: *const Place) -> c_int {
    reload(pool, "farlane_pool_rollback", Image::rollback)
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_refresh(pool: *const Place) -> c_int {
    reload(pool, "farlane_pool_refresh", Image::refresh)
}

fn audit(open: &Open) -> Result<()> {
    let (base, mut count) = (open.image.addresses().start, 0);
    open.image.audit(true, |word| {
        count += 1;
        if count <= DESCRIBED {
            let site = compiled::site_of(base + word.offset, word.value);
            say(format_args!(
                "{}: the object at offset {:#x} holds the address {:#x}, {} bytes in{}",
                open.path,
                word.object,
                word.value,
                word.offset - word.object,
                site.map(|site| format!(", from {site}")).unwrap_or_default()
            ));
        }
    })?;
    let text = format_args!(
        "{count} of its words look like pointers that would dangle in the next run; allocate what \
         they point at between enter and leave, or clear them before a commit"
    );
    if count == 0 { Ok(()) } else { Err(Failure::new(Code::Dangling, text)) }
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_audit(pool: *const Place) -> c_int {
    call(pool, "farlane_pool_audit", |_, open| audit(open))
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_limit(pool: *const Place, bytes: u64) -> c_int {
    call(pool, "farlane_pool_limit", |_, open| {
        open.image.set_limit(bytes);
        Ok(())
    })
}
