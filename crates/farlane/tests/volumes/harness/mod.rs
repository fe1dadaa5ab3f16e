//! Runs each case in a process and a directory of its own.

mod disk;
mod network;
mod process;
mod raw;
mod rig;
mod tracer;

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

pub use disk::*;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
pub use network::*;
pub use process::*;
pub use raw::*;
pub use rig::*;
pub use tracer::*;

const CASE: &str = "FARLANE_TEST_CASE";
/// The exit status of a case that cannot run here. Its output is the reason.
const SKIPPED: i32 = 77;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

type Body = fn(Way);

/// A module's name and its cases.
pub type Group = (&'static str, &'static [(&'static str, Body)]);

/// Lists a module's cases as `CASES`. With `way`, each takes the way to run on.
macro_rules! cases {
    (way: $($case:ident),* $(,)?) => {
        pub const CASES: Group = (module_path!(), &[$((stringify!($case), $case)),*]);
    };
    ($($case:ident),* $(,)?) => {
        pub const CASES: Group = (module_path!(), &[$((stringify!($case), |_| $case())),*]);
    };
}

pub fn main(ways: &[Way], on_every_way: &[Group], once: &[Group]) -> ExitCode {
    let mut cases = Vec::new();
    let labelled = ways.iter().map(|&way| (format!("{way}::"), way, on_every_way));
    for (prefix, way, groups) in labelled.chain([(String::new(), Way::SHM, once)]) {
        for (module, bodies) in groups {
            let module = module.split_once("::").unwrap().1;
            cases
                .extend(bodies.iter().map(|it| (format!("{prefix}{module}::{}", it.0), it.1, way)));
        }
    }
    if let Ok(name) = std::env::var(CASE) {
        let &(_, body, way) = cases.iter().find(|case| case.0 == name).unwrap();
        // SAFETY: this only sets a timer, whose signal ends a case that hangs.
        unsafe { libc::alarm(patience().as_secs() as u32 * 4) };
        way.require();
        body(way);
        return ExitCode::SUCCESS;
    }
    let trial =
        |(name, ..): (String, _, _)| Trial::ignorable_test(name.clone(), move || run(&name));
    libtest_mimic::run(&Arguments::from_args(), cases.into_iter().map(trial).collect()).exit_code()
}

fn run(name: &str) -> Result<Completion, Failed> {
    let scratch = tempfile::Builder::new().prefix("farlane-test-").tempdir()?;
    let mut case = Command::new(std::env::current_exe()?);
    for (name, _) in std::env::vars_os().filter(|it| it.0.to_string_lossy().starts_with("FARLANE_"))
    {
        case.env_remove(name);
    }
    let output = case
        .env(CASE, name)
        .env("FARLANE_RUNTIME_DIR", scratch.path().join("run"))
        .env("FARLANE_AUTH", "none")
        .env("XDG_DATA_HOME", scratch.path().join("share"))
        .env("FI_UNIVERSE_SIZE", "16")
        .env("FI_MR_CACHE_MAX_COUNT", "0")
        .current_dir(scratch.path())
        .stdin(Stdio::null())
        .output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    match (output.status.code(), output.status.signal()) {
        (Some(0), _) => Ok(Completion::Completed),
        (Some(SKIPPED), _) => Ok(Completion::ignored_with(text.lines().next().unwrap_or_default())),
        (_, Some(libc::SIGALRM)) => Err(format!("it hung\n{text}").into()),
        _ => Err(format!("{}\n{text}", output.status).into()),
    }
}

/// Whether this is an emulated machine, which is many times slower and has little memory.
pub fn emulated() -> bool {
    std::env::var_os("IN_GUEST_DEVICE").is_some()
}

/// A wait that only a hang outlasts, however loaded the machine is.
pub fn patience() -> Duration {
    Duration::from_secs(if emulated() { 120 } else { 45 })
}

/// Ends the case as one that cannot run here.
pub fn skip(reason: impl std::fmt::Display) -> ! {
    println!("{reason}");
    std::process::exit(SKIPPED)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < patience(), "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn assert_says(text: impl std::fmt::Display, words: &str) {
    assert!(text.to_string().contains(words), "{text} does not say {words:?}");
}

/// The kind of error that a result must be.
#[track_caller]
pub fn kind<T>(result: farlane::store::Result<T>) -> farlane::store::ErrorKind {
    result.err().expect("it should have failed").kind()
}
