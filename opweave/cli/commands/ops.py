"""Show what gives each op of MAX, ggml, PyTorch, OpKind and ATen, and how a test run went."""

import argparse
from collections.abc import Sequence

from opweave.cli.support_matrix import BACK_ENDS, LISTS, MEANINGS, Results, Row, totals
from opweave.errors import ArgumentError


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("list", nargs="?", choices=LISTS, help="show one list instead of all")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--find", metavar="TEXT", help="show the rows whose name or ops hold TEXT")
    shown.add_argument("--summary", action="store_true", help="show only the totals")
    parser.add_argument(
        "--results", metavar="FILE", help="show the marks of a run, from tools/support_matrix.py"
    )


def _print_table(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print()


def _mentions(row: Row, text: str) -> bool:
    own = any(text.casefold() in word.casefold() for word in (row.name, *row.entries))
    return own or any(_mentions(variant, text) for variant in row.variants)


def _given_by(row: Row) -> str:
    """The ops that a row maps to. The cases of the family `ggml` each combine several."""
    from opweave.dsl import ops

    names = dict.fromkeys(entry.partition(".")[0] for entry in row.entries)
    return ", ".join(
        "a recipe in docs/ggml.md" if name == "ggml" else f"ops.{name}"
        for name in names
        if name == "ggml" or hasattr(ops, name)
    )


def _print_rows(title: str, rows: Sequence[Row], has_marks: bool) -> None:
    lines = [[title, *BACK_ENDS, "tested by"] if has_marks else [title, "given by"]]
    for row in rows:
        for name, part in [(row.name, row), *((f"  {v.name}", v) for v in row.variants)]:
            cells = [*part.marks, ", ".join(part.entries)] if has_marks else [_given_by(part)]
            lines.append([name, *cells])
    _print_table(lines)


def run(options: argparse.Namespace) -> None:
    results = Results.load(options.results) if options.results else Results({}, {})
    lists = {LISTS[name]: results.rows(name) for name in LISTS if options.list in (None, name)}
    text = options.find or ""
    found = {title: [row for row in rows if _mentions(row, text)] for title, rows in lists.items()}
    if not (found := {title: rows for title, rows in found.items() if rows}):
        raise ArgumentError(f"no row of {', '.join(lists)} mentions {text!r}")
    if not options.summary:
        for title, rows in found.items():
            _print_rows(title, rows, bool(options.results))
    if not options.results:
        _print_table(
            [["list", "rows"], *([title, str(len(rows))] for title, rows in found.items())]
        )
        names = ", ".join(BACK_ENDS)
        return print(
            f"No test was run. For each of {names}, see docs/support.md or give --results."
        )
    sums = [[title, str(len(rows)), *totals(rows)] for title, rows in found.items()]
    _print_table([["list", "rows", *BACK_ENDS], *sums])
    used = {mark for rows in found.values() for row in rows for mark in row.marks}
    for mark in (mark for mark in MEANINGS if mark in used):
        print(f"{mark}: {MEANINGS[mark]}")
    for back_end, device in results.devices.items():
        print(f"The {back_end} results are from {device}.")
