//! `farlane serve`

mod config;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use config::Config;
use farlane::store::{Cache, NODE, ServedFile, Target, TargetOptions};
use farlane::{Address, Domain, Idle};
use serde::{Deserialize, Serialize};

use crate::flags::{self, Listen};
use crate::output::{Output, quoted};

/// How long a node that has just been killed may still have its name.
const DYING: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Flags {
    /// Files or block devices to serve, each under its own name
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Let initiators change those files
    #[arg(long, requires = "files")]
    writable: bool,
    /// Where volumes are kept [default: ~/.local/share/farlane]
    #[arg(long, value_name = "DIR", env = "FARLANE_DATA")]
    data: Option<PathBuf>,
    #[command(flatten)]
    listen: Listen,
    /// Keep a polling thread on this processor; may be repeated
    #[arg(long, value_name = "N", value_delimiter = ',')]
    cpu: Vec<usize>,
    /// Never let those threads sleep, which takes their processors whole
    #[arg(long)]
    poll: bool,
    /// Whether to use the page cache; auto is off for devices and files larger than memory
    #[arg(long, value_name = "auto|on|off", value_parser = config::cache)]
    cache: Option<Cache>,
    /// What memory volumes may add up to [default: three quarters of the memory]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    memory_limit: Option<u64>,
    /// A TOML file of these settings, which flags and variables beat
    #[arg(long, value_name = "FILE", env = "FARLANE_CONFIG")]
    config: Option<PathBuf>,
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
}

impl Flags {
    /// The flags, with the file's settings where they are silent.
    fn settle(self) -> Result<(Listen, TargetOptions)> {
        let config = self.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        let listen = Listen {
            // What the file says of its own port must not open up another.
            insecure: self.listen.insecure || (config.insecure && self.listen.listen.is_none()),
            listen: self.listen.listen.or(config.listen),
            advertise: self.listen.advertise.or(config.advertise),
        };
        let mut options = TargetOptions::default();
        options.data = Some(self.data.or(config.data).map_or_else(default_data, Ok)?);
        options.cpus = if self.cpu.is_empty() { config.cpu } else { self.cpu };
        options.idle = if self.poll || config.poll { Idle::Poll } else { Idle::Adaptive };
        options.cache = self.cache.unwrap_or(config.cache);
        options.memory_limit = self.memory_limit.or(config.memory_limit);
        let named = self.files.into_iter().map(|path| config::File {
            path,
            name: None,
            writable: self.writable,
        });
        for config::File { path, name, writable } in config.file.into_iter().chain(named) {
            let mut file = ServedFile::new(path);
            (file.name, file.writable) = (name.unwrap_or(file.name), writable);
            options.files.push(file);
        }
        Ok((listen, options))
    }
}

fn default_data() -> Result<PathBuf> {
    let base = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(base
        .context("this user has no home directory; give one for volumes with --data")?
        .join("farlane"))
}

pub fn run(flags: Flags, output: Output) -> Result<()> {
    let (listen, options) = flags.settle()?;
    crate::become_a_server()?;
    let wait = crate::stop_signal()?;
    let (target, is_local) = start(&listen, &options)?;

    let (address, volumes) = (target.address(), target.volumes());
    let serving = Serving {
        local: is_local.then(|| Address::default().to_string()),
        address: address.to_string(),
        data: options.data.unwrap_or_default().display().to_string(),
        volumes: volumes.iter().map(|volume| volume.name.clone()).collect(),
    };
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
        crate::volume::show(&volumes, output)?;
        let near = if is_local { Address::default() } else { address.clone() };
        suggest(&near, volumes.iter().find(|it| it.problem.is_none()).map(|it| &*it.name), output)?;
    }

    wait();
    target.stop()?;
    Ok(())
}

/// Also says whether it is this host's node. A second node is of use only through a port.
fn start(listen: &Listen, options: &TargetOptions) -> Result<(Target, bool)> {
    let (domain, start) = (Domain::new()?, Instant::now());
    let name = Address::local(NODE)?.with_option("lane=shm")?.to_string();
    let is_local = loop {
        let is_free = !matches!(domain.listen(&name), Err(farlane::Error::InUse(_)));
        if is_free || start.elapsed() > DYING {
            break is_free;
        }
        std::thread::sleep(DYING / 50);
    };
    let target =
        Target::start(&listen.address(if is_local { NODE } else { "" })?.to_string(), options)?;
    if !is_local {
        ensure!(
            listen.listen.is_some(),
            "a node runs on this host already; stop it, or give this one a port with --listen"
        );
        tracing::warn!("far:/// is another node's, so this one is reached by its port alone");
    }
    Ok((target, is_local))
}

fn suggest(node: &Address, volume: Option<&str>, output: Output) -> Result<()> {
    let at = |name| node.clone().with_name(name).map(quoted);
    output.say("try:")?;
    if volume.is_none() {
        output.say(format_args!("    farlane cp disk.img {}", at("disk")?))?;
    }
    output.say(format_args!("    farlane cp {} copy.img", at(volume.unwrap_or("disk"))?))?;
    let node = if node.host().is_some() { format!(" {}", quoted(node)) } else { String::new() };
    Ok(output.say(format_args!("    farlane volume list{node}"))?)
}
