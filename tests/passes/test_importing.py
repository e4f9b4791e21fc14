"""Other people's linalg and TOSA: its values, its derivatives, and what is refused."""

import numpy as np
import pytest
import torch
from effort import LONG
from foreign import CASES, agree, listed

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import BoundsError, CheckError, IRError, ShapeError
from opweave.lowering.schedules import forcing

SMOOTH = [name for name, case in CASES.items() if "f32" in case.body.rpartition(" : ")[2]]


@pytest.mark.parametrize("name", CASES)
def test_it_means_what_it_says(name):
    CASES[name].check()


@pytest.mark.parametrize("name", SMOOTH[:: 1 if LONG else 2])
def test_it_has_derivatives(name):
    case = CASES[name]
    graph, args = dsl.from_mlir(case.text), next(case.calls())
    floats = tuple(i for i, x in enumerate(args) if x.dtype.kind == "f")
    found = dsl.grad(lambda *xs: ops.sin(listed(graph(*xs))[0]).sum(None).reshape([]), floats)(
        *args
    )
    tensors = [torch.tensor(x, requires_grad=i in floats) for i, x in enumerate(args)]
    loss = listed(case.reference(*tensors))[0].sin().sum()
    agree(found, torch.autograd.grad(loss, [tensors[i] for i in floats], materialize_grads=True))


@pytest.mark.parametrize("name", ["transposed_product", "conv_nchw", "tosa.conv2d", "tosa.matmul"])
def test_a_product_fuses_and_can_run_in_register_tiles(name):
    def in_tiles(kernel, candidates):
        return max(candidates, key=lambda schedule: "RegisterTiles" in str(schedule))

    graph, args = dsl.from_mlir(CASES[name].text), next(CASES[name].calls())
    with forcing(in_tiles):
        rows = dsl.graph(lambda *xs: ops.relu(graph(*xs))).profile(*args).rows
    assert sum("RegisterTiles" in row.schedule for row in rows) == 1
    assert len(rows) <= 1 + (name == "tosa.conv2d")  # That one pads its image first.


def test_a_resource_is_a_constant():
    values = np.float32([1.5, -2, 3])
    text = f"""
    func.func @main() -> tensor<3xf32> {{
      %c = arith.constant dense_resource<w> : tensor<3xf32>
      return %c : tensor<3xf32>
    }}
    {{-# dialect_resources: {{builtin: {{w: "0x04000000{values.tobytes().hex()}"}}}} #-}}"""
    np.testing.assert_array_equal(dsl.from_mlir(text)(), values)
    with pytest.raises(IRError, match="does not hold its resource"):
        dsl.from_mlir(text.partition("{-#")[0])


def test_open_sizes_that_must_be_equal_are_checked():
    graph, ones = dsl.from_mlir(CASES["matvec"].text), np.ones
    with pytest.raises(ShapeError):
        graph(ones((3, 4)), ones(5), ones(3))


def test_tosa_broadcasts_an_open_size_of_1():
    x, y = np.ones((1, 4), np.float32), np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(dsl.from_mlir(CASES["tosa.open_sizes"].text)(x, y), x - y)


@pytest.mark.parametrize("index", [-1, 7])
def test_an_index_out_of_range_raises(index):
    x = np.ones(7, np.float32)
    with pytest.raises(BoundsError):
        dsl.from_mlir(CASES["lookup"].text)(np.full(7, index), x, x)


def test_an_assertion_raises_with_its_message():
    graph = dsl.from_mlir("""
    func.func @main(%x: f32) -> f32 {
      %zero = arith.constant 0.0 : f32
      %holds = arith.cmpf oge, %x, %zero : f32
      cf.assert %holds, "{x} is negative"
      %y = math.sqrt %x : f32
      return %y : f32
    }""")
    assert np.asarray(graph(np.float32(4))) == 2
    with pytest.raises(CheckError, match=r"\{x\} is negative"):
        graph(np.float32(-4))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%m = memref.alloc() : memref<4xf32>", "cannot read memref.alloc"),
        ("%v = arith.constant dense<1.0> : vector<4xf32>", "vector<4xf32> is not a scalar"),
        ("%n = arith.fptosi %x : tensor<4xf32> to tensor<4xi7>", "xi7> is not a scalar"),
        ("%h = arith.truncf %x downward : tensor<4xf32> to tensor<4xf16>", "rounds otherwise"),
        ("%y = func.call @main(%x) : (tensor<4xf32>) -> tensor<4xf32>", "calls itself"),
        (
            '%y = tosa.custom %x {domain_name = "a", operator_name = "b", '
            'implementation_attrs = ""}'
            " : (tensor<4xf32>) -> tensor<4xf32>",
            "tosa.custom",
        ),
    ],
)
def test_what_cannot_be_taken_is_refused_at_its_line(line, message):
    text = f"""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
      {line}
      return %x : tensor<4xf32>
    }}"""
    with pytest.raises(IRError, match=message) as raised:
        dsl.from_mlir(text)
    assert ":2" in str(raised.value)
