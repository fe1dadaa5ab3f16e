//! Turns repeated work into one figure.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The least time between readings of the clock, which takes a third of the shortest round trip.
const SAMPLE: Duration = Duration::from_micros(5);

/// The median time of `step` in microseconds. Steps shorter than a sample are timed in groups.
pub fn latency(time: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut timed = |count| {
        let start = Instant::now();
        (0..count).try_for_each(|_| step()).map(|()| start.elapsed())
    };
    let (start, mut count) = (Instant::now(), 1u32);
    while start.elapsed() < time / 10 {
        count *= if timed(count)? < SAMPLE { 2 } else { 1 };
    }
    let mut samples = vec![timed(count)?];
    while start.elapsed() < time {
        samples.push(timed(count)?);
    }
    Ok(median(samples).as_nanos() as f64 / f64::from(count) / 1e3)
}

/// The median time of `round` in seconds, after one to warm up. A round must wait for its work
/// to be finished.
pub fn seconds(time: Duration, mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    round()?;
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3 || start.elapsed() < time {
        let began = Instant::now();
        round()?;
        samples.push(began.elapsed());
    }
    Ok(median(samples).as_secs_f64())
}

/// How many times a second `step` runs, over the whole of `time` after a fifth of it to warm up.
pub fn rate(time: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    const GROUP: u32 = 128;
    let mut run = |time| {
        let (start, mut count) = (Instant::now(), 0.0);
        while count == 0.0 || start.elapsed() < time {
            (0..GROUP).try_for_each(|_| step())?;
            count += f64::from(GROUP);
        }
        Ok(count / start.elapsed().as_secs_f64())
    };
    run(time / 5).and_then(|_| run(time))
}

fn median(mut samples: Vec<Duration>) -> Duration {
    let middle = samples.len() / 2;
    *samples.select_nth_unstable(middle).1
}

/// The processor time of this process, all threads together.
pub fn processor_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// The memory of this process in KiB, with shared pages divided among their users.
pub fn memory() -> Result<f64> {
    kibibytes("self", "Pss:")
}

/// The processor time of another process.
pub fn processor_time_of(pid: u32) -> Result<Duration> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32))?;
    Ok(clock.now()?.into())
}

/// The memory of another process in KiB, with shared pages counted whole.
pub fn resident_memory_of(pid: u32) -> Result<f64> {
    kibibytes(pid, "Rss:")
}

fn kibibytes(process: impl std::fmt::Display, field: &str) -> Result<f64> {
    let rollup = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
    let line = rollup.lines().find_map(|line| line.strip_prefix(field));
    let line = line.with_context(|| format!("the kernel reports no {field}"))?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}
