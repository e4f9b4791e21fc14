import io
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from opweave import dsl
from opweave.cli.opt_tool import driver
from opweave.dsl import ops
from opweave.passes.registry import PASSES

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
GOOD = """func.func @good(%x: tensor<2xf32>) -> tensor<2xf32> {
  %a = "ow.negate"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  %b = "ow.negate"(%a) : (tensor<2xf32>) -> tensor<2xf32>
  %c = "ow.exp"(%b) : (tensor<2xf32>) -> tensor<2xf32>
  return %c : tensor<2xf32>
}
"""
BAD = GOOD.replace('"ow.exp"(%b)', '"ow.exp"(%b) {base = 2}')
ARITHMETIC = """func.func @two() -> i32 {
  %one = arith.constant 1 : i32
  %two = arith.addi %one, %one : i32
  return %two : i32
}
"""
PRELUDE = "from opweave.dialect.mlir import ir\nfrom opweave.passes import register_pass\n"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """A folder of its own, and a registry and an import path that `--load` may add to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    built_in = dict(PASSES)
    yield
    PASSES.clear()
    PASSES.update(built_in)


@pytest.fixture
def opt(capsys):
    def run(*argv, text=GOOD):
        Path("in.mlir").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Outcome(driver.run(argv), *capsys.readouterr())

    return run


def load(body, parameters="module"):
    """The flags that load a pass named `mine`, whose body starts on line 5."""
    Path("mine.py").write_text(
        f'{PRELUDE}@register_pass("mine")\ndef _({parameters}):\n    {body}\n'
    )
    return "--load", "mine.py"


def command(*argv, **options):
    tool = [sys.executable, "-m", "opweave.cli.opt_tool"]
    return subprocess.run([*tool, *argv], capture_output=True, **options)


def dumped(outcome):
    return re.findall(r"IR Dump After (.*) //-", outcome.err)


def test_passes_run_in_the_order_given(opt):
    flags = [
        "--fuse",
        "-canonicalize",
        "in.mlir",
        "--pass-pipeline",
        "builtin.module(cse)",
        "--fuse",
    ]
    outcome = opt(*flags, "--mlir-print-ir-after-all")
    assert outcome.status == 0
    assert dumped(outcome) == ["fuse", "canonicalize", "cse", "fuse"]


def test_help_lists_every_pass(opt):
    outcome = opt(*load('"""Keeps 100% of it."""'), "--help")
    assert outcome.status == 0
    assert all(f"--{name}" in outcome.out for name in PASSES)
    assert "Keeps 100% of it." in outcome.out


@pytest.mark.parametrize("stage", ["traced", "fused", "linalg", "target"])
def test_every_stage_reads_back_and_lowers(opt, stage):
    weight = np.arange(48, dtype=np.float32).reshape(3, 16)
    graph = dsl.graph(lambda x: ops.softmax(x @ weight), inputs=["f32[n, 3]"])
    outcome = opt("--canonicalize", "--fuse", "--lower", "in.mlir", text=graph.mlir(stage=stage))
    assert outcome.status == 0, outcome.err
    assert "llvm.func" in outcome.out and "func.func" not in outcome.out


def test_the_example_runs_after_a_pass(opt):
    rng = np.random.default_rng(0)
    shapes = {"w1": (256, 512), "b1": (512,), "w2": (512, 10), "b2": (10,), "x": (3, 256)}
    arrays = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    x = arrays.pop("x")
    before = dsl.from_mlir(MLP.read_text(), arrays)(x)
    after = dsl.from_mlir(opt("--canonicalize", "--decompose", str(MLP)).out, arrays)(x)
    np.testing.assert_allclose(after, before, rtol=1e-5)


@pytest.mark.parametrize(
    ("flag", "status", "shown"),
    [
        ("--autodiff", 0, "@good_vjp"),
        ("--autodiff=forward", 0, "@good_jvp"),
        ("--autodiff=mode=forward argnums=0", 0, "@good_jvp"),
        ("--autodiff=sideways", 1, "--autodiff: mode is reverse or forward, not 'sideways'"),
        ("--autodiff=argnums=0,1", 1, "in.mlir:1: error: @good has no float argument 1"),
    ],
)
def test_autodiff_options(opt, flag, status, shown):
    outcome = opt(flag, "in.mlir")
    assert outcome.status == status
    assert shown in (outcome.err if status else outcome.out)


def test_standard_input(opt, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(BAD.encode())))
    outcome = opt("--canonicalize", "-")
    assert outcome.status == 1
    assert outcome.err.startswith("<stdin>:4:8: error: 'ow.exp' op has no attribute base")


def test_output_may_replace_the_input(opt):
    assert opt("--canonicalize", "in.mlir", "-o", "in.mlir") == (0, "", "")
    assert "ow.exp" in Path("in.mlir").read_text()
    assert "ow.negate" not in Path("in.mlir").read_text()


def test_output_keeps_a_link_and_its_mode(opt):
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    assert opt("in.mlir", "-o", "link").status == 0
    assert "@good" in Path("real").read_text()
    assert Path("real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", [BAD, f"{GOOD}// -----\n{BAD}"], ids=["whole", "part"])
def test_a_failure_leaves_the_output_whole(opt, text):
    Path("out.mlir").write_text("earlier")
    assert opt("in.mlir", "--split-input-file", "-o", "out.mlir", text=text).status == 1
    assert Path("out.mlir").read_text() == "earlier"
    assert sorted(os.listdir()) == ["in.mlir", "out.mlir"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_parts_keep_their_line_numbers_and_fail_alone(opt, newline):
    text = "// -----\n".join([GOOD, BAD, GOOD]).replace("\n", newline)
    outcome = opt("in.mlir", "--split-input-file", text=text)
    assert outcome.status == 1
    assert outcome.err.startswith("in.mlir:11:8: error:")
    assert (outcome.out.count("@good"), outcome.out.count("// -----")) == (2, 2)


@pytest.mark.parametrize(
    ("comment", "text", "complaint"),
    [
        ("expected-error @+4 {{no attribute base}}", BAD, ""),
        ("expected-error-re @+4 {{no attribute {{b.*e}}}}", BAD, ""),
        ("expected-error @unknown {{no attribute}}", BAD, ""),
        ("expected-error @+3 {{no attribute}}", BAD, "in.mlir:5:8: error: unexpected error"),
        ("expected-error @+4 {{no.attribute}}", BAD, "was not produced"),
        ("expected-warning @+4 {{no attribute}}", BAD, "was not produced"),
        ("expected-error @+4 {{no attribute}}", GOOD, "in.mlir:1:4: error: expected error"),
        ("expected-error-re {{{{(}}}}", GOOD, "in.mlir:1:4: error: invalid regular expression"),
    ],
    ids=range(8),
)
def test_verify_diagnostics(opt, comment, text, complaint):
    outcome = opt("in.mlir", "--verify-diagnostics", text=f"// {comment}\r\n{text}")
    assert outcome.status == bool(complaint)
    assert complaint in outcome.err and bool(outcome.err) == bool(complaint)


def test_a_pipeline_mixes_upstream_passes_with_ours(opt):
    pipeline = "builtin.module(canonicalize{top-down=true}, func.func(cse, sccp), fuse)"
    flags = [f"--pass-pipeline={pipeline}", "--mlir-print-ir-after-all"]
    outcome = opt(*flags, "in.mlir", text=GOOD + ARITHMETIC)
    assert dumped(outcome) == ["canonicalize", "upstream canonicalize", "cse", "sccp", "fuse"]
    assert "ow.fusion" in outcome.out and "ow.negate" not in outcome.out
    assert "arith.constant 2" in outcome.out


def test_timing_names_each_pass(opt):
    report = opt("in.mlir", "--canonicalize", "--fuse", "--mlir-timing").err
    assert "Execution time report" in report
    assert {"Parser", "canonicalize", "fuse", "Total"} <= set(re.findall(r"%\)  (\w+)", report))


def test_locations_name_the_file_after_a_pass(opt):
    outcome = opt("in.mlir", "--canonicalize", "--mlir-print-debuginfo")
    assert 'loc("in.mlir":4:' in outcome.out
    assert "loc(" not in opt("in.mlir").out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--nonsense"], "unrecognized arguments: --nonsense"),
        (["--canon"], "unrecognized arguments: --canon"),
        (["--fuse=yes"], "--fuse: expected key=value, not 'yes'; it has no options"),
        (["--fuse=depth=2"], "'depth'; it has no options"),
        (["--target=tpu"], "invalid choice"),
        (["--pass-pipeline=cse"], "builtin.module(cse)"),
        (["--pass-pipeline=builtin.module(cse"], "unbalanced"),
        (["--pass-pipeline=builtin.module(cse,)"], "expected a pass"),
        (["--pass-pipeline=builtin.module(nonsense)"], "no pass is named 'nonsense'"),
        (["--pass-pipeline=builtin.module(cse{x=1})"], "no such option x"),
        (["--pass-pipeline=builtin.module(func.func(fuse))"], "runs on the whole module"),
        (["-o", "missing/out.mlir"], "missing/out.mlir: error: cannot write"),
        (["--load", "missing.py"], "missing.py: error:"),
    ],
)
def test_a_bad_command_line(opt, argv, message):
    outcome = opt("in.mlir", *argv)
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err


@pytest.mark.parametrize(
    ("text", "start"),
    [
        (GOOD[:100], "in.mlir:2:"),
        (b"// ok\n\xff\xfe", "in.mlir:2: error: the input is not UTF-8"),
        (GOOD.replace('"ow.exp"(%b)', "ow.exp %b"), "in.mlir:4:8: error: ow ops have only"),
        (GOOD + GOOD, "in.mlir:7:1: error: redefinition of symbol"),
        ("\n" + GOOD.replace("2xf32", '?xf32, ["2 * n"]'), "in.mlir:2:1: error: the dim n"),
    ],
    ids=["cut", "binary", "custom form", "twice", "unbound dim"],
)
def test_bad_input_names_its_line(opt, text, start):
    outcome = opt("in.mlir", "--fuse", "--lower", text=text)
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith(start)


def test_a_missing_input(opt):
    assert opt("none.mlir") == (
        1,
        "",
        f"none.mlir: error: cannot read the input: {os.strerror(2)}\n",
    )


def test_empty_input_is_an_empty_module(opt):
    assert opt("in.mlir", "--fuse", "--lower", text="") == (0, "module {\n}\n", "")


@pytest.mark.parametrize(
    ("flag", "printed"),
    [
        ("--mine", "a b"),
        ("--mine=x", "x b"),
        ("--mine=last-one=0,1", "a 0,1"),
        ("--mine=last_one=y first='x x'", "x x y"),
        ("--pass-pipeline=builtin.module(mine{first=0,1 last-one=y})", "0,1 y"),
    ],
)
def test_pass_options(opt, flag, printed):
    flags = load("print(first, last_one)", "module, first='a', last_one='b'")
    assert opt(flag, "in.mlir", *flags).out.splitlines()[0] == printed


def test_a_pass_may_return_a_new_module(opt):
    assert opt(*load("return ir.Module.create()"), "--mine", "in.mlir").out == "module {\n}\n"


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ("1 / 0", "mine.py:5: error: mine failed with ZeroDivisionError"),
        ("raise SystemExit(0)", "mine.py:5: error: mine failed with SystemExit"),
        ("return )", "mine.py:5: error: SyntaxError"),
        ("return 3", "in.mlir:1: error: mine must return a Module or None"),
        ("module.body.operations[0].location.emit_error('no')", "in.mlir:1:1: error: no"),
        ("pass\nregister_pass('fuse')", "mine.py:6: error: the pass name 'fuse' is taken"),
        ("pass\nregister_pass('target')(print)", "opt-tool: error: the pass name 'target'"),
    ],
)
def test_a_faulty_pass(opt, body, start):
    outcome = opt(*load(body), "--mine", "in.mlir")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith(start)


def test_each_pass_is_verified(opt):
    first = "module.body.operations[0].regions[0].blocks[0].operations[0]"
    flags = load(f"{first}.attributes['base'] = ir.UnitAttr.get()")
    outcome = opt(*flags, "--mine", "--canonicalize", "in.mlir")
    assert outcome.status == 1
    assert outcome.err.startswith("in.mlir:2:8: error: 'ow.negate' op has no attribute base")
    assert "the pass mine left invalid IR" in outcome.err


def test_a_crash_is_a_diagnostic():
    Path("out.mlir").write_text("earlier")
    flags = load("import os; os.abort()")
    done = command(*flags, "--mine", "-o", "out.mlir", input=GOOD.encode())
    assert done.returncode == 1
    assert done.stderr.decode().startswith("<stdin>:1: error: mine crashed")
    assert Path("out.mlir").read_text() == "earlier"


def test_names_need_not_be_ascii():
    text = "// größe\n" + "// -----\n".join([GOOD.replace("@good", '@"größe"'), BAD])
    Path("größe 模型.mlir").write_bytes(text.encode("utf-8-sig"))
    done = command("größe 模型.mlir", "--split-input-file", "--fuse", "--lower")
    assert done.returncode == 1
    assert done.stderr.decode().startswith("größe 模型.mlir:12:8: error:")
    assert b"llvm.func" in done.stdout
