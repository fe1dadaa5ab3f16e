"""Arrays kept in a pool."""

import ast
import math
from collections.abc import Iterator, MutableMapping
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import ArrayLike, DTypeLike

from . import _arrays, _native
from ._arrays import Array, Shape
from .errors import InvalidError


def _dtype(described: Any) -> np.dtype[Any]:
    return _arrays.as_dtype(described if isinstance(described, str) else descr_to_dtype(described))


class Pool(MutableMapping[str, Array]):
    """Named arrays in a file, which are changed in place and after any crash are as of a `commit`.

    It has one writer, for which another waits up to `timeout`, and any number of readers.
    Closing it discards what was not committed. Its arrays stay usable, apart from the file.
    """

    def __init__(
        self, path: str | PathLike[str], *, read_only: bool = False, timeout: float | None = 0.0
    ) -> None:
        self._native = _native.Pool(path, not read_only, read_only, timeout)

    def zeros(self, name: str, shape: Shape, dtype: DTypeLike = "float64") -> Array:
        """The array of this name, which is made of zeros if there is none."""
        shape, dtype = _arrays.as_shape(shape), _arrays.as_dtype(dtype)
        if name not in self:
            self._create(name, shape, dtype)
        array = self[name]
        if (array.shape, array.dtype) != (shape, dtype):
            kept = f"{array.shape} of {array.dtype}"
            raise InvalidError(f"{name!r} is {kept}, not {shape} of {dtype}; assign it anew")
        return array

    def _create(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        dtype = _arrays.as_dtype(dtype)
        # NumPy's own description knows the types of ml_dtypes only as bytes.
        described = dtype.name if dtype.isbuiltin == 2 else dtype_to_descr(dtype)
        if _dtype(described) != dtype:
            raise InvalidError(f"a pool cannot record {dtype}; keep each field as an array")
        self._native.create(name, repr((described, shape)), math.prod(shape) * dtype.itemsize)

    def __getitem__(self, name: str) -> Array:
        found = self._native.get(name) if isinstance(name, str) else None
        if found is None:
            raise KeyError(name)
        described, shape = ast.literal_eval(found[0])
        return _arrays.view(found[1], _dtype(described), shape)

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        """Copies it in: in place, if the shape and the type stay the same."""
        value, old = np.asarray(value), self.get(name)
        if old is None or (old.shape, old.dtype) != (value.shape, value.dtype):
            del old
            self._create(name, value.shape, value.dtype)
        self[name][...] = value

    def __delitem__(self, name: str) -> None:
        if not self._native.remove(name):
            raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._native.names())

    def __len__(self) -> int:
        return len(self._native.names())

    def clear(self) -> None:
        for name in self:
            del self[name]

    def pop(self, name: str, /, *default: Array) -> Array:  # type: ignore[override]
        """Gives a copy, since the array itself ends."""
        if default and name not in self:
            return default[0]
        copy = self[name].copy()
        del self[name]
        return copy

    def popitem(self) -> tuple[str, Array]:
        for name in self:
            return name, self.pop(name)
        raise KeyError("the pool is empty")

    @property
    def generation(self) -> int:
        """The number of the commit that it has."""
        return self._native.generation()

    def commit(self) -> None:
        """Makes all changes durable at once. No thread may write to an array meanwhile."""
        self._native.commit()

    def rollback(self) -> None:
        """Takes every array back to the last commit."""
        self._native.rollback()

    def refresh(self) -> None:
        """Takes a reader to the latest commit. Ask again for arrays that may have been replaced."""
        self._native.refresh()

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
