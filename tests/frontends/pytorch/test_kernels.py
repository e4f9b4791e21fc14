"""What the common patterns of a model cost, once PyTorch has decomposed them."""

import numpy as np
import pytest
import torch
from internals import plan_of
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional

from opweave import dsl
from opweave.frontends.pytorch import from_exported
from opweave.runtime import plan


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def converted(function, args):
    """The graph of `function`, and the kinds of step in its plan."""
    graph = from_exported(torch.export.export(Function(function), tuple(args)))
    planned = plan_of(graph)
    return graph, [type(step) for step in planned.steps]


def rope(x, cos, sin):
    return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin


def aliases(x):
    y = x.contiguous().view(2, 3, 2, 4).flatten(1, 2).unsqueeze(0).to(torch.float32)
    return functional.dropout(y.detach(), training=False).reshape(2, -1)


X, ROWS, ROW = (2, 3, 8), (3, 8), (8,)
PATTERNS = {
    "rms_norm": (lambda x, w: w * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()), [X, ROW], 1),
    "silu_with_gate": (lambda gate, up: functional.silu(gate) * up, [X, X], 1),
    "masked_softmax": (lambda x, mask: (x + mask).softmax(-1), [X, ROWS], 1),
    "add_with_relu": (lambda a, b: (a + b).relu_(), [X, X], 1),
    "rope": (rope, [X, ROWS, ROWS], 1),
    "transposed_matmul": (lambda a, b: a @ b.transpose(1, 2), [X, (2, 5, 8)], 1),
    "linear_of_t": (lambda b, x, w: torch.addmm(b, x, w.t()), [(5,), ROWS, (5, 8)], 1),
    "aliases": (aliases, [X], 0),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_launches(name):
    function, shapes, count = PATTERNS[name]
    torch.manual_seed(0)
    args = [torch.randn(shape) for shape in shapes]
    graph, steps = converted(function, args)
    assert steps.count(plan.Launch) == count
    assert_allclose(graph(*args), function(*args), 1e-5, 1e-6)


def test_index_copy_updates_a_cache_in_place():
    def step(cache, rows, positions, table):
        cache.index_copy_(1, positions, rows)
        return cache.sum(1) + table[positions[:2]]

    torch.manual_seed(0)
    cache, *rest = torch.zeros(2, 50, 8), torch.randn(X), torch.tensor([4, 9, 1]), torch.ones(10, 8)
    graph, steps = converted(step, [cache.clone(), *rest])
    assert plan.Copy not in steps
    buffer = dsl.Buffer(cache.numpy())
    assert_allclose(graph(buffer, *rest), step(cache, *rest), 1e-5, 1e-6)
    np.testing.assert_array_equal(buffer, cache)
