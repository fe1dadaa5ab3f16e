//! Names the library as the dynamic linker knows libzmq, and takes its constants from the header.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    // Threads keep buffers that only this code can free, so it is never unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libzmq.so.5,-z,nodelete");
    println!("cargo::rerun-if-changed=include/zmq.h");

    let header = fs::read_to_string("include/zmq.h")?;
    let constants = header.lines().filter_map(|line| {
        let mut words = line.strip_prefix("#define ZMQ_")?.split_whitespace();
        let (name, value) = (words.next()?, words.next()?);
        let is_number = value.starts_with(|first: char| first.is_ascii_digit() || first == '-');
        is_number.then(|| format!("pub const {name}: std::ffi::c_int = {value};\n"))
    });
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&out).join("constants.rs"), constants.collect::<String>())
}
