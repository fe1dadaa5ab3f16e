//! Making a file that appears whole or not at all.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
use rustix::io::Errno;

use super::{Disk, Storage, above_stdio};

/// Fills a file that has no name, and then gives it one. It replaces nothing.
pub fn create(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut Storage) -> io::Result<()>,
) -> io::Result<()> {
    let directory = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let write = |file: File| {
        let mut storage = Storage::new(above_stdio(file)?.into());
        fill(&mut storage)?;
        storage.sync().map(|()| storage)
    };
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    match rustix::fs::open(directory, flags, Mode::from_raw_mode(mode)) {
        Ok(file) => {
            let storage = write(file.into())?;
            let nameless = format!("/proc/self/fd/{}", storage.file.as_raw_fd());
            linkat(CWD, nameless, CWD, path, AtFlags::SYMLINK_FOLLOW)?;
            storage.file.sync_all()?;
        }
        // Some file systems have no nameless files. A crash then leaves a stray, which harms nothing.
        Err(Errno::OPNOTSUPP) => {
            let mut builder = tempfile::Builder::new();
            let draft = builder.permissions(Permissions::from_mode(mode)).tempfile_in(directory)?;
            write(draft.as_file().try_clone()?)?;
            draft.persist_noclobber(path)?;
        }
        Err(errno) => return Err(errno.into()),
    }
    File::open(directory)?.sync_all()
}
