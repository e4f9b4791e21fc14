"""`torch.compile` with its regions on a GPU, and its tensors on the CPU."""

import torch
from torch import nn
from torch.testing import assert_close


def on(device, model, **settings):
    torch._dynamo.reset()
    options = {"fallback": False, "device": device}
    return torch.compile(model, backend="opweave", options=options, **settings)


def test_inference_and_gradients(device):
    torch.manual_seed(0)
    layers = nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(6, 5), nn.LayerNorm(5)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8)
    compiled, parameters = on(device, model), list(model.parameters())
    found, expected = (torch.autograd.grad(f(x).sin().sum(), parameters) for f in (compiled, model))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


def test_an_updated_input_comes_back(device):
    def step(cache, positions, rows):
        return cache.index_copy_(0, positions, rows).sum(0) * rows.shape[0]

    cache, expected = torch.zeros(5, 8), torch.zeros(5, 8)
    args = torch.tensor([0, 4, 2]), torch.randn(3, 8)
    found = on(device, step, dynamic=True)(cache, *args)
    assert_close((found, cache), (step(expected, *args), expected))


@torch.no_grad()
def test_parameters_are_live_unless_they_are_frozen(device):
    torch.manual_seed(0)
    table, rows = nn.Embedding(100, 64), torch.tensor([0, 99])
    live, first = on(device, table), table(rows)
    frozen = torch.compile(table, backend="opweave", options={"device": device, "freeze": True})
    for _ in range(2):
        assert_close((live(rows), frozen(rows)), (table(rows), first))
        table.weight.data[0] = 7
