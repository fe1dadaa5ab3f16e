"""Memory, messages, disks and locks between processes and hosts, with no copies.

>>> array = farlane.zeros(1024, dtype="float32")
>>> with farlane.publish("far:///inbox", array, writable=True) as inbox:
...     inbox.wait()

And in another process:

>>> with farlane.open("far:///inbox", timeout=5) as inbox:
...     inbox.write_at(0, numpy.arange(4, dtype="float32"))
...     inbox.notify(4)

Times are in seconds, and None has no end. Every call that waits releases the GIL and answers
Ctrl-C. `farlane.aio` has the same for asyncio.
"""

from . import _exit, _native
from ._arrays import Data, Tensor, view, zeros
from ._native import Guard, Locks, Node, Socket, curve_keypair, poll
from ._pool import Pool
from ._regions import Descriptor, Publication, Remote, catalog, open, publish
from ._volume import Volume
from .errors import (
    BusyError,
    ClosedError,
    DamagedError,
    Error,
    ExistsError,
    FailedError,
    FencedError,
    ForkedError,
    FullError,
    InvalidError,
    LeaseEndedError,
    NotFoundError,
    OutOfRangeError,
    RefusedError,
    RevokedError,
    SystemCallError,
    TimedOutError,
    UnreachableError,
    WritesLostError,
)

__version__: str = _native.VERSION

__all__ = [
    "BusyError",
    "ClosedError",
    "DamagedError",
    "Data",
    "Descriptor",
    "Error",
    "ExistsError",
    "FailedError",
    "FencedError",
    "ForkedError",
    "FullError",
    "Guard",
    "InvalidError",
    "LeaseEndedError",
    "Locks",
    "Node",
    "NotFoundError",
    "OutOfRangeError",
    "Pool",
    "Publication",
    "RefusedError",
    "Remote",
    "RevokedError",
    "Socket",
    "SystemCallError",
    "Tensor",
    "TimedOutError",
    "UnreachableError",
    "Volume",
    "WritesLostError",
    "catalog",
    "curve_keypair",
    "open",
    "poll",
    "publish",
    "view",
    "zeros",
]

_exit.watch()
