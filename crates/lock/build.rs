//! Compiles the switch's data plane, if that feature is on.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    if var_os("CARGO_FEATURE_SWITCH").is_none() {
        return;
    }
    if var_os("CARGO_CFG_TARGET_ENDIAN").is_some_and(|endian| endian != "little") {
        return println!("cargo::error=the feature `switch` needs a little-endian target");
    }
    let clang = var_os("CLANG").unwrap_or("clang".into());
    let object = PathBuf::from(var_os("OUT_DIR").expect("cargo sets it")).join("switch.o");
    // The maps and the functions are described to the kernel by the debug information.
    let flags = "-target bpfel -mcpu=v3 -O2 -g -Wall -c bpf/switch.c -o".split(' ');
    match Command::new(&clang).args(flags).arg(object).status() {
        Ok(status) => assert!(status.success(), "{clang:?} failed; it must be version 14 or later"),
        Err(error) => println!(
            "cargo::error=the feature `switch` needs clang 14 or later; install it, or name it in \
             CLANG ({clang:?}: {error})"
        ),
    }
}
