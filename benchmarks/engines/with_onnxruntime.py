"""ONNX Runtime. Graphs are built directly, so that they use ONNX's fused operators."""

import itertools
from functools import partial

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from . import Ops, Program, leaves

ort.disable_telemetry_events()
NAMES = (f"v{i}" for i in itertools.count())


def binary(kind):
    return lambda self, other: self.ops.node(kind, self, other)


class Value:
    __add__, __sub__, __mul__, __matmul__ = map(binary, ["Add", "Sub", "Mul", "MatMul"])

    def __init__(self, ops):
        self.ops, self.name = ops, next(NAMES)

    def __getitem__(self, rows):
        return self.ops.node("Slice", self, [rows.start], [rows.stop], [0])

    def info(self, dtype=TensorProto.FLOAT, shape=None):
        return helper.make_tensor_value_info(self.name, dtype, shape)


class OnnxOps(Ops):
    def __init__(self, attention):
        self.attention, self.nodes, self.constants = attention, [], []
        self.relu, self.sigmoid, self.sin, self.softmax, self.log_softmax = (
            partial(self.node, kind) for kind in ["Relu", "Sigmoid", "Sin", "Softmax", "LogSoftmax"]
        )
        self.linear, self.take, self.reshape = (
            partial(self.node, kind) for kind in ["Gemm", "Gather", "Reshape"]
        )
        self.gelu = partial(self.node, "Gelu", approximate="tanh")

    def name(self, operand):
        if operand is None:
            return ""
        if isinstance(operand, Value):
            return operand.name
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.constants.append(numpy_helper.from_array(array, next(NAMES)))
        return self.constants[-1].name

    def node(self, kind, *operands, outputs=1, **attributes):
        results = [Value(self) for _ in range(outputs)]
        inputs = [self.name(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, inputs, [r.name for r in results], **attributes))
        return results if outputs > 1 else results[0]

    def rsqrt(self, x):
        return self.node("Reciprocal", self.node("Sqrt", x))

    def layer_norm(self, x, gamma, beta, epsilon):
        return self.node("LayerNormalization", x, gamma, beta, epsilon=epsilon)

    def sum(self, x, axis):
        return self.node("ReduceSum", x, [axis])

    def mean(self, x, axis):
        return self.node("ReduceMean", x, [axis])

    def permute(self, x, order):
        return self.node("Transpose", x, perm=order)

    def split(self, x, sizes, axis):
        return self.node("Split", x, sizes, axis=axis, outputs=len(sizes))

    def causal_attention(self, q, k, v, shape):
        if self.attention == "Attention":
            return self.node("Attention", q, k, v, is_causal=1)
        batch, heads, seq, width = shape
        qkv = [self.reshape(self.permute(t, [0, 2, 1, 3]), [batch, seq, -1]) for t in (q, k, v)]
        lengths = np.full(batch, seq - 1, np.int32), np.int32(seq)
        options = {"domain": "com.microsoft", "num_heads": heads, "kv_num_heads": heads}
        out = self.node(self.attention, *qkv, None, None, *lengths, outputs=3, **options)[0]
        return self.permute(self.reshape(out, [batch, seq, heads, width]), [0, 2, 1, 3])

    def from_nhwc(self, image):
        return self.permute(image, [0, 3, 1, 2])

    def conv(self, x, w, b, stride, pad):
        w = w.transpose(3, 2, 0, 1)
        return self.node("Conv", x, w, b, strides=[stride] * 2, pads=[pad] * 4)

    def max_pool(self, x, size, stride, pad):
        return self.node(
            "MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4
        )

    def global_pool(self, x):
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def repeat(self, steps, step, *state):
        outer, self.nodes = self.nodes, []
        index, going, *carried = (Value(self) for _ in range(2 + len(state)))
        inputs = [index.info(TensorProto.INT64, []), going.info(TensorProto.BOOL, [])]
        inputs += [value.info() for value in carried]
        outputs = [self.node("Identity", going).info(TensorProto.BOOL, [])]
        outputs += [value.info() for value in step(*carried)]
        body = helper.make_graph(self.nodes, "body", inputs, outputs)
        self.nodes = outer
        steps = self.node("Cast", steps, to=TensorProto.INT64)
        return self.node("Loop", steps, True, *state, body=body, outputs=len(state))


def serialize(workload, weights, args, attention):
    F = OnnxOps(attention)
    values = [Value(F) for _ in args]
    inputs = [
        v.info(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for v, a in zip(values, args, strict=False)
    ]
    outputs = [value.info() for value in leaves(workload.fn(F, weights, *values))]
    graph = helper.make_graph(F.nodes, workload.name, inputs, outputs, F.constants)
    F.constants.clear()
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()


def build(workload, weights, threads, attention="Attention"):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    session = inputs = outputs = None

    def call(*args):
        nonlocal session, inputs, outputs
        if session is None:
            model = serialize(workload, weights, args, attention)
            session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
            inputs = [value.name for value in session.get_inputs()]
            outputs = [value.name for value in session.get_outputs()]
        return session.run(outputs, dict(zip(inputs, args, strict=False)))

    return Program(call)
