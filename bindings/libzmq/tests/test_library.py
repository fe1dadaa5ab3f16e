"""The library as C sees it: its symbols, its header, its answers, and its memory."""

import difflib
import re
from pathlib import Path

import pytest
from conftest import BUILD, HERE, INCLUDE, IS_FULL, check, isolated

CASES = re.findall(r"^    CASE\((\w+)\),$", (HERE / "cases.c").read_text(), re.MULTILINE)
OURS = [f"-I{INCLUDE}", f"-L{BUILD}", "-DZMQ_BUILD_DRAFT_API"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    place = tmp_path_factory.mktemp("programs")

    def program(name, *flags):
        if not (place / name).exists():
            strict = ["-Wall", "-Wextra", "-Werror", "-g", "-pthread"]
            check("cc", *strict, *flags, HERE / f"{name}.c", "-lzmq", "-o", place / name)
        return place / name

    return program


def symbols(library):
    return set(check("nm", "-D", "--defined-only", "--format=just-symbols", library).split())


def test_it_exports_all_that_libzmq_does_and_only_zeromqs_names():
    theirs = symbols(check("cc", "-print-file-name=libzmq.so").strip())
    ours = symbols(BUILD / "libzmq.so")
    assert len(theirs) >= 70 and theirs <= ours
    assert all(name.startswith("zmq_") for name in ours)
    drafts = set(re.findall(r"\b(zmq_\w+) \(", Path("/usr/include/zmq.h").read_text()))
    assert drafts <= ours


def test_the_header_agrees_with_libzmqs(tmp_path):
    macros = check("cc", "-dM", "-E", "-xc", "/usr/include/zmq.h")
    names = re.findall(r"^#define (ZMQ_\w+|EFSM|ETERM|EMTHREAD|ENOCOMPATPROTO) \S", macros, re.M)
    names = [name for name in names if name not in ("ZMQ_VERSION", "ZMQ_VERSION_PATCH")]
    names += [
        f"{how}({it})" for how in ("sizeof", "_Alignof") for it in ("zmq_msg_t", "zmq_pollitem_t")
    ]
    lines = "".join(f'printf("{name} %ld\\n", (long){name});' for name in names)
    (tmp_path / "show.c").write_text(f"#include <zmq.h>\nint main(void) {{ {lines} }}")

    def shown(*flags):
        check("cc", *flags, "show.c", cwd=tmp_path)
        return check(tmp_path / "a.out")

    assert len(names) > 150 and shown(f"-I{INCLUDE}") == shown()
    # A prototype that differs from the one before it is an error.
    header = (INCLUDE / "zmq.h").read_text()
    prototypes = re.findall(r"^(?!typedef)\w[\w *]*\bzmq_\w+\([^;]*;", header, re.MULTILINE)
    assert len(prototypes) > 70
    both = "#define ZMQ_BUILD_DRAFT_API\n#include <zmq.h>\n" + "\n".join(prototypes)
    check("cc", "-fsyntax-only", "-xc", "-", input=both)
    check("c++", "-fsyntax-only", "-Wall", "-Wpedantic", "-Werror", "-xc++", INCLUDE / "zmq.h")


def test_it_answers_right_and_wrong_calls_as_libzmq_does(compiled):
    probe = ["env", "FARLANE_VERBOSE=0", compiled("probe")]
    theirs, ours = (isolated(*probe, on_farlane=it) for it in (False, True))
    assert theirs.returncode == ours.returncode == 0
    lines = [done.stdout.splitlines() for done in (theirs, ours)]
    differences = list(difflib.unified_diff(*lines, n=1, lineterm=""))
    assert len(lines[0]) > 10_000 and not differences, "\n".join(differences[:200])


@pytest.mark.parametrize("case", CASES)
def test_case(compiled, case, lane):
    done = isolated(compiled("cases", *OURS), case, lane=lane)
    assert done.returncode == 0, done.stdout


def test_nothing_leaks_or_is_misused_under_valgrind(compiled, lane):
    valgrind = ["valgrind", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes", "-q"]
    rounds = "50" if IS_FULL else "3"
    done = isolated(*valgrind, compiled("churn", *OURS), rounds, lane=lane, timeout=900)
    assert done.returncode == 0, done.stdout[-10_000:]
    assert (": on shm" in done.stdout) == (lane == "shm")
