"""The support matrix: other projects' op lists, joined with the results of our op table.

Each file `specs/LIST.toml` maps a row to the cases of the op table that show it. An entry is an
op, which stands for all of its cases, or one case such as `"gelu.tanh"`. A row with variants is a
table of them. The package holds no results: they come from a run of the tests.
"""

import enum
import json
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opweave.errors import ArgumentError

SPECS = Path(__file__).with_name("specs")
LISTS = {"max": "MAX", "ggml": "ggml", "pytorch": "PyTorch", "opkind": "OpKind", "aten": "ATen"}
BACK_ENDS = ("cpu", "vulkan", "cuda", "opencl")


class Mark(enum.StrEnum):
    """What the tests showed on one back end."""

    PASSED = "yes"
    COMPILED = "compiled"
    PARTLY = "partly"
    FAILED = "fails"
    UNTESTED = "untested"


MEANINGS = {
    Mark.PASSED: "Every case ran and gave the reference's values.",
    Mark.COMPILED: "Compiled only: the code of every case assembles, but not all of it has run.",
    Mark.PARTLY: "Some cases passed, and the others were skipped or missing.",
    Mark.FAILED: "A case failed.",
    Mark.UNTESTED: "No case ran.",
}


def combined(marks: Iterable[Mark]) -> Mark:
    """The mark of a whole, from those of its parts."""
    found = set(marks)
    if Mark.FAILED in found:
        return Mark.FAILED
    if found <= {Mark.UNTESTED}:
        return Mark.UNTESTED
    if found & {Mark.UNTESTED, Mark.PARTLY}:
        return Mark.PARTLY
    return Mark.COMPILED if Mark.COMPILED in found else Mark.PASSED


@dataclass(frozen=True)
class Row:
    name: str
    entries: Sequence[str]
    marks: Sequence[Mark]  # One for each of BACK_ENDS.
    variants: Sequence["Row"] = ()


@dataclass(frozen=True)
class Results:
    devices: dict[str, str]  # What each back end's tests ran on.
    cases: dict[str, list[Mark]]

    @classmethod
    def load(cls, path: str) -> "Results":
        """What `tools/support_matrix.py --results` wrote."""
        try:
            stored = json.loads(Path(path).read_bytes())
            cases = {case: [*map(Mark, marks.split())] for case, marks in stored["cases"].items()}
            if any(len(marks) != len(BACK_ENDS) for marks in cases.values()):
                raise ValueError("a case does not have one mark for each back end")
            return cls(dict(stored["devices"]), cases)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ArgumentError(
                f"{path} does not hold results of the op table: {type(error).__name__}: {error}",
                "tools/support_matrix.py --results writes them from a test report.",
            ) from None

    def dumps(self) -> str:
        cases = {case: " ".join(marks) for case, marks in sorted(self.cases.items())}
        return json.dumps({"devices": self.devices, "cases": cases}, indent=1) + "\n"

    def rows(self, list_name: str) -> list[Row]:
        return [self._row(*item) for item in read_list(list_name).items()]

    def _row(self, name: str, content: Any) -> Row:
        if isinstance(content, dict):
            variants = [self._row(*item) for item in content.items()]
            return Row(name, (), _by_back_end([row.marks for row in variants]), variants)
        return Row(name, content, _by_back_end([*map(self._marks, content)]))

    def _marks(self, entry: str) -> list[Mark]:
        return _by_back_end([self.cases[case] for case in cases_of(entry, self.cases)])


def _by_back_end(parts: Sequence[Sequence[Mark]]) -> list[Mark]:
    return [combined(marks[i] for marks in parts) for i in range(len(BACK_ENDS))]


def read_list(name: str) -> dict[str, Any]:
    return tomllib.loads((SPECS / f"{name}.toml").read_text(encoding="utf-8"))


def cases_of(entry: str, cases: Iterable[str]) -> list[str]:
    return [case for case in cases if case == entry or case.startswith(f"{entry}.")]


def totals(rows: Sequence[Row]) -> list[str]:
    """For each back end, how many rows have each mark, as in `"84 yes, 2 compiled"`."""
    columns = zip(*(row.marks for row in rows), strict=True)
    return [", ".join(f"{c.count(mark)} {mark}" for mark in Mark if mark in c) for c in columns]
