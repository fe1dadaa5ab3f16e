"""What the tests of pools in C and C++ share. `scripts/test pools` builds and runs them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BUILD = Path(os.environ.get("FARLANE_BUILD", TARGET / "debug")).resolve()
FARLANE = BUILD / "farlane"
HERE = Path(__file__).parent

PINNED = [f"-I{HERE.parent}/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lfarlane_pool"]

AUDIT = {**os.environ, "FARLANE_POOL_AUDIT": "1"}

os.environ["XDG_CACHE_HOME"] = str(TARGET / "cache")


def run(*command, **options):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)


def check(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def build(way, source, output, *flags):
    """`way` is "pinned", or a level of optimisation for `farlane cc`."""
    is_c = Path(source).suffix == ".c"
    if way == "pinned":
        compiler, flags = ["gcc" if is_c else "g++", "-O2", "-no-pie"], [*flags, *PINNED]
    else:
        compiler = [FARLANE, "cc" if is_c else "c++", way]
    said = check(*compiler, "-Wall", "-Wextra", HERE / source, "-o", output, *flags).stderr
    assert not re.search(rf"^({HERE}.*: warning|farlane):", said, re.MULTILINE), said
    return output


@pytest.fixture(params=["-O0", "-O2", "pinned"])
def way(request):
    return request.param


@pytest.fixture
def pool(tmp_path):
    return tmp_path / "test.pool"
