//! As much of LLVM's C interface as the pass uses.
//!
//! Every handle here comes from the one module that clang lends, and nothing that has one is deleted,
//! so each is valid for as long as the pass runs. A method that needs one kind of value asks first.

mod builder;
mod module;
mod types;
mod value;

pub use builder::Builder;
pub use module::Module;
pub use types::Type;
pub use value::Value;

/// Calls LLVM.
macro_rules! llvm {
    ($call:expr) => {
        // SAFETY: the handles are valid and of the right kinds, as the module's comment says.
        unsafe { $call }
    };
}

use llvm;

/// Bytes that LLVM gives by a pointer and a length.
fn bytes<L: Default + TryInto<usize>>(
    get: impl FnOnce(*mut L) -> *const std::ffi::c_char,
) -> Vec<u8> {
    let mut len = L::default();
    let start = get(&raw mut len);
    if start.is_null() {
        return Vec::new();
    }
    llvm!(std::slice::from_raw_parts(start.cast(), len.try_into().unwrap_or(0))).to_vec()
}
