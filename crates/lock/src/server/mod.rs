//! The end that keeps the locks.
//!
//! One thread, the `driver`, owns the service and all its connections, with a `liaison` for that of a
//! switch. Another thread writes the `journal`. A member of a cluster has an `office` too.

mod driver;
mod journal;
mod liaison;
mod office;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use driver::{Driver, Order};
use farlane_fabric::parts::{Mailbox, random, spawn_quiet};
use farlane_fabric::{Address, Detached, Idle, Info, Poller};
use journal::Journal;
pub use office::Membership;
use office::{Office, Proposals};

use crate::cluster::Change;
use crate::error::During;
use crate::limits::{CLIENT_CLAIMS, MAX_CLIENT_CLAIMS};
use crate::service::{Policy, Record, Service};
use crate::{Error, Quota, Result, udp};

/// What a server allows, and how it waits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The holds and waits that one client may have.
    pub per_client: usize,
    /// By tenant. That of `*` is for each tenant that has none of its own.
    pub quotas: BTreeMap<String, Quota>,
    /// Whether clients may use UDP, which is authenticated and not encrypted.
    pub udp: bool,
    /// How its thread waits.
    pub idle: Idle,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            per_client: CLIENT_CLAIMS,
            quotas: BTreeMap::new(),
            udp: true,
            idle: Idle::default(),
        }
    }
}

impl ServerOptions {
    /// Refuses options that no server would take.
    pub fn check(&self) -> Result<()> {
        self.policy().map(drop)
    }

    fn policy(&self) -> Result<Policy> {
        if !(1..=MAX_CLIENT_CLAIMS).contains(&self.per_client) {
            let text = format!(
                "a client may be allowed from 1 to {MAX_CLIENT_CLAIMS} locks, and not {}",
                self.per_client
            );
            return Err(Error::Invalid(text.into()));
        }
        Ok(Policy { per_client: self.per_client, quotas: self.quotas.clone() })
    }
}

/// Serves locks on threads of its own, until it is dropped. Its clients then keep theirs, and declare
/// them to the next server that has its directory.
pub struct Server {
    mailbox: Mailbox<Order>,
    has_udp: bool,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Takes over from the last server that had `directory`, which is made if it is missing.
    pub fn start(directory: impl AsRef<Path>, options: &ServerOptions) -> Result<Self> {
        let (policy, (journal, record)) = (options.policy()?, Journal::open(directory.as_ref())?);
        if let Some(cluster) = &record.cluster {
            return Err(Error::Invalid(format!(
                "the locks of {:?} are those of the cluster {cluster:?}; start the node with --cluster, \
                 or if that cluster is gone for good, take `cluster` out of its sessions.json",
                directory.as_ref()
            ).into()));
        }
        Self::run(Service::new(&record, policy, random(), Instant::now()), None, journal, options)
    }

    /// As a member of a cluster, which has no shard until it is shown a view. It first waits for the
    /// leases of a server that stood alone there. Also gives the epoch that the map's floor must pass.
    #[doc(hidden)]
    pub fn start_in_cluster(
        directory: &Path,
        options: &ServerOptions,
        name: &str,
        proposals: impl Fn(Change) + Send + 'static,
    ) -> Result<(Self, Membership, u64)> {
        let (policy, (journal, record)) = (options.policy()?, Journal::open(directory)?);
        std::thread::sleep(record.longest_lease());
        let mut service = Service::new(&Record::default(), policy, random(), Instant::now());
        service.join_cluster(record.epoch, record.cluster.is_none());
        let office = Office::new(name, Box::new(proposals) as Proposals, &record);
        let server = Self::run(service, Some(office), journal, options)?;
        let membership = Membership(server.mailbox.clone());
        Ok((server, membership, if record.cluster.is_none() { record.epoch } else { 0 }))
    }

    fn run(
        service: Service,
        office: Option<Office>,
        journal: Journal,
        options: &ServerOptions,
    ) -> Result<Self> {
        let (poller, (scribe, records)) = (Poller::new()?, mpsc::channel());
        let (mailbox, orders) = Mailbox::new(&poller);
        let mut server =
            Self { mailbox: mailbox.clone(), has_udp: options.udp, threads: Vec::new() };

        let driver = Driver::new(poller, options.idle, service, office, scribe);
        let write = move || {
            for (revision, record) in records {
                mailbox.post(Order::Written(revision, journal.write(record)));
            }
        };
        server.threads.push(spawn_quiet("farlane-journal", write).during("start a thread")?);
        server.threads.push(
            spawn_quiet("farlane-locks", move || driver.run(&orders)).during("start a thread")?,
        );
        Ok(server)
    }

    /// Accepts clients at an address of the fabric, and their datagrams at its port. Gives the address
    /// that they should use.
    pub fn listen(&self, address: &str) -> Result<Address> {
        let (asked, (done, result)) = (address.parse::<Address>()?, mpsc::channel());
        self.mailbox.post(Order::Listen(address.into(), done));
        let bound = result.recv().map_err(|_| Error::System("the server has failed".into()))??;
        if let (Some((host, _)), Some((_, port))) = (asked.host(), bound.host()) {
            self.listen_udp((host, port))?;
        }
        // A local name is part of the way to the server.
        Ok(if bound.host().is_none() {
            bound.clone().with_via(bound.name())?.with_name("")?
        } else {
            bound
        })
    }

    /// Takes a client that another listener has accepted, as a node's does.
    #[doc(hidden)]
    pub fn adopt(&self, connection: Detached, info: Arc<Info>) {
        self.mailbox.post(Order::Adopt(connection.into(), info));
    }

    /// Takes the datagrams of such clients, at that listener's address and port, if the options allow.
    pub fn listen_udp(&self, address: impl ToSocketAddrs) -> Result<()> {
        let addresses: Vec<SocketAddr> =
            address.to_socket_addrs().during("find where to listen")?.collect();
        if let Some(&address) = addresses.first().filter(|_| self.has_udp) {
            let socket =
                udp::Socket::bind(address).during(format_args!("take UDP at {address}"))?;
            self.mailbox.post(Order::Udp(socket));
        }
        Ok(())
    }

    /// Takes a new [`per_client`](ServerOptions::per_client) and new [`quotas`](ServerOptions::quotas),
    /// which take no lock away. The other options are fixed at the start.
    pub fn reconfigure(&self, options: &ServerOptions) -> Result<()> {
        options.policy().map(|policy| self.mailbox.post(Order::Policy(policy)))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.mailbox.post(Order::Stop);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}
