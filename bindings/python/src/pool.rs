//! Named arrays in a typed pool.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farlane_fabric::parts::lock;
use farlane_failure::{Result, Status};
use farlane_pool::{self as pool, Map, Options, Source, Text, Vector, stored};
use pyo3::prelude::*;

use crate::bytes::Span;
use crate::calls::{blocking, in_slices, seconds};
use crate::handle::Handle;
use crate::memory::Memory;

const ROOT: &str = "arrays";
const LAYOUT: u32 = 1;
/// How often it looks whether another writer has closed the pool.
const RETRY: Duration = Duration::from_millis(5);

stored! {
    struct Array {
        /// Its dtype and its shape, as the package writes them.
        header: Text,
        bytes: Vector<u8>,
    }
}

impl Array {
    fn free(self, pool: &mut pool::Pool) -> pool::Result<()> {
        self.header.free(pool).and(self.bytes.free(pool))
    }
}

type Arrays = Map<Text, Array>;

struct Open {
    /// Views keep it mapped.
    pool: Arc<Mutex<pool::Pool>>,
    is_writer: bool,
    /// The views of each array count in here.
    views: HashMap<String, Arc<()>>,
    /// The arrays that a rollback would end.
    fresh: HashSet<String>,
}

impl Open {
    fn check_unviewed(&self, name: &str) -> Result<()> {
        match self.views.get(name).map(Arc::strong_count) {
            Some(2..) => Err(Status::Busy.because(format_args!(
                "that would end the array {name:?}, which is still in use; delete its views first"
            ))),
            _ => Ok(()),
        }
    }

    fn change<T>(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut pool::Pool, Arrays) -> pool::Result<T>,
    ) -> Result<T> {
        if !self.is_writer {
            return Err(pool::Error::ReadOnly.into());
        }
        self.check_unviewed(name)?;
        self.views.remove(name);
        let pool = &mut *lock(&self.pool);
        Ok(pool.root_or_insert(ROOT, LAYOUT, Map::new).and_then(|arrays| edit(pool, arrays))?)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if Arc::strong_count(&self.pool) > 1 {
            let _ = self.pool.try_lock().map(|mut pool| pool.stop_writing());
        }
    }
}

#[pyclass(frozen, module = "farlane._native")]
pub struct Pool(Handle<Open>);

#[pymethods]
impl Pool {
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        create: bool,
        read_only: bool,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let (options, timeout) =
            (Options::new().create(create).read_only(read_only), seconds(timeout)?);
        let attempt = |time: Duration| match pool::Pool::open(&path, &options) {
            Err(error @ pool::Error::Busy) => {
                std::thread::sleep(time.min(RETRY));
                Err(Status::TimedOut.because(error))
            }
            opened => Ok(opened?),
        };
        let pool = blocking(py, || {
            in_slices(timeout, attempt).map_err(|mut failure| {
                failure.status =
                    if failure.status == Status::TimedOut { Status::Busy } else { failure.status };
                failure.text = format!("{}: {}", path.display(), failure.text);
                failure
            })
        })?;
        let (pool, (views, fresh)) = (Arc::new(pool.into()), Default::default());
        Ok(Self(Handle::new(Open { pool, is_writer: !read_only, views, fresh })))
    }

    fn names(&self, py: Python) -> PyResult<Vec<String>> {
        self.0.with(py, |open| {
            let pool = &*lock(&open.pool);
            let Some(arrays) = pool.root::<Arrays>(ROOT, LAYOUT)? else { return Ok(Vec::new()) };
            arrays.iter(pool)?.map(|entry| Ok(entry?.0.get(pool)?.into())).collect()
        })
    }

    fn get(&self, py: Python, name: &str) -> PyResult<Option<(String, Memory)>> {
        self.0.with(py, |open| {
            let pool = &mut *lock(&open.pool);
            let found = pool.root::<Arrays>(ROOT, LAYOUT)?.map(|arrays| arrays.get(pool, name));
            let Some(array) = found.transpose()?.flatten() else { return Ok(None) };
            let bytes = array.bytes.items_mut(pool)?;
            let span = Span::new(bytes.as_mut_ptr(), bytes.len(), open.is_writer);
            let owner = (open.pool.clone(), open.views.entry(name.into()).or_default().clone());
            // SAFETY: a pool grows in place, and only a rollback unmaps anything: the fresh arrays.
            Ok(Some((array.header.get(pool)?.into(), unsafe {
                Memory::new(span, Box::new(owner))
            })))
        })
    }

    /// It takes the place of any other of that name.
    fn create(&self, py: Python, name: &str, header: &str, size: u64) -> PyResult<()> {
        self.0.with(py, |open| {
            open.change(name, |pool, arrays| {
                let bytes = Vector::zeros(pool, size)?;
                let array = Array {
                    header: Text::new(pool, header).inspect_err(|_| _ = bytes.free(pool))?,
                    bytes,
                };
                let replaced =
                    arrays.insert(pool, name, array).inspect_err(|_| _ = array.free(pool))?;
                replaced.map_or(Ok(()), |old| old.free(pool))
            })?;
            open.fresh.insert(name.into());
            Ok(())
        })
    }

    fn remove(&self, py: Python, name: &str) -> PyResult<bool> {
        self.0.with(py, |open| {
            open.change(name, |pool, arrays| {
                Ok(arrays.remove(pool, name)?.map(|it| it.free(pool)).transpose()?.is_some())
            })
        })
    }

    fn commit(&self, py: Python) -> PyResult<()> {
        self.0.with(py, |open| Ok(lock(&open.pool).commit().map(|()| open.fresh.clear())?))
    }

    fn rollback(&self, py: Python) -> PyResult<()> {
        self.0.with(py, |open| {
            open.fresh.iter().try_for_each(|name| open.check_unviewed(name))?;
            Ok(lock(&open.pool).rollback().map(|()| open.fresh.clear())?)
        })
    }

    fn refresh(&self, py: Python) -> PyResult<()> {
        self.0.with(py, |open| Ok(lock(&open.pool).refresh()?))
    }

    fn generation(&self, py: Python) -> PyResult<u64> {
        self.0.with(py, |open| Ok(lock(&open.pool).generation()))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.discard(py)
    }
}
