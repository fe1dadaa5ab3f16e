"""Runs fio, and reads what it reports."""

import json
from collections.abc import Sequence
from typing import Any

from .machine import Machine
from .reading import Figures, processor_time, with_server

FLAGS = ["--output-format=json", "--norandommap", "--lat_percentiles=1", "--time_based"]
PERCENTILES = {"value": "50.000000", "p99": "99.000000", "p999": "99.900000"}


def job_of(output: str) -> Any:
    return json.loads(output[output.index("{") :])["jobs"][0]


def parse(output: str, way: str, unit: str) -> Figures:
    """A reading, with fio's own processor time and the `count` of operations."""
    job = job_of(output)
    result = job[way]
    if unit == "us":
        times = result["lat_ns"]["percentile"]
        reading = {name: times[rank] / 1e3 for name, rank in PERCENTILES.items()}
    else:
        reading = {"value": result["iops"] if unit == "op/s" else result["bw_bytes"] / 1e9}
    cores = (job["usr_cpu"] + job["sys_cpu"]) / 100
    return {**reading, "cpu_us": cores * 1e6 / result["iops"], "count": result["total_ios"]}


def run(machine: Machine, flags: Sequence[str], way: str, unit: str, *server: int) -> Figures:
    # On a busy machine, a short run may be over before its first operation.
    for _ in range(5):
        before = processor_time(*server)
        output = machine.run(machine.on_core(0, ["fio", *flags]))
        if job_of(output)[way]["total_ios"] > 0:
            break
    return with_server(parse(output, way, unit), processor_time(*server) - before)
