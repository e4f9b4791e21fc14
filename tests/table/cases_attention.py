"""Attention and RMSNorm."""

import torch
from torch.nn import functional

from opweave.dsl import ops
from table import references
from table.harness import Table, bools, f16, f64, given, normal, op

case = Table()
QKV = [normal(2, 19, 7), normal(2, 21, 7), normal(2, 21, 5)]
NO_KEYS = given([[row % 3 > 0] for row in range(19)], bool)

for variant, inputs, kwargs in [
    ("plain", QKV, {}),
    ("causal", [normal(2, 3, 37, 8)] * 3, dict(is_causal=True)),
    ("causal_fewer_queries", QKV, dict(is_causal=True, scale=0.3)),
    ("one_query", [normal(3, 1, 7), normal(3, 19, 7), normal(3, 19, 7)], dict(is_causal=True)),
    ("boolean_mask", [*QKV, bools(19, 21)], {}),
    ("added_mask", [*QKV, normal(2, 1, 21)], {}),
    ("query_without_keys", [*QKV, NO_KEYS], {}),
    ("shared_keys", [normal(2, 3, 9, 7), normal(2, 1, 19, 7), normal(2, 1, 19, 5)], {}),
    ("f64", [normal(9, 5, dtype=f64)] * 3, {}),
    ("symbolic", [normal("n", 7), normal("k", 7), normal("k", 5)], dict(is_causal=True)),
]:
    case(
        f"attention.{variant}",
        inputs,
        op("attention", **kwargs),
        lambda *xs, kw=kwargs: references.attention(*xs, **kw),
    )
FUTURE = torch.full((19, 21), -torch.inf).triu(3)
case(
    "attention.softcap",
    [*QKV, normal(19, 21)],
    op("attention", is_causal=True, scale=0.5, softcap=1.5),
    lambda q, k, v, mask: ((q @ k.mT / 3).tanh() * 1.5 + mask + FUTURE).softmax(-1) @ v,
)
case(
    "attention.from_primitives",
    QKV,
    lambda q, k, v: ops.softmax(q @ ops.transpose(k, -1, -2) * 0.25) @ v,
    lambda q, k, v: torch.softmax(q @ k.mT * 0.25, -1) @ v,
)

for variant, x, epsilon in [
    ("rank3", normal(3, 5, 19), 1e-6),
    ("large_epsilon", normal(3, 37, scale=0.3), 0.5),
    ("f16", normal(3, 19, dtype=f16), 1e-6),
    ("symbolic", normal("n", "k"), 1e-6),
]:
    case(
        f"rms_norm.{variant}",
        [x, normal(x.shape[-1], dtype=x.dtype)],
        op("rms_norm", epsilon),
        lambda x, weight, e=epsilon: functional.rms_norm(x, weight.shape, weight, e),
    )
