"""What the tests of the Python package share. `scripts/test python` builds it and runs them."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BUILD = Path(os.environ.get("FARLANE_BUILD", TARGET / "debug")).resolve()

# The guest with an RDMA device asks for verbs.
LANES = os.environ.get("FARLANE_TEST_LANES", "shm tcp").split()


@pytest.fixture(autouse=True)
def apart(monkeypatch):
    with tempfile.TemporaryDirectory() as place:
        monkeypatch.setenv("FARLANE_RUNTIME_DIR", place)
        monkeypatch.setenv("FARLANE_AUTH", "none")
        yield


@pytest.fixture(params=LANES)
def lane(request):
    return request.param


@pytest.fixture
def start():
    """Starts processes, whose output is lines of text, and kills them after the test."""
    started = []

    def start(*command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([str(it) for it in command], **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def python(start):
    """Starts a program that has numpy and farlane."""

    def python(text, *arguments, **options):
        head = "import sys, farlane, numpy as np\n"
        return start(sys.executable, "-uc", head + textwrap.dedent(text), *arguments, **options)

    return python


@pytest.fixture
def serve(start, tmp_path):
    def serve():
        node = start(BUILD / "farlane", "serve", "--json", "--data", tmp_path / "node")
        assert node.stdout.readline()
        return node

    return serve


@pytest.fixture
def node(serve):
    return serve()
