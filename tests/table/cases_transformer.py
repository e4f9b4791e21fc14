"""Rotary positions, heads, the masked softmax and the fused backward ops."""

import torch
from effort import LONG
from torch.nn import functional

from table.harness import Table, ints, normal, op

case = Table()
X = normal("n", 19)


def rotated(x, angles, interleaved):
    """By complex multiplication."""
    half = angles.shape[-1]
    head, rest = x[..., : 2 * half], x[..., 2 * half :]
    pairs = head.unflatten(-1, (half, 2)) if interleaved else head.unflatten(-1, (2, half)).mT
    turns = torch.exp(1j * angles)
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns).to(x.dtype)
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), rest], -1)


def rope(x, offset, width, interleaved):
    frequencies = 500.0 ** (-torch.arange(0, width, 2).double() / width)
    return rotated(x, (torch.arange(x.shape[-2]) + offset)[:, None] * frequencies, interleaved)


for variant, interleaved in [("halves", False), ("interleaved", True)]:
    case(
        f"rope.{variant}",
        [normal(2, "n", 9), ints(90_000, 100_000)],
        op("rope", base=500, rotary_dim=6, interleaved=interleaved),
        lambda x, offset, interleaved=interleaved: rope(x, offset, 6, interleaved),
        grad=LONG or interleaved,
    )
case(
    "rotate_pairs.whole",
    [normal(2, 3, 8), normal(3, 4)],
    op("rotate_pairs"),
    lambda x, angles: rotated(x, angles, False),
    grad=LONG,
)
case(
    "split_qkv_heads.grouped",
    [normal(2, "n", 24)],
    op("split_qkv_heads", 4, 2),
    lambda x: [part.unflatten(-1, (-1, 3)).transpose(1, 2) for part in x.split([12, 6, 6], -1)],
    grad=LONG,
)
case(
    "concatenate_heads.symbolic",
    [normal(2, 3, "n", 5)],
    op("concatenate_heads"),
    lambda x: torch.cat(x.unbind(1), -1),
    grad=LONG,
)
case(
    "masked_softmax.causal",
    [normal(2, 5, 7), normal(7)],
    op("masked_softmax", scale=0.3, is_causal=True),
    lambda x, mask: (x * 0.3 + mask + torch.full((5, 7), -torch.inf).triu(3)).softmax(-1),
    grad=LONG,
)
case(
    "scaled_dot_product_attention.grouped_causal",
    [normal(2, 6, 5, 4), normal(2, 2, 7, 4), normal(2, 2, 7, 3)],
    op("scaled_dot_product_attention", is_causal=True, enable_gqa=True),
    lambda *xs: functional.scaled_dot_product_attention(*xs, is_causal=True, enable_gqa=True),
    grad=LONG,
)


def layer_norm(x, gamma):
    """PyTorch's own has a wrong third derivative."""
    return (x - x.mean(-1, True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * gamma


def pulled(function):
    def reference(g, x, *rest):
        return torch.func.vjp(lambda x: function(x, *rest), x)[1](g)

    return reference


for name, rest, reference in [
    ("silu", [], pulled(functional.silu)),
    ("gelu", [], pulled(functional.gelu)),
    ("softmax", [], lambda g, y: torch._softmax_backward_data(g, y, -1, y.dtype)),
    ("rms_norm", [], pulled(lambda x: functional.rms_norm(x, [19], eps=1e-6))),
    ("layer_norm", [normal(19)], pulled(layer_norm)),
]:
    case(f"{name}_backward.symbolic", [X, X, *rest], op(f"{name}_backward"), reference, grad=LONG)
