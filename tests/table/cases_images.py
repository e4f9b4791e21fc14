"""PyTorch's convolutions, pools, norms and resampling. References see their channels first."""

from effort import LONG
from torch.nn import functional

from opweave.dsl import ops
from table.harness import Table, as_list, f32, ints, normal, op, uniform

case = Table()
IMAGE, WIDE = normal(2, 5, 7, 3), normal(2, 5, "k", 3)


def channels_first(function, *args, **kwargs):
    def reference(x, *rest):
        results = as_list(function(x.movedim(-1, 1), *rest, *args, **kwargs))
        return [y.movedim(1, -1) for y in results]

    return reference


case(
    "conv1d.grouped",
    [normal(2, "k", 4), normal(3, 2, 6), normal(6)],
    lambda x, w, b: ops.conv1d(x, w, stride=2, padding=(1, 1), groups=2, bias=b),
    channels_first(lambda x, w, b: functional.conv1d(x, w.permute(2, 1, 0), b, 2, 1, groups=2)),
    grad=LONG,
)
case(
    "conv_transpose.volume",
    [normal(1, 2, 3, 4, 4), normal(2, 3, 2, 3, 4)],
    op("conv_transpose", stride=2, padding=[1, 1, 0, 0, 1, 1], output_paddings=1, groups=2),
    channels_first(
        lambda x, w: functional.conv_transpose3d(
            x, w.permute(4, 3, 0, 1, 2), None, 2, (1, 0, 1), 1, 2
        )
    ),
    grad=LONG,
)
CEIL = dict(kernel_size=(2, 3), stride=2, padding=1, ceil_mode=True)
case(
    "max_pool_with_indices.ties",
    [ints(-2, 2, 2, 5, "k", 3, dtype=f32)],
    op("max_pool_with_indices", **CEIL),
    channels_first(functional.max_pool2d_with_indices, **CEIL),
)
for id, x, build, reference in [
    (
        "max_pool.signal",
        normal(2, 9, 3),
        op("max_pool", 2),
        channels_first(functional.max_pool1d, 2),
    ),
    ("avg_pool.ceil", WIDE, op("avg_pool", **CEIL), channels_first(functional.avg_pool2d, **CEIL)),
    (
        "adaptive_avg_pool.volume",
        normal(1, 4, 5, 3, 2),
        op("adaptive_avg_pool", 2),
        channels_first(functional.adaptive_avg_pool3d, 2),
    ),
    (
        "adaptive_avg_pool2d.symbolic",
        WIDE,
        op("adaptive_avg_pool2d", (1, 7)),
        channels_first(functional.adaptive_avg_pool2d, (1, 7)),
    ),
    (
        "adaptive_avg_pool2d.kept_axis",
        WIDE,
        op("adaptive_avg_pool2d", (2, None)),
        channels_first(functional.adaptive_avg_pool2d, (2, None)),
    ),
    (
        "adaptive_max_pool.signal",
        normal(2, 9, 3),
        op("adaptive_max_pool", 3),
        channels_first(functional.adaptive_max_pool1d, 3),
    ),
    (
        "adaptive_max_pool2d.indices",
        WIDE,
        op("adaptive_max_pool2d", (3, 4), True),
        channels_first(functional.adaptive_max_pool2d, (3, 4), True),
    ),
    (
        "interpolate.nearest",
        WIDE,
        op("interpolate", scale_factor=(2, 1.5)),
        channels_first(functional.interpolate, scale_factor=(2, 1.5)),
    ),
    (
        "interpolate.bilinear",
        IMAGE,
        op("interpolate", (8, 3), mode="bilinear"),
        channels_first(functional.interpolate, (8, 3), mode="bilinear"),
    ),
]:
    case(id, [x], build, reference, grad=LONG)
case(
    "grid_sample.bilinear",
    [IMAGE, uniform(-1.3, 1.3, 2, 3, 4, 2)],
    op("grid_sample"),
    channels_first(functional.grid_sample, align_corners=False),
    grad=LONG,
)
case(
    "batch_norm.running",
    [WIDE, normal(3), uniform(0.5, 2, 3), normal(3), normal(3)],
    op("batch_norm"),
    lambda x, mean, var, weight, bias: (x - mean) / (var + 1e-5).sqrt() * weight + bias,
    grad=LONG,
)
case(
    "group_norm.affine",
    [normal(2, "k", 6), normal(6), normal(6)],
    lambda x, weight, bias: ops.group_norm(x, 2, weight, bias),
    channels_first(lambda x, weight, bias: functional.group_norm(x, 2, weight, bias)),
    grad=LONG,
)
