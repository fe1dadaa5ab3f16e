"""The two applications in examples/."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from safetensors.numpy import load_file, save_file

import farlane

sys.path.append(str(ROOT / "examples"))
import weights


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))


@pytest.fixture
def share(start):
    def share(path):
        owner = start(sys.executable, weights.__file__, "share", "far://127.0.0.1:0", path)
        return owner.stdout.readline().strip()

    return share


def assert_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert loaded[name].dtype == tensor.dtype and np.array_equal(loaded[name], tensor), name


def test_a_real_model_arrives_whole(model, share, lane):
    assert_same(weights.load(f"{share(model)}?lane={lane}"), load_file(model))


def test_a_sharded_folder_arrives_whole(share, lane, tmp_path):
    half = farlane.zeros((3, 5), "bfloat16")
    half[:] = np.arange(5)
    shards = [{"half": half, "bytes": np.arange(7, dtype="u1")}, {"empty": np.zeros((0, 2))}, {}]
    shards[1] |= {"scalar": np.array(1.5), "large": np.arange(1 << 20, dtype="f4")}
    for index, shard in enumerate([*shards, {"stray": half}]):
        save_file(shard, tmp_path / f"{index}.safetensors", {"format": "np"})
    names = {name: f"{index}.safetensors" for index in range(2) for name in shards[index]}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert_same(weights.load(f"{share(tmp_path)}?lane={lane}"), shards[0] | shards[1])


def test_four_workers_use_the_memory_of_one(model, share, python):
    def memory(process):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return int(re.search(r"^Pss: *(\d+)", rollup, re.MULTILINE)[1]) << 10

    text = """
        sys.path.append(sys.argv[1])
        import weights
        input("started\\n")
        tensors = weights.load(sys.argv[2])
        input(f"{sum(tensor.max() for tensor in tensors.values())}\\n")
    """
    address = share(model)
    workers = [python(text, ROOT / "examples", address) for _ in range(4)]
    assert all(worker.stdout.readline() for worker in workers)
    before = sum(map(memory, workers))
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert len({worker.stdout.readline() for worker in workers}) == 1
    assert 0.9 < (sum(map(memory, workers)) - before) / model.stat().st_size < 1.1


def test_training_ends_well_whoever_is_killed_or_paused(serve, start, tmp_path):
    steps, node = 30_000, serve()
    program = [sys.executable, ROOT / "examples/training.py", f"--steps={steps}"]
    quiet = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    # The servers share one pipe, in which each line says whose it is.
    read, write = os.pipe()
    news, servers = os.fdopen(read), {}

    def server(name):
        servers[name] = start(*program, "server", tmp_path / name)
        start("sed", "-u", f"s/^/{name} /", stdin=servers[name].stdout, stdout=write)

    def leader_after_progress():
        for _ in range(3):
            name, *words = news.readline().split()
        assert int(words[-1]) < steps
        return name

    def new_leader():
        while "leading" not in (line := news.readline()):
            pass
        return int(line.split()[-1])

    server("a"), server("b")
    workers = [start(*program, "worker", env=quiet) for _ in range(2)]
    assert new_leader() == 0

    name = leader_after_progress()
    servers[name].kill()
    assert new_leader() >= 1500
    server(name)

    paused = servers[leader_after_progress()]
    paused.send_signal(signal.SIGSTOP)
    assert new_leader() >= 3000
    paused.send_signal(signal.SIGCONT)

    leader_after_progress()
    workers.pop().kill()
    leader_after_progress()
    node.kill()
    node.wait()
    serve()

    assert [it.wait(300) for it in [*workers, *servers.values()]] == [0, 0, 0]
    score = subprocess.check_output([*program, "score"], text=True)
    assert float(score.split("%")[0]) > 95 and f"after {steps} steps" in score
