"""Programs that between them reach every GPU schedule, at sizes that leave tiles ragged."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from effort import LONG

from opweave import dsl
from opweave.dialect.ops.quantized.formats import FORMATS
from opweave.dsl import DType, TensorType, ops

TOLERANCES = {"f32": 2e-5, "f64": 1e-12, "f16": 2e-3, "bf16": 1.6e-2}


@dataclass
class Program:
    """`types` has a type for each argument. Named dims take each of `sizes` in turn."""

    fn: Callable
    types: str
    sizes: list = field(default_factory=lambda: [{}])

    def graph(self, device):
        return dsl.graph(self.fn, inputs=re.findall(r"\w+\[.*?\]", self.types), device=device)

    def arguments(self, sizes):
        rng = np.random.default_rng(0)
        for text in re.findall(r"\w+\[.*?\]", self.types):
            kind = TensorType.parse(text)
            shape = [sizes.get(str(size), size) for size in kind.shape]
            drawn = rng.normal(size=shape) if kind.dtype.is_float() else rng.integers(-7, 7, shape)
            yield np.asarray(drawn).astype(kind.dtype.to_numpy())

    def check(self, device):
        """Compares with the CPU, whose schedules share none of their code."""
        graphs = self.graph(device), self.graph("cpu")
        for sizes in self.sizes:
            got, want = (graph(*self.arguments(sizes)) for graph in graphs)
            if not isinstance(want, tuple | list):
                got, want = [got], [want]
            for x, y in zip(got, want, strict=True):
                tolerance = TOLERANCES.get(str(DType.from_numpy(y.dtype)), 0)
                x, y = np.asarray(x).astype("f8"), np.asarray(y).astype("f8")
                scale = np.abs(y[np.isfinite(y)]).max(initial=0)
                np.testing.assert_allclose(x, y, 0, tolerance * scale, strict=True)


def causal(q, k, v):
    return ops.attention(q, k, v, is_causal=True)


def causal_gradients(q, k, v):
    return dsl.vjp(causal, q, k, v)[1](ops.cos(q[..., : v.shape[-1]]))


def every_order(dtype, m, k, n):
    """Products of operands that lie by rows and by columns."""
    types = " ".join(f"{dtype}[{a}, {b}]" for a, b in [(m, k), (k, m), (k, n), (n, k)])
    return Program(lambda a, at, b, bt: (a @ b, at.T @ b, a @ bt.T, at.T @ bt.T), types)


def sizes(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def quantized(encoding):
    import gguf

    kind = gguf.GGMLQuantizationType[encoding]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 40, (24, 512 // elements * size), np.uint8)
    return lambda x: ops.qmatmul(dsl.QuantizationEncoding[encoding], None, x, blocks)


NM = sizes(n=[131, 1, 37, 0, 5], m=[277, 17, 1, 3, 0])
PROGRAMS = {
    "vectors": Program(lambda x, y: x * y + 1, "f32[37, 24] f32[24]"),
    "tail": Program(lambda x: (x + x, x > 0), "bf16[n]", sizes(n=[2051, 7, 0])),
    "bytes": Program(lambda x: (x * x, x[::-1]), "i8[8, 48]"),
    "transpose": Program(lambda x, y: x + y.T, "f32[68, 44] f32[44, 68]"),
    "transpose_symbolic": Program(lambda x, y: x + y.T, "f32[n, m] f32[m, n]", NM),
    "narrow_indices": Program(lambda i: ops.cast(i, DType.int64) < 0, "i32[20]"),
    "softmax": Program(ops.softmax, "f32[37, 768]"),
    "softmax_symbolic": Program(lambda x: (ops.softmax(x), ops.softmax(x, 0)), "f32[n, m]", NM[:4]),
    "softmax_long": Program(ops.softmax, "f32[2, 40001]"),
    "layer_norm": Program(lambda x, w: ops.layer_norm(x, w, w, 1e-5), "bf16[5, 520] bf16[520]"),
    "softmax_any_length": Program(ops.softmax, "f32[2, n]", sizes(n=[8192, 8193, 70001])),
    "columns": Program(lambda x: (ops.sum(x, 0), ops.max(x, axis=0)), "f32[9001, 12]"),
    "sums_symbolic": Program(lambda x: (ops.sum(x, 0), ops.sum(x, (0, 1))), "f32[n, m]", NM),
    "integer_folds": Program(lambda x: (ops.sum(x), ops.min(x), ops.any(x > 5)), "i8[3, 700]"),
    "argmax": Program(lambda x: (ops.argmax(x), ops.argmin(x, 0)), "f64[70, 300]"),
    "matvec": Program(lambda w, x: (w @ x, x[:132] @ w), "f32[132, 260] f32[260]"),
    "scan": Program(
        lambda x: (ops.cumsum(x, 0, False, True), ops.cumsum(x, 1, True)), "f32[n, m]", NM
    ),
    "scan_long": Program(lambda x, i: (ops.cumsum(x), ops.cumsum(i)), "f32[300001] i64[3, 2500]"),
    "scan_any_length": Program(
        lambda x: (ops.cumsum(x, 0), ops.cumsum(x.T * 2, 1, True, True)),
        "f32[n, 9]",
        sizes(n=[256, 257, 8193]),
    ),
    "selection": Program(
        lambda x, y: (*ops.top_k(x, 5), *ops.top_k(y, 2)), "i32[3, 9001] f32[37, 8]"
    ),
    "selection_any_length": Program(
        lambda x: ops.top_k(x, 3), "i64[m, n]", sizes(m=[2, 0, 1, 2], n=[3, 9, 8192, 8193])
    ),
    "factorizations": Program(
        lambda a: ops.solve(a + 20 * np.eye(40, dtype=np.float32), a[..., :2]), "f32[3, 40, 40]"
    ),
    "sort": Program(lambda x: ops.top_k(x, 900), "i32[3, 1000]"),
    "sort_symbolic": Program(ops.argsort, "f32[n]", sizes(n=[129, 128, 1, 0, 3000])),
    "scatter": Program(lambda x, y, i: ops.scatter(x, y, i, 0), "f32[7, 5] f32[90, 5] i64[90, 5]"),
    **{
        f"scatter_add_{dtype}": Program(
            lambda x, y, i: ops.scatter_add(x, y, i, 0), f"{dtype}[7, 5] {dtype}[90, 5] i64[90, 5]"
        )
        for dtype in ("f32", "f64", "i8", "i32")
    },
    "matmul": Program(lambda a, b, c: ops.relu(a @ b + c), "f32[131, 77] f32[77, 140] f32[140]"),
    "matmul_orders": every_order("f32", 72, 40, 36),
    "matmul_symbolic": Program(ops.matmul, "f32[n, m] f32[m, n]", NM),
    "matmul_any_rows": Program(ops.matmul, "f32[n, 512] f32[512, 512]", sizes(n=[1, 4, 5, 70])),
    "matmul_deep": Program(ops.matmul, "f32[9, 5000] f32[5000, 11]"),
    "matmul_batched": Program(ops.matmul, "f64[3, 33, 20] f64[3, 20, 17]"),
    "matmul_integers": Program(ops.matmul, "i16[33, 20] i16[20, 17]"),
    "matmul_f16": every_order("f16", 136, 200, 72),
    "matmul_bf16_odd": Program(ops.matmul, "bf16[67, 131] bf16[131, 75]"),
    "convolution": Program(
        lambda x, w: ops.conv2d(x, w, (2, 1), padding=(1, 1, 1, 1)),
        "f16[2, 9, 9, 8] f16[3, 3, 8, 24]",
    ),
    **{
        f"quantized_{name}": Program(quantized(name), "f32[1, 512]")
        for name in (FORMATS if LONG else ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_XXS"))
    },
    "quantized_prompt": Program(quantized("Q4_K"), "f32[19, 512]"),
    "attention": Program(
        causal, "f32[2, n, 40] f32[2, m, 40] f32[2, m, 72]", sizes(n=[70, 1, 40], m=[100, 33, 9])
    ),
    "attention_bf16": Program(causal, "bf16[2, 150, 64] bf16[2, 150, 64] bf16[2, 150, 64]"),
    "attention_gradients": Program(causal_gradients, "f32[70, 24] f32[75, 24] f32[75, 16]"),
    "attention_gradients_f16": Program(causal_gradients, "f16[70, 72] f16[75, 72] f16[75, 16]"),
}

# These take the largest tiles of a real GPU, and too long on a software driver.
LARGE = {
    "matmul": Program(ops.matmul, "f32[2052, 260] f32[260, 2100]"),
    "matmul_bf16": every_order("bf16", 2048, 328, 2056),
    "matmul_f16": Program(lambda a, b: ops.gelu(a @ b), "f16[1400, 512] f16[512, 1408]"),
    "matmul_narrow": Program(ops.matmul, "bf16[1024, 512] bf16[512, 1024]"),
    "attention": Program(causal, "bf16[4, 1000, 128] bf16[4, 1000, 128] bf16[4, 1000, 128]"),
    "attention_f32": Program(
        causal_gradients, "f32[4, 500, 128] f32[4, 500, 128] f32[4, 500, 128]"
    ),
    "rows": Program(lambda x: (ops.softmax(x), ops.sum(x, 0), ops.cumsum(x, 0)), "f32[300, 20000]"),
}
