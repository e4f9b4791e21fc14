"""cond, while_loop, call and buffers."""

import torch
from numpy import s_

from opweave import dsl
from opweave.dsl import ops
from table import references
from table.harness import Table, given, i32, i64, ints, mutable, normal, uniform

case = Table()
X = normal(3, 19)


def counter(start=0):
    return ops.constant(start, dsl.DType.int64)


def total(x):
    return ops.reshape(ops.sum(ops.flatten(x)), [])


def repeat(n, step, x):
    for i in range(int(n)):
        x = step(i, x)
    return x


for variant, flag in [("true", True), ("false", False)]:
    case(
        f"cond.{variant}",
        [given(flag, bool), X, X],
        lambda p, x, y: ops.cond(p, [x.type], lambda: x * y, lambda: ops.sin(x))[0],
        lambda p, x, y: x * y if p else x.sin(),
    )
case(
    "cond.computed_predicate_two_results",
    [uniform(0.1, 1, 3, 19), normal(5)],
    lambda x, y: ops.cond(
        total(x) > 0, [x.type, y.type], lambda: (ops.log(x), y * total(x)), lambda: (-x, -y)
    ),
    lambda x, y: (x.log(), y * x.sum()),
)
case(
    "cond.untaken_branch_is_nan",
    [uniform(-2, -1, 19)],
    lambda x: ops.cond(total(x) > 0, [x.type], lambda: ops.sqrt(x), lambda: x * x)[0],
    lambda x: x * x,
)
case(
    "cond.symbolic",
    [given(False, bool), normal("n", 3)],
    lambda p, x: ops.cond(p, [x.type], lambda: x + 1, lambda: ops.tanh(x))[0],
    lambda p, x: x.tanh(),
)


def nested_cond(p, q, x):
    def inner():
        return ops.cond(q, [x.type], lambda: ops.exp(x), lambda: x * x)[0]

    return ops.cond(p, [x.type], inner, lambda: -x)[0]


case("cond.nested", [given(True, bool), given(False, bool), X], nested_cond, lambda p, q, x: x * x)

for variant, trips, x in [
    ("runtime_count", 5, X),
    ("zero_trips", 0, X),
    ("symbolic", 3, normal("n", 19)),
]:
    case(
        f"while_loop.{variant}",
        [given(trips, i64), x, normal(19)],
        lambda n, x, w: ops.while_loop(
            [counter(), x], lambda i, x: i < n, lambda i, x: [i + 1, ops.tanh(x * w) + 0.5]
        ),
        lambda n, x, w: (n, repeat(n, lambda i, x: (x * w).tanh() + 0.5, x)),
    )


def grow(x):
    while x.sum() < 500:
        x = x * 1.5 + x.sin()
    return x


case(
    "while_loop.data_dependent_count",
    [uniform(0.5, 1, 19)],
    lambda x: ops.while_loop(x, lambda x: total(x) < 500, lambda x: x * 1.5 + ops.sin(x))[0],
    grow,
)
case(
    "while_loop.swapped_carries",
    [X, X],
    lambda x, y: ops.while_loop(
        [counter(), x, y], lambda i, a, b: i < 5, lambda i, a, b: [i + 1, b, a + ops.sin(b)]
    )[1:],
    lambda x, y: repeat(5, lambda i, s: (s[1], s[0] + s[1].sin()), (x, y)),
)
case(
    "while_loop.indexed_recurrence",
    [normal(7, 19), normal(19, 19, scale=0.2), normal(1, 19)],
    lambda xs, w, h: ops.while_loop(
        [counter(), h], lambda i, h: i < 7, lambda i, h: [i + 1, ops.tanh(h @ w + xs[i])]
    )[1],
    lambda xs, w, h: repeat(7, lambda i, h: (h @ w + xs[i]).tanh(), h),
)
case(
    "while_loop.integer_gcd",
    [given(1071 * 2**33, i64), given(462 * 2**33, i64)],
    lambda a, b: ops.while_loop(
        [a, b], lambda a, b: ops.not_equal(b, 0), lambda a, b: [b, ops.mod(a, b)]
    )[0],
    torch.gcd,
)


def cond_in_loop(x):
    def body(i, x):
        return [
            i + 1,
            ops.cond(ops.equal(i % 2, 0), [x.type], lambda: ops.sin(x), lambda: x * 1.5)[0],
        ]

    return ops.while_loop([counter(), x], lambda i, x: i < 5, body)[1]


def loop_in_cond(p, x):
    def loop():
        return ops.while_loop(
            [counter(), x], lambda i, y: i < 3, lambda i, y: [i + 1, ops.cos(y) * x]
        )[1]

    return ops.cond(p, [x.type], loop, lambda: -x)[0]


def triangular_loops(x):
    def body(i, x):
        return [
            i + 1,
            ops.while_loop(
                [counter(), x], lambda j, y: j < i, lambda j, y: [j + 1, ops.sin(y) + 0.25]
            )[1],
        ]

    return ops.while_loop([counter(), x], lambda i, x: i < 4, body)[1]


case(
    "while_loop.cond_inside",
    [X],
    cond_in_loop,
    lambda x: repeat(5, lambda i, x: x * 1.5 if i % 2 else x.sin(), x),
)
case(
    "cond.loop_inside",
    [given(True, bool), X],
    loop_in_cond,
    lambda p, x: repeat(3, lambda i, y: y.cos() * x, x),
)
case(
    "while_loop.nested", [X], triangular_loops, lambda x: repeat(6, lambda i, x: x.sin() + 0.25, x)
)


def call_twice(x, y):
    graph = dsl.graph(lambda a, b: ops.tanh(a) * b)
    return ops.call(graph, ops.call(graph, x, y)[0], x)[0]


case("call.twice", [X, X], call_twice, lambda x, y: (x.tanh() * y).tanh() * x)
case(
    "call.two_results",
    [X, X],
    lambda x, y: ops.call(dsl.graph(lambda a, b: (a * b, ops.sum(a))), x, y),
    lambda x, y: (x * y, x.sum(-1, True)),
)


def filled(x):
    buffer = ops.buffer_create(dsl.BufferType(x.dtype, x.shape, x.device))
    ops.buffer_store(buffer, x)
    return buffer


def stored(buffer, source, indices):
    ops.buffer_store_slice(buffer, source, indices)
    return ops.buffer_load(buffer)


def load_then_store(buffer, y):
    before = ops.buffer_load(buffer)
    ops.buffer_store(buffer, before * y)
    return before, ops.buffer_load(buffer) + 1


def overlapping_stores(x, y, z):
    buffer = filled(x)
    ops.buffer_store_slice(buffer, y, [s_[2:13]])
    return stored(buffer, z, [s_[9:16]])


def store_in_cond(p, buffer, y):
    ops.cond(p, None, lambda: ops.buffer_store(buffer, y * 2), lambda: ops.buffer_store(buffer, -y))
    return ops.buffer_load(buffer) + 1


def store_in_loop(x):
    buffer = filled(x)

    def body(i):
        ops.buffer_store_slice(buffer, ops.sin(ops.buffer_load(buffer)[i - 1]), [i])
        return i + 1

    ops.while_loop(counter(1), lambda i: i < 3, body)
    return ops.buffer_load(buffer)


case(
    "buffer_create.store_then_load", [X], lambda x: ops.buffer_load(filled(x * x)), lambda x: x * x
)
case(
    "buffer_load.is_a_snapshot",
    [X, X],
    lambda x, y: load_then_store(filled(x), y),
    lambda x, y: (x, x * y + 1),
)
for variant, x, source, indices in [
    ("block", X, normal(2, 11), s_[1:, 3:14]),
    ("steps", X, normal(2, 6), s_[::2, 1::3]),
    ("int_index", ints(0, 9, 3, 19, dtype=i32), ints(10, 99, 3, dtype=i32), s_[..., -1]),
]:
    case(
        f"buffer_store_slice.{variant}",
        [x, source],
        lambda x, y, i=indices: stored(filled(x), y, i),
        lambda x, y, i=indices: references.store_slice(x, y, i),
    )
case(
    "buffer_store_slice.runtime_index",
    [X, normal(19), given(1, i64)],
    lambda x, y, i: stored(filled(x), y, [i]),
    references.store_slice,
)
case(
    "buffer_store_slice.overlapping",
    [normal(19), normal(11), normal(7)],
    overlapping_stores,
    lambda x, y, z: references.store_slice(references.store_slice(x, y, s_[2:13]), z, s_[9:16]),
)
case(
    "buffer_store_slice.in_loop",
    [X],
    store_in_loop,
    lambda x: torch.stack([x[0], x[0].sin(), x[0].sin().sin()]),
)
case(
    "buffer_store.argument",
    [mutable(X), X],
    load_then_store,
    lambda x, y: (x, x * y + 1, x * y),
    grad=False,
)
case(
    "buffer_store.in_cond",
    [given(False, bool), mutable(X), X],
    store_in_cond,
    lambda p, x, y: (1 - y, -y),
    grad=False,
)
case(
    "buffer_store_slice.argument",
    [mutable(X), normal(19), given(2, i64)],
    lambda buffer, y, i: stored(buffer, y, [i]) * 2,
    lambda x, y, i: (references.store_slice(x, y, i) * 2, references.store_slice(x, y, i)),
    grad=False,
)


def recurrence(tanh, w):
    return lambda h, x: (tanh(h * w + x), h * x)


for variant, xs, reverse in [
    ("recurrence", normal(7, 19), False),
    ("reverse", normal(7, 19), True),
    ("symbolic", normal("n", 19), False),
]:
    case(
        f"scan.{variant}",
        [normal(19), xs, normal(19, scale=0.5)],
        lambda h, xs, w, r=reverse: ops.scan(recurrence(ops.tanh, w), h, xs, reverse=r),
        lambda h, xs, w, r=reverse: references.scan(recurrence(torch.tanh, w), h, xs, r),
    )
case(
    "scan.length_only",
    [X],
    lambda x: ops.scan(lambda c, _: (ops.sin(c), c), x, length=4),
    lambda x: references.scan(lambda c, _: (c.sin(), c), x, range(4)),
)
