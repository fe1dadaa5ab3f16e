//! Lock managers that have no server: a lock is a word in an owner's memory, which clients change
//! with atomics. On the tcp lane the owner's processor does what a card would.

mod drtm;
mod dslr;
mod link;

use std::time::Duration;

use anyhow::Result;
pub use drtm::Drtm;
pub use dslr::Dslr;
use farlane::lock::Mode;
use farlane::{Domain, Events, Idle, Options, Poller, Rights};
use link::Link;
use serde::{Deserialize, Serialize};

use super::network::{HOST, Network};
use crate::child::Child;
use crate::output::Output;

/// What a client does to a lock's word. Each gives the word as it was.
#[derive(Clone, Copy)]
pub enum Verb {
    Read,
    Add(u64),
    Swap { expected: u64, new: u64 },
}

/// One claim on a lock, whose word starts as 0. It does no I/O.
pub trait Protocol: Sized {
    fn acquire(mode: Mode) -> (Self, Verb);

    fn release(&mut self) -> Verb;

    /// Takes the word that the last verb found, and gives the next with the pause before it. `None`
    /// ends the acquire or the release.
    fn hear(&mut self, word: u64) -> Option<(Duration, Verb)>;
}

#[derive(Serialize, Deserialize)]
struct Offer {
    address: String,
    descriptor: String,
}

pub struct Owner {
    _process: Child,
    offer: Offer,
}

impl Owner {
    pub fn start(network: &Network, words: usize) -> Result<Self> {
        let mut process = network.start(["bench", "switch", &format!("--own={words}")])?;
        Ok(Self { offer: process.next()?, _process: process })
    }

    pub fn connect<P: Protocol>(&self) -> Result<Link<P>> {
        let Offer { address, descriptor } = &self.offer;
        let address = address.parse::<farlane::Address>()?.with_option("lane=tcp")?;
        Link::connect(&address.to_string(), &descriptor.parse()?)
    }
}

/// The owner's process, which polls until it is killed.
pub fn own(words: usize, output: Output) -> Result<()> {
    let (domain, mut poller, mut events) = (Domain::new()?, Poller::new()?, Events::new());
    let region = domain.region(Rights::all()).prefault(true).allocate(words.saturating_mul(8))?;
    let (_, address) =
        poller.listen(&domain, &format!("far://{HOST}:0?insecure"), &Options::new())?;
    let offer = Offer { address: address.to_string(), descriptor: region.descriptor().to_string() };
    output.report(&offer, "")?;
    poller.set_idle(Idle::Poll);
    loop {
        poller.poll(&mut events, None)?;
        events.by_ref().for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    enum State<P> {
        Idle,
        Acquiring(Mode, P, Verb),
        Holding(Mode, P),
        Releasing(P, Verb),
    }

    fn apply(verb: Verb, word: &mut u64) -> u64 {
        let new = match verb {
            Verb::Add(addend) => word.wrapping_add(addend),
            Verb::Swap { expected, new } if expected == *word => new,
            _ => *word,
        };
        std::mem::replace(word, new)
    }

    /// Five clients take turns at random, for more grants than 16 bits can count.
    fn excludes_and_shares<P: Protocol>(percent_shared: u8) {
        let (mut random, mut word) = (fastrand::Rng::with_seed(1), 0);
        let mut clients = [(); 5].map(|()| State::<P>::Idle);
        let (mut grants, mut has_shared) = (0, false);
        for _ in 0..3_000_000 {
            let client = &mut clients[random.usize(..5)];
            *client = match std::mem::replace(client, State::Idle) {
                State::Idle => {
                    let is_shared = random.u8(..100) < percent_shared;
                    let mode = if is_shared { Mode::Shared } else { Mode::Exclusive };
                    let (claim, verb) = P::acquire(mode);
                    State::Acquiring(mode, claim, verb)
                }
                State::Acquiring(mode, mut claim, verb) => match claim.hear(apply(verb, &mut word))
                {
                    Some((_, verb)) => State::Acquiring(mode, claim, verb),
                    None => State::Holding(mode, claim),
                },
                State::Holding(_, mut claim) => {
                    grants += 1;
                    let verb = claim.release();
                    State::Releasing(claim, verb)
                }
                State::Releasing(mut claim, verb) => match claim.hear(apply(verb, &mut word)) {
                    Some((_, verb)) => State::Releasing(claim, verb),
                    None => State::Idle,
                },
            };
            let [readers, writers] = [Mode::Shared, Mode::Exclusive].map(|mode| {
                clients
                    .iter()
                    .filter(|it| matches!(it, State::Holding(held, _) if *held == mode))
                    .count()
            });
            assert!(writers == 0 || readers + writers == 1);
            has_shared |= readers > 1;
        }
        assert!(has_shared && grants > 200_000, "{grants}");
    }

    #[test]
    fn the_rivals_exclude_and_share() {
        for percent_shared in [20, 80] {
            excludes_and_shares::<Dslr>(percent_shared);
            excludes_and_shares::<Drtm>(percent_shared);
        }
    }
}
