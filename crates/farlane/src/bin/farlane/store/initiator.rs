//! `farlane store initiator`: its flags, its threads and its report.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farlane::Address;
use farlane::store::limits::{MAX_DEPTH, MAX_TRANSFER, SECTOR};
use farlane::store::{ErrorKind, Medium, Memory, Node, Options, Queue};
use serde_json::json;

use super::workload::{Share, Strategy, Tally, Workload};
use super::{CHANNEL, Common, Device, SHARED};
use crate::output::{Output, bandwidth, quoted};
use crate::{Misuse, flags};

/// How long a target or a bridge may stay away, unless `--control-timeout` allows more.
const RECONNECT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    common: Common,
    /// What to run [default: the throughput test of --operation]
    #[arg(long, value_name = "STRATEGY")]
    execution_strategy: Option<Strategy>,
    /// What the throughput test does [default: read]
    #[arg(long, value_parser = ["read", "write"])]
    operation: Option<String>,
    /// How many operations to run in all [default: 1000000, or one validity pass]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    run_limit_operation_count: Option<u64>,
    /// How many requests each thread keeps in flight
    #[arg(long, value_name = "N", visible_alias = "transaction-count", default_value = "64")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_DEPTH as i64))]
    per_cpu_buffer_count: u32,
    /// The size of each request
    #[arg(long, value_name = "SIZE", visible_alias = "block-size", default_value = "4096", value_parser = buffer_size)]
    buffer_size: u64,
    /// How many blocks to use in all [default: one for each buffer, or all of a named volume]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    block_count: Option<u32>,
    /// Read each write back, and compare it
    #[arg(long)]
    validate_writes: bool,
    /// Send requests once this many are ready [default: half the buffers]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// What the read-only validity test should find [default: zeros]
    #[arg(long, value_name = "FILE")]
    storage_plain_content: Option<PathBuf>,
    /// The local name of the bridge
    #[arg(long, value_name = "NAME", default_value = CHANNEL)]
    command_channel_name: String,
    /// How long to wait for it, in seconds
    #[arg(long, value_name = "TIME", default_value = "10", value_parser = flags::time)]
    control_timeout: Duration,
    /// Go straight to this target, with no bridge
    #[arg(long, value_name = "ADDRESS", value_parser = flags::node)]
    storage_server: Option<Address>,
    /// Use this volume of the target's, whose data a test that writes destroys
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
}

fn buffer_size(text: &str) -> Result<u64, String> {
    let is_fit =
        |size: &u64| (1..=MAX_TRANSFER as u64).contains(size) && size.is_multiple_of(SECTOR);
    Some(flags::size(text)?)
        .filter(is_fit)
        .ok_or(format!("use a multiple of {SECTOR}, up to {MAX_TRANSFER}"))
}

impl Flags {
    fn strategy(&self) -> Result<Strategy, Misuse> {
        let by_operation = self.operation.as_ref().map(|it| match it.as_str() {
            "write" => Strategy::WriteThroughputTest,
            _ => Strategy::ReadThroughputTest,
        });
        match (self.execution_strategy, by_operation) {
            (Some(one), Some(other)) if one != other => Err(Misuse(
                "--operation and --execution-strategy disagree; give one of them".into(),
            )),
            (one, other) => Ok(one.or(other).unwrap_or(Strategy::ReadThroughputTest)),
        }
    }

    fn address(&self) -> Result<Address> {
        let Some(target) = &self.storage_server else {
            return Ok(Address::default()
                .with_via(&self.command_channel_name)?
                .with_option("lane=shm")?);
        };
        let device = self.common.device.as_deref().map(Device::find).transpose()?;
        self.common.tune(target.clone(), device.as_ref())
    }

    /// Opens a queue for each thread, and says which blocks are that thread's.
    fn open(&self, threads: u64) -> Result<Vec<(Queue, std::ops::Range<u64>)>> {
        let (address, size) = (self.address()?, self.buffer_size);
        let options = Options::new()
            .timeout(self.control_timeout)
            .reconnect_timeout(self.control_timeout.max(RECONNECT));
        let named = self.volume.as_deref().or(Some(address.name()).filter(|it| !it.is_empty()));
        let start = std::time::Instant::now();
        let shared = loop {
            match Node::connect(&address.to_string(), &options)?.describe(named.unwrap_or(SHARED)) {
                Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => break None,
                // The bridge is there, and a target is not.
                Err(error)
                    if error.kind() == ErrorKind::Unreachable
                        && start.elapsed() < self.control_timeout =>
                {
                    std::thread::sleep(Duration::from_millis(50));
                }
                described => break Some(described?),
            }
        };
        let buffers = u64::from(self.per_cpu_buffer_count);
        let whole = shared.as_ref().map(|volume| volume.size / size);
        let blocks = self.block_count.map(u64::from).or(whole).unwrap_or(buffers * threads);
        ensure!(
            blocks >= threads,
            "there are {blocks} blocks of {size} bytes, and each of {threads} threads needs one"
        );
        ensure!(
            whole.is_none_or(|whole| blocks <= whole),
            "the volume has fewer than {blocks} blocks of {size} bytes"
        );
        let open = |thread| {
            let (own, memory) = (
                blocks * thread / threads..blocks * (thread + 1) / threads,
                Memory::new((buffers * size) as usize)?,
            );
            let address =
                address.clone().with_name(shared.as_ref().map_or("", |it| &it.name))?.to_string();
            Ok(match shared {
                Some(_) => (Queue::open(&address, &memory, &options)?, own),
                None => {
                    let count = own.end - own.start;
                    (
                        Queue::draft(&address, count * size, Medium::Memory, &memory, &options)?,
                        0..count,
                    )
                }
            })
        };
        (0..threads).map(open).collect()
    }
}

pub fn run(flags: Flags) -> Result<()> {
    let (output, strategy) = (flags.common.begin(), flags.strategy()?);
    let content = flags.storage_plain_content.as_ref().map(|path| {
        File::open(path).with_context(|| format!("cannot open {}", quoted(path.display())))
    });
    let content = content.transpose()?;
    let cpus: Vec<_> = match &flags.common.cpu[..] {
        [] => vec![None],
        cpus => cpus.iter().copied().map(Some).collect(),
    };
    let (threads, depth) = (cpus.len() as u64, flags.per_cpu_buffer_count as usize);
    let queues = flags.open(threads)?;
    let lane = queues[0].0.connection().lane;
    let stop = crate::stop_flag()?;
    let workload = Workload {
        strategy,
        size: flags.buffer_size as usize,
        depth,
        batch: flags.batch_size.filter(|&it| it > 0).unwrap_or(depth.div_ceil(2)),
        validate_writes: flags.validate_writes,
        content: content.as_ref(),
        stop: &stop,
    };
    let limit =
        flags.run_limit_operation_count.unwrap_or(if strategy.validates() { 0 } else { 1_000_000 });

    let tallies = std::thread::scope(|scope| {
        let start = |(((queue, blocks), &cpu), thread): ((_, &Option<usize>), u64)| {
            let operations = limit / threads + u64::from(thread < limit % threads);
            let (workload, stop) = (&workload, &*stop);
            scope.spawn(move || {
                let pinned = cpu.map_or(Ok(()), |cpu| crate::bench::pin(&[cpu]));
                pinned
                    .and_then(|()| workload.run(Share { queue, blocks, operations }))
                    .inspect_err(|_| halt(stop))
            })
        };
        let running: Vec<_> = queues.into_iter().zip(&cpus).zip(0..).map(start).collect();
        running
            .into_iter()
            .map(|it| it.join().expect("a thread does not panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    report(&workload, lane, &tallies, output)?;
    for (thread, (tally, cpu)) in tallies.iter().zip(cpus).enumerate() {
        super::report_thread(thread, cpu, tally.polls, output)?;
    }
    ensure!(!strategy.validates() || !stop.load(Ordering::Relaxed), "the test was interrupted");
    Ok(())
}

fn halt(stop: &AtomicBool) {
    stop.store(true, Ordering::Relaxed);
}

fn report(
    workload: &Workload,
    lane: farlane::Lane,
    tallies: &[Tally],
    output: Output,
) -> Result<()> {
    let mut latencies = tallies[0].latencies.clone();
    tallies[1..].iter().try_for_each(|tally| latencies.add(&tally.latencies))?;
    let (operations, time) =
        (latencies.len(), tallies.iter().map(|it| it.time).max().unwrap_or_default());
    let verified: u64 = tallies.iter().map(|it| it.verified).sum();
    let (seconds, bandwidth) =
        (time.as_secs_f64(), bandwidth(operations * workload.size as u64, time));
    let (rate, mean) = (operations as f64 / seconds.max(1e-9), latencies.mean() / 1e3);
    let [min, p50, p90, p99, p999, max] =
        [0.0, 0.5, 0.9, 0.99, 0.999, 1.0].map(|it| latencies.value_at_quantile(it) as f64 / 1e3);
    let strategy = workload.strategy;
    let record = json!({
        "strategy": strategy.to_string(), "lane": lane.name(), "operations": operations,
        "verified": verified, "seconds": seconds, "rate": rate, "bandwidth": bandwidth,
        "latency_us": { "min": min, "mean": mean, "p50": p50, "p90": p90, "p99": p99, "p999": p999, "max": max },
    });
    let text = format_args!(
        "{strategy} over {lane}: {operations} operations in {seconds:.3} s, {verified} blocks verified\n\
         rate       {rate:.0} op/s\n\
         bandwidth  {bandwidth:.3} GB/s\n\
         latency    min {min:.1}, mean {mean:.1}, p50 {p50:.1}, p90 {p90:.1}, p99 {p99:.1}, p99.9 {p999:.1}, max {max:.1} us"
    );
    Ok(output.report(&record, text)?)
}
