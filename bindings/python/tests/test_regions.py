"""Regions, and what goes in and out of them."""

import gc
import multiprocessing
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import farlane

ANYWHERE = "far://127.0.0.1:0"


def opened(publication, lane):
    remote = farlane.open(f"{publication.address}?lane={lane}", 60)
    assert remote.lane == lane
    return remote


class OnlyDLPack:
    """As a tensor of PyTorch, it has no buffer protocol."""

    def __init__(self, array):
        tensor = farlane.Tensor(array)
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_an_inbox(python):
    array = farlane.zeros(1024, dtype="float32")
    sender = python("""
        with farlane.open("far:///inbox", timeout=5) as inbox:
            inbox.write_at(0, np.arange(4, dtype="float32"))
            inbox.notify(4)
    """)
    with farlane.publish("far:///inbox", array, writable=True) as inbox:
        assert inbox.wait() == 4 and sender.wait() == 0
    assert list(array[:5]) == [0, 1, 2, 3, 0]


def test_an_owner_may_close_as_soon_as_it_is_notified(lane):
    def own(inbox):
        with inbox:
            return inbox.wait()

    with ThreadPoolExecutor() as threads:
        for value in range(20):
            inbox = farlane.publish(ANYWHERE, b"x")
            owning = threads.submit(own, inbox)
            with opened(inbox, lane) as remote:
                remote.notify(value)
            assert owning.result() == value


@pytest.mark.parametrize("make", [farlane.zeros, np.zeros])
def test_operations(lane, make):
    array, out = make((64, 4), "uint64"), np.zeros((3, 4), "uint64")
    with farlane.publish(ANYWHERE, array, writable=True) as owner, opened(owner, lane) as remote:
        assert remote.size == array.nbytes
        assert remote.is_mapped == (lane == "shm" and make is farlane.zeros)
        remote.write_at(0, np.arange(256, dtype="uint64"))
        assert [remote.fetch_add(8, -2), remote.compare_swap(8, 2**64 - 1, 9)] == [1, 2**64 - 1]
        assert remote.read(8, 8) == (9).to_bytes(8, "little")

        rows = np.array([40, 3, 17], "int32")
        remote.read_blocks(out, np.arange(3) * 32, rows * 32, 32)
        assert (out == array[rows]).all()
        remote.write_blocks(out, [0, 32], [0, 64], [32, 8])
        remote.read_blocks(out, [], [], [])
        assert list(array[:3, 0]) == [160, 4, 12]

        before = array.copy()
        with pytest.raises(farlane.OutOfRangeError):
            remote.write_blocks(out, 0, [96, array.nbytes], 8)
        with pytest.raises(farlane.OutOfRangeError):
            remote.read(0, 1 << 60)
        for bad in [-8], [0.5]:
            with pytest.raises(farlane.InvalidError):
                remote.read_blocks(out, 0, bad, 8)
        assert (array == before).all()


def test_one_array_is_read_only_for_some_and_outlives_its_publications(lane):
    array = farlane.zeros(8, "uint8")
    readers, writers = (farlane.publish(ANYWHERE, array, writable=it) for it in (False, True))
    with opened(readers, lane) as reader, opened(writers, lane) as writer:
        with pytest.raises(PermissionError):
            reader.write_at(0, b"x")
        writer.write_at(0, b"y")
        writers.close()
        with pytest.raises((farlane.RevokedError, farlane.ClosedError)):
            writer.write_at(0, b"z")
        assert reader.read(0, 1) == b"y" == array[:1].tobytes()
        if lane == "shm":
            assert not reader.view().flags.writeable


def test_a_view_keeps_its_memory_alive_and_a_publication_lets_go():
    array, brought = farlane.zeros(1 << 20), np.ones(4)
    with farlane.publish("far:///", array, writable=True) as owner:
        view = farlane.open(owner.descriptor).view("float64")[5:]
    array[5] = 7
    del array, owner
    gc.collect()
    assert view[0] == 7

    owner, alive = farlane.publish("far:///", brought), weakref.ref(brought)
    del brought
    assert farlane.open(owner.address).read(0, 8) == np.ones(1).tobytes()
    owner.close()
    assert alive() is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float16", "int64", "bool"])
@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDLPack])
def test_tensors_go_in_with_no_copy(dtype, wrap):
    array, out = farlane.zeros((2, 3), dtype), farlane.zeros((2, 3), dtype).copy()
    with farlane.publish("far:///", wrap(array)) as owner, farlane.open(owner.address) as remote:
        array[1] = 1
        remote.read_at(0, wrap(out))
        assert remote.is_mapped and (out == array).all() and out.any()
    assert np.shares_memory(farlane.view(wrap(array), dtype), array)


def test_pytorch_shares_bfloat16_both_ways():
    torch = pytest.importorskip("torch", reason="scripts/test --full installs PyTorch")
    array, mine = farlane.zeros((2, 2), "bfloat16"), torch.ones(4, dtype=torch.bfloat16)
    tensor = torch.from_dlpack(farlane.Tensor(array))
    with farlane.publish("far:///", tensor, writable=True) as owner:
        farlane.open(owner.address).write_at(0, mine * 3)
    assert tensor.dtype == torch.bfloat16 and float(tensor.sum()) == float(array.sum()) == 12
    assert (
        torch.from_dlpack(farlane.Tensor(farlane.zeros(1, "float8_e5m2"))).dtype
        == torch.float8_e5m2
    )
    farlane.view(mine, "bfloat16")[0] = 5
    assert mine[0] == 5
    with pytest.raises(farlane.InvalidError, match="contiguous"):
        farlane.view(tensor.T)


def test_what_cannot_go_in_is_refused_with_a_remedy():
    on_gpu, square = OnlyDLPack(np.zeros(4)), np.zeros((4, 4))
    on_gpu.__dlpack_device__ = lambda: (2, 0)
    refusals = [
        (on_gpu, r"GPU.*\.cpu\(\)"),
        (np.array([None]), "fixed size"),
        (b"abc", "read-only"),
    ]
    refusals += [(it, "ascontiguousarray") for it in (square.T, square[:, 0], OnlyDLPack(square.T))]
    for data, remedy in refusals:
        with pytest.raises(farlane.InvalidError, match=remedy):
            farlane.publish("far:///", data, writable=True)
    with pytest.raises(farlane.InvalidError, match="fixed size"):
        farlane.view(np.zeros(2, "u1,O"))
    with pytest.raises(farlane.NotFoundError, match="no/such"):
        farlane.publish("far:///", Path("no/such"))
    with pytest.raises(TypeError, match="not str"):
        farlane.publish("far:///", "text")
    with pytest.raises(ValueError, match="shape"):
        farlane.zeros(-1)
    with pytest.raises(ValueError, match="0 or more seconds"):
        farlane.open("far:///nobody", -1)
    with pytest.raises(ConnectionError):
        farlane.open("far:///nobody", 0)


def add_one(descriptor):
    with farlane.open(descriptor) as remote:
        return remote.fetch_add(0, 1)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_descriptors_pass_through_multiprocessing(method):
    counter = farlane.zeros(1, "uint64")
    with (
        farlane.publish("far:///", counter, writable=True) as owner,
        multiprocessing.get_context(method).Pool(3) as pool,
    ):
        assert sorted(pool.map(add_one, [owner.descriptor] * 20)) == list(range(20))
        stale = farlane.publish("far:///", counter).descriptor.key
        with pytest.raises(farlane.Error, match="domain|revoked"):
            pool.apply(add_one, [farlane.Descriptor(owner.address, stale)])
    assert counter[0] == 20 and owner.descriptor.key not in repr(owner.descriptor)
    assert pickle.loads(pickle.dumps(owner.descriptor)) == owner.descriptor


def test_a_forked_child_is_refused_its_parents_objects_and_harms_none(python):
    program = python("""
        import os
        owner, pull = farlane.publish("far:///", b"abc"), farlane.Socket("PULL")
        remote, endpoint = farlane.open(owner.address), pull.bind("tcp://127.0.0.1:*")
        if os.fork() == 0:
            push = farlane.Socket("PUSH")
            push.connect(endpoint)
            try:
                remote.read(0, 1)
            except farlane.ForkedError:
                push.send(b"refused")
            sys.exit()
        print(os.wait()[1], bytes(pull.recv(10)), remote.read(0, 3))
    """)
    assert program.communicate()[0] == "0 b'refused' b'abc'\n"


def test_a_catalog_has_files_and_arrays(lane, tmp_path):
    (tmp_path / "file").write_bytes(b"of a file")
    with farlane.publish(ANYWHERE, {"é": tmp_path / "file", "bytes": b"", "more": b"xyz"}) as owner:
        found = farlane.catalog(f"{owner.address}?lane={lane}", 60)
        remotes = {name: farlane.open(it, 60) for name, it in found.items()}
        read = {name: it.read(0, it.size) for name, it in remotes.items()}
        assert read == {"é": b"of a file", "bytes": b"", "more": b"xyz"}
    with farlane.publish("far:///", b"{}") as owner, pytest.raises(ValueError, match="no catalog"):
        farlane.catalog(owner.address)
