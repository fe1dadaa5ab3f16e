//! Runs each case in a process of its own, with a private runtime directory and a watchdog.
//!
//! The one executable plays three parts, told apart by its environment: the runner, a case,
//! and a role that the case has declared.

mod authority;
mod data;
mod isolation;
mod process;
mod pump;
mod test;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

pub use authority::Authority;
pub use data::*;
use farlane_fabric::{Domain, Error};
pub use isolation::*;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
pub use process::{Peer, Role, Side};
pub use pump::Pump;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
pub use test::*;

const CASE: &str = "FARLANE_TEST_CASE";
const ROLE: &str = "FARLANE_TEST_ROLE";
/// The exit status of a case that cannot run here. Its output is the reason.
const SKIPPED: i32 = 77;

/// A lane that the suite runs on, and the environment that picks its provider.
pub struct TestLane {
    /// The lane's name, and then perhaps a dash and more.
    pub label: &'static str,
    pub variables: &'static [(&'static str, &'static str)],
}

impl TestLane {
    fn name(&self) -> &'static str {
        self.label.split('-').next().unwrap()
    }

    /// With a credential, a case and its peers are in two networks.
    fn is_apart(&self) -> bool {
        self.variables.iter().any(|&(name, _)| name == "FARLANE_AUTH")
    }
}

type Body = fn(&Test);

/// The cases of one module.
pub struct Group {
    pub module: &'static str,
    pub cases: &'static [(&'static str, Body)],
}

/// Lists a module's cases as `CASES`.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: $crate::harness::Group = $crate::harness::Group {
            module: module_path!(),
            cases: &[$((stringify!($case), $case)),*],
        };
    };
}

/// Asserts that a result is an error of this pattern, and gives the error's text.
macro_rules! refused {
    ($result:expr, $pattern:pat) => {
        match $result.map(drop).map_err(farlane_fabric::Error::from) {
            Err(error @ $pattern) => error.to_string(),
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}

struct Case {
    name: String,
    lane: Option<&'static TestLane>,
    body: Body,
}

pub fn main(lanes: &'static [TestLane], on_every_lane: &[Group], once: &[Group]) -> ExitCode {
    let mut cases = Vec::new();
    for (lane, groups) in lanes.iter().map(|it| (Some(it), on_every_lane)).chain([(None, once)]) {
        let prefix = lane.map(|lane| format!("{}::", lane.label)).unwrap_or_default();
        for group in groups {
            let (_, module) = group.module.split_once("::").unwrap();
            for &(name, body) in group.cases {
                cases.push(Case { name: format!("{prefix}{module}::{name}"), lane, body });
            }
        }
    }
    if let Ok(name) = std::env::var(CASE) {
        let case = cases.iter().find(|case| case.name == name).unwrap();
        // A panic on the library's own threads must fail the case too.
        std::panic::set_hook(Box::new(|panic| {
            let part = if std::env::var_os(ROLE).is_some() { "a peer" } else { "the case" };
            eprintln!("{part} {panic}");
            std::process::exit(101);
        }));
        if case.lane.is_some_and(TestLane::is_apart) && std::env::var_os(ROLE).is_none() {
            enter_two_networks();
            Authority::new("everyone");
        }
        if case.lane.is_some()
            && std::env::var_os(ROLE).is_none()
            && let Err(error @ Error::NoLane { .. }) =
                Domain::new().unwrap().listen("far://127.0.0.1:0")
        {
            skip(error);
        }
        (case.body)(&Test::new(case.lane.map(TestLane::name)));
        return ExitCode::SUCCESS;
    }
    let trials =
        cases.into_iter().map(|it| Trial::ignorable_test(it.name.clone(), move || run(&it)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn run(case: &Case) -> Result<Completion, Failed> {
    let scratch = tempfile::Builder::new().prefix("farlane-test-").tempdir()?;
    // Some cases have peers of other users, who must get through to the runtime directory.
    fs::set_permissions(scratch.path(), fs::Permissions::from_mode(0o711))?;
    let log_path = scratch.path().join("log");
    let log = File::create(&log_path)?;
    let mut child = process::this_executable()
        .env(CASE, &case.name)
        .env("FARLANE_RUNTIME_DIR", scratch.path().join("run"))
        .env("FARLANE_LANE", case.lane.map_or("", TestLane::name))
        .env("FARLANE_AUTH", "none")
        .envs(case.lane.iter().flat_map(|lane| lane.variables.iter().copied()))
        .env_remove("FARLANE_ALLOW")
        .current_dir(scratch.path())
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;

    let (pid, limit) = (
        Pid::from_child(&child),
        Duration::from_secs(if full() {
            1800
        } else if emulated() {
            300
        } else {
            90
        }),
    );
    let ended = ends_within(pid, limit);
    // The case is not reaped yet, so the id of its group cannot have become another's.
    let _ = rustix::process::kill_process_group(pid, Signal::KILL);
    let status = child.wait()?;
    let output = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
    match status.code() {
        _ if !ended => Err(format!("it hung for {limit:?}\n{output}").into()),
        Some(0) => Ok(Completion::Completed),
        Some(SKIPPED) => Ok(Completion::ignored_with(output.lines().next().unwrap_or_default())),
        _ => Err(format!("{status}\n{output}").into()),
    }
}

fn ends_within(pid: Pid, limit: Duration) -> bool {
    let start = Instant::now();
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while start.elapsed() < limit {
        if let Ok(Some(_)) = rustix::process::waitid(WaitId::Pid(pid), peek) {
            return true;
        }
        sleep_ms(5);
    }
    false
}

/// Whether to run the long versions.
pub fn full() -> bool {
    std::env::var_os("FARLANE_TEST_FULL").is_some_and(|value| value == "1")
}

/// Whether this is an emulated machine, which is many times slower and has little memory.
pub fn emulated() -> bool {
    std::env::var_os("IN_GUEST_DEVICE").is_some()
}

/// Ends the case as one that cannot run here.
pub fn skip(reason: impl std::fmt::Display) -> ! {
    println!("{reason}");
    std::process::exit(SKIPPED)
}
