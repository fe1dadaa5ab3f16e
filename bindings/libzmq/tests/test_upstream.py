"""libzmq's own test programs, from Debian's source package, and pyzmq's suite."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BUILD, CACHE, LANES, ROOT, check, excused, isolated

# They test what is absent here, or the draft interface.
ABSENT = [
    "fuzzer",
    "tipc",
    "vmci",
    "gssapi",
    "ws_transport",
    "wss_transport",
    "app_meta",
    "channel",
    "client_server",
    "dgram",
    "disconnect_msg",
    "hello_msg",
    "peer",
    "radio_dish",
    "reconnect_options",
    "router_notify",
    "scatter_gather",
    "thread_safe",
    "xpub_manual_last_value",
]

PLATFORM = ["LINUX", "IPC", "CURVE", "UIO", "SO_PEERCRED", "SO_BINDTODEVICE"]


def build(source, programs):
    """They link the system's libzmq, as any program that is not rebuilt does."""
    defines = [f"#define ZMQ_HAVE_{it}\n" for it in PLATFORM] + ["#define ZMQ_USE_TWEETNACL\n"]
    (source / "src/platform.hpp").write_text("".join(defines))
    flags = ["-w", "-pthread", "-Iexternal/unity", "-Isrc"]
    # The test of CURVE plays a client with these parts of libzmq.
    parts = ["src/clock.cpp", "src/err.cpp", "src/random.cpp", "src/tweetnacl.c"]
    parts += ["external/unity/unity.c", *source.glob("tests/testutil*.cpp")]
    check("gcc", *flags, "-c", *parts, cwd=source)
    check("ar", "rc", "support.a", *source.glob("*.o"), cwd=source)

    def compile_one(file):
        # These two are of the draft calls that the library has.
        is_draft = file.stem in ("test_poller", "test_msg_init")
        draft = ["-DZMQ_BUILD_DRAFT_API", f"-L{BUILD}"] if is_draft else []
        output = programs / file.stem
        check("g++", *flags, *draft, file, "support.a", "-lzmq", "-o", output, cwd=source)

    files = source.glob("tests/test_*.cpp")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, [it for it in files if not it.stem.endswith(tuple(ABSENT))]))


@pytest.fixture(scope="session")
def programs():
    place = CACHE / "libzmq"
    if not (place / "built").exists():
        shutil.rmtree(place, ignore_errors=True)
        (place / "programs").mkdir(parents=True)
        check(ROOT / "scripts/debian-source", "zeromq3", place)
        build(next(place.glob("zeromq3-*/")), place / "programs")
        (place / "built").touch()
    return sorted((place / "programs").iterdir())


def failures(program, lane):
    done = isolated(
        program, lane=lane, timeout=5 if program.name in excused("libzmq's tests") else 120
    )
    cases = re.findall(r":(\w+):FAIL", done.stdout)
    # One that crashes or hangs has no summary, and no excuse.
    has_ended = done.returncode == 0 or re.search(r"^\d+ Tests [1-9]", done.stdout, re.MULTILINE)
    names = [f"{program.name}::{case}" for case in cases] if has_ended else [program.name]
    return dict.fromkeys(names, done.stdout[-3000:])


def test_libzmqs_programs_pass_but_for_those_in_the_manual(programs, lane):
    assert len(programs) > 80
    # They mostly sleep.
    with ThreadPoolExecutor(6) as pool:
        found = dict(zip(programs, pool.map(lambda it: failures(it, lane), programs), strict=True))
    # They wait for connections by the clock, so one that fails in that crowd runs again alone.
    for program in [it for it in programs if found[it].keys() - excused("libzmq's tests")]:
        print(f"ran again: {[*found[program]]}")
        found[program] = failures(program, lane)
    failed = {name: output for it in found.values() for name, output in it.items()}
    unexcused = failed.keys() - excused("libzmq's tests")
    assert not unexcused, "\n".join(f"==== {name}\n{failed[name]}" for name in sorted(unexcused))
    print(f"{[*found.values()].count({})} of {len(programs)} programs passed whole")


def run_pyzmqs(lane, chosen="not mypy and not cython and not test_large_send"):
    """How many passed, the names of those that failed, and the output."""
    suite = ["/usr/bin/python3", "-m", "pytest", "--pyargs", "zmq.tests", "-k", chosen]
    said = isolated(*suite, "-q", "-rfE", "-p", "no:cacheprovider", lane=lane, timeout=600).stdout
    failed = re.findall(r"^(?:FAILED|ERROR) \S*::(\w+)::(\w+)", said, re.MULTILINE)
    return sum(map(int, re.findall(r"(\d+) passed", said))), failed, said[-20_000:]


def test_pyzmqs_suite_passes_with_the_move_on_and_off():
    with ThreadPoolExecutor() as pool:
        runs = dict(zip(LANES, pool.map(run_pyzmqs, LANES), strict=True))
    for lane, (passed, failed, said) in runs.items():
        # Some wait neither for their ZAP thread nor for their subscription, and one that fails
        # may leave the rest of its class a closed socket.
        assert passed + len(failed) >= 323 and len({group for group, _ in failed}) <= 3, said
        for group, case in failed:
            again, failed_again, _ = run_pyzmqs(lane, f"{group} and {case}")
            assert again and not failed_again, said
        print(f"{lane}: {passed} passed, and alone at a second try: {failed}")
