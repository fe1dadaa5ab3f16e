//! The memory of a Python object, with no copy.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use farlane_failure::Status;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::calls::raise;
use crate::dlpack;

/// Python lets any thread change a buffer at any time. Like `readinto`, farlane only ever copies
/// such bytes, and promises nothing of those that the program changes meanwhile.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: NonNull<u8>,
    pub len: usize,
    pub is_writable: bool,
}

// SAFETY: it is only an address. Whoever holds one also holds what keeps the memory there.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    pub fn new(start: *const u8, len: usize, is_writable: bool) -> Self {
        Self {
            start: NonNull::new(start.cast_mut()).unwrap_or(NonNull::dangling()),
            len,
            is_writable,
        }
    }

    pub fn check_writable(self) -> PyResult<()> {
        let refusal = || {
            raise(Status::Invalid.because("the buffer is read-only; give one that can be written"))
        };
        self.is_writable.then_some(()).ok_or_else(refusal)
    }
}

enum Keeper {
    Buffer(ffi::Py_buffer),
    Capsule(#[expect(dead_code, reason = "its destructor frees the tensor")] Py<PyAny>),
}

/// It is dropped with the GIL.
#[pyclass(frozen)]
pub struct Bytes {
    pub span: Span,
    keeper: Keeper,
}

// SAFETY: the view is touched only when it is dropped.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

pub fn not_contiguous() -> PyErr {
    raise(Status::Invalid.because(
        "the data is not contiguous in C's order; use numpy.ascontiguousarray or Tensor.contiguous",
    ))
}

/// The bytes of such an array are addresses, which must be neither overwritten nor sent.
fn refuse_objects(array: &Bound<PyAny>) -> PyResult<()> {
    let py = array.py();
    let Some(dtype) = array.getattr_opt(intern!(py, "dtype"))? else { return Ok(()) };
    match dtype.getattr_opt(intern!(py, "hasobject"))? {
        Some(has) if has.is_truthy()? => Err(raise(Status::Invalid.because(format_args!(
            "items of {dtype} have no bytes of their own; use a type of fixed size"
        )))),
        _ => Ok(()),
    }
}

impl Bytes {
    #[inline]
    pub fn of(object: &Bound<PyAny>) -> PyResult<Self> {
        let mut view = MaybeUninit::uninit();
        // SAFETY: the object is alive, and on success the view is set. A simple one does not point
        // into itself. No format is asked for, since bfloat16 has none.
        unsafe {
            if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return Self::of_tensor(object);
            }
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_SIMPLE) != 0 {
                let (py, cause) = (object.py(), PyErr::fetch(object.py()));
                if !cause.to_string().contains("contiguous") {
                    return if object.hasattr("__dlpack__")? {
                        Self::of_tensor(object)
                    } else {
                        Err(cause)
                    };
                }
                let error = not_contiguous();
                error.set_cause(py, Some(cause));
                return Err(error);
            }
            let view = view.assume_init();
            let span = Span::new(view.buf.cast(), view.len as usize, view.readonly == 0);
            let may_have_objects = view.itemsize as usize >= size_of::<usize>();
            let bytes = Self { span, keeper: Keeper::Buffer(view) };
            if may_have_objects { refuse_objects(object).map(|()| bytes) } else { Ok(bytes) }
        }
    }

    #[inline]
    pub fn to_fill(object: &Bound<PyAny>) -> PyResult<Self> {
        Self::of(object).and_then(|bytes| bytes.span.check_writable().map(|()| bytes))
    }

    fn of_tensor(object: &Bound<PyAny>) -> PyResult<Self> {
        if object.hasattr(intern!(object.py(), "__dlpack__"))? {
            let (span, capsule) = dlpack::borrow(object)?;
            Ok(Self { span, keeper: Keeper::Capsule(capsule.unbind()) })
        } else if object.hasattr("__cuda_array_interface__")? {
            Err(dlpack::not_on_the_host())
        } else {
            let kind = object.get_type().name()?;
            Err(PyTypeError::new_err(format!("expected bytes, an array or a tensor, not {kind}")))
        }
    }

    #[inline]
    pub fn get(&self) -> &[u8] {
        // SAFETY: the keeper holds the memory in place.
        unsafe { slice::from_raw_parts(self.span.start.as_ptr(), self.span.len) }
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut [u8] {
        assert!(self.span.is_writable);
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.span.start.as_ptr(), self.span.len) }
    }

    pub fn keep(self, py: Python) -> PyResult<Kept> {
        Py::new(py, self).map(Kept)
    }
}

impl Drop for Bytes {
    #[inline]
    fn drop(&mut self) {
        if let Keeper::Buffer(view) = &mut self.keeper {
            // SAFETY: the view was filled in, and this thread has the GIL.
            unsafe { ffi::PyBuffer_Release(view) };
        }
    }
}

/// Bytes that any thread may drop. They are let go of when a thread next has the GIL.
pub struct Kept(Py<Bytes>);

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        self.0.get().get()
    }
}

impl AsMut<[u8]> for Kept {
    fn as_mut(&mut self) -> &mut [u8] {
        let Span { start, len, .. } = self.0.get().span;
        // SAFETY: a region takes just the address, and has no right to write read-only bytes.
        unsafe { slice::from_raw_parts_mut(start.as_ptr(), len) }
    }
}
