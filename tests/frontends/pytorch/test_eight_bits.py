"""`quantize="int8"`, and PyTorch's own products with 8-bit and 4-bit weights."""

import os
import subprocess
import sys

import pytest
import torch
from effort import long
from torch import nn
from torch.testing import assert_close

from opweave.errors import ArgumentError
from opweave.frontends.pytorch import from_exported

aten = torch.ops.aten


pytestmark = pytest.mark.usefixtures("fresh", "no_grad")


def compiled(function, **options):
    return torch.compile(function, backend="opweave", options={"fallback": False, **options})


def rounded(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round().nan_to_num() * step


def test_rows_and_weights_are_rounded_to_8_bits():
    model = nn.Sequential(nn.Embedding(70, 80), nn.Linear(80, 90))
    model[0].weight[3] = 0
    ids = torch.tensor([[1, 3, 69], [5, 5, 0]])
    table, weight, bias = (x.double() for x in model.parameters())
    expected = (rounded(table)[ids] @ rounded(weight).T + bias).float()
    assert (expected - model(ids)).abs().max() > 1e-3
    assert_close(compiled(model, quantize="int8")(ids), expected)
    graph = from_exported(torch.export.export(model, (ids,)), quantize="int8")
    assert_close(torch.from_dlpack(graph(ids.numpy())), expected)


def test_a_saved_file_holds_only_the_bytes(tmp_path):
    program = torch.export.export(nn.Linear(512, 512), (torch.randn(4, 512),))
    from_exported(program, quantize="int8").compile().save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 2 * 512 * 512


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other():
    model, x = nn.Linear(80, 90), torch.randn(4, 80)
    x[1, 5], x[2, 7] = torch.nan, torch.inf
    found = compiled(model, quantize="int8")(x)
    assert not found[1:3].isfinite().any()
    assert_close(found[::3], model(x)[::3], rtol=0, atol=0.05)


def test_other_kinds_of_quantisation_are_refused():
    with pytest.raises(ArgumentError, match="int4"):
        from_exported(torch.export.export(nn.ReLU(), (torch.ones(1),)), quantize="int4")


def test_pytorchs_8_bit_weights():
    args = torch.randn(5, 64), torch.randint(-128, 128, (37, 64), dtype=torch.int8), torch.rand(37)
    product = aten._weight_int8pack_mm
    assert_close(compiled(lambda *xs: product(*xs))(*args), product(*args), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("outputs", [16, 176])
def test_pytorchs_4_bit_weights(outputs):
    levels = torch.randint(16, (outputs, 96), dtype=torch.int32)
    packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
    args = torch.randn(5, 96), packed, 32, torch.randn(3, outputs, 2)
    product = aten._weight_int4pack_mm_for_cpu
    assert_close(compiled(lambda *xs: product(*xs))(*args), product(*args), rtol=1e-4, atol=1e-3)


@long
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_4_bit_weights_as_other_cpus_pack_them(capability):
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_pytorchs_4_bit_weights"]
    subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)
