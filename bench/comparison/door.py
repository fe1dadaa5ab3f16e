"""The doors beside nbdkit, qemu-nbd, qemu-storage-daemon and the kernel's NVMe target."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from . import fio
from .machine import BENCH, Machine, rust_peers
from .reading import Figures, named, processor_time, with_server
from .trial import Program, Row, Trial

BLOCK = 4096
VOLUME = "disk"
IN_GUEST = str(BENCH.parent / "scripts/in-guest")

# The commands that serve a file on a Unix socket, one for each setting that is worth a try.
Servers = Callable[[Machine, Path, Path], list[list[str]]]


@dataclass(frozen=True)
class Job:
    name: str
    pattern: str
    size: str
    depth: int

    @property
    def is_latency(self) -> bool:
        return self.depth == 1

    @property
    def way(self) -> str:
        return self.pattern.removeprefix("rand")

    @property
    def unit(self) -> str:
        return "us" if self.is_latency else {"4k": "op/s", "1m": "GB/s"}[self.size]

    @property
    def figure(self) -> str:
        return f"{self.way}_{self.name}_{self.size}"

    @property
    def flags(self) -> list[str]:
        return [f"--rw={self.pattern}", f"--bs={self.size}", f"--iodepth={self.depth}"]


READS = Job("rate", "randread", "4k", 32)
WRITES = Job("rate", "randwrite", "4k", 32)
LARGE_READS = Job("bandwidth", "read", "1m", 8)
LARGE_WRITES = Job("bandwidth", "write", "1m", 8)
ONE_READ = Job("latency", "randread", "4k", 1)


# Does a job on the server that has this file, socket and process id.
Client = Callable[[Machine, Job, Path, Path, int], Figures]


@cache
def contents(size: int) -> bytes:
    """Random blocks, with their numbers at both ends."""
    stamps = (number.to_bytes(8, "little") for number in range(size // BLOCK))
    return b"".join(stamp + os.urandom(BLOCK - 16) + stamp for stamp in stamps)


@contextmanager
def backing(machine: Machine) -> Iterator[Path]:
    """A file on tmpfs without holes, which would not be copied from anywhere."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        file = Path(directory) / VOLUME
        file.write_bytes(contents((16 if machine.quick else 256) << 20))
        yield file


def milliseconds(machine: Machine) -> int:
    return 20 if machine.quick else 500


def fio_timing(job: Job, runtime: int) -> list[str]:
    return ["--name=job", *job.flags, *fio.FLAGS, f"--runtime={runtime}ms"]


def nbd_client(machine: Machine, job: Job, file: Path, socket: Path, pid: int) -> Figures:
    door = ["--ioengine=nbd", f"--uri=nbd+unix:///{VOLUME}?socket={socket}"]
    timed = [*fio_timing(job, milliseconds(machine)), f"--size={file.stat().st_size}", *door]
    reading = fio.run(machine, timed, job.way, job.unit, pid)

    # Blocks that hold their offsets are written and read back as the job would, and must then be
    # in the file too. With this `--rw`, fio reads back what it has written.
    check = f"--bs={job.size} --size=16m --verify=pattern --verify_pattern=%o --verify_state_save=0"
    through = ["--name=door", "--rw=randwrite", f"--iodepth={job.depth}", *door]
    beside = ["--name=file", "--stonewall", "--rw=read", f"--filename={file}"]
    machine.run(machine.on_core(0, ["fio", *check.split(), *through, *beside]))
    return reading


def vhost_client(machine: Machine, job: Job, file: Path, socket: Path, pid: int) -> Figures:
    def drive(test: str, argument: object) -> str:
        command = [rust_peers(messaging=False), "vhost", test, socket, job.depth, argument]
        return machine.run(machine.on_core(0, [*map(str, command)]))

    before = processor_time(pid)
    reading = json.loads(drive("read", milliseconds(machine)))
    used = processor_time(pid) - before
    drive("compare", file)
    return with_server(reading, used)


def farlane(flag: str, runs: int) -> Servers:
    """It has one setting, and as many runs as one peer has, since any run may be a slow one."""

    def commands(machine: Machine, file: Path, socket: Path) -> list[list[str]]:
        data = f"--data={machine.scratch / 'door'}"
        serve = [str(machine.program), "serve", data, str(file), "--writable", f"{flag}{socket}"]
        return [serve] * runs

    return commands


def nbdkit(_machine: Machine, file: Path, socket: Path) -> list[list[str]]:
    server = ["nbdkit", "--foreground", f"--unix={socket}"]
    return [[*server, f"--threads={threads}", "file", str(file)] for threads in (1, 4, 16)]


def qemu_files(file: Path) -> list[str]:
    """Each way in which QEMU can reach the file."""
    ways = ["aio=threads", "aio=io_uring"]
    # Linux's own asynchronous I/O takes `O_DIRECT`, which tmpfs has had since 6.6.
    with suppress(OSError):
        os.close(os.open(file, os.O_DIRECT))
        ways.append("aio=native,cache.direct=on")
    return [f"driver=file,filename={file},{way}" for way in ways]


def qemu_nbd(_machine: Machine, file: Path, socket: Path) -> list[list[str]]:
    server = ["qemu-nbd", "--persistent", "--shared=0", "-x", VOLUME, f"--socket={socket}"]
    return [[*server, "--image-opts", options] for options in qemu_files(file)]


def storage_daemon(_machine: Machine, file: Path, socket: Path) -> list[list[str]]:
    export = "vhost-user-blk,id=door,node-name=disk,writable=on,iothread=io,addr.type=unix"
    return [
        [
            "qemu-storage-daemon",
            "--object=iothread,id=io,poll-max-ns=32768",
            f"--blockdev=node-name=disk,{options}",
            f"--export={export},addr.path={socket}",
        ]
        # Its pool of threads is ten times as slow as the other ways. Polling longer gains nothing.
        for options in qemu_files(file)[1:]
    ]


def best(name: str, job: Job, client: Client, *servers: Servers) -> Program:
    """The best figure that any of these servers reaches with any setting, and the least CPU."""

    def measure(machine: Machine) -> Figures:
        socket, runs = machine.scratch / "door.socket", []
        with backing(machine) as file:
            for server in servers:
                commands = server(machine, file, socket)
                for command in commands[-1:] if machine.quick else commands:
                    socket.unlink(missing_ok=True)
                    with machine.serving(command, lambda: machine.is_accepting(socket)) as pid:
                        runs.append(client(machine, job, file, socket, pid))
                    # What one server has written must not pass for the next one's work.
                    with file.open("r+b") as disk:
                        disk.write(contents(file.stat().st_size))
        fastest = (min if job.is_latency else max)(runs, key=lambda run: run["value"])
        least = min(run["server_cpu"] for run in runs)
        return {**named(name, fastest), f"{name}.server_cpu": least}

    return measure


def rows(name: str, job: Job, label: str, goal: float) -> list[Row]:
    return [
        Row(name, job.unit, "peer", label, goal),
        Row(f"{name}.server_cpu", "us", "peer.server_cpu", label),
    ]


def nbd(job: Job, goal: float) -> Trial:
    name = f"door.nbd.{job.figure}"
    ours = best(name, job, nbd_client, farlane("--nbd=", runs=3))
    theirs = best("peer", job, nbd_client, nbdkit, qemu_nbd)
    return Trial([ours, theirs], rows(name, job, "the better of nbdkit and qemu-nbd", goal))


def vhost(job: Job, goal: float) -> Trial:
    name = f"door.vhost.{job.figure}"
    ours = best(name, job, vhost_client, farlane(f"--vhost={VOLUME}=", runs=2))
    theirs = best("peer", job, vhost_client, storage_daemon)
    return Trial([ours, theirs], rows(name, job, "qemu-storage-daemon", goal))


def nvme(job: Job) -> Trial:
    name = f"door.nvme.emulated_{job.figure}"

    def measure(machine: Machine) -> Figures:
        # The guest has a /tmp of its own, and writes only to its working directory.
        with tempfile.TemporaryDirectory(dir=machine.scratch) as directory:
            for program in (machine.program, BENCH / "nvme-targets.sh"):
                shutil.copy(program, directory)
            script = ["./nvme-targets.sh", f"./{machine.program.name}", *fio_timing(job, 3000)]
            machine.run(["env", "-C", directory, IN_GUEST, *script])
            ours, theirs = (
                Path(directory, f"{it}.json").read_text() for it in ("farlane", "nvmet")
            )
        return {
            name: fio.parse(ours, job.way, job.unit)["value"],
            "nvmet": fio.parse(theirs, job.way, job.unit)["value"],
        }

    row = Row(name, job.unit, "nvmet", "the kernel's target, both emulated")
    return Trial([measure], [row], is_local=False, is_long=True)


NBD = [
    nbd(READS, 1.2),
    nbd(LARGE_READS, 1.2),
    nbd(WRITES, 1.1),
    nbd(LARGE_WRITES, 1.1),
    nbd(ONE_READ, 0.75),
]
VHOST = [vhost(READS, 2), vhost(ONE_READ, 0.5)]
NVME = [nvme(READS)]
TRIALS = NBD + VHOST + NVME


def fetch(trials: Sequence[Trial]) -> None:
    """Gets what these trials need from the network."""
    if any(it in VHOST for it in trials):
        rust_peers(messaging=False)
    if any(it in NVME for it in trials):
        # Its first run downloads a kernel.
        subprocess.run([IN_GUEST, "true"], cwd=BENCH, check=True)
