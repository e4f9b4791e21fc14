import runpy
from pathlib import Path

import numpy as np
import pytest

from opweave import dsl, errors
from opweave.dsl import (
    CPU,
    BufferType,
    BufferValue,
    DeviceRef,
    Dim,
    DType,
    Graph,
    InferenceSession,
    Tensor,
    TensorType,
    TensorValue,
    Weight,
    ops,
)

W = Weight("w", DType.float32, [3, 4], DeviceRef.CPU())


def f32(*shape):
    return TensorType(DType.float32, shape, device=DeviceRef.CPU())


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def load(graph, **weights):
    return InferenceSession(devices=[CPU()]).load(graph, weights_registry=weights)


def close(actual, expected):
    np.testing.assert_allclose(actual.to_numpy(), expected, rtol=1e-4, atol=1e-5)


def linear():
    return Graph("linear", lambda x: x @ W, [f32("batch", 3)])


def test_a_graph_in_a_with_block():
    with Graph("layer", input_types=[f32(Dim("batch"), 3)]) as g:
        assert Graph.current is g
        y = g.inputs[0].tensor @ W
        g.output(ops.relu(y), g.add_weight(W).T)
    assert g.output_types == [f32("batch", 4), f32(4, 3)] and '"ow.matmul"' in str(g)
    model = load(g, w=(w := floats(3, 4)), unused=None)
    assert model.output_metadata[0].shape == [None, 4]
    for batch in (0, 1, 5):
        y, flipped = model.execute(Tensor.from_numpy(x := floats(batch, 3)).to(CPU()))
        assert isinstance(y, Tensor)
        close(y.to(CPU()), np.maximum(x @ w, 0))
        close(flipped, w.T)


def test_one_graph_with_two_sets_of_weights():
    g, x = linear(), floats(2, 3)
    for seed in (1, 2):
        w = floats(3, 4, seed=seed)
        close(load(g, w=Tensor.from_numpy(w))(x)[0], x @ w)


def test_forward_takes_further_arguments():
    g = Graph("scaled", forward=lambda x, by: (x * by, x), input_types=[f32(2)], by=3)
    tripled, same = load(g).execute(x := floats(2))
    close(tripled, 3 * x)
    close(same, x)


def test_a_weight_acts_as_a_tensor():
    a, w = floats(3, 4, seed=1), floats(3, 4)
    uses = [
        lambda w: 1 - w * w,
        lambda w: a / w,
        lambda w: -w[1:, 2],
        lambda w: w.T @ w,
        lambda w: w.reshape([2, 6]) > 0,
    ]
    g = Graph("uses", lambda: [*(use(W) for use in uses), ops.concat([W, W]), W])
    expected = [*(use(w) for use in uses), np.concat([w, w]), w]
    for result, wanted in zip(load(g, w=w).execute(), expected, strict=True):
        close(result, wanted)


def test_a_weight_in_a_decorated_graph():
    w, x = floats(3, 4), floats(2, 3)
    close(dsl.graph(lambda x: x @ W, weights={"w": w})(x), x @ w)


def test_subgraphs_take_prefixed_weights_and_keep_their_constants():
    shift, scale = floats(3, 4, seed=3), floats(3, 4, seed=4)
    with Graph("outer", input_types=[f32("n", 3)]) as g:
        with g.add_subgraph("inner", input_types=[f32("rows", 3)]) as inner:
            assert Graph.current is inner
            inner.output(inner.inputs[0] @ (W + shift))
        other = g.add_subgraph("other", lambda x: x @ (W * scale), [f32("rows", 3)])
        (x,) = g.inputs
        g.output(
            *ops.call(inner, x, prefix="a."),
            *ops.call(inner, x[:1], prefix="b."),
            *ops.call(other, x, prefix="a."),
        )
    a, b, x = floats(3, 4, seed=1), floats(3, 4, seed=2), floats(5, 3)
    first, second, third = load(g, **{"a.w": a, "b.w": b}).execute(x)
    close(first, x @ (a + shift))
    close(second, x[:1] @ (b + shift))
    close(third, x @ (a * scale))


def test_a_weights_name_cannot_clash_with_a_captured_array():
    a, w = floats(3, 4, seed=1), floats(3, 4)
    g = Graph("clash", lambda: ops.constant(a) - Weight("weight0", DType.float32, [3, 4]))
    close(load(g, weight0=w).execute()[0], a - w)


def test_buffers_and_control_flow():
    with Graph("count", input_types=[BufferType(DType.float32, [2]), f32(2)]) as g:
        total, x = g.inputs[0].buffer, g.inputs[1].tensor
        (step,) = ops.cond(x[0] > 0, [x.type], lambda: x, lambda: -x)
        total[:] = total[:] + step
        g.output()
    model, total = load(g), Tensor.zeros([2], DType.float32)
    assert model.execute(total, np.array([1, 2], np.float32)) == []
    model.execute(total, np.array([-1, 5], np.float32))
    close(total, [2, -3])


def test_one_tensor_cannot_be_two_buffers():
    g = Graph("twice", lambda a, b: ops.buffer_store(a, b[:]), [f32(2).as_buffer()] * 2)
    with pytest.raises(errors.ArgumentError, match="one buffer"):
        load(g).execute(both := Tensor.zeros([2], DType.float32), both)


def test_kinds_of_values():
    with Graph("kinds", input_types=[f32("n", 2), f32(2).as_buffer()]) as g:
        x, buffer = g.inputs
        things = [x, W, buffer, 1.0]
        assert [isinstance(v, TensorValue) for v in things] == [True, True, False, False]
        assert [isinstance(v, BufferValue) for v in things] == [False, False, True, False]
        assert TensorValue(x) is x and BufferValue(buffer) is buffer
        assert TensorValue(W).type == W.type
        with pytest.raises(errors.ArgumentError, match="expected a tensor"):
            TensorValue(buffer)
        g.output(TensorValue(x.shape), TensorValue(x.shape[0]), TensorValue(np.arange(2)))
    results = load(g, w=floats(3, 4)).execute(floats(5, 2), dsl.Buffer(floats(2)))
    assert [result.tolist() for result in results] == [[5, 2], 5, [0, 1]]


def test_the_methods_of_a_tensor_value():
    x = floats(2, 3)
    reductions = {"argmax": "argmax", "max": "max", "min": "min", "mean": "mean", "var": "var"}
    reductions["stdev"] = "std"

    def forward(v):
        moved = v.rebind([2, 3]).to(CPU()).permute([1, 0]).transpose(0, 1).flatten()
        reduced = [getattr(v, name)(axis=0) for name in reductions]
        return moved.broadcast_to([2, 6]).cast(DType.float64), *reduced

    moved, *reduced = load(Graph("methods", forward, [f32(2, 3)])).execute(x)
    close(moved, np.tile(x.ravel(), (2, 1)))
    for result, name in zip(reduced, reductions.values(), strict=True):
        close(result, getattr(x, name)(0, keepdims=True))


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({}, errors.ArgumentError, "weights_registry lacks 'w'"),
        ({"w": floats(4, 3)}, errors.ShapeError, r"'w' is f32\[4, 3\], but is declared as"),
        ({"w": np.ones((3, 4))}, errors.DTypeError, r"'w' is f64\[3, 4\], but is declared as"),
    ],
)
def test_bad_weights(weights, error, message):
    with pytest.raises(error, match=message):
        load(linear(), **weights)


def test_a_graph_needs_one_output():
    with Graph("open", input_types=[f32(2)]) as g:
        pass
    with pytest.raises(errors.TraceError, match="open has no output"):
        load(g)
    with g:
        g.output(g.inputs[0])
        with pytest.raises(errors.TraceError, match="output already"):
            g.output()


def test_values_stay_in_their_graph():
    (x,) = linear().inputs
    for use in (lambda: x + 1, lambda: W * 2):
        with pytest.raises(errors.TraceError, match="only while a graph is traced"):
            use()
    for forward in (lambda: x, lambda: ops.exp(x)):
        with pytest.raises(errors.TraceError, match="outside its trace"):
            Graph("other", forward)
    with pytest.raises(errors.TraceError, match="no current graph"):
        _ = Graph.current


def test_bad_arguments():
    with pytest.raises(errors.ShapeError, match="must be f32"):
        Graph("caller", lambda x: ops.call(linear(), x), [f32(2, 2)])
    with pytest.raises(errors.ArgumentError, match="has 1 inputs, but got 0"):
        Graph("caller", lambda: ops.call(linear()))
    with pytest.raises(errors.ArgumentError, match="takes 1 arguments"):
        load(linear(), w=floats(3, 4)).execute()
    with pytest.raises(errors.ArgumentError, match="input_types="):
        Graph("positional", [f32(2)])
    with pytest.raises(errors.ShapeError, match="static shape"):
        Weight("w", DType.float32, ["n"])
    with pytest.raises(errors.DeviceError, match="cannot run on gpu:99"):
        InferenceSession(devices=[DeviceRef.GPU(99)])


def test_device_helpers():
    assert DeviceRef.from_device(CPU()) == DeviceRef(dsl.DeviceKind.CPU) == DeviceRef.CPU()
    assert DeviceRef.CPU(1).to_device() == CPU(1)
    assert DeviceRef.from_mlir(DeviceRef.GPU(1).to_mlir()) == DeviceRef.GPU(1)
    assert TensorType.from_mlir(f32("n", 2).to_mlir()) == f32("n", 2)
    with pytest.raises(errors.DeviceError, match="device attribute"):
        DeviceRef.from_mlir(f32(2).to_mlir())


@pytest.mark.parametrize("name", ["max_style.py", "custom_kernel.py"])
def test_the_examples_agree_with_numpy(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    assert "NumPy" in capsys.readouterr().out
