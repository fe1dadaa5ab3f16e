"""A figure's tail and its cost, which are kept under its name with a suffix."""

import multiprocessing
import os
import time
from collections.abc import Mapping
from pathlib import Path

Figures = dict[str, float]

# The fields of `farlane bench --json` that go beside a value, all in microseconds.
DETAILS = {"p99": "p99", "p999": "p99.9", "cpu_us": "CPU"}


def named(name: str, reading: Mapping[str, float]) -> Figures:
    details = {f"{name}.{it}": reading[it] for it in DETAILS if it in reading}
    return {name: reading["value"], **details}


def with_server(reading: Figures, microseconds: float) -> Figures:
    """Adds what a server took for the reading's `count` of operations, and notes its part."""
    each = microseconds / reading["count"]
    return {**reading, "cpu_us": reading["cpu_us"] + each, "server_cpu": each}


def processor_time(*pids: int) -> float:
    """The microseconds of all threads, dead ones too. The clock is `clock_getcpuclockid`'s."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids) * 1e6


def children_time(*pids: int) -> float:
    """The microseconds of the children that these processes have reaped, to the kernel's tick."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(it[13]) + int(it[14]) for it in fields) * 1e6 / os.sysconf("SC_CLK_TCK")


def family() -> list[int]:
    """This process, and those that `multiprocessing` has started for it."""
    return [os.getpid(), *(it.pid for it in multiprocessing.active_children() if it.pid)]
