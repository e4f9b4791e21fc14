"""What a graph captures is one snapshot, and what a transform captures is read in each call."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError

SIZES = [3, 200]  # Copied, and known by a digest.


def whole(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def total(x):
    return ops.reshape(ops.sum(x, axis=None), [])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "read", [lambda w: w, lambda w: w.T, lambda w: w.data, lambda w: w.detach().numpy()]
)
def test_a_tensor_is_one_snapshot_for_every_signature(read, size):
    w, x = torch.nn.Parameter(torch.tensor(whole(size, size))), whole(2, size, seed=1)
    f = dsl.graph(lambda x: x @ read(w))
    expected = np.asarray(f(x))
    w.data *= 2
    assert_array_equal(f(x[:1]), expected[:1])


@pytest.mark.parametrize("size", SIZES)
def test_so_is_a_parameter_that_is_given_other_memory(size):
    w, x = torch.nn.Parameter(torch.tensor(whole(size, size))), whole(2, size, seed=1)
    f = dsl.graph(lambda x: x @ w + x @ w.T)
    expected = np.asarray(f(x))
    w.data = w.data * 2
    assert_array_equal(f(x[:1]), expected[:1])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("make", [np.ones, np.tri, lambda size: whole(size, size)])
def test_so_is_an_array_that_gains_or_loses_a_structure(make, size):
    w = np.ones((size, 1)) * make(size)
    f, before = dsl.graph(lambda x: x + w), w.copy()
    f(np.zeros(size))
    w[...] = 5
    assert_array_equal(f(np.zeros((1, size))), before)


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_another_part_of_an_edited_array_is_from_the_snapshot_or_refused(kind):
    def prefixes(table):
        f = dsl.graph(lambda x: x + table[: x.shape[0]])
        f(np.zeros(2, np.float32)), f(np.zeros(3, np.float32))
        table *= 2
        return f(np.zeros(20, np.float32))

    assert_array_equal(prefixes(kind(whole(30))), whole(30)[:20])
    with pytest.raises(ArgumentError, match="was edited"):
        prefixes(kind(whole(30_000)))


@pytest.mark.parametrize("kind", [np.zeros, torch.zeros])
def test_scratch_that_the_function_fills_is_no_snapshot(kind):
    scratch = kind(12)

    @dsl.graph
    def f(x):
        scratch[:] = x.shape[0]
        return x + scratch[: x.shape[0]]

    assert [f(np.zeros(n)).tolist() for n in (1, 2, 3)] == [[1], [2, 2], [3, 3, 3]]


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_mapped_file_may_be_truncated(size, tmp_path):
    np.save(path := tmp_path / "w.npy", values := whole(size, seed=7))
    mapped = np.load(path, mmap_mode="r")
    first, second = dsl.graph(lambda x: x * mapped), dsl.graph(lambda x: x * values)
    first(whole(size)), second(whole(size))
    path.write_bytes(b"")
    for f in (first, second):
        for x in (whole(size), whole(2, size)):
            assert_array_equal(f(x), x * values)


@pytest.mark.parametrize("size", SIZES)
def test_a_graph_keeps_its_snapshot_inside_others(size):
    w, x = whole(size, size), whole(size, size, seed=1)
    inner, before = dsl.graph(lambda x: x * w), w.copy()
    inner(x)
    w += 1
    outer = dsl.graph(lambda x: inner(x) - w)
    for given in (x, x[0]):
        assert_array_equal(outer(given), given * before - w)
    assert_array_equal(dsl.grad(lambda x: total(inner(x)))(x), before)


def test_a_graph_that_is_a_method_belongs_to_its_instance_and_its_class():
    class Scale:
        w = 2

        @dsl.graph
        def apply(self, x):
            return x * self.w

    class Shift(Scale):
        @dsl.graph
        def apply(self, x):
            return super().apply(x) + 1

    (first := Shift()).apply(1)
    second = copy.copy(first)
    second.w = 5
    assert [int(first.apply(1)), int(second.apply(1))] == [3, 6]


TRANSFORMS = {
    "grad": lambda f: dsl.grad(lambda x: total(f(x) * x / 2)),
    "with a static argument": lambda f: (
        lambda x, g=dsl.grad(lambda x, n: total(f(x) * x / n)): g(x, 2)  # noqa: B008
    ),
    "vmap": lambda f: lambda x, g=dsl.vmap(f): g(x[None])[0],  # noqa: B008
    "checkpoint": dsl.checkpoint,
    "custom_vjp": dsl.custom_vjp,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_outside_a_graph_sees_its_closure_at_present(transform):
    state, x = {"scale": 1.0, "w": whole(40)}, whole(40, seed=1)

    def f(x):
        return x * state["w"] * state["scale"]

    transformed = transform(f)
    for change in (dict, lambda: state.update(scale=3.0), lambda: state["w"].__iadd__(1)):
        change()
        assert_array_equal(transformed(x), f(x))


def test_a_new_graph_or_a_transform_sees_a_kernels_closure_at_present():
    state, x = {"scale": 2.0}, whole(5)
    dsl.register_kernel("scaled_by_closure")(lambda at, x: x[at] * state["scale"])

    def f(x):
        return ops.custom("scaled_by_closure", None, [x], [x.type])[0]

    first, mapped = dsl.graph(f), dsl.checkpoint(f)
    first(x), mapped(x)
    state["scale"] = 3.0
    assert_array_equal([first(x), dsl.graph(f)(x), mapped(x)], [2 * x, 3 * x, 3 * x])


def test_an_unchanged_closure_compiles_nothing():
    slope = dsl.grad(lambda x: ops.while_loop(x, lambda y: y < 9, lambda y: y * x)[0])
    assert [float(slope(x)) for x in (2.0, 4.0, 2.0)] == [32, 8, 32]
    assert slope.cache_info()[:2] == (2, 1)
