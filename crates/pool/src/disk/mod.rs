//! What the journal needs of a file.

mod dax;
pub mod draft;
#[cfg(test)]
pub mod failing;

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

/// Until the next `sync`, a power cut keeps any part of any write or change of length.
pub trait Disk {
    fn len(&self) -> io::Result<u64>;
    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&mut self, at: u64, bytes: &[u8]) -> io::Result<()>;
    /// Makes these bytes durable, and perhaps no others.
    fn write_durably(&mut self, at: u64, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// What it adds is zeros, and has its blocks. If it fails, the length is as it was.
    fn resize(&mut self, len: u64) -> io::Result<()>;
}

/// A program whose standard output is closed would otherwise print into its pool.
pub fn above_stdio(file: impl Into<OwnedFd>) -> Result<OwnedFd, Errno> {
    let file = file.into();
    if file.as_raw_fd() > 2 { Ok(file) } else { rustix::io::fcntl_dupfd_cloexec(file, 3) }
}

/// A file, written by system calls; or by stores, if it is on persistent memory.
pub struct Storage {
    pub file: File,
    dax: Option<dax::Window>,
}

impl Storage {
    pub fn new(file: File) -> Self {
        Self { dax: dax::Window::of(&file), file }
    }

    fn allocate(&self, from: u64, to: u64) -> io::Result<()> {
        // Beyond this the kernel would send a signal that ends the process.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| to > limit) {
            return Err(Errno::FBIG.into());
        }
        let call = || fallocate(&self.file, FallocateFlags::empty(), from, to - from);
        match rustix::io::retry_on_intr(call) {
            Err(Errno::OPNOTSUPP) => self.file.set_len(to),
            allocated => Ok(allocated?),
        }
    }
}

impl Disk for Storage {
    fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, at)
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        match &mut self.dax {
            Some(window) => window.write(&self.file, at, bytes),
            None => self.file.write_all_at(bytes, at),
        }
    }

    fn write_durably(&mut self, mut at: u64, mut bytes: &[u8]) -> io::Result<()> {
        if self.dax.is_some() {
            return self.write(at, bytes);
        }
        // Unlike `fdatasync`, this leaves the image's changed pages to be written later, together.
        while !bytes.is_empty() {
            let call = || pwritev2(&self.file, &[IoSlice::new(bytes)], at, ReadWriteFlags::DSYNC);
            let count = rustix::io::retry_on_intr(call)?;
            (at, bytes) = (at + count as u64, &bytes[count..]);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn resize(&mut self, len: u64) -> io::Result<()> {
        let before = self.len()?;
        if len <= before {
            return self.file.set_len(len);
        }
        self.allocate(before, len).inspect_err(|_| _ = self.file.set_len(before))
    }
}
