//! A published region, from the peer's side.

use std::time::Duration;

use super::Connection;
use crate::{Descriptor, Domain, Error, Import, Info, Lane, Result};

/// A region that another process has [published](Domain::publish).
///
/// Its methods take offsets from the region's first byte, whatever the addressing, and return
/// when they are done.
#[derive(Debug)]
pub struct Remote {
    connection: Connection,
    import: Import,
}

impl Domain {
    /// Opens a published region, waiting up to `timeout` for it to appear.
    pub fn open(&self, address: &str, timeout: Duration) -> Result<Remote> {
        let mut connection = self.connect(address, timeout)?;
        connection.set_timeout(Some(timeout.max(crate::limits::HANDSHAKE_TIME)));
        let import = connection.import(&published(address, connection.info())?)?;
        connection.set_timeout(None);
        Ok(Remote { connection, import })
    }
}

/// The descriptor that a publication greets its peers with.
pub(crate) fn published(address: &str, info: &Info) -> Result<Descriptor> {
    Descriptor::from_bytes(&info.greeting).map_err(|_| {
        Error::invalid(format!("{address} is a listener, not a region; use `connect`"))
    })
}

/// An offset that is too large gives an address that is, and so the usual error.
#[inline]
pub(crate) fn address_in(import: &Import, offset: u64) -> u64 {
    import.descriptor().base().saturating_add(offset)
}

impl Remote {
    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.import.descriptor().len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The lane that was taken.
    pub fn lane(&self) -> Lane {
        self.connection.lane()
    }

    /// Who the owner is, which lane was taken, and why no faster one.
    pub fn info(&self) -> &Info {
        self.connection.info()
    }

    /// Fills `bytes` from the region.
    #[inline]
    pub fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.connection.read(&self.import, address_in(&self.import, offset), bytes)
    }

    /// Copies `bytes` into the region.
    #[inline]
    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.connection.write(&self.import, address_in(&self.import, offset), bytes)
    }

    /// Adds to the 64-bit word at `offset`, and gives its earlier value.
    #[inline]
    pub fn fetch_add(&mut self, offset: u64, addend: u64) -> Result<u64> {
        self.connection.fetch_add(&self.import, address_in(&self.import, offset), addend)
    }

    /// Sets the 64-bit word at `offset` to `new` if it is `expected`, and gives its earlier value.
    #[inline]
    pub fn compare_swap(&mut self, offset: u64, expected: u64, new: u64) -> Result<u64> {
        self.connection.compare_swap(&self.import, address_in(&self.import, offset), expected, new)
    }

    /// Gives the owner's [`wait`](crate::Publication::wait) this value.
    pub fn notify(&mut self, value: u64) -> Result<()> {
        self.connection.notify(value)
    }

    /// Waits until every earlier notification has arrived.
    pub fn flush(&mut self) -> Result<()> {
        self.connection.flush()
    }

    /// See [`Connection::set_timeout`].
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.connection.set_timeout(timeout);
    }

    /// The connection and the import, to [`run`](Connection::run) any other operation.
    pub fn parts(&mut self) -> (&mut Connection, &Import) {
        (&mut self.connection, &self.import)
    }

    /// The same, to keep.
    pub fn into_parts(self) -> (Connection, Import) {
        (self.connection, self.import)
    }
}
