//! `farlane serve`

mod config;
mod doors;
mod metrics;
mod settings;
mod systemd;

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farlane::NODE;
use farlane::lock::Server;
use farlane::store::{Cache, DoorInfo, ErrorKind, Target};
use farlane::{Address, Domain};
use serde::{Deserialize, Serialize};
use settings::Settings;

use crate::cluster::{self, Cluster};
use crate::flags::{self, Listen};
use crate::output::{Output, quoted};
use crate::switch;

/// How long a node that has just been killed may still have its name.
const DYING: Duration = Duration::from_millis(500);

/// The lock server and the cluster, once it is known whether there are any.
type Services = Arc<OnceLock<(Option<Server>, Option<Cluster>)>>;

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// Files or block devices to serve, each under its own name
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Let initiators change those files
    #[arg(long, requires = "files")]
    writable: bool,
    /// Where volumes and leases are kept [default: ~/.local/share/farlane]
    #[arg(long, value_name = "DIR", env = "FARLANE_DATA")]
    data: Option<PathBuf>,
    #[command(flatten)]
    listen: Listen,
    /// Keep a polling thread on this processor; may be repeated
    #[arg(long, value_name = "N", value_delimiter = ',')]
    cpu: Vec<usize>,
    /// Have those threads, and that of locks, spin instead of sleeping
    #[arg(long)]
    poll: bool,
    /// Whether to use the page cache; auto is off for devices and files larger than memory
    #[arg(long, value_name = "auto|on|off", value_parser = config::cache)]
    cache: Option<Cache>,
    /// What memory volumes may add up to [default: three quarters of the memory]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    memory_limit: Option<u64>,
    /// Join a cluster, as etcd://HOST:PORT,…/NAME; it takes --listen
    #[arg(long, value_name = "URL", env = "FARLANE_CLUSTER", hide_env_values = true)]
    cluster: Option<String>,
    /// Grant hot locks with XDP, on the interface by which clients come in
    #[arg(long, value_name = "IFACE")]
    switch: Option<String>,
    /// The holds and waits that the switch has room for [default: 16384]
    #[arg(long, value_name = "N", value_parser = switch::slots())]
    switch_slots: Option<u32>,
    /// Serve Prometheus's /metrics, and /health; beyond loopback it must end in ?insecure
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<metrics::Port>,
    /// A TOML file of these settings, which flags and variables beat; SIGHUP reads it again
    #[arg(long, value_name = "FILE", env = "FARLANE_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    doors: doors::Flags,
}

/// What is printed once the node can be reached.
#[derive(Serialize, Deserialize)]
pub struct Serving {
    /// `None` if another node has this host's local address.
    pub local: Option<String>,
    /// The same as `local`, unless there is a port.
    pub address: String,
    pub data: String,
    pub volumes: Vec<String>,
    pub doors: Vec<DoorInfo>,
    pub metrics: Option<std::net::SocketAddr>,
}

pub fn run(flags: Flags, output: Output) -> Result<()> {
    let settings = flags.clone().settle()?;
    crate::become_a_server()?;
    let orders = crate::Orders::new()?;
    let services = Services::default();
    let (target, is_local) = start(&settings, services.clone())?;
    let started = start_services(&settings, &target);
    let started = started.inspect_err(|_| _ = services.set((None, None)))?;
    let (server, cluster) = services.get_or_init(|| started);
    let server = server.as_ref();
    let switch = settings.switch.as_ref().map(|(interface, slots)| {
        switch::beside(server.context("a switch needs the node's locks")?, interface, *slots)
    });
    let switch = switch.transpose()?;
    let watched = services.clone();
    let checks: Vec<metrics::Check> = vec![Box::new(move || match watched.wait() {
        (None, _) => Err("no locks are served; see the log".into()),
        // The reason would tell any reader where etcd is.
        (_, cluster) => metrics::require(
            cluster.iter().all(|cluster| cluster.health().is_ok()),
            "the cluster's etcd does not answer, or takes no changes; see the log",
        ),
    })];
    let metrics = settings.metrics.as_ref().map(|port| port.serve(checks)).transpose()?;

    let (address, volumes) = (target.address(), target.volumes());
    let serving = Serving {
        local: is_local.then(|| Address::default().to_string()),
        address: address.to_string(),
        data: settings.options.data.clone().unwrap_or_default().display().to_string(),
        volumes: volumes.iter().map(|volume| volume.name.clone()).collect(),
        doors: target.doors(),
        metrics: metrics.as_ref().map(|it| it.address),
    };
    for file in &settings.options.files {
        let mut start = [0; 4];
        let _ = std::fs::File::open(&file.path).and_then(|mut it| it.read_exact(&mut start));
        crate::volume::warn_of_qcow2(&quoted(file.path.display()), &start);
    }
    doors::warn(&settings.options.doors, &settings.options.exports, &serving.volumes);
    let mut places: Vec<_> =
        serving.local.iter().chain([&serving.address]).map(String::as_str).collect();
    places.dedup();
    output.report(
        &serving,
        format_args!(
            "serving at {}, with volumes kept in {}",
            places.join(" and "),
            quoted(&serving.data)
        ),
    )?;
    if !output.json {
        doors::show(&serving.doors, output)?;
        serving
            .metrics
            .iter()
            .try_for_each(|at| output.say(format!("metrics at http://{at}/metrics")))?;
        crate::volume::show(&volumes, output)?;
        let near = if is_local { Address::default() } else { address.clone() };
        suggest(&near, volumes.iter().find(|it| it.problem.is_none()).map(|it| &*it.name), output)?;
    }

    systemd::notify(systemd::READY);
    orders.until_stopped(|| match reload(&target, server, flags.clone(), &settings) {
        Ok(()) => tracing::warn!("reloaded the settings"),
        Err(error) => tracing::warn!("the old settings stay in force: {error:#}"),
    });
    systemd::notify(systemd::STOPPING);
    drop(metrics);
    // It returns its locks to a server that is still there.
    drop(switch);
    cluster.iter().for_each(Cluster::leave);
    target.stop()?;
    Ok(())
}

fn reload(target: &Target, locks: Option<&Server>, flags: Flags, first: &Settings) -> Result<()> {
    let settings = flags.settle()?;
    target.reconfigure(&settings.options)?;
    locks.map_or(Ok(()), |locks| locks.reconfigure(&settings.locks))?;
    for name in first.fixed_but_changed(&settings) {
        tracing::warn!("the change to {name} takes effect only when the node is restarted");
    }
    Ok(())
}

/// Also says whether it is this host's node. A second node is of use only through a port.
fn start(
    Settings { listen, auth, options, .. }: &Settings,
    services: Services,
) -> Result<(Target, bool)> {
    let (domain, start) = (Domain::new()?, Instant::now());
    let name = Address::local(NODE)?.with_option("lane=shm")?.with_auth(Some("none")).to_string();
    let listen_as = |name| -> Result<_> {
        let mut address = listen.address(name)?;
        if address.auth().is_none() {
            address = address.with_auth(auth.as_deref());
        }
        let services = services.clone();
        Ok(Target::start_beside(&address.to_string(), options, move |connection, info| {
            match services.wait() {
                (_, Some(cluster)) if cluster::is_for_cluster(&info) => {
                    cluster.adopt(connection, info)
                }
                (Some(server), _) => server.adopt(connection, info),
                (None, _) => return Some(connection),
            }
            None
        }))
    };
    let (target, is_local) = loop {
        let is_free = !matches!(domain.listen(&name), Err(farlane::Error::InUse(_)));
        let is_late = start.elapsed() > DYING;
        if is_free || is_late {
            match listen_as(if is_free { NODE } else { "" })? {
                // A node that starts at the same time may have taken the name since.
                Err(error) if error.kind() == ErrorKind::InUse && !is_late => {}
                target => break (target?, is_free),
            }
        }
        std::thread::sleep(DYING / 50);
    };
    if !is_local {
        if listen.listen.is_none() {
            services.get_or_init(|| (None, None));
            bail!(
                "a node runs on this host already; stop it, or give this one a port with --listen"
            );
        }
        tracing::warn!("far:/// is another node's, so this one is reached by its port alone");
    }
    Ok((target, is_local))
}

/// The target has the data directory by now.
fn start_services(
    Settings { listen, options, locks, cluster, .. }: &Settings,
    target: &Target,
) -> Result<(Option<Server>, Option<Cluster>)> {
    let data = options.data.clone().unwrap_or_default();
    let (cluster, server) = match cluster {
        Some(url) => {
            Cluster::join(url, &data, target, locks).map(|(it, server)| (Some(it), server))?
        }
        None => match Server::start(data.join("locks"), locks) {
            Ok(server) => (None, server),
            // Volumes are of use without locks.
            Err(error) => {
                tracing::warn!("no locks are served: {error}");
                return Ok((None, None));
            }
        },
    };
    let asked = listen.listen.as_deref().map(flags::node).transpose()?;
    if let (Some((host, port)), Some((_, advertised))) =
        (asked.as_ref().and_then(Address::host), target.address().host())
        && let Err(error) = server.listen_udp((host, if port == 0 { advertised } else { port }))
    {
        tracing::warn!("clients will take locks over the fabric: {error}");
    }
    Ok((Some(server), cluster))
}

fn suggest(node: &Address, volume: Option<&str>, output: Output) -> Result<()> {
    let at = |name| node.clone().with_name(name).map(quoted);
    output.say("try:")?;
    if volume.is_none() {
        output.say(format_args!("    farlane cp disk.img {}", at("disk")?))?;
    }
    output.say(format_args!("    farlane cp {} copy.img", at(volume.unwrap_or("disk"))?))?;
    let node = if node.host().is_some() { format!(" {}", quoted(node)) } else { String::new() };
    output.say(format_args!("    farlane volume list{node}"))?;
    let node = if node.is_empty() { node } else { format!(" --node{node}") };
    Ok(output.say(format_args!("    farlane lock nightly{node} -- sleep 10"))?)
}
