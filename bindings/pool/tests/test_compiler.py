"""`farlane cc`: what it diagnoses, and how it fits in a build."""

import os
import re
import shutil

import pytest
from conftest import AUDIT, BUILD, FARLANE, HERE, ROOT, build, check, run

DANGLING, WRONG_KIND = 12, 7


@pytest.fixture(scope="module", params=["-O0", "-O2"])
def hazards(request, tmp_path_factory):
    return build(request.param, "programs/hazards.c", tmp_path_factory.mktemp("built") / "hazards")


def line_of(case):
    lines = (HERE / "programs/hazards.c").read_text().splitlines()
    return f"hazards.c:{1 + next(n for n, it in enumerate(lines) if f'/* {case} */' in it)}"


def test_integers_that_look_like_addresses_stay_as_they_are(hazards, pool):
    assert check(hazards, pool, "look_alikes").stdout == check(hazards, pool, "show").stdout


@pytest.mark.parametrize("case", ["heap", "stack", "bytes", "tag"])
def test_what_would_dangle_is_warned_of_with_its_line(hazards, pool, case):
    assert f"{line_of(case)}: warning:" in check(hazards, pool, case).stderr


@pytest.mark.parametrize("case", ["copied", "library"])
def test_what_no_check_has_seen_is_warned_of_too(hazards, pool, case):
    assert check(hazards, pool, "freed").stderr == ""
    assert "would dangle in the next run" in check(hazards, pool, case).stderr


@pytest.mark.parametrize("case", ["heap", "stack", "bytes"])
def test_the_audit_reports_and_changes_nothing(hazards, pool, case):
    assert check(hazards, pool, "cleared", env=AUDIT).stderr == ""
    stored, refused = pool.read_bytes(), run(hazards, pool, case, env=AUDIT)
    assert refused.returncode == DANGLING and line_of(case) in refused.stderr
    assert pool.read_bytes() == stored

    check(hazards, pool, case)
    stored, found = pool.read_bytes(), run(FARLANE, "pool", "check", pool)
    assert found.returncode == 1 and "1 of its words" in found.stderr
    assert pool.read_bytes() == stored


def test_the_audit_covers_pinned_pools(pool, tmp_path):
    hazards = build("pinned", "programs/hazards.c", tmp_path / "hazards", "-w")
    assert run(hazards, pool, "stack", env=AUDIT).returncode == DANGLING
    check(hazards, pool, "bytes", env=AUDIT)


def compile_text(text, *flags):
    return check(FARLANE, "cc", "-O2", "-xc", "-", "-c", "-o", "/dev/null", *flags, input=text)


def test_a_tag_in_the_high_bits_is_warned_of_when_compiling():
    said = compile_text("\nlong tag(void *p) { return (long)p | 1L << 50; }").stderr
    assert "<stdin>:2: warning: a pointer into a pool needs its high bits" in said


def test_it_reports_the_checks_that_it_left_out():
    text = "int *get(int **p) { return *p; } int is_set(int **p) { return *p != 0; }"
    assert "1 checks, and 1 left out" in compile_text(text, "--farlane-report").stderr


def test_a_copy_of_a_template_without_checks_fails_the_link(tmp_path):
    other = "#include <map>\nint first(std::map<int, int> &map) { return map[0]; }"
    check("g++", "-xc++", "-", "-c", "-o", tmp_path / "other.o", input=other)
    link = [FARLANE, "c++", tmp_path / "other.o", HERE / "programs/runs.cpp", "-o", tmp_path / "a"]
    done = run(*link)
    assert done.returncode != 0 and "build that file with `farlane c++` too" in done.stderr
    check(FARLANE, "c++", "-xc++", "-", "-c", "-o", tmp_path / "other.o", input=other)
    check(*link)


def test_a_pool_is_for_programs_of_its_own_kind(tmp_path):
    check(build("pinned", "programs/runs.cpp", tmp_path / "pinned"), cwd=tmp_path)
    done = run(build("-O2", "programs/runs.cpp", tmp_path / "compiled"), cwd=tmp_path)
    assert done.returncode == WRONG_KIND and "with a plain C or C++ compiler" in done.stderr


@pytest.mark.parametrize("flags", ["", "-O3 -flto", "-Os -std=c++20"])
def test_make_builds_with_it_after_an_installation(flags, tmp_path):
    check(ROOT / "scripts/install", tmp_path, env={**os.environ, "FARLANE_BUILD": str(BUILD)})
    shutil.copy(HERE / "programs/runs.cpp", tmp_path)
    make = ["make", f"CXX={tmp_path}/bin/farlane-c++", f"CXXFLAGS={flags}", "runs"]
    assert check(*make, cwd=tmp_path).stderr == ""
    assert [check("./runs", cwd=tmp_path).stdout for _ in range(3)] == ["1\n", "2\n", "3\n"]


def test_pkg_config_builds_a_pinned_program_after_an_installation(tmp_path):
    check(ROOT / "scripts/install", tmp_path, env={**os.environ, "FARLANE_BUILD": str(BUILD)})
    search = {**os.environ, "PKG_CONFIG_PATH": f"{tmp_path}/lib/pkgconfig"}
    flags = check("pkg-config", "--cflags", "--libs", "farlane-pool", env=search).stdout.split()
    check("g++", HERE / "programs/runs.cpp", *flags, cwd=tmp_path)
    assert [check("./a.out", cwd=tmp_path).stdout for _ in range(2)] == ["1\n", "2\n"]


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("FARLANE_LIBRARY_DIR", "cargo build --release --workspace.*llvm-19-dev"),
        ("FARLANE_CLANG", "apt-get install clang-19"),
    ],
)
def test_it_says_how_to_get_what_is_missing(variable, remedy, tmp_path):
    variables = {**os.environ, variable: str(tmp_path / "missing")}
    done = run(FARLANE, "cc", HERE / "programs/calls.c", env=variables, cwd=tmp_path)
    assert done.returncode == 1 and re.search(remedy, done.stderr), done.stderr
