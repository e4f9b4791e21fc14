"""PyTorch's layers and tensor ops, with random arguments and sizes from 0, static and symbolic."""

import random

import numpy as np
import pytest
import torch
from effort import LONG
from table.cases_images import channels_first
from table.harness import as_list
from torch.nn import functional

from opweave import dsl, errors
from opweave.dsl import ops

DRAWS = []


def draws(function):
    """`function(rng)` gives the shapes of the inputs, our function and PyTorch's."""
    DRAWS.append(function)
    return function


def sizes(rng, count, least=0, most=6):
    return [rng.randint(least, most) for _ in range(count)]


def image(rng, count):
    return [rng.randint(0, 3), *sizes(rng, count, 1, 9), rng.randint(1, 3)]


def both(name, reference, shapes, *args, **kwargs):
    ours, theirs = getattr(ops, name), channels_first(reference, *args, **kwargs)
    return shapes, lambda x: ours(x, *args, **kwargs), theirs


def window(rng, count):
    kernel = sizes(rng, count, 1, 4)
    return dict(
        kernel_size=kernel,
        stride=sizes(rng, count, 1, 3),
        padding=[rng.randint(0, size // 2) for size in kernel],
        ceil_mode=rng.random() < 0.5,
    )


@draws
def max_pool(rng):
    count = rng.randint(1, 3)
    shape = image(rng, count)
    # PyTorch gives an index out of range for a window that steps over the whole image.
    options = window(rng, count) | dict(dilation=[rng.randint(1, min(n, 2)) for n in shape[1:-1]])
    reference = getattr(functional, f"max_pool{count}d_with_indices")
    return both("max_pool_with_indices", reference, [shape], **options)


@draws
def avg_pool(rng):
    count = rng.randint(1, 3)
    options = window(rng, count) | dict(count_include_pad=rng.random() < 0.5)
    return both(
        "avg_pool", getattr(functional, f"avg_pool{count}d"), [image(rng, count)], **options
    )


@draws
def adaptive_pool(rng):
    count, kind = rng.randint(1, 3), rng.choice(["avg", "max"])
    reference = getattr(functional, f"adaptive_{kind}_pool{count}d")
    args = [sizes(rng, count, 1, 9)] + [True] * (kind == "max")
    return both(f"adaptive_{kind}_pool", reference, [image(rng, count)], *args)


@draws
def interpolate(rng):
    modes = ["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear"]
    mode = rng.choice(modes)
    count = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, rng.randint(1, 3))
    factors = [rng.choice([0.6, 1.0, 1.1, 1.5, 2.0, 3.0]) for _ in range(count)]
    options = rng.choice([dict(size=sizes(rng, count, 1, 12)), dict(scale_factor=factors)])
    if mode in modes[3:]:
        options |= dict(align_corners=rng.random() < 0.4)
        options |= dict(antialias=count == 2 and rng.random() < 0.4)
    return both("interpolate", functional.interpolate, [image(rng, count)], mode=mode, **options)


@draws
def grid_sample(rng):
    mode = rng.choice(["bilinear", "nearest", "bicubic"])
    count = 2 if mode == "bicubic" else rng.randint(2, 3)
    args = mode, rng.choice(["zeros", "border", "reflection"]), rng.random() < 0.5
    shape = image(rng, count)
    return (
        [shape, [shape[0], *sizes(rng, count, 1, 3), count]],
        lambda x, grid: ops.grid_sample(x, grid, *args),
        channels_first(functional.grid_sample, *args),
    )


@draws
def conv1d(rng):
    (groups, width, stride, dilation), side = sizes(rng, 4, 1, 3), rng.randint(0, 2)
    batch, length, channels = image(rng, 1)
    return (
        [[batch, length, groups * channels], [width, channels, 2 * groups], [2 * groups]],
        lambda x, w, b: ops.conv1d(x, w, stride, dilation, (side, side), groups, b),
        channels_first(
            lambda x, w, b: functional.conv1d(
                x, w.permute(2, 1, 0), b, stride, side, dilation, groups
            )
        ),
    )


@draws
def group_norm(rng):
    groups, shape = rng.randint(1, 3), image(rng, rng.randint(1, 2))
    shape[-1] *= groups
    return both("group_norm", functional.group_norm, [shape], groups)


@draws
def reduction(rng):
    name, shape = rng.choice(["var", "std", "prod"]), sizes(rng, rng.randint(1, 3))
    axis = rng.randrange(-len(shape), len(shape))
    options = {} if name == "prod" else dict(correction=rng.randint(0, 2))
    return (
        [shape],
        lambda x: getattr(ops, name)(x, axis, **options),
        lambda x: getattr(torch, name)(x, axis, keepdim=True, **options),
    )


@draws
def rearrangement(rng):
    axis = rng.randrange(-3, 3)
    name, *args = rng.choice(
        [
            ("cumprod", axis),
            ("flip", [axis]),
            ("roll", rng.randint(-9, 9), axis),
            ("roll", rng.randint(-9, 9)),
            ("tril", rng.randint(-7, 7)),
            ("triu", rng.randint(-7, 7)),
            ("repeat", sizes(rng, rng.randint(3, 4), 0, 2)),
            ("topk", rng.randint(0, 2), axis, rng.random() < 0.5),
        ]
    )
    return (
        [sizes(rng, 3)],
        lambda x: getattr(ops, name)(x, *args),
        lambda x: getattr(x, name)(*args),
    )


@draws
def product(rng):
    (m, k, n), beta = sizes(rng, 3, 0, 4), rng.choice([0, 1, -0.5])
    return (
        [[m, k], [n, k], [n]],
        lambda x, w, b: (ops.linear(x, w, b), ops.addmm(b, x, w.T, beta, 2), ops.mse_loss(x, -x)),
        lambda x, w, b: (
            functional.linear(x, w, b),
            torch.addmm(b, x, w.T, beta=beta, alpha=2),
            functional.mse_loss(x, -x),
        ),
    )


@draws
def attention(rng):
    (groups, share, width), (queries, keys) = sizes(rng, 3, 1, 3), sizes(rng, 2)
    options = dict(is_causal=rng.random() < 0.5, enable_gqa=True, scale=rng.choice([None, 0.7]))
    shapes = [[2, groups * share, queries, width], [2, groups, keys, width], [2, groups, keys, 3]]
    return (
        shapes + [[queries, keys]] * (not options["is_causal"]),
        lambda *xs: ops.scaled_dot_product_attention(*xs, **options),
        lambda *xs: functional.scaled_dot_product_attention(*xs, **options),
    )


def accepted_draw(draw, rng):
    """Arguments that PyTorch accepts, with its results and the gradients of their sines."""
    while True:
        shapes, ours, theirs = draw(rng)
        generator = np.random.default_rng(rng.getrandbits(32))
        arrays = [generator.standard_normal(shape) for shape in shapes]
        inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
        try:
            results = as_list(theirs(*inputs))
        except (RuntimeError, ValueError, IndexError):
            continue
        loss = sum(y.sin().sum() for y in results if y.is_floating_point())
        if loss.isinf() or loss.isnan():
            return arrays, ours, results, None
        return arrays, ours, results, torch.autograd.grad(loss, inputs, materialize_grads=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("seed", range(20) if LONG else [1])
@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw.__name__)
def test_against_pytorch(draw, seed):
    arrays, ours, expected, gradients = accepted_draw(draw, random.Random(seed))

    def loss(*xs):
        floats = (y for y in as_list(ours(*xs)) if y.dtype.is_float())
        return sum(ops.reshape(ops.sum(ops.sin(y), None), []) for y in floats)

    def function(*xs):
        slopes = dsl.grad(loss, tuple(range(len(xs))))(*xs) if gradients else ()
        return *as_list(ours(*xs)), *slopes

    # Equal sizes share a name. Those of last axes stay static, since they are often parameters.
    static = {1, *(x.shape[-1] for x in arrays)}
    types = [
        dsl.TensorType(dsl.DType.float64, [n if n in static else f"n{n}" for n in x.shape])
        for x in arrays
    ]
    got = dsl.graph(function, inputs=types if seed % 2 else None)(*arrays)
    for y, want in zip(got, [*expected, *(gradients or ())], strict=True):
        np.testing.assert_allclose(y, want.detach().numpy(), 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        # PyTorch's fifth argument is dropout_p.
        (lambda x: ops.scaled_dot_product_attention(x, x, x, None, 0.0, True), "is_causal must"),
        (lambda x: ops.rope(x, base="high"), "base must be"),
        (lambda x: ops.rope(x, rotary_dim=3), "must be even"),
        (lambda x: ops.rope(x, rotary_dim=6), "fit the last axis"),
        (lambda x: ops.celu(x, None), "alpha must be"),
        (lambda x: ops.interpolate(x, scale_factor=(None, 2)), "positive scale factors"),
        (lambda x: ops.polygamma(21, x), "from 0 to 20"),
        (lambda x: ops.repeat(x, [2]), "one count for each"),
        (lambda x: ops.index_copy(x, x, np.arange(2)), "the source must have the shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(errors.OpweaveError, match=message):
        dsl.graph(call)(np.ones((1, 2, 3, 4), np.float32))
