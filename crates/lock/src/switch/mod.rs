//! Hot locks, granted in the network path by an XDP program. `docs/switch.md` has the design.
//!
//! The `program` is in `bpf/`, and keeps its state in the `plane`, whose `layout` is shared with it. The
//! `controller` keeps a `roster` of clients, and moves `residents` in and out of the `space` as `placement`
//! advises. Its `driver` connects it to the servers.

mod controller;
mod driver;
mod layout;
mod placement;
mod plane;
mod program;
mod residents;
#[cfg(test)]
pub(crate) mod rig;
mod roster;
mod space;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use controller::Controller;
use driver::{Driver, Order};
use farlane_fabric::parts::{Mailbox, spawn_quiet};
use farlane_fabric::{Address, Idle, Poller};
use serde::Serialize;

use crate::error::During;
use crate::limits::{MAX_SWITCH_SERVERS, MAX_SWITCH_SLOTS, SWITCH_SLOTS};
use crate::{Error, Result};

/// Where in the kernel the program runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum XdpMode {
    /// Native if the driver can, but generic on a veth.
    #[default]
    Auto,
    /// In the driver, which is the faster. The other end of a veth must have GRO on, or an XDP program.
    Native,
    /// Just after the driver, which works on any interface.
    Generic,
}

/// How a switch is attached, and how much it holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SwitchOptions {
    /// The holds and waits of all its locks together.
    pub slots: u32,
    /// Where its program runs.
    pub mode: XdpMode,
}

impl Default for SwitchOptions {
    fn default() -> Self {
        Self { slots: SWITCH_SLOTS, mode: XdpMode::Auto }
    }
}

/// What a switch holds, and how much it has answered.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SwitchStatus {
    /// The interface that it is on.
    pub interface: String,
    /// Native or generic.
    pub mode: XdpMode,
    /// The servers that it has joined, as of now.
    pub servers: Vec<String>,
    /// How many slots it has.
    pub slots: u32,
    /// How many of them are some lock's.
    pub used_slots: u32,
    /// How many locks it has.
    pub locks: usize,
    /// The acquires and releases that it has answered since it started.
    pub answered: u64,
    /// Those that it has passed on to a server.
    pub passed: u64,
    /// The ten of its locks that are asked for most.
    pub hottest: Vec<HotLock>,
}

/// A lock in a switch.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HotLock {
    /// Its name.
    pub lock: String,
    /// The server whose it is.
    pub server: String,
    /// Its requests a second, lately.
    pub rate: u64,
    /// The room in its queue.
    pub slots: u32,
    /// Its holds and waits.
    pub claims: u32,
}

/// Answers for its servers' hot locks on a network interface, until it is dropped. It then gives them back.
///
/// ```no_run
/// # use farlane_lock::{Switch, SwitchOptions};
/// let switch = Switch::start("eth0", &["far://10.0.0.7", "far://10.0.0.8"], &SwitchOptions::default())?;
/// println!("{} locks are here", switch.status()?.locks);
/// # Ok::<(), farlane_lock::Error>(())
/// ```
pub struct Switch {
    mailbox: Mailbox<Order>,
    thread: Option<JoinHandle<()>>,
    failure: Arc<OnceLock<Error>>,
}

impl Switch {
    /// Attaches to the interface by which the clients' datagrams come in. It joins the servers in the
    /// background, and again whenever it loses one.
    ///
    /// It takes `CAP_BPF`, `CAP_PERFMON` and `CAP_NET_ADMIN`, and a credential that is no tenant's.
    pub fn start(
        interface: &str,
        servers: &[impl AsRef<str>],
        options: &SwitchOptions,
    ) -> Result<Self> {
        let invalid = |text: String| Err(Error::Invalid(text.into()));
        if !(1..=MAX_SWITCH_SLOTS).contains(&options.slots) {
            return invalid(format!(
                "a switch has from 1 to {MAX_SWITCH_SLOTS} slots, and not {}",
                options.slots
            ));
        } else if !(1..=MAX_SWITCH_SERVERS).contains(&servers.len()) {
            return invalid(format!(
                "a switch has from 1 to {MAX_SWITCH_SERVERS} servers, and not {}",
                servers.len()
            ));
        }
        let servers = servers.iter().map(|it| route(it.as_ref())).collect::<Result<Vec<_>>>()?;
        let (attachment, plane) = program::attach(interface, options.mode, options.slots)?;
        let controller = Controller::new(plane, options.slots, servers.len(), interface.into());
        let mut poller = Poller::new()?;
        let (mailbox, orders) = Mailbox::new(&poller);
        poller.set_idle(Idle::Sleep);
        let mut switch = Self { mailbox, thread: None, failure: Default::default() };
        let driver = Driver::new(poller, (controller, attachment), servers, interface.into())?;
        let failure = switch.failure.clone();
        let run = move || {
            if let Err(error) = driver.run(&orders) {
                tracing::warn!("the switch has stopped: {}", failure.get_or_init(|| error));
            }
        };
        switch.thread = Some(spawn_quiet("farlane-switch", run).during("start a thread")?);
        Ok(switch)
    }

    /// Fails if the switch has stopped by itself, as when it is detached, and says why.
    pub fn status(&self) -> Result<SwitchStatus> {
        let (asker, answer) = mpsc::channel();
        self.mailbox.post(Order::Status(asker));
        let failure =
            || self.failure.get().cloned().unwrap_or(Error::System("the switch has failed".into()));
        answer.recv().map_err(|_| failure())
    }
}

/// Clients' secrets go this way, and of the lanes between hosts only tcp encrypts.
fn route(server: &str) -> Result<(String, Address)> {
    let address = server.parse::<Address>()?.with_name("")?.or_node();
    let lane = if address.host().is_some() { "lane=tcp" } else { "lane=shm" };
    Ok((server.into(), address.with_option(lane)?))
}

impl Drop for Switch {
    fn drop(&mut self) {
        self.mailbox.post(Order::Stop);
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

impl fmt::Debug for Switch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Switch").finish_non_exhaustive()
    }
}
