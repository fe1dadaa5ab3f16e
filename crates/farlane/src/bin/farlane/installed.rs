//! Finds the libraries that come with the command.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// It is in the directory `given`; else beside this program, or where `scripts/install` puts it.
pub fn library(name: &str, given: Option<PathBuf>) -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find this program")?;
    let beside = program.parent().expect("it is a file");
    // The drop-in is kept apart, where it hides no other libzmq.
    let installed = if name.starts_with("libfarlane") { "../lib" } else { "../lib/farlane" };
    let places = given.map_or_else(|| vec![beside.into(), beside.join(installed)], |it| vec![it]);
    let found = places
        .iter()
        .filter(|place| place.join(name).is_file())
        .find_map(|it| it.canonicalize().ok());
    found.map(|directory| directory.join(name)).with_context(|| {
        let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
        format!(
            "farlane's {name} is not in {}. `cargo install` installs no libraries, so in farlane's \
             source run `scripts/install ~/.cargo`; or run `cargo build --release --workspace`, \
             and set FARLANE_LIBRARY_DIR to its target/release",
            places.join(" nor ")
        )
    })
}
