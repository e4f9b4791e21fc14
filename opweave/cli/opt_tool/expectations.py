"""`--verify-diagnostics`: compares diagnostics with the `expected-...` comments of the input."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opweave.cli.opt_tool.diagnostics import DiagnosedError, Diagnostic
from opweave.dialect.text.locations import Place

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[-+]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    comment: Place
    line: int | None
    severity: str
    text: str
    pattern: re.Pattern[str]

    def is_met_by(self, found: Diagnostic) -> bool:
        placed = self.line is None or found.place[:2] == (self.comment.file, self.line)
        return (
            placed and found.severity == self.severity and bool(self.pattern.search(found.message))
        )


def _pattern(text: str, is_regex: bool, comment: Place) -> re.Pattern[str]:
    """Literal text, in which `{{...}}` is a regular expression if `is_regex`."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    try:
        return re.compile(
            "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts))
        )
    except re.error as error:
        raise DiagnosedError(f"invalid regular expression: {error}", comment) from None


def _expectations(text: str, file: str) -> Iterator[_Expectation]:
    lines = enumerate(text.split("\n"), 1)
    comments = {number: found for number, line in lines if (found := _COMMENT.search(line))}
    for number, found in comments.items():
        where, line = found["where"] or "0", number
        if step := {"above": -1, "below": 1}.get(where):
            while line in comments:  # Several may be stacked against one op.
                line += step
        elif where != "unknown":
            line += int(where)
        comment = Place(file, number, found.start() + 1)
        yield _Expectation(
            comment,
            None if where == "unknown" else line,
            found["severity"],
            found["text"],
            _pattern(found["text"], bool(found["regex"]), comment),
        )


def mismatches(text: str, file: str, found: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that `text` does not expect, and for each that did not come."""
    try:
        expected = list(_expectations(text, file))
    except DiagnosedError as error:
        return [error.diagnostic]
    surprises = [
        Diagnostic(item.place, f"unexpected {item.severity}: {item.message}")
        for item in found
        if item.severity != "note" and not any(wanted.is_met_by(item) for wanted in expected)
    ]
    return surprises + [
        Diagnostic(wanted.comment, f'expected {wanted.severity} "{wanted.text}" was not produced')
        for wanted in expected
        if not any(map(wanted.is_met_by, found))
    ]
