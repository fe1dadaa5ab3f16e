//! Names the library for the dynamic linker.

fn main() {
    // Its threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfarlane.so,-z,nodelete");
}
