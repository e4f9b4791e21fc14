"""The schedules for moves, windows, narrow products, sorts and transforms, against PyTorch.

`make test` takes a few candidates of each kernel on this CPU. The long tests take all of them, on
each kind of vector unit, and in the checking mode too.
"""

import itertools
import re

import effort
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from numpy.testing import assert_allclose, assert_array_equal
from sample_kernels import with_each_candidate

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.lowering.schedules import forcing

DTYPES = {
    "f32": "f4",
    "f64": "f8",
    "bf16": ml_dtypes.bfloat16,
    "i8": "i1",
    "u8": "u1",
    "i32": "i4",
    "i64": "i8",
}


def same(f, inputs):
    return f, f, inputs


def permuted(order, inputs):
    return same(lambda x: x.permute(order), inputs)


def on_images(f, **options):
    def run(x, *filters):
        filters = [w.permute(3, 2, 0, 1) for w in filters]
        return f(x.movedim(-1, 1), *filters, **options).movedim(1, -1)

    return run


def with_gradients(ours, theirs, inputs):
    def our(*args):
        result, pull = dsl.vjp(ours, *args)
        return result, *pull(result)

    def their(*args):
        result = theirs(*(args := [x.requires_grad_() for x in args]))
        return result, *torch.autograd.grad(result, args, result.detach())

    return our, their, inputs


def convolution(inputs, stride=1, dilation=1, groups=1):
    return with_gradients(
        lambda x, w: ops.conv2d(x, w, stride, dilation, (1, 1, 1, 1), groups),
        on_images(F.conv2d, stride=stride, dilation=dilation, padding=1, groups=groups),
        inputs,
    )


def product(wide, inputs, turned=False):
    return (
        lambda a, b: a.cast(wide) @ (b.T if turned else b).cast(wide),
        lambda a, b: a.double() @ (b.T if turned else b).double(),
        inputs,
    )


def causal_mask(q, k):
    return torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])


def ranked(count, inputs):
    return (
        lambda x: ops.top_k(x, count),
        lambda x: [y[..., :count] for y in x.sort(descending=True, stable=True)],
        inputs,
    )


# A size with a name is static in one test and symbolic in another.
CASES = {
    "bytes": permuted([1, 0], "u8[n=37, m=150]"),
    "halves": permuted([1, 0], "bf16[n=70, m=33]"),
    "doubles": permuted([0, 2, 1], "f64[2, n=19, m=21]"),
    "to planes": permuted([1, 0], "u8[n=83, 3]"),
    "to pixels": permuted([1, 0], "f32[3, n=83]"),
    "small squares": permuted([0, 2, 1], "f32[n=11, 4, 4]"),
    "flip": (ops.flip, lambda x: x.flip(-1), "bf16[3, n=83]"),
    "flip pixels": (lambda x: ops.flip(x, 0), lambda x: x.flip(0), "f32[n=83, 3]"),
    "every third": same(lambda x: x[:, 1::3] + 1, "i32[2, n=200]"),
    "roll": (lambda x: ops.roll(x, -5, 1), lambda x: x.roll(-5, 1), "f32[3, n=83]"),
    "reflect": (
        lambda x: ops.reflection_pad(x, [0, 0, 2, 1, 3, 2]),
        lambda x: F.pad(x, [3, 2, 2, 1], "reflect"),
        "f32[2, n=5, m=70]",
    ),
    "pad pixels": (
        lambda x: ops.pad(x, [1, 2, 3, 1, 0, 0], value=7),
        lambda x: F.pad(x, [0, 0, 3, 1, 1, 2], value=7),
        "i32[n=4, m=29, 3]",
    ),
    "concat": (
        lambda x, y: ops.concat([x, y * 2, x[:, ::-1], y], 1),
        lambda x, y: torch.cat([x, y * 2, x.flip(1), y], 1),
        "f32[3, n=70]; f32[3, m=5]",
    ),
    "long concat": (
        lambda x: ops.concat([x + i for i in range(35)]),
        lambda x: torch.cat([x + i for i in range(35)]),
        "i32[n=3, 5]",
    ),
    "stack": (
        lambda x: ops.stack([x, -x, x * x], -1),
        lambda x: torch.stack([x, -x, x * x], -1),
        "f32[n=83]",
    ),
    "short sums": (
        lambda x: (ops.sum(x), ops.sum(x, 1), ops.prod(x, 0)),
        lambda x: (x.sum(2, True), x.sum(1, True), x.prod(0, True)),
        "f32[n=5, m=37, k=3]",
    ),
    "column scan": (lambda x: ops.cumsum(x, 0), lambda x: x.cumsum(0), "f32[n=5, m=300]"),
    "quotients": same(
        lambda x, y: (x // (y | 1), (x >> 20) % (y >> 50 | 1)), "i64[n=50]; i64[n=50]"
    ),
    "group_norm": with_gradients(
        lambda x: ops.group_norm(x, 5) * x,
        lambda x: on_images(F.group_norm, num_groups=5)(x) * x,
        "f32[n=2, 6, 7, 20]",
    ),
    "depthwise": convolution("f32[n=2, h=17, w=18, 20]; f32[3, 3, 1, 20]", groups=20),
    "groups of 4": convolution("f32[n=1, 6, w=9, 20]; f32[3, 3, 4, 20]", 2, groups=5),
    "dilated": convolution("f32[n=1, h=14, 15, 3]; f32[3, 2, 3, 5]", (3, 2), 2),
    "max_pool": with_gradients(
        lambda x: ops.max_pool(ops.round(x * 3), (3, 3), 2, padding=1) + ops.max_pool(x, (2, 2)),
        lambda x: (
            on_images(F.max_pool2d, kernel_size=3, stride=2, padding=1)((x * 3).round())
            + on_images(F.max_pool2d, kernel_size=2)(x)
        ),
        "f32[n=2, 6, 18, c=20]",
    ),
    "few queries": with_gradients(
        lambda q, k: ops.attention(q, k, k * 2, None, True),
        lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, causal_mask(q, k)),
        "f32[2, q=3, 24]; f32[2, t=300, 24]",
    ),
    "long sums": (
        lambda x: (ops.sum(x), ops.argmax(x)),
        lambda x: (x.sum(0, True), x.argmax(0, True)),
        "f32[n=70001]",
    ),
    "bytes by bytes": product(DType.int32, "i8[n=15, k=71]; i8[k=71, m=83]"),
    "deep bytes": product(DType.int32, "i8[n=7, k=2101]; u8[m=19, k=2101]", turned=True),
    "unsigned rows": product(DType.int32, "u8[n=13, k=6]; i8[k=6, m=17]"),
    "bf16 product": product(DType.float32, "bf16[n=15, k=1101]; bf16[k=1101, m=37]"),
    "long dot": same(lambda x, y: x @ y, "f32[n=16391]; f32[n=16391]"),
    "sort": (ops.sort, lambda x: x.sort(stable=True), "i64[2, n=1500]"),
    "sort ties": (lambda x: ops.sort(x & 1), lambda x: (x & 1).sort(stable=True), "u8[n=1500]"),
    "short sort": (ops.sort, lambda x: x.sort(stable=True), "i8[n=9, m=45]"),
    "top 3": ranked(3, "i8[n=3, m=700]"),
    "top 120": ranked(120, "f32[n=1001]"),
    "spectrum": with_gradients(
        ops.rfft, lambda x: torch.view_as_real(torch.fft.rfft(x)), "f32[n=19, 240]"
    ),
    "odd spectrum": (ops.rfft, lambda x: torch.view_as_real(torch.fft.rfft(x)), "f64[n=3, 91]"),
    "signal": with_gradients(
        lambda x: ops.irfft(x, input_is_complex=True),
        lambda x: torch.fft.irfft(torch.view_as_complex(x)),
        "f64[n=3, 23, 2]",
    ),
}


def array(spec, rng):
    name, sizes = re.fullmatch(r" ?(\w+)\[(.*)\]", spec).groups()
    shape, dtype = [int(size.split("=")[-1]) for size in sizes.split(",")], np.dtype(DTYPES[name])
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.normal(size=shape).astype(dtype)


def listed(results):
    return results if isinstance(results, tuple | list) else [results]


def check(name, is_symbolic, most):
    ours, theirs, inputs = CASES[name]
    rng, specs = np.random.default_rng(0), inputs.split(";")
    args = [array(spec, rng) for spec in specs]
    tensors = [torch.from_numpy(x.astype(x.dtype if x.dtype.kind in "iu" else "f8")) for x in args]
    wanted = [x.detach().numpy() for x in listed(theirs(*tensors))]
    types = [re.sub(r"=\d+" if is_symbolic else r"\w+=", "", spec).strip() for spec in specs]
    runs = with_each_candidate(lambda: dsl.graph(ours, inputs=types)(*args))
    for results in itertools.islice(runs, most):
        for found, want in zip(map(np.asarray, listed(results)), wanted, strict=True):
            if found.dtype.kind in "iu":
                assert_array_equal(found, want)
            else:
                error = 1e-12 if found.dtype == np.float64 else 2e-5
                assert_allclose(found.astype("f8"), want, 0, error * np.abs(want).max())


@pytest.mark.parametrize("name", CASES)
def test_the_first_candidates(name):
    check(name, is_symbolic=False, most=2)


@pytest.mark.parametrize("name", list(CASES)[:: 1 if effort.LONG else 3])
def test_the_choice_for_symbolic_sizes(name):
    check(name, is_symbolic=True, most=1)


@effort.long
@pytest.mark.parametrize("is_checked", [False, True], ids=["plain", "checked"])
@pytest.mark.parametrize("is_symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_every_candidate(machine, name, is_symbolic, is_checked, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", str(int(is_checked)))
    check(name, is_symbolic, most=None)


@pytest.mark.parametrize("name", ["bytes by bytes", "deep bytes", "unsigned rows", "bf16 product"])
def test_a_product_with_several_terms_to_an_instruction(machine, name):
    ours, theirs, inputs = CASES[name]
    args = [array(spec, np.random.default_rng(1)) for spec in inputs.split(";")]
    with forcing(lambda _, found: max(found, key=lambda x: getattr(x, "terms", 0))):
        found = dsl.graph(ours)(*args)
    wanted = theirs(*(torch.from_numpy(x.astype("f8")) for x in args))
    assert_allclose(found, wanted, 0, 1e-3)


@pytest.mark.parametrize("parts", [4, 16])
def test_a_row_that_threads_share_is_sorted_stably(parts):
    limits = np.iinfo(np.int64)
    x = np.random.default_rng(0).choice([limits.min] * 9 + [limits.max, -1, 0, 5], 3000)
    with forcing(lambda _, found: max(found, key=lambda x: getattr(x, "parts", 0) == parts)):
        assert_array_equal(dsl.graph(ops.argsort)(x), np.argsort(x, kind="stable"))


def test_each_branch_of_a_choice_by_size_is_right():
    graph = dsl.graph(lambda a, b: a @ b, inputs=["f32[n, k]", "f32[k, m]"])
    rng = np.random.default_rng(0)
    for n, k, m in itertools.product([0, 1, 3, 20, 300], repeat=3):
        a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((n, k), (k, m)))
        assert_array_equal(graph(a, b), a @ b)
    assert graph.profile(a, b).rows[0].schedule.startswith("BySize")


def test_a_long_signal_is_transformed_by_columns_and_rows():
    x = np.random.default_rng(0).normal(size=(2, 48 * 100))
    found = np.asarray(dsl.graph(ops.rfft)(x)).view(complex)[..., 0]
    assert_allclose(found, np.fft.rfft(x), 0, 1e-10)


def test_an_index_is_checked_in_the_piece_that_reads_it():
    def f(x, at):
        return ops.concat([x[0], ops.gather(x, at, 0), x[1]])

    x = np.arange(600.0).reshape(3, 200)
    for found in with_each_candidate(lambda: dsl.graph(f).compile(x, np.int64(0))):
        assert_array_equal(found(x, np.int64(-1)), x[[0, 2, 1]].ravel())
        with pytest.raises(IndexError):
            found(x, np.int64(3))


@pytest.mark.parametrize("shift", [-7, 0, 3])
def test_a_roll_of_a_symbolic_axis(shift):
    graph = dsl.graph(lambda x: ops.roll(x, shift, 0), inputs=["f64[n]"])
    for x in map(np.arange, (0.0, 1.0, 3.0, 7.0, 50.0)):
        assert_array_equal(graph(x), np.roll(x, shift))
