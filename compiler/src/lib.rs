//! The LLVM pass behind `farlane cc`. A pointer stored in a pool becomes a reference, and a
//! pointer that is used becomes an address.
//!
//! `rewrite` puts a call of one of `checks.ll` wherever a pointer meets memory or an integer,
//! unless one of `proofs` makes it needless. `tables` tells the library and the linker what the
//! file has. `ir` is all of LLVM that they use, and `plugin.cpp` is how clang gets here.

#![cfg(has_llvm)]

mod checks;
mod ir;
mod proofs;
mod rewrite;
mod tables;

use std::ffi::{c_char, c_void};

use llvm_sys::prelude::LLVMModuleRef;

use crate::checks::Checks;
use crate::ir::Module;
use crate::rewrite::Rewriter;

/// `llvm::PassPluginLibraryInfo`.
#[repr(C)]
struct Plugin {
    interface: u32,
    name: *const c_char,
    version: *const c_char,
    join: unsafe extern "C" fn(builder: *mut c_void),
}

#[unsafe(export_name = "llvmGetPassPluginInfo")]
extern "C" fn describe() -> Plugin {
    unsafe extern "C" {
        fn farlane_join(builder: *mut c_void);
    }
    let version = concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast();
    Plugin { interface: 1, name: c"farlane".as_ptr(), version, join: farlane_join }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farlane_instrument(module: LLVMModuleRef) {
    // SAFETY: clang lends the module for this call.
    let module = unsafe { Module::new(module) };
    // Its bitcode may have been through here already.
    if module.globals().any(|global| global.name() == tables::SYMBOLS.to_bytes()) {
        return;
    }
    let functions: Vec<_> = module.functions().filter(|it| !it.is_declaration()).collect();
    let symbols = tables::symbols(&module);
    let mut rewriter = Rewriter::new(&module, Checks::link(&module));
    let changed: Vec<_> = functions.iter().map(|&it| (it, rewriter.function(it))).collect();
    module.table(tables::SYMBOLS, &symbols);
    module.table(tables::COPIES, &tables::copies(&module, &changed));

    if std::env::var_os("FARLANE_CC_REPORT").is_some_and(|value| value == "1") {
        let (file, made, spared) = (module.source_name(), rewriter.made, rewriter.spared);
        eprintln!("farlane: {file}: {made} checks, and {spared} left out as needless");
    }
}
