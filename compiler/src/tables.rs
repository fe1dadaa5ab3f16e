//! What a compiled file tells the library and the linker of itself.

use std::cell::LazyCell;
use std::ffi::CStr;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use crate::ir::{Module, Value};

pub const SYMBOLS: &CStr = c"farlane.symbols";
pub const COPIES: &CStr = c"farlane.copies";

/// `farlane cc` looks for this in what the linker says.
const MARK: &[u8] = b".instrumented_by_farlane";

/// A literal's name shows so much of it.
const SHOWN: usize = 40;

/// Lists by name all whose address a pool could come to hold.
pub fn symbols(module: &Module) -> Vec<Value> {
    let (source, digest) = (module.source_name(), LazyCell::new(|| xxh3_64(&module.bitcode())));
    let file = Path::new(&source).file_name().unwrap_or_default().to_string_lossy();
    let name_of = |global: Value| {
        let name = String::from_utf8_lossy(&global.name()).into_owned();
        match global.literal() {
            _ if !global.is_local() => name,
            Some(text) => {
                format!("\"{}\" {:x}", text[..text.len().min(SHOWN)].escape_ascii(), xxh3_64(&text))
            }
            // Such names are numbered, so they hold only while the file is built the same.
            None if name.contains("$_")
                || name.starts_with(['.', '_']) && !name.starts_with("_Z") =>
            {
                format!("{name} in {file} {:x}", *digest)
            }
            None => format!("{name} in {file}"),
        }
    };
    let listed = module.functions().chain(module.globals()).filter(|&it| may_be_pointed_at(it));
    let listed: Vec<_> = listed.map(|global| (global, name_of(global))).collect();
    let row = |(global, name): (Value, String)| {
        module.structure(&[
            global,
            module.word(module.size_of(global)),
            module.string(name.as_bytes()),
        ])
    };
    let end = module.structure(&[module.null(), module.word(0), module.null()]);
    listed.into_iter().map(row).chain([end]).collect()
}

fn may_be_pointed_at(global: Value) -> bool {
    let is_call = |user: Value| {
        user.callee() == global && user.operands().filter(|&it| it == global).count() == 1
    };
    // A file that takes the address of another's vtable may not know its size.
    let is_taken = !global.users().into_iter().all(is_call) || global.name().starts_with(b"_ZT");
    let is_unused = global.is_declaration() && global.users().is_empty();
    // The linker may drop its group for another file's.
    let may_be_dropped = global.is_local() && global.has_group();
    let is_special = global.name().starts_with(b"llvm.") || global.is_thread_local();
    is_taken && !(is_unused || may_be_dropped || is_special)
}

/// The linker keeps one copy of each template and inline function. Each copy here gets a second
/// name, which is dropped with it; so if a copy with no checks wins, the link fails.
pub fn copies(module: &Module, functions: &[(Value, bool)]) -> Vec<Value> {
    let mut needed = vec![module.null()];
    for &(function, has_checks) in
        functions.iter().filter(|it| it.0.has_group() && !it.0.is_local())
    {
        let alias = module.alias(function, &[&function.name(), MARK].concat());
        needed.extend(has_checks.then_some(alias));
    }
    needed
}
