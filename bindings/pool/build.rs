//! Names the library for the dynamic linker.

fn main() {
    // It is the program's `malloc`, so it is never unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfarlane_pool.so,-z,nodelete");
}
