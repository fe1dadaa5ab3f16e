"""A volume as a file."""

import io
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native
from ._arrays import Data
from .errors import FullError, InvalidError

_SECTOR = 512


class Volume(io.RawIOBase):
    """A volume, such as "far:///disk", as a binary file whose size is fixed.

    `token` is that of the lock that the volume is fenced by. A write that begins or ends inside
    a sector of 512 bytes reads that sector first, so two writers must not share one.
    """

    _has_written = False

    def __init__(
        self, address: str, *, token: int | None = None, timeout: float | None = 5.0
    ) -> None:
        self._native = _native.Volume(address, token, timeout)
        self._position = 0
        self._lock = threading.RLock()
        self.name = address
        self.size = self._native.size
        self.lane = self._native.lane

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return not self._native.read_only

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        offset = operator.index(offset)
        with self._turn():
            starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
            if whence not in starts or starts[whence] + offset < 0:
                raise InvalidError(f"there is no position {offset} from whence {whence}")
            self._position = starts[whence] + offset
            return self._position

    def readinto(self, out: Any, /) -> int:
        with self._turn():
            count = self.read_at(self._position, out)
            self._position += count
            return count

    def read(self, size: int | None = -1, /) -> bytes:
        rest = max(self.size - self._position, 0)
        return super().read(rest if size is None or size < 0 else min(size, rest)) or b""

    def readall(self) -> bytes:
        return self.read()

    def write(self, data: Any, /) -> int:
        with self._turn():
            count = self.write_at(self._position, data)
            self._position += count
            return count

    def read_at(self, offset: int, out: Data) -> int:
        """Fills `out`, or as much as there is before the end, and gives that count."""
        offset = operator.index(offset)
        view = memoryview(_native.bytes_of(out))[: max(self.size - offset, 0)]
        if view.readonly:
            raise InvalidError("the buffer is read-only; give one that can be written")
        for at, part, is_whole in self._parts(offset, view):
            if is_whole:
                self._native.read_at(at, part)
            else:
                part[:] = self._sector(at)[at % _SECTOR :][: len(part)]
        return len(view)

    def write_at(self, offset: int, data: Data) -> int:
        """Writes all of `data`, or if it passes the end, none. It is durable after `flush`."""
        offset, view = operator.index(offset), memoryview(_native.bytes_of(data))
        if offset + len(view) > self.size:
            raise FullError(f"{len(view)} bytes at {offset} pass the volume's end; resize it")
        with self._turn():
            for at, part, is_whole in self._parts(offset, view):
                whole = part if is_whole else self._sector(at)
                if not is_whole:
                    whole[at % _SECTOR :][: len(part)] = part
                self._has_written = True
                self._native.write_at(at - at % _SECTOR, whole)
        return len(view)

    def trim(self, offset: int, size: int) -> None:
        """Makes whole sectors read as zeros, and gives their room back."""
        with self._turn():
            self._has_written = True
            self._native.trim(offset, size)

    def flush(self) -> None:
        """Makes every earlier write durable. Closing does this too."""
        if self._has_written:
            with self._turn():
                self._native.flush()
                self._has_written = False

    def close(self) -> None:
        if hasattr(self, "_native"):
            try:
                super().close()
            finally:
                self._native.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A wait for the lock ends as any other does, by closing or cancelling."""
        while not self._lock.acquire(timeout=0.05):
            self._native.check()
        try:
            yield
        finally:
            self._lock.release()

    def _parts(self, offset: int, view: memoryview) -> list[tuple[int, memoryview, bool]]:
        """The part in its first sector, the whole sectors, and the part in its last."""
        if offset < 0:
            raise InvalidError(f"there is no offset {offset}")
        head = min(-offset % _SECTOR, len(view))
        tail = len(view) - (len(view) - head) % _SECTOR
        cuts = [(0, head, False), (head, tail, True), (tail, len(view), False)]
        return [(offset + a, view[a:b], is_whole) for a, b, is_whole in cuts if a < b]

    def _sector(self, offset: int) -> memoryview:
        start = offset - offset % _SECTOR
        sector = memoryview(bytearray(min(_SECTOR, self.size - start)))
        self._native.read_at(start, sector)
        return sector
