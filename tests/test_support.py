"""The support matrix: its lists, how a test report becomes marks, and `opweave ops`."""

import runpy
from pathlib import Path

import pytest
from table import CASES

from opweave.cli import support
from opweave.cli.main import main
from opweave.cli.support import LISTS, Results

TOOL = runpy.run_path(str(Path(__file__).parent.parent / "tools" / "support_matrix.py"))
OUTCOMES = {
    "pass": "",
    "skip": '<skipped type="pytest.skip"/>',
    "xfail": '<skipped type="pytest.xfail"/>',
    "fail": "<failure/>",
    "error": "<error/>",
}


def report(path, *tests):
    body = "".join(f'<testcase name="{name}">{OUTCOMES[how]}</testcase>' for name, how in tests)
    path.write_text(f"<testsuites><testsuite>{body}</testsuite></testsuites>")
    return path


def test_the_page_is_current():
    page = TOOL["PAGE"].read_text(encoding="utf-8")
    assert page == TOOL["render"](Results.load()), "run python tools/support_matrix.py"


@pytest.mark.parametrize("name", LISTS)
def test_every_entry_names_a_case(name):
    ids = [case.id for case in CASES]
    rows = [leaf for row in Results.load().rows(name) for leaf in row.variants or [row]]
    assert [e for row in rows for e in row.entries if not support.cases_of(e, ids)] == []


@pytest.mark.parametrize(
    ("assembles", "runs", "mark"),
    [
        ("pass", "skip", "compiled"),
        ("pass", "pass", "yes"),
        ("skip", "skip", "untested"),
        ("pass", "fail", "fails"),
        ("pass", "xfail", "fails"),
        ("error", "pass", "fails"),
    ],
)
def test_a_mark_comes_from_the_tests_that_ran(tmp_path, assembles, runs, mark):
    reports = [
        report(tmp_path / "a", ("test_ptx_assembles[f.x]", assembles), ("test_vmap[f.x]", "pass")),
        report(tmp_path / "b", ("test_values_on_cuda[f.x]", runs), ("test_values[f.y]", "pass")),
    ]
    assert TOOL["read_reports"](reports, ["f.x", "f.y"]) == {
        "f.x": ["untested", "untested", mark],
        "f.y": ["yes", "untested", "untested"],
    }


def test_a_row_is_as_weak_as_its_weakest_case():
    results = Results(
        {},
        {
            "gelu.tanh": ["yes", "yes", "yes"],
            "add.a": ["yes", "yes", "yes"],
            "add.b": ["fails", "untested", "compiled"],
            "addmm.a": ["yes", "fails", "fails"],
        },
    )
    rows = {row.name: row for row in results.rows("max") + results.rows("ggml")}
    assert rows["add"].marks == ["fails", "partly", "compiled"]
    assert rows["sub"].marks == ["untested"] * 3
    assert rows["GGML_OP_UNARY"].marks == ["partly"] * 3
    assert [v.name for v in rows["GGML_OP_UNARY"].variants if v.marks == ["yes"] * 3] == ["GELU"]


@pytest.mark.parametrize("content", [None, "<testsuites", "<testsuites/>"])
def test_a_useless_report_loses_no_results(tmp_path, content):
    stored, path = support.RESULTS.read_bytes(), tmp_path / "report.xml"
    if content:
        path.write_text(content)
    with pytest.raises(SystemExit):
        TOOL["main"]([str(path)])
    assert support.RESULTS.read_bytes() == stored


def test_the_command_shows_a_list(capsys):
    assert main(["ops", "ggml"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line]
    assert lines[0][:4] == ["ggml", "cpu", "vulkan", "cuda"]
    assert [line[1] for line in lines if line[0].startswith("GGML_OP_")] == ["yes"] * 86


def test_the_command_finds_rows_in_all_lists(capsys):
    assert main(["ops", "--find", "ROPE"]) == 0
    shown = capsys.readouterr().out
    assert "IMROPE" in shown and "OpKind" in shown and "GGML_OP_ADD" not in shown
    assert main(["ops", "max", "--find", "rope"]) == 1
    assert capsys.readouterr().err == "opweave: no row of MAX mentions 'rope'\n"
