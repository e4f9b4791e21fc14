"""Every mistake raises a clear exception at the user's line, and the process goes on."""

import numpy as np
import pytest

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import IRError, OpweaveError

X = np.arange(12, dtype=np.float32).reshape(3, 4)
INDICES = np.array([0, 2])


def assert_raised_in(function, error):
    assert isinstance(error, OpweaveError)
    assert error.source[:2] == (__file__, function.__code__.co_firstlineno)
    assert f"{__file__}:{error.source.line}" in str(error)


TRACED = [
    (lambda x: x @ x, ValueError, r"matmul.*f32\[3, 4\]"),
    (lambda x: x + x.T, ValueError, "cannot broadcast"),
    (lambda x: ops.reshape(x, [5, -1]), ValueError, "reshape"),
    (lambda x: ops.sum(x, 2), ValueError, "axis"),
    (lambda x: ops.permute(x, [0, 0]), ValueError, "permute"),
    (lambda x: ops.concat([x, x.T]), ValueError, "concat"),
    (lambda x: ops.gather(x, x, 0), TypeError, "integers"),
    (lambda x: ops.cast(x, DType.int32) + 0.5, TypeError, "ops.cast"),
    (lambda x: ops.cast(x, DType.int64) + x, TypeError, "ops.cast"),
    (lambda x: ops.cast(x, DType.int8) + 300, (ValueError, TypeError), "300"),
    (lambda x: x + "1", TypeError, "expected a tensor"),
    (lambda x: ops.exp(x, x), TypeError, "exp"),
    (lambda x: x[3], IndexError, "out of range"),
    (lambda x: x[0, 0, 0], (IndexError, ValueError), "ind"),
    (lambda x: x if x[0, 0] > 0 else -x, TypeError, "ops.cond"),
    (lambda x: np.asarray(x), TypeError, "no contents"),
    (lambda x: float(x[0, 0]), TypeError, "no contents"),
    (lambda x: x.__setitem__(0, 1), TypeError, "buffer"),
    (lambda x: ops.buffer_store(x, x), TypeError, "expected a buffer"),
    (lambda x: ops.cond(x > 0, None, lambda: x, lambda: x), ValueError, "rank 0"),
    (lambda x: ops.cond(x[0, 0] > 0, None, lambda: x, lambda: x.T), ValueError, "else branch"),
    (lambda x: ops.while_loop([x], lambda x: x[0, 0] > 0, lambda x: x.T), ValueError, "body"),
    (lambda x: ops.while_loop([x], lambda x: x[0, 0], lambda x: x), TypeError, "predicate"),
]


@pytest.mark.parametrize(("function", "kind", "message"), TRACED)
def test_a_mistake_is_refused_while_tracing(function, kind, message):
    with pytest.raises(kind, match=message) as raised:
        dsl.graph(function).mlir(X)
    assert_raised_in(function, raised.value)
    assert dsl.graph(lambda x: x + 1)(1).item() == 2


@dsl.graph(inputs=["f32[n, 4]", "f32[n]"])
def scale_rows(x, factors):
    return x * factors[:, None]


CALLS = [
    (lambda: scale_rows(X), TypeError, "2 inputs, but got 1"),
    (lambda: scale_rows(X, X[:, 0], X), TypeError, "got 3"),
    (lambda: scale_rows(X, X[:, 0], extra=1), TypeError, "extra"),
    (lambda: scale_rows(X.T, X[0]), ValueError, r"x must be f32\[n, 4\], but is f32\[4, 3\]"),
    (lambda: scale_rows(X, X[0]), ValueError, "n is 3"),
    (lambda: scale_rows(X, X), ValueError, "factors must be"),
    (lambda: scale_rows(X, 1.0), ValueError, "factors must be"),
    (lambda: scale_rows(X, np.ones(3)), TypeError, r"but is f64\[3\]"),
    (lambda: scale_rows(X, "abc"), TypeError, "static_argnames"),
    (lambda: scale_rows(X, np.ones(3, complex)), TypeError, r"but is c128\[3\]"),
    (lambda: scale_rows(X, np.ones(3, "m8[s]")), TypeError, "timedelta"),
    (lambda: scale_rows.compile()(X), TypeError, "takes 2 arguments"),
    (lambda: scale_rows.mlir(stage="late"), ValueError, "unknown stage"),
    (lambda: dsl.graph(ops.negate)(2**64), TypeError, "does not fit"),
    (lambda: dsl.graph(ops.negate, inputs=["f32[3"]), ValueError, r"f32\[3"),
    (lambda: dsl.graph(ops.negate, inputs=["f33[3]"]), (ValueError, TypeError), "f33"),
    (lambda: dsl.graph(ops.negate, inputs="f32[3]"), ValueError, "one entry for each"),
    (lambda: dsl.graph(ops.negate, device="tpu"), ValueError, "tpu"),
    (lambda: dsl.graph(ops.negate, static_argnames=["y"]), ValueError, "no such parameter"),
    (lambda: dsl.graph(lambda s: 1, static_argnames=["s"])([]), TypeError, "hashable"),
    (lambda: dsl.graph(lambda b: b)(dsl.Buffer(X)), TypeError, "buffer_load"),
    (lambda: dsl.graph(lambda b: b + 1)(dsl.Buffer(X)), TypeError, "buffer_load"),
    (lambda: dsl.graph(lambda x: range(x.shape[0]), inputs=["f32[n]"]).mlir(), TypeError, "symb"),
    (lambda: ops.exp(X), TypeError, "graph"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CALLS)
def test_a_bad_call_is_refused(call, kind, message):
    with pytest.raises(kind, match=message) as raised:
        call()
    assert_raised_in(call, raised.value)
    assert scale_rows(X, X[:, 0])[2, 0] == 64


def test_a_value_cannot_leave_its_trace_or_its_branch():
    leaked = []

    def leak(x):
        leaked.append(x + 1)
        return x

    def after_branch(x):
        ops.cond(x[0, 0] > 0, None, lambda: leak(x), lambda: x)
        return leaked[-1] * 2

    dsl.graph(leak).mlir(X)
    uses = [lambda x: x + leaked[0], lambda x: leaked[0], after_branch]
    for use in [*map(dsl.graph, uses), lambda x: scale_rows(leaked[0], x)]:
        with pytest.raises(TypeError, match="outside") as raised:
            use(X)
        assert raised.value.source.file == __file__


def test_the_users_own_exception_passes_through_nested_regions():
    def f(x):
        return ops.cond(x > 0, None, lambda: {}["mine"], lambda: x)

    with pytest.raises(KeyError, match="mine"):
        dsl.graph(f)(1.0)
    assert dsl.graph(lambda x: x + 1)(1).item() == 2


INDEXING = [
    lambda x, i: x[i],
    lambda x, i: ops.gather(x, i + np.zeros(70_000, np.int64), 0),
    lambda x, i: ops.softmax(ops.gather(x, i + 0 * INDICES, 0) @ x.T),
    lambda x, i: ops.sum(ops.gather(x.T, i + 0 * INDICES, 1), (0, 1)),
    lambda x, i: ops.gather(X, i, 0),
    lambda x, i: ops.gather(ops.range(0, 3), i, 0),
    lambda x, i: ops.gather(ops.broadcast_to(x[0], [3, 4]), i, 0),
]


@pytest.mark.parametrize("function", INDEXING)
def test_an_index_out_of_range_raises_at_its_own_line(function):
    f = dsl.graph(function)
    expected = np.asarray(f(X, 2))
    for index in (3, -4, 2**32, 2**62, -(2**63)):
        with pytest.raises(IndexError) as raised:
            f(X, index)
        assert_raised_in(function, raised.value)
    assert (f(X, -1) == expected).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_a_large_unsigned_index_is_not_a_negative_one(dtype):
    with pytest.raises(IndexError):
        dsl.graph(lambda x, i: ops.gather(x, i, 0))(X, np.array([np.iinfo(dtype).max], dtype))


def test_nothing_can_be_gathered_from_an_empty_axis():
    for inputs in (None, ["f32[n, 4]", None]):
        with pytest.raises(IndexError):
            dsl.graph(lambda x, i: ops.gather(x, i, 0), inputs=inputs)(X[:0], INDICES)


def test_two_equal_kernels_blame_their_own_lines():
    @dsl.graph
    def f(x, i, j):
        first = ops.cumsum(ops.gather(x, i, 0))
        second = ops.cumsum(ops.gather(x, j, 0))
        return first, second

    for name, indices in {
        "first": (INDICES + 1, INDICES),
        "second": (INDICES, INDICES + 1),
    }.items():
        with pytest.raises(IndexError, match=f"{name} = "):
            f(X, *indices)


def test_rebind_is_checked_at_run_time():
    def f(x):
        return ops.rebind(x, [4], "four, please")

    with pytest.raises(ValueError, match="four, please") as raised:
        dsl.graph(f, inputs=["f32[n]"])(X[:, 0])
    assert raised.value.source.line == f.__code__.co_firstlineno + 1


def test_nothing_is_written_to_a_result_before_its_size_is_checked():
    f = dsl.graph(lambda x, y: ops.rebind(ops.cumsum(x), y.shape), inputs=["f32[n]", "f32[m]"])
    with pytest.raises(ValueError, match="does not have the shape"):
        f(np.ones(2**22, np.float32), X[0])
    assert np.array_equal(f(X[0], X[0]), X[0].cumsum())


def test_a_size_that_turns_out_negative_is_refused():
    f = dsl.graph(lambda x: ops.broadcast_to(1.0, [x.shape[0] - 4]), inputs=["f32[n]"])
    with pytest.raises(ValueError, match="n is 3"):
        f(X[:, 0])
    assert f(X.ravel()).shape == (8,)


@pytest.mark.parametrize("size", [2**20, 2**22, 2**31])
def test_a_result_too_large_for_any_machine_is_a_memory_error(size):
    f = dsl.graph(lambda x: ops.broadcast_to(1.0, [x.shape[0]] * 3), inputs=["f32[n, 0]"])
    with pytest.raises(MemoryError):
        f(np.zeros((size, 0), np.float32))
    assert f(X[:2, :0]).shape == (2, 2, 2)


GOOD_IR = """func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = "ow.add"(%x, %x) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(%x, %x)", "(%x, %x"),
        ("(%x, %x)", "(%x, %z)"),
        ("ow.add", "ow.unheard_of"),
        ("ow.add", "ow.exp"),
        ("ow.add", "ow.matmul"),
        ("ow.add", "ow.logical_and"),
        ("ow.add", "ow.concat"),
        ("ow.add", "ow.cond"),
        ("ow.add", "arith.addi"),
        ('"ow.add"(%x, %x)', "ow.add %x, %x"),
    ],
)
def test_bad_ir_is_refused_with_its_line(old, new):
    with pytest.raises(IRError, match=r":2\b"):
        dsl.from_mlir(GOOD_IR.replace(old, new))
    assert dsl.from_mlir(GOOD_IR)(X[:2, :3])[1, 2] == 12


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0",
        "func.func private @main()",
        GOOD_IR.replace("2x3x", "?x3x"),
        GOOD_IR.replace("f32", "f80"),
    ],
)
def test_ir_that_is_no_graph_is_refused(text):
    with pytest.raises(OpweaveError):
        dsl.from_mlir(text)
