"""What `torch.compile` meets only with CUDA tensors, by CPU tensors and a stand-in driver."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from opweave import dsl
from opweave.frontends.pytorch.fused_attention import unfused_with_dropout
from opweave.runtime.gpu import dlpack

aten = torch.ops.aten
FUSED = {
    "flash": lambda q, k, v, _: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True),
    "efficient": lambda *x: aten._scaled_dot_product_efficient_attention(*x, True, 0.0, True),
    "cudnn": lambda *x: aten._scaled_dot_product_cudnn_attention(*x, True, 0.0, True),
}


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="opweave", options={"fallback": False} | options)


@pytest.mark.parametrize("kind", FUSED)
def test_fused_attention_and_its_gradients(kind):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, n, 8, requires_grad=True) for n in (5, 16, 16))
    bias = torch.randn(2, 3, 5, 16, requires_grad=kind == "efficient") * (kind != "flash")
    hidden = torch.ones(5, 16, dtype=torch.bool).triu(12 if kind == "flash" else 1)
    found = compiled(lambda *x: FUSED[kind](*x)[0])(q, k, v, bias)
    wanted = scaled_dot_product_attention(q, k, v, bias.masked_fill(hidden, -torch.inf))
    inputs = [x for x in (q, k, v, bias) if x.requires_grad]
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (found, wanted)))


def test_only_attention_with_dropout_is_unfused(monkeypatch):
    from opweave.frontends.pytorch import fused_attention

    forced, real = [], fused_attention.sdpa_kernel
    monkeypatch.setattr(fused_attention, "sdpa_kernel", lambda x: forced.append(x) or real(x))
    q = torch.randn(1, 2, 4, 8)
    for dropout in (0.0, 0.5):
        with unfused_with_dropout(), torch._dispatch.python.enable_python_dispatcher():
            assert scaled_dot_product_attention(q, q, q, None, dropout).shape == q.shape
        assert bool(forced) == bool(dropout)


def test_an_op_that_only_cuda_keeps_whole_is_decomposed(monkeypatch):
    from opweave.frontends.pytorch.decompositions import decompositions

    real, op = torch._C._dispatch_has_kernel_for_dispatch_key, aten._fused_rms_norm.default
    monkeypatch.setattr(
        torch._C,
        "_dispatch_has_kernel_for_dispatch_key",
        lambda *x: x == (op.name(), "CUDA") or real(*x),
    )
    assert op in decompositions.__wrapped__()


def test_a_seed_is_drawn_on_the_cpu_under_any_default_device():
    draw, x = compiled(torch.rand_like), torch.zeros(100)
    with torch.device("meta"):
        assert 0.2 < draw(x).mean() < 0.8


def test_a_cache_on_the_second_gpu_is_updated_where_it_is(driver, monkeypatch):
    driver.count, driver.on_launch, current = 2, driver.simulate, [0]
    step = compiled(lambda cache, at, rows: cache.index_copy_(0, at, rows)[0] + 1, device="cuda:1")
    at, rows = torch.tensor([3]), torch.ones(1, 8)
    step(torch.zeros(512, 8), at, rows)
    owner = dsl.Buffer(np.zeros((512, 8), np.float32), "cuda:1")
    start = owner._data.address - driver.memory.ctypes.data
    cache = torch.from_numpy(driver.memory[start : start + 512 * 32].view("f4").reshape(512, 8))

    def is_cuda(tensor):
        return driver.holds(tensor.data_ptr(), 1)

    @contextlib.contextmanager
    def device(number):
        current.append(number)
        yield
        current.pop()

    def export(tensor, stream, real=torch.Tensor.__dlpack__):
        assert current[-1] == 1, "PyTorch exports only from the current device"
        head = dlpack._head(capsule := real(tensor))
        head.device_type, head.device_id = dlpack.CUDA, 1
        return capsule

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_cuda), raising=False)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", export)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda x: (1 + is_cuda(x), 1))
    driver.calls.clear()
    step(cache, at, rows)
    assert np.asarray(owner).sum(1).nonzero()[0].tolist() == [3]
    assert "cuMemcpyDtoDAsync" not in driver.calls
