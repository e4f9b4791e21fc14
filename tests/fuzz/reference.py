"""`dsl.ops` on NumPy arrays: PyTorch for float arithmetic, and NumPy for what is exact."""

import functools

import numpy as np
import torch
from table import references
from torch.nn import functional

from fuzz.program import FLOATS, NAMES, paired
from fuzz.rounding import computed, is_complex, is_float, is_inexact, promoted, require, rounded


class Reference:
    """The ops. A `strict` one refuses operands for which the rules allow several results."""

    def __init__(self, noise=None, strict=False):
        self.noise, self.strict = noise, strict
        self.largest = 0.0  # Of all finite floats that it has computed.

    def __getattr__(self, name):
        if name in COMPUTED:
            return functools.partial(COMPUTED[name], self)
        return EXACT[name]


def _pairwise(function):
    return lambda a, b: np.asarray(function(*promoted(a, b)))


def _cast(x, dtype):
    if is_float(x) and dtype.kind in "iu":
        limits, x = np.iinfo(dtype), np.nan_to_num(np.trunc(x.astype(np.float64)))
        inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
        ends = np.array([limits.min, limits.max], dtype)
        return np.where(x <= limits.min, ends[0], np.where(x >= limits.max, ends[1], inside))
    narrows = NAMES[dtype] in FLOATS and dtype.itemsize == 2
    return rounded(x.astype(np.float64), dtype) if narrows else np.asarray(x).astype(dtype)


def _integer_power(base, exponent):
    inverse = np.where(np.abs(base) == 1, base ** (exponent % 2), 0).astype(base.dtype)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


def _integer_mean(x, axis):
    total = x.astype(object).sum(axis, keepdims=True)
    require(x.size)
    return np.sign(total) * (np.abs(total) // (x.size // total.size))


def _integer_cumsum(x, axis, exclusive, reverse):
    if reverse:
        return np.flip(_integer_cumsum(np.flip(x, axis), axis, exclusive, False), axis)
    return np.cumsum(x, axis) - (x if exclusive else 0)


def _cumsum(x, *args):
    return references.cumsum(x, *args) if x.numel() else x


def _extreme(pair, whole, integer_pair, integer_whole):
    of_two = computed(pair, integer_pair, 2, "exact")
    of_axes = computed(
        lambda x, axis: whole(x, axis, True),
        lambda x, axis: integer_whole(x, axis, keepdims=True),
        errs="exact",
    )
    return lambda ops, x, y=None, axis=None: (
        of_axes(ops, x, axis) if y is None else of_two(ops, x, y)
    )


def _comparable(x):
    return x.astype(np.float64) if is_float(x) else x


def _sort(x, axis, descending):
    keys = np.flip(_comparable(x), axis) if descending else _comparable(x)
    order = np.argsort(keys, axis, kind="stable")
    order = x.shape[axis] - 1 - np.flip(order, axis) if descending else order
    return np.take_along_axis(x, order, axis), order


def _top_k(x, k, axis):
    require(k <= x.shape[axis])  # NumPy checks no index if the result is empty.
    return [y.take(range(k), axis) for y in _sort(x, axis, True)]


def _slice(x, indices):
    """Only the form `(slice, out_dim)` differs from NumPy's."""
    for part, size in zip(indices, x.shape, strict=False):
        require(not isinstance(part, tuple) or 0 <= part[0].start <= part[0].stop <= size)
    return x[tuple(part[0] if isinstance(part, tuple) else part for part in indices)]


def _places(x, indices, axis):
    places = list(np.indices(indices.shape))
    places[axis] = indices
    return tuple(places)


def _stored(x, updates, places):
    x = np.array(x)
    x[places] = updates
    return x


def _scatter_add(x, updates, indices, axis):
    x = np.array(x)
    np.add.at(x, _places(x, indices, axis), updates)
    return x


def _masked_scatter(x, mask, updates, _):
    return _stored(x, updates.ravel()[: mask.sum()], mask)


def _store(buffer, value, indices):
    require(buffer[tuple(indices)].shape == value.shape)
    buffer[tuple(indices)] = value


def _while_loop(state, test, body):
    while test(*state):
        state = body(*state)
    return state


def _scan(step, carry, xs, reverse):
    ys = [None] * len(xs)
    for i in sorted(range(len(xs)), reverse=reverse):
        carry, ys[i] = step(carry, xs[i])
    return carry, np.stack(ys)


def _band_part(x, *args):
    return np.where(references.band_part(torch.ones(x.shape[-2:]), *args), x, np.zeros_like(x))


def _random_bits(key, shape, dtype):
    """Threefry-2x32 of each position."""
    high, low = divmod(int(key) % 2**64, 2**32)
    keys = np.array([high, low, high ^ low ^ 0x1BD11BDA], np.uint32)
    b = np.arange(np.prod(shape, dtype=int), dtype=np.uint32) + keys[1]
    a = np.full_like(b, keys[0])
    for group in range(1, 6):
        for distance in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << distance) | (b >> (32 - distance))) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    bits = (a.astype(np.uint64) << 32) | b if dtype.itemsize == 8 else a ^ b
    return bits.astype(dtype).reshape(shape)


def _dropout(x, key, p):
    kept = _random_bits(key, x.shape, np.dtype(np.uint32)) >= int(p * 2**32)
    return torch.where(torch.from_numpy(np.asarray(kept)), x / (1 - p), 0)


def _sigmoid(x):
    """PyTorch's own overflows in `exp(-x)`, and gives 0 for what is subnormal."""
    return torch.where(x < -40, torch.exp(x), torch.sigmoid(x))


def _gelu(x, approximate):
    if approximate == "none":
        return x * torch.erfc(-x / 2**0.5) / 2
    inner = 1.702 * x if approximate == "quick" else (8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)
    return x * _sigmoid(inner)


def _variance(x, axis, correction):
    return ((x - x.mean(axis, True)) ** 2).mean(axis, True)


def _rms_norm(x, weight, epsilon):
    return x * torch.rsqrt((x * x).mean(-1, True) + epsilon) * weight


def _resize(x, shape, mode):
    name = mode.name.lower().replace("nearest", "nearest-exact")
    return functional.interpolate(x, shape[2:], mode=name)


def _cross_entropy(x, target, smoothing):
    return functional.cross_entropy(x, target.long(), reduction="none", label_smoothing=smoothing)


def _custom(name, device, values, types):
    """The kernel that `statements.py` registers."""
    x, y = values
    return [np.where(x[::-1] > y, x[::-1], -y)]


def _attention(ops, q, k, v, *options):
    """It may flush a weight that is subnormal, so half of the noisy runs do."""
    least = np.finfo(np.float64 if q.dtype == np.float64 else np.float32).smallest_normal

    def flushing(q, k, v, *options):
        weights = references.attention(q, k, torch.eye(k.shape[-2], dtype=k.dtype), *options)
        return torch.where(weights < float(least), 0, weights) @ v

    flushes = ops.noise and ops.noise.rng.random() < 0.5
    return computed(flushing if flushes else references.attention, finite=True)(
        ops, q, k, v, *options
    )


def _divide(ops, a, b):
    a, b = (x if is_inexact(x) else x.astype(np.float64) for x in promoted(a, b))
    return computed(torch.div, None, 2, "result")(ops, a, b)


def _if_complex(function, otherwise):
    return lambda ops, x: (computed(function) if is_complex(x) else otherwise)(ops, x)


_FUNCTIONS = "acos atanh cos erf erfc exp expm1 log log1p rsqrt sin sqrt tanh"
COMPUTED = {name: computed(getattr(torch, name), errs="result") for name in _FUNCTIONS.split()} | {
    "add": computed(torch.add, np.add, 2),
    "sub": computed(torch.sub, np.subtract, 2),
    "mul": computed(torch.mul, np.multiply, 2, "result"),
    "div": _divide,
    "pow": computed(torch.pow, _integer_power, 2, "result"),
    "mod": computed(torch.remainder, np.mod, 2, "result"),
    "floor_divide": computed(torch.floor_divide, np.floor_divide, 2),
    "relu": computed(torch.relu, lambda x: np.maximum(x, 0), errs="exact"),
    "abs": _if_complex(torch.abs, lambda _, x: np.abs(x)),
    "sign": _if_complex(
        torch.sgn, computed(lambda x: torch.where(x != x, x, x.sign()), np.sign, errs="exact")
    ),
    "angle": computed(torch.angle),
    "sigmoid": computed(_sigmoid, errs="result"),
    "gelu": computed(_gelu, errs="absolute", finite=True),  # It adds 1 to erf, as PyTorch does.
    "silu": computed(lambda x: x * _sigmoid(x), finite=True),
    "max": _extreme(torch.maximum, torch.amax, np.maximum, np.max),
    "min": _extreme(torch.minimum, torch.amin, np.minimum, np.min),
    "sum": computed(lambda x, axis: x.sum(axis, True), functools.partial(np.sum, keepdims=True)),
    "mean": computed(lambda x, axis: x.mean(axis, True), _integer_mean),
    "var": computed(_variance),
    "cumsum": computed(_cumsum, _integer_cumsum),
    "scatter_add": computed(
        lambda x, y, at, axis: torch.from_numpy(_scatter_add(x.numpy(), y.numpy(), at, axis)),
        _scatter_add,
        2,
    ),
    "matmul": computed(torch.matmul, np.matmul, 2),
    "outer": computed(torch.outer, np.outer, 2, "result"),
    "softmax": computed(torch.softmax),
    "logsoftmax": computed(torch.log_softmax, errs="absolute"),
    "rms_norm": computed(_rms_norm),
    "layer_norm": computed(lambda x, g, b, eps: _rms_norm(x - x.mean(-1, True), g, eps) + b),
    "attention": _attention,
    "conv2d": computed(references.conv, errs="largest", finite=True),
    "conv3d": computed(references.conv, finite=True),
    "conv2d_transpose": computed(references.conv2d_transpose, finite=True),
    "max_pool2d": computed(references.max_pool2d, errs="exact"),
    "avg_pool2d": computed(references.avg_pool2d),
    "fold": computed(functional.fold),
    "resize": computed(_resize, errs="largest", finite=True),
    "rfft": computed(references.rfft, errs="largest", finite=True),
    "irfft": computed(references.irfft, errs="largest", finite=True),
    "fft": computed(torch.fft.fft, errs="largest", finite=True),
    "ifft": computed(torch.fft.ifft, errs="largest", finite=True),
    "dropout": computed(_dropout),
    "_qmatmul": computed(lambda x, weights: x @ weights.T, finite=True),
    "qmatmul": lambda ops, encoding, _, x, blocks: ops._qmatmul(
        x, references.dequantize(encoding.name, torch.from_numpy(blocks)).numpy()
    ),
    "_cross_entropy": computed(_cross_entropy, errs="absolute", finite=True),
    "cross_entropy": lambda ops, x, target, reduction, label_smoothing: ops._cross_entropy(
        x, target, label_smoothing
    ),
    "allreduce": lambda ops, xs, _: [ops.add(*xs)] * 2,
}

_SAME = "conj real imag floor trunc logical_and logical_or logical_xor logical_not bitwise_not"
_PAIRS = "equal not_equal greater greater_equal bitwise_and bitwise_or bitwise_xor"
_PAIRS += " bitwise_left_shift bitwise_right_shift"
EXACT = {name: getattr(np, name) for name in _SAME.split()}
EXACT |= {name: _pairwise(getattr(np, name)) for name in _PAIRS.split()} | {
    "constant": np.asarray,
    "full": np.full,
    "zeros_like": np.zeros_like,
    "range": np.arange,
    "shape_to_tensor": lambda shape: np.array(shape, np.int64),
    "negate": np.negative,
    "round": np.rint,
    "is_nan": np.isnan,
    "is_inf": np.isinf,
    "cast": _cast,
    "complex": paired,
    "stop_gradient": lambda x: x,
    "where": lambda condition, x, y: np.where(condition, *promoted(x, y)),
    "argmax": lambda x, axis: np.argmax(_comparable(x), axis, keepdims=True),
    "argmin": lambda x, axis: np.argmin(_comparable(x), axis, keepdims=True),
    "sort": _sort,
    "top_k": _top_k,
    "permute": np.transpose,
    "transpose": np.swapaxes,
    "reshape": np.reshape,
    "unsqueeze": np.expand_dims,
    "squeeze": np.squeeze,
    "broadcast_to": np.broadcast_to,
    "concat": np.concatenate,
    "stack": np.stack,
    "chunk": np.split,
    "tile": np.tile,
    "repeat_interleave": lambda x, repeats, axis, out_dim=None: np.repeat(x, repeats, axis),
    "pad": lambda x, p, value: np.pad(x, np.reshape(p, (-1, 2)), constant_values=value),
    "band_part": _band_part,
    "slice_tensor": _slice,
    "gather": np.take,
    "gather_nd": lambda x, at: x[tuple(np.moveaxis(at, -1, 0))],
    "take_along_axis": np.take_along_axis,
    "scatter": lambda x, updates, at, axis: _stored(x, updates, _places(x, at, axis)),
    "scatter_nd": lambda x, updates, at: _stored(x, updates, tuple(np.moveaxis(at, -1, 0))),
    "masked_scatter": _masked_scatter,
    "nonzero": lambda x, _: np.argwhere(x != 0),
    "random_bits": _random_bits,
    "custom": _custom,
    "transfer_to": lambda x, _: x,
    "allgather": lambda xs, _, axis: [np.concatenate(xs, axis)] * 2,
    "buffer_create": lambda type: np.zeros(*type),
    "buffer_load": np.copy,
    "buffer_store": lambda buffer, value: _store(buffer, value, [...]),
    "buffer_store_slice": _store,
    "cond": lambda which, _, then, otherwise: then() if which else otherwise(),
    "while_loop": _while_loop,
    "scan": _scan,
}
