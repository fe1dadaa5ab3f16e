import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from comparison import report
from comparison.machine import Failure
from comparison.reading import named
from comparison.trial import Result, Row

LATENCY = Row("fabric.shm.a", "us", "peer", "A & B", 0.8)
SAMPLES = [{"fabric.shm.a": a, "peer": b} for a, b in [(1, 2), (9, 10), (3, 3)]]


class Comparison(unittest.TestCase):
    def test_the_ratio_is_of_samples_that_were_taken_together(self):
        result = Result.of(LATENCY, SAMPLES)
        self.assertEqual((result.ours, result.theirs, result.ratio), (3, 3, 0.9))

    def test_a_miss_is_marked_in_either_direction(self):
        rate = Row("fabric.shm.a", "op/s", "peer", "peer", 0.8)
        self.assertIn("missed", report.table([Result.of(LATENCY, SAMPLES)]))
        self.assertNotIn("missed", report.table([Result.of(rate, SAMPLES)]))

    def test_a_side_that_got_nothing_done_is_shown(self):
        self.assertIn("inf", report.table([Result.of(LATENCY, [{"fabric.shm.a": 1, "peer": 0}])]))

    def test_tails_and_cost_stand_beside_the_peers(self):
        ours = named("fabric.shm.a", {"value": 1, "p99": 2, "cpu_us": 3})
        theirs = named("peer", {"value": 4, "p999": 5, "cpu_us": 6})
        row = report.table([Result.of(LATENCY, [ours | theirs])]).splitlines()[-1]
        self.assertEqual([it.strip() for it in row.split("|")[-4:-1]], ["2", "? / 5", "3 / 6"])

    def test_writing_replaces_the_table_and_nothing_else(self):
        with tempfile.TemporaryDirectory() as directory:
            docs = Path(directory)
            (docs / "performance.md").write_text(
                "before\n{}\nstale\n{}\nafter".format(*report.MARKS)
            )
            report.write(docs, [Result.of(LATENCY, SAMPLES)], 3)
            self.assertRegex((docs / "performance.md").read_text(), r"(?s)^before.*A & B.*after$")
            self.assertNotIn("stale", (docs / "performance.md").read_text())
            ElementTree.parse(docs / "performance.svg")

    def test_some_rows_are_renewed_only_under_the_same_caption(self):
        other, new = (Row("fabric.shm.a", "us", "peer", label, 2) for label in ("C", "D"))
        slower = [{"fabric.shm.a": 7, "peer": 1}]
        with tempfile.TemporaryDirectory() as directory:
            docs = Path(directory)
            (docs / "performance.md").write_text("\n".join(report.MARKS))
            report.write(docs, [Result.of(it, SAMPLES) for it in (LATENCY, other)], 3)
            renewed = [Result.of(it, slower) for it in (LATENCY, new)]
            report.write(docs, renewed, 3, report.kept_rows(docs, 3))
            self.assertEqual([row[3] for row in report.kept_rows(docs, 3)], ["7", "0.9", "7"])
            self.assertIn("beside C", (docs / "performance.svg").read_text())
            self.assertRaises(Failure, report.kept_rows, docs, 7)
