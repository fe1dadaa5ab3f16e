"""NumPy's view of farlane's memory."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _native
from .errors import InvalidError, OutOfRangeError


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _Exporter(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Data: TypeAlias = _Buffer | _Exporter
"""Anything contiguous that has the buffer protocol, or DLPack on the CPU."""

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

# DLPack's, for the types that NumPy does not export.
_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 - it teaches NumPy these names
    found = np.dtype(dtype)
    if found.hasobject or found.itemsize == 0:
        raise InvalidError(f"items of {found} have no bytes of their own; use a type of fixed size")
    if found.shape:
        raise InvalidError(f"items of {found} are arrays; put {found.shape} in the shape instead")
    return found


def as_shape(shape: Shape) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, np.atleast_1d(np.array(shape, dtype=object))))
    if any(length < 0 for length in lengths) or math.prod(filter(None, lengths)) >= 1 << 56:
        raise InvalidError(f"no array has the shape {lengths}")
    return lengths


def view(
    data: Data, dtype: DTypeLike = "uint8", shape: Shape | None = None, offset: int = 0
) -> Array:
    """Any buffer or tensor as an array, which keeps its memory alive. `offset` is in bytes."""
    memory, dtype = memoryview(_native.bytes_of(data)), as_dtype(dtype)
    size = len(memory)
    rest = max(size - offset, 0) // dtype.itemsize
    shape = (rest,) if shape is None else as_shape(shape)
    if not 0 <= offset <= size or math.prod(shape) > rest:
        raise OutOfRangeError(f"{shape} of {dtype} at offset {offset} overrun {size} bytes")
    return np.ndarray(shape, dtype, memory, offset)


def zeros(shape: Shape, dtype: DTypeLike = "float64") -> Array:
    """An array that peers on this host map when it is published, which is the fastest kind."""
    shape, dtype = as_shape(shape), as_dtype(dtype)
    return view(_native.allocate(math.prod(shape) * dtype.itemsize), dtype, shape)


class Tensor:
    """An array for any library's `from_dlpack`, with no copy. It has bfloat16 and float8 too."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> object:
        code = _TYPE_CODES.get(self._array.dtype.name)
        if code is None:
            return self._array.__dlpack__(**options)
        capsule = self._array.view(f"u{self._array.itemsize}").__dlpack__(**options)
        _native.set_type_code(capsule, code)
        return capsule
