"""`torch.export` programs as graphs."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from opweave import dsl
from opweave.frontends.pytorch import UnsupportedError, from_exported


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x, power, *, shift):
        with torch.no_grad():
            wave = shift.cos()
        pooled = self.norm(self.conv(x)).mean(-1)
        return {"logits": self.head(pooled) ** power + wave, "parts": [pooled, x.flatten(1)]}


def test_a_program_runs_at_any_size_and_then_without_pytorch(tmp_path):
    model, shift = Model().eval(), torch.randn(3)
    sizes = {
        "x": {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},
        "power": None,
        "shift": None,
    }
    program = torch.export.export(
        model, (torch.randn(4, 2, 9), 2), {"shift": shift}, dynamic_shapes=sizes
    )
    graph, x = from_exported(program), torch.randn(7, 2, 5)
    with torch.no_grad():
        expected = model(x, 2, shift=shift)
    found = graph(x.numpy(), shift=shift)
    assert_allclose(found["logits"], expected["logits"], atol=1e-5)
    assert_array_equal(found["parts"][1], expected["parts"][1])

    graph.compile().save(tmp_path / "model.ow")
    np.savez(tmp_path / "io.npz", x=x, shift=shift, logits=expected["logits"])
    script = """
import sys, numpy as np, opweave.runtime
io = np.load("io.npz")
logits = opweave.runtime.load("model.ow")(io["x"], io["shift"])["logits"]
assert np.allclose(logits, io["logits"], atol=1e-5) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, cache):
        self.total += x
        cache[1] = self.total
        return self.total * 2 + torch.rand(3).floor()


def test_updated_tensors_become_buffers_and_randomness_takes_a_seed():
    graph = from_exported(torch.export.export(Counter(), (torch.ones(3), torch.zeros(2, 3))))
    cache, total = dsl.Buffer(np.zeros((2, 3), np.float32)), dsl.Buffer(np.zeros(3, np.float32))
    results = [graph(np.ones(3, np.float32), cache, {"total": total}, seed) for seed in (0, 1)]
    assert_array_equal(results, [[2] * 3, [4] * 3])
    assert_array_equal(cache, [[0] * 3, [2] * 3])


def test_what_cannot_convert_is_named():
    class Exponential(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x)

    with pytest.raises(UnsupportedError, match="linalg_matrix_exp"):
        from_exported(torch.export.export(Exponential(), (torch.eye(3),)))
    with pytest.raises(TypeError, match="takes an ExportedProgram, not a Exponential"):
        from_exported(Exponential())
