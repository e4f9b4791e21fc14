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
from opweave.lowering.cpu.evaluate import Evaluator
from opweave.lowering.cpu.frame import Frame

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


def test_another_setting_is_refused(monkeypatch):
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", "maybe")
    with pytest.raises(ValueError, match=r"OPWEAVE_CHECK_MEMORY must be 0 or 1, .* not 'maybe'"):
        dsl.graph(lambda x: x)(X)
