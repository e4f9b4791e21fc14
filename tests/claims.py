"""Holds docs/support.md to the tests of this run. It is a plugin, so that no test runs twice."""

import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from opweave.cli.support_matrix import BACK_ENDS, LISTS, Mark, Results

TOOL = runpy.run_path(str(Path(__file__).parent.parent / "tools" / "support_matrix.py"))

# What the page says, and what a run found. Other pairs mean that too little ran to tell.
CONFIRMATIONS = {("yes", "yes"), ("compiled", "compiled"), ("compiled", "yes")}
CONTRADICTIONS = {("yes", "fails"), ("compiled", "fails"), ("fails", "yes")}


def published(page):
    """The cells of each row, by the title of its list and its name."""
    rows = {}
    for title, section in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.M):
        for name, cells in re.findall(r"^\| (`.*?`) \| (.*) \|$", section, re.M):
            rows[title, name] = cells.split(" | ")
    return rows


def _marks(results):
    """The mark of each cell, by its list's title, its row and its back end."""
    return {
        (title, row, back_end): mark
        for name, title in LISTS.items()
        for row, *marks, _ in TOOL["lines"](results.rows(name))
        for back_end, mark in zip(BACK_ENDS, marks, strict=True)
    }


def compare(page, results):
    """The cells that `results` contradict, and how many of each back end they confirm."""
    rows, wrong, confirmed = published(page), [], Counter()
    for (title, row, back_end), found in _marks(results).items():
        if (title, row) not in rows:
            continue
        claim = rows[title, row][BACK_ENDS.index(back_end)]
        if (claim, found) in CONTRADICTIONS:
            wrong.append(f"{title} {row} on {back_end}: it says {claim}, not {found}")
        confirmed[back_end] += (claim, found) in CONFIRMATIONS
    return wrong, confirmed


class Claims:
    def __init__(self):
        self.seen, self.lines = defaultdict(set), []

    def pytest_runtest_logreport(self, report):
        if not (shown := TOOL["shown_by"](report.nodeid.partition("::")[2])):
            return
        case, back_end, mark = shown
        # A machine may lack a GPU or its tools, but nothing excuses a skip on the CPU.
        is_excused = back_end != "cpu" and not hasattr(report, "wasxfail")
        if report.failed or (report.skipped and not is_excused):
            self.seen[case, back_end].add(Mark.FAILED)
        elif report.passed and report.when == "call":
            self.seen[case, back_end].add(mark)

    def pytest_sessionfinish(self, session):
        is_worker = hasattr(session.config, "workerinput")  # It has seen only its own share.
        if is_worker or not self.seen:
            return
        page = TOOL["PAGE"].read_text(encoding="utf-8")
        results = Results({}, TOOL["marks_of"](self.seen, TOOL["table_cases"]()))
        wrong, confirmed = compare(page, results)
        counts = ", ".join(f"{confirmed[back_end]} on {back_end}" for back_end in BACK_ENDS)
        self.lines = [f"Of its {len(published(page))} rows, this run confirms {counts}.", *wrong]
        if wrong:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.lines:
            terminalreporter.section("docs/support.md", red=len(self.lines) > 1)
            terminalreporter.line("\n".join(self.lines))
