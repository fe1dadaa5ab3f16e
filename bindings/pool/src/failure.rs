//! Errors, as C has them.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::io::Write;

use farlane_pool::Error;

/// `enum farlane_pool_code`.
#[derive(Clone, Copy)]
pub enum Code {
    System = 1,
    Invalid,
    Foreign,
    Newer,
    Damaged,
    Busy,
    Kind,
    Address,
    Layout,
    Full,
    Program,
    Dangling,
    Unsure,
}

pub struct Failure {
    code: Code,
    text: String,
    errno: c_int,
}

pub type Result<T> = std::result::Result<T, Failure>;

thread_local! {
    static CODE: Cell<c_int> = const { Cell::new(0) };
    static TEXT: RefCell<CString> = RefCell::default();
}

impl Failure {
    pub fn new(code: Code, text: impl Display) -> Self {
        let errno = match code {
            Code::Full => libc::ENOMEM,
            Code::Busy => libc::EBUSY,
            Code::Address => libc::EADDRINUSE,
            Code::System | Code::Damaged | Code::Unsure => libc::EIO,
            _ => libc::EINVAL,
        };
        Self { code, text: text.to_string(), errno }
    }

    /// Makes it this thread's latest, and gives its code.
    pub fn report(self, about: &str, is_quiet: bool) -> c_int {
        let text = format!("{about}: {}", self.text);
        if !is_quiet {
            say(&text);
        }
        CODE.set(self.code as c_int);
        let _ = TEXT
            .try_with(|it| it.replace(CString::new(text.replace('\0', "")).unwrap_or_default()));
        // SAFETY: the C library gives this thread's `errno`.
        unsafe { *libc::__errno_location() = self.errno };
        self.code as c_int
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::System { cause, .. } => {
                let errno = cause.raw_os_error().unwrap_or(libc::EIO);
                return Self { errno, ..Self::new(Code::System, error) };
            }
            Error::Foreign => Code::Foreign,
            Error::Newer(_) => Code::Newer,
            Error::Damaged(_) => Code::Damaged,
            Error::Busy => Code::Busy,
            Error::Kind(_) => Code::Kind,
            Error::AddressTaken(_) => Code::Address,
            Error::Layout { .. } | Error::Type(_) => Code::Layout,
            Error::Full(_) => Code::Full,
            Error::Unsure(_) => Code::Unsure,
            _ => Code::Invalid,
        };
        Self::new(code, error)
    }
}

/// Writes one line to standard error, whatever names it holds.
pub fn say(text: impl Display) {
    let line = format!("farlane: {}\n", text.to_string().replace(char::is_control, "?"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_error_code() -> c_int {
    CODE.get()
}

#[unsafe(no_mangle)]
extern "C" fn farlane_pool_error() -> *const c_char {
    TEXT.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
