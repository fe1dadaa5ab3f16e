//! Kinds of flag that several commands take.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use farlane::Address;

use crate::Misuse;

/// Reads a time such as `250ms`, `1.5 s` or `2 minutes`. A bare number is seconds.
pub fn time(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let spelled = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    seconds.or_else(spelled).ok_or_else(|| "write a time such as 250ms, 5s or 2m".into())
}

/// Reads a size such as `4096`, `4k`, `1GiB` or `1.5 GB`. A bare `k`, `M`, `G` or `T` is a power of
/// 1024, as it is to `dd`, `truncate` and `qemu-img`.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let binary =
        if text.to_lowercase().ends_with(['k', 'm', 'g', 't', 'p', 'e']) { "iB" } else { "" };
    match format!("{text}{binary}").parse::<bytesize::ByteSize>() {
        Ok(size) if size.0 < u64::MAX => Ok(size.0),
        _ => Err("write a size such as 4096, 512M, 1.5GiB or 2 GB".into()),
    }
}

/// Reads a node's address, with or without its `far://`.
pub fn node(text: &str) -> Result<Address, farlane::Error> {
    let text = text.trim();
    if text.starts_with("far:") { text.parse() } else { format!("far://{text}").parse() }
}

/// Reads a file of settings, without the byte-order mark that some editors put first.
pub fn read_settings(path: &Path) -> anyhow::Result<String> {
    const LIMIT: u64 = 1 << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LIMIT + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(
        bytes.len() as u64 <= LIMIT,
        "it is over the limit of 1 MiB; is it the right file?"
    );
    let text =
        String::from_utf8(bytes).map_err(|error| anyhow::anyhow!("{error}; save it as UTF-8"))?;
    anyhow::ensure!(
        !crate::auth::is_secret(&text),
        "it holds a credential; keep that in a file of its own, and name it with `auth`"
    );
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Where to listen besides the local name.
#[derive(Clone, PartialEq, clap::Args)]
pub struct Listen {
    /// Listen on this TCP port too; port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Tell peers this address instead of the one that is bound
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<String>,
    /// Admit anyone on that port and encrypt nothing; peers must say ?insecure too
    #[arg(long, conflicts_with = "auth")]
    pub insecure: bool,
}

impl Listen {
    /// The address that listens under `name` and wherever the flags say.
    pub fn address(&self, name: &str) -> Result<Address, Misuse> {
        if self.listen.is_none() && (self.advertise.is_some() || self.insecure) {
            return Err(Misuse(
                "--advertise and --insecure concern a port; give one with --listen".into(),
            ));
        }
        let mut options = Vec::new();
        if let Some(listen) = &self.listen {
            let (endpoint, more) = listen.split_once('?').unwrap_or((listen, ""));
            options.push(format!("listen={endpoint}"));
            options.extend(more.split('&').filter(|option| !option.is_empty()).map(String::from));
        }
        options.extend(self.advertise.iter().map(|endpoint| format!("advertise={endpoint}")));
        options.extend(self.insecure.then(|| "insecure".into()));
        Address::local(name)
            .and_then(|address| {
                options.iter().try_fold(address, |address, option| address.with_option(option))
            })
            .map_err(|error| Misuse(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_settings_has_a_limit() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read =
            |len| std::fs::write(&file, "#".repeat(len)).map(|()| read_settings(file.path()));
        assert_eq!(read(1 << 20).unwrap().unwrap().len(), 1 << 20);
        assert!(read((1 << 20) + 1).unwrap().unwrap_err().to_string().contains("1 MiB"));
    }

    #[test]
    fn sizes_read_as_people_type_them() {
        for (text, bytes) in [
            ("1001", 1001),
            ("4k", 4096),
            (" 2 M", 2 << 20),
            ("1GiB", 1 << 30),
            ("1.5 GB", 1_500_000_000),
            ("9007199254740993", (1 << 53) + 1),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "big", "1,5G", "k", "99999999999999999999", "99999999P"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_read_as_people_type_them() {
        for (text, millis) in
            [("250ms", 250), ("1.5 s", 1500), (" 2m", 120_000), ("3", 3000), ("0", 0)]
        {
            assert_eq!(time(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1s", "-1", "soon", "inf", "1e99"] {
            assert!(time(text).is_err(), "{text}");
        }
    }
}
