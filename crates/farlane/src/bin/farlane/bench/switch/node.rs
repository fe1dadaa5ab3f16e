//! A node at the servers' end, with the switch or without.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farlane::lock::{self, Client, Options, Transport};
use tempfile::TempDir;

use super::network::{HOST, INTERFACE, Network};
use crate::child::{self, Child};
use crate::serve::Serving;

/// How long the switch may take to join its server.
const JOINING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Settings {
    /// The switch's, if there is to be one.
    pub slots: Option<usize>,
    pub polls: bool,
}

pub struct Node {
    process: Child,
    address: String,
    /// Its own, or it would wait for the clients of the node before.
    _data: TempDir,
}

impl Node {
    pub fn start(network: &Network, Settings { slots, polls }: Settings) -> Result<Self> {
        let data = child::scratch()?;
        let mut flags = vec![format!("--listen={HOST}:0"), "--insecure".into()];
        flags.extend(polls.then(|| "--poll".into()));
        if let Some(slots) = slots {
            flags.extend([format!("--switch={INTERFACE}"), format!("--switch-slots={slots}")]);
        }
        let command = ["serve".as_ref(), "--data".as_ref(), data.path().as_os_str()];
        let mut process =
            network.start(command.into_iter().chain(flags.iter().map(AsRef::as_ref)))?;
        let address = process.next::<Serving>().context("the node did not start")?.address;
        let node = Self { process, address, _data: data };
        let start = Instant::now();
        while slots.is_some() && node.counts()?.is_none() {
            ensure!(start.elapsed() < JOINING, "the switch did not join its server");
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(node)
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.address, &Options::new().transport(Transport::Udp))?)
    }

    /// Also gives the percentage of acquires and releases that the switch answered meanwhile.
    pub fn share_during<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let counts = || self.counts()?.context("the switch has left its server");
        let (before, result, after) = (counts()?, load()?, counts()?);
        let [answered, passed] = [0, 1].map(|it| (after[it] - before[it]) as f64);
        Ok((result, 100.0 * answered / (answered + passed).max(1.0)))
    }

    /// What the switch has answered, and what it has passed on.
    fn counts(&self) -> Result<Option<[u64; 2]>> {
        // The locks here are ids, so this prefix lists none.
        let listing = lock::list(&self.address, "none", &Options::new())?;
        Ok(listing.switch.map(|it| [it.answered, it.passed]))
    }
}
