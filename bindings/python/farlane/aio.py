"""Farlane for asyncio.

Sockets wait in the event loop. Every other call that may wait runs on a thread, and when its task
is cancelled it is stopped first, so that it touches no buffer afterwards.
"""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache, partial
from typing import Any, ParamSpec, Self, TypeVar

from numpy.typing import ArrayLike

from . import _native, _regions
from ._arrays import Data
from ._native import Guard
from ._regions import Descriptor, Item
from .errors import ClosedError, TimedOutError

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Tasks that wait for a lock must not take all the threads from the one that will release it.
_MOST_THREADS = 4096


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS, "farlane")


async def call(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Runs any of farlane's calls, such as `volume.flush`, or a function that makes them."""
    cancellation, work = _native.Cancellation(), partial(function, *args, **kwargs)
    done = asyncio.wrap_future(_threads(os.getpid()).submit(cancellation.run, work))
    try:
        await asyncio.wait([done])
    except asyncio.CancelledError:
        cancellation.cancel()
        while not done.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        done.exception()
        raise
    return done.result()


class _Closing:
    async def close(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Publication(_Closing):
    """As `farlane.Publication`."""

    def __init__(self, blocking: _regions.Publication) -> None:
        self._blocking = blocking
        self._values: deque[int] = deque()
        self._turn = asyncio.Lock()
        self.address, self.descriptor = blocking.address, blocking.descriptor

    async def wait(self) -> int:
        """A notification that comes as this is cancelled is kept for the next call."""
        async with self._turn:
            if not self._values:
                await call(lambda: self._values.append(self._blocking.wait()))
            return self._values.popleft()

    async def close(self) -> None:
        await call(self._blocking.close)


def publish(
    address: str, data: Item | Mapping[str, Item], *, writable: bool = False
) -> Publication:
    """As `farlane.publish`, which does not wait."""
    return Publication(_regions.publish(address, data, writable=writable))


class Remote(_Closing):
    """As `farlane.Remote`, which `blocking` is. Cancelling an operation ends the connection."""

    def __init__(self, blocking: _regions.Remote) -> None:
        self.blocking = blocking
        self.size, self.lane, self.is_mapped = blocking.size, blocking.lane, blocking.is_mapped
        self.view = blocking.view

    async def read(self, offset: int, size: int) -> bytes:
        return await call(self.blocking.read, offset, size)

    async def read_at(self, offset: int, out: Data) -> None:
        await call(self.blocking.read_at, offset, out)

    async def write_at(self, offset: int, data: Data) -> None:
        await call(self.blocking.write_at, offset, data)

    async def read_blocks(
        self, out: Data, local: ArrayLike, remote: ArrayLike, size: ArrayLike
    ) -> None:
        await call(self.blocking.read_blocks, out, local, remote, size)

    async def write_blocks(
        self, data: Data, local: ArrayLike, remote: ArrayLike, size: ArrayLike
    ) -> None:
        await call(self.blocking.write_blocks, data, local, remote, size)

    async def fetch_add(self, offset: int, addend: int) -> int:
        return await call(self.blocking.fetch_add, offset, addend)

    async def compare_swap(self, offset: int, expected: int, new: int) -> int:
        return await call(self.blocking.compare_swap, offset, expected, new)

    async def notify(self, value: int) -> None:
        await call(self.blocking.notify, value)

    async def close(self) -> None:
        await call(self.blocking.close)


async def open(where: str | Descriptor, timeout: float | None = 10.0) -> Remote:
    """As `farlane.open`."""
    return Remote(await call(_regions.open, where, timeout))


@asynccontextmanager
async def acquire(locks: _native.Locks, name: str, **options: Any) -> AsyncIterator[Guard]:
    """Holds a lock for an `async with`. The options are those of `Locks.acquire`."""
    # It may be granted just as the task is cancelled.
    granted: list[Guard] = []
    async with AsyncExitStack() as stack:

        @stack.push_async_exit
        async def release(*exception: object) -> None:
            for guard in granted:
                await call(guard.__exit__, *exception)

        await call(lambda: granted.append(locks.acquire(name, **options)))
        yield granted[0]


class Socket(_Closing):
    """As `farlane.Socket`, which `blocking` is. A call that is cancelled has done nothing."""

    def __init__(self, kind: str, **settings: Any) -> None:
        self.blocking = blocking = _native.Socket(kind, **settings)
        self.bind, self.connect, self.disconnect = (
            blocking.bind,
            blocking.connect,
            blocking.disconnect,
        )
        self.subscribe, self.unsubscribe = blocking.subscribe, blocking.unsubscribe
        # Each waiting task, and whether it waits to send.
        self._waiters: dict[asyncio.Future[None], bool] = {}
        self._descriptor = blocking.fileno()

    async def send(self, data: Data) -> None:
        await self._when_ready(True, partial(self.blocking.send, data, 0))

    async def send_parts(self, parts: Iterable[Data]) -> None:
        await self._when_ready(True, partial(self.blocking.send_parts, list(parts), 0))

    async def recv(self) -> memoryview:
        return await self._when_ready(False, partial(self.blocking.recv, 0))

    async def recv_parts(self) -> list[memoryview]:
        return await self._when_ready(False, partial(self.blocking.recv_parts, 0))

    async def wait_for_subscribers(self, count: int) -> int:
        return await self._when_ready(False, partial(self.blocking.wait_for_subscribers, count, 0))

    async def close(self) -> None:
        await self.__aexit__()

    async def __aexit__(self, *exception: object) -> None:
        if self._waiters:
            asyncio.get_running_loop().remove_reader(self._descriptor)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(ClosedError("the socket was closed during the call"))
        self._waiters.clear()
        self._descriptor = -1
        await call(self.blocking.__exit__, *exception)

    async def _when_ready(self, sends: bool, attempt: Callable[[], _T]) -> _T:
        while True:
            with suppress(TimedOutError):
                try:
                    return attempt()
                finally:
                    # The descriptor speaks once, and this call may have taken another task's news.
                    if self._waiters:
                        self._wake(*self.blocking.ready())
            await self._wait(sends)

    async def _wait(self, sends: bool) -> None:
        loop = asyncio.get_running_loop()
        if self._descriptor < 0:
            raise ClosedError("the socket has been closed; make another")
        if not self._waiters:
            loop.add_reader(self._descriptor, self._wake, True, True)
        waiter = loop.create_future()
        self._waiters[waiter] = sends
        try:
            await waiter
        finally:
            if self._waiters.pop(waiter, None) is not None and not self._waiters:
                loop.remove_reader(self._descriptor)

    def _wake(self, can_receive: bool, can_send: bool) -> None:
        for waiter, sends in self._waiters.items():
            if (can_send if sends else can_receive) and not waiter.done():
                waiter.set_result(None)
