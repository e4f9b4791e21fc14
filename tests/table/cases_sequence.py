"""Recurrences, routed products, patches and positions."""

import torch
from torch.nn import functional

from opweave.dsl import ops
from table.harness import Table, f16, i32, ints, normal, op, uniform

case = Table()


def recur(step, state, *sequences):
    """Sequences are [..., length, heads, width]."""
    ys = []
    for rows in zip(*(x.unbind(-3) for x in sequences), strict=True):
        state, y = step(state, *rows)
        ys.append(y)
    return torch.stack(ys, -3), state


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def matvec(matrix, vector):
    return (matrix @ vector[..., None])[..., 0]


def selective_scan(x, delta, a, b, c, state=None):
    def step(state, x, delta, b, c):
        state = (delta * a).exp()[..., None, :] * state + outer(delta * x, b)
        return state, matvec(state, c)

    b, c = (t.repeat_interleave(x.shape[-2] // t.shape[-2], -2) for t in (b, c))
    return recur(step, 0 if state is None else state, x, delta[..., None], b, c)


def gated_linear_attention(q, k, v, gate, state=0, scale=1.0):
    def step(state, q, k, v, gate):
        state = gate[..., None] * state + outer(k, v)
        return state, matvec(state.mT, q * scale)

    return recur(step, state, q, k, v, gate)


def rwkv6(r, k, v, decay, bonus, state=0):
    def step(state, r, k, v, decay):
        return decay[..., None] * state + outer(k, v), matvec((state + outer(bonus * k, v)).mT, r)

    return recur(step, state, r, k, v, decay)


def rwkv7(r, k, v, decay, a, b, state):
    def step(state, r, k, v, decay, a, b):
        state = state @ (decay.diag_embed() + outer(a, b)) + outer(v, k)
        return state, matvec(state, r)

    return recur(step, state, r, k, v, decay, a, b)


def causal_conv1d(x, weight, state=None):
    channels, taps = weight.shape
    steps = functional.pad(x, [0, 0, taps - 1, 0]) if state is None else torch.cat([state, x], -2)
    y = functional.conv1d(steps.mT, weight[:, None], groups=channels).mT
    return y, steps[..., x.shape[-2] :, :]


def mamba(heads, width, groups, modes, rates):
    return [
        normal(2, "k", heads, width),
        uniform(0.1, 1, 2, "k", heads),
        uniform(-2, -0.1, heads, rates),
        *[normal(2, "k", groups, modes)] * 2,
        normal(2, heads, width, modes),
    ]


HEADS, GATES, MEMORY = normal(2, "k", 3, 7), uniform(0.3, 0.9, 2, "k", 3, 7), normal(2, 3, 7, 7)
case("selective_scan.mamba1", mamba(6, 1, 1, 7, 7), op("selective_scan"), selective_scan)
case("selective_scan.mamba2", mamba(6, 3, 2, 7, 1), op("selective_scan"), selective_scan)
case(
    "gated_linear_attention.with_state",
    [HEADS, HEADS, HEADS, GATES, MEMORY],
    op("gated_linear_attention", scale=0.3),
    lambda *xs: gated_linear_attention(*xs, scale=0.3),
)
case("rwkv6.with_state", [HEADS, HEADS, HEADS, GATES, normal(3, 7), MEMORY], op("rwkv6"), rwkv6)
case(
    "rwkv7.with_state",
    [HEADS, HEADS, HEADS, GATES, *[normal(2, "k", 3, 7, scale=0.3)] * 2, MEMORY],
    op("rwkv7"),
    rwkv7,
)
case(
    "causal_conv1d.with_state",
    [normal(2, "k", 19), normal(19, 4), normal(2, 3, 19)],
    op("causal_conv1d"),
    causal_conv1d,
)
case(
    "causal_conv1d.shorter_than_taps",
    [normal(2, 5), normal(5, 4)],
    op("causal_conv1d"),
    causal_conv1d,
)

case(
    "routed_matmul.top_two",
    [normal("n", 1, 7), normal(4, 7, 9), ints(0, 4, "n", 2, dtype=i32)],
    op("routed_matmul"),
    lambda x, experts, ids: matvec(experts[ids.long()].mT, x),
)


def im2col(x, kernel_size, rows, **kwargs):
    return functional.unfold(x, kernel_size, **kwargs).mT.unflatten(1, (rows, -1))


GEOMETRY = dict(stride=(2, 3), dilation=(1, 2), padding=(1, 2))
case(
    "im2col.images",
    [normal(2, 3, 5, 11)],
    op("im2col", (2, 3), **GEOMETRY),
    lambda x: im2col(x, (2, 3), 3, **GEOMETRY),
)
case(
    "im2col.signals",
    [normal(2, 3, "n")],
    op("im2col", [3], stride=2, padding=1),
    lambda x: functional.pad(x, [1, 1]).unfold(2, 3, 2).transpose(1, 2).flatten(2),
)


def window_partition(x, size):
    padded = functional.pad(x, [0, 0, 0, -x.shape[2] % size, 0, -x.shape[1] % size])
    return padded.unfold(1, size, size).unfold(2, size, size).movedim(3, -1).flatten(0, 2)


case(
    "window_partition.padded",
    [normal(1, "k", 7, 3)],
    op("window_partition", 3),
    lambda x: window_partition(x, 3),
)
case(
    "window_unpartition.cropped",
    [normal(6, 3, 3, 5)],
    op("window_unpartition", 5, 7),
    lambda w: torch.cat([torch.cat(list(row), 1) for row in w.split(3)])[None, :5, :7],
)


def timestep_embedding(t, width, max_period=10000):
    angles = t[..., None] * max_period ** -(torch.arange(width // 2).double() / (width // 2))
    waves = functional.pad(torch.cat([angles.cos(), angles.sin()], -1), [0, width % 2])
    return waves.to(t.dtype if t.is_floating_point() else torch.float32)


case(
    "timestep_embedding.odd_width",
    [uniform(0, 20, "k")],
    op("timestep_embedding", 19, 100),
    lambda t: timestep_embedding(t, 19, 100),
)
case(
    "timestep_embedding.large_integers",
    [ints(0, 10**6, 2, 3)],
    op("timestep_embedding", 8),
    lambda t: timestep_embedding(t, 8),
)
for variant, table, queries, keys in [
    ("square_f16", normal(9, 7, dtype=f16), 5, 5),
    ("fewer_queries", normal(7, 19), 3, 5),
]:
    case(
        f"relative_positions.{variant}",
        [table],
        op("relative_positions", queries, keys),
        lambda table, keys=keys: table.unfold(0, keys, 1).flip(-1).mT,
    )
case(
    "add_relative_positions.grid",
    [normal(2, 6, 9), normal(2, 6, 3), normal(2, 6, 3)],
    op("add_relative_positions"),
    lambda scores, rows, columns: scores + rows.repeat_interleave(3, -1) + columns.repeat(1, 1, 3),
)
case(
    "alibi_slopes.six_heads",
    [],
    lambda: ops.alibi_slopes(6),
    lambda: 0.5 ** torch.tensor([2, 4, 6, 8, 1, 3]),
)
