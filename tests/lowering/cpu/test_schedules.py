"""Each CPU schedule on each kind of vector unit, and what fusion and the planner promise."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from fuzz.comparisons import with_reference
from fuzz.program import Input, Program
from internals import compiled_for, launches
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.lowering.cpu.support.library import compile_support
from opweave.runtime import plan
from opweave.runtime.cpu.machine import Machine

ARM = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")

# The shapes of x and y, and the results. Sizes called n and m are static or symbolic.
SCHEDULES = {
    "map": ("n m", "m", "ops.tanh(ops.add(x, y)), ops.pad(x, [1, 0, 2, 3], value=1)"),
    "transpose": ("n m", "m n", "ops.add(x, y.T), x[::-1, ::2]"),
    "gather": ("9 m", "m 9", "ops.gather(x, w_at, 0), ops.gather(y, w_at, 1)"),
    "rows": ("n m", "m", "ops.softmax(x, 1), ops.layer_norm(x, y, y, 0.01)"),
    "columns": ("n m", "n m", "ops.sum(x, 0), ops.max(x, axis=0), ops.sum(y, (0, 1))"),
    "scan": ("n m", "n m", "ops.cumsum(x, 0, False, True), ops.cumsum(y, 1, True, False)"),
    "matmul": ("n m", "m n", "ops.relu(ops.matmul(x, y)), ops.matmul(x, x.T)"),
    "packed": ("n 300", "300", "ops.matmul(x, w), ops.matmul(y, w)"),
    "matvec": ("n m", "m", "ops.matmul(x, y), ops.matmul(y, x.T)"),
    "attention": ("2 n 24", "2 m 24", "ops.attention(x, y, y, None, True)"),
}


def program_of(name, dtype, symbolic):
    *shapes, results = SCHEDULES[name]
    sizes = [{"n": 131, "m": 277}, {"n": 1, "m": 17}, {"n": 37, "m": 1}][: 3 if symbolic else 1]
    fixed = {} if symbolic else sizes[0]
    inputs = {
        x: Input(dtype, tuple(int(n) if n.isdigit() else fixed.get(n, n) for n in shape.split()))
        for x, shape in zip("xy", shapes, strict=True)
    }
    weights = {"w_at": Input("i64", (21,), "index", 9), "w": Input(dtype, (300, 77))}
    return Program(inputs | weights, sizes, [], [results])


def refused_on_sse(machine, uses_f16):
    if machine == "sse" and uses_f16:
        return pytest.raises(ValueError, match="no F16C")
    return contextlib.nullcontext()


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_at_odd_sizes(machine, name, symbolic):
    with_reference(program_of(name, "f32", symbolic))


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
@pytest.mark.parametrize("columns", [17, 40, 64, 150])
def test_one_row_times_a_packed_weight(machine, dtype, columns):
    inputs = {"x": Input(dtype, (1, 1100)), "w": Input(dtype, (1100, columns))}
    with_reference(Program(inputs, [{}], [], ["ops.matmul(x, w)"]))


@pytest.mark.parametrize("width", [1, 131])
def test_causal_attention_skips_no_block_of_an_epilogue_as_large_as_its_scores(width):
    inputs = {"x": Input("f32", (131, 8)), "v": Input("f32", (131, width))}
    with_reference(Program(inputs, [{}], [], ["ops.sub(ops.attention(x, x, v, None, True), v.T)"]))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f64"])
@pytest.mark.parametrize("name", ["map", "rows", "packed"])
def test_a_schedule_in_other_floats(machine, name, dtype):
    with refused_on_sse(machine, dtype == "f16"):
        with_reference(program_of(name, dtype, symbolic=False))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_rounding_needs_no_special_instructions(machine, dtype):
    x = np.arange(-9, 9, 0.25).astype(dtype)
    with refused_on_sse(machine, dtype is np.float16):
        found = dsl.graph(lambda x: [ops.floor(x), ops.round(x), ops.trunc(x), x % 2])(x)
        assert_array_equal(found, [np.floor(x), np.rint(x), np.trunc(x), x % dtype(2)])


def test_every_cast_has_code(machine):
    x = np.arange(37)
    arrays = [x.astype(dtype) for dtype in ("f2", ml_dtypes.bfloat16, "f8", "i1", "u4", "i8", "u8")]
    arrays = arrays[1:] if machine == "sse" else arrays  # It has no f16.
    dtypes = [DType.from_numpy(array.dtype) for array in arrays]
    found = dsl.graph(lambda xs: [ops.cast(x, dtype) for x in xs for dtype in dtypes])(arrays)
    assert all((np.asarray(y).astype(int) == x).all() for y in found)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_compiles_to_neon(name, monkeypatch):
    listings, compile_ = [], Machine.compile

    def keep_assembly(machine, llvm_ir, effort=2):
        listings.append(compile_(machine, llvm_ir, effort, assembly=True))
        return b""

    program = program_of(name, "f32", symbolic=True)
    module = launches(program.graph(), *program.arguments(0))
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", "off")
    monkeypatch.setattr(Machine, "compile", keep_assembly)
    compiled_for(ARM, module)
    multiplies = name in ("map", "rows", "matmul", "packed", "matvec", "attention")
    assert ("fmla\tv" if multiplies else "\tq") in "".join(listings)


def test_the_support_library_compiles_for_arm():
    image = compile_support(ARM)
    assert (image[:4], image[18]) == (b"\x7fELF", 183)  # The ELF header's number for AArch64.


RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 96, 96)).astype(np.float32)
ONE_KERNEL = {
    "chain": lambda x: ops.exp(x.T) * x[::-1] + W[0],
    "epilogue": lambda x: ops.gelu(x @ W + W[0]) + x,
    "softmax": lambda x: ops.softmax(x * 2),
    "layer_norm": lambda x: ops.layer_norm(x + 1, W[0], W[1], 1e-5),
    "siblings": lambda x: (ops.sum(x), ops.max(x), ops.sum(x * x)),
    "attention": lambda x: ops.softmax(ops.where(np.tri(96) > 0, x @ x.T / 8, -np.inf)) @ x,
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name):
    assert len(dsl.graph(ONE_KERNEL[name]).compile(X).kernels) == 1


def test_equal_layers_share_their_kernels():
    def kernels(depth):
        def f(x):
            for w in RNG.normal(size=(depth, 96, 96)).astype(np.float32):
                x = x + ops.gelu(ops.layer_norm(x, w[0], w[1], 1e-5) @ w.copy())
            return x

        return dsl.graph(f).compile(X).kernels

    few, many = kernels(3), kernels(12)
    assert len(many) == 4 * len(few)
    assert len(set(many)) == len(set(few))


def copies(steps):
    nested = [part for step in steps for part in vars(step).values() if isinstance(part, tuple)]
    inner = [part for part in nested if part and isinstance(part[0], plan.Step)]
    found = [step.layout.shape for step in steps if isinstance(step, plan.Copy)]
    return [shape for shape in found if shape] + [x for part in inner for x in copies(part)]


def attend_to_cache(cache, x, at):
    cache[at] = x
    seen = ops.slice_tensor(ops.buffer_load(cache), [(slice(0, at + 1), "seen")])
    return ops.softmax(seen @ x) @ seen


def update_whole(cache, x, at):
    ops.buffer_store(cache, ops.buffer_load(cache) * 0.5 + x)


def fill_in_a_loop(cache, x, at):
    def body(i):
        cache[i] = x * 2
        return i + 1

    ops.while_loop([0], lambda i: i < at, body)


def iterate(cache, x, at):
    return ops.while_loop([0, x * 2], lambda i, _: i < at, lambda i, y: (i + 1, y * y + x))[1]


@pytest.mark.parametrize("function", [attend_to_cache, update_whole, fill_in_a_loop, iterate])
def test_buffers_and_loop_state_are_updated_where_they_lie(function):
    executable = dsl.graph(function).compile(dsl.BufferType(DType.float32, [500, 96]), X[0], 3)
    assert copies(executable._plan.steps) == []


def test_a_value_that_must_be_kept_is_copied():
    def f(cache, x):
        before = ops.buffer_load(cache)
        cache[0] = x
        return before

    assert copies(dsl.graph(f).compile(dsl.Buffer(X), X[0])._plan.steps) == [X.shape]


@pytest.mark.parametrize("dtypes", ["i1 i1", "u1 i1", "i1 u1"])
def test_a_product_of_bytes_is_exact_at_their_limits(machine, dtypes):
    rng = np.random.default_rng(0)
    x, w = (
        rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], dtype), shape)
        for dtype, shape in zip(dtypes.split(), [(29, 1101), (1101, 75)], strict=True)
    )

    def products(x, y):
        left = ops.cast(x, DType.int32)
        return [left @ ops.cast(right, DType.int32) for right in (y, w)]

    for found in dsl.graph(products)(x, w):
        assert_array_equal(found, x.astype("i4") @ w.astype("i4"))
