"""The cases of sweep.py: everyday ops and small fusions, each beside PyTorch's.

An input is written as "f32[n=64, 128]", and "i64[4096]<50" holds integers below 50.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

from opweave import dsl
from opweave.dsl import DType, ops

WEIGHT = np.random.default_rng(1).standard_normal((2048, 2048), np.float32)


class Case(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable
    inputs: str  # Separated by semicolons.
    compare: bool = True


def our_vjp(f, count):
    """The gradients of the first `count` arguments of `f`. The last argument is the cotangent."""
    return lambda *a: dsl.vjp(lambda *p: f(*p, *a[count:-1]), *a[:count])[1](a[-1])


def their_vjp(f, count):
    def run(*a):
        primals = [x.detach().requires_grad_() for x in a[:count]]
        return torch.autograd.grad(f(*primals, *a[count:-1]), primals, a[-1])

    return run


def with_gradient(name, ours, theirs, inputs, result, count=1):
    """A case and its gradient's. PyTorch's time for the gradient includes its forward pass."""
    backward = our_vjp(ours, count), their_vjp(theirs, count), f"{inputs}; {result}"
    return Case(name, ours, theirs, inputs), Case(f"{name} grad", *backward)


def channels_last(f, **options):
    """PyTorch's `f` on opweave's layouts: channels-last images, and [*window, in, out] filters."""

    def run(x, *filters):
        filters = [w.permute(-1, -2, *range(w.ndim - 2)) for w in filters]
        return f(x.movedim(-1, 1), *filters, **options).movedim(1, -1)

    return run


def permute(name, order, inputs):
    return Case(name, lambda x: x.permute(order), lambda x: x.permute(order).contiguous(), inputs)


def same(name, f, inputs):
    return Case(name, f, f, inputs)


def reduction(name, axis, inputs):
    theirs = getattr(torch, {"max": "amax"}.get(name, name))
    return Case(
        f"{name} axis {axis} of {inputs}",
        lambda x: getattr(ops, name)(x, axis=axis),
        lambda x: theirs(x, axis, keepdim=True),
        inputs,
    )


def conv(name, inputs, result, stride=1, pad=0, groups=1):
    return with_gradient(
        name,
        lambda x, w: ops.conv2d(x, w, (stride,) * 2, padding=(pad,) * 4, groups=groups),
        channels_last(F.conv2d, stride=stride, padding=pad, groups=groups),
        inputs, result, 2,
    )  # fmt: skip


def conv_by_fcrs(name, inputs, result, stride=1, pad=0, groups=1):
    return with_gradient(
        name,
        lambda x, w: ops.conv2d(
            x,
            w,
            (stride,) * 2,
            padding=(pad,) * 4,
            groups=groups,
            filter_layout=ops.FilterLayout.FCRS,
        ),
        lambda x, w: F.conv2d(
            x.movedim(-1, 1), w, stride=stride, padding=pad, groups=groups
        ).movedim(1, -1),
        inputs,
        result,
        2,
    )


CASES = [
    permute("transpose f32", [1, 0], "f32[n=2048, m=2048]"),
    permute("transpose u8", [1, 0], "u8[n=2048, m=2048]"),
    permute("permute NCHW to NHWC", [0, 2, 3, 1], "f32[n=8, 64, h=56, w=56]"),
    permute("permute NHWC to NCHW, 3 channels", [0, 3, 1, 2], "f32[n=8, h=224, w=224, 3]"),
    permute("permute heads", [0, 2, 1, 3], "f32[b=8, t=256, 12, 64]"),
    Case("sort rows", ops.sort, torch.sort, "f32[n=256, m=1024]"),
    Case("argsort f32", ops.argsort, lambda x: x.argsort(stable=True), "f32[n=500000]"),
    Case(
        "top_k 50 of a vocabulary",
        lambda x: ops.top_k(x, 50),
        lambda x: x.topk(50),
        "f32[1, n=128000]",
    ),
    Case(
        "top_k 2 of 64 experts", lambda x: ops.top_k(x, 2), lambda x: x.topk(2), "f32[n=4096, 64]"
    ),
    Case("cumsum rows", ops.cumsum, lambda x: x.cumsum(-1), "f32[n=1024, m=2048]"),
    Case("cumsum vector", ops.cumsum, lambda x: x.cumsum(-1), "i64[n=2000000]"),
    *with_gradient(
        "cumprod", ops.cumprod, lambda x: x.cumprod(-1), "f32[n=65536, 16]", "f32[n=65536, 16]"
    ),
    *with_gradient(
        "embedding",
        lambda w, i: ops.embedding(i, w),
        lambda w, i: F.embedding(i, w),
        "f32[v=16000, 256]; i64[n=8192]<16000",
        "f32[n=8192, 256]",
    ),
    *with_gradient(
        "take_along_axis",
        ops.take_along_axis,
        lambda x, i: x.gather(-1, i),
        "f32[n=1024, m=1024]; i64[n=1024, k=1024]<1024",
        "f32[n=1024, k=1024]",
    ),
    Case(
        "scatter_add histogram",
        lambda x, u, i: ops.scatter_add(x, u, i),
        lambda x, u, i: x.scatter_add(0, i, u),
        "f32[m=1000]; f32[n=1000000]; i64[n=1000000]<1000",
    ),
    Case(
        "scatter_add rows",
        lambda x, u, i: ops.scatter_add(x, u, ops.broadcast_to(i, u.shape), 0),
        lambda x, u, i: x.index_add(0, i[:, 0], u),
        "f32[m=5000, 64]; f32[n=50000, 64]; i64[n=50000, 1]<5000",
    ),
    Case(
        "scatter_reduce max",
        lambda x, u, i: ops.scatter_reduce(x, u, i, "amax"),
        lambda x, u, i: x.scatter_reduce(0, i, u, "amax"),
        "f32[m=1000]; f32[n=500000]; i64[n=500000]<1000",
    ),
    same("boolean mask", lambda x: x[x > 0], "f32[n=1000000]"),
    *conv(
        "conv depthwise 3x3",
        "f32[n=4, h=56, w=56, 128]; f32[3, 3, 1, 128]",
        "f32[n=4, h=56, w=56, 128]",
        pad=1,
        groups=128,
    ),
    *conv(
        "conv 32 groups",
        "f32[n=4, 28, 28, 128]; f32[3, 3, 4, 128]",
        "f32[n=4, 28, 28, 128]",
        pad=1,
        groups=32,
    ),
    *conv(
        "conv 1x1", "f32[n=4, h=28, w=28, 256]; f32[1, 1, 256, 128]", "f32[n=4, h=28, w=28, 128]"
    ),
    *conv(
        "conv 3x3", "f32[n=4, h=28, w=28, 64]; f32[3, 3, 64, 64]", "f32[n=4, h=28, w=28, 64]", pad=1
    ),
    *conv(
        "conv 3x3 stride 2",
        "f32[n=4, 56, 56, 64]; f32[3, 3, 64, 128]",
        "f32[n=4, 28, 28, 128]",
        2,
        1,
    ),
    *conv(
        "conv 7x7 stem", "f32[n=2, 224, 224, 3]; f32[7, 7, 3, 64]", "f32[n=2, 112, 112, 64]", 2, 3
    ),
    *with_gradient(
        "conv transposed 4x4 stride 2",
        lambda x, w: ops.conv2d_transpose(x, w, (2, 2), padding=(1,) * 4),
        channels_last(F.conv_transpose2d, stride=2, padding=1),
        "f32[n=4, 32, 32, 64]; f32[4, 4, 32, 64]",
        "f32[n=4, 64, 64, 32]",
        2,
    ),
    *with_gradient(
        "conv 1-D",
        lambda x, w: ops.conv1d(x, w, padding=(2, 2)),
        channels_last(F.conv1d, padding=2),
        "f32[n=4, t=1024, 64]; f32[5, 64, 64]",
        "f32[n=4, t=1024, 64]",
        2,
    ),
    *with_gradient(
        "max_pool 3x3 stride 2",
        lambda x: ops.max_pool(x, (3, 3), 2, padding=1),
        channels_last(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        "f32[n=4, 112, 112, 64]",
        "f32[n=4, 56, 56, 64]",
    ),
    *with_gradient(
        "avg_pool 2x2",
        lambda x: ops.avg_pool(x, (2, 2)),
        channels_last(F.avg_pool2d, kernel_size=2),
        "f32[n=4, 112, 112, 64]",
        "f32[n=4, 56, 56, 64]",
    ),
    *with_gradient(
        "adaptive_avg_pool",
        lambda x: ops.adaptive_avg_pool2d(x, (7, 7)),
        channels_last(F.adaptive_avg_pool2d, output_size=7),
        "f32[n=4, h=30, w=30, 256]",
        "f32[n=4, 7, 7, 256]",
    ),
    same(
        "matmul batched 4x4", lambda a, b: a @ b, "f32[b=65536, n=4, n=4]; f32[b=65536, n=4, n=4]"
    ),
    same(
        "matmul batched 16x16",
        lambda a, b: a @ b,
        "f32[b=4096, n=16, n=16]; f32[b=4096, n=16, n=16]",
    ),
    same(
        "matmul batched matrix-vector",
        lambda a, b: a @ b,
        "f32[b=1024, n=64, n=64]; f32[b=1024, n=64, 1]",
    ),
    same("matmul tall, 3 wide", lambda a, b: a @ b, "f32[n=500000, k=3]; f32[k=3, m=3]"),
    same("matmul tall, 16 wide", lambda a, b: a @ b, "f32[n=65536, k=64]; f32[k=64, m=16]"),
    same("matmul a @ b.T", lambda a, b: a @ b.T, "f32[n=512, k=1024]; f32[m=1024, k=1024]"),
    same("matmul a.T @ b", lambda a, b: a.T @ b, "f32[k=1024, n=512]; f32[k=1024, m=1024]"),
    same("matmul 1 row @ b", lambda a, b: a @ b, "f32[n=1, 2048]; f32[2048, 2048]"),
    same("matmul 4 rows @ b.T", lambda a, b: a @ b.T, "f32[n=4, 2048]; f32[2048, 2048]"),
    same("matmul 8 rows @ b", lambda a, b: a @ b, "f32[n=8, 2048]; f32[2048, 2048]"),
    same("matmul dot", lambda a, b: a @ b, "f32[n=4000000]; f32[n=4000000]"),
    *(
        same(f"matmul {t}", lambda a, b: a @ b, f"{t}[n=384, n=384]; {t}[n=384, n=384]")
        for t in ("f64", "f16", "bf16", "i32")
    ),
    Case(
        "matmul i8 to i32",
        lambda a, b: a.cast(DType.int32) @ b.cast(DType.int32),
        torch._int_mm,
        "i8[n=384, n=384]; i8[n=384, n=384]",
    ),
    reduction("sum", 1, "f32[a=64, b=256, c=256]"),
    reduction("sum", 1, "f32[a=1024, b=1024, c=3]"),
    reduction("sum", -1, "f32[a=1000000, b=3]"),
    reduction("sum", (0, 2), "f32[a=32, b=64, c=1024]"),
    reduction("max", 1, "f32[a=64, b=256, c=256]"),
    reduction("argmax", 1, "f32[a=64, b=256, c=256]"),
    reduction("argmax", -1, "f32[a=16, b=128000]"),
    reduction("var", 0, "f32[a=16384, b=128]"),
    Case(
        "softmax middle axis",
        lambda x: ops.softmax(x, 1),
        lambda x: x.softmax(1),
        "f32[n=4, c=21, m=16384]",
    ),
    Case("softmax of 10", ops.softmax, lambda x: x.softmax(-1), "f32[n=100000, c=10]"),
    *with_gradient(
        "cross_entropy",
        ops.cross_entropy,
        F.cross_entropy,
        "f32[n=256, c=16000]; i64[n=256]<16000",
        "f32[]",
    ),
    *with_gradient(
        "batch_norm",
        ops.batch_norm,
        channels_last(lambda x: F.batch_norm(x, None, None, training=True)),
        "f32[n=8, 56, 56, 64]",
        "f32[n=8, 56, 56, 64]",
    ),
    *with_gradient(
        "group_norm",
        lambda x: ops.group_norm(x, 32),
        channels_last(F.group_norm, num_groups=32),
        "f32[n=2, 64, 64, 128]",
        "f32[n=2, 64, 64, 128]",
    ),
    Case(
        "concat 2, last axis",
        lambda *x: ops.concat(x, -1),
        lambda *x: torch.cat(x, -1),
        "f32[n=2048, a=500]; f32[n=2048, b=300]",
    ),
    Case(
        "concat 16, last axis",
        lambda *x: ops.concat(x, -1),
        lambda *x: torch.cat(x, -1),
        ";".join(["f32[n=2048, a=32]"] * 16),
    ),
    Case(
        "concat 64, first axis",
        lambda *x: ops.concat(x),
        lambda *x: torch.cat(x),
        ";".join(["f32[n=64, 256]"] * 64),
    ),
    Case(
        "concat 64 vectors",
        lambda *x: ops.concat(x),
        lambda *x: torch.cat(x),
        ";".join(["f32[n=16384]"] * 64),
    ),
    Case(
        "pad",
        lambda x: ops.pad(x, [0, 0, 1, 1, 1, 1]),
        lambda x: F.pad(x, [1] * 4),
        "f32[n=256, h=56, w=56]",
    ),
    Case("flip", ops.flip, lambda x: x.flip(-1), "f32[n=1024, m=1024]"),
    Case("tile", lambda x: ops.tile(x, [2, 4]), lambda x: x.repeat(2, 4), "f32[n=512, m=300]"),
    Case(
        "flatten of a transpose",
        lambda x: ops.flatten(x.T) + 1,
        lambda x: x.T.flatten() + 1,
        "f32[n=1000, m=1000]",
    ),
    Case(
        "random_uniform",
        lambda x: ops.random_uniform(1, x.shape),
        torch.rand_like,
        "f32[n=1000000]",
        False,
    ),
    Case(
        "random_normal",
        lambda x: ops.random_normal(1, x.shape),
        torch.randn_like,
        "f32[n=1000000]",
        False,
    ),
    Case(
        "dropout",
        lambda x: ops.dropout(x, 1, 0.1),
        lambda x: F.dropout(x, 0.1),
        "f32[n=1000000]",
        False,
    ),
    Case(
        "rfft 1024", ops.rfft, lambda x: torch.view_as_real(torch.fft.rfft(x)), "f32[n=256, 1024]"
    ),
    Case("sin", ops.sin, torch.sin, "f32[n=1000000]"),
    Case("exp f64", ops.exp, torch.exp, "f64[n=1000000]"),
    same("pow", lambda x, y: abs(x) ** y, "f32[n=1000000]; f32[n=1000000]"),
    same("remainder f32", lambda x, y: x % y, "f32[n=1000000]; f32[n=1000000]"),
    same(
        "floor_divide i64", lambda x, y: x // (y + 1), "i64[n=1000000]<100000; i64[n=1000000]<100"
    ),
    *with_gradient(
        "attention",
        ops.attention,
        F.scaled_dot_product_attention,
        ";".join(["f32[b=2, 8, t=256, 64]"] * 3),
        "f32[b=2, 8, t=256, 64]",
        3,
    ),
    Case(
        "attention, one query",
        ops.attention,
        F.scaled_dot_product_attention,
        "f32[1, 16, q=1, 64]; f32[1, 16, t=2048, 64]; f32[1, 16, t=2048, 64]",
    ),
    Case(
        "captured weight, 1 row",
        lambda x: x @ WEIGHT,
        lambda x: x @ torch.from_numpy(WEIGHT),
        "f32[n=1, 2048]",
    ),
    Case(
        "layer_norm, width symbolic",
        lambda x, g: ops.layer_norm(x, g, g, 1e-5),
        lambda x, g: F.layer_norm(x, g.shape, g, g),
        "f32[n=2048, c=768]; f32[c=768]",
    ),
    same("normalise RGB", lambda x, m: (x - m) * m, "f32[n=2, 224, 224, 3]; f32[3]"),
    *conv_by_fcrs(
        "conv depthwise FCRS",
        "f32[n=4, 56, 56, 128]; f32[128, 1, 3, 3]",
        "f32[n=4, 56, 56, 128]",
        pad=1,
        groups=128,
    ),
    *conv_by_fcrs(
        "conv 3x3 FCRS", "f32[n=4, 28, 28, 64]; f32[64, 64, 3, 3]", "f32[n=4, 28, 28, 64]", pad=1
    ),
    *conv(
        "conv depthwise 7x7",
        "f32[n=4, 28, 28, 96]; f32[7, 7, 1, 96]",
        "f32[n=4, 28, 28, 96]",
        pad=3,
        groups=96,
    ),
    *conv(
        "conv depthwise stride 2",
        "f32[n=4, 56, 56, 96]; f32[3, 3, 1, 96]",
        "f32[n=4, 28, 28, 96]",
        2,
        1,
        groups=96,
    ),
    *conv(
        "conv patch 16", "f32[n=2, 224, 224, 3]; f32[16, 16, 3, 192]", "f32[n=2, 14, 14, 192]", 16
    ),
    *conv(
        "conv to 3 channels",
        "f32[n=2, h=64, w=64, 64]; f32[3, 3, 64, 3]",
        "f32[n=2, h=64, w=64, 3]",
        pad=1,
    ),
    *with_gradient(
        "max_pool 2x2",
        lambda x: ops.max_pool(x, (2, 2)),
        channels_last(F.max_pool2d, kernel_size=2),
        "f32[n=4, 112, 112, 64]",
        "f32[n=4, 56, 56, 64]",
    ),
    *with_gradient(
        "avg_pool 3x3",
        lambda x: ops.avg_pool(x, (3, 3), 1, padding=1),
        channels_last(F.avg_pool2d, kernel_size=3, stride=1, padding=1),
        "f32[n=4, h=56, w=56, 64]",
        "f32[n=4, h=56, w=56, 64]",
    ),
    Case(
        "upsample bilinear",
        lambda x: ops.interpolate(x, scale_factor=2, mode="bilinear"),
        channels_last(F.interpolate, scale_factor=2, mode="bilinear"),
        "f32[n=4, 56, 56, 64]",
    ),
    Case(
        "upsample nearest",
        lambda x: ops.interpolate(x, scale_factor=2, mode="nearest"),
        channels_last(F.interpolate, scale_factor=2, mode="nearest"),
        "f32[n=4, 56, 56, 64]",
    ),
    Case("argsort i32", ops.argsort, lambda x: x.argsort(stable=True), "i32[n=500000]<1000000"),
    Case("argsort i64", ops.argsort, lambda x: x.argsort(stable=True), "i64[n=500000]<1000"),
    Case("sort short rows", ops.sort, torch.sort, "f32[n=50000, m=8]"),
    Case("sort axis 0", lambda x: ops.sort(x, 0), lambda x: x.sort(0), "f32[n=512, m=256]"),
    Case("top_k 5 of 1000", lambda x: ops.top_k(x, 5), lambda x: x.topk(5), "f32[n=256, m=1000]"),
    Case("top_k 1000", lambda x: ops.top_k(x, 1000), lambda x: x.topk(1000), "f32[n=4, m=100000]"),
    Case(
        "prod rows",
        lambda x: ops.prod(x * 0.01 + 1),
        lambda x: (x * 0.01 + 1).prod(-1, keepdim=True),
        "f32[n=1024, m=1024]",
    ),
    reduction("prod", -1, "f32[a=65536, b=16]"),
    reduction("prod", 0, "f32[a=16, b=65536]"),
    Case("cumsum axis 0", lambda x: ops.cumsum(x, 0), lambda x: x.cumsum(0), "f32[n=1024, m=1024]"),
    Case("cumsum f32 vector", ops.cumsum, lambda x: x.cumsum(-1), "f32[n=1000000]"),
    Case("roll", lambda x: ops.roll(x, 5, 1), lambda x: x.roll(5, 1), "f32[n=1024, m=1024]"),
    Case(
        "roll 2 axes",
        lambda x: ops.roll(x, (3, 3), (1, 2)),
        lambda x: x.roll((3, 3), (1, 2)),
        "f32[n=4, h=56, w=56, 96]",
    ),
    Case("flip first", lambda x: ops.flip(x, 0), lambda x: x.flip(0), "f32[n=1024, m=1024]"),
    Case("flip image", lambda x: ops.flip(x, 2), lambda x: x.flip(2), "f32[n=8, 224, 224, 3]"),
    Case(
        "reflect pad",
        lambda x: ops.reflection_pad(x, [0, 0, 2, 2, 2, 2]),
        lambda x: F.pad(x, [2] * 4, "reflect"),
        "f32[n=256, h=56, w=56]",
    ),
    Case(
        "replicate pad",
        lambda x: ops.replication_pad(x, [0, 0, 2, 2, 2, 2]),
        lambda x: F.pad(x, [2] * 4, "replicate"),
        "f32[n=256, h=56, w=56]",
    ),
    Case(
        "stack 3 last",
        lambda *x: ops.stack(x, -1),
        lambda *x: torch.stack(x, -1),
        ";".join(["f32[n=300000]"] * 3),
    ),
    Case(
        "stack 2 last",
        lambda *x: ops.stack(x, -1),
        lambda *x: torch.stack(x, -1),
        ";".join(["f32[n=500000]"] * 2),
    ),
    Case("every other", lambda x: x[:, ::2] + 1, lambda x: x[:, ::2] + 1, "f32[n=1024, m=2048]"),
    Case(
        "repeat_interleave",
        lambda x: ops.repeat_interleave(x, 2, 1),
        lambda x: x.repeat_interleave(2, 1),
        "f32[n=1024, m=512]",
    ),
    Case("tril", ops.tril, torch.tril, "f32[n=1024, m=1024]"),
    permute("permute NCHW to NHWC, 3 channels", [0, 2, 3, 1], "f32[n=8, 3, h=224, w=224]"),
    permute("permute u8 image", [0, 3, 1, 2], "u8[n=8, h=224, w=224, 3]"),
    permute("transpose f16", [1, 0], "f16[n=2048, m=2048]"),
    permute("transpose f64", [1, 0], "f64[n=1024, m=1024]"),
    permute("transpose batched 8x8", [0, 2, 1], "f32[b=16384, n=8, m=8]"),
    permute("permute reverse", [2, 1, 0], "f32[a=100, b=100, c=100]"),
    same("x + x.T", lambda x: x + x.T, "f32[n=1024, n=1024]"),
    reduction("sum", 0, "f32[a=1000000, b=3]"),
    reduction("sum", 0, "f32[a=4, b=1000000]"),
    reduction("sum", -1, "f32[a=2, b=2000000]"),
    reduction("sum", (0, 1, 2), "f32[a=8, b=56, c=56, d=64]"),
    reduction("sum", (1, 2), "f32[a=8, b=56, c=56, d=64]"),
    reduction("sum", (2, 3), "f32[a=32, b=256, c=7, d=7]"),
    reduction("sum", (0, 2, 3), "f32[a=32, b=64, c=28, d=28]"),
    reduction("sum", (0, 1), "f32[a=1000, b=1000]"),
    reduction("sum", -1, "f16[a=1024, b=1024]"),
    reduction("sum", 0, "f64[a=1024, b=1024]"),
    reduction("mean", (1, 2), "f32[a=8, b=224, c=224, d=3]"),
    reduction("max", -1, "f32[a=200000, b=8]"),
    reduction("max", -1, "i64[a=1024, b=1024]<1000"),
    reduction("argmax", -1, "f32[a=100000, b=10]"),
    reduction("var", -1, "f32[a=4096, b=512]"),
    Case(
        "norm of points",
        lambda x: x / ops.sqrt(ops.sum(x * x)),
        lambda x: x / (x * x).sum(-1, keepdim=True).sqrt(),
        "f32[n=500000, k=3]",
    ),
    Case(
        "pairwise distances",
        lambda a, b: ops.sum((a[:, None] - b) ** 2),
        lambda a, b: ((a[:, None] - b) ** 2).sum(-1, keepdim=True),
        "f32[n=1000, k=3]; f32[m=1000, k=3]",
    ),
    Case(
        "softmax axis 0", lambda x: ops.softmax(x, 0), lambda x: x.softmax(0), "f32[n=1024, m=1024]"
    ),
    Case("softmax one long row", ops.softmax, lambda x: x.softmax(-1), "f32[n=1, m=128000]"),
    Case("softmax bf16", ops.softmax, lambda x: x.softmax(-1), "bf16[n=1024, m=1024]"),
    *with_gradient(
        "layer_norm",
        lambda x, g: ops.layer_norm(x, g, g, 1e-5),
        lambda x, g: F.layer_norm(x, g.shape, g, g),
        "f32[n=2048, c=768]; f32[c=768]",
        "f32[n=2048, c=768]",
        2,
    ),
    *with_gradient(
        "instance_norm",
        lambda x: ops.group_norm(x, 64),
        channels_last(F.group_norm, num_groups=64),
        "f32[n=4, h=56, w=56, 64]",
        "f32[n=4, h=56, w=56, 64]",
    ),
    *with_gradient("gelu", ops.gelu, F.gelu, "f32[n=1000000]", "f32[n=1000000]"),
    same("matvec", lambda a, b: a @ b, "f32[n=2048, k=2048]; f32[k=2048]"),
    same("vecmat", lambda a, b: a @ b, "f32[k=2048]; f32[k=2048, n=2048]"),
    same("matmul long k", lambda a, b: a @ b, "f32[n=16, k=65536]; f32[k=65536, m=16]"),
    same("matmul gram", lambda a: a.T @ a, "f32[n=100000, m=8]"),
    same("matmul outer", lambda a, b: a @ b, "f32[n=1024, k=2]; f32[k=2, m=1024]"),
    same("matmul odd", lambda a, b: a @ b, "f32[n=333, k=555]; f32[k=555, m=77]"),
    same("matmul 1024", lambda a, b: a @ b, "f32[n=1024, n=1024]; f32[n=1024, n=1024]"),
    same(
        "matmul transposed result",
        lambda a, b: (a @ b).T + 1,
        "f32[n=512, k=512]; f32[k=512, m=512]",
    ),
    same(
        "matmul batched a@b.T",
        lambda a, b: a @ b.transpose(1, 2),
        "f32[b=96, t=128, 64]; f32[b=96, t=128, 64]",
    ),
    same("matmul batched 3x3", lambda a, b: a @ b, "f32[b=100000, 3, 3]; f32[b=100000, 3, 3]"),
    same("matmul bf16 a@b.T", lambda a, b: a @ b.T, "bf16[n=256, k=1024]; bf16[m=1024, k=1024]"),
    same("matmul bf16 1 row", lambda a, b: a @ b.T, "bf16[n=1, k=2048]; bf16[m=2048, k=2048]"),
    Case(
        "gather columns",
        lambda x, i: ops.gather(x, i, 1),
        lambda x, i: x.index_select(1, i),
        "f32[n=1024, m=1024]; i64[k=512]<1024",
    ),
    Case(
        "gather vector",
        lambda x, i: ops.gather(x, i, 0),
        lambda x, i: x[i],
        "f32[n=100000]; i64[k=1000000]<100000",
    ),
    Case(
        "scatter rows",
        lambda x, u, i: ops.scatter(x, u, i),
        lambda x, u, i: x.scatter(1, i, u),
        "f32[n=1024, m=1024]; f32[n=1024, k=64]; i64[n=1024, k=64]<1024",
    ),
    Case(
        "scatter_reduce prod",
        lambda x, u, i: ops.scatter_reduce(x, u * 0.01 + 1, i, "prod"),
        lambda x, u, i: x.scatter_reduce(0, i, u * 0.01 + 1, "prod"),
        "f32[m=1000]; f32[n=500000]; i64[n=500000]<1000",
    ),
    Case(
        "scatter_reduce mean",
        lambda x, u, i: ops.scatter_reduce(x, u, i, "mean"),
        lambda x, u, i: x.scatter_reduce(0, i, u, "mean"),
        "f32[m=1000]; f32[n=500000]; i64[n=500000]<1000",
    ),
    Case(
        "nonzero",
        lambda x: ops.nonzero(x > 0, "found"),
        lambda x: (x > 0).nonzero(),
        "f32[n=1000, m=1000]",
    ),
    Case(
        "irfft",
        lambda x: ops.irfft(x, input_is_complex=True),
        lambda x: torch.fft.irfft(torch.view_as_complex(x)),
        "f32[n=256, 513, 2]",
    ),
    Case("rfft 400", ops.rfft, lambda x: torch.view_as_real(torch.fft.rfft(x)), "f32[n=1000, 400]"),
    Case("rfft long", ops.rfft, lambda x: torch.view_as_real(torch.fft.rfft(x)), "f32[262144]"),
    same("add u8", lambda x, y: x + y, "u8[n=4000000]; u8[n=4000000]"),
    same("add bf16", lambda x, y: x + y, "bf16[n=2000000]; bf16[n=2000000]"),
    same("add column", lambda x, y: x + y, "f32[n=250000, m=4]; f32[n=250000, 1]"),
    same("add row", lambda x, y: x + y, "f32[n=250000, m=4]; f32[m=4]"),
    same("small add", lambda x, y: x + y, "f32[n=100]; f32[n=100]"),
    Case(
        "attention small heads",
        ops.attention,
        F.scaled_dot_product_attention,
        ";".join(["f32[b=64, 8, t=16, 32]"] * 3),
    ),
]
