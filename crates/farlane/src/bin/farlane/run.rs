//! `farlane run`: has the dynamic linker put farlane's `libzmq.so.5` before any other.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farlane::Lane;

use crate::{Misuse, guest};

const LIBRARY: &str = "libzmq.so";

#[derive(clap::Args)]
pub struct Flags {
    /// The directory that has farlane's libzmq.so [default: this program's, else ../lib/farlane]
    #[arg(long, env = "FARLANE_LIBRARY_DIR", value_name = "DIRECTORY")]
    library_dir: Option<PathBuf>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// It returns only if the command could not be started.
pub fn run(Flags { library_dir, command }: Flags, verbose: bool) -> Result<()> {
    let (library, lane) = (find(library_dir)?, asked_lane()?);
    let directory = library.parent().expect("it is a file").as_os_str();
    let has = |characters: &[char]| directory.to_string_lossy().contains(characters);
    ensure!(
        !has(&[':', ';', '$']),
        "the dynamic linker cannot take a path with any of : ; $ in it; move {} elsewhere",
        library.display()
    );
    // Its list of libraries is split at spaces too, and its list of directories is not.
    let preloaded = if has(&[' ']) { LIBRARY.as_ref() } else { library.as_os_str() };

    if lane == Some(Lane::Ofi) {
        // SAFETY: there is no other thread.
        unsafe { crate::tune_libfabric() };
    }
    let error = guest::command(&command)
        .envs([prepended("LD_PRELOAD", preloaded), prepended("LD_LIBRARY_PATH", directory)])
        .envs(verbose.then_some(("FARLANE_VERBOSE", "1")))
        .exec();
    guest::fail(&command, &error)
}

/// The program could only say that its first socket failed.
fn asked_lane() -> Result<Option<Lane>> {
    let asked = env::var_os("FARLANE_LANE").filter(|lane| !lane.is_empty());
    let lane = asked.map(|lane| lane.to_string_lossy().parse::<Lane>()).transpose();
    Ok(lane.map_err(|error| Misuse(format!("FARLANE_LANE: {error}")))?)
}

fn find(given: Option<PathBuf>) -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find this program")?;
    let beside = program.parent().expect("it is a file");
    let places =
        given.map_or_else(|| vec![beside.into(), beside.join("../lib/farlane")], |it| vec![it]);
    let found = places
        .iter()
        .filter(|place| place.join(LIBRARY).is_file())
        .find_map(|it| it.canonicalize().ok());
    found.map(|directory| directory.join(LIBRARY)).with_context(|| {
        let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
        format!(
            "farlane's {LIBRARY} is not in {}. `cargo install` installs no libraries, so in farlane's \
             source run `scripts/install ~/.cargo`; or run `cargo build \
             --release`, and set FARLANE_LIBRARY_DIR to its target/release",
            places.join(" nor ")
        )
    })
}

fn prepended(name: &'static str, first: &OsStr) -> (&'static str, OsString) {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty());
    (name, [first].into_iter().chain(rest.as_deref()).collect::<Vec<_>>().join(":".as_ref()))
}
