"""What MAX's tutorials and layers need beyond graphs and ops."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from opweave import dsl, errors
from opweave.dialect.ops.custom import kernels
from opweave.dsl import CPU, Buffer, Dim, DType, Graph, ShardingStrategy, TensorType, Weight, ops

F32 = DType.float32


def f32(*shape):
    return TensorType(F32, shape, CPU())


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def load(forward, *types, **weights):
    return dsl.InferenceSession([CPU()]).load(Graph("g", forward, types), weights_registry=weights)


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-5)


def total(x):
    return ops.reshape(ops.sum(x, axis=None), [])


def test_a_result_is_a_buffer_that_graphs_read_as_an_array():
    shift = Buffer(np.float32([1, 1]))
    model = load(lambda x: x * Weight("w", F32, [2]) + ops.constant(shift), f32(2), w=shift)
    (y,) = model(input0=Buffer.from_numpy(np.float32([1, 2])))
    assert isinstance(y, Buffer) and isinstance(y, dsl.Tensor) and y.dtype == F32 and y.rank == 1
    assert (y + 1).tolist() == [3, 4] and y[1] == 3
    close(model.execute(y)[0], [3, 4])
    close(dsl.graph(lambda x: x * y)(y), [4, 9])
    close(dsl.graph(lambda x: x * 2, inputs=["f32[2]"])(y), [4, 6])
    close(dsl.vjp(lambda x: x * x, y)[1](y)[0], [8, 18])


def test_a_buffer_may_be_both_kinds_of_input():
    def forward(state, x):
        state[:] = state[:] + 1
        return x + state[:]

    state = Buffer.from_numpy(array := np.float32([1, 2]))
    close(load(forward, f32(2).as_buffer(), f32(2)).execute(state, state)[0], [3, 5])
    close(array, [2, 3])


def test_the_methods_of_a_buffer():
    x = Buffer(F32, [2, 3])
    assert (x.rank, x.num_elements, x.element_size, x.is_host) == (2, 6, 4, True)
    before, x[0, 1], x[1][2] = x.copy(), 5, 7
    assert x.tolist() == [[0, 5, 0], [0, 0, 7]] and x[1, 2].item() == 7
    assert x[:, 1].tolist() == [5, 0] and x.view(DType.uint8).shape == (2, 12)
    x.view(F32, [6]).inplace_copy_from(before)
    assert x.tolist() == Buffer.zeros([2, 3], F32, CPU()).tolist()
    assert Buffer.scalar(3, DType.int8).dtype == DType.int8 != x.dtype
    with pytest.raises(errors.ShapeError, match="cannot view"):
        x.view(DType.float64)
    with pytest.raises(errors.DTypeError, match="cannot copy"):
        x.inplace_copy_from(np.zeros(6))


def test_which_buffers_share_memory():
    source = torch.zeros(2, 2, dtype=torch.bfloat16)
    copies = Buffer.from_dlpack(source, copy=True), dsl.Tensor.from_dlpack(source)
    shared, turned = Buffer.from_dlpack(source), Buffer.from_dlpack(source.T)
    source += 1
    assert [x.to_numpy().max() for x in (shared, turned, *copies)] == [1, 0, 0, 0]
    assert shared.dtype == DType.from_torch(source.dtype) and shared._aligned(DType.bfloat16.align)
    with pytest.raises(errors.ArgumentError, match="can share only"):
        Buffer.from_dlpack(source.T, copy=False)


def test_a_shape_is_a_tuple_that_adds_to_lists():
    n = Dim("n")
    shape = dsl.Shape([n, 2, 3])
    assert shape[:-1] + [4] == [n, 2, 4] and [1] + shape[1:] == [1, 2, 3]  # noqa: RUF005
    assert shape[:1] + shape[2:] + [1] == [n, 3, 1] and shape[1:] == [2, 3]
    assert shape[1:] + (1,) == (2, 3, 1) and (1,) + shape[1:] == (1, 2, 3)  # noqa: RUF005
    assert {(2, 3): True}[shape[1:]] and shape.parameters == [n] and not shape.is_static()
    sizes = dsl.graph(lambda x: x.shape[:2], inputs=["f32[n, 2, 3]"])(floats(5, 2, 3))
    assert [int(size) for size in sizes] == [5, 2]


def test_kinds_of_dims_types_and_devices():
    kinds = dsl.StaticDim, dsl.SymbolicDim, dsl.AlgebraicDim
    for size, kind in zip(dsl.Shape([3, "n", "n + 1"]), kinds, strict=True):
        assert [k for k in kinds if isinstance(size, k)] == [kind] and kind(size) == size
    assert dsl.SymbolicDim("n").name == "n" and isinstance(f32(2).as_buffer(), dsl.Type)
    assert all(isinstance(x, dsl.TensorValueLike) for x in (1.0, floats(2), Weight("w", F32, [])))
    assert isinstance(CPU(), CPU) and not isinstance(CPU(), dsl.Accelerator) and CPU().is_host
    assert dsl.load_devices([dsl.DeviceSpec.cpu()]) == [CPU()]
    with pytest.raises(errors.ArgumentError, match="StaticDim"):
        dsl.StaticDim("n")


def test_a_graph_may_branch_on_constants_only():
    def forward(x):
        two = ops.sqrt(ops.constant(4.0))
        assert two == 2 and not two > 3
        with pytest.raises(errors.TraceError, match="no truth value"):
            bool(two == x)

    Graph("g", forward, [f32()])


def test_shards_of_a_weight():
    w = floats(12, 4)
    cases = [
        (ShardingStrategy.replicate(2), [w, w]),
        (ShardingStrategy.rowwise(5), np.array_split(w, 5)),
        (ShardingStrategy.columnwise(3), np.array_split(w, 3, 1)),
        (ShardingStrategy.head_aware_columnwise(2, 2, 2), np.split(w, 2, 1)),
        (ShardingStrategy.gate_up(2, 1), [w[:, ::2], w[:, 1::2]]),
        (ShardingStrategy.stacked_qkv(1, 2, 2), [w]),
    ]
    whole, shards = Weight("w", F32, w.shape), []
    for whole.sharding_strategy, parts in cases:
        shards += whole.shard([CPU()] * len(parts))
    whole.name = "layer.w"
    results = load(lambda: shards, **{"layer.w": dsl.WeightData.from_numpy(w, "w")}).execute()
    expected = [part for _, parts in cases for part in parts]
    for shard, result, part in zip(shards, results, expected, strict=True):
        assert shard.shape == part.shape
        close(result, part)


def test_draws_follow_the_seed_and_differ():
    def forward(seed):
        ops.random.set_seed(seed)
        like = f32(4000)
        drawn = [ops.random.gaussian(like, 3, 2), ops.random.normal(like, 3, 2)]
        drawn += ops.cond(seed >= 0, [like], *[lambda: ops.random.uniform(like, (2, 4))] * 2)
        drawn.append(ops.random.uniform(like.cast(DType.int32), (-1, 2)))
        drawn.append(ops.random.uniform(like.cast(DType.bfloat16), (8, 9)))
        ops.random.set_seed(seed)
        return *drawn, ops.random.gaussian(like, 3, 2)

    model = load(forward, ops.random.SeedType)
    a, b, even, whole, coarse, again = map(np.asarray, model.execute(0))
    assert abs(a.mean() - 3) < 0.15 and abs(a.std() - 2) < 0.15
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.1 and (a == again).all()
    assert 2 <= even.min() < 2.01 and 3.99 < even.max() < 4 and coarse.max() < 9
    assert {*whole} == {-1, 0, 1} and (model.execute(0)[0] == a).all()
    assert not any(np.array_equal(model.execute(1)[0], x) for x in (a, b))


def test_a_seed_reaches_subgraphs_and_derivatives_but_no_other_graph():
    noise = dsl.graph(lambda x: x * ops.random.gaussian(x.type))

    def forward(x):
        ops.random.set_seed(1)
        return noise(x), noise(x), *dsl.value_and_grad(lambda x: total(noise(x)))(x)

    a, b, value, slope = dsl.graph(forward)(np.ones(3, np.float32))
    assert not np.array_equal(a, b)
    close(value, np.sum(slope))
    with pytest.raises(RuntimeError, match="no seed"):
        noise(floats(3))


def norm(name, x, *operands, **parameters):
    return ops.custom(name, x.device, [x, *operands], [x.type], parameters)[0]


@pytest.mark.parametrize("name", ["rms_norm", "traced rms_norm", "group_norm"])
def test_built_in_kernels_and_their_gradients(name):
    def ours(x, w, epsilon):
        if name == "group_norm":
            return norm(name, x, w, -w, ops.constant(0.1), ops.constant(2, DType.int32))
        return norm("rms_norm", x, w, epsilon if "traced" in name else 0.1, 1.0)

    def loss(*args):
        return total(ops.sin(ours(*args)))

    x, w = floats(2, 4, 4), floats(4, seed=1)
    value, slopes = dsl.value_and_grad(loss, argnums=(0, 1))(x, w, np.float32(0.1))
    x, w = (torch.tensor(a, requires_grad=True) for a in (x, w))
    y = (
        functional.group_norm(x, 2, w, -w, 0.1)
        if name == "group_norm"
        else functional.rms_norm(x, [4], w + 1, 0.1)
    )
    (expected := y.sin().sum()).backward()
    for pair in zip((value, *slopes), (expected.detach(), x.grad, w.grad), strict=True):
        close(*pair)


def test_when_rms_norm_rounds():
    def both(x, w):
        return [norm("rms_norm", x, w, 0.0, 0.0, multiply_before_cast=b) for b in (True, False)]

    x, w = torch.tensor(floats(4, 16)).bfloat16(), torch.tensor(floats(16, seed=1)).bfloat16()
    early, late = map(torch.from_dlpack, dsl.graph(both)(x, w))
    unit = functional.rms_norm(x.float(), [16], eps=0)
    assert torch.equal(early, (unit * w).bfloat16()) and torch.equal(late, unit.bfloat16() * w)


def test_bad_calls_of_a_built_in_kernel():
    with pytest.raises(errors.ArgumentError, match="weight_offset"):
        Graph("g", lambda x: norm("rms_norm", x, x, 0.1), [f32(2)])
    with pytest.raises(errors.ShapeError, match="out_types"):
        Graph("g", lambda x: ops.custom("rms_norm", None, [x, x, 0.1, 0.0], [f32(3)]), [f32(2)])


def test_a_registered_kernel_wins_over_a_built_in_one(monkeypatch):
    monkeypatch.setattr(kernels, "KERNELS", {})
    dsl.register_kernel("rms_norm")(lambda at, x: x[at] * 2)
    close(dsl.graph(lambda x: norm("rms_norm", x))(x := floats(3)), 2 * x)
