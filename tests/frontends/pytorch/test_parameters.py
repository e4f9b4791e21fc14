"""Parameters and buffers under `torch.compile`: live by default, and a snapshot with `freeze`."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from opweave import dsl
from opweave.errors import ArgumentError, DerivativeError
from opweave.frontends.pytorch import frozen as snapshots
from opweave.frontends.pytorch import reporting
from opweave.frontends.pytorch.narrowing import stored_form

pytestmark = pytest.mark.usefixtures("fresh")


def live(model, **options):
    return torch.compile(model, backend="opweave", options={"fallback": False, **options})


def frozen(model):
    return live(model, freeze=True)


@torch.no_grad()
def shift(model):
    for tensor in model.state_dict().values():
        tensor.data += 1


def test_each_call_reads_the_present_parameters():
    layer, x = nn.Linear(64, 64), torch.randn(4, 64)
    compiled = live(layer)

    def step(**kind):
        layer(x).square().sum().backward()
        torch.optim.Adam(layer.parameters(), 0.1, **kind).step()

    changes = [
        lambda: step(fused=True),
        lambda: step(foreach=True),
        lambda: layer.weight.data[0].fill_(7),
        lambda: layer.weight.detach().numpy()[-1].fill(0),
        lambda: setattr(layer.weight, "data", torch.randn(64, 64)),
        lambda: layer.load_state_dict(nn.Linear(64, 64).state_dict()),
        lambda: layer.load_state_dict(nn.Linear(64, 64).state_dict(), assign=True),
        lambda: prune.remove(prune.l1_unstructured(layer, "weight", 5), "weight"),
    ]
    with reporting() as report:
        for change in changes:
            change()
            with torch.no_grad():
                assert_close(compiled(x), layer(x), rtol=1e-4, atol=1e-4)
    assert len(report.graphs) == 1


def test_captured_tensors_are_live():
    closed, array = torch.ones(3), np.ones(3, np.float32)

    @torch.compiler.allow_in_graph
    def borrowing(x):
        return x * torch.from_numpy(array) + torch.tensor([1.0, 2, 3])

    @torch._dynamo.nonstrict_trace
    def opaque(x):
        return x * closed

    def mix(x):
        return borrowing(x), opaque(x), x + closed

    compiled, x = live(mix), torch.randn(3)
    for _ in range(2):
        assert_close(compiled(x), mix(x))
        closed.data += 1
        array += 2


@torch.no_grad()
def test_live_parameters_cross_without_a_copy(monkeypatch):
    seen, call = [], dsl.Executable.__call__

    def spy(executable, *args):
        seen.extend(x.ctypes.data for x in args)
        return call(executable, *args)

    monkeypatch.setattr(dsl.Executable, "__call__", spy)
    layer, x = nn.Linear(32, 16), torch.randn(4, 32)
    with reporting() as report:
        live(layer)(x)
    assert sorted(seen) == sorted(t.data_ptr() for t in (x, *layer.parameters()))
    assert len(report.regions[0].kernels) == 1


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.few, self.many = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("offset", torch.randn(8))

    def forward(self, x):
        return (self.few if len(x) < 5 else self.many)(x) + self.offset


@torch.no_grad()
def test_one_snapshot_serves_every_later_graph():
    model = Branches()
    compiled, first = frozen(model), copy.deepcopy(model)
    for rows in (2, 2, 3, 7):
        x = torch.randn(rows, 8)
        assert_close(compiled(x), first(x))
        shift(model)
        model.few.weight.data = torch.randn(8, 8)
    torch._dynamo.reset()
    with torch.enable_grad():
        assert_close(compiled(x), first(x))


@torch.no_grad()
def test_each_module_and_each_compile_has_its_own_snapshot():
    layers, x = [nn.Linear(8, 8), nn.Linear(8, 8)], torch.randn(4, 8)
    shared, first = frozen(lambda layer, x: layer(x)), [layer(x) for layer in layers]
    earlier = frozen(layers[0])
    earlier(x)
    for _ in range(2):
        assert_close([shared(layer, x) for layer in layers], first)
        for layer in layers:
            shift(layer)
        assert_close((frozen(layers[0])(x), live(layers[0])(x)), (layers[0](x),) * 2)
    assert_close(earlier(x), first[0])


@torch.no_grad()
def test_a_snapshot_is_freed_with_its_module(monkeypatch):
    executables, call = weakref.WeakSet(), dsl.Executable.__call__

    def spy(executable, *args):
        executables.add(executable)
        return call(executable, *args)

    monkeypatch.setattr(dsl.Executable, "__call__", spy)
    compiled, x = frozen(lambda layer, x: layer(x)), torch.randn(4, 8)
    gc.collect()
    before, layer = len(snapshots._copies), nn.Linear(8, 8)
    compiled(layer, x)
    assert (len(snapshots._copies), len(executables)) == (before + 2, 1)
    del layer
    for _ in range(2):  # The second frees what the first one's callbacks let go of.
        gc.collect()
    assert (len(snapshots._copies), len(executables)) == (before, 0)


@torch.no_grad()
def test_parameters_that_are_made_for_each_call_stop_being_packed():
    compiled, x = frozen(lambda layer, x: layer(x)), torch.randn(4, 8)
    with reporting() as report:
        for _ in range(8):
            layer = nn.Linear(8, 8)
            assert_close(compiled(layer, x), layer(x))
    assert len(report.graphs) < 8


@torch.no_grad()
def test_freezing_folds_batch_norm_and_a_written_buffer_stays_live():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    compiled, twin, x = frozen(model), copy.deepcopy(model), torch.randn(2, 3, 5, 5)
    with reporting() as report:
        live(model)(x)
        for is_training in (False, True, False):
            model.train(is_training), twin.train(is_training)
            assert_close(compiled(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())
    assert len(report.regions[1].kernels) < len(report.regions[0].kernels)


@torch.no_grad()
def test_a_buffer_that_is_written_through_a_view_stays_live():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(4))

        def forward(self, x):
            seen, first = x + self.counts, self.counts[:2]
            torch._dynamo.graph_break()
            first.add_(1)
            return seen

    model, twin, x = Counter(), Counter(), torch.randn(4)
    compiled = frozen(model)
    for _ in range(3):
        assert_close((compiled(x), model.counts), (twin(x), twin.counts))


def test_a_frozen_parameter_has_a_gradient_only_while_it_equals_its_snapshot():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    compiled, first = frozen(layer), copy.deepcopy(layer)

    def gradients(run, *inputs):
        return torch.autograd.grad(run(x).square().sum(), inputs)

    assert_close(gradients(compiled, x, layer.weight), gradients(first, x, first.weight))
    shift(layer)
    assert_close(gradients(compiled, x), gradients(first, x))
    with pytest.raises(DerivativeError, match="weight needs a gradient, but has changed"):
        compiled(x).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad is None


@torch.no_grad()
def test_a_snapshot_of_another_dtype_is_refused():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    compiled = frozen(layer)
    compiled(x)
    layer.double()
    with pytest.raises(ArgumentError, match=r"frozen as torch\.float32.* now torch\.float64"):
        compiled(x.double())


@torch.no_grad()
def test_a_weight_is_kept_as_bf16_only_if_that_is_exact():
    table = nn.Embedding(300, 256).bfloat16().float()
    ids, stored = torch.tensor([299, 7]), []

    def tied(ids):
        return table(ids), table(ids).sin() @ table.weight.t()

    for _ in range(2):
        rows, logits = frozen(tied)(ids)
        assert torch.equal(rows, table(ids))
        assert_close(logits, tied(ids)[1], rtol=1e-5, atol=1e-4)
        node = torch.fx.Graph().placeholder("weight")
        stored.append(stored_form(node, table.weight).dtype.name)
        table.weight[299, 255] += 2**-12
    assert stored == ["bfloat16", "float32"]
