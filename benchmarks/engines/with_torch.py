"""PyTorch, eager and under torch.compile."""

from functools import partial

import torch
from torch.nn import functional

from . import Ops, Program

# Entered once for the life of the process, so that no timed call pays for it.
INFERENCE = torch.inference_mode()


class TorchOps(Ops):
    relu, sigmoid, sin, rsqrt = map(
        staticmethod, (torch.relu, torch.sigmoid, torch.sin, torch.rsqrt)
    )
    reshape, permute, split, mean_all = map(
        staticmethod, (torch.reshape, torch.permute, torch.split, torch.mean)
    )

    def linear(self, x, w, b):
        return torch.addmm(b, x, w)

    def gelu(self, x):
        return functional.gelu(x, approximate="tanh")

    def softmax(self, x):
        return torch.softmax(x, -1)

    def log_softmax(self, x):
        return torch.log_softmax(x, -1)

    def layer_norm(self, x, gamma, beta, epsilon):
        return functional.layer_norm(x, gamma.shape, gamma, beta, epsilon)

    def sum(self, x, axis):
        return x.sum(axis, keepdim=True)

    def mean(self, x, axis):
        return x.mean(axis, keepdim=True)

    def take(self, table, ids):
        return functional.embedding(ids, table)

    def causal_attention(self, q, k, v, shape):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def from_nhwc(self, image):
        return image.permute(0, 3, 1, 2)

    def conv(self, x, w, b, stride, pad):
        return functional.conv2d(x, w, b, stride, pad)

    def max_pool(self, x, size, stride, pad):
        return functional.max_pool2d(x, size, stride, pad)

    def global_pool(self, x):
        return x.mean((2, 3))

    def value_and_grad(self, fn, params):
        params = {name: p.detach().requires_grad_() for name, p in params.items()}
        loss = fn(params)
        return loss.detach(), dict(
            zip(params, torch.autograd.grad(loss, list(params.values())), strict=False)
        )

    def sgd(self, params, grads, rate):
        torch._foreach_add_(list(params.values()), [grads[name] for name in params], alpha=-rate)
        return params

    def repeat(self, steps, step, *state):
        for _ in range(int(steps)):
            state = step(*state)
        return state


class CompiledOps(TorchOps):
    """Keeps the backward pass and the loop inside the one compiled graph."""

    def value_and_grad(self, fn, params):
        grads, loss = torch.func.grad_and_value(fn)(params)
        return loss, grads

    def repeat(self, steps, step, *state):
        return torch.while_loop(
            lambda left, *state: left > 0,
            lambda left, *state: (left - 1, *step(*state)),
            (steps, *state),
        )[1:]


class Model(torch.nn.Module):
    """Inductor freezes and pre-packs only weights that belong to a module."""

    def __init__(self, fn, weights):
        super().__init__()
        self.fn, self.names = fn, list(weights)
        for name, tensor in weights.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def forward(self, *args):
        return self.fn({name: getattr(self, name) for name in self.names}, *args)


def lay_out(name, array, transposed):
    tensor = torch.from_numpy(array)
    if tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    if transposed and name.endswith("_w"):
        return tensor.t().contiguous().t()  # The layout of torch.nn.Linear.
    return tensor


def build(workload, weights, threads, transposed=False, inductor=None):
    torch.set_num_threads(threads)
    weights = {name: lay_out(name, array, transposed) for name, array in weights.items()}
    if inductor is None:
        call = partial(workload.fn, TorchOps(), weights)
    else:
        from torch._inductor import config

        config.freezing = bool(weights)
        fn = partial(workload.fn, CompiledOps())
        model = Model(fn, weights).eval() if weights else lambda *args: fn({}, *args)
        call = torch.compile(model, fullgraph=True, dynamic=False, options=inductor)
    if "grad" not in workload.traits:
        INFERENCE.__enter__()
    return Program(call, torch.from_numpy, lambda tensor: tensor.detach().numpy())
