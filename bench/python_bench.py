"""python_bench.py TEST SECONDS [SERVER_PID [PORT]]

Prints one reading in JSON, from between two Python processes. Every payload is checked.

A way to move arrays gives GB/s. Each move ends when 64 MiB are in an array of the other process,
which is told so. `read` gives microseconds; `lock`, and `redis` at a port, give pairs a second.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farlane
from comparison.reading import Figures, family, processor_time

Array = NDArray[Any]
Move = Callable[[], object]
# The owner yields its array after each move, and the sender yields what makes one.
Owner = Callable[["Connection[Any, Any]"], Iterator[Array]]
Sender = Callable[["Connection[Any, Any]", Array], Iterator[Move]]

SIZE = 64 << 20
CPUS = sorted(os.sched_getaffinity(0))


def blank() -> Array:
    return np.full(SIZE, 0, np.uint8)


def pattern() -> Array:
    return np.arange(SIZE // 8, dtype=np.uint64).view(np.uint8)


def farlane_owner(make: Callable[[], Array], lane: str, link: Any) -> Iterator[Array]:
    with farlane.publish("far://127.0.0.1:0", array := make(), writable=True) as inbox:
        link.send(f"{inbox.address}?lane={lane}")
        while True:
            inbox.wait()
            yield array


def farlane_sender(link: Any, array: Array) -> Iterator[Move]:
    def move() -> None:
        inbox.write_at(0, array)
        inbox.notify(1)

    with farlane.open(link.recv()) as inbox:
        yield move


def pipe_owner(link: Any) -> Iterator[Array]:
    array = blank()
    while True:
        link.recv_bytes_into(array)
        link.send_bytes(b"")
        yield array


def pipe_sender(link: Any, array: Array) -> Iterator[Move]:
    yield lambda: (link.send_bytes(array), link.recv_bytes())


def shared_owner(link: Any) -> Iterator[Array]:
    memory = SharedMemory(link.recv())
    while True:
        link.recv_bytes()
        yield np.frombuffer(memory.buf or b"", np.uint8)


def shared_sender(link: Any, array: Array) -> Iterator[Move]:
    def move() -> None:
        np.ndarray(SIZE, np.uint8, memory.buf)[:] = array
        link.send_bytes(b"")

    memory = SharedMemory(create=True, size=SIZE)
    link.send(memory.name)
    try:
        yield move
    finally:
        memory.unlink()


def pyzmq_owner(link: Any) -> Iterator[Array]:
    import zmq

    socket = zmq.Context().socket(zmq.REP)
    socket.bind(f"ipc://@farlane-bench-{os.getpid()}")
    link.send(socket.last_endpoint)
    while True:
        array = np.frombuffer(socket.recv(copy=False).buffer, np.uint8)
        socket.send(b"")
        yield array


def pyzmq_sender(link: Any, array: Array) -> Iterator[Move]:
    import zmq

    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(link.recv().decode())
        yield lambda: (socket.send(array.data, copy=False), socket.recv())


def nixl_agent(name: str, array: Array) -> Any:
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(array.ctypes.data, SIZE, 0, "")], "DRAM")
    return agent


def nixl_owner(link: Any) -> Iterator[Array]:
    agent = nixl_agent("owner", array := blank())
    link.send((agent.get_agent_metadata(), array.ctypes.data))
    while True:
        for _ in agent.get_new_notifs().get("sender", []):
            yield array


def nixl_sender(link: Any, array: Array) -> Iterator[Move]:
    agent, (metadata, theirs) = nixl_agent("sender", array), link.recv()
    ends = [agent.get_xfer_descs([(at, SIZE, 0)], "DRAM") for at in (array.ctypes.data, theirs)]
    transfer = agent.initialize_xfer("WRITE", *ends, agent.add_remote_agent(metadata), b"done")

    def move() -> None:
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"

    yield move


def mooncake_engine(array: Array) -> Any:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(array.ctypes.data, SIZE) == 0
    return engine


def mooncake_owner(link: Any) -> Iterator[Array]:
    engine = mooncake_engine(array := blank())
    link.send((f"127.0.0.1:{engine.get_rpc_port()}", array.ctypes.data))
    while True:
        link.recv_bytes()
        yield array


def mooncake_sender(link: Any, array: Array) -> Iterator[Move]:
    engine, (peer, theirs) = mooncake_engine(array), link.recv()

    def move() -> None:
        assert engine.transfer_sync_write(peer, array.ctypes.data, theirs, SIZE) == 0
        link.send_bytes(b"")

    yield move


mapped = partial(farlane.zeros, SIZE, np.uint8)
WAYS: dict[str, tuple[Owner, Sender]] = {
    "shm": (partial(farlane_owner, mapped, "shm"), farlane_sender),
    "brought": (partial(farlane_owner, blank, "shm"), farlane_sender),
    "tcp": (partial(farlane_owner, blank, "tcp"), farlane_sender),
    "pipe": (pipe_owner, pipe_sender),
    "shared_memory": (shared_owner, shared_sender),
    "pyzmq": (pyzmq_owner, pyzmq_sender),
    "nixl": (nixl_owner, nixl_sender),
    "mooncake": (mooncake_owner, mooncake_sender),
}


def time_each(work: Move, batch: int, seconds: float, *server: int) -> tuple[float, float]:
    """The median seconds by batches, after one that warms up, and the processors' microseconds."""

    def timed() -> float:
        start = time.perf_counter()
        for _ in range(batch):
            work()
        return time.perf_counter() - start

    timed()
    before, times = processor_time(*family(), *server), [timed(), timed()]
    while sum(times) < seconds:
        times.append(timed())
    used = processor_time(*family(), *server) - before
    return median(times) / batch, used / len(times) / batch


def own(way: str, link: Any, verdict: Any) -> None:
    os.sched_setaffinity(0, CPUS[1:])
    for array in WAYS[way][0](link):
        # Only the last move has this mark.
        if array[-1]:
            verdict.send(np.array_equal(array[:-1], pattern()[:-1]))
            time.sleep(600)


def start_owner(way: str) -> tuple[Any, Any]:
    (link, theirs), (verdict, tell) = multiprocessing.Pipe(), multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=own, args=[way, theirs, tell], daemon=True).start()
    os.sched_setaffinity(0, CPUS[:1])
    return link, verdict


def bandwidth(way: str, seconds: float) -> Figures:
    (link, verdict), array = start_owner(way), pattern()
    for move in WAYS[way][1](link, array):
        each, cpu = time_each(move, 1, seconds)
        array[-1] = 1
        move()
        if not (verdict.poll(60) and verdict.recv()):
            sys.exit("the array arrived changed")
    return {"value": SIZE / each / 1e9, "cpu_us": cpu}


def read(seconds: float) -> Figures:
    (link, _), word = start_owner("shm"), np.zeros(1, np.uint64)
    with farlane.open(link.recv()) as remote:
        remote.fetch_add(0, 7460)
        each, cpu = time_each(partial(remote.read_at, 0, word), 1000, seconds)
    if word != 7460:
        sys.exit("a read gave the wrong bytes")
    return {"value": each * 1e6, "cpu_us": cpu}


def pairs(lock: Callable[[str], Any], seconds: float, server: int) -> Figures:
    """Either kind raises an error if the lock was not held to the end."""

    def pair() -> None:
        with lock("bench"):
            pass

    os.sched_setaffinity(0, CPUS[:1])
    each, cpu = time_each(pair, 100, seconds, server)
    return {"value": 1 / each, "cpu_us": cpu}


def measure(test: str, seconds: float, server: int = 0, port: int = 0) -> Figures:
    if test == "redis":
        from redis import Redis

        return pairs(partial(Redis("127.0.0.1", port).lock, timeout=5), seconds, server)
    if test == "lock":
        return pairs(farlane.Locks().acquire, seconds, server)
    return read(seconds) if test == "read" else bandwidth(test, seconds)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4, 5) or sys.argv[1] not in [*WAYS, "read", "lock", "redis"]:
        sys.exit(__doc__)
    print(json.dumps(measure(sys.argv[1], float(sys.argv[2]), *map(int, sys.argv[3:]))), flush=True)
    for owner in multiprocessing.active_children():
        owner.kill()
        owner.join()
    # NIXL fails when the interpreter takes it apart.
    os._exit(0)
