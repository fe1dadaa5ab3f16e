//! A published region, as an end of a copy.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farlane::{Address, Domain, Error, Lane, Remote, Rights};
use indicatif::ProgressBar;

use super::Writer;
use super::pump::{Sink, Source, Window};

/// How much is written from a mapping between looks at its owner.
const CHUNK: usize = 4 << 20;

pub struct Region {
    remote: Remote,
    len: u64,
    complaint: String,
}

impl Region {
    pub fn open(address: &Address, timeout: Duration) -> Result<Self> {
        let mut remote = Domain::new()?.open(&address.to_string(), timeout)?;
        if let Some(why) = remote.parts().1.why_served() {
            tracing::warn!("the owner's processor serves this copy, not its device: {why}");
        }
        Ok(Self {
            len: remote.len(),
            remote,
            complaint: format!("the copy of {address} is incomplete"),
        })
    }

    /// Opens a region that is to take `len` bytes from its start.
    pub fn to_fill(address: &Address, len: Option<u64>, timeout: Duration) -> Result<Self> {
        let mut region = Self::open(address, timeout)?;
        let rights = region.remote.parts().1.descriptor().rights();
        ensure!(rights.contains(Rights::REMOTE_WRITE), Error::Denied(Rights::REMOTE_WRITE));
        let (len, room) = (len.unwrap_or(0), region.len);
        ensure!(len <= room, "the source has {len} bytes, and the region only {room}");
        Ok(region)
    }

    /// The bytes move once, from the owner's pages to the file's.
    fn write_from(
        &mut self,
        mapping: *const u8,
        file: &Writer,
        progress: &ProgressBar,
    ) -> Result<u64> {
        let (mut offset, len) = (0, self.len as usize);
        while offset < len {
            // Reading nothing checks the right, and that the owner has not gone or revoked the key.
            self.remote.read_at(0, &mut []).with_context(|| self.complaint.clone())?;
            // SAFETY: the range lies in the mapping, which `remote` keeps. The kernel reads it, so
            // a file that has shrunk gives an error and not a signal.
            let written = unsafe { file.append(mapping.add(offset), CHUNK.min(len - offset)) }?;
            offset += written.ok_or(Error::Fault).with_context(|| self.complaint.clone())?;
            progress.set_position(offset as u64);
        }
        Ok(self.len)
    }
}

impl Source for Region {
    fn len(&self) -> Option<u64> {
        Some(self.len)
    }

    fn lane(&self) -> Option<Lane> {
        Some(self.remote.lane())
    }

    fn fill(&mut self, window: &mut Window) -> Result<()> {
        window.plan(self.len, |offset| Ok(Some(offset..self.len)))?;
        window
            .each(|offset, bytes| Ok(self.remote.read_at(offset, bytes)?))
            .with_context(|| self.complaint.clone())
    }

    fn write_to(&mut self, file: &Writer, progress: &ProgressBar) -> Option<Result<u64>> {
        let mapping = self.remote.parts().1.as_ptr()?;
        Some(self.write_from(mapping, file, progress))
    }
}

impl Sink for Region {
    fn lane(&self) -> Option<Lane> {
        Source::lane(self)
    }

    fn put(&mut self, window: &mut Window) -> Result<()> {
        window
            .spell_out(|offset, bytes| Ok(self.remote.write_at(offset, bytes)?))
            .context("the region holds only part of the source")
    }

    fn read_back(&mut self, len: u64) -> Result<&mut dyn Source> {
        (self.len, self.complaint) = (len, "cannot read the copy back".into());
        Ok(self)
    }

    /// Notifies the region's owner of the length.
    fn finish(mut self: Box<Self>, len: u64) -> Result<()> {
        self.remote.notify(len)?;
        match self.remote.flush() {
            // The bytes are in place, and an owner may well close as soon as it is told so.
            Ok(()) | Err(Error::Closed) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
