"""The Core ATen set and the rows of the ATen list. test_kernels.py counts what patterns launch."""

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from opweave.cli.support_matrix import read_list
from opweave.frontends.pytorch import reporting
from opweave.frontends.pytorch.decompositions import decompositions
from opweave.frontends.pytorch.lowerings import LOWERINGS

aten = torch.ops.aten
torch.manual_seed(0)
X, Y, SQUARE, GAIN = torch.randn(4, 16), torch.randn(4, 16), torch.randn(16, 16), torch.randn(16)
IMAGE, FILTER, IDS = torch.randn(2, 4, 7, 6), torch.randn(16, 2, 3, 3), torch.tensor([3, 0])


def rms_norm(x):
    return GAIN * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6).expand_as(x))


def rope(x):
    with torch.no_grad():
        cos, sin = Y.cos(), Y.sin()
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin


def checked(x):
    aten._assert_tensor_metadata(x, dtype=torch.float32)
    return x


ROWS = {
    "aten.conv2d.default": lambda x: aten.conv2d(IMAGE, FILTER, GAIN, [2, 1], [1, 1], [1, 1], 2),
    "aten.batch_norm.default": lambda x: functional.batch_norm(x, Y[0], Y[1].abs(), GAIN, Y[2]),
    "aten.relu.default": aten.relu,
    "aten.relu_.default": lambda x: aten.relu_(x - 1),
    "aten.max_pool2d.default": lambda x: aten.max_pool2d(IMAGE, [3, 2], [2, 2], [1, 0]),
    "aten.adaptive_avg_pool2d.default": lambda x: aten.adaptive_avg_pool2d(IMAGE, [3, 4]),
    "aten.linear.default": lambda x: aten.linear(x, SQUARE, GAIN),
    "aten.matmul.default": lambda x: aten.matmul(IMAGE, IMAGE.mT),
    "aten.addmm.default": lambda x: aten.addmm(Y, x, SQUARE, beta=2, alpha=-1),
    "aten.t.default": lambda x: aten.t(x) + 1,
    "aten.silu.default": aten.silu,
    "aten.neg.default": aten.neg,
    "aten.rsqrt.default": lambda x: aten.rsqrt(x.abs()),
    "aten.cos.default": aten.cos,
    "aten.sin.default": aten.sin,
    "aten.pow.Tensor_Scalar": lambda x: aten.pow(x, 3),
    "aten.add.Tensor": lambda x: x + GAIN,
    "aten.add_.Tensor": lambda x: aten.add_(x * 2, Y),
    "aten.mul.Tensor": lambda x: x * GAIN,
    "aten.div.Tensor": lambda x: x / GAIN,
    "aten.add.Tensor (scalar)": lambda x: x + 2.5,
    "aten.mul.Tensor (scalar)": lambda x: x * 2.5,
    "aten.full.default": lambda x: torch.full([4, 16], 1.5),
    "aten.embedding.default": lambda x: aten.embedding(x, IDS),
    "aten.transpose.int": lambda x: IMAGE.transpose(1, 3).contiguous(),
    "aten.cat.default": lambda x: aten.cat([x, Y], 1),
    "aten.slice.Tensor": lambda x: x[:, 1:-2:3] + 1,
    "aten.expand.default": lambda x: GAIN.expand(4, 16).clone(),
    "aten.index_copy.default": lambda x: aten.index_copy(x, 0, IDS, Y[:2]),
    "aten.softmax.int": lambda x: aten.softmax(x, 0),
    "aten.mean.dim": lambda x: aten.mean(x, [-1]),
    "wrap_with_set_grad_enabled": rope,
    "RMSNorm": rms_norm,
    "SiLU+Gate": lambda x: functional.silu(x) * Y,
    "Masked Softmax": lambda x: (x + GAIN).softmax(-1),
    "Add+ReLU": lambda x: (x + Y).relu(),
}
ALIASES = {
    "aten.reshape.default": lambda x: x.reshape(2, 32),
    "aten.view.default": lambda x: x.view(2, 2, 16),
    "aten.flatten.using_ints": lambda x: x.flatten(1),
    "aten.contiguous.default": lambda x: x.contiguous(),
    "aten.unsqueeze.default": lambda x: x.unsqueeze(0),
    "aten.alias.default": aten.alias,
    "aten.detach_.default": lambda x: x.detach(),
    "aten.to.dtype": lambda x: x.to(torch.float32),
    "aten.dropout.default": lambda x: functional.dropout(x, 0.5, training=False),
    "<built-in function getitem>": lambda x: x.unbind()[0],
    "aten._assert_tensor_metadata.default": checked,
}


def kernels_of(function, *args):
    torch._dynamo.reset()
    options = {"fallback": False, "freeze": True}
    compiled = torch.compile(function, backend="opweave", fullgraph=True, options=options)
    with torch.no_grad(), reporting() as report:
        assert_close(compiled(*args), function(*args), rtol=1e-5, atol=1e-5)
    return [kernel for region in report.regions for kernel in region.kernels]


def test_every_core_op_has_a_lowering_or_becomes_ops_that_do():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    every = (getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts)
    core = {op for op in every if torch.Tag.core in op.tags}
    # AOTAutograd expands the composite ones, and gives each that mutates its functional form.
    left = {op for op in core if not (op._can_decompose() or op._schema.is_mutable)}
    assert len(left) > 150
    assert left <= {*LOWERINGS, *decompositions()}


def test_every_row_has_a_case():
    assert {*ROWS, *ALIASES} == set(read_list("aten"))


def test_the_ops_match_eager():
    assert kernels_of(lambda x: [row(x) for row in ROWS.values()], X)


def test_aliases_and_a_transpose_launch_nothing():
    def chain(x):
        x = x @ SQUARE.t()
        for alias in ALIASES.values():
            x = alias(x)
        return x

    assert len(kernels_of(chain, X)) == 1


def test_batch_norms_and_changes_of_layout_launch_nothing():
    layers = [(nn.Conv2d(c, 16, 1), nn.BatchNorm2d(16), nn.ReLU()) for c in (4, 16, 16)]
    model = nn.Sequential(*(layer for block in layers for layer in block))
    model(IMAGE)  # Moves the statistics.
    kernels = kernels_of(model.eval(), IMAGE.to(memory_format=torch.channels_last))
    assert len(kernels) == 3
