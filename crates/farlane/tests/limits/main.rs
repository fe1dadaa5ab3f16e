//! The limits of `docs/limits.md` from both sides, and what ten times the work costs.
//!
//! ```text
//! cargo test -p farlane --test limits [FILTER]
//! ```
//!
//! Each case has a process of its own, under a cap on memory and on time.

mod credentials;
mod fabric;
mod locks;
mod pools;
mod sockets;
mod volumes;

use std::fmt::Display;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A wait that only a hang outlasts.
const PATIENCE: Duration = Duration::from_secs(120);

/// Many times what any case takes, and far less than one whose cost grew with the square of its size.
const MOST_SECONDS: u64 = 120;
const MOST_MIB: u64 = 1024;

/// A vast case may take so many times both.
const VASTNESS: u64 = 12;

/// Has the name of the case that this process is to run, and its size.
const CASE: &str = "FARLANE_TEST_CASE";

#[derive(Clone, Copy)]
enum Case {
    /// What is at a limit works, and one more is refused.
    Edge(fn()),
    /// The same, of one that takes gigabytes to reach. It runs with `--include-ignored`.
    Vast(fn()),
    /// It is run at this size, and at a tenth of it.
    Growth(usize, fn(usize)),
}

/// Checks that something is refused, in words that give the limit.
#[track_caller]
fn refused<T>(result: Result<T, impl Display>, limit: impl Display) {
    let Err(error) = result else { panic!("more than {limit} was allowed") };
    assert!(error.to_string().contains(&limit.to_string()), "{error} does not name {limit}");
}

/// Bytes that take next to no memory, and differ from one mebibyte to the next.
fn sparse(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes.iter_mut().rev().step_by(1 << 20).zip((1..=251).cycle()).for_each(|(to, it)| *to = it);
    bytes
}

fn cases() -> Vec<(String, Case)> {
    let groups = [
        ("credentials", credentials::CASES),
        ("fabric", fabric::CASES),
        ("locks", locks::CASES),
        ("pools", pools::CASES),
        ("sockets", sockets::CASES),
        ("volumes", volumes::CASES),
    ];
    let named = |(group, cases): (&'static str, &'static [(&str, Case)])| {
        cases.iter().map(move |&(name, case)| (format!("{group}::{name}"), case))
    };
    groups.into_iter().flat_map(named).collect()
}

fn peak_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse().unwrap()
}

/// Runs a case here, and prints the microseconds and the KiB that it took.
fn play(case: Case, size: usize) {
    let times = if matches!(case, Case::Vast(_)) { VASTNESS } else { 1 };
    let (seconds, files) = (Some(MOST_SECONDS * times), getrlimit(Resource::Nofile).maximum);
    setrlimit(Resource::Cpu, Rlimit { current: seconds, maximum: seconds }).unwrap();
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
    // No limit of the kernel's tells memory that is used from addresses that are set aside.
    let (most, deadline) = (MOST_MIB * times, Instant::now() + PATIENCE * 3 * times as u32);
    std::thread::spawn(move || {
        while peak_kib() <= most << 10 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
        }
        eprintln!("it hung, or took over {most} MiB: it has had {}", peak_kib() >> 10);
        std::process::exit(1);
    });
    let before = peak_kib();
    match case {
        Case::Edge(run) | Case::Vast(run) => run(),
        Case::Growth(_, run) => run(size),
    }
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    println!("{} {}", Duration::try_from(time).unwrap().as_micros(), peak_kib() - before);
}

/// What a case takes in a process of its own: seconds, and MiB.
fn cost_of(name: &str, size: usize) -> Result<(f64, f64), Failed> {
    let place = tempfile::tempdir()?;
    let output = Command::new(std::env::current_exe()?)
        .current_dir(&place)
        .env(CASE, format!("{name} {size}"))
        .env("FARLANE_RUNTIME_DIR", place.path())
        .env("FARLANE_AUTH", "none")
        .env_remove("FARLANE_LANE")
        .output()?;
    if !output.status.success() {
        return Err(
            format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr)).into()
        );
    }
    let printed = String::from_utf8(output.stdout)?;
    let (micros, kib) = printed.trim().split_once(' ').ok_or("it printed no cost")?;
    Ok((micros.parse::<f64>()? / 1e6, kib.parse::<f64>()? / 1024.0))
}

fn judge(name: &str, case: Case) -> Result<(), Failed> {
    let Case::Growth(size, _) = case else {
        return cost_of(name, 0)
            .map(|(time, mib)| println!("{name} takes {time:.2} s and {mib:.0} MiB"));
    };
    let (small, large) = (cost_of(name, size / 10)?, cost_of(name, size)?);
    let [times, memory] = [large.0 / small.0, large.1 / small.1.max(1.0)];
    println!(
        "{name}: {size} take {:.2} s and {:.0} MiB, which is {times:.1} and {memory:.1} times a tenth's",
        large.0, large.1
    );
    // A table that doubles may be twice as large as it need be.
    if memory > 20.0 { Err("its memory grows faster than its work".into()) } else { Ok(()) }
}

fn main() -> ExitCode {
    if let Ok(part) = std::env::var(CASE) {
        let (name, size) = part.split_once(' ').unwrap();
        play(cases().into_iter().find(|it| it.0 == name).unwrap().1, size.parse().unwrap());
        return ExitCode::SUCCESS;
    }
    let trial = |(name, case): (String, Case)| {
        Trial::test(name.clone(), move || judge(&name, case))
            .with_ignored_flag(matches!(case, Case::Vast(_)))
    };
    libtest_mimic::run(&Arguments::from_args(), cases().into_iter().map(trial).collect())
        .exit_code()
}
