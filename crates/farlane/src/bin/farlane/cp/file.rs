//! Files, devices and pipes, as the ends of a copy.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, SeekFrom, fadvise, seek};
use rustix::io::Errno;

use super::destination::Destination;
use super::pump::{Sink, Source, Window};
use crate::output::quoted;

pub struct Reader {
    file: File,
    /// `None` if it can only be read through to its end.
    len: Option<u64>,
    complaint: String,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let complaint = format!("cannot read {}", quoted(path.display()));
        let open = || {
            let mut file = match path.as_os_str() == "-" {
                true => io::stdin().as_fd().try_clone_to_owned()?.into(),
                false => File::open(path)?,
            };
            let kind = file.metadata()?.file_type();
            if kind.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            // The files of /proc and /sys say nothing true of their length, and take no space.
            let is_sized = kind.is_block_device()
                || (kind.is_file() && rustix::fs::fstatfs(&file)?.f_blocks > 0);
            let is_unread = is_sized && file.stream_position()? == 0;
            let len = is_unread.then(|| file.seek(io::SeekFrom::End(0))).transpose()?;
            io::Result::Ok((file, len))
        };
        let (file, len) = open().context(complaint.clone())?;
        Ok(Self { file, len, complaint })
    }

    fn read_parts(&self, window: &mut Window, len: u64) -> Result<()> {
        window.plan(len, |offset| match seek(&self.file, SeekFrom::Data(offset)) {
            Ok(start) => Ok(Some(start..seek(&self.file, SeekFrom::Hole(start))?)),
            Err(Errno::NXIO) => {
                ensure!(self.file.metadata()?.len() >= len, "it has shrunk meanwhile");
                Ok(None)
            }
            // A block device knows of no holes.
            Err(_) => Ok(Some(offset..len)),
        })?;
        window.each(|offset, bytes| Ok(self.file.read_exact_at(bytes, offset)?))
    }

    fn read_on(&mut self, window: &mut Window) -> Result<()> {
        let mut len = 0;
        while len < window.bytes().len() && self.len.is_none() {
            match self.file.read(&mut window.bytes()[len..])? {
                // A terminal would go on after its end, and a file may have grown.
                0 => self.len = Some(window.offset + len as u64),
                count => len += count,
            }
        }
        window.len = len;
        window.data.push(0..len);
        Ok(())
    }
}

impl Source for Reader {
    fn len(&self) -> Option<u64> {
        self.len
    }

    fn fill(&mut self, window: &mut Window) -> Result<()> {
        match self.len {
            Some(len) => self.read_parts(window, len),
            None => self.read_on(window),
        }
        .with_context(|| self.complaint.clone())
    }
}

pub struct Writer {
    destination: Destination,
    reader: Option<Reader>,
    complaint: String,
}

impl Writer {
    /// In a directory, the file gets the source's `name`.
    pub fn create(path: &Path, name: &str, is_to_verify: bool) -> Result<Self> {
        let is_directory = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let path =
            if is_directory && path.as_os_str() != "-" { path.join(name) } else { path.into() };
        let complaint = format!("cannot write {}", quoted(path.display()));
        let destination = if path.as_os_str() == "-" {
            Destination::standard_output()
        } else {
            Destination::create(&path)
        };
        let destination = destination.context(complaint.clone())?;
        let kind = destination.file.metadata()?.file_type();
        ensure!(
            !is_to_verify || destination.is_fresh() || kind.is_block_device(),
            "{} cannot be read back; leave --verify out",
            quoted(path.display())
        );
        Ok(Self { destination, reader: None, complaint })
    }

    /// Appends bytes that only the kernel touches, and says how many. `None` if they are not there
    /// to be read.
    ///
    /// # Safety
    /// They are mapped.
    pub unsafe fn append(&self, bytes: *const u8, len: usize) -> Result<Option<usize>> {
        // SAFETY: the caller vouches for the bytes.
        let written = unsafe { libc::write(self.destination.file.as_raw_fd(), bytes.cast(), len) };
        match usize::try_from(written).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(None),
            written => written.map(Some).with_context(|| self.complaint.clone()),
        }
    }
}

impl Sink for Writer {
    fn as_file(&self) -> Option<&Writer> {
        Some(self)
    }

    fn put(&mut self, window: &mut Window) -> Result<()> {
        let mut file = &self.destination.file;
        match self.destination.is_fresh() {
            true if window.len == 0 => file.set_len(window.end()).map_err(Into::into),
            true => window.each(|offset, bytes| Ok(file.write_all_at(bytes, offset)?)),
            false => window.spell_out(|_, bytes| Ok(file.write_all(bytes)?)),
        }
        .with_context(|| self.complaint.clone())
    }

    fn read_back(&mut self, len: u64) -> Result<&mut dyn Source> {
        let written = &self.destination.file;
        written.sync_data().with_context(|| self.complaint.clone())?;
        let complaint = String::from("cannot read the copy back");
        let file = match self.destination.is_fresh() {
            true => written.try_clone(),
            false => File::open(format!("/proc/self/fd/{}", written.as_raw_fd())),
        };
        let file = file.context(complaint.clone())?;
        // So that it is the disk that answers.
        let _ = fadvise(&file, 0, None, Advice::DontNeed);
        Ok(self.reader.insert(Reader { file, len: Some(len), complaint }))
    }

    fn finish(self: Box<Self>, _: u64) -> Result<()> {
        self.destination.finish().context(self.complaint)
    }
}
