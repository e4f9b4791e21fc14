"""dequantize and qmatmul against the gguf package."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

from opweave import dsl
from opweave.dsl import QuantizationEncoding, ops
from opweave.errors import OpweaveError, ShapeError

Q8_0 = QuantizationEncoding.Q8_0


@pytest.mark.parametrize("encoding", [e for e in QuantizationEncoding if e.is_gguf], ids=str)
def test_any_bytes_decode_as_in_gguf(encoding):
    kind = gguf.GGMLQuantizationType[encoding.name]
    assert gguf.GGML_QUANT_SIZES[kind] == (encoding.elements_per_block, encoding.block_size)
    blocks = np.random.default_rng(0).integers(0, 256, (2, 9, 3 * encoding.block_size), np.uint8)
    got = dsl.graph(lambda q: ops.dequantize(encoding, q))(blocks)
    with np.errstate(invalid="ignore"):  # Some scales are NaN.
        assert_allclose(np.asarray(got), gguf.dequantize(blocks, kind), 1e-6, strict=True)


def test_a_symbolic_row_is_checked_when_it_runs():
    graph = dsl.graph(lambda q: ops.dequantize(Q8_0, q), inputs=["u8[length]"])
    assert [graph(np.zeros(size, np.uint8)).shape for size in (0, 68)] == [(0,), (64,)]
    with pytest.raises(ShapeError, match="truncated"):
        graph(np.zeros(35, np.uint8))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("f64", np.float64)])
def test_qmatmul_keeps_the_dtype_of_any_number_of_rows(name, dtype):
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(rng.standard_normal((5, 64), np.float32), kind)
    graph = dsl.graph(lambda x: ops.qmatmul(Q8_0, None, x, blocks), inputs=[f"{name}[rows, 64]"])
    for rows in (0, 1, 7):
        x = rng.standard_normal((rows, 64)).astype(dtype)
        want = (x @ gguf.dequantize(blocks, kind).T).astype(dtype)
        assert_allclose(np.asarray(graph(x)), want, 8 * np.finfo(dtype).eps, 1e-12, strict=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, q: ops.dequantize(QuantizationEncoding.Q4_0, q), "truncated"),
        (lambda x, q: ops.dequantize(QuantizationEncoding.GPTQ, q), "GPTQ"),
        (lambda x, q: ops.dequantize(Q8_0, x), "raw bytes"),
        (lambda x, q: ops.qmatmul(Q8_0, object(), x, q), "GPTQ"),
        (lambda x, q: ops.qmatmul(Q8_0, None, x, q, q), "one tensor of blocks"),
        (lambda x, q: ops.qmatmul(Q8_0, None, x, q), "holds 32 Q8_0 weights"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, message):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(build).mlir(np.ones((2, 64)), np.zeros((3, 34), np.uint8), stage="traced")
