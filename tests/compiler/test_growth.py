"""Programs whose code, memory or work must grow no faster than they do. Nothing is timed."""

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import ops, optim


def images(executable):
    return len(executable._linked.program.images)


def test_parameters_of_many_shapes_share_the_optimisers_code():
    rng, adam = np.random.default_rng(0), optim.AdamW(0.1)
    params = [rng.normal(size=(3 + 5 * i, 1 + i % 3)).astype(np.float32) for i in range(20)]
    graph, args = dsl.graph(adam.update), (params, params, adam.init(params))
    assert images(graph.compile(*args)) < 6
    theirs = [torch.tensor(x, requires_grad=True) for x in params]
    for x in theirs:
        x.grad = x.detach().clone()
    torch.optim.AdamW(theirs, 0.1).step()
    for found, wanted in zip(graph(*args)[0], theirs, strict=True):
        assert_allclose(found, wanted.detach(), 1e-5, 1e-6)


def test_the_gradient_of_unrolled_rows_touches_each_row_a_few_times():
    def loss(x):
        return sum(ops.sum(ops.tanh(x[t]), None) for t in range(len(x))).reshape([])

    x, graph = np.random.default_rng(0).normal(size=(40, 3, 50)), dsl.graph(dsl.grad(loss))
    assert_allclose(graph(x), 1 - np.tanh(x) ** 2, 1e-9, 1e-15)
    launches = graph.compile(x)._plan.launches()
    assert sum(launch.flops for launch in launches) < 12 * x.size
    assert images(graph.compile(x)) < 20


def test_the_gradient_of_scatters_in_a_scan_saves_only_what_they_replace():
    def step(state, at):
        state = ops.scatter_nd(state, ops.tanh(state[at]) * state[0], ops.reshape(at, [3, 1]))
        return ops.scatter_add(state, ops.sin(state[at]), at), None

    graph = dsl.graph(dsl.grad(lambda x, visits: ops.sum(ops.scan(step, x, visits)[0] ** 2)[0]))
    x, visits = np.linspace(1, 2, 5000), np.random.default_rng(0).integers(-4, 4, (30, 3))
    state = start = torch.tensor(x, requires_grad=True)
    for at in torch.tensor(visits) % len(x):
        for place, value in zip(at, state[at].tanh() * state[0], strict=True):
            state = state.index_put((place,), value)
        state = state.index_add(0, at, state[at].sin())
    assert_allclose(graph(x, visits), torch.autograd.grad(state.square().sum(), start)[0], 1e-9)
    assert graph.compile(x, visits)._plan.arena_bytes < 6 * x.nbytes


def test_a_long_chain_of_clamped_slices_has_a_short_size():
    def chain(x):
        for i in range(200):
            x = x[1:] if i % 3 == 0 else x[:-2] if i % 3 == 1 else x[: 500 - i]
        return x

    graph = dsl.graph(chain, inputs=["f32[n]"])
    for length in (0, 150, 202, 400, 900):
        assert_array_equal(graph(x := np.arange(length, dtype=np.float32)), chain(x))
