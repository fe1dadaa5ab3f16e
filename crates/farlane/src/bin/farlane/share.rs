//! `farlane share`

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use farlane::{Address, Domain, Error, Rights};
use serde::{Deserialize, Serialize};

use crate::Misuse;
use crate::output::{Output, quoted, size};

#[derive(clap::Args)]
pub struct Flags {
    /// The file; it must not shrink while it is shared
    file: PathBuf,
    /// The name to publish it under [default: the file's name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    listen: crate::flags::Listen,
}

/// What is printed once the file can be reached.
#[derive(Serialize, Deserialize)]
pub struct Shared {
    pub local: String,
    /// The same as `local`, unless there is a port.
    pub address: String,
    pub bytes: u64,
}

/// Opens a file to read, without waiting for a writer if it turns out to be a pipe.
pub fn open(path: &Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.with_context(|| format!("cannot open {}", quoted(path.display())))
}

pub fn run(Flags { file, name, listen }: Flags, output: Output) -> Result<()> {
    let name =
        name.unwrap_or_else(|| file.file_name().unwrap_or_default().to_string_lossy().into());
    let (domain, shown) = (Domain::new()?, quoted(file.display()));
    let region = domain
        .map_file(open(&file)?, Rights::REMOTE_READ)
        .with_context(|| format!("cannot share {shown}"))?;
    if name.is_empty() {
        return Err(Misuse("the name is empty; give one with --name".into()).into());
    }

    let orders = crate::Orders::new()?;
    let mut publication = domain.publish(&listen.address(&name)?.to_string(), &region)?;
    let shared = Shared {
        local: Address::local(&name)?.to_string(),
        address: publication.address().to_string(),
        bytes: region.len() as u64,
    };
    let also = if shared.address == shared.local {
        String::new()
    } else {
        format!(" and {}", shared.address)
    };
    let (bytes, local) = (size(shared.bytes), &shared.local);
    let hint = format!("copy it with: farlane cp {} COPY", quoted(&shared.address));
    output.report(
        &shared,
        format_args!("sharing {shown} ({bytes}) read-only as {local}{also}\n{hint}"),
    )?;

    let obeying = std::thread::spawn(|| orders.until_stopped(|| {}));
    while !obeying.is_finished() {
        match publication.wait_timeout(Duration::from_millis(100)) {
            Ok(_) | Err(Error::TimedOut) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
