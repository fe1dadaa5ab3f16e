//! What a node keeps of its cluster on its own disk, in `cluster.json`.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use farlane_fabric::parts::{random, replace_file};
use farlane_lock::cluster::Map;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, keys};

/// The latest map that a node has gone by, which tells it when etcd has been wiped or restored.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub id: u64,
    pub epoch: u64,
}

impl Seen {
    pub fn of(&Map { id, epoch, .. }: &Map) -> Self {
        Self { id, epoch }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    #[serde(skip)]
    path: PathBuf,
    cluster: String,
    pub node: u64,
    /// So that a node that starts while etcd is away lets no revoked peer in.
    pub revoked: BTreeSet<String>,
    pub map: Option<Seen>,
    /// Whether it has ever been a member.
    pub has_joined: bool,
}

impl Memory {
    /// Also says whether the node has been a member before.
    pub fn open(data: &Path, cluster: &str) -> Result<(Self, bool)> {
        let path = data.join("cluster.json");
        let failed = |why: &dyn std::fmt::Display| Error::Failed(format!("{path:?} {why}"));
        let memory = match std::fs::read(&path) {
            Ok(bytes) => Some(
                keys::decode::<Self>(&bytes)
                    .map_err(|why| failed(&format_args!("{why}; restore it")))?,
            ),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(failed(&format_args!("cannot be read: {error}"))),
        };
        match memory.filter(|it| it.has_joined || it.cluster == cluster) {
            Some(Self { cluster: other, .. }) if other != cluster => Err(failed(&format_args!(
                "is of the cluster {other:?}, and not of {cluster:?}; name that one, or to move the node, delete this file"
            ))),
            Some(memory) => Ok((Self { path, ..memory.clone() }, memory.has_joined)),
            None => {
                let (node, revoked) = (random(), BTreeSet::new());
                let memory = Self {
                    path,
                    cluster: cluster.into(),
                    node,
                    revoked,
                    map: None,
                    has_joined: false,
                };
                memory.save().map(|()| (memory, false))
            }
        }
    }

    pub fn save(&self) -> Result<()> {
        replace_file(&self.path, &[&keys::encode(self)[..], b"\n"].concat())
            .map_err(|error| Error::Failed(format!("cannot write {:?}: {error}", self.path)))
    }
}
