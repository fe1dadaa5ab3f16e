//! Tensors, as version 1 of DLPack and its unversioned form lay them out.

use std::ffi::{CStr, c_void};
use std::slice;

use farlane_failure::Status;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use crate::bytes::{Span, not_contiguous};
use crate::calls::raise;

/// The CPU's memory, and that which CUDA or ROCm has pinned there.
const HOST: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In items. It may be null if they are compact.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

pub fn not_on_the_host() -> PyErr {
    raise(Status::Invalid.because(
        "the tensor is on a GPU or another device, and farlane moves host memory only; copy it \
         there first, as with .cpu()",
    ))
}

/// The tensor in a capsule, and its flags.
fn open(capsule: &Bound<PyAny>) -> PyResult<(*mut Tensor, u64)> {
    // SAFETY: these take any object, and a capsule of such a name points at such a structure.
    unsafe {
        let named = |name: &CStr| {
            let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) == 1;
            is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        let versioned = named(c"dltensor_versioned").map(<*mut _>::cast::<Versioned>);
        let versioned = versioned.filter(|&it| (*it).version[0] == 1);
        let found = versioned.map(|it| (&raw mut (*it).tensor, (*it).flags));
        let found = found.or_else(|| named(c"dltensor").map(|it| (it.cast(), 0)));
        found.ok_or_else(|| {
            PyTypeError::new_err("__dlpack__ gave no capsule of DLPack 1 or earlier")
        })
    }
}

/// The capsule is not consumed, and so keeps the tensor for as long as it lives.
pub fn borrow<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Span, Bound<'py, PyAny>)> {
    let (py, export) = (object.py(), intern!(object.py(), "__dlpack__"));
    let (device, _): (i32, i64) =
        object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    if !HOST.contains(&device) {
        return Err(not_on_the_host());
    }
    let capsule =
        match object.call_method(export, (), Some(&[("max_version", (1, 0))].into_py_dict(py)?)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0(export),
            exported => exported,
        }?;
    let (tensor, flags) = open(&capsule)?;
    // SAFETY: the capsule keeps the tensor, whose shape and strides have so many numbers.
    let (tensor, shape, strides) = unsafe {
        let list = |start: *const i64| match start.is_null() {
            true => &[][..],
            false => slice::from_raw_parts(start, (*tensor).dimensions as usize),
        };
        (&*tensor, list((*tensor).shape), list((*tensor).strides))
    };
    let mut count = 1;
    for (axis, &len) in shape.iter().enumerate().rev() {
        if len > 1 && !shape.contains(&0) && strides.get(axis).is_some_and(|&it| it != count) {
            return Err(not_contiguous());
        }
        count *= len;
    }
    let len = (count as usize * usize::from(tensor.bits) * usize::from(tensor.lanes)).div_ceil(8);
    if tensor.data.is_null() && len > 0 {
        return Err(raise(Status::Invalid.because("the tensor has no memory; give a plain one")));
    }
    let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
    Ok((Span::new(start, len, flags & (READ_ONLY | IS_COPIED) == 0), capsule))
}

/// Gives the capsule of an array of integers a type of their size that NumPy cannot export.
#[pyfunction]
pub fn set_type_code(capsule: &Bound<PyAny>, code: u8) -> PyResult<()> {
    // SAFETY: the capsule keeps the tensor, and nothing else has seen it yet.
    open(capsule).map(|(tensor, _)| unsafe { (*tensor).code = code })
}
