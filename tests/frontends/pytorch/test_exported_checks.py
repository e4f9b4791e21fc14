"""A graph from `torch.export` gives the program's values where that runs, and raises elsewhere."""

import io

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.export import Dim

from opweave import runtime
from opweave.errors import ArgumentError, CheckError, OpweaveError
from opweave.frontends.pytorch import from_exported


def export(forward, *args, sizes=None, **options):
    module = nn.Module()
    module.forward = forward
    return torch.export.export(module, args, dynamic_shapes=sizes, **options)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def ramp(n):
    return torch.arange(1.0, n + 1)


def agree(program, graph, *args):
    """Whether the program takes `args`. The graph must do the same."""
    try:
        expected = program.module()(*args)
    except (AssertionError, RuntimeError):
        with pytest.raises(OpweaveError):
            graph(*args)
        return False
    assert_allclose(graph(*args), expected)
    return True


SIZES = {
    "range": (lambda x: x * (2 if len(x.shape) else 3), Dim("n", min=5, max=9), [5, 6, 7, 8, 9]),
    "branch": (lambda x: x * (2 if x.shape[0] > 6 else 3), Dim.AUTO, [7, 8, 9, 10]),
    "remainder": (lambda x: x * (3 if x.shape[0] % 2 else 2), Dim.AUTO, [2, 4, 6, 8, 10]),
    "unequal": (lambda x: x * (3 if x.shape[0] == 4 else 2), Dim.AUTO, [2, 3, *range(5, 11)]),
    "derived": (lambda x: x.reshape(-1, 2).sum(1), 2 * Dim("n", min=3, max=9), [6, 8, 10]),
}


@pytest.mark.parametrize("through_a_file", [False, True])
@pytest.mark.parametrize(("forward", "size", "taken"), SIZES.values(), ids=SIZES)
def test_ranges_and_guards(forward, size, taken, through_a_file):
    program = export(forward, ramp(8), sizes=[{0: size}])
    graph = from_exported(reloaded(program) if through_a_file else program)
    assert [n for n in range(2, 11) if agree(program, graph, ramp(n))] == taken


def checked(x):
    torch._check(x.item() > 0)
    return x * 2


def settled(x):
    torch._check(x.item() == 3)
    return x * 2


def asserted(x):
    torch._assert_async(x > 0)
    return x * 2


def counted(x):
    found = torch.arange(5)[torch.arange(5) < x]
    torch._check(found.shape[0] >= 1)
    return found.sum()


@pytest.mark.parametrize("forward", [checked, settled, asserted, counted])
def test_checks_of_data_hold_in_a_graph_in_its_file_and_under_compile(forward, tmp_path):
    good, bad = torch.tensor(3), torch.tensor(-3)
    graph = from_exported(export(forward, good))
    graph.compile().save(tmp_path / "f.ow")
    torch._dynamo.reset()
    compiled = torch.compile(forward, backend="opweave", fullgraph=True)
    for f in (graph, runtime.load(tmp_path / "f.ow"), compiled):
        assert f(good).item() == forward(good).item()
        with pytest.raises(RuntimeError if f is compiled else CheckError):  # Or Dynamo's own.
            f(bad)


def test_dims_keep_their_names_and_relations():
    n = Dim("batch", max=50)
    program = export(lambda x, y: x + y[1:], ramp(4), ramp(5), sizes=[{0: n}, {0: n + 1}])
    graph = from_exported(program)
    assert [str(x.shape[0]) for x in graph.compile().inputs] == ["batch", "batch + 1"]
    assert [agree(program, graph, ramp(6), ramp(m)) for m in (7, 2)] == [True, False]


def test_an_argument_that_export_fixed_cannot_change():
    graph = from_exported(export(lambda x, power: x**power, ramp(3), 2))
    assert_array_equal([graph(ramp(3)), graph(ramp(3), 2)], [[1, 4, 9]] * 2)
    with pytest.raises(ArgumentError, match="power == 2"):
        graph(ramp(3), 3)


def test_the_weights_are_those_at_the_time_of_conversion():
    layer, x = nn.Linear(200, 200), torch.ones(1, 200)
    graph, expected = from_exported(torch.export.export(layer, (x,))), layer(x).detach()
    layer.weight.data += 1
    assert_allclose(graph(x), expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling_by_a_factor(mode):
    layer, x = nn.Upsample(scale_factor=1.5, mode=mode), torch.rand(1, 2, 4, 6)
    graph = from_exported(torch.export.export(layer, (x,), dynamic_shapes=[{3: Dim.AUTO}]))
    for given in (x, torch.rand(1, 2, 4, 9)):
        assert_allclose(np.asarray(graph(given)), layer(given), atol=1e-5)
