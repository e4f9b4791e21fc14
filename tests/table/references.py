"""PyTorch references for the ops that have no one-line equivalent."""

import gguf
import numpy as np
import torch
from torch.nn import functional

from table.harness import Input


def cumsum(x, axis=-1, exclusive=False, reverse=False):
    x = x.flip(axis) if reverse else x
    y = x.cumsum(axis, dtype=x.dtype)
    if exclusive:
        y = torch.cat(
            [torch.zeros_like(y.narrow(axis, 0, 1)), y.narrow(axis, 0, y.shape[axis] - 1)], axis
        )
    return y.flip(axis) if reverse else y


def band_part(x, num_lower=None, num_upper=None, exclude=False):
    keep = torch.ones(x.shape[-2:], dtype=torch.bool)
    if num_lower not in (None, -1):
        keep = keep.triu(-num_lower)
    if num_upper not in (None, -1):
        keep = keep.tril(num_upper)
    return torch.where(keep != exclude, x, x.new_zeros(()))


def top_k(x, k, axis=-1):
    values, indices = x.sort(dim=axis, descending=True, stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


def gather(x, indices, axis):
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def gather_nd(x, indices, batch_dims=0):
    if batch_dims:
        return torch.stack(
            [gather_nd(a, i, batch_dims - 1) for a, i in zip(x, indices, strict=True)]
        )
    return x[indices.long().unbind(-1)]


def scatter(x, updates, indices, axis=-1):
    return x.scatter(axis, indices.long() % x.shape[axis], updates)


def scatter_nd(x, updates, indices, batch_dims=0):
    if batch_dims:
        return torch.stack(
            [scatter_nd(*row, batch_dims - 1) for row in zip(x, updates, indices, strict=True)]
        )
    return x.index_put(indices.long().unbind(-1), updates)


def store_slice(x, source, indices):
    x = x.clone()
    x[indices] = source
    return x


def _pair(v):
    return v if isinstance(v, tuple) else (v, v)


def _windows(x, fill, kernel_size, stride=1, dilation=1, padding=0, ceil_mode=False):
    """The pooling windows of an NHWC tensor, as [N, H', W', C, kh * kw]."""
    for axis, k, s, d, p in zip(
        (1, 2), kernel_size, _pair(stride), _pair(dilation), _pair(padding), strict=True
    ):
        span = d * (k - 1) + 1
        overhang = -(x.shape[axis] + 2 * p - span) % s if ceil_mode else 0
        x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [p, p + overhang], value=fill)
        x = x.unfold(axis, span, s)[..., ::d]
    return x.flatten(-2)


def max_pool2d(x, *args, **kwargs):
    return _windows(x, -torch.inf, *args, **kwargs).max(-1).values


def avg_pool2d(x, *args, count_boundary=True, **kwargs):
    counts = _windows(torch.ones_like(x), float(count_boundary), *args, **kwargs).sum(-1)
    return _windows(x, 0.0, *args, **kwargs).sum(-1) / counts


def conv(x, w, bias=None, stride=1, dilation=1, padding=(), groups=1):
    """Channels-last input; filter [*window, in / groups, out]; padding (before, after) per dim."""
    rank = x.ndim - 2
    pads = [p for i in reversed(range(0, len(padding), 2)) for p in padding[i : i + 2]]
    x, w = functional.pad(x.movedim(-1, 1), pads), w.permute(rank + 1, rank, *range(rank))
    return (functional.conv2d if rank == 2 else functional.conv3d)(
        x, w, bias, stride, 0, dilation, groups
    ).movedim(1, -1)


def conv2d_transpose(
    x, w, bias=None, stride=1, dilation=1, padding=(0, 0, 0, 0), output_paddings=0
):
    """NHWC input; filter [height, width, out, in]; padding crops the result."""
    y = functional.conv_transpose2d(
        x.movedim(-1, 1), w.permute(3, 2, 0, 1), bias, stride, 0, output_paddings, 1, dilation
    )
    top, bottom, left, right = padding
    return y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right].movedim(1, -1)


def irfft(x, n=None, axis=-1, normalization="backward", input_is_complex=False):
    z = (
        torch.complex(x[..., 0], x[..., 1])
        if input_is_complex
        else torch.complex(x, torch.zeros_like(x))
    )
    return torch.fft.irfft(z, n, axis, normalization)


_SCALE_OFFSETS = {"Q4_0": (0,), "Q4_K": (0, 2), "Q6_K": (208,)}


def quantized(encoding, *shape):
    """Random GGUF blocks with finite f16 scales. The last dim of `shape` counts blocks."""
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]][1]

    def fill(rng, _):
        blocks = rng.integers(0, 256, (*shape, block_bytes), dtype=np.uint8)
        for at in _SCALE_OFFSETS[encoding]:
            blocks[..., at : at + 2] = (
                rng.uniform(0.002, 0.01, (*shape, 1)).astype(np.float16).view(np.uint8)
            )
        return blocks

    return Input((*shape[:-1], shape[-1] * block_bytes), np.uint8, fill)


def moderate_blocks(rng, encoding, rows, count):
    """Rows of `count` blocks, of any bytes that give weights of a moderate size."""
    kind, wild = gguf.GGMLQuantizationType[encoding], np.arange(rows * count)
    blocks = np.empty((len(wild), gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    while len(wild):
        blocks[wild] = rng.integers(0, 256, blocks[wild].shape, np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks[wild], kind)).max(-1)
        wild = wild[~((largest > 1e-3) & (largest < (3000 if encoding == "NVFP4" else 30)))]
    return blocks.reshape(rows, -1)


def dequantize(encoding, q):
    return torch.tensor(gguf.dequantize(q.numpy(), gguf.GGMLQuantizationType[encoding]))


def rfft(x, n=None, axis=-1, normalization="backward"):
    return torch.view_as_real(torch.fft.rfft(x, n, axis, normalization))


def attention(q, k, v, mask=None, is_causal=False, scale=None):
    """The causal diagonal ends at the last key, and a query that sees no key gives zeros."""
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    if is_causal:
        seen = seen.tril(k.shape[-2] - q.shape[-2])
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        scores = scores + mask
    sees_any = seen.any(-1, keepdim=True)
    return (scores.masked_fill(~seen & sees_any, -torch.inf).softmax(-1) * sees_any) @ v


def scan(step, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[i] = step(carry, xs[i])
    return carry, torch.stack(ys)
