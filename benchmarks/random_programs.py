"""Small programs with random ops, shapes, dtypes and layouts, for cliffs.py and fit_prices.py."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opweave import dsl
from opweave.dsl import DType, ops

DTYPES = {
    "f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16,
    "i8": np.int8, "u8": np.uint8, "i32": np.int32, "i64": np.int64,
}  # fmt: skip
FLOATS = ["f32"] * 6 + ["f64", "f16", "bf16"]
ANY = [*FLOATS, "u8", "i32", "i64"]
SHORT_SIZES = [2, 3, 4, 7, 8, 10, 16, 21, 32, 64, 128]


class Input(NamedTuple):
    dtype: str
    shape: list[int]
    bound: int = 100  # Integers are below it.


class Program(NamedTuple):
    name: str
    function: Callable
    inputs: list[Input]
    symbolic: frozenset[int]  # The sizes that the graph knows only by a name.

    def _type(self, x):
        sizes = (f"n{size}" if size in self.symbolic else str(size) for size in x.shape)
        return f"{x.dtype}[{', '.join(sizes)}]"

    def graph(self):
        return dsl.graph(self.function, inputs=[*map(self._type, self.inputs)])

    def arguments(self):
        rng = np.random.default_rng(0)
        return [
            (
                rng.integers(0, x.bound, x.shape)
                if x.dtype[0] in "iu"
                else rng.random(x.shape, np.float32) * 2 - 1
            ).astype(DTYPES[x.dtype])
            for x in self.inputs
        ]

    def __str__(self):
        return f"{self.name} of {', '.join(map(self._type, self.inputs))}"


def sizes(rng, rank, bits=(18, 22)):
    """Any of them may be short, and their product is about 2 ** bits."""
    total = 2 ** rng.uniform(*bits)
    found = [rng.choice(SHORT_SIZES) if rng.random() < 0.5 else 0 for _ in range(rank)]
    found[rng.randrange(rank)] = 0
    each = max(total / math.prod(filter(None, found)), 2) ** (1 / found.count(0))
    return [size or max(2, round(each * rng.uniform(0.8, 1.25))) for size in found]


def with_gradient(rng, name, function, inputs):
    if rng.random() < 0.6:
        return name, function, inputs

    def pulled(*args):
        result, pull = dsl.vjp(function, *args)
        return pull(result)

    return f"the gradient of {name}", pulled, inputs


def elementwise(rng):
    shape, dtype = sizes(rng, rng.randint(1, 4)), rng.choice(FLOATS)
    other = [size if rng.random() < 0.6 else 1 for size in shape]
    name = rng.choice(["abs", "exp", "tanh", "gelu", "relu"])
    function = getattr(ops, name)
    return (
        f"{name}(x * y)",
        lambda x, y: function(x * y),
        [Input(dtype, shape), Input(dtype, other)],
    )


def permute(rng):
    shape = sizes(rng, rank := rng.randint(2, 4))
    order = rng.sample(range(rank), rank)
    return f"permute {order}", lambda x: x.permute(order) + 1, [Input(rng.choice(ANY), shape)]


def move(rng):
    shape = sizes(rng, rank := rng.randint(1, 4))
    axis, count = rng.randrange(rank), rng.randint(2, 9)
    sides = [int(i >= axis) for i in range(rank) for _ in "ab"]
    name, function = rng.choice([
        ("flip", lambda x: ops.flip(x, axis)),
        ("roll", lambda x: ops.roll(x, 1, axis)),
        ("pad", lambda x: ops.pad(x, sides)),
        ("reflection_pad", lambda x: ops.reflection_pad(x, sides)),
        ("every other", lambda x: x[(slice(None),) * axis + (slice(None, None, 2),)]),
        (f"concat {count}", lambda x: ops.concat([x + i for i in range(count)], axis)),
        ("stack", lambda x: ops.stack([x, x + 1], axis + 1)),
    ])  # fmt: skip
    return f"{name} along {axis}", function, [Input(rng.choice(ANY), shape)]


def reduction(rng):
    shape = sizes(rng, rank := rng.randint(1, 4))
    axes = tuple(sorted(rng.sample(range(rank), rng.randint(1, max(rank - 1, 1)))))
    name = rng.choice(["sum", "sum", "max", "mean", "var", "argmax", "prod"])
    function = getattr(ops, name)
    return f"{name} {axes}", lambda x: function(x, axis=axes), [Input(rng.choice(FLOATS), shape)]


def along_an_axis(rng):
    shape = sizes(rng, rank := rng.randint(1, 3))
    axis, name = rng.randrange(rank), rng.choice(["softmax", "logsoftmax", "cumsum", "cumprod"])
    function, inputs = getattr(ops, name), [Input(rng.choice(FLOATS), shape)]
    return with_gradient(rng, f"{name} {axis}", lambda x: function(x, axis), inputs)


def ordering(rng):
    shape = sizes(rng, rank := rng.randint(1, 2), (16, 18))
    axis, inputs = rng.randrange(rank), [Input(rng.choice(ANY), shape)]
    if rng.random() < 0.5:
        return f"sort {axis}", lambda x: ops.sort(x, axis), inputs
    k = min(rng.choice([1, 2, 8, 50]), shape[axis])
    return f"top_k {k} along {axis}", lambda x: ops.top_k(x, k, axis), inputs


def indexing(rng):
    shape = sizes(rng, rank := rng.randint(1, 3), (17, 19))
    axis, x = rng.randrange(rank), Input("f32", shape)
    every, some = Input("i64", shape, shape[axis]), Input("i64", [shape[axis]], shape[axis])
    return rng.choice([
        (f"gather {axis}", lambda x, i: ops.gather(x, i, axis), [x, some]),
        (f"take_along_axis {axis}", lambda x, i: ops.take_along_axis(x, i, axis), [x, every]),
        (f"scatter_add {axis}", lambda x, i: ops.scatter_add(x, x, i, axis), [x, every]),
        (f"index_copy {axis}", lambda x, i: ops.index_copy(x, x * 2, i, axis), [x, some]),
    ])  # fmt: skip


def product(rng):
    dtype, batched = rng.choice([*FLOATS, "f32", "f32", "i8"]), rng.random() < 0.3
    *batch, m, k, n = sizes(rng, 3 + batched, (22, 27))
    while math.prod(batch) * max(m * k, k * n, m * n) > 2**22:
        *batch, m, k, n = sizes(rng, 3 + batched, (21, 27))
    m = 1 if rng.random() < 0.15 else m
    turned = [rng.random() < 0.3 for _ in "ab"]
    shapes = [
        [*batch, *(x[::-1] if t else x)] for x, t in zip(([m, k], [k, n]), turned, strict=True)
    ]

    def function(*sides):
        a, b = (x.transpose(-1, -2) if t else x for x, t in zip(sides, turned, strict=True))
        return a.cast(DType.int32) @ b.cast(DType.int32) if dtype == "i8" else a @ b

    name = " @ ".join(x + ".T" * t for x, t in zip("ab", turned, strict=True))
    return name, function, [Input(dtype, shape) for shape in shapes]


def convolution(rng):
    channels, side, stride = (
        rng.choice([3, 16, 32, 64, 96]),
        rng.choice([1, 3, 3, 5]),
        rng.randint(1, 2),
    )
    groups = rng.choice([1, 1, channels, max(channels // 4, 1)])
    filters = rng.choice([8, 32, 64]) if groups == 1 else channels
    image = [rng.choice([1, 2, 6]), rng.randint(17, 59), rng.randint(17, 59), channels]
    inputs = [Input("f32", image), Input("f32", [side, side, channels // groups, filters])]

    def function(x, w):
        return ops.conv2d(x, w, stride, padding=(side // 2,) * 4, groups=groups)

    return with_gradient(rng, f"conv2d by {stride} in {groups} groups", function, inputs)


def pool(rng):
    image = [
        rng.choice([1, 2, 6]),
        rng.randint(40, 90),
        rng.randint(40, 90),
        rng.choice([3, 16, 64]),
    ]
    name, side, stride = rng.choice(["max_pool", "avg_pool"]), rng.randint(2, 3), rng.randint(1, 2)

    def function(x):
        return getattr(ops, name)(x, (side, side), stride, padding=side // 3)

    return with_gradient(rng, f"{name} {side} by {stride}", function, [Input("f32", image)])


def norm(rng):
    image = [
        rng.choice([1, 2, 6]),
        rng.randint(20, 60),
        rng.randint(20, 60),
        rng.choice([32, 64, 160]),
    ]
    name, function = rng.choice([
        ("batch_norm", ops.batch_norm),
        ("group_norm", lambda x: ops.group_norm(x, 16)),
        ("layer_norm", lambda x: ops.layer_norm(x, x[0, 0, 0], x[0, 0, 1], 1e-5)),
    ])  # fmt: skip
    return with_gradient(rng, name, function, [Input(rng.choice(FLOATS), image)])


def attention(rng):
    heads, keys, width = rng.choice([4, 12]), rng.randint(100, 600), rng.choice([32, 64, 80])
    lengths = rng.choice([1, 2, 5, 20, 90, keys]), keys, keys
    return "attention", ops.attention, [Input("f32", [heads, length, width]) for length in lengths]


FAMILIES = [
    elementwise, permute, move, reduction, reduction, along_an_axis, ordering, indexing,
    product, product, product, convolution, pool, norm, attention,
]  # fmt: skip


def draw(seed, number):
    rng = random.Random(f"{seed} {number}")
    family = FAMILIES[number % len(FAMILIES)]
    name, function, inputs = family(rng)
    # The channels of an image belong to a model, and not to its input.
    fixed = {1, *(n for x in inputs for n in x.shape[3:] + x.shape[:3] * (x is not inputs[0]))}
    fixed = fixed if family in (convolution, pool, norm) else {1}
    named = {n for x in inputs for n in x.shape if n not in fixed and rng.random() < 0.7}
    return Program(name, function, inputs, frozenset(named if rng.random() < 0.4 else ()))
