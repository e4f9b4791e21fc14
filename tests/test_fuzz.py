"""A seeded sample of the random graphs, and that the fuzzer notices faults that are planted."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from effort import LONG
from fuzz import comparisons
from fuzz.derivatives import derivatives
from fuzz.oracle import Expectation, MismatchError
from fuzz.program import Input, Program
from fuzz.trials import COMPARISONS

from opweave.dsl import ops

COUNT = 2000 if LONG else 43


def fuzz(*args, planted=""):
    command = [sys.executable, "-c", f"import fuzz.__main__ as m\n{planted}\nm.main()", *args]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)


def test_a_seeded_sample():
    names = [name for name, x in COMPARISONS.items() if not x.device]  # The rest have their own.
    done = fuzz("--count", str(COUNT), "--processes", "1", "--only", *names)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{COUNT} graphs, 0 failed" in done.stdout


def test_a_crash_is_reported_with_its_graph_and_the_run_goes_on():
    planted = "m.compare = lambda name, program: name == 'vmap' and m.os.abort()"
    done = fuzz("--count", "5", "--first", "2", "--only", "vmap", "avx2", planted=planted)
    assert "Graph 2 fails (vmap):\n# seed" in done.stdout and "exit code -6" in done.stdout
    assert "5 graphs, 2 failed" in done.stdout and "Failed: [2, 3]" in done.stderr
    assert done.returncode == 1


SLOW = """
m.MOST_SECONDS = 2
def compare(name, program):
    for _ in range(10):
        m.time.sleep(0.25 if name == "mixed-derivatives" else 60)
        m.Expectation(program, 0)
m.compare = compare
"""


def test_a_hang_is_reported_but_many_runs_of_the_reference_are_no_hang():
    done = fuzz("--count", "2", "--first", "1", "--only", "mixed-derivatives", "vmap", planted=SLOW)
    assert "crashed or hung" in done.stdout and "Failed: [2]" in done.stderr


def test_a_missing_gpu_stops_the_run_before_it_starts():
    done = fuzz("--only", "cuda", planted="m.os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert done.returncode == 2 and not done.stdout
    assert "name the other comparisons with --only" in done.stderr


def program_of(dtype, *lines):
    return Program({"x": Input(dtype, (9, 33))}, [{}], lines, ["y"])


@pytest.mark.parametrize(
    ("dtype", "line", "spoil"),
    [
        ("f32", "y = ops.softmax(ops.matmul(x, x.T), 1)", lambda y: y * np.float32(1.001)),
        ("f64", "y = ops.sum(ops.exp(x), 1)", lambda y: y * (1 + 1e-12)),
        ("f16", "y = ops.tanh(x)", lambda y: np.nextafter(y, np.float16(9))),
        ("f32", "y = ops.log(x)", np.nan_to_num),
        ("f32", "y = ops.argmax(ops.sin(x), 1)", lambda y: y[::-1]),
        ("c64", "y = ops.matmul(ops.sqrt(x), x.T)", lambda y: y + np.complex64(0.01j)),
        ("c128", "y = ops.log(x)", lambda y: y * (1 + 1e-12)),
        ("i8", "y = ops.mul(x, x)", lambda y: y.astype(np.int16)),
    ],
)
def test_the_tolerance_admits_rounding_and_little_else(dtype, line, spoil):
    program = program_of(dtype, line)
    expected = Expectation(program, 0)
    (found,) = program.graph()(*expected.arguments)
    expected.check([found], "as it is")
    with pytest.raises(MismatchError):
        expected.check([spoil(np.asarray(found))], "spoilt")


def test_a_wrong_derivative_is_noticed_in_either_mode(monkeypatch):
    program = program_of("f64", "y = ops.cumsum(ops.sin(x), 1, False, False)")
    derivatives(program)
    monkeypatch.setattr(ops.cumsum, "vjp_rule", lambda op, g: [op.again(g)])
    with pytest.raises(MismatchError, match="but vjp gives"):
        derivatives(program)
    monkeypatch.setattr(ops.cumsum, "vjp_rule", lambda op, g: [g])
    monkeypatch.setattr(ops.cumsum, "jvp_rule", lambda op, t: t)
    with pytest.raises(MismatchError, match="tangent 0 has"):
        derivatives(program)


def test_a_tie_has_no_one_slope_to_compare():
    inputs = {"x": Input("f64", (3, 200), "ties")}
    derivatives(Program(inputs, [{}], ["y, _ = ops.top_k(x, 2, 0)"], ["y"]))


def test_unfused_means_a_kernel_for_each_op():
    program = program_of("f32", "y = ops.exp(ops.add(ops.sin(x), x))")
    assert len(program.graph().compile().kernels) == 1
    with comparisons.without_fusion():
        assert len(program.graph().compile().kernels) == 3
