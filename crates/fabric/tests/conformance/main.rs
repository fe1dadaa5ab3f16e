//! The conformance suite: the public API between real processes, on every lane.
//!
//! ```text
//! cargo test -p farlane-fabric --all-features --test conformance [FILTER]
//! ```
//!
//! A case is named `LANE::module::case`, or `module::case` if it chooses its own lanes. One that
//! cannot run here is reported as ignored, with the reason. `FARLANE_TEST_FULL=1` makes the
//! random kills run a thousand times.

#[macro_use]
mod harness;

mod addresses;
mod connections;
mod devices;
mod event_loop;
mod keys;
mod kills;
mod messages;
mod misbehaviour;
mod operations;
mod ordering;
mod regions;
mod revocation;
#[cfg(feature = "tokio")]
mod tasks;
mod tenants;
mod trust;
mod wiretaps;

use harness::{Group, TestLane};

const LANES: &[TestLane] = &[
    TestLane { label: "shm", variables: &[] },
    TestLane { label: "tcp", variables: &[] },
    TestLane { label: "tcp-tls", variables: &[("FARLANE_AUTH", "everyone")] },
    TestLane { label: "verbs", variables: &[] },
    TestLane {
        label: "ofi-tcp",
        variables: &[("FI_PROVIDER", "tcp"), ("FI_OFI_RXM_MSG_RX_SIZE", "128")],
    },
    TestLane { label: "ofi-shm", variables: &[("FI_PROVIDER", "shm")] },
    TestLane {
        label: "ofi-verbs",
        variables: &[
            ("FI_PROVIDER", "verbs"),
            ("FI_MR_CACHE_MAX_COUNT", "0"),
            ("FI_UNIVERSE_SIZE", "16"),
        ],
    },
];

const ON_EVERY_LANE: &[Group] = &[
    regions::CASES,
    keys::CASES,
    revocation::CASES,
    operations::CASES,
    ordering::CASES,
    messages::CASES,
    connections::CASES,
    event_loop::CASES,
    #[cfg(feature = "tokio")]
    tasks::CASES,
    kills::CASES,
    tenants::CASES,
];

const ONCE: &[Group] =
    &[addresses::CASES, trust::CASES, wiretaps::CASES, misbehaviour::CASES, devices::CASES];

fn main() -> std::process::ExitCode {
    harness::main(LANES, ON_EVERY_LANE, ONCE)
}
