"""The C examples and edges.c, built as a user would and run under valgrind."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BUILD = Path(os.environ.get("FARLANE_BUILD", TARGET / "debug")).resolve()

VALGRIND = ["valgrind", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes", "-q"]
# It watches the C library's malloc, and leaves the pool's in front of that.
VALGRIND += ["--soname-synonyms=somalloc=nouserintercepts"]
VALGRIND += ["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    variables = {**os.environ, "FARLANE_BUILD": BUILD, "PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    subprocess.run([ROOT / "scripts/install", prefix], env=variables, check=True)
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "farlane"], env=variables)
    for source in [*ROOT.glob("examples/c/*.c"), Path(__file__).with_name("edges.c")]:
        compiler = ["cc", "-g", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
        subprocess.run([*compiler, source, *flags.split(), "-o", prefix / source.stem], check=True)
    return prefix


@pytest.fixture
def start(prefix, tmp_path):
    started = []

    def start(name, *arguments, under=VALGRIND):
        variables = {**os.environ, "FARLANE_RUNTIME_DIR": place, "FARLANE_AUTH": "none"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*under, prefix / name, *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=variables, **pipes))
        return started[-1]

    with tempfile.TemporaryDirectory() as place:
        yield start
        for process in started:
            process.kill()
            process.wait()


@pytest.fixture
def node(start):
    assert start("bin/farlane", "serve", "--json", "--data=node", under=[]).stdout.readline()


@pytest.fixture(params=["shm", "tcp"])
def lane(request):
    return request.param


def output(process):
    said, complaints = process.communicate(timeout=300)
    assert process.returncode == 0, complaints
    return said


def address(server, lane):
    while not (line := server.stderr.readline()).startswith("far://"):
        assert line
    return f"{line.strip()}?lane={lane}"


def test_inbox(start, lane):
    owner = start("inbox", "far://127.0.0.1:0")
    assert output(start("inbox", address(owner, lane), "hello")) == f"sent over {lane}\n"
    assert output(owner) == "hello\n"


def test_table(start, lane):
    server = start("table", "serve", "far://127.0.0.1:0")
    rows = output(start("table", "gather", address(server, lane)))
    assert rows == "".join(f"{row} {row * row}\n" for row in (999, 3, 500, 12))
    assert output(server) == "1 visit\n"


def test_tally(start, node):
    assert sorted(map(output, [start("tally") for _ in range(3)])) == ["1\n", "2\n", "3\n"]


def test_notes(start):
    assert output(start("notes", "a", "b")) == "b\na\n"
    assert output(start("notes", "c")) == "c\nb\na\n"


def test_edges(start, node, lane):
    assert output(start("edges", lane)) == ""


@pytest.mark.parametrize("compiler", ["cc -xc -std=c99", "c++ -xc++ -std=c++11"])
def test_the_header_stands_alone(prefix, compiler):
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", f"-I{prefix}/include"]
    done = subprocess.run([*compiler.split(), *flags, "-"], input=b"#include <farlane.h>\n")
    assert done.returncode == 0
