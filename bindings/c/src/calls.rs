//! Arguments, results and errors, as C has them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use farlane_failure::{Failure, Result, Status};

thread_local!(static ERROR: RefCell<CString> = RefCell::default());

/// The cause and the remedy of this thread's latest failure. The text lasts until the next.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_error() -> *const c_char {
    ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn c_text(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "")).unwrap_or_default()
}

#[inline]
pub fn call(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(Failure { status, text, errno }) = work() else { return Status::Ok };
    let _ = ERROR.try_with(|it| it.replace(c_text(text)));
    if errno != 0 {
        // SAFETY: the C library gives this thread's `errno`.
        unsafe { *libc::__errno_location() = errno };
    }
    status
}

/// A call with a result, which is not made if there is no place for that.
#[inline]
pub fn give<T>(place: Option<&mut MaybeUninit<T>>, work: impl FnOnce() -> Result<T>) -> Status {
    call(|| {
        given(place)?.write(work()?);
        Ok(())
    })
}

#[inline]
pub fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Status::Invalid.because("an argument is NULL; check what made it"))
}

/// A string of the caller's.
#[repr(transparent)]
pub struct farlane_text(*const c_char);

impl farlane_text {
    pub fn get(&self) -> Result<&str> {
        let start = given(NonNull::new(self.0.cast_mut()))?;
        // SAFETY: only C makes one of these, of a string that lasts for the call.
        let text = unsafe { CStr::from_ptr(start.as_ptr()) }.to_str();
        text.map_err(|_| Status::Invalid.because("a name or an address is not UTF-8"))
    }
}

/// # Safety
/// So many bytes are there to read, for as long as the result is used.
#[inline]
pub unsafe fn items<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    // SAFETY: as the caller says.
    Ok(unsafe { slice::from_raw_parts(first(start.cast_mut(), len)?, len) })
}

/// # Safety
/// Likewise, to write.
#[inline]
pub unsafe fn room<'a>(start: *mut c_void, len: usize) -> Result<&'a mut [u8]> {
    // SAFETY: as the caller says.
    Ok(unsafe { slice::from_raw_parts_mut(first(start.cast(), len)?, len) })
}

#[inline]
fn first<T>(start: *mut T, len: usize) -> Result<*mut T> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(Status::Invalid.because("a length is larger than memory; is it negative?"));
    }
    given(if len == 0 { Some(NonNull::dangling()) } else { NonNull::new(start) })
        .map(NonNull::as_ptr)
}

pub fn time(milliseconds: i64) -> Duration {
    milliseconds.try_into().map_or(Duration::MAX, Duration::from_millis)
}

/// The bits that are set must be among the `known`.
pub fn only(flags: u32, known: u32) -> Result<u32> {
    let unknown = || Status::Invalid.because("a flag is unknown; upgrade libfarlane.so");
    (flags & !known == 0).then_some(flags).ok_or_else(unknown)
}
