//! Builds the entry point against LLVM's headers. Nothing links LLVM: the clang that loads this has it.

use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_llvm)");
    println!("cargo::rerun-if-changed=src/plugin.cpp");
    println!("cargo::rerun-if-env-changed=LLVM_CONFIG");
    let config = std::env::var_os("LLVM_CONFIG").unwrap_or_else(|| "llvm-config-19".into());
    let asked = Command::new(config).arg("--includedir").output();
    let include = asked.map(|it| String::from_utf8_lossy(&it.stdout).trim().to_owned());
    let include = include.unwrap_or_else(|_| "/usr/lib/llvm-19/include".into());
    // While it is missing, this runs in every build.
    let header = Path::new(&include).join("llvm/Passes/PassPlugin.h");
    println!("cargo::rerun-if-changed={}", header.display());
    if !header.exists() {
        println!(
            "cargo::warning=LLVM 19 is missing, so `farlane cc` will not work; install llvm-19-dev and clang-19"
        );
        return;
    }
    println!("cargo::rustc-cfg=has_llvm");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flags(["-isystem", &include, "-fno-rtti", "-fno-exceptions"])
        .file("src/plugin.cpp")
        .compile("plugin");
}
