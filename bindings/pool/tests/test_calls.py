"""The calls of pool.h, and faults."""

import os
import random
import re
import signal
import subprocess
import time

import pytest
from conftest import FARLANE, HERE, build, check, run

CASES = re.findall(r"^    CASE\((\w+)", (HERE / "programs/calls.c").read_text(), re.MULTILINE)
HAVE_OWN_TESTS = {"full_disk", "address_taken", "freeing_twice"}


@pytest.fixture(scope="module", params=["-O2", "pinned"])
def calls(request, tmp_path_factory):
    return build(
        request.param, "programs/calls.c", tmp_path_factory.mktemp(request.param) / "calls"
    )


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return build("-O2", "programs/ledger.c", tmp_path_factory.mktemp("ledger") / "ledger")


@pytest.mark.parametrize("case", [it for it in CASES if it not in HAVE_OWN_TESTS])
def test_case(calls, case, tmp_path):
    check(calls, case, cwd=tmp_path)
    check(FARLANE, "pool", "check", tmp_path / "a")


def test_a_full_disk_is_an_error_and_freeing_still_works(calls, tmp_path):
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = (
        'mount -t tmpfs -o size=8m small "$0" && cd "$0" && "$1" full_disk && "$2" pool check a'
    )
    said = check("unshare", *user, "--mount", "sh", "-c", script, tmp_path, calls, FARLANE).stderr
    assert "No space left on device" in said


def test_a_pinned_pool_refuses_when_its_address_is_taken(tmp_path):
    calls = build("pinned", "programs/calls.c", tmp_path / "calls")
    assert "that address is taken" in check(calls, "address_taken", cwd=tmp_path).stderr


def test_freeing_twice_ends_the_program_before_it_can_commit(calls, tmp_path):
    done = run(calls, "freeing_twice", cwd=tmp_path)
    assert done.returncode == -signal.SIGABRT and "it was freed before" in done.stderr


def test_a_thousand_kills_leave_one_commit_or_the_next(ledger, pool):
    luck, acknowledged, unacknowledged = random.Random(1), 0, 0
    for kill in range(1000):
        # Every twentieth dies at any moment of its start: in recovery, or creating the pool.
        if kill % 100 == 0:
            pool.unlink(missing_ok=True)
            acknowledged = 0
        with subprocess.Popen([ledger, pool, "write"], stdout=subprocess.PIPE, bufsize=0) as writer:
            printed = b"" if kill % 20 == 0 else writer.stdout.readline()
            time.sleep(luck.random() * 0.004)
            writer.kill()
            numbers = [int(it) for it in (printed + writer.stdout.read()).split()]
        assert writer.returncode == -signal.SIGKILL
        if numbers:
            assert numbers[0] in (acknowledged, acknowledged + 1)
            unacknowledged += numbers[0] - acknowledged
            acknowledged = numbers[-1]
        if kill % 50 == 49:
            check(FARLANE, "pool", "check", pool)
    assert unacknowledged > 0, "no kill fell inside a commit"


def test_a_killed_creator_leaves_nothing_in_the_way(ledger, pool):
    """strace kills it at each of its writes and syncs in turn."""
    for call in ["fallocate", "pwrite64", "fdatasync", "linkat", "fsync"]:
        for count in range(1, 5):
            kill = ["-o", "/dev/null", f"--inject={call}:signal=KILL:when={count}"]
            stop = "--inject=write:signal=KILL"
            assert run("strace", *kill, stop, ledger, pool, "write").returncode == -signal.SIGKILL
            assert set(pool.parent.iterdir()) <= {pool}
            with subprocess.Popen([ledger, pool, "write"], stdout=subprocess.PIPE) as writer:
                assert writer.stdout.readline() == b"0\n"
                writer.kill()
            pool.unlink()


def test_readers_and_snapshots_see_whole_commits_while_a_writer_goes_on(ledger, pool, tmp_path):
    with subprocess.Popen([ledger, pool, "write"], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            command = [ledger, pool, "read", "200"]
            readers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
            for number in range(5):
                check(FARLANE, "pool", "snapshot", pool, tmp_path / str(number))
                check(ledger, tmp_path / str(number), "read", 1)
            assert "has a writer already" in run(ledger, pool, "write").stderr
            for reader in readers:
                seen = [int(it) for it in reader.communicate()[0].split()]
                assert reader.returncode == 0 and seen == sorted(seen) and seen[0] < seen[-1]
        finally:
            writer.kill()


def test_a_pool_lives_beside_the_standard_library_and_others(way, tmp_path):
    """One of them is built without the pass, and another has the same literal."""
    plain = """#include <map>
        int sum(int n) { std::map<int, int> m; while (n) m[n--]; return m.size(); }"""
    literal = 'const char *other() { return "a literal"; }'
    for compiler, name, text in [(["g++"], "plain", plain), ([FARLANE, "c++"], "same", literal)]:
        flags = ["-O2", "-xc++", "-", "-shared", "-fPIC", "-o", tmp_path / f"lib{name}.so"]
        check(*compiler, *flags, input=text)
    libraries = [tmp_path / "libplain.so", *[tmp_path / "libsame.so"] * (way != "pinned")]
    program = build(
        way, "programs/neighbours.cpp", tmp_path / "a", "-Wl,--no-as-needed", *libraries
    )
    assert [check(program, cwd=tmp_path).stderr for _ in range(2)] == ["", ""]
