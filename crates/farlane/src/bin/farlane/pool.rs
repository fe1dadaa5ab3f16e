//! `farlane pool`

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farlane::Domain;
use farlane::pool::{self, Info, Offer};

use crate::output::{Output, quoted, size};
use crate::share::Shared;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show a pool's identity, size and roots
    Info {
        /// The pool
        file: PathBuf,
    },
    /// Verify a pool's pages and heap, and look for pointers that would dangle; changes nothing
    Check {
        /// The pool
        file: PathBuf,
    },
    /// Copy a pool's latest commit to a new file, while its writer goes on
    Snapshot {
        /// The pool
        file: PathBuf,
        /// The new file
        copy: PathBuf,
    },
    /// Offer a pool's commits to remote readers, until interrupted
    Share {
        /// The pool
        file: PathBuf,
        /// The name to publish it under [default: the file's name]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        listen: crate::flags::Listen,
    },
}

pub fn run(action: Action, output: Output) -> Result<()> {
    let about = |file: &Path| quoted(file.display());
    match action {
        Action::Info { file } => {
            let info = pool::info(&file).with_context(|| about(&file))?;
            Ok(output.report(&info, describe(&info)?)?)
        }
        Action::Check { file } => check(&file, output).with_context(|| about(&file)),
        Action::Snapshot { file, copy } => {
            ensure!(!copy.exists(), "{} exists; name a new file, or remove that one", about(&copy));
            let info = pool::snapshot(&file, &copy).with_context(|| about(&file))?;
            let text = format_args!(
                "{} has commit {} ({})",
                about(&copy),
                info.generation,
                size(info.size)
            );
            Ok(output.report(&info, text)?)
        }
        Action::Share { file, name, listen } => {
            let name = name
                .unwrap_or_else(|| file.file_name().unwrap_or_default().to_string_lossy().into());
            let (orders, address) = (crate::Orders::new()?, listen.address(&name)?.to_string());
            let offer =
                Offer::new(&Domain::new()?, &file, &address).with_context(|| about(&file))?;
            let shared = Shared {
                local: farlane::Address::local(&name)?.to_string(),
                address: offer.address().to_string(),
                bytes: pool::info(&file)?.size,
            };
            output
                .report(&shared, format_args!("offering {} as {}", about(&file), shared.address))?;
            orders.until_stopped(|| {});
            Ok(())
        }
    }
}

fn describe(info: &Info) -> Result<String> {
    let place =
        info.address.map_or_else(|| format!("tag {:#x}", info.tag), |at| format!("at {at:#x}"));
    let log = if info.clean { "" } else { ", with a log to replay or a writer at work" };
    let mut text = format!(
        "id      {}\nkind    {}, {place}\nformat  {}\ncommit  {}{log}\nsize    {}, of which {} is in use",
        info.id,
        info.kind,
        info.format,
        info.generation,
        size(info.size),
        size(info.used)
    );
    for root in &info.roots {
        write!(text, "\nroot    {}, layout {}", quoted(&root.name), root.layout)?;
    }
    Ok(text)
}

fn check(file: &Path, output: Output) -> Result<()> {
    let report = pool::check(file)?;
    let mut text =
        format!("commit {} is whole, with {} objects", report.generation, report.objects);
    for word in &report.first_dangling {
        let (object, value, within) = (word.object, word.value, word.offset - word.object);
        write!(
            text,
            "\nthe object at offset {object:#x} holds the address {value:#x}, {within} bytes in"
        )?;
    }
    output.report(&report, text)?;
    ensure!(
        report.dangling == 0,
        "{} of its words look like pointers that dangle; run its writer with FARLANE_POOL_AUDIT=1 \
         to find the lines that store them",
        report.dangling
    );
    Ok(())
}
