//! A node's configuration file, whose keys are the long flags of `farlane serve`, and its quotas.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use farlane::lock::Quota;
use farlane::store::Cache;
use serde::de::{Error, IntoDeserializer, value};
use serde::{Deserialize, Deserializer};

use crate::flags;
use crate::output::quoted;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub data: Option<PathBuf>,
    #[serde(deserialize_with = "endpoint")]
    pub listen: Option<String>,
    #[serde(deserialize_with = "endpoint")]
    pub advertise: Option<String>,
    pub auth: Option<PathBuf>,
    pub insecure: bool,
    #[serde(deserialize_with = "cpus")]
    pub cpu: Vec<usize>,
    pub poll: bool,
    pub cache: Cache,
    #[serde(deserialize_with = "size")]
    pub memory_limit: Option<u64>,
    pub switch: Option<String>,
    pub switch_slots: Option<u32>,
    pub file: Vec<File>,
    pub locks: Locks,
    /// By tenant, and under `*` for any other.
    pub quota: BTreeMap<String, Quota>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Locks {
    pub udp: Option<bool>,
    pub per_client: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: PathBuf,
    pub name: Option<String>,
    #[serde(default)]
    pub writable: bool,
}

impl Config {
    /// Paths in the file start from its own directory, or with `~` from the home directory.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(toml::from_str::<Self>(&flags::read_settings(path)?)?);
        let mut config =
            read().with_context(|| format!("cannot read {}", quoted(path.display())))?;
        let auth = config.auth.iter_mut().filter(|path| *path != "none");
        let files = config.file.iter_mut().map(|file| &mut file.path);
        for given in config.data.iter_mut().chain(auth).chain(files) {
            *given = match (given.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path.parent().unwrap_or(path).join(&*given),
            };
        }
        Ok(config)
    }
}

pub fn cache(text: &str) -> Result<Cache, value::Error> {
    Cache::deserialize(text.into_deserializer())
}

/// Checked here, so that a mistake is given with its line.
fn endpoint<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(from)?.trim().to_owned();
    format!("far://{text}").parse::<farlane::Address>().map_err(D::Error::custom)?;
    Ok(Some(text))
}

fn cpus<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<usize>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "write a processor's number, or a list such as [2, 3]")]
    enum Cpus {
        One(usize),
        Many(Vec<usize>),
    }
    Ok(match Cpus::deserialize(from)? {
        Cpus::One(cpu) => vec![cpu],
        Cpus::Many(cpus) => cpus,
    })
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "write a size such as 4096 or \"1.5GiB\"")]
    enum Size {
        Bytes(u64),
        Text(String),
    }
    match Size::deserialize(from)? {
        Size::Bytes(bytes) => Ok(Some(bytes)),
        Size::Text(text) => flags::size(&text).map(Some).map_err(D::Error::custom),
    }
}
