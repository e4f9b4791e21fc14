"""`dsl.graph`: arguments, results, signatures, subgraphs, IR, threads and fork."""

import collections
import dataclasses
import os
import pickle
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dialect.text.parsing import parse
from opweave.dsl import DType, ops

X = np.arange(24, dtype=np.float32).reshape(4, 6)
W = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
Pair = collections.namedtuple("Pair", "left right")


def test_arguments_and_results_nest():
    @dsl.graph
    def f(params, pair, nothing):
        return {"sum": params["b"] + params["a"][0], "rest": [Pair(pair.right, nothing), ()]}

    for params in ({"b": X, "a": [2 * X]}, {"a": [2 * X], "b": X}):
        found = f(params, Pair(X, -X), None)
        assert_array_equal(found["sum"], 3 * X)
        assert_array_equal(found["rest"][0].left, -X)
        assert (found["rest"][0].right, found["rest"][1]) == (None, ())


def test_dicts_and_keywords_match_by_name_not_by_order():
    f = dsl.graph(lambda d, a=0, b=0: d["x"] - d["y"] + a - b)
    assert f({"x": 5, "y": 1}).item() == f({"y": 1, "x": 5}).item() == 4
    d = {"x": 0, "y": 0}
    assert [f(d, a=1).item(), f(d, b=1).item(), f(d, b=1, a=3).item()] == [1, -1, 2]


def test_arrays_of_any_layout_share_one_compile():
    f, big = dsl.graph(lambda x: x * 2), np.arange(96, dtype=np.float32).reshape(8, 12)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 6)
    layouts = [X, np.asfortranarray(X), X[::-1, ::-1], big[::2, ::2], big[:4, :6], unaligned]
    for x in [*layouts, np.broadcast_to(X[0], X.shape), X.astype(">f4"), dsl.Array(X)]:
        assert_array_equal(f(x), np.asarray(x) * 2)
    assert f.cache_info() == (8, 1, None, 1)


def test_an_array_at_an_odd_address_is_read_and_written_where_it_lies():
    memory = np.zeros(1 + 4 * 300 * 300, np.uint8)
    odd, x = memory[1:].view(np.float32).reshape(300, 300), np.eye(300, dtype=np.float32)
    odd[...] = values = np.arange(300 * 300).reshape(300, 300) % 11
    product = dsl.graph(lambda x, w: x @ w + x @ w.T + w[::-1])
    product(x, odd)
    tracemalloc.start()
    found = product(x, odd)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < odd.nbytes / 2
    assert_array_equal(found, values + values.T + values[::-1])
    dsl.graph(lambda b: ops.buffer_store(b, b[...] * 2))(dsl.Buffer.sharing(odd))
    assert_array_equal(odd, values * 2)


def test_dlpack_goes_in_and_out():
    torch = pytest.importorskip("torch")
    f = dsl.graph(lambda x: x + 1)
    assert_array_equal(f(torch.tensor(X, requires_grad=True).T), X.T + 1)
    narrow = torch.from_dlpack(f(torch.tensor(X).bfloat16()))
    assert narrow.dtype == torch.bfloat16
    assert_array_equal(narrow.float().numpy(), X + 1)
    result = f(X)
    assert torch.from_dlpack(result).data_ptr() == np.asarray(result).ctypes.data
    assert_array_equal(pickle.loads(pickle.dumps(result)), X + 1)


def test_python_scalars_are_weak_run_time_values():
    f = dsl.graph(lambda x, s: (x * s, s))
    for s in (0.5, 3.0, -0.0):
        scaled, alone = f(X.astype(np.float16), s)
        assert_array_equal(np.asarray(scaled), (X * s).astype(np.float16), strict=True)
        assert alone.dtype == np.float32
    assert f.cache_info().misses == 1
    assert [f(X, s)[1].dtype for s in (2, True, np.float64(2))] == [np.int64, bool, np.float64]
    assert f(X, 2**62 + 1)[1].item() == 2**62 + 1


def test_one_compile_serves_every_size_of_a_named_dim():
    @dsl.graph(inputs=["f32[n, 6]", {"bias": dsl.TensorType(DType.float32, ["n + 1"])}, None])
    def f(x, extra, scale):
        return (x @ W + extra["bias"][1:, None]) * scale / x.shape[0]

    for n in (4, 0, 1):
        bias = np.arange(n + 1, dtype=np.float32)
        expected = (X[:n] @ W + bias[1:, None]) * 2 / (n or 1)
        assert_allclose(f(X[:n], {"bias": bias}, 2.0), expected, atol=1e-4)
    assert f.cache_info() == (2, 1, None, 1)


def test_static_arguments_are_python_values_and_part_of_the_signature():
    @dsl.graph(static_argnames=["axis"])
    def f(x, axis=0):
        return ops.sum(x, axis)

    shapes = [f(X).shape, f(X, 1).shape, f(X, axis=1).shape, f(x=X, axis=0).shape, f(X).shape]
    assert shapes == [(1, 6), (4, 1), (4, 1), (1, 6), (1, 6)]
    assert f.cache_info().misses == 3


def test_static_arguments_that_are_equal_but_unlike_are_told_apart():
    f = dsl.graph(lambda s: ops.constant(s), static_argnames=["s"])
    assert [f(s).dtype for s in (1, 1.0, True)] == [np.int64, np.float32, bool]


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda s: s, lambda s: s),
        (lambda s: (2, (s,)), lambda s: s[1][0]),
        (lambda s: frozenset([s]), min),
        (Settings, lambda s: s.scale),
    ],
)
def test_static_arguments_keep_their_types_and_signs_at_any_depth(wrap, unwrap):
    f = dsl.graph(lambda s: ops.constant(unwrap(s)), static_argnames=["s"])
    assert [repr(f(wrap(s)).item()) for s in (0, 0.0, -0.0, 0.0)] == ["0", "0.0", "-0.0", "0.0"]
    assert f.cache_info().misses == 3


def test_compile_needs_no_call_and_takes_types():
    f = dsl.graph(lambda x: ops.exp(x) + 1, inputs=["f32[n, 6]"])
    executable = f.compile()
    assert len(executable.kernels) == 1
    assert_allclose(executable(X), np.exp(X) + 1, rtol=1e-6)
    assert f.compile(X[:2]) is executable
    by_type = dsl.graph(lambda x: -x).compile(dsl.TensorType(DType.float32, ["a", "b"]))
    assert_array_equal(by_type(X.T), -X.T)


def test_a_subgraph_takes_its_callers_dims_and_fuses_with_it():
    inner = dsl.graph(lambda x: x * x.shape[0] + x.shape[1], inputs=["f32[a, b]"])
    outer = dsl.graph(lambda x: inner(x) + inner(x.T).T, inputs=["f32[b, a]"])
    assert_array_equal(outer(X), X * 10 + 10)
    assert len(outer.compile().kernels) == 1
    assert inner.cache_info().misses == 0


def test_a_scalar_stays_weak_in_a_subgraph():
    inner = dsl.graph(lambda x, s: x * s)
    for x in (np.ones(1), np.ones(1, np.float16)):
        found = dsl.graph(lambda x, s: [inner(x, s), inner(x, 0.1)])(x, 0.1)
        for y in found:
            assert_array_equal(np.asarray(y), x * 0.1, strict=True)


def test_a_method_is_a_graph_for_each_instance():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        @dsl.graph
        def apply(self, x):
            return x * self.factor

    assert_array_equal([Scale(2).apply(X), Scale(3).apply(X)], [X * 2, X * 3])


def model(x, state):
    y = ops.softmax(ops.gelu(x @ W))
    state[0] = ops.sum(y * y, (0, 1))[0, 0]
    (y,) = ops.cond(state[0] > 0, None, lambda: y, lambda: -y)
    return ops.while_loop([0, y], lambda i, _: i < 2, lambda i, y: (i + 1, ops.cumsum(y)))[1]


@pytest.mark.parametrize(
    ("stage", "mark"),
    [("traced", "ow.gelu"), ("fused", "ow.fusion"), ("linalg", "linalg."), ("target", "llvm.func")],
)
def test_every_stage_parses_back(stage, mark):
    f = dsl.graph(model, inputs=["f32[n, 6]", dsl.BufferType(DType.float32, [2])])
    text = f.mlir(stage=stage)
    assert mark in text
    assert mark in str(parse(text))


def test_from_mlir_runs_traced_ir_with_weights_by_name():
    f = dsl.graph(model, inputs=["f32[n, 6]", None], weights={"w": W})
    first, second = (dsl.Buffer(np.zeros(2, np.float32)) for _ in range(2))
    loaded = dsl.from_mlir(f.mlir(X, first), weights={"w": W.copy()})
    assert_array_equal(loaded(X[:3], second), f(X[:3], first))
    assert_array_equal(first, second)


def test_threads_compile_and_call_at_once():
    shared = dsl.graph(lambda x: ops.sum(x @ x.T + 1, 0), inputs=["f32[n, 64]"])

    def work(i):
        own, x = dsl.graph(lambda x: x + i), np.full((200 + i, 64), i, np.float32)
        sums = {value for _ in range(30) for value in np.unique(shared(own(x)))}
        return sums == {(256 * i * i + 1) * (200 + i)}

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))
    assert shared.cache_info().misses == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_calls_and_compiles():
    x, f = np.ones((400, 400), np.float32), dsl.graph(lambda x: x @ x)
    f(x)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(int((dsl.graph(lambda x: x - 400)(f(x)) != 0).any()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert (f(x) == 400).all()


def test_a_long_chain_of_ops_needs_no_deep_recursion():
    def f(x):
        for _ in range(600):
            x = x.T + 1
        return x

    assert_array_equal(dsl.graph(f)(X), X + 600)
