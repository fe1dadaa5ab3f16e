//! Clients and a server on a pretend network, with every fault that the service claims to survive.
//!
//! A seed gives a whole run. To repeat one: `FARLANE_SEED=17 cargo test -p farlane-lock simulation`.

mod client;
mod judge;
mod world;

use world::World;

/// A mistake that is made on purpose, to show that the judge would see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    /// The table takes every request for a shared one.
    IgnoresModes,
    /// It lets the latest waiter go first.
    JumpsTheLine,
    /// Its count slips back.
    RepeatsTokens,
    /// It keeps a lock that was released.
    DropsReleases,
    /// A restarted server waits for nobody.
    ForgetsSessions,
    /// The server's clock is far faster than is allowed for.
    RunsFast,
}

fn seeds() -> std::ops::Range<u64> {
    match std::env::var("FARLANE_SEED") {
        Ok(seed) => seed.parse().map(|seed| seed..seed + 1).unwrap(),
        _ if std::env::var("FARLANE_TEST_FULL").is_ok_and(|it| it == "1") => 0..100_000,
        _ => 0..3000,
    }
}

#[test]
fn no_fault_breaks_exclusion_order_tokens_or_progress() {
    let mut grants = 0;
    for seed in seeds() {
        grants += World::new(seed, None).run().unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
    assert!(grants > 20 * seeds().count(), "only {grants} grants");
}

#[test]
fn a_broken_table_is_caught() {
    for (flaw, complaint) in [
        (Flaw::IgnoresModes, "exclusion"),
        (Flaw::JumpsTheLine, "order"),
        (Flaw::RepeatsTokens, "token"),
        (Flaw::DropsReleases, "progress"),
        (Flaw::ForgetsSessions, "exclusion"),
        (Flaw::RunsFast, "exclusion"),
    ] {
        let is_caught =
            |seed| World::new(seed, Some(flaw)).run().is_err_and(|why| why.starts_with(complaint));
        assert!((0..300).any(is_caught), "{flaw:?} went unseen");
    }
}
