"""Unmodified libraries: built in one run, then checked and extended in two more."""

import os
import re
import shutil

import pytest
from conftest import AUDIT, FARLANE, ROOT, TARGET, build, check, run


def judge(pool, way, *programs, audits=True):
    """It must print what it does in ordinary memory, and the audit of each commit find nothing."""
    printed, addresses = "", []
    for number in range(3):
        taken = [] if way == "pinned" else addresses
        done = check(
            programs[number % len(programs)], pool, number, *taken, env=AUDIT if audits else None
        )
        address, *warnings = done.stderr.splitlines()
        assert not (audits and warnings)
        printed, addresses = printed + done.stdout, [*addresses, address]
    assert printed == check(programs[0]).stdout
    assert len(set(addresses)) == (1 if way == "pinned" else 3)
    checked = run(FARLANE, "pool", "check", pool)
    assert "is whole" in checked.stdout and (checked.returncode == 0 or not audits)
    return printed


@pytest.mark.parametrize(
    "source",
    [
        "standard.cpp",
        "classes.cpp",
        "boost.cpp",
        "nanoflann.cpp",
        "hnswlib.cpp",
        "pointers.c",
        "uthash.c",
    ],
)
def test_a_judge_prints_what_gcc_makes_it_print(source, tmp_path):
    # nanoflann copies members that it never set, which hold whatever was on the stack.
    printed, audits = set(), source != "nanoflann.cpp"
    for way in ["pinned", "-O0", "-O2"]:
        program = build(way, f"judges/{source}", tmp_path / f"judge{way}")
        printed.add(judge(tmp_path / f"{way}.pool", way, program, audits=audits))
    assert len(printed) == 1


@pytest.fixture(scope="module")
def cjson():
    place = TARGET / "judges/cjson"
    if not list(place.glob("cjson-*/")):
        shutil.rmtree(place, ignore_errors=True)
        check(ROOT / "scripts/debian-source", "cjson", place)
    return next(place.glob("cjson-*/"))


def test_cjson_as_its_own_cmake_files_build_it(cjson, way, pool, tmp_path):
    compiler, level = ("gcc", "-O2") if way == "pinned" else (f"{FARLANE} cc", way)
    flags = ["-DENABLE_CUSTOM_COMPILER_FLAGS=Off", "-DENABLE_CJSON_TEST=Off"]
    variables = {**os.environ, "CC": compiler, "CFLAGS": level}
    check("cmake", "-S", cjson, "-B", tmp_path, *flags, env=variables)
    check("cmake", "--build", tmp_path)
    flags = [f"-I{cjson}", f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path}", "-lcjson"]
    judge(pool, way, build(way, "judges/cjson.c", tmp_path / "judge", *flags))


def test_a_rebuilt_program_has_its_vtables_bound_by_name(pool, tmp_path):
    before = build("-O2", "judges/classes.cpp", tmp_path / "before")
    judge(pool, "", before, build("-O0", "judges/classes.cpp", tmp_path / "after", "-DREBUILT"))


@pytest.mark.parametrize(
    ("way", "change", "refusal"),
    [
        ("-O2", "-DSquare=Block", "Square.*, which this program lacks"),
        ("pinned", "-DREBUILT", "which is not where it was"),
    ],
)
def test_a_program_without_the_vtables_is_refused(way, change, refusal, pool, tmp_path):
    before = build(way, "judges/classes.cpp", tmp_path / "before")
    printed = check(before, pool, 0).stdout
    done = run(build(way, "judges/classes.cpp", tmp_path / "after", change), pool, 1)
    assert done.returncode != 0 and re.search(refusal, done.stderr), done.stderr
    assert check(before).stdout.startswith(printed + check(before, pool, 1).stdout)
