"""What is compared with what, and how samples become one ratio."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from .machine import Machine
from .reading import DETAILS, Figures

Program = Callable[[Machine], Figures]

# A hypervisor may move two cores apart at any time, which slows a cache line severalfold.
SAME_PLACEMENT = 1.6
ATTEMPTS = 4


@dataclass(frozen=True)
class Row:
    """One of farlane's figures, perhaps beside another, perhaps with a goal."""

    figure: str
    unit: str
    beside: str | None = None
    label: str = ""
    # For the ratio, or for the figure itself if it stands alone.
    goal: float | None = None

    @property
    def lower_is_better(self) -> bool:
        return self.unit not in ("op/s", "GB/s")


@dataclass(frozen=True)
class Trial:
    """Programs that are run back to back, and the rows that their figures make."""

    programs: Sequence[Program]
    rows: Sequence[Row]
    # Whether both ends run here, so that it matters where the cores are.
    is_local: bool = True
    # Whether it takes long, or its peer does to build, so that a quick run leaves it out.
    is_long: bool = False


@dataclass(frozen=True)
class Result:
    row: Row
    ours: float
    theirs: float | None
    ratio: float | None
    # For each of `DETAILS`, our figure's and then theirs.
    details: Sequence[tuple[float | None, float | None]]

    @classmethod
    def of(cls, row: Row, samples: Sequence[Figures]) -> "Result":
        def middle(name: str) -> float | None:
            values = [sample[name] for sample in samples if name in sample]
            return median(values) if len(values) == len(samples) else None

        ours = median(sample[row.figure] for sample in samples)
        details = [(middle(f"{row.figure}.{it}"), middle(f"{row.beside}.{it}")) for it in DETAILS]
        if row.beside is None:
            return cls(row, ours, None, None, details)
        # In a quick run on a busy machine, the side that yields may get nothing done.
        pairs = [(it[row.figure], it[row.beside]) for it in samples]
        ratio = median(first / second if second else math.inf for first, second in pairs)
        return cls(row, ours, middle(row.beside), ratio, details)

    @property
    def is_met(self) -> bool:
        value, goal = self.ours if self.ratio is None else self.ratio, self.row.goal
        return goal is None or (value <= goal if self.row.lower_is_better else value >= goal)


def _sample(machine: Machine, trial: Trial) -> Figures:
    """Runs a trial, and again if the cores moved meanwhile."""
    for _ in range(1 if machine.quick or not trial.is_local else ATTEMPTS):
        figures: Figures = {}
        crossings = [*machine.limit("cache_line").values()]
        for program in trial.programs:
            figures |= program(machine)
            crossings += machine.limit("cache_line").values()
        if max(crossings) < min(crossings) * SAME_PLACEMENT:
            break
    return figures


def measure(machine: Machine, trials: Sequence[Trial], rounds: int) -> list[Result]:
    samples: list[list[Figures]] = [[] for _ in trials]
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        for trial, taken in zip(trials, samples, strict=True):
            taken.append(_sample(machine, trial))
    return [
        Result.of(row, taken)
        for trial, taken in zip(trials, samples, strict=True)
        for row in trial.rows
    ]
