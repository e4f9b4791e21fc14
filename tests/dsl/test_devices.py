"""One graph on several devices. The op table has the collectives' values and derivatives."""

import numpy as np
import pytest
import tensor_parallel_mlp

from opweave import dsl
from opweave.dsl import BufferType, DeviceRef, DType, Graph, TensorType, ops
from opweave.errors import ArgumentError, DeviceError, DTypeError, ShapeError

FIRST, SECOND, GPU = DeviceRef.CPU(0), DeviceRef.CPU(1), DeviceRef.GPU()
BOTH = [FIRST, SECOND]
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((4, 12), np.float32), RNG.standard_normal((12, 12), np.float32)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_max_style_graph_with_signal_buffers():
    tensors = [TensorType(DType.float32, [4, 12], device) for device in BOTH]
    signals = [BufferType(DType.uint8, [8], device) for device in BOTH]
    with Graph("sum", input_types=[*tensors, *signals]) as graph:
        graph.output(*ops.allreduce.sum(graph.inputs[:2], graph.inputs[2:]))
    assert [t.device for t in graph.output_types] == BOTH
    model = dsl.InferenceSession([dsl.CPU(0), dsl.CPU(1)]).load(graph)
    buffers = [dsl.Buffer(np.zeros(8, np.uint8), device) for device in BOTH]
    for total in model.execute(X, 2 * X, *buffers):
        close(total, 3 * X)


@pytest.mark.parametrize("other", [SECOND], ids=str)
def test_arrays_and_numbers_go_to_the_device_of_the_tensors_that_they_meet(other):
    @dsl.graph(weights={"w": W})
    def graph(x, scale, row):
        there = ops.layer_norm(x.to(other) @ W, W[0], W[1], 1e-5) * scale
        there = ops.gather(there, [2, 0], axis=1)[row]
        assert there.device == other
        return there, x @ W

    y = X @ W
    normal = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5)
    there, here = graph(X, 3.0, 1)
    close(there, (3 * (normal * W[0] + W[1]))[1, [2, 0]])
    close(here, y)


@pytest.mark.parametrize("other", [SECOND], ids=str)
def test_the_gradient_of_a_loop_whose_state_is_on_two_devices(other):
    def loss(x, place):
        def step(state, row):
            here, there = state
            return (ops.tanh(here + there.to(FIRST)), ops.sin(there * row) + here.to(place)), there

        (here, _), rows = ops.scan(step, (x[0], x[1].to(place)), x.to(place))
        return ops.sum(here * rows.to(FIRST), None).reshape([])

    close(*dsl.graph(lambda x: [dsl.grad(loss)(x, place) for place in (other, FIRST)])(X))


def test_every_device_gets_a_sum_that_is_rounded_once():
    devices = [*map(DeviceRef.CPU, range(3))]
    terms = [np.float16([x]) for x in (2048, 1, 1)]
    totals = dsl.graph(lambda: ops.allreduce(terms, devices))()
    assert [total.item() for total in totals] == [2050] * 3


def test_the_tensor_parallel_example(capsys):
    tensor_parallel_mlp.main([])
    assert "over cpu:0 and cpu:1" in capsys.readouterr().out


MISTAKES = [
    (
        lambda a, b: a + b,
        DeviceError,
        "add: the operands are on different devices, cpu:0 and cpu:1",
    ),
    (lambda a, b: a @ b.to(GPU).T, DeviceError, "matmul: .* cpu:0 and gpu:0"),
    (lambda a, b: ops.concat([a, b]), DeviceError, "Move one with ops.transfer_to"),
    (lambda a, b: ops.allreduce([a, a], BOTH), DeviceError, "on cpu:0, cpu:0, but signal_buffers"),
    (lambda a, b: ops.allgather([a, a], [FIRST] * 2), DeviceError, "a device is repeated"),
    (lambda a, b: ops.allgather([a, b], [FIRST]), ArgumentError, "2 inputs, but 1 signal_buffers"),
    (lambda a, b: ops.allgather([], []), ArgumentError, "at least one device"),
    (lambda a, b: ops.allgather(a, BOTH), ArgumentError, "inputs must be a list"),
    (lambda a, b: ops.allgather([a, b.T], BOTH), ShapeError, "differ outside axis 0"),
    (lambda a, b: ops.allreduce([a, b[:1]], BOTH), ShapeError, "differ in shape"),
    (lambda a, b: ops.allreduce([a, b.cast(DType.float16)], BOTH), DTypeError, "differ in dtype"),
    (lambda a, b: ops.reducescatter([a > 0, b > 0], BOTH), DTypeError, "must hold numbers"),
    (lambda a, b: ops.distributed_broadcast(a, [SECOND]), DeviceError, "not among cpu:1"),
    (lambda a, b: ops.distributed_broadcast(a, ["tpu"]), DeviceError, "unknown device 'tpu'"),
    (lambda a, b: ops.shard_and_stack([a, b], BOTH), DeviceError, "different devices"),
    (lambda a, b: ops.shard_and_stack([a[:3]], BOTH), ShapeError, "2 shards do not divide axis 0"),
    (lambda a, b: ops.shard_and_stack([a], []), ArgumentError, "at least one device"),
]


@pytest.mark.parametrize(("build", "error", "message"), MISTAKES)
def test_mistakes_are_named_at_their_line_while_tracing(build, error, message):
    with pytest.raises(error, match=message) as raised:
        dsl.graph(lambda x: build(x, x.to(SECOND))).mlir(X)
    assert raised.value.source.line == build.__code__.co_firstlineno


def test_shards_of_a_symbolic_axis_are_checked_at_run_time():
    graph = dsl.graph(lambda x: ops.shard_and_stack([x], BOTH), inputs=["f32[n, 12]"])
    close(np.concatenate(graph(X), 1)[0], X)
    with pytest.raises(ShapeError, match="n is 3"):
        graph(X[:3])
