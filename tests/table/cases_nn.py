"""Convolutions, pooling, normalization, resampling, FFT and quantized ops."""

from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops
from table import references
from table.harness import Input, Table, f32, f64, ints, normal, op

case = Table()
IMAGE = normal(2, 9, 19, 3)
VOLUME = normal(2, 5, 7, 17, 3)


def conv(id, inputs, **kwargs):
    """`inputs` is x, filter and optionally bias."""
    name = id.split(".")[0]
    ref = references.conv2d_transpose if name == "conv2d_transpose" else references.conv
    case(
        id,
        inputs,
        lambda x, w, bias=None: getattr(ops, name)(x, w, bias=bias, **kwargs),
        lambda *xs: ref(*xs, **kwargs),
    )


conv("conv2d.default", [IMAGE, normal(3, 2, 3, 17)])
conv("conv2d.pointwise", [normal(1, 5, 7, 19), normal(1, 1, 19, 21)])
conv("conv2d.stride_bias", [IMAGE, normal(3, 3, 3, 5), normal(5)], stride=(2, 3))
conv("conv2d.asymmetric_padding", [IMAGE, normal(3, 3, 3, 5)], padding=(0, 1, 2, 0))
conv("conv2d.dilation", [IMAGE, normal(3, 2, 3, 5)], dilation=(2, 3), padding=(1, 1, 0, 2))
conv("conv2d.groups", [normal(2, 7, 19, 6), normal(3, 3, 2, 9)], groups=3)
conv(
    "conv2d.depthwise", [normal(1, 7, 9, 19), normal(3, 3, 1, 19)], groups=19, padding=(1, 1, 1, 1)
)
conv("conv2d.symbolic_batch", [normal("n", 5, 7, 3), normal(3, 3, 3, 5)])
case(
    "conv2d.fcrs_filter",
    [IMAGE, normal(5, 3, 3, 2)],
    lambda x, w: ops.conv2d(x, w, filter_layout=dsl.FilterLayout.FCRS),
    lambda x, w: references.conv(x, w.permute(2, 3, 1, 0)),
)
case(
    "conv2d.nchw_input",
    [normal(2, 3, 9, 19), normal(5, 3, 3, 2)],
    lambda x, w: ops.conv2d(
        x, w, input_layout=dsl.ConvInputLayout.NCHW, filter_layout=dsl.FilterLayout.FCRS
    ),
    lambda x, w: functional.conv2d(x, w).movedim(1, -1),
)
conv("conv3d.default", [VOLUME, normal(2, 3, 2, 3, 5)])
conv(
    "conv3d.stride_padding_bias",
    [VOLUME, normal(3, 2, 3, 3, 5), normal(5)],
    stride=(2, 1, 3),
    padding=(1, 0, 0, 1, 2, 1),
)
conv("conv3d.dilation", [VOLUME, normal(2, 2, 3, 3, 5)], dilation=(2, 3, 1))
conv("conv3d.groups", [normal(1, 3, 5, 17, 4), normal(2, 2, 2, 2, 6)], groups=2)
conv("conv2d_transpose.default", [IMAGE, normal(3, 2, 5, 3)])
conv(
    "conv2d_transpose.stride_padding",
    [IMAGE, normal(3, 3, 17, 3)],
    stride=(2, 3),
    padding=(1, 0, 2, 1),
)
conv("conv2d_transpose.dilation", [IMAGE, normal(3, 2, 5, 3)], dilation=(2, 3))
conv(
    "conv2d_transpose.output_paddings",
    [IMAGE, normal(3, 3, 5, 3)],
    stride=(2, 2),
    padding=(1, 1, 1, 1),
    output_paddings=(1, 0),
)
conv("conv2d_transpose.bias", [IMAGE, normal(3, 2, 5, 3), normal(5)], stride=(2, 1))
case(
    "conv2d_transpose.nchw_cfrs",
    [normal(2, 3, 9, 19), normal(3, 5, 3, 2), normal(5)],
    lambda x, w, b: ops.conv2d_transpose(
        x, w, bias=b, input_layout=dsl.ConvInputLayout.NCHW, filter_layout=dsl.FilterLayout.CFRS
    ),
    functional.conv_transpose2d,
)

POOLS = [
    ("default_stride", dict(kernel_size=(2, 3))),
    ("stride_padding", dict(kernel_size=(3, 3), stride=(2, 3), padding=(1, 0))),
    ("dilation", dict(kernel_size=(2, 3), stride=2, dilation=(3, 2))),
    ("ceil_mode", dict(kernel_size=(2, 3), stride=(2, 3), ceil_mode=True)),
    ("ceil_mode_padding", dict(kernel_size=(4, 4), stride=2, padding=1, ceil_mode=True)),
]
for variant, kwargs in POOLS:
    case(
        f"max_pool2d.{variant}",
        [normal(2, 9, 19, 3, shift=-2)],
        op("max_pool2d", **kwargs),
        lambda x, kw=kwargs: references.max_pool2d(x, **kw),
    )
for variant, kwargs in [
    *POOLS,
    ("skip_boundary", dict(kernel_size=(3, 3), padding=1, count_boundary=False)),
    (
        "ceil_mode_skip_boundary",
        dict(kernel_size=(4, 4), stride=2, padding=1, ceil_mode=True, count_boundary=False),
    ),
]:
    case(
        f"avg_pool2d.{variant}",
        [IMAGE],
        op("avg_pool2d", **kwargs),
        lambda x, kw=kwargs: references.avg_pool2d(x, **kw),
    )

for variant, x, epsilon in [
    ("rank3", normal(3, 5, 19), 1e-5),
    ("large_epsilon", normal(3, 37, scale=0.3), 0.5),
    ("f64", normal(3, 19, dtype=f64), 1e-5),
    ("symbolic", normal("n", 19), 1e-5),
]:
    affine = normal(x.shape[-1], dtype=x.dtype)
    case(
        f"layer_norm.{variant}",
        [x, affine, affine],
        op("layer_norm", epsilon),
        lambda x, g, b, e=epsilon: functional.layer_norm(x, g.shape, g, b, e),
    )

for variant, spec, kwargs in [
    ("overlapping", normal(2, 18, 68), dict(output_size=(5, 19), kernel_size=(2, 3))),
    (
        "stride_padding",
        normal(1, 12, 21),
        dict(output_size=(5, 19), kernel_size=(2, 3), stride=(2, 3), padding=1),
    ),
    ("dilation", normal(2, 8, 48), dict(output_size=(5, 19), kernel_size=(2, 2), dilation=(2, 3))),
]:
    case(
        f"fold.{variant}",
        [spec],
        op("fold", **kwargs),
        lambda x, kw=kwargs: functional.fold(x, **kw),
    )

for mode in ("bicubic", "bilinear"):
    for variant, size in [("up", (11, 37)), ("down", (3, 7))]:
        case(
            f"resize.{mode}_{variant}",
            [normal(2, 3, 7, 19)],
            lambda x, mode=mode, size=size: ops.resize(
                x, [2, 3, *size], ops.InterpolationMode[mode.upper()]
            ),
            lambda x, mode=mode, size=size: functional.interpolate(x, size, mode=mode),
        )
case(
    "resize.default_is_bilinear",
    [normal(1, 2, 5, 19)],
    op("resize", [1, 2, 9, 13]),
    lambda x: functional.interpolate(x, (9, 13), mode="bilinear"),
)
case(
    "resize.nearest",
    [normal(1, 2, 5, 19)],
    lambda x: ops.resize(x, [1, 2, 15, 7], ops.InterpolationMode.NEAREST),
    lambda x: functional.interpolate(x, (15, 7), mode="nearest-exact"),
)

for variant, spec, kwargs in [
    ("real_input", normal(3, 17), {}),
    ("complex_input", normal(3, 19, 2), dict(input_is_complex=True)),
    ("ortho_odd_n", normal(3, 19, 2), dict(n=37, normalization="ortho", input_is_complex=True)),
    (
        "forward_truncated",
        normal(3, 19, 2),
        dict(n=20, normalization="forward", input_is_complex=True),
    ),
    ("axis0_padded", normal(7, 3, 2), dict(n=21, axis=0, input_is_complex=True)),
]:
    case(
        f"irfft.{variant}",
        [spec],
        op("irfft", **kwargs),
        lambda x, kw=kwargs: references.irfft(x, **kw),
    )


def int8_activations(rng, shape):
    """Values that survive rounding to 8 bits per block, as quantized kernels usually do."""
    x = rng.integers(-127, 128, shape)
    x[..., ::32] = 127
    return x / 64


for encoding, blocks in [("Q4_0", 8), ("Q4_K", 1), ("Q6_K", 1)]:
    case(
        f"dequantize.{encoding.lower()}",
        [references.quantized(encoding, 3, 3)],
        lambda q, e=encoding: ops.dequantize(dsl.QuantizationEncoding[e], q),
        lambda q, e=encoding: references.dequantize(e, q),
    )
    case(
        f"qmatmul.{encoding.lower()}",
        [Input((3, 5, 256), f32, int8_activations), references.quantized(encoding, 64, blocks)],
        lambda x, q, e=encoding: ops.qmatmul(dsl.QuantizationEncoding[e], None, x, q),
        lambda x, q, e=encoding: x @ references.dequantize(e, q).to(x.dtype).T,
        tol=1e-4,
    )

for variant, spec, kwargs in [
    ("power_of_two", normal(3, 32), {}),
    ("prime_ortho", normal(3, 37), dict(normalization="ortho")),
    ("forward_truncated", normal(3, 37), dict(n=20, normalization="forward")),
    ("axis0_padded", normal(7, 3), dict(n=21, axis=0)),
]:
    case(
        f"rfft.{variant}",
        [spec],
        op("rfft", **kwargs),
        lambda x, kw=kwargs: references.rfft(x, **kw),
    )

for variant, logits, targets in [
    ("rows", normal(7, 19), ints(0, 19, 7)),
    ("symbolic", normal("n", 19), ints(0, 19, "n")),
]:
    case(
        f"cross_entropy.{variant}", [logits, targets], op("cross_entropy"), functional.cross_entropy
    )
