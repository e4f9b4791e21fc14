"""dequantize and qmatmul against the gguf package."""

import re

import gguf
import numpy as np
import pytest
from effort import LONG, long
from internals import compiled_for, launches
from numpy.testing import assert_allclose
from table.references import moderate_blocks

from opweave import dsl
from opweave.compiler import compiling
from opweave.dialect.ops import routed_qmatmul
from opweave.dsl import QuantizationEncoding, ops
from opweave.errors import DeviceError, OpweaveError, ShapeError
from opweave.runtime.cpu.machine import Machine

Q4_0, Q8_0 = QuantizationEncoding.Q4_0, QuantizationEncoding.Q8_0
Q4_K = QuantizationEncoding.Q4_K
ENCODINGS = [e for e in QuantizationEncoding if e.is_gguf]
HOST = Machine.host()


def random_matrix(encoding, rows, depth):
    """Blocks, and their weights as gguf reads them."""
    rng, count = np.random.default_rng(rows), depth // encoding.elements_per_block
    blocks = moderate_blocks(rng, encoding.name, rows, count)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType[encoding.name]).astype(float)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def to_eight_bits(x):
    groups = x.reshape(-1, 32)
    scale = np.abs(groups).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(groups * (1 / np.where(scale, scale, 1))) * scale).reshape(x.shape)


def assert_close(got, want):
    assert_allclose(np.asarray(got), want, atol=2e-6 * np.abs(want).max(initial=0), rtol=0)


def check_any_rows(encoding, activations):
    blocks, weights = random_matrix(encoding, 45, 512)
    graph = dsl.graph(
        lambda x: ops.qmatmul(encoding, None, x, blocks, activations=activations) + x[:, :45],
        inputs=["f32[rows, 512]"],
    )
    for rows in (0, 1, 103):
        x = normal(rows, 512)
        x[:, 64:96] = 0
        assert_close(
            graph(x), (to_eight_bits(x) if activations == "int8" else x) @ weights.T + x[:, :45]
        )
    assert graph.compile().kernels[-1].startswith("panel_product")


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_a_product_with_panels_takes_any_number_of_rows(encoding):
    check_any_rows(encoding, "int8")


@pytest.mark.parametrize("encoding", ENCODINGS if LONG else ENCODINGS[::3], ids=str)
def test_panels_also_meet_float_activations(encoding):
    check_any_rows(encoding, "float")


@pytest.mark.parametrize(
    ("encoding", "columns", "activations"),
    [(Q4_K, 64, "int8"), (QuantizationEncoding.MXFP4, 32, "float"), (Q8_0, 5, "int8")],
    ids=str,
)
def test_rows_meet_the_experts_that_they_pick(encoding, columns, activations):
    (blocks, weights), x = random_matrix(encoding, 3 * columns, 256), normal(7, 256)
    blocks, weights = (each.reshape(3, columns, -1) for each in (blocks, weights))
    ids = np.arange(14).reshape(7, 2) ** 3 % 5 - 2
    seen = to_eight_bits(x) if activations == "int8" else x

    def product(x, ids):
        return routed_qmatmul(encoding, x, blocks, ids, activations)

    graph = dsl.graph(
        lambda x, ids: (product(x, ids), product(x, ids[0, 1])), inputs=["f32[n, 256]", "i64[n, 2]"]
    )
    each, one = graph(x, ids)
    assert_close(each, np.einsum("md,mknd->mkn", seen, weights[ids]))
    assert_close(one, seen @ weights[ids[0, 1]].T)
    with pytest.raises(IndexError):
        graph(x, ids + 1)
    slopes = dsl.grad(lambda x: ops.sum(product(x, ids), None)[0, 0, 0])(x)
    assert_close(slopes, weights[ids].sum((1, 2)))


@pytest.mark.parametrize("rows", [1, 3, 131])
@pytest.mark.parametrize(("encoding", "depth"), [(Q4_0, 37 * 32), (Q4_K, 5 * 256)], ids=str)
def test_a_fixed_number_of_rows_meets_uneven_runs_of_blocks(encoding, depth, rows):
    (blocks, weights), x = random_matrix(encoding, 70, depth), normal(rows, depth)
    graph = dsl.graph(lambda x: ops.qmatmul(encoding, None, x, blocks, activations="int8") * 2)
    assert_close(graph(x), to_eight_bits(x) @ weights.T * 2)


@pytest.mark.parametrize("encoding", [Q4_0, Q8_0, QuantizationEncoding.IQ4_XS], ids=str)
@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        ("x86-64", "+sse2,+avx,+f16c"),
        ("x86-64-v3", "+avx,+avx2,+fma,+f16c"),
        ("x86-64-v4", "+avx2,+fma,+f16c,+avx512f,+avx512bw"),
    ],
    ids=["avx", "avx2", "avx512"],
)
def test_bytes_are_multiplied_without_vnni(encoding, cpu, features, monkeypatch):
    if not all(HOST.has(name[1:]) for name in features.split(",")):
        pytest.skip("this CPU cannot run that code")
    compiling.support_library()  # It is loaded once, and later tests should get the host's.
    monkeypatch.setattr(Machine, "host", staticmethod(lambda: Machine(HOST.triple, cpu, features)))
    check_any_rows(encoding, "int8")


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "+neon", "mla"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod", "\tsdot"),
        ("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+dotprod,+i8mm", "usdot"),
        ("x86_64-unknown-linux-gnu", "alderlake", "+avx2,+f16c,+avxvnni", "vpdpbusd"),
    ],
)
def test_other_cpus_get_their_dot_products(triple, cpu, features, instruction, monkeypatch):
    listings, compile_ = [], Machine.compile

    def keep_assembly(machine, llvm_ir, effort=2):
        listings.append(compile_(machine, llvm_ir, effort, assembly=True))
        return b""

    graph = dsl.graph(lambda x, q: ops.qmatmul(Q8_0, None, x, q, activations="int8"))
    module = launches(graph, normal(1, 64), random_matrix(Q8_0, 32, 64)[0])
    monkeypatch.setattr(Machine, "compile", keep_assembly)
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", "off")
    compiled_for(Machine(triple, cpu, features), module)
    assert instruction in "".join(listings)


@pytest.mark.parametrize(
    ("shape", "columns"), [((32,), 32), ((2, 3, 32), 33), ((5, 64), 3)], ids=str
)
def test_eight_bit_activations_of_any_shape(shape, columns):
    (blocks, weights), x = random_matrix(Q4_0, columns, shape[-1]), normal(*shape)
    graph = dsl.graph(lambda x, q: ops.qmatmul(Q4_0, None, x, q, activations="int8"))
    assert_close(graph(x, blocks), to_eight_bits(x) @ weights.T)
    x[..., 3] = np.nan
    assert np.isnan(graph(x, blocks)).all()


def test_transforms_see_through_the_rounding_of_activations():
    (blocks, weights), x, g = random_matrix(Q4_K, 32, 256), normal(2, 256), normal(2, 32)

    def product(x, q=blocks):
        return ops.qmatmul(Q4_K, None, x, q, activations="int8")

    assert_close(dsl.grad(lambda x: ops.sum(product(x) * g, None)[0, 0])(x), g @ weights)
    assert_close(dsl.jvp(product, (x,), (x,))[1], x @ weights.T)
    assert_close(dsl.vmap(product)(x), to_eight_bits(x) @ weights.T)
    each = np.einsum("bk,bnk->bn", to_eight_bits(x), weights.reshape(2, 16, 256))
    assert_close(dsl.vmap(product)(x, blocks.reshape(2, 16, -1)), each)


def test_weights_stay_at_their_quantised_size():
    blocks, _ = random_matrix(Q4_0, 256, 1024)
    graph = dsl.graph(lambda x: ops.qmatmul(Q4_0, None, x, blocks))
    signature = graph.mlir(normal(1, 1024), stage="fused").split("->")[0]
    assert re.findall(r"tensor<([\dx]+[fi]\d+)>", signature)[1:] == [
        "8x32x1x1x32xf16",
        "8x32x1x4x32xi32",
    ]


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_any_bytes_decode_as_in_gguf(encoding):
    kind = gguf.GGMLQuantizationType[encoding.name]
    assert gguf.GGML_QUANT_SIZES[kind] == (encoding.elements_per_block, encoding.block_size)
    blocks = np.random.default_rng(0).integers(0, 256, (2, 9, 3 * encoding.block_size), np.uint8)
    got = dsl.graph(lambda q: ops.dequantize(encoding, q))(blocks)
    with np.errstate(all="ignore"):  # Some scales are NaN, and some overflow.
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
        (lambda x, q: ops.qmatmul(Q8_0, None, x, q, activations="int4"), "'float', 'int8'"),
        (lambda x, q: ops.qmatmul(Q8_0, None, x, q), "holds 32 Q8_0 weights"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, message):
    with pytest.raises(OpweaveError, match=message):
        dsl.graph(build).mlir(np.ones((2, 64)), np.zeros((3, 34), np.uint8), stage="traced")


@long
@pytest.mark.parametrize("device", ["vulkan", "cuda", *["opencl"] * LONG])
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_a_gpu_reads_every_encoding(encoding, device):
    blocks, weights = random_matrix(encoding, 9, 512)
    graph = dsl.graph(lambda x: ops.qmatmul(encoding, None, x, blocks), device=device)
    try:
        for x in (normal(1, 512), normal(19, 512)):
            assert_close(graph(x), x @ weights.T)
    except DeviceError as error:
        pytest.skip(error.message)
