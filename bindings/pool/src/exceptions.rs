//! Keeps the messages of C++'s exceptions out of pools: a handler may roll back, or close.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use crate::scope;

type Constructor = unsafe extern "C-unwind" fn(error: *mut c_void, message: *const c_void);

struct Paused;

impl Drop for Paused {
    fn drop(&mut self) {
        scope::resume();
    }
}

fn original(name: &CStr) -> Constructor {
    // SAFETY: the C++ library defines it so. If a plugin brought that, only its handle finds it.
    unsafe {
        let mut found = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        if found.is_null() {
            found = libc::dlsym(
                libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY),
                name.as_ptr(),
            );
        }
        std::mem::transmute::<*mut c_void, Option<Constructor>>(found).expect("C++ has its library")
    }
}

/// The other exceptions are made by way of these two classes.
macro_rules! constructors {
    ($($class:literal),+) => {$(
        constructors!(@ $class "EPKc");
        constructors!(@ $class "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
    )+};
    (@ $class:literal $argument:literal) => {
        const _: () = {
            #[unsafe(export_name = concat!($class, $argument))]
            unsafe extern "C-unwind" fn construct(error: *mut c_void, message: *const c_void) {
                static ORIGINAL: OnceLock<Constructor> = OnceLock::new();
                let name = CStr::from_bytes_until_nul(concat!($class, $argument, "\0").as_bytes());
                let (_paused, ()) = (Paused, scope::pause());
                // SAFETY: the arguments are passed on as they came.
                unsafe { ORIGINAL.get_or_init(|| original(name.unwrap_or_default()))(error, message) }
            }
        };
    };
}

constructors!("_ZNSt11logic_errorC1", "_ZNSt11logic_errorC2");
constructors!("_ZNSt13runtime_errorC1", "_ZNSt13runtime_errorC2");
