//! Where a credential is.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::{Credential, is_credential};
use crate::limits::MAX_CREDENTIAL_BYTES;
use crate::{Error, Result};

/// A longer path is not shown, since it may be a secret that was put in the wrong place.
const LONGEST_SHOWN: usize = 160;

/// A file that holds a credential, or the credential's own text.
///
/// An address's `auth=PATH` comes first, then `FARLANE_AUTH`, and then the
/// [user's](Self::users_file) file or `/etc/farlane/credential`, if it is there to read. The word
/// `none` in the place of a path means no credential.
#[derive(Clone, PartialEq, Eq)]
pub struct Source(Place);

#[derive(Clone, PartialEq, Eq)]
enum Place {
    File(PathBuf),
    Variable(String),
}

impl Source {
    /// This file.
    pub fn file(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self(Place::File(std::path::absolute(path).unwrap_or_else(|_| path.into())))
    }

    /// Where this process gets its credential for an address that names none.
    pub fn find() -> Option<Self> {
        Self::choose(None)
    }

    /// `~/.config/farlane/credential`, or the same under `XDG_CONFIG_HOME`.
    #[doc(hidden)]
    pub fn users_file() -> Option<PathBuf> {
        let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let base = base.filter(|base| base.is_absolute());
        Some(
            base.or_else(|| Some(std::env::home_dir()?.join(".config")))?
                .join("farlane/credential"),
        )
    }

    pub(super) fn choose(named: Option<&str>) -> Option<Self> {
        let variable = std::env::var_os("FARLANE_AUTH").filter(|value| !value.is_empty());
        let Some(setting) = named.map(OsStr::new).or(variable.as_deref()) else {
            let mut files =
                Self::users_file().into_iter().chain(["/etc/farlane/credential".into()]);
            return files.find(|file| access(file, Access::READ_OK).is_ok()).map(Self::file);
        };
        Self::named(setting)
    }

    /// Reads a setting such as `FARLANE_AUTH`: a path, a credential's text, or `none`.
    #[doc(hidden)]
    pub fn named(setting: &OsStr) -> Option<Self> {
        match setting.to_string_lossy() {
            text if text == "none" => None,
            text if is_credential(&text) => Some(Self(Place::Variable(text.into()))),
            _ => Some(Self::file(setting)),
        }
    }

    /// The file, if it is one.
    pub fn path(&self) -> Option<&Path> {
        if let Place::File(path) = &self.0 { Some(path) } else { None }
    }

    /// Reads and checks it.
    pub fn read(&self) -> Result<Credential> {
        let credential = match &self.0 {
            Place::File(path) => read(path).and_then(|text| text.parse()),
            Place::Variable(text) => text.parse(),
        };
        credential
            .map_err(|why| Error::invalid(format!("cannot use the credential in {self}: {why}")))
    }
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_CREDENTIAL_BYTES as u64 + 1).read_to_string(&mut text))
        .map_err(|error| {
            Error::invalid(format!(
                "{error}; name a file as `farlane auth new` or `issue` wrote it"
            ))
        })?;
    Error::at_most("bytes in a credential", text.len(), MAX_CREDENTIAL_BYTES).map(|()| text)
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Place::File(path) if path.as_os_str().len() <= LONGEST_SHOWN => write!(f, "{path:?}"),
            Place::File(_) => f.write_str("the file that was named"),
            Place::Variable(_) => f.write_str("FARLANE_AUTH"),
        }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Source({self})")
    }
}
