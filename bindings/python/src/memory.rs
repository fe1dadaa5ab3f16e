//! Farlane's memory, as a buffer that keeps it alive.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use farlane_fabric::parts::lock;
use farlane_fabric::{Domain, Region, Rights};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::bytes::{Bytes, Span};
use crate::calls::raise;

/// Bytes of a region, a message or a pool.
#[pyclass(frozen, module = "farlane._native")]
pub struct Memory {
    span: Span,
    _owner: Box<dyn Send + Sync>,
}

impl Memory {
    /// # Safety
    /// The span stays mapped for as long as `owner` lives.
    pub unsafe fn new(span: Span, owner: Box<dyn Send + Sync>) -> Self {
        Self { span, _owner: owner }
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Span { start, len, is_writable } = this.get().span;
        // SAFETY: Python gives a view to fill, which then holds a reference to this object.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                start.as_ptr().cast(),
                len as _,
                (!is_writable).into(),
                flags,
            )
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

/// The bytes of any buffer or tensor.
#[pyfunction]
pub fn bytes_of(data: &Bound<PyAny>) -> PyResult<Memory> {
    let bytes = Bytes::of(data)?;
    // SAFETY: they hold their memory in place.
    Ok(unsafe { Memory::new(bytes.span, Box::new(bytes.keep(data.py())?)) })
}

/// Each allocation, by its address. So it is known through any library's view of it.
static ALLOCATIONS: Mutex<BTreeMap<usize, Weak<Region>>> = Mutex::new(BTreeMap::new());

struct Allocation(Arc<Region>);

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(&ALLOCATIONS).remove(&self.0.as_ptr().addr());
    }
}

#[pyfunction]
pub fn allocate(size: usize) -> PyResult<Memory> {
    let region =
        Arc::new(Domain::new().and_then(|it| it.allocate(size, Rights::all())).map_err(raise)?);
    lock(&ALLOCATIONS).insert(region.as_ptr().addr(), Arc::downgrade(&region));
    // SAFETY: a region's bytes stay for as long as it does.
    Ok(unsafe { Memory::new(Span::new(region.as_ptr(), size, true), Box::new(Allocation(region))) })
}

/// The allocation that this is all of.
pub fn allocation_of(span: Span) -> Option<Arc<Region>> {
    let region = lock(&ALLOCATIONS).get(&span.start.addr().get())?.upgrade();
    region.filter(|region| region.len() == span.len)
}
