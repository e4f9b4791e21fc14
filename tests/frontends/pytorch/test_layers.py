"""Layers with lowerings of their own: values and gradients beside eager mode's."""

import copy

import pytest
import torch
from effort import LONG
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree

from opweave.frontends.pytorch import from_exported, reporting

pytestmark = pytest.mark.usefixtures("fresh", "tracing_rnns")


def strict(model, **settings):
    return torch.compile(model, backend="opweave", options={"fallback": False}, **settings)


def outcome(model, run, args):
    """The results, every gradient, and the buffers afterwards."""
    results = _pytree.tree_leaves(run(*args))
    leaves = [x for x in (*model.parameters(), *_pytree.tree_leaves(args)) if x.requires_grad]
    loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in results)
    return results, torch.autograd.grad(loss, leaves), [*model.buffers()]


def check(model, *calls, **settings):
    twin = copy.deepcopy(model)
    compiled = strict(model, **settings)
    for args in calls:
        assert_close(
            outcome(model, compiled, args), outcome(twin, twin, args), rtol=2e-4, atol=2e-4
        )


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


RECURRENT = {
    "gru": lambda: nn.GRU(5, 7, bidirectional=True, batch_first=True),
    "lstm": lambda: nn.LSTM(5, 9, 2),
    "projected": lambda: nn.LSTM(5, 9, proj_size=4, bidirectional=True, bias=False),
    "tanh": lambda: nn.RNN(5, 70, bias=False),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", RECURRENT if LONG else ["gru", "lstm", "tanh"])
def test_a_recurrent_layer_is_one_loop_for_every_length(name):
    with reporting() as report:
        check(RECURRENT[name](), [randn(6, 3, 5)], [randn(4, 8, 5)], dynamic=True)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]


def test_initial_states_get_gradients():
    check(nn.LSTM(5, 6), [randn(1, 5), (randn(1, 6), randn(1, 6))])


def test_dropout_acts_between_recurrent_layers():
    model, x = nn.GRU(4, 4, 2, dropout=1.0), torch.randn(3, 2, 4)
    with torch.no_grad():
        assert_close(strict(model)(x), model(x))


def test_other_backends_get_pytorchs_own_recurrent_layers():
    model, x = nn.RNN(4, 4), torch.randn(2, 2, 4)
    with torch.no_grad():
        assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


def test_an_exported_gru_is_a_loop():
    model, x = nn.GRU(4, 5), torch.randn(6, 2, 4)
    graph = from_exported(torch.export.export(model, (x,)))
    assert_close(torch.from_dlpack(graph(x.numpy())[0]), model(x)[0])
    assert "ow.while" in graph.mlir()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    model = nn.EmbeddingBag(9, 5, mode=mode, padding_idx=3, include_last_offset=mode == "mean")
    index, offsets = torch.tensor([1, 3, 1, 8, 3, 0, 4, 4]), torch.tensor([0, 3, 3, 4, 5, 8])
    check(model, [index, offsets, *[randn(8)] * (mode == "sum")])


def test_an_embedding_bag_with_a_fallback_in_its_gradient():
    model, index = nn.EmbeddingBag(9, 5, scale_grad_by_freq=True), torch.randint(9, (4, 3))
    compiled = torch.compile(model, backend="opweave")
    assert_close(outcome(model, compiled, [index]), outcome(model, model, [index]))


def test_a_convolutional_block_saves_two_tensors_with_their_channels_last():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU6()),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.MaxPool2d(2)),
    )
    x, shapes = randn(2, 3, 9, 11), []
    check(model, [x])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda y: shapes.append(y.shape) or y, lambda y: y
    ):
        strict(model)(x)
    assert shapes.count((2, 9, 11, 16)) == 2 and (2, 16, 9, 11) not in shapes


def test_a_bias_may_change_before_the_backward_pass_that_recomputes_from_it():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.SiLU()), randn(32, 4)
    (expected,), y = torch.autograd.grad(model(x).sum(), x), strict(model)(x)
    with torch.no_grad():
        model[0].bias += 1
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


NORMS = {
    "large batch": (lambda: nn.BatchNorm2d(5, momentum=0.3), (3, 5, 90, 100)),
    "no weights": (lambda: nn.BatchNorm1d(5, affine=False), (3, 5, 4)),
    "fixed statistics": (lambda: nn.BatchNorm2d(5).eval(), (3, 5, 2, 4)),
    "groups": (lambda: nn.GroupNorm(3, 6), (2, 6, 4, 5)),
    "groups of numbers": (lambda: nn.GroupNorm(2, 8, affine=False), (3, 8)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_over_channels(name):
    build, shape = NORMS[name]
    model = build()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    twin, x = copy.deepcopy(model).double(), randn(*shape) + 30
    found, expected = outcome(model, strict(model), [x]), outcome(twin, twin, [x.double()])
    assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)
