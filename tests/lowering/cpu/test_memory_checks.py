"""`OPWEAVE_CHECK_MEMORY=1`: right programs give the same bits, and planted faults are caught."""

import os
import resource
import signal
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import CheckError
from opweave.lowering.cpu.codegen.evaluator import Evaluator
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.tile import Tile
from opweave.lowering.cpu.schedules.attention import AttentionTiles
from opweave.lowering.schedules import forcing

X = np.arange(5 * 37, dtype=np.float32).reshape(5, 37) % 7


@pytest.fixture(autouse=True)
def checking(monkeypatch, tmp_path):
    dsl.graph(lambda x: x)(1)  # The shared code is compiled before any fault is planted.
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "1")
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path))  # Faulty code must not outlive a test.


def exit_code(work):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("rows", [0, 5])
def test_results_buffers_and_errors_are_as_without_it(rows, monkeypatch):
    def f(x, at, total):
        y = ops.softmax(x @ X.T)
        y = ops.while_loop([y, 0], lambda y, i: i < 2, lambda y, i: [ops.cumsum(y, 1), i + 1])[0]
        ops.buffer_store(total, ops.buffer_load(total) + ops.gather(X, at, 0))
        changed = ops.scatter_add(X * 2, ops.constant(X[:1]), np.ones((1, 37), np.int64), 0)
        return ops.concat([y, y * 2, x], 1), ops.cast(x, dsl.DType.int8), changed, X * 2

    def outcome():
        graph, total = dsl.graph(f, inputs=["f32[n, 37]", None, None]), dsl.Buffer(X[0])
        results = graph(X[:rows], 3, total)
        with pytest.raises(IndexError):
            graph(X[:rows], 5, total)
        return *results, total

    checked = outcome()
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "0")
    for found, expected in zip(checked, outcome(), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("access", ["read", "write"])
@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_an_access_one_element_outside_a_tensor_crashes(access, shift, monkeypatch):
    right = getattr(Evaluator, access)
    monkeypatch.setattr(
        Evaluator, access, lambda at, place, offset, *rest: right(at, place, offset + shift, *rest)
    )
    executable = dsl.graph(lambda x: x + 1).compile(X)
    assert exit_code(lambda: executable(X)) == (-signal.SIGSEGV if shift else 0)


def test_an_element_that_no_kernel_wrote_is_nan(monkeypatch):
    finish = Frame.finish
    monkeypatch.setattr(Frame, "finish", lambda frame: replace(finish(frame), tasks=0))
    assert np.isnan(dsl.graph(lambda x: x + 1)(X)).all()


def test_a_kernel_that_reads_such_an_element_raises(monkeypatch):
    finish = Frame.finish

    def first_does_nothing(frame):
        return replace(finish(frame), tasks=0) if frame.kernel.flops > X.size * 4 else finish(frame)

    monkeypatch.setattr(Frame, "finish", first_does_nothing)
    with pytest.raises(CheckError, match="reads memory that nothing wrote"):
        dsl.graph(lambda x: ops.cumsum(x @ x.T, 0))(X)


SPARE_LANES = {
    "one query": (ops.attention, [(2, 1, 64), (2, 70, 64), (2, 70, 64)]),
    "a few queries": (ops.attention, [(2, 19, 16), (2, 33, 16), (2, 33, 16)]),
    "narrow product": (lambda x, w: x @ w.T, [(100, 48), (8, 48)]),
    "transpose": (lambda x: ops.sum(x.T * x.T, 0), [(37, 45)]),
}


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("f", "shapes"), SPARE_LANES.values(), ids=SPARE_LANES)
def test_spare_lanes_are_written_before_they_are_read(f, shapes, is_symbolic, monkeypatch):
    def run():
        named = [[*s[:-2], f"n{s[-2]}", s[-1]] for s in shapes]
        inputs = [dsl.TensorType("f32", shape) for shape in (named if is_symbolic else shapes)]
        return dsl.graph(f, inputs=inputs)(*(np.ones(shape, np.float32) for shape in shapes))

    checked = run()
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "0")
    assert_array_equal(checked, run())


@pytest.mark.parametrize("name", ["one query", "narrow product"])
def test_spare_lanes_that_are_left_unset_are_found(name, monkeypatch):
    f, shapes = SPARE_LANES[name]
    monkeypatch.setattr(Tile, "_clear", lambda *args: None)
    inputs = [dsl.TensorType("f32", [*s[:-2], f"n{s[-2]}", s[-1]]) for s in shapes]
    packing = forcing(
        lambda _, found: max(found, key=lambda x: getattr(x, "packs", type(x) is AttentionTiles))
    )
    with packing, pytest.raises(CheckError, match="reads memory that nothing wrote"):
        dsl.graph(f, inputs=inputs)(*(np.ones(shape, np.float32) for shape in shapes))


def test_another_setting_is_refused(monkeypatch):
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "maybe")
    with pytest.raises(ValueError, match=r"OPWEAVE_CHECK_MEMORY must be 0 or 1, .* not 'maybe'"):
        dsl.graph(lambda x: x)(X)
