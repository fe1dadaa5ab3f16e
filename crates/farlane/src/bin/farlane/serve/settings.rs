//! What a node's flags and its file come to together.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use farlane::auth::Source;
use farlane::lock::ServerOptions;
use farlane::lock::limits::SWITCH_SLOTS;
use farlane::store::{ServedFile, TargetOptions};
use farlane::{Address, Idle};

use super::config::{self, Config};
use super::{Flags, doors, metrics};
use crate::Misuse;
use crate::cluster::Url;
use crate::flags::Listen;

pub struct Settings {
    pub listen: Listen,
    /// The credential, if it is the file's to choose.
    pub auth: Option<String>,
    pub options: TargetOptions,
    pub locks: ServerOptions,
    pub cluster: Option<Url>,
    /// Its interface and its slots.
    pub switch: Option<(String, u32)>,
    pub metrics: Option<metrics::Port>,
}

impl Settings {
    /// Those of another's that differ, and that only a start can change.
    pub fn fixed_but_changed(&self, new: &Self) -> Vec<&'static str> {
        let (ours, theirs) = (&self.options, &new.options);
        let changes = [
            ("listen, advertise or insecure", self.listen != new.listen),
            ("auth", self.auth != new.auth),
            ("data", ours.data != theirs.data),
            ("cpu", ours.cpus != theirs.cpus),
            ("poll", ours.idle != theirs.idle),
            ("cluster", self.cluster != new.cluster),
            ("udp", self.locks.udp != new.locks.udp),
            ("switch or switch-slots", self.switch != new.switch),
            ("nbd, nvme or vhost", ours.doors != theirs.doors),
            ("metrics", self.metrics != new.metrics),
            ("cache", ours.cache != theirs.cache),
        ];
        changes.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }
}

impl Flags {
    /// The flags, with the file's settings where they are silent.
    pub(super) fn settle(self) -> Result<Settings> {
        let mut config = self.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        let is_chosen = std::env::var_os("FARLANE_AUTH").is_some_and(|it| !it.is_empty());
        let has_auth = config.auth.as_ref().is_some_and(|path| *path != *"none");
        let auth = config.auth.take().filter(|_| !is_chosen && !self.listen.insecure);
        let auth = auth.map(|path| path.to_string_lossy().into_owned());
        // What the file says of its own ports must not open up another, nor waive a credential.
        let waives = config.insecure && (!is_chosen || Source::find().is_none());
        let insecure = [self.listen.insecure, self.listen.insecure || waives];
        let mut options = TargetOptions::default();
        (options.doors, options.exports) =
            self.doors.settle(&mut config, insecure.map(|it| port_option(it, auth.as_deref())))?;
        if has_auth && self.listen.insecure && doors::has_port(&options.doors) {
            let text = "--insecure would take the file's credential off every port; end just the one in ?insecure";
            bail!(Misuse(text.into()));
        }
        let mut listen = Listen {
            insecure: insecure[usize::from(self.listen.listen.is_none())],
            listen: self.listen.listen.or(config.listen),
            advertise: self.listen.advertise.or(config.advertise),
        };
        listen.insecure &= listen.listen.is_some() || !doors::has_port(&options.doors);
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
        let mut locks = ServerOptions::default();
        (locks.idle, locks.quotas) = (options.idle, config.quota);
        locks.udp = config.locks.udp.unwrap_or(locks.udp);
        locks.per_client = config.locks.per_client.unwrap_or(locks.per_client);
        locks.check()?;
        let (interface, slots) =
            (self.switch.or(config.switch), self.switch_slots.or(config.switch_slots));
        let misuse = |text: &str| Err(Misuse(text.into()).into());
        if interface.is_none() && slots.is_some() {
            return misuse("--switch-slots concerns a switch; give its interface with --switch");
        } else if interface.is_some() && !(listen.listen.is_some() && locks.udp) {
            return misuse(
                "a switch answers datagrams; give a port with --listen, and leave `udp` on",
            );
        }
        let cluster =
            self.cluster.map(|text| text.parse().map_err(|error| Misuse(format!("{error}"))));
        let cluster = cluster.transpose()?.or(config.cluster);
        if cluster.is_some() && listen.listen.is_none() {
            return misuse("a cluster sends clients to this node's port; give one with --listen");
        }
        Ok(Settings {
            cluster,
            listen,
            auth,
            options,
            locks,
            switch: interface.map(|it| (it, slots.unwrap_or(SWITCH_SLOTS))),
            metrics: self.metrics.or(config.metrics),
        })
    }
}

/// What a door's port says of its credential.
fn port_option(insecure: bool, auth: Option<&str>) -> Option<String> {
    let address = Address::default().with_auth(auth).to_string();
    if insecure { Some("insecure".into()) } else { address.split_once('?').map(|it| it.1.into()) }
}

fn default_data() -> Result<PathBuf> {
    let base = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(base
        .context("this user has no home directory; give one for volumes with --data")?
        .join("farlane"))
}
