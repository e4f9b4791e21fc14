"""Ops that the compiler defines in terms of others, each as a statement with its reference."""

import numpy as np
import torch
from torch.nn import functional

from fuzz.program import COMPLEX, FLOATS, INEXACT, NUMBERS
from fuzz.reference import COMPUTED, EXACT
from fuzz.rounding import computed, require
from fuzz.statements import MATRICES, WITH_AXES

ANALYTIC = "asin asinh atan cosh sinh tan exp2 log2 log10 reciprocal square".split()
FUNCTIONS = [*ANALYTIC, "frac", "erfinv", "i0"]
ACTIVATIONS = "elu selu leaky_relu logsigmoid mish softplus softsign hardtanh relu6".split()


def _rope(x, offset):
    half = x.shape[-1] // 2
    rates = 10000.0 ** (-torch.arange(half, dtype=x.dtype) / half)
    angles = (torch.arange(x.shape[-2])[:, None] + offset) * rates
    a, b, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _causal_conv1d(x, weight):
    padded = functional.pad(x, [0, 0, weight.shape[1] - 1, 0])
    return (padded.unfold(-2, weight.shape[1], 1) * weight).sum(-1)


def _linear_attention(q, k, v, gate):
    state, ys = 0, []
    for step in zip(*(x.unbind(-3) for x in (q, k, v, gate)), strict=True):
        state = step[3][..., None] * state + step[1][..., None] * step[2][..., None, :]
        ys.append((step[0][..., None] * state).sum(-2))
    return torch.stack(ys, -3)


def _group_norm(x, groups, epsilon):
    parts = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    centered = parts - parts.mean((1, 3), True)
    return (centered * torch.rsqrt((centered**2).mean((1, 3), True) + epsilon)).reshape(x.shape)


def _softmax_backward(g, y, axis):
    return y * (g - (g * y).sum(axis, True))


def _padding(mode):
    return lambda x, paddings: np.pad(x, np.reshape(paddings, (-1, 2)), mode)


def _first_result(op):
    return lambda *args: [op(*args)]


COMPUTED |= {name: computed(getattr(torch, name)) for name in FUNCTIONS}
COMPUTED |= {name: computed(getattr(functional, name), finite=True) for name in ACTIVATIONS}
COMPUTED |= {
    "hypot": computed(torch.hypot, operands=2),
    "lerp": computed(torch.lerp, finite=True),
    "prod": computed(lambda x, axis: x.prod(axis, True), lambda x, i: x.prod(i, keepdims=True)),
    "cumprod": computed(torch.cumprod, np.cumprod),
    "linear": computed(functional.linear),
    "rope": computed(_rope, errs="largest", finite=True),
    "group_norm": computed(_group_norm, finite=True),
    "softmax_backward": computed(_softmax_backward, finite=True),
    "causal_conv1d": _first_result(computed(_causal_conv1d, finite=True)),
    "gated_linear_attention": _first_result(computed(_linear_attention, finite=True)),
    "routed_matmul": computed(lambda x, experts, ids: (x[:, None] @ experts[ids])[:, 0]),
}
EXACT |= {
    "flip": np.flip,
    "roll": np.roll,
    "tril": np.tril,
    "triu": np.triu,
    "any": lambda x, axis: np.any(x != 0, axis, keepdims=True),
    "all": lambda x, axis: np.all(x != 0, axis, keepdims=True),
    "reflection_pad": _padding("reflect"),
    "replication_pad": _padding("edge"),
    "circular_pad": _padding("wrap"),
}


def function(w):
    x = w.pick(INEXACT)
    if x.dtype in COMPLEX:
        return w.let(f"ops.{w.choose(ANALYTIC)}({x})")
    if w.chance(0.25):
        y = w.partner(x)
        return w.let(f"ops.{w.choose([f'hypot({x}, {y})', f'lerp({x}, {y}, 0.25)'])}")
    return w.let(f"ops.{w.choose(FUNCTIONS + ACTIVATIONS)}({x})")


def move(w):
    x = w.pick(ranks=WITH_AXES)
    axis = w.axis(x)
    paddings = [w.integer(0, 1) for _ in range(2 * x.rank)]
    calls = [f"flip({x}, {axis})", f"roll({x}, {w.choose([1, -3, 20])}, {axis})"]
    calls += [f"{name}({x}, {w.integer(-2, 2)})" for name in ("tril", "triu") if x.rank > 1]
    if all(np.min(n) > 1 for n in x.shape):
        calls += [f"{x}_pad({{}}, {paddings})" for x in ("reflection", "replication", "circular")]
    w.let(f"ops.{w.choose(calls).format(x)}")


def _is_moderate(x):
    return (x == 0) | ((1e-4 < np.abs(x)) & (np.abs(x) < 1e4))


def reduce(w):
    x, name = w.pick(NUMBERS, WITH_AXES), w.choose(["prod", "cumprod", "any", "all"])
    axis = w.axis(x)
    # In a long product, the order decides what overflows or underflows on the way.
    if "prod" in name and x.dtype in INEXACT:
        require(np.max(x.shape[axis]) < 9 and w.holds(x, _is_moderate))
    w.let(f"ops.{name}({x}, {axis})")


def layer(w):
    x = w.pick(FLOATS, MATRICES)
    width, same = x.static(-1), w.like(x.dtype, x.shape)
    require(width)
    match w.integer(0, 6):
        case 0:
            w.let(f"ops.linear({x}, {w.like(x.dtype, [7, width])}, {w.like(x.dtype, [7])})")
        case 1 if width % 2 == 0:
            w.let(f"ops.rope({x}, {w.choose([0, 5])})")
        case 2:
            w.let(f"ops.group_norm({x}, {w.choose([1, width])}, epsilon=0.01)")
        case 3:
            w.let(f"ops.causal_conv1d({x}, {w.like(x.dtype, [width, w.integer(1, 4)])})[0]")
        case 4 if x.rank > 2:
            gate = f"ops.sigmoid({x})"
            w.let(f"ops.gated_linear_attention({x}, {same}, {x}, {gate})[0]")
        case 5 if x.rank == 2:
            experts = w.like(x.dtype, [3, width, 5])
            w.let(f"ops.routed_matmul({x}, {experts}, {w.indices(3, x.shape[:1])})")
        case _:
            w.let(f"ops.softmax_backward({x}, {same}, {w.axis(x)})")
