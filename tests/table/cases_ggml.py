"""ggml's operations that are a few ops here, written as in docs/ggml.md."""

import torch
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops, optim
from table.harness import Table, f16, given, i32, inf, ints, mutable, normal, op, uniform

case = Table()
X, WIDE, SQUARE = normal(3, 19), normal(3, 2 * 9, scale=3), normal(2, 5, 9)


def row(name, inputs, build, ref=None, **options):
    """Derivatives are left to the cases of the ops. Without `ref`, `build` is valid PyTorch too."""
    case(f"ggml.{name}", inputs, build, ref or build, grad=False, **options)


def backward(name, x, g, build, ref, *others):
    """The cotangent of `x`, from that of `build(x, *others)`."""
    row(
        name,
        [x, g, *others],
        lambda x, g, *rest: dsl.vjp(lambda x: build(x, *rest), x)[1](g),
        lambda x, g, *rest: torch.autograd.functional.vjp(lambda x: ref(x, *rest), x, g)[1],
    )


row("copy", [X], lambda x: x)
row("cont", [X], lambda x: x.T)
row(
    "add_tiled",
    [normal(4, 6), normal(2, 3)],
    lambda a, b: a + ops.tile(b, [2, 2]),
    lambda a, b: a + b.tile(2, 2),
)
row("scale", [X], lambda x: x * 0.3 + 2)
row("sum", [X], lambda x: ops.sum(x, None), lambda x: x.sum().reshape(1, 1))
row(
    "acc",
    [normal(5, 7), normal(2, 3)],
    lambda a, b: a + ops.pad(b, [1, 2, 3, 1]),
    lambda a, b: a + functional.pad(b, [3, 1, 1, 2]),
)


def set_box(a, b):
    a[1:3, 3:6] = b


row(
    "set",
    [mutable(normal(5, 7)), normal(2, 3)],
    lambda a, b: set_box(a, b) or (),
    lambda a, b: set_box(a, b) or a,
)
row(
    "count_equal",
    [ints(0, 3, 3, 19, dtype=i32)] * 2,
    lambda a, b: ops.sum(ops.cast(a == b, dsl.DType.int64), None),
    lambda a, b: (a == b).sum().reshape(1, 1),
)
row(
    "diag",
    [normal(2, 1, 5)],
    lambda x: ops.band_part(ops.broadcast_to(x, [2, 5, 5]), 0, 0),
    lambda x: x[:, 0].diag_embed(),
)
row("diag_mask_zero", [SQUARE], op("tril", 2), lambda x: x.tril(2))
row(
    "diag_mask_inf",
    [SQUARE],
    lambda x: ops.where(ops.range(0, 9) > ops.range(0, 5)[:, None] + 2, -inf, x),
    lambda x: x + torch.full((5, 9), -inf).triu(3),
)
row(
    "l2_norm",
    [given([[3, 4, 12], [0, 0, 0], [1e-4, 0, 2e-4]])],
    lambda x: x / ops.max(ops.sqrt(ops.sum(x * x)), 1e-3),
    lambda x: functional.normalize(x, dim=-1, eps=1e-3),
)
row(
    "mul_mat",
    [normal(2, 5, 19), normal(6, 3, 19)],
    lambda a, b: ops.flatten(ops.reshape(b, [2, 3, 3, 19]) @ a[:, None].T, 0, 1),
    lambda a, b: b @ a.repeat_interleave(3, 0).mT,
)
row("out_prod", [normal(7, 19), normal(7, 5)], lambda a, b: b.T @ a)
row(
    "conv_transpose_1d",
    [normal(1, 9, 3), normal(4, 5, 3)],
    lambda x, w: ops.conv_transpose(x, w, stride=2),
    lambda x, w: functional.conv_transpose1d(x.mT, w.permute(2, 1, 0), stride=2).mT,
)
row(
    "pool_1d",
    [normal(2, 19, 3)],
    lambda x: (
        ops.max_pool(x, 3, 2, padding=1),
        ops.avg_pool(x, 3, 2, padding=1, count_include_pad=False),
    ),
    lambda x: (
        functional.max_pool1d(x.mT, 3, 2, 1).mT,
        functional.avg_pool1d(x.mT, 3, 2, 1, count_include_pad=False).mT,
    ),
)
row(
    "pad_reflect_1d",
    [X],
    op("reflection_pad", [0, 0, 2, 5]),
    lambda x: functional.pad(x, [2, 5], "reflect"),
)
row("roll", [X], op("roll", (-1, 7), (0, 1)), lambda x: x.roll((-1, 7), (0, 1)))

RESAMPLINGS = [
    dict(size=(9, 11), mode="nearest"),
    dict(size=(9, 4), mode="bilinear"),
    dict(size=(9, 4), mode="bilinear", align_corners=True),
    dict(size=(3, 4), mode="bilinear", antialias=True),
    dict(size=(9, 4), mode="bicubic"),
]
row(
    "upscale",
    [normal(1, 5, 7, 2)],
    lambda x: [ops.interpolate(x, **how) for how in RESAMPLINGS],
    lambda x: [functional.interpolate(x.movedim(3, 1), **how).movedim(1, 3) for how in RESAMPLINGS],
)

row("elu", [WIDE], ops.elu, functional.elu)
row("softplus", [normal(19, scale=12)], ops.softplus, functional.softplus)
row(
    "step",
    [ints(-2, 3, 19, dtype=f16)],
    lambda x: ops.cast(x > 0, x.dtype),
    lambda x: (x > 0).to(x.dtype),
)
row(
    "round",
    [given([-2.5, -1.5, -0.5, -0.4, 0.49999997, 0.5, 1.5, 2.5, 2.6, 8388609, inf])],
    lambda x: ops.where(abs(x - ops.trunc(x)) == 0.5, x + ops.sign(x) / 2, ops.round(x)),
    lambda x: (x.abs() + 0.5).floor().copysign(x),
)
row(
    "xielu",
    [WIDE],
    lambda x: ops.where(x > 0, 0.7 * x * x, 0.9 * (ops.expm1(ops.min(x, -0.1)) - x)) + 0.5 * x,
    lambda x: torch.where(x > 0, 0.7 * x * x, 0.9 * (x.clamp(max=-0.1).expm1() - x)) + 0.5 * x,
)

for name, activation, ref in [
    ("reglu", ops.relu, torch.relu),
    ("swiglu", ops.silu, functional.silu),
    ("geglu", lambda x: ops.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
    ("geglu_erf", ops.gelu, functional.gelu),
    ("geglu_quick", lambda x: ops.gelu(x, "quick"), lambda x: x * (1.702 * x).sigmoid()),
]:

    def forms(f):
        """Halves of one tensor, those swapped, and two tensors."""
        return lambda x, y: (f(x[:, :9]) * x[:, 9:], f(x[:, 9:]) * x[:, :9], f(x) * y)

    row(name, [WIDE, WIDE], forms(activation), forms(ref))


def swiglu_oai(a, b):
    gate = ops.min(a, 3.0)
    return gate * ops.sigmoid(1.702 * gate) * (ops.clamp(b, -3, 3) + 1)


row(
    "swiglu_oai",
    [WIDE, WIDE],
    swiglu_oai,
    lambda a, b: functional.silu(1.702 * a.clamp(max=3)) / 1.702 * (b.clamp(-3, 3) + 1),
)
row(
    "swiglu_clamp",
    [WIDE, WIDE],
    lambda a, b: ops.silu(ops.min(a, 3.0)) * ops.clamp(b, -3, 3),
    lambda a, b: functional.silu(a.clamp(max=3)) * b.clamp(-3, 3),
)

SLOPES = 0.5 ** torch.tensor([2, 4, 6, 8, 1, 3])[:, None, None]


def with_sinks(scores, sinks):
    """A softmax with one more score in each head, whose weight is dropped."""
    sinks = sinks[:, None, None].expand(*scores.shape[:2], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def soft_max(x, mask, sinks):
    scores = x * 0.3 + mask * ops.alibi_slopes(6)[:, None, None]
    last = ops.broadcast_to(sinks[:, None, None], [6, 3, 1])
    return ops.softmax(ops.concat([scores, last], -1))[..., :-1]


row(
    "soft_max",
    [normal(6, 3, 19), X, normal(6)],
    soft_max,
    lambda x, mask, sinks: with_sinks(x * 0.3 + mask * SLOPES, sinks),
)


def flash_attn(q, k, v, mask, sinks):
    """A sink is one more key, of zeros, whose score comes from the mask."""
    last = ops.broadcast_to(sinks[:, None, None], [6, 9, 1])
    mask = ops.concat([ops.cast(mask, q.dtype) * ops.alibi_slopes(6)[:, None, None], last], -1)
    q, mask = (ops.reshape(x, [2, 3, *x.shape[1:]]) for x in (q, mask))
    k, v = (ops.pad(x, [0, 0, 0, 1, 0, 0])[:, None] for x in (k, v))
    y = ops.attention(q, k, v, mask, scale=0.5, softcap=2.0)
    return ops.transpose(ops.flatten(y, 0, 1), 0, 1)


def plain_attention(q, k, v, mask, sinks):
    k, v = (x.repeat_interleave(3, 0) for x in (k, v))
    return (with_sinks((q @ k.mT / 4).tanh() * 2 + mask * SLOPES, sinks) @ v).transpose(0, 1)


row(
    "flash_attn_ext",
    [normal(6, 9, 8), normal(2, 11, 8), normal(2, 11, 4), normal(9, 11, dtype=f16), normal(6)],
    flash_attn,
    plain_attention,
)
row(
    "flash_attn_back",
    [normal(2, 9, 7)] * 4,
    lambda g, *qkv: dsl.vjp(lambda *xs: ops.attention(*xs, is_causal=True), *qkv)[1](g),
    lambda g, *qkv: torch.autograd.functional.vjp(
        lambda *xs: functional.scaled_dot_product_attention(*xs, is_causal=True), qkv, g
    )[1],
)


def soft_cross_entropy(logits, labels):
    return -ops.mean(ops.sum(labels * ops.logsoftmax(logits)), None)


def torch_cross_entropy(logits, labels):
    return functional.cross_entropy(logits, labels).reshape(1, 1)


LABELS = given([[0.25, 0, 0.75, 0], [0, 0, 0, 1], [0.125, 0.375, 0.25, 0.25]])
row("cross_entropy_loss", [normal(3, 4), LABELS], soft_cross_entropy, torch_cross_entropy)
backward(
    "cross_entropy_loss_back",
    normal(3, 4),
    normal(1, 1),
    soft_cross_entropy,
    torch_cross_entropy,
    LABELS,
)
backward("silu_back", X, X, ops.silu, functional.silu)
backward("soft_max_back", X, X, lambda x: ops.softmax(x * 0.3), lambda x: (x * 0.3).softmax(-1))
backward(
    "repeat_back", normal(2, 3), normal(4, 9), lambda x: ops.tile(x, [2, 3]), lambda x: x.tile(2, 3)
)
backward(
    "rms_norm_back",
    X,
    X,
    lambda x: ops.rms_norm(x, ops.ones([19]), 0.1),
    lambda x: functional.rms_norm(x, [19], eps=0.1),
)
backward(
    "get_rows_back",
    normal(4, 7),
    normal(9, 7),
    lambda x, rows: x[rows],
    lambda x, rows: x[rows],
    ints(0, 4, 9, dtype=i32),
)
backward(
    "im2col_back",
    normal(2, 3, 5, 7),
    normal(2, 3, 4, 27),
    lambda x: ops.im2col(x, (3, 3), stride=2, padding=1),
    lambda x: functional.unfold(x, 3, stride=2, padding=1).mT.unflatten(1, (3, 4)),
)
for name, pool, ref in [
    ("max", ops.max_pool2d, functional.max_pool2d),
    ("avg", ops.avg_pool2d, functional.avg_pool2d),
]:
    backward(
        f"pool_2d_back_{name}",
        normal(1, 5, 7, 3),
        normal(1, 3, 4, 3),
        lambda x, pool=pool: pool(x, (3, 3), 2, padding=1),
        lambda x, ref=ref: ref(x.movedim(-1, 1), 3, 2, 1).movedim(1, -1),
    )

ADAMW = dict(lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)


def third_step(param, grad, mean, square):
    state = {"step": ops.constant(2), "exp_avg": mean, "exp_avg_sq": square}
    param, state = optim.AdamW(**ADAMW).update(param, grad, state)
    return param, state["exp_avg"], state["exp_avg_sq"]


def torch_third_step(param, grad, mean, square):
    param.grad, optimizer = grad, torch.optim.AdamW([param], **ADAMW)
    optimizer.state[param] = {"step": torch.tensor(2.0), "exp_avg": mean, "exp_avg_sq": square}
    optimizer.step()
    return param, mean, square


row("opt_step_adamw", [X, X, X, uniform(0, 2, 3, 19)], third_step, torch_third_step)
