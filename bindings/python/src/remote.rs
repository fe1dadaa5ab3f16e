//! One-sided operations on a peer's region.

use std::time::Duration;

use farlane_fabric::{Block, Connection, Domain, Error, Import, Rights, limits};
use farlane_failure::Status;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::bytes::{Bytes, Span};
use crate::calls::{blocking, raise, seconds};
use crate::handle::Handle;
use crate::memory::Memory;

/// A region of another process. Offsets are in bytes, and each call returns when it is done.
#[pyclass(frozen, subclass, module = "farlane._native")]
pub struct Remote {
    open: Handle<(Connection, Import)>,
    base: u64,
    /// Its length in bytes.
    #[pyo3(get)]
    size: u64,
    /// "shm", "verbs", "ofi" or "tcp".
    #[pyo3(get)]
    lane: &'static str,
    /// Whether it is in this process's memory too, so that `view` works.
    #[pyo3(get)]
    is_mapped: bool,
}

impl Remote {
    #[inline]
    fn at<T: Send>(
        &self,
        py: Python,
        offset: u64,
        work: impl FnOnce(&mut Connection, &Import, u64) -> farlane_fabric::Result<T> + Send,
    ) -> PyResult<T> {
        let address = self.base.saturating_add(offset);
        self.open.with(py, |(connection, import)| Ok(work(connection, import, address)?))
    }

    /// `table` has three words for each.
    fn blocks(&self, table: &Bound<PyAny>) -> PyResult<Vec<Block>> {
        let block = |row: &[[u8; 8]; 3]| {
            let [local, remote, len] = row.map(u64::from_ne_bytes);
            Block {
                local: local as usize,
                remote: self.base.saturating_add(remote),
                len: len as usize,
            }
        };
        Ok(Bytes::of(table)?.get().as_chunks().0.as_chunks().0.iter().map(block).collect())
    }
}

#[pymethods]
impl Remote {
    #[new]
    fn new(py: Python, address: &str, key: Option<&str>, timeout: Option<f64>) -> PyResult<Self> {
        let timeout = seconds(timeout)?;
        let (connection, import) = blocking(py, || {
            let Some(key) = key else {
                return Ok(Domain::new()?.open(address, timeout)?.into_parts());
            };
            let (descriptor, mut connection) =
                (key.parse()?, Domain::new()?.connect(address, timeout)?);
            connection.set_timeout(Some(timeout.max(limits::HANDSHAKE_TIME)));
            let import = connection.import(&descriptor)?;
            connection.set_timeout(None);
            Ok((connection, import))
        })?;
        Ok(Self {
            base: import.descriptor().base(),
            size: import.descriptor().len(),
            lane: connection.lane().name(),
            is_mapped: import.as_ptr().is_some(),
            open: Handle::new((connection, import)),
        })
    }

    /// Fills `out` from the region.
    fn read_at(&self, offset: u64, out: &Bound<PyAny>) -> PyResult<()> {
        let mut bytes = Bytes::to_fill(out)?;
        let bytes = bytes.get_mut();
        self.at(out.py(), offset, |connection, import, address| {
            connection.read(import, address, bytes)
        })
    }

    /// Gives so many of its bytes.
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        size: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        if offset.saturating_add(size as u64) > self.size {
            let text = format!(
                "{size} bytes at {offset} overrun the region of {}; stay inside it",
                self.size
            );
            return Err(raise(Status::OutOfRange.because(text)));
        }
        PyBytes::new_with(py, size, |bytes| {
            self.at(py, offset, |connection, import, address| {
                connection.read(import, address, bytes)
            })
        })
    }

    /// Copies `data` into the region.
    fn write_at(&self, offset: u64, data: &Bound<PyAny>) -> PyResult<()> {
        let bytes = Bytes::of(data)?;
        self.at(data.py(), offset, |connection, import, address| {
            connection.write(import, address, bytes.get())
        })
    }

    fn _read_blocks(&self, out: &Bound<PyAny>, table: &Bound<PyAny>) -> PyResult<()> {
        let (mut bytes, blocks) = (Bytes::to_fill(out)?, self.blocks(table)?);
        let bytes = bytes.get_mut();
        self.at(out.py(), 0, |connection, import, _| connection.read_blocks(import, &blocks, bytes))
    }

    fn _write_blocks(&self, data: &Bound<PyAny>, table: &Bound<PyAny>) -> PyResult<()> {
        let (bytes, blocks) = (Bytes::of(data)?, self.blocks(table)?);
        self.at(data.py(), 0, |connection, import, _| {
            connection.write_blocks(import, &blocks, bytes.get())
        })
    }

    fn _memory(&self, py: Python) -> PyResult<Memory> {
        let import = self.at(py, 0, |_, import, _| Ok(import.clone()))?;
        let start = import.as_ptr().ok_or_else(|| {
            raise(Status::Invalid.because(
                "the region is not mapped here; use read_at, or have an owner on this host publish a \
                 file or all of an array from farlane.zeros",
            ))
        })?;
        let is_writable = import.descriptor().rights().contains(Rights::REMOTE_WRITE);
        // SAFETY: an import keeps its mapping.
        Ok(unsafe {
            Memory::new(Span::new(start, self.size as usize, is_writable), Box::new(import))
        })
    }

    /// Adds to an aligned 64-bit word, wrapping, and gives its earlier value.
    fn fetch_add(&self, py: Python, offset: u64, addend: i128) -> PyResult<u64> {
        self.at(py, offset, |connection, import, address| {
            connection.fetch_add(import, address, addend as u64)
        })
    }

    /// Sets such a word to `new` if it is `expected`, and gives its earlier value.
    fn compare_swap(&self, py: Python, offset: u64, expected: u64, new: u64) -> PyResult<u64> {
        self.at(py, offset, |connection, import, address| {
            connection.compare_swap(import, address, expected, new)
        })
    }

    /// Gives the owner's `wait` this value, after every earlier write. It returns when that has
    /// arrived, or the owner has closed.
    fn notify(&self, py: Python, value: u64) -> PyResult<()> {
        self.at(py, 0, |connection, _, _| {
            connection.notify(value)?;
            // An owner may well close as soon as it is told.
            connection.flush().or_else(|it| if it == Error::Closed { Ok(()) } else { Err(it) })
        })
    }

    /// Limits each later call. One that times out or is interrupted ends the connection.
    fn set_timeout(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        let timeout = Some(seconds(timeout)?).filter(|&it| it != Duration::MAX);
        self.open.with(py, |(connection, _)| {
            connection.set_timeout(timeout);
            Ok(())
        })
    }

    /// Ends the connection. Views stay.
    fn close(&self, py: Python) -> PyResult<()> {
        self.open.discard(py)
    }
}
