"""Calls that wait: beside other threads, under Ctrl-C, and in asyncio."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farlane
from farlane import aio

# Each waits for ever, or for a peer that the test has stopped.
WAITS = {
    "open": "farlane.open('far:///nobody', None)",
    "wait": "farlane.publish('far:///', b'x').wait()",
    "read": "remote.read(0, 1)",
    "recv": "farlane.Socket('PULL').recv()",
    "send": "farlane.Socket('PUSH').send(b'')",
    "poll": "farlane.poll([farlane.Socket('PULL')])",
    "acquire": "locks.acquire('lock')",
    "connect": "farlane.Locks(timeout=None)",
    "volume": "disk.read(1)",
    "node": "farlane.Node(timeout=None).volumes()",
    "pool": "farlane.Pool(sys.argv[1], timeout=None)",
}


@pytest.mark.parametrize("call", WAITS)
def test_a_wait_releases_the_gil_and_answers_ctrl_c(call, node, python, tmp_path):
    owner = python("owner = farlane.publish('far:///served', b'x'); input('up\\n')")
    owner.stdout.readline()
    farlane.Node().create("disk", 512)
    program = python(
        f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        remote, disk = farlane.open("far:///served"), farlane.Volume("far:///disk")
        locks, pool = farlane.Locks(lease=60), farlane.Pool(sys.argv[1])
        input("ready\\n")
        try:
            threading.Timer(0.2, print, ["another thread runs"]).start()
            {WAITS[call]}
        except KeyboardInterrupt:
            input("interrupted\\n")
        disk.write_at(0, b"usable")
        locks.acquire("lock", timeout=10)
        print(farlane.Volume("far:///disk").read(6))
        """,
        tmp_path / "a.pool",
    )
    assert program.stdout.readline() == "ready\n"
    for peer in node, owner:
        peer.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, peer.pid, os.WSTOPPED)
    print(file=program.stdin, flush=True)
    assert program.stdout.readline() == "another thread runs\n"
    program.send_signal(signal.SIGINT)
    assert program.stdout.readline() == "interrupted\n"
    for peer in node, owner:
        peer.send_signal(signal.SIGCONT)
    assert program.communicate("\n")[0] == "b'usable'\n"


def test_threads_share_a_remote_and_closing_ends_a_wait(lane):
    counter = np.zeros(1, "uint64")
    owner = farlane.publish("far://127.0.0.1:0", counter, writable=True)
    with ThreadPoolExecutor(5) as threads, farlane.open(f"{owner.address}?lane={lane}") as remote:
        waiting = threads.submit(owner.wait)
        assert sorted(threads.map(remote.fetch_add, [0] * 2000, [1] * 2000)) == list(range(2000))
        with pytest.raises(farlane.TimedOutError):
            owner.wait(0.01)
        owner.close()
        with pytest.raises(farlane.Error):
            remote.fetch_add(0, 1)
        assert isinstance(waiting.exception(), farlane.ClosedError) and counter == 2000


def test_one_thread_sends_while_others_wait_on_the_same_socket():
    with (
        ThreadPoolExecutor() as threads,
        farlane.Socket("PAIR") as far,
        farlane.Socket("PAIR") as near,
        farlane.Socket("PULL") as idle,
    ):
        near.connect(far.bind("tcp://127.0.0.1:*"))
        receiving = threads.submit(lambda: [bytes(near.recv()) for _ in range(50)])
        for sockets in [near, idle], [idle, near]:
            threads.submit(farlane.poll, sockets)
        for number in range(50):
            near.send(bytes([number]))
            far.send(far.recv())
        assert b"".join(receiving.result()) == bytes(range(50))


def test_a_volume_behind_a_stopped_read_can_be_cancelled_and_closed(node):
    farlane.Node().create("disk", 512)
    disk = farlane.Volume("far:///disk")
    node.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, node.pid, os.WSTOPPED)

    async def main():
        reading = asyncio.create_task(aio.call(disk.read, 1))
        await asyncio.sleep(0.2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aio.call(disk.write_at, 0, b"late"), 0.1)
        disk.close()
        with pytest.raises(farlane.ClosedError):
            await reading

    asyncio.run(main())
    node.send_signal(signal.SIGCONT)
    assert farlane.Volume("far:///disk").read(4) == bytes(4)


def test_asyncio_sockets_send_and_receive_at_once():
    async def echo(router):
        while True:
            await router.send_parts(await router.recv_parts())

    async def main():
        marks = {"send_mark": 4, "receive_mark": 4}
        async with (
            aio.Socket("ROUTER", mandatory=True) as router,
            aio.Socket("DEALER", **marks) as dealer,
        ):
            dealer.connect(router.bind("tcp://127.0.0.1:*"))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(dealer.recv(), 0.05)

            async def send():
                for number in range(3000):
                    await dealer.send(number.to_bytes(2))

            echoing, sending = asyncio.create_task(echo(router)), asyncio.create_task(send())
            assert [int.from_bytes(await dealer.recv()) for _ in range(3000)] == list(range(3000))
            await sending
        with pytest.raises(farlane.ClosedError):
            await echoing

    asyncio.run(asyncio.wait_for(main(), 60))


def test_asyncio_regions(lane):
    async def main():
        array = farlane.zeros(4, "uint8")
        async with aio.publish("far://127.0.0.1:0", array, writable=True) as inbox:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(inbox.wait(), 0.05)
            waiting = asyncio.create_task(inbox.wait())
            async with await aio.open(f"{inbox.address}?lane={lane}") as remote:
                await remote.write_at(1, b"ab")
                await remote.notify(2)
            assert await waiting == 2 and array.tobytes() == b"\0ab\0"

    asyncio.run(main())


def test_asyncio_locks_exclude_and_a_cancelled_wait_holds_nothing(node):
    locks, inside = farlane.Locks(), []

    async def visit():
        async with aio.acquire(locks, "lock") as guard:
            inside.append(guard.token)
            await asyncio.sleep(0)
            assert inside[-1] == guard.token

    async def main():
        await asyncio.gather(*(visit() for _ in range(100)))
        for _ in range(20):
            with locks.acquire("lock", timeout=10):
                waiting = asyncio.create_task(visit())
                await asyncio.sleep(0.002)
                waiting.cancel()
            await asyncio.wait([waiting])
        locks.acquire("lock", timeout=10)

    asyncio.run(main())
    assert len(inside) == 100 and inside == sorted(inside)
