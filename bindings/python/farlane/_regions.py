"""Publishing memory, and one-sided operations on it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _arrays, _native
from ._arrays import Array, Data, Shape
from .errors import InvalidError

Item: TypeAlias = Data | PathLike[str]

_CATALOG = b"farlane catalog 1\n"
_LONGEST_CATALOG = 64 << 20


@dataclass(frozen=True)
class Descriptor:
    """All that `open` needs to reach one region. It pickles, and its key is a secret."""

    address: str
    key: str = field(repr=False)


class Publication:
    """Memory that peers can open, until this is closed. See `publish`."""

    def __init__(self, native: _native.Publication) -> None:
        self._native = native
        self.address = native.address
        """What peers should open, with any name or port that was left out filled in."""
        self.descriptor = Descriptor(native.address, native.keys[-1])
        """Unlike the address, it never leads to a later publication."""

    def wait(self, timeout: float | None = None) -> int:
        """The value of any peer's next `notify`."""
        return self._native.wait(timeout)

    def close(self) -> None:
        """Ends all operations of peers. One that has a `view` can still use that."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def publish(
    address: str, data: Item | Mapping[str, Item], *, writable: bool = False
) -> Publication:
    """Lets peers read memory or a file in place, whatever this process is doing.

    Peers on this host map all of an array from `zeros`, and a file that is not `writable`. A
    mapping of names is published as a `catalog`. The address "far:///" makes up a name.
    """
    items = list(data.values()) if isinstance(data, Mapping) else [data]

    def listed(keys: list[str]) -> bytes:
        assert isinstance(data, Mapping)
        return _CATALOG + json.dumps(dict(zip(data, keys, strict=True))).encode()

    maker = listed if isinstance(data, Mapping) else None
    return Publication(_native.Publication(address, items, writable, maker))


class Remote(_native.Remote):
    """A region of another process. Offsets are in bytes. See `open`."""

    def view(
        self, dtype: DTypeLike = "uint8", shape: Shape | None = None, offset: int = 0
    ) -> Array:
        """The owner's own memory as an array, if the region `is_mapped`. It outlives both ends."""
        return _arrays.view(self._memory(), dtype, shape, offset)

    def read_blocks(self, out: Data, local: ArrayLike, remote: ArrayLike, size: ArrayLike) -> None:
        """Fills many blocks of `out` at once, from the `remote` offsets to the `local` ones.

        The three arrays of integers are broadcast. If one block is out of range, none is read.
        """
        self._read_blocks(out, _table(local, remote, size))

    def write_blocks(
        self, data: Data, local: ArrayLike, remote: ArrayLike, size: ArrayLike
    ) -> None:
        """Copies many blocks of `data` at once, likewise."""
        self._write_blocks(data, _table(local, remote, size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _table(*columns: ArrayLike) -> Array:
    arrays = np.broadcast_arrays(*columns)
    table = np.empty((*arrays[0].shape, 3), np.uint64)
    for index, array in enumerate(arrays):
        if array.size and (array.dtype.kind not in "iu" or array.min() < 0):
            raise InvalidError("offsets and sizes of blocks are integers of 0 or more")
        table[..., index] = array
    return table


def open(where: str | Descriptor, timeout: float | None = 10.0) -> Remote:
    """Connects to what another process has published, and waits for that to appear."""
    if isinstance(where, Descriptor):
        return Remote(where.address, where.key, timeout)
    return Remote(where, None, timeout)


def catalog(address: str, timeout: float | None = 10.0) -> dict[str, Descriptor]:
    """The regions that were published together, by their names."""
    with open(address, timeout) as remote:
        text = remote.read(0, min(remote.size, _LONGEST_CATALOG))
    try:
        keys = json.loads(text.removeprefix(_CATALOG)) if text.startswith(_CATALOG) else None
    except (ValueError, RecursionError):
        keys = None
    if not isinstance(keys, dict):
        raise InvalidError(f"{address} is no catalog of up to 64 MiB; use farlane.open")
    return {name: Descriptor(address, str(key)) for name, key in keys.items()}
