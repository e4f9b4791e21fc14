"""Holds docs/support.md to the tests of this run. It is a plugin, so that no test runs twice."""

import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from opweave.cli.support import BACK_ENDS, LISTS, Mark, Results

TOOL = runpy.run_path(str(Path(__file__).parent.parent / "tools" / "support_matrix.py"))


def published(page):
    """The cells of each row, by the title of its list and its name."""
    rows = {}
    for title, section in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.M):
        for name, cells in re.findall(r"^\| (`.*?`) \| (.*) \|$", section, re.M):
            rows[title, name] = cells.split(" | ")
    return rows


def compare(page, results, skipped_on_cpu=()):
    """The cells that `results` contradict, and how many of each back end they confirm."""
    claims, wrong, confirmed = published(page), [], Counter()
    skipped = {case: [Mark.FAILED] * len(BACK_ENDS) for case in skipped_on_cpu}
    for name, title in LISTS.items():
        lines = TOOL["lines"](results.rows(name))
        with_skips = TOOL["lines"](Results({}, results.cases | skipped).rows(name))
        for (row, *marks, _), (_, on_cpu, *_) in zip(lines, with_skips, strict=True):
            cells = zip(BACK_ENDS, claims.get((title, row), ()), marks, strict=False)
            for back_end, claim, found in cells:
                # A machine may lack a GPU or its tools, but it has no excuse for the CPU.
                if back_end == "cpu" and on_cpu == Mark.FAILED != found:
                    found = "skipped"
                holds = claim in (Mark.PASSED, Mark.COMPILED)
                if found in ((Mark.FAILED, "skipped") if holds else ()) or (
                    claim == Mark.FAILED and found == Mark.PASSED
                ):
                    wrong.append(f"{title} {row} on {back_end}: it says {claim}, not {found}")
                confirmed[back_end] += found == claim or (holds and found == Mark.PASSED)
    return wrong, confirmed


class Claims:
    def __init__(self):
        self.seen, self.skipped_on_cpu, self.lines = defaultdict(set), set(), []

    def pytest_runtest_logreport(self, report):
        if not (shown := TOOL["shown_by"](report.nodeid.partition("::")[2])):
            return
        case, back_end, mark = shown
        if report.failed or (report.skipped and hasattr(report, "wasxfail")):
            self.seen[case, back_end].add(Mark.FAILED)
        elif report.skipped and back_end == "cpu":
            self.skipped_on_cpu.add(case)
        elif report.passed and report.when == "call":
            self.seen[case, back_end].add(mark)

    def pytest_sessionfinish(self, session):
        is_worker = hasattr(session.config, "workerinput")  # It has seen only its own share.
        if is_worker or not (self.seen or self.skipped_on_cpu):
            return
        page = TOOL["PAGE"].read_text(encoding="utf-8")
        results = Results({}, TOOL["marks_of"](self.seen, TOOL["table_cases"]()))
        wrong, confirmed = compare(page, results, self.skipped_on_cpu)
        counts = ", ".join(f"{confirmed[back_end]} on {back_end}" for back_end in BACK_ENDS)
        self.lines = [f"Of its {len(published(page))} rows, this run confirms {counts}.", *wrong]
        if wrong:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.lines:
            terminalreporter.section("docs/support.md", red=len(self.lines) > 1)
            terminalreporter.line("\n".join(self.lines))
