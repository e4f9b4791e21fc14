"""Weights in GGUF's block formats. A decoder maps bytes `[..., block]` to f32 `[..., weights]`."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite, wrapper
from opweave.dialect.value import Value
from opweave.dtypes import FLOATS, DType
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["QuantizationEncoding", "dequantize", "qmatmul"]


class QuantizationEncoding(enum.Enum):
    """A GGUF block format. GPTQ is listed because MAX lists it, and every op refuses it."""

    Q4_0 = "Q4_0"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    Q8_0 = "Q8_0"
    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    GPTQ = "GPTQ"

    @property
    def is_gguf(self) -> bool:
        return self in _FORMATS

    @property
    def block_size(self) -> int:
        """The bytes in one block."""
        return sum(_format(self).fields)

    @property
    def elements_per_block(self) -> int:
        """The weights in one block."""
        return _format(self).weights


def _half(pair: Value) -> Value:
    """A little-endian f16."""
    low, high = ops.split(ops.cast(pair, DType.uint16), [1, 1], -1)
    return ops.widen(ops.bitcast(low | (high << 8), DType.float16))


def _unpacked(packed: Value, bits: int, run: int) -> Value:
    """Fields of `bits` bits. Each `run` of bytes gives all its lowest fields, then the next."""
    *blocks, count = packed.shape
    shifts = ops.cast(ops.iota([8 // bits, 1], 0) * bits, DType.uint8)
    fields = (ops.reshape(packed, [*blocks, count // run, 1, run]) >> shifts) & (2**bits - 1)
    return ops.flatten(fields, -3)


def _float(integers: Value) -> Value:
    return ops.convert(integers, DType.float32)


def _signed(octets: Value) -> Value:
    return _float(ops.bitcast(octets, DType.int8))


def _five_bits(high: Value, low: Value) -> Value:
    return _float(_unpacked(low, 4, 16) | (_unpacked(high, 1, 1) << 4))


def _q4_0(scale: Value, low: Value) -> Value:
    return _half(scale) * (_float(_unpacked(low, 4, 16)) - 8)


def _q4_1(scale: Value, minimum: Value, low: Value) -> Value:
    return _half(scale) * _float(_unpacked(low, 4, 16)) + _half(minimum)


def _q5_0(scale: Value, high: Value, low: Value) -> Value:
    return _half(scale) * (_five_bits(high, low) - 16)


def _q5_1(scale: Value, minimum: Value, high: Value, low: Value) -> Value:
    return _half(scale) * _five_bits(high, low) + _half(minimum)


def _q8_0(scale: Value, levels: Value) -> Value:
    return _half(scale) * _signed(levels)


def _in_groups(levels: Value, size: int) -> Value:
    return ops.reshape(_float(levels), [*levels.shape[:-1], levels.shape[-1] // size, size])


def _scaled_groups(scale: Value, offset: Value, factors: Value, levels: Value) -> Value:
    """Eight groups of 32 levels, each with a 6-bit factor for the scale and one for the offset."""
    scales, offsets, shared = ops.split(factors, [4, 4, 4], -1)

    def per_group(unit: Value, own: Value, nibbles: Value) -> Value:
        # The last four groups have a nibble each, and borrow the top bits of the first four.
        six_bits = ops.concat([own & 63, nibbles | ((own >> 6) << 4)], -1)
        return ops.unsqueeze(_half(unit) * _float(six_bits), -1)

    scaled = per_group(scale, scales, shared & 15) * _in_groups(levels, 32)
    return ops.flatten(scaled - per_group(offset, offsets, shared >> 4), -2)


def _q4_k(scale: Value, offset: Value, factors: Value, low: Value) -> Value:
    return _scaled_groups(scale, offset, factors, _unpacked(low, 4, 32))


def _q5_k(scale: Value, offset: Value, factors: Value, high: Value, low: Value) -> Value:
    levels = _unpacked(low, 4, 32) | (_unpacked(high, 1, 32) << 4)
    return _scaled_groups(scale, offset, factors, levels)


def _q6_k(low: Value, high: Value, factors: Value, scale: Value) -> Value:
    levels = _in_groups(_unpacked(low, 4, 64) | (_unpacked(high, 2, 32) << 4), 16) - 32
    return ops.flatten(ops.unsqueeze(_half(scale) * _signed(factors), -1) * levels, -2)


class _Format(NamedTuple):
    weights: int
    fields: tuple[int, ...]  # The bytes of each of the decoder's arguments, in a block's order.
    decode: Callable[..., Value]


_FORMATS = {
    QuantizationEncoding.Q4_0: _Format(32, (2, 16), _q4_0),
    QuantizationEncoding.Q4_1: _Format(32, (2, 2, 16), _q4_1),
    QuantizationEncoding.Q5_0: _Format(32, (2, 4, 16), _q5_0),
    QuantizationEncoding.Q5_1: _Format(32, (2, 2, 4, 16), _q5_1),
    QuantizationEncoding.Q8_0: _Format(32, (2, 32), _q8_0),
    QuantizationEncoding.Q4_K: _Format(256, (2, 2, 12, 128), _q4_k),
    QuantizationEncoding.Q5_K: _Format(256, (2, 2, 12, 32, 128), _q5_k),
    QuantizationEncoding.Q6_K: _Format(256, (128, 64, 16, 2), _q6_k),
}


def _format(encoding: QuantizationEncoding) -> _Format:
    if encoding not in _FORMATS:
        known = ", ".join(option.name for option in _FORMATS)
        raise ArgumentError(f"{encoding.name} is not supported", f"Use a GGUF encoding: {known}.")
    return _FORMATS[encoding]


@composite()
def dequantize(encoding: QuantizationEncoding, quantized: Value) -> Value:
    """The f32 weights in a u8 tensor whose last axis holds whole GGUF blocks."""
    layout, size = _format(encoding), encoding.block_size
    if quantized.dtype is not DType.uint8:
        raise DTypeError(f"the blocks must be raw bytes, as u8, not {quantized.type}")
    if not quantized.rank:
        raise ShapeError(f"{quantized.type} has no axis to hold blocks")
    *rows, length = quantized.shape
    message = (
        f"the last {encoding.name} block of {quantized.type} is truncated: one has {size} bytes"
    )
    ops.require(-(length % size), message)
    blocks = ops.reshape(quantized, [*rows, length // size, size])
    return ops.flatten(layout.decode(*ops.split(blocks, layout.fields, -1)), -2)


@composite(name="qmatmul")
def _qmatmul(encoding: QuantizationEncoding, lhs: Value, rhs: Value) -> Value:
    """`lhs @ dequantize(encoding, rhs).T`."""
    promotion.check_dtype(lhs, FLOATS, "lhs")
    promotion.check_rank(rhs, 2, "rhs")
    weights, wide = dequantize(encoding, rhs), ops.widen(lhs)
    inner = weights.shape[1]
    message = f"a row of {rhs.type} holds {inner} {encoding.name} weights, unlike {lhs.type}"
    if not lhs.rank:
        raise ShapeError(message)
    if lhs.shape[-1] != inner:
        wide = ops.rebind_op(wide, [*lhs.shape[:-1], inner], message)
    return ops.convert(wide @ ops.convert(weights, wide.dtype).T, lhs.dtype)


@wrapper
def qmatmul(encoding: QuantizationEncoding, config: None, lhs: Any, *rhs: Any) -> Value:
    """`lhs @ dequantize(encoding, rhs).T`, in the dtype of `lhs`, which is not itself quantised.

    `rhs` is one u8 matrix, with a row of GGUF blocks for each output. `config` must be None.
    """
    if config is not None or encoding is QuantizationEncoding.GPTQ:
        hint = "Convert the weights to a GGUF encoding, and pass None as the config."
        raise ArgumentError("GPTQ and its quantization config are not supported", hint)
    if len(rhs) != 1:
        raise ArgumentError(f"a GGUF encoding takes one tensor of blocks, not {len(rhs)}")
    return _qmatmul(encoding, lhs, *rhs)
