"""The variants of RoPE, on ggml's layout of [tokens, heads, width]."""

import math

import torch

from opweave import dsl
from opweave.dsl import ops
from table.harness import Table, i32, ints, normal, uniform

case = Table()
X, POSITIONS, GRID = normal(5, 3, 24), ints(0, 30, 5, dtype=i32), ints(0, 30, 5, 4, dtype=i32)


def turned(x, angles, interleaved=False, magnitude=1.0):
    """As complex numbers, with angles of [tokens, pairs]."""
    count = angles.shape[-1]
    head, rest = x[..., : 2 * count].double(), x[..., 2 * count :]
    pairs = head.unflatten(-1, (count, 2)) if interleaved else head.unflatten(-1, (2, count)).mT
    z = torch.view_as_complex(pairs.contiguous()) * magnitude * (1j * angles[:, None]).exp()
    head = torch.view_as_real(z)
    return torch.cat([(head if interleaved else head.mT).flatten(-2).to(x.dtype), rest], -1)


def plain(width, base=10000):
    return base ** -(torch.arange(0, width, 2).double() / width)


def row(id, inputs, build, ref):
    case(id, inputs, build, ref, grad=False)


for variant, interleaved in [("normal", True), ("neox", False)]:
    row(
        f"ggml.rope_{variant}",
        [X, POSITIONS],
        lambda x, p, i=interleaved: ops.rope(x, rotary_dim=16, interleaved=i, positions=p[:, None]),
        lambda x, p, i=interleaved: turned(x, p[:, None] * plain(16), i),
    )
row(
    "ggml.rope_back",
    [X, X, POSITIONS],
    lambda x, g, p: dsl.vjp(lambda x: ops.rope(x, rotary_dim=16, positions=p[:, None]), x)[1](g),
    lambda x, g, p: turned(g, -p[:, None] * plain(16)),
)


def angles_at(positions, frequencies):
    return ops.cast(positions, frequencies.dtype)[:, None, None] * frequencies


row(
    "rope_frequencies.scaled_with_factors",
    [X, POSITIONS, uniform(1, 8, 12)],
    lambda x, p, f: ops.rotate_pairs(x, angles_at(p, ops.rope_frequencies(24, 500, 4) / f), True),
    lambda x, p, f: turned(x, p[:, None] * plain(24, 500) / 4 / f, True),
)

# In a context of 2048, pair 3 turns 32.6 times and pair 8 turns 0.7 times.
RAMP = 0.8 * torch.tensor([5, 5, 5, 5, 4, 3, 2, 1, 0, 0, 0, 0]).double() / 5
YARN = 1 + 0.1 * math.log(4)


def yarn(x, positions):
    frequencies = ops.rope_frequencies(24, factor=4, original_context=2048, extrapolation=0.8)
    return ops.rotate_pairs(x, angles_at(positions, frequencies)) * YARN


row(
    "rope_frequencies.yarn",
    [X, POSITIONS],
    yarn,
    lambda x, p: turned(x, p[:, None] * plain(24).lerp(plain(24) / 4, 1 - RAMP), magnitude=YARN),
)

for layout, sections, base, position, frequency in [
    ("consecutive", [2, 3, 1, 2], 100, "001112330011", range(12)),
    ("interleaved", [5, 2, 3, 2], 100, "012012032033", range(12)),
    ("restarting", [6, 6, 6, 6], 100**2, "000000111111", [*range(6)] * 2),
]:
    row(
        f"sectioned_angles.{layout}",
        [X, GRID],
        lambda x, p, base=base, rest=(sections, layout): ops.rotate_pairs(
            x, ops.sectioned_angles(p[:, None], ops.rope_frequencies(24, base), *rest)
        ),
        lambda x, p, base=base, position=position, frequency=frequency: turned(
            x, p[:, [*map(int, position)]] * plain(24, base)[list(frequency)]
        ),
    )
case(
    "sectioned_angles.three_float_positions",
    [normal("n", 3), normal(7)],
    lambda p, f: ops.sectioned_angles(p, f, [3, 1, 1], "interleaved"),
    lambda p, f: p.double()[:, [0, 1, 2, 0, 0, 0, 1]] * f,
)
