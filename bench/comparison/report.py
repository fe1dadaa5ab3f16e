"""The table and the chart."""

import math
import platform
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path

from .trial import Result

MARKS = ("<!-- bench/compare writes from here -->", "<!-- to here -->")


def amount(value: float, unit: str) -> str:
    if unit == "op/s":
        value, unit = (value / 1e6, "M/s") if value >= 1e5 else (value / 1e3, "k/s")
    return f"{number(value)} {unit.replace('us', 'µs')}"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _cells(result: Result) -> list[str]:
    row = result.row
    cells = [f"`{row.figure}`", amount(result.ours, row.unit), "", "", ""]
    if result.theirs is not None and result.ratio is not None:
        cells[2:4] = f"{row.label}: {amount(result.theirs, row.unit)}", number(result.ratio)
    if row.goal is not None:
        goal = number(row.goal) if row.beside else amount(row.goal, row.unit)
        cells[4] = f"{'≤' if row.lower_is_better else '≥'} {goal}"
        cells[4] += "" if result.is_met else " **missed**"
    return cells


def table(results: Sequence[Result]) -> str:
    rows = [["Figure", "farlane", "Beside", "Ratio", "Goal"], *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def chart(results: Sequence[Result]) -> str:
    """A bar for each goal that is a ratio, from 1 to how many times faster farlane is."""
    bars = [
        (result.row, 1 / result.ratio if result.row.lower_is_better else result.ratio)
        for result in results
        if result.ratio and result.row.goal
    ]
    one, decade, pitch = 560, 130, 22
    bottom = 40 + pitch * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 940 {bottom + 25}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{one}" y="20" font-weight="bold">Times as fast, on a log scale</text>',
    ]
    for power in range(3):
        x = one + decade * power
        parts.append(f'<path d="M{x} 32V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{10**power}</text>')
    for index, (row, speed) in enumerate(bars):
        y, end = 48 + pitch * index, round(one + decade * math.log10(speed))
        name = escape(f"{row.figure} beside {row.label}")
        parts.append(f'<text x="{one - 60}" y="{y + 4}" text-anchor="end">{name}</text>')
        parts.append(f'<path d="M{one} {y}H{end}" stroke="#2b6cb0" stroke-width="14"/>')
        parts.append(f'<text x="{max(one, end) + 6}" y="{y + 4}">{number(speed)}</text>')
    return "\n".join([*parts, "</svg>\n"])


def write(docs: Path, results: Sequence[Result], rounds: int) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kernel = ".".join(platform.release().split(".")[:2])
    caption = (
        f"Medians of {rounds} rounds on two cores of {model[1] if model else platform.machine()}, "
        f"under Linux {kernel}."
    )
    page = docs / "performance.md"
    before, _, rest = page.read_text().partition(MARKS[0])
    after = rest.partition(MARKS[1])[2]
    page.write_text(f"{before}{MARKS[0]}\n\n{caption}\n\n{table(results)}\n\n{MARKS[1]}{after}")
    (docs / "performance.svg").write_text(chart(results))
