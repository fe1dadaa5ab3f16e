//! The owner's side of regions.

use std::fs::File;
use std::path::PathBuf;

use farlane_fabric::{self as fabric, Domain, Region, Rights};
use farlane_failure::Failure;
use pyo3::prelude::*;

use crate::bytes::Bytes;
use crate::calls::{blocking, raise, seconds};
use crate::handle::Handle;
use crate::memory::allocation_of;

#[pyclass(frozen, module = "farlane._native")]
pub struct Publication {
    open: Handle<(fabric::Publication, Vec<Region>)>,
    #[pyo3(get)]
    address: String,
    /// The descriptor of each region, and last of the one at the address.
    #[pyo3(get)]
    keys: Vec<String>,
}

fn region(domain: &Domain, data: &Bound<PyAny>, writable: bool) -> PyResult<Region> {
    let mut rights = Rights::REMOTE_READ;
    rights.set(Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC, writable);
    if data.hasattr("__fspath__")? {
        let path: PathBuf = data.extract()?;
        let file = File::options().read(true).write(writable).open(&path).map_err(|error| {
            let text = format!("cannot open {}: {error}", path.display());
            raise(Failure { text, ..error.into() })
        })?;
        return domain.map_file(file, rights).map_err(raise);
    }
    let bytes = if writable { Bytes::to_fill(data) } else { Bytes::of(data) }?;
    if !bytes.span.start.addr().get().is_multiple_of(8) {
        rights -= Rights::REMOTE_ATOMIC;
    }
    match allocation_of(bytes.span) {
        Some(allocation) => allocation.alias(domain, rights),
        None => domain.register(bytes.keep(data.py())?, rights),
    }
    .map_err(raise)
}

#[pymethods]
impl Publication {
    /// `catalog` makes one more region, which is read-only, of the others' keys.
    #[new]
    fn new(
        py: Python,
        address: &str,
        items: Vec<Bound<PyAny>>,
        writable: bool,
        catalog: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        let domain = Domain::new().map_err(raise)?;
        let mut regions =
            items.iter().map(|it| region(&domain, it, writable)).collect::<PyResult<Vec<_>>>()?;
        let keys = |regions: &[Region]| {
            regions.iter().map(|it| it.descriptor().to_string()).collect::<Vec<_>>()
        };
        if let Some(catalog) = catalog {
            regions.push(region(&domain, &catalog.call1((keys(&regions),))?, false)?);
        }
        let open =
            blocking(py, || Ok(domain.publish(address, regions.last().expect("there is one"))?))?;
        Ok(Self {
            address: open.address().to_string(),
            keys: keys(&regions),
            open: Handle::new((open, regions)),
        })
    }

    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<u64> {
        self.open.wait(py, seconds(timeout)?, |(open, _), time| Ok(open.wait_timeout(time)?.value))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.open.discard(py)
    }
}
