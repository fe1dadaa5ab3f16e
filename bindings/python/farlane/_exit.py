"""Gives sockets their linger when the process ends."""

import atexit
import sys
import threading

from ._native import close_sockets


def watch() -> None:
    atexit.register(close_sockets)


def watch_child() -> None:
    """A forked child of multiprocessing runs no atexit. Its first socket calls this."""
    if "multiprocessing.util" in sys.modules:
        from multiprocessing import parent_process, util

        if parent_process():
            util.Finalize(None, _end_child, exitpriority=-1)


def _end_child() -> None:
    # Its threads may still use sockets, and it would wait for them only after this.
    threading._shutdown()  # type: ignore[attr-defined]
    close_sockets()
