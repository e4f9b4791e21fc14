"""The network of Llama and Qwen2, in public ops. Its methods are called while tracing."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from opweave.dsl import DType, ops
from opweave.frontends.gguf.file import ModelFile, Tensor
from opweave.frontends.gguf.settings import Settings

Traced: TypeAlias = Any
Adapter: TypeAlias = Callable[[str, Traced, Traced], Traced]

_EMBEDDING, _ROPE_FACTORS = "token_embd.weight", "rope_freqs.weight"


def _floats(data: Traced, tensor: Tensor) -> Traced:
    encoding = tensor.encoding
    return ops.dequantize(encoding, data) if encoding else ops.cast(data, DType.float32)


class Transformer:
    """`matrices` has the shape `[outputs, inputs]` of each matrix of a layer, by its name."""

    def __init__(self, file: ModelFile, activations: Literal["float", "int8"]) -> None:
        self.settings = s = Settings(file)
        self._tensors, self._activations = file.tensors, activations
        queries, keys = s.heads * s.head_width, s.kv_heads * s.head_width
        self.matrices = {
            "attn_q": (queries, s.width),
            "attn_k": (keys, s.width),
            "attn_v": (keys, s.width),
            "attn_output": (s.width, queries),
            "ffn_gate": (s.hidden, s.width),
            "ffn_up": (s.hidden, s.width),
            "ffn_down": (s.width, s.hidden),
        }
        self._check_tensors(file)
        self._frequencies, self._gain = s.rotation()

    def _check_tensors(self, file: ModelFile) -> None:
        s, unused = self.settings, dict(file.tensors)

        def check(name: str, *shape: int, optional: bool = False) -> None:
            if name not in unused and not optional:
                raise file.error(f"it has no tensor {name!r}")
            if name in unused and (found := unused.pop(name).shape) != shape:
                raise file.error(
                    f"tensor {name!r} has shape {list(found)}, but the metadata says {list(shape)}"
                )

        vocabulary = len(file.items("tokenizer.ggml.tokens", str))
        check(_EMBEDDING, vocabulary, s.width)
        check("output.weight", vocabulary, s.width, optional=True)
        check("output.bias", vocabulary, optional=True)
        check("output_norm.weight", s.width)
        check(_ROPE_FACTORS, s.head_width // 2, optional=True)
        for layer in range(s.layers):
            check(f"blk.{layer}.attn_norm.weight", s.width)
            check(f"blk.{layer}.ffn_norm.weight", s.width)
            for name, shape in self.matrices.items():
                check(f"blk.{layer}.{name}.weight", *shape)
                check(f"blk.{layer}.{name}.bias", shape[0], optional=True)
        for name in unused:
            raise file.error(f"tensor {name!r} has no place in this {s.architecture} model")

    def _vector(self, name: str) -> Traced:
        return _floats(self._tensors[name].data, self._tensors[name])

    def _norm(self, x: Traced, name: str) -> Traced:
        return ops.rms_norm(x, self._vector(f"{name}.weight"), self.settings.epsilon)

    def _in_halves(self, rows: Traced, name: str) -> Traced:
        """Llama files pair neighbouring rows for rotation. Halves of a head suit vectors better."""
        if self.settings.architecture != "llama" or not name.endswith(("attn_q", "attn_k")):
            return rows
        pairs = ops.reshape(rows, [-1, self.settings.head_width // 2, 2, *rows.shape[1:]])
        return ops.reshape(ops.transpose(pairs, 1, 2), rows.shape)

    def _linear(self, x: Traced, name: str) -> Traced:
        matrix = self._tensors.get(f"{name}.weight", self._tensors[_EMBEDDING])  # It may be tied.
        rows = self._in_halves(matrix.data, name)
        if matrix.encoding:
            product = ops.qmatmul(matrix.encoding, None, x, rows, activations=self._activations)
        else:
            product = x @ ops.cast(rows, DType.float32).T
        if f"{name}.bias" in self._tensors:
            return product + self._in_halves(self._vector(f"{name}.bias"), name)
        return product

    def _rotation(self, length: Any, start: Traced) -> Callable[[Traced], Traced]:
        """Rotary embedding of `[heads, length, width]`, with one table for all layers."""
        frequencies: Traced = self._frequencies.astype(np.float32)
        if _ROPE_FACTORS in self._tensors:  # Llama 3's scaling.
            frequencies = frequencies / self._vector(_ROPE_FACTORS)
        positions = ops.cast(
            ops.range(0, length, 1, length, dtype=DType.int64) + start, DType.float32
        )
        angles = ops.reshape(positions, [length, 1, 1]) * frequencies
        cos = ops.cos(angles) * self._gain
        sin = ops.sin(angles) * np.array([[-self._gain], [self._gain]], np.float32)

        def rotate(x: Traced) -> Traced:
            halves = ops.reshape(x, [*x.shape[:2], 2, x.shape[2] // 2])
            return ops.reshape(halves * cos + halves[:, :, ::-1] * sin, x.shape)

        return rotate

    def _attend(self, q: Traced, k: Traced, v: Traced) -> Traced:
        """Each head of keys and values serves a group of query heads."""
        heads, length, width = q.shape
        if length == 1:  # The group takes the place of the queries, and its keys are read once.
            seen = ops.attention(ops.reshape(q, [k.shape[0], -1, width]), k, v)
        else:
            grouped = ops.reshape(q, [k.shape[0], heads // k.shape[0], length, width])
            seen = ops.attention(grouped, k[:, None], v[:, None], is_causal=True)
        return ops.reshape(ops.transpose(ops.reshape(seen, q.shape), 0, 1), [length, heads * width])

    def hidden(
        self,
        tokens: Traced,
        start: Traced = 0,
        cache: Sequence[Traced] = (),
        adapter: Adapter | None = None,
    ) -> Traced:
        """The last layer's output `[length, width]` for `tokens`, which follow `start` others.

        `cache` has each layer's buffer: heads of keys, then of values. `adapter(name, x, y)`
        gives what to use for `y`, the product of `x` and a matrix such as `"blk.0.attn_q"`.
        """
        s, (length,), embedding = self.settings, tokens.shape, self._tensors[_EMBEDDING]
        rotate = self._rotation(length, start)

        def linear(x: Traced, name: str) -> Traced:
            product = self._linear(x, name)
            return adapter(name, x, product) if adapter else product

        def heads(x: Traced, name: str, count: int) -> Traced:
            return ops.transpose(ops.reshape(linear(x, name), [length, count, s.head_width]), 0, 1)

        def remembered(buffer: Traced, *news: Traced) -> list[Traced]:
            halves = slice(0, s.kv_heads), slice(s.kv_heads, None)
            for half, new in zip(halves, news, strict=True):
                place = [half, (slice(start, start + length), length)]
                ops.buffer_store_slice(buffer, ops.cast(new, buffer.dtype), place)
            # One slice for both: the check of a second would force the first into a copy.
            filled = [slice(None), (slice(0, start + length), "filled")]
            kept = ops.slice_tensor(ops.buffer_load(buffer), filled)
            return [ops.cast(kept[half], DType.float32) for half in halves]

        x = _floats(ops.gather(embedding.data, tokens, 0), embedding)
        for layer in range(s.layers):
            block = f"blk.{layer}"
            normed = self._norm(x, f"{block}.attn_norm")
            q = rotate(heads(normed, f"{block}.attn_q", s.heads))
            k = rotate(heads(normed, f"{block}.attn_k", s.kv_heads))
            v = heads(normed, f"{block}.attn_v", s.kv_heads)
            if cache:
                k, v = remembered(cache[layer], k, v)
            x = x + linear(self._attend(q, k, v), f"{block}.attn_output")
            normed = self._norm(x, f"{block}.ffn_norm")
            gated = ops.silu(linear(normed, f"{block}.ffn_gate")) * linear(
                normed, f"{block}.ffn_up"
            )
            x = x + linear(gated, f"{block}.ffn_down")
        return x

    def logits(self, hidden: Traced) -> Traced:
        """The scores `[length, vocabulary]` of the token after each row of `hidden`."""
        return self._linear(self._norm(hidden, "output_norm"), "output")
