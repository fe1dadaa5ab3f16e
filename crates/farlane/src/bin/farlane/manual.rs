//! `farlane completions` and `farlane manual`, which are made from the flags themselves.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::output::quoted;
use crate::{Flags, store};

pub fn completions(shell: Shell) -> Result<()> {
    // The generator panics if its reader goes away.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Flags::command(), "farlane", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// One for each command and subcommand.
pub fn pages(directory: &Path) -> Result<()> {
    let store = store::Flags::command().display_name("farlane-store");
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Flags::command(), directory))
        .and_then(|()| clap_mangen::generate_to(store, directory))
        .with_context(|| format!("cannot write the pages to {}", quoted(directory.display())))
}
