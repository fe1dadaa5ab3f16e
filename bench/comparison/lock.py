"""Locks beside Redis, PostgreSQL's advisory locks and etcd."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from . import etcd
from .machine import Failure, Machine
from .reading import Figures, children_time, named, processor_time
from .trial import Program, Row, Trial

COMPARE_AND_DELETE = (
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0"
)
# The division fails unless the lock was held.
ADVISORY_PAIR = "SELECT pg_advisory_lock(1);\nSELECT 1 / pg_advisory_unlock(1)::int;\n"
# The seconds in which PostgreSQL reaps a client's processes, and so learns of their time.
BACKENDS_END = 0.2


def seconds(machine: Machine) -> float:
    return 0.02 if machine.quick else 0.4


@contextmanager
def redis_server(machine: Machine) -> Iterator[tuple[str, int]]:
    """Gives its port and its process id."""
    port = machine.port()
    server = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with machine.serving(server, lambda: machine.is_listening(port)) as pid:
        yield port, pid


def redis(machine: Machine) -> Figures:
    client = machine.compiled("redis-locks")
    with redis_server(machine) as (port, pid):
        script = machine.run(["redis-cli", "-p", port, "SCRIPT", "LOAD", COMPARE_AND_DELETE])

        def used() -> float:
            return children_time(os.getpid()) + processor_time(pid)

        def rate(name: str, clients: int, pipeline: int) -> Figures:
            load, before = map(str, (clients, pipeline, seconds(machine))), used()
            output = machine.run(machine.on_core(0, [client, port, script.strip(), *load]))
            value, pairs = map(float, output.split())
            return named(name, {"value": value, "cpu_us": (used() - before) / pairs})

        return rate("redis", 1, 1) | rate("redis.pipelined", 50, 32)


def postgresql(machine: Machine) -> Figures:
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    if not (initdb := max(installed, key=lambda it: float(it.parts[-3]), default=None)):
        raise Failure("PostgreSQL is missing: install Debian's package postgresql")
    data, pair, port = machine.scratch / "postgresql", machine.scratch / "pair.sql", machine.port()
    # It refuses to run as root.
    user = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    if not data.exists():
        machine.run([*user, str(initdb), "--no-sync", "-U", "bench", "-A", "trust", str(data)])
        pair.write_text(ADVISORY_PAIR)
    control = [*user, str(initdb.with_name("pg_ctl")), "-D", str(data), "-l", str(data / "log")]
    machine.run(machine.on_core(1, [*control, "start", "-o", f"-F -h 127.0.0.1 -p {port} -k ''"]))
    try:
        length = "--transactions=2" if machine.quick else "--time=1"
        flags = f"-h 127.0.0.1 -p {port} -U bench --no-vacuum -M prepared --client=50 {length}"
        pgbench = [str(initdb.with_name("pgbench")), *flags.split(), "-f", str(pair), "postgres"]
        server = int((data / "postmaster.pid").read_text().split()[0])
        before = children_time(os.getpid(), server)
        output = machine.run(machine.on_core(0, pgbench))
        time.sleep(BACKENDS_END)
        used = children_time(os.getpid(), server) - before
        value, pairs = (
            float(re.findall(rf"{label} ([\d.]+)", output)[0]) for label in ("tps =", "processed:")
        )
        return named("postgresql", {"value": value, "cpu_us": used / pairs})
    finally:
        machine.run([*control, "stop"])


def etcd_locks(machine: Machine) -> Figures:
    with etcd.members(machine, 1) as members, closing(etcd.Gateway(min(members))) as gateway:
        lease, processes = gateway.lease(), [os.getpid(), *members.values()]
        before, start, pairs = processor_time(*processes), time.monotonic(), 0
        while time.monotonic() - start < seconds(machine):
            gateway.lock_and_unlock("bench", lease)
            pairs += 1
        value, used = pairs / (time.monotonic() - start), processor_time(*processes) - before
        return named("etcd", {"value": value, "cpu_us": used / pairs})


def trial(rows: list[Row], *peers: Program, is_long: bool = False) -> Trial:
    """Farlane's figures for these rows, and then the peers'."""
    names = {name for row in rows for name in (row.figure, row.beside or "")}
    ours = sorted(name for name in names if name.startswith("lock."))
    return Trial([lambda machine: machine.farlane("lock", ours), *peers], rows, is_long=is_long)


def rate(figure: str, beside: str, label: str, goal: float | None = None) -> Row:
    return Row(f"lock.{figure}_rate", "op/s", beside, label, goal)


def priorities(policy: str, goal: float | None = None) -> Row:
    return rate(f"{policy}.high", f"lock.{policy}.low_rate", "the other client", goal)


def tenants(policy: str, goal: float | None = None) -> Row:
    larger = f"lock.{policy}.tenant_of_7_rate"
    return rate(f"{policy}.tenant_of_3", larger, "the tenant of 7", goal)


TRIALS = [
    trial(
        [
            rate("shm.pair", "redis", "Redis", 150),
            rate("udp.pair", "redis", "Redis", 6),
            rate("udp.pipelined_pair", "redis.pipelined", "Redis, 50 pipelining 32", 8),
        ],
        redis,
    ),
    trial([rate("udp.pair", "etcd", "etcd")], etcd_locks),
    trial([rate("udp.hot_pair", "postgresql", "PostgreSQL", 8)], postgresql),
    trial(
        [
            rate("shm.million_pair", "lock.shm.pair_rate", "no lock held", 0.5),
            Row("lock.shm.million_memory", "MiB", goal=150),
        ],
        is_long=True,
    ),
    trial(
        [priorities("fifo"), priorities("priority", 3), tenants("unlimited"), tenants("quota", 0.9)]
    ),
]
