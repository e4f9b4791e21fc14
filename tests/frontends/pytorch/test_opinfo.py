"""PyTorch's own sample inputs for its ops, compiled and compared with eager mode.

By default a few ops are drawn by seed. OPWEAVE_LONG_TESTS=1 runs them all, on more samples.
"""

import random

import pytest
import torch
from effort import LONG
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

from opweave.cli.support_matrix import read_list
from opweave.frontends.pytorch import reporting

SAMPLES = 6 if LONG else 3

# Their elements are unspecified or random, so only types, shapes and strides are compared.
UNSPECIFIED = ("empty", "new_empty", "resize", "rand", "normal", "uniform", "bernoulli", "cauchy")
UNSPECIFIED += (
    "exponential",
    "geometric",
    "log_normal",
    "multinomial",
    "svd_lowrank",
    "pca_lowrank",
)
RANDOM_LAYERS = ("dropout", "rrelu", "fractional_max_pool", "multi_head_attention")
FROM_DATA = ("nonzero", "repeat_interleave")  # Dynamo traces these only when asked to.
# In bf16, eager mode or Dynamo rounds their partial results, and so differs by more than an ulp.
ROUNDED_IN_STEPS = ("addbmm", "addcdiv", "nn.functional.conv_transpose", "grid_sampler")
ROUNDED_IN_STEPS += ("nn.functional.grid_sample",)
# These need a GPU or sparse tensors.
SKIPPED = ("jiterator", "sparse", "to_sparse", "torch.ops.aten._efficient", "torch.ops.aten._flash")


def is_random(info):
    return info.name.startswith(UNSPECIFIED) or any(part in info.name for part in RANDOM_LAYERS)


def cases(dtype, count, wanted=lambda info: True):
    infos = [i for i in op_db if dtype in i.supported_dtypes("cpu") and wanted(i)]
    infos = [info for info in infos if not info.name.startswith(SKIPPED)]
    if dtype is torch.bfloat16:
        infos = [info for info in infos if not info.name.startswith(ROUNDED_IN_STEPS)]
    chosen = infos if LONG else random.Random(str(dtype)).sample(infos, count)
    return [pytest.param(info, dtype, id=f"{info.full_name}-{dtype}") for info in chosen]


def samples_of(info, dtype, requires_grad=False):
    torch.manual_seed(0)
    every = list(info.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    every = [sample for sample in every if not sample.kwargs.get("dropout_p")]
    chosen = random.Random(0).sample(every, min(SAMPLES, len(every)))
    return [((sample.input, *sample.args), sample.kwargs) for sample in chosen]


def run_both(info, samples):
    """One graph for all samples."""

    # Its OpInfo wraps attention in a change of seed, which Dynamo cannot trace.
    is_attention = info.name == "nn.functional.scaled_dot_product_attention"
    op = torch.nn.functional.scaled_dot_product_attention if is_attention else info.op

    def apply(samples):
        return [op(*args, **kwargs) for args, kwargs in samples]

    torch._dynamo.reset()
    from_data = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=info.name in FROM_DATA)
    with from_data, reporting() as report:
        found = torch.compile(apply, backend="opweave", dynamic=False)(samples)
    return found, apply(samples), report


def plain(name):
    """One spelling for a layer, its function and its OpInfo."""
    name = name.rpartition(".")[2].replace("_", "").lower()
    return {"batchnorm2d": "batchnorm", "clip": "clamp", "slice": "getitem"}.get(name, name)


# PyTorch has no GEGLU or cbrt, nor the rows that are descriptions.
LISTED = {plain(row) for row in read_list("pytorch") if " " not in row} - {"geglu", "cbrt"}
LISTED -= {"rand"}  # It has no OpInfo.


def check_fallbacks(info, report):
    """A listed op has none. Another may, but not because its lowering went wrong."""
    for fallback in report.fallbacks:
        assert plain(info.name) not in LISTED or info.name.startswith("linalg"), fallback
        assert fallback.reason.startswith("it has no lowering"), fallback


def test_every_listed_op_is_swept():
    assert LISTED <= {plain(info.name) for info in op_db}


def without_signs(info, results):
    """Eigenvectors and singular vectors may have any sign, or any phase if they are complex."""
    if info.name in ("linalg.eig", "linalg.eigh"):
        return [(values, vectors.abs()) for values, vectors in results]
    if info.name in ("svd", "linalg.svd"):
        rows = [(u, s, v.mT if info.name == "svd" else v) for u, s, v in results]
        return [(u[..., : s.size(-1)].abs(), s, v[..., : s.size(-1), :].abs()) for u, s, v in rows]
    return results


def tolerance(dtype):
    if dtype in (torch.bfloat16, torch.float16):
        return {"rtol": 3e-2, "atol": 3e-2}
    return {"rtol": 1e-4, "atol": 3e-5}


def tensors_in(tree):
    return [x for x in _pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(
    ("info", "dtype"),
    [
        *cases(torch.float32, 5),
        *cases(torch.int64, 2),
        *cases(torch.bool, 1),
        *cases(torch.bfloat16, 1),
    ],
)
def test_results_match_eager(info, dtype):
    found, expected, report = run_both(info, samples_of(info, dtype))
    assert report.graphs or plain(info.name) not in LISTED, "Dynamo compiled nothing"
    if info.name in ("topk", "kthvalue") and dtype is not torch.float32:  # Ties have no order.
        found, expected = ([values for values, _ in pairs] for pairs in (found, expected))
    found, expected = (without_signs(info, results) for results in (found, expected))
    if is_random(info):
        found, expected = ([(x.shape, x.dtype) for x in tensors_in(t)] for t in (found, expected))
        assert found == expected
    else:
        found, expected = (_pytree.tree_leaves(tree) for tree in (found, expected))
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerance(dtype))
    check_fallbacks(info, report)


def is_differentiable(info):
    # At a matrix of zeros, any singular vectors give a subgradient of its norm.
    is_unique = info.full_name != "linalg.norm.subgradients_at_zero"
    return info.supports_autograd and is_unique and not is_random(info)


@pytest.mark.parametrize(("info", "dtype"), cases(torch.float32, 3, is_differentiable))
def test_gradients_match_eager(info, dtype):
    samples = samples_of(info, dtype, requires_grad=True)[:3]
    inputs = [x for x in tensors_in(samples) if x.requires_grad]

    def gradients(results):
        outputs = [x for x in tensors_in(without_signs(info, results)) if x.requires_grad]
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in outputs]
        if not outputs:
            return []
        return torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)

    with reporting() as report:
        found, expected = map(gradients, run_both(info, samples)[:2])
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance(dtype))
    check_fallbacks(info, report)
