"""What the tests of the library share. `scripts/test libzmq` builds it and runs them."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BUILD = Path(os.environ.get("FARLANE_BUILD", TARGET / "debug")).resolve()
INCLUDE = ROOT / "bindings/libzmq/include"
HERE = Path(__file__).parent

# What comes from the package registries is kept here between runs.
CACHE = TARGET / "judges"

# The move to shared memory, on and off.
LANES = ["shm", "tcp"]

IS_FULL = os.environ.get("FARLANE_TEST_FULL") == "1"


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def isolated(*command, lane="", timeout=120, on_farlane=True):
    """Runs a command in an empty directory, on a network of its own, and ends what it left."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    # The shell stays as the first process, to which signals would not do what they usually do.
    shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
    run = [BUILD / "farlane", "run", "--verbose", "--"] if on_farlane else []
    with tempfile.TemporaryDirectory() as place:
        variables = {"FARLANE_LANE": lane, "FARLANE_RUNTIME_DIR": place, "HOME": place}
        return subprocess.run(
            ["timeout", "--signal=KILL", str(timeout), *unshare, *shell, *run, *command],
            cwd=place,
            env={**os.environ, **variables, "FARLANE_AUTH": "none"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )


def excused(heading):
    """The names in the first column of the manual's table under this heading."""
    section = (ROOT / "docs/libzmq.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)}


@pytest.fixture(params=LANES)
def lane(request):
    return request.param
