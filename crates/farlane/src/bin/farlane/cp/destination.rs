//! A file that appears whole or not at all.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::TempPath;

pub struct Destination {
    pub file: File,
    /// Where the file goes when it is finished, unless it is a pipe or a device.
    path: Option<PathBuf>,
    /// Its name until then, on a file system that cannot make a file with none.
    partial: Option<TempPath>,
    /// The file that it will replace, whose lock keeps a node from serving it meanwhile.
    _old: Option<File>,
}

/// Opening what is there refuses a file that is not this user's to overwrite.
fn open_unless_served(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).open(path)?;
    if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
        return Err(io::Error::other(
            "a node is serving it, or another program has locked it; copy to its far:// address \
             with --force, or stop that program",
        ));
    }
    Ok(file)
}

fn partial_names() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".farlane-").suffix(".partial").permissions(fs::Permissions::from_mode(0o666));
    builder
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Destination {
    pub fn standard_output() -> io::Result<Self> {
        Ok(Self {
            file: io::stdout().as_fd().try_clone_to_owned()?.into(),
            path: None,
            partial: None,
            _old: None,
        })
    }

    pub fn create(path: &Path) -> io::Result<Self> {
        let (path, old) = match open_unless_served(path) {
            Ok(file) if !file.metadata()?.is_file() => {
                return Ok(Self { file, path: None, partial: None, _old: None });
            }
            Ok(file) => (fs::canonicalize(path)?, Some(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => (path.into(), None),
            Err(error) => return Err(error),
        };
        let directory = directory_of(&path);
        let (file, partial) = match File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_TMPFILE)
            .open(directory)
        {
            Ok(file) => (file, None),
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let (file, partial) = partial_names().tempfile_in(directory)?.into_parts();
                (file, Some(partial))
            }
            Err(error) => return Err(error),
        };
        if let Some(old) = &old {
            file.set_permissions(old.metadata()?.permissions())?;
        }
        Ok(Self { file, path: Some(path), partial, _old: old })
    }

    /// Whether it is a new file, and not a pipe or a device.
    pub fn is_fresh(&self) -> bool {
        self.path.is_some()
    }

    /// Makes the bytes durable and only then gives them the name, so that not even a power cut
    /// leaves a part under it.
    pub fn finish(self) -> io::Result<()> {
        let Some(path) = self.path else {
            let is_device = self.file.metadata()?.file_type().is_block_device();
            return if is_device { self.file.sync_data() } else { Ok(()) };
        };
        self.file.sync_data()?;
        let nameless = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |name: &Path| Ok(linkat(CWD, &nameless, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let partial = match self.partial {
            Some(partial) => partial,
            None => partial_names().make_in(directory_of(&path), link)?.into_temp_path(),
        };
        partial.persist(&path)?;
        File::open(directory_of(&path)).map_or(Ok(()), |directory| directory.sync_all())
    }
}
