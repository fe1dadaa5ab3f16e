//! The server's directory. `docs/locks.md` specifies its format.
//!
//! Only sessions and the epoch are kept, and never a lock, so no grant waits for a disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use farlane_fabric::parts::replace_file;
use serde::{Deserialize, Serialize};

use crate::error::During;
use crate::limits::LAST_EPOCH;
use crate::service::Record;
use crate::{Error, Result};

const VERSION: u32 = 1;
const FILE: &str = "sessions.json";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    rest: T,
}

pub(super) struct Journal {
    path: PathBuf,
    /// It is locked for as long as this is open.
    _directory: File,
}

impl Journal {
    /// Makes the directory if it is missing, keeps other servers out of it, and reads it.
    pub fn open(path: &Path) -> Result<(Self, Record)> {
        let unusable = format!("keep locks in {path:?}");
        let path = std::path::absolute(path).during(&unusable)?;
        let missing = path.ancestors().take_while(|it| !it.exists()).count();
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).during(&unusable)?;
        let sync = |parent| File::open(parent)?.sync_all();
        path.ancestors().skip(1).take(missing).try_for_each(sync).during(&unusable)?;
        let directory = File::open(&path).during(&unusable)?;
        directory.try_lock().map_err(|_| {
            Error::Invalid(format!("another server keeps its locks in {path:?}; stop it, or choose another directory").into())
        })?;
        let record = read(&path.join(FILE))?;
        Ok((Self { path, _directory: directory }, record))
    }

    /// Replaces the record durably, all at once or not at all.
    pub fn write(&self, record: Record) -> Result<()> {
        let text = serde_json::to_string(&Versioned { version: VERSION, rest: record })
            .expect("it is plain data");
        let path = self.path.join(FILE);
        replace_file(&path, (text + "\n").as_bytes())
            .during(format_args!("note the session in {path:?}, at the server"))
    }
}

fn read(path: &Path) -> Result<Record> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Record::default()),
        text => text.during(format_args!("read {path:?}"))?,
    };
    let damaged = |why: &dyn std::fmt::Display| {
        let remedy =
            "restore it; with a new one, tokens start again and fenced volumes refuse them";
        Error::System(format!("{path:?} is damaged ({why}); {remedy}").into())
    };
    let text = text.trim_start_matches('\u{feff}');
    let Versioned::<serde_json::Value> { version, rest } =
        serde_json::from_str(text).map_err(|it| damaged(&it))?;
    if version != VERSION {
        let text =
            format!("{path:?} has version {version}, and this farlane reads {VERSION}; upgrade it");
        return Err(Error::Invalid(text.into()));
    }
    let record = Record::deserialize(rest).map_err(|it| damaged(&it))?;
    if record.epoch < LAST_EPOCH { Ok(record) } else { Err(damaged(&"its epoch is too high")) }
}
