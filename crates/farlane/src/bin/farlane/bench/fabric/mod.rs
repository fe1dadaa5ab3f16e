//! `farlane bench fabric`: a leader measures, and a follower plays the other end.

mod crowd;
mod end;
mod follower;
mod leader;
mod messages;
mod transfers;

use anyhow::{Result, ensure};
use farlane::{Address, Error, Lane};
use leader::Leader;

use super::{Figure, Plan, pin, two_cpus};
use crate::child::Child;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Flags {
    /// The address of a `farlane bench fabric --serve` [default: start one here]
    #[arg(conflicts_with = "serve")]
    address: Option<Address>,
    #[command(flatten)]
    plan: Plan,
    /// Measure this lane only
    #[arg(long, env = "FARLANE_LANE")]
    lane: Option<Lane>,
    /// Be the other end at this address, until interrupted
    #[arg(long, value_name = "ADDRESS")]
    serve: Option<Address>,
    /// The processor to run on [default: the first for measuring, the second for serving]
    #[arg(long)]
    cpu: Option<usize>,
    /// Be one process of a crowd
    #[arg(long, hide = true)]
    crowd: Option<crowd::Role>,
}

/// Measures some figures together, and gives them in the order of their names.
type Trial = fn(&mut Leader) -> Result<Vec<f64>>;

/// Their names and units.
type Figures = &'static [(&'static str, &'static str)];

const MAIN_TRIALS: usize = 5;
const TRIALS: &[(Figures, Trial)] = &[
    (&[("write_latency_8", "us")], transfers::write_latency),
    (&[("read_latency_8", "us"), ("atomic_latency_8", "us")], transfers::read_and_atomic_latency),
    (&[("message_latency_8", "us")], messages::latency),
    (&[("message_rate_8", "op/s")], messages::rate),
    (&[("write_bandwidth_1m", "GB/s"), ("read_bandwidth_1m", "GB/s")], transfers::allocated),
    (
        &[("brought_write_bandwidth", "GB/s"), ("brought_read_bandwidth", "GB/s")],
        transfers::brought,
    ),
    (&[("message_bandwidth_1m", "GB/s")], messages::bandwidth),
    (&[("consumed_message_bandwidth", "GB/s")], messages::consumed_bandwidth),
    (
        &[
            ("write_bandwidth_512m", "GB/s"),
            ("read_bandwidth_512m", "GB/s"),
            ("scattered_write_bandwidth_32k", "GB/s"),
            ("scattered_read_bandwidth_32k", "GB/s"),
        ],
        transfers::scattered,
    ),
    (&[("idle_cpu", "%")], messages::idle_cpu),
    (
        &[("latency_beside_1000_idle", "us"), ("idle_connection_memory", "KiB")],
        messages::beside_idle,
    ),
];

pub fn run(flags: Flags, output: Output) -> Result<()> {
    let (cpus, plan) = (two_cpus()?, &flags.plan);
    if let Some(role) = flags.crowd {
        return crowd::play(role, flags.address, plan.time, output);
    }
    crate::raise_descriptor_limit();
    if let Some(address) = &flags.serve {
        pin(&[flags.cpu.unwrap_or(cpus[1])])?;
        return follower::serve(address, output);
    }

    let mut follower = None;
    let address = match &flags.address {
        Some(address) => address.clone(),
        None => {
            let lane = flags.lane.map(|lane| format!("?lane={lane}")).unwrap_or_default();
            let serve = format!("--serve=far://127.0.0.1:0/{lane}");
            follower
                .insert(Child::start(["bench", "fabric", &serve])?)
                .next::<follower::Serving>()?
                .address
                .parse()?
        }
    };
    pin(&[flags.cpu.unwrap_or(cpus[0])])?;
    let lanes = match (flags.lane, &follower) {
        (None, Some(_)) => Lane::ALL.iter().copied().map(Some).collect(),
        (lane, _) => vec![lane],
    };
    let mut measured = 0;
    for &lane in
        lanes.iter().filter(|lane| lane.is_none_or(|lane| trials(lane, plan).next().is_some()))
    {
        let address = lane.map_or(Ok(address.clone()), |lane| {
            address.clone().with_option(&format!("lane={lane}"))
        })?;
        match Leader::connect(&address, plan.time) {
            Err(error)
                if lanes.len() > 1
                    && matches!(error.downcast_ref(), Some(Error::NoLane { .. })) => {}
            leader => measured += measure(&mut leader?, plan, output)?,
        }
    }
    if follower.is_some() && lanes.contains(&Some(Lane::Shm)) && plan.wants(crowd::NAME) {
        pin(&cpus)?;
        crowd::measure(plan.time)?.report(output)?;
        measured += 1;
    }
    ensure!(measured > 0, Plan::matches_nothing());
    Ok(())
}

/// The trials to run on a lane, with the names of their figures.
fn trials(
    lane: Lane,
    plan: &Plan,
) -> impl Iterator<Item = (Vec<String>, &'static (Figures, Trial))> {
    // A device's lane gets the main figures, and others only on request: they pin a gibibyte, or
    // open a thousand endpoints.
    let count = match lane {
        Lane::Shm | Lane::Tcp => TRIALS.len(),
        _ if plan.only.is_empty() => MAIN_TRIALS,
        Lane::Verbs => TRIALS.len(),
        _ => TRIALS.len() - 1,
    };
    let named = move |trial: &'static (Figures, Trial)| {
        (trial.0.iter().map(|(name, _)| format!("fabric.{lane}.{name}")).collect::<Vec<_>>(), trial)
    };
    TRIALS[..count].iter().map(named).filter(|(names, _)| names.iter().any(|name| plan.wants(name)))
}

/// Says how many figures it reported.
fn measure(leader: &mut Leader, plan: &Plan, output: Output) -> Result<usize> {
    let mut count = 0;
    for (names, (figures, trial)) in trials(leader.control.lane(), plan) {
        let values = anyhow::Context::context(trial(leader), names[0].clone())?;
        for ((name, (_, unit)), value) in names.into_iter().zip(*figures).zip(values) {
            if plan.wants(&name) {
                Figure { name, value, unit: (*unit).into() }.report(output)?;
                count += 1;
            }
        }
    }
    Ok(count)
}
