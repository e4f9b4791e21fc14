"""The support matrix: its lists, how a test report becomes marks, and `opweave ops`."""

import os
import subprocess
import sys
from pathlib import Path

import claims
import pytest
from claims import TOOL
from table import CASES

from opweave.cli import support_matrix
from opweave.cli.main import main
from opweave.cli.support_matrix import LISTS, Results
from opweave.dsl import ops

PAGE = TOOL["PAGE"].read_text(encoding="utf-8")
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


def all_cases(marks):
    return {case.id: marks.split() for case in CASES}


def test_the_page_has_the_rows_of_the_lists():
    """Its marks are for `claims` to check, against the tests that run."""
    pages = PAGE, TOOL["render"](Results({}, {}))
    ours, wanted = ({row: cells[-1] for row, cells in claims.published(x).items()} for x in pages)
    assert ours == wanted, "write it again, as its last section says"
    assert len(ours) >= sum(len(support_matrix.read_list(name)) for name in LISTS)


@pytest.mark.parametrize("name", LISTS)
def test_every_entry_names_a_case_of_an_op(name):
    ids = [case.id for case in CASES]
    rows = [leaf for row in Results({}, {}).rows(name) for leaf in row.variants or [row]]
    entries = [entry for row in rows for entry in row.entries]
    assert [entry for entry in entries if not support_matrix.cases_of(entry, ids)] == []
    assert {entry.split(".")[0] for entry in entries} <= {"ggml", *dir(ops)}


def test_a_run_confirms_only_what_ran_in_it():
    page = TOOL["render"](Results({}, all_cases("yes yes yes yes")))
    run = Results({}, all_cases("yes untested compiled partly"))
    assert claims.compare(page, run) == (
        [],
        {"cpu": len(claims.published(page)), "vulkan": 0, "cuda": 0, "opencl": 0},
    )
    run.cases["gelu.tanh"] = ["yes", "fails", "compiled", "yes"]
    assert (
        "ggml `GGML_OP_UNARY: GELU` on vulkan: it says yes, not fails"
        in claims.compare(page, run)[0]
    )


@pytest.mark.parametrize(
    ("outcome", "status"), [("pass", 0), ("pytest.skip()", 1), ("pytest.xfail()", 1)]
)
def test_a_run_that_contradicts_the_page_fails(tmp_path, outcome, status):
    tests = Path(__file__).parents[1]
    (tmp_path / "conftest.py").write_text(
        (tests / "conftest.py").read_text()
        # A table of one case, so that the run need not import PyTorch.
        + "import claims; claims.TOOL['table_cases'] = lambda: ['gelu.tanh']\n"
    )
    (tmp_path / "test_one.py").write_text(
        "import pytest\n@pytest.mark.parametrize('case', ['gelu.tanh'])\n"
        f"def test_values(case): {outcome}\n"
    )
    paths = {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)])}
    done = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=tmp_path,
        env=os.environ | paths | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "GELU` on cpu: it says yes" in done.stdout) == (status, bool(status))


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
        "f.x": ["untested", "untested", mark, "untested"],
        "f.y": ["yes", "untested", "untested", "untested"],
    }


def test_a_row_is_as_weak_as_its_weakest_case():
    results = Results(
        {},
        {
            "gelu.tanh": ["yes"] * 4,
            "add.a": ["yes"] * 4,
            "add.b": ["fails", "untested", "compiled", "yes"],
            "addmm.a": ["yes", "fails", "fails", "fails"],
        },
    )
    rows = {row.name: row for row in results.rows("max") + results.rows("ggml")}
    assert rows["add"].marks == ["fails", "partly", "compiled", "yes"]
    assert rows["sub"].marks == ["untested"] * 4
    assert rows["GGML_OP_UNARY"].marks == ["partly"] * 4
    assert [v.name for v in rows["GGML_OP_UNARY"].variants if v.marks == ["yes"] * 4] == ["GELU"]


@pytest.mark.parametrize("content", [None, "<testsuites", "<testsuites/>"])
def test_a_useless_report_loses_no_results(tmp_path, content):
    path = tmp_path / "report.xml"
    if content:
        path.write_text(content)
    with pytest.raises(SystemExit):
        TOOL["main"]([str(path)])
    assert TOOL["PAGE"].read_text(encoding="utf-8") == PAGE


def test_the_command_claims_no_result_by_itself(capsys):
    assert main(["ops", "ggml"]) == main(["ops", "--summary"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line]
    assert ["GGML_OP_CPY", "ops.cast"] in lines and ["ggml", "86"] in lines
    assert not {"yes", "compiled"} & {word for line in lines for word in line}


def test_the_command_shows_the_run_that_it_is_given(tmp_path, capsys):
    tests = [(f"test_values[{case.id}]", "pass") for case in CASES if case.op_name == "cast"]
    tests += [(name.replace("values", "ptx_assembles"), how) for name, how in tests]
    path, results = report(tmp_path / "report.xml", *tests), str(tmp_path / "mine.json")
    TOOL["main"]([str(path), "--results", results])
    assert main(["ops", "ggml", "--results", results]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["GGML_OP_CPY", "yes", "untested", "compiled", "untested", "cast"] in lines
    assert ["GGML_OP_COS", *["untested"] * 4, "cos"] in lines
    assert main(["ops", "--results", str(path)]) == 1
    assert "does not hold results of the op table" in capsys.readouterr().err


def test_the_command_finds_rows_in_all_lists(capsys):
    assert main(["ops", "--find", "ROPE"]) == 0
    shown = capsys.readouterr().out
    assert "IMROPE" in shown and "OpKind" in shown and "GGML_OP_ADD" not in shown
    assert main(["ops", "max", "--find", "rope"]) == 1
    assert capsys.readouterr().err == "opweave: no row of MAX mentions 'rope'\n"
