//! Terminals that share one connection to the owner, and run a protocol over it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farlane::{
    ConnectionId, Descriptor, Domain, Event, Events, Import, Op, Options, Poller, Region, Rights,
};

use super::{Protocol, Verb};
use crate::bench::switch::terminals::{Manager, Step};
use crate::bench::switch::tpcc::TERMINALS;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Link<P> {
    poller: Poller,
    events: Events,
    connection: ConnectionId,
    words: Import,
    /// A word for each terminal to read into.
    landing: Region,
    /// Each with its next verb, and when that is due if not at once.
    unsent: Vec<(Claim<P>, Verb, Option<Instant>)>,
    /// In the order posted, which is that of the completions.
    posted: VecDeque<Claim<P>>,
    /// By terminal.
    held: [Vec<Claim<P>>; TERMINALS],
}

struct Claim<P> {
    protocol: P,
    address: u64,
    terminal: usize,
    was_granted: bool,
}

impl<P> Link<P> {
    pub fn connect(address: &str, words: &Descriptor) -> Result<Self> {
        let (domain, mut poller, mut events) = (Domain::new()?, Poller::new()?, Events::new());
        let connection = poller.connect(&domain, address, &Options::new().timeout(PATIENCE))?;
        let words = loop {
            match events.next() {
                Some(Event::Connected { .. }) => poller.post(connection, 0, Op::import(words))?,
                Some(Event::Completed(it)) => break it.result?.into_import(),
                Some(Event::Closed { reason, .. }) => return Err(reason.into()),
                _ => poller.poll(&mut events, None)?,
            }
        };
        Ok(Self {
            poller,
            events,
            connection,
            words: words.expect("an import gives one"),
            landing: domain.allocate(TERMINALS * 8, Rights::LOCAL_WRITE)?,
            unsent: Vec::new(),
            posted: VecDeque::new(),
            held: Default::default(),
        })
    }
}

impl<P: Protocol> Manager for Link<P> {
    fn collect(&mut self, granted: &mut Vec<usize>) -> Result<()> {
        self.poller.poll(&mut self.events, Some(Duration::ZERO))?;
        for event in &mut self.events {
            let outcome = match event {
                Event::Completed(completion) => completion.result?,
                Event::Closed { reason, .. } => return Err(reason.into()),
                _ => continue,
            };
            let mut claim = self.posted.pop_front().context("an operation completed twice")?;
            let word = match outcome.value() {
                Some(word) => word,
                None => self.landing.word(claim.terminal * 8)?.load(),
            };
            match claim.protocol.hear(word) {
                Some((pause, verb)) => {
                    let due = (!pause.is_zero()).then(|| Instant::now() + pause);
                    self.unsent.push((claim, verb, due));
                }
                None if claim.was_granted => {}
                None => {
                    granted.push(claim.terminal);
                    self.held[claim.terminal].push(Claim { was_granted: true, ..claim });
                }
            }
        }
        Ok(())
    }

    fn submit(&mut self, steps: impl Iterator<Item = Step>) -> Result<()> {
        for Step { terminal, commits, next } in steps {
            if commits {
                // Releases go first, so that the retries and reads beside them find the locks free.
                let releases = self.held[terminal].drain(..).map(|mut claim| {
                    let verb = claim.protocol.release();
                    (claim, verb, None)
                });
                self.unsent.splice(..0, releases);
            }
            let ((protocol, verb), address) = (P::acquire(next.mode), next.id as u64 * 8);
            self.unsent.push((
                Claim { protocol, address, terminal, was_granted: false },
                verb,
                None,
            ));
        }
        let (now, mut batch) = (Instant::now(), self.poller.batch()?);
        for (claim, verb, _) in self.unsent.extract_if(.., |it| it.2.is_none_or(|due| due <= now)) {
            let (words, address, offset) = (&self.words, claim.address, claim.terminal * 8);
            let op = match verb {
                Verb::Read => {
                    Op::read(self.landing.local_key().slice(offset..offset + 8), words, address)
                }
                Verb::Add(addend) => Op::fetch_add(words, address, addend),
                Verb::Swap { expected, new } => Op::compare_swap(words, address, expected, new),
            };
            batch.post(self.connection, 0, op)?;
            self.posted.push_back(claim);
        }
        Ok(())
    }
}
