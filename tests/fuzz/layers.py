"""Statements for the layers of neural networks, whose operands must fit one another."""

import gguf
import numpy as np

from fuzz.program import COMPLEX, ENCODINGS, FLOATS, INEXACT, NUMBERS
from fuzz.rounding import require
from fuzz.statements import MATRICES, WITH_AXES

WIDTHS = [3, 1, 16, 17, 48, 65, 130]


def matmul(w):
    x = w.pick(NUMBERS, WITH_AXES)
    width = w.choose(WIDTHS) if w.chance(0.5) else w.length()
    first = [w.choose([n, 1]) for n in x.shape[:-2]] * w.chance(0.4)
    match w.integer(0, 5):
        case 0:
            w.let(f"ops.matmul({x}, {w.like(x.dtype, x.shape[-1:])})")
        case 1:
            w.let(f"ops.matmul({w.like(x.dtype, [*first, width, x.shape[-2]])}, {x})")
        case 2:
            y = w.like(x.dtype, [*first, width, x.shape[-1]])
            w.let(f"ops.matmul({x}, ops.transpose({y}, -1, -2))")
        case 3 if x.rank == 1:
            w.let(f"ops.outer({x}, {w.like(x.dtype, [width])})")
        case 3 | 4:
            w.let(f"ops.matmul({x}, {w.like(x.dtype, [*first, x.shape[-1], width])})")
        case _:
            w.let(f"ops.matmul({x}, {w.like(x.dtype, [x.static(-1), width], 'w')})")


def quantized(w):
    name, blocks = w.choose(ENCODINGS), w.integer(1, 2)
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    dtype = w.dtype(FLOATS)
    require(dtype in FLOATS and dtype != "f64")  # Its weights are f32.
    x = w.like(dtype, [w.length(), blocks * count])
    shape = [w.choose(WIDTHS), blocks * size]
    weights = w.new("u8", shape, name, blocks, w.choose("wwx"))
    w.let(f"ops.qmatmul(Encoding.{name}, None, {x}, {weights})")


def softmax(w):
    x = w.pick(FLOATS, WITH_AXES)
    axis = w.axis(x)
    if x.dtype in ("f32", "f64") and w.chance(0.3):
        powers = w.let(f"ops.exp(ops.sub({x}, ops.max({x}, axis={axis})))")
        return w.let(f"ops.div({powers}, ops.sum({powers}, {axis}))")
    return w.let(f"ops.{w.choose(['softmax', 'softmax', 'logsoftmax'])}({x}, {axis})")


def normalize(w):
    x = w.pick(FLOATS, WITH_AXES)
    gamma = w.like(x.dtype, x.shape[-1:])
    match w.integer(0, 2):
        case 0:
            w.let(f"ops.layer_norm({x}, {gamma}, {w.like(x.dtype, x.shape[-1:])}, 0.01)")
        case 1:
            w.let(f"ops.rms_norm({x}, {gamma}, 0.01)")
        case _:
            scale = f"ops.rsqrt(ops.add(ops.mean(ops.mul({x}, {x}), -1), 0.01))"
            w.let(f"ops.mul(ops.mul({x}, {scale}), {gamma})")


def attention(w):
    q = w.pick(FLOATS, MATRICES)
    require(q.static(-1))
    first, count = [w.choose([n, n, 1]) for n in q.shape[:-2]], w.choose([q.shape[-2], w.length()])
    k = w.like(q.dtype, [*first, count, q.shape[-1]])
    v = w.like(q.dtype, [*first, count, w.choose([q.shape[-1], 5])])
    rows, keys = f"ops.range(0, {q}.shape[-2])[:, None]", f"ops.range(0, {k}.shape[-2])[None]"
    masks = [f"{rows} + {w.integer(0, 2)} >= {keys}", f"{rows} * {keys} % 3 == 0"]
    given = w.choose([None, None, "bool", q.dtype])
    mask = given and w.like(given, [w.choose([q.shape[-2], 1]), count])
    if w.chance(0.5):
        mask = w.choose([mask, mask, *masks])
        return w.let(f"ops.attention({q}, {k}, {v}, {mask}, {w.chance(0.5)})")
    # Once it is raised, what is masked need not be read.
    require(all(w.holds(x, np.isfinite) for x in (q, k, v, *[mask] * bool(given))))
    scores = f"ops.mul(ops.matmul({q}, ops.transpose({k}, -1, -2)), 0.25)"
    if given == q.dtype:
        scores = f"ops.add({scores}, {mask})"
    for each in w.shuffled(masks + [mask] * (given == "bool"))[: w.integer(0, 2)]:
        scores = f"ops.where({each}, {scores}, -inf)"
    # No later statement may pick the weights, as it could multiply them by values with a NaN.
    weights = w.let(f"ops.softmax({scores}, -1)", prefix="r")
    return w.let(f"ops.matmul({weights}, {v})")


def _image(w, rank=4):
    if x := w.find(lambda x: x.rank == rank and x.dtype in FLOATS):
        return x
    dtype = w.dtype(FLOATS)
    require(dtype in FLOATS)
    sides = [w.choose([5, 4, 9, 1, *w.dims.values()]) for _ in range(rank - 2)]
    batch = w.choose([1, 2, *w.dims.values()])
    return w.new(dtype, [batch, *sides, w.choose([3, 1, 4, 17, 32, 34])])


def _each(w, options, count=2):
    return tuple(w.choose(options) for _ in range(count))


def convolution(w):
    rank = w.choose([2, 2, 2, 3])
    x = _image(w, rank + 2)
    channels = x.static(-1)
    require(channels)
    groups = w.choose([n for n in (1, 1, 2, channels) if channels % n == 0])
    size, out = _each(w, [3, 1, 2], rank), groups * w.choose([2, 1, 5])
    options = f"stride={_each(w, [1, 1, 2], rank)}, dilation={_each(w, [1, 1, 2], rank)}"
    if rank == 2 and channels >= 32 and w.chance(0.6):  # Winograd's case.
        groups, size, out, options = 1, (3, 3), w.choose([32, 35]), "stride=(1, 1)"
    options += f", padding={_each(w, [0, 1, 2], 2 * rank)}"
    options += f", bias={w.like(x.dtype, [out])}" if w.chance(0.4) else ""
    if rank == 2 and w.chance(0.25):
        filter_ = w.like(x.dtype, [*size, out, channels], w.choose("wx"))
        y = w.let(f"ops.conv2d_transpose({x}, {filter_}, {options})")
        return require(all(np.min(n) for n in y.shape))  # The padding may not crop more than all.
    filter_ = w.like(x.dtype, [*size, channels // groups, out], w.choose("wwx"))
    return w.let(f"ops.conv{rank}d({x}, {filter_}, {options}, groups={groups})")


def pool(w):
    x, size = _image(w), _each(w, [2, 3, 1])
    padding = tuple(w.integer(0, n // 2) for n in size)
    options = f"{size}, {_each(w, [1, 2, 3])}, {_each(w, [1, 1, 2])}, {padding}, {w.chance(0.3)}"
    if w.chance(0.5):
        return w.let(f"ops.max_pool2d({x}, {options})")
    return w.let(f"ops.avg_pool2d({x}, {options}, count_boundary={w.chance(0.5)})")


def fold(w):
    size, kernel, stride = _each(w, [4, 5, 9]), _each(w, [2, 3, 1]), _each(w, [1, 2])
    rows, columns = ((n - k) // s + 1 for n, k, s in zip(size, kernel, stride, strict=True))
    dtype = w.dtype(FLOATS)
    x = w.like(dtype, [w.length(), w.integer(1, 3) * kernel[0] * kernel[1], rows * columns])
    w.let(f"ops.fold({x}, {size}, {kernel}, stride={stride})")


def resize(w):
    x, mode = _image(w), w.choose(["BILINEAR", "BICUBIC", "NEAREST"])
    # With these sizes no pixel's centre falls on an edge, where PyTorch's rounding would decide.
    sizes = _each(w, [3, 1, 7, 13] if mode != "NEAREST" else [64, 128])
    w.let(f"ops.resize({x}, [*{x}.shape[:2], {sizes[0]}, {sizes[1]}], Mode.{mode})")


def fourier(w):
    x = w.pick(INEXACT, range(1, 5))
    axis, name = w.axis(x), w.choose(["fft", "ifft"] if x.dtype in COMPLEX else ["rfft", "irfft"])
    require(x.static(axis))
    w.let(f"ops.{name}({x}, {w.choose([8, 2, 5, 12, 17, 64])}, {axis})")


def loss(w):
    x = w.pick(FLOATS, [2])
    labels = w.new("u8", x.shape[:1], "index", min(x.static(1), 99))
    options = f"reduction='none', label_smoothing={w.choose([0.0, 0.1])}"
    w.let(f"ops.cross_entropy({x}, ops.cast({labels}, i64), {options})")
