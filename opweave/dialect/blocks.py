"""GGUF's block formats: how the weights of a block follow from its bytes.

A weight is `scale * (level - bias) + offset`, with an unsigned level. A block is a few f16 units
and a payload. Each decoder is written once, and reads a block either as the file has it, a level at
a time, or from a panel, four levels at a time.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from opweave.dialect import scalar
from opweave.dialect.scalar import Scalar
from opweave.dims import Size
from opweave.dtypes import DType

EACH_BYTE = 0x01010101


def _i32(number: Size) -> Scalar | int:
    return number if isinstance(number, int) else scalar.index(number).convert(DType.int32)


def _joined(parts: list[Scalar], bits: int) -> Scalar:
    return functools.reduce(operator.or_, (x << bits * i if i else x for i, x in enumerate(parts)))


class Block(Protocol):
    """Positions are in bytes from the start of the payload, and integers are i32."""

    @property
    def ones(self) -> int:
        """A 1 in each byte that `run` fills."""

    def unit(self, number: int) -> Scalar:
        """One of the f16 units."""

    def byte(self, at: Size) -> Scalar:
        """One byte."""

    def run(self, at: Size) -> Scalar:
        """The bytes that hold a level each."""

    def flags(self, position: Size) -> Scalar:
        """For each level, its bit of the payload's first word."""


class Weights(NamedTuple):
    levels: Scalar
    scale: Scalar
    offset: Scalar | None = None


@dataclass(frozen=True)
class Format:
    decode: Callable[[Block, Size], Weights]
    weights: int
    words: int  # Of 32 bits, in the payload.
    units: int = 1
    bias: int = 0
    group: int = 32  # How many weights share a scale.
    has_flags: bool = False
    has_wide_levels: bool = False  # Whether a level can exceed 127.
    units_last: bool = False

    @property
    def size(self) -> int:
        return 2 * self.units + 4 * self.words

    @property
    def has_offsets(self) -> bool:
        return self.units == 2

    def weight(self, found: Weights, level: Scalar) -> Scalar:
        centered = (level - self.bias if self.bias else level).convert(DType.float32)
        if found.offset is None:
            return centered * found.scale
        return scalar.fma(centered, found.scale, found.offset)


@dataclass(frozen=True)
class FileBlock:
    """A block as a file has it. `read` gives one of its bytes as a u8."""

    format: Format
    read: Callable[[Size], Scalar]
    ones = 1

    def unit(self, number: Size) -> Scalar:
        at = 4 * self.format.words * self.format.units_last + 2 * number
        pair = [self.read(at + i).convert(DType.uint16) for i in (0, 1)]
        return _joined(pair, 8).bitcast(DType.float16)

    def byte(self, at: Size) -> Scalar:
        return self.read(at + 2 * self.format.units * (not self.format.units_last)).convert(
            DType.int32
        )

    run = byte

    def flags(self, position: Size) -> Scalar:
        return (self._word(0) >> _i32(position)) & 1

    def _word(self, number: Size) -> Scalar:
        return _joined([self.byte(4 * number + i) for i in range(4)], 8)

    def panel_word(self, number: Size) -> Scalar:
        """A word of the payload. Flags are reordered: bit `4 * i + j` goes to bit i of byte j."""
        word = self._word(number)
        if not self.format.has_flags:
            return word
        spread = [(((word >> 4 * i) & 15) * 0x204081) & EACH_BYTE for i in range(8)]
        return scalar.select(scalar.nonnegative(number - 1), word, _joined(spread, 1))


@dataclass(frozen=True)
class PanelBlock:
    """A block as a panel has it: its units, and its payload as `FileBlock.panel_word`s."""

    unit: Callable[[int], Scalar]
    word: Callable[[Size], Scalar]
    ones = EACH_BYTE

    def byte(self, at: Size) -> Scalar:
        return (self.word(at // 4) >> _i32(at % 4 * 8)) & 255

    def run(self, at: Size) -> Scalar:
        return self.word(at // 4)

    def flags(self, position: Size) -> Scalar:
        return (self.word(0) >> _i32(position // 4)) & EACH_BYTE


def _unit(block: Block, number: int) -> Scalar:
    return block.unit(number).convert(DType.float32)


def _fields(block: Block, start: int, position: Size, bits: int, run: int) -> Scalar:
    """Fields of `bits` bits. Each `run` of bytes gives all its lowest fields, then the next."""
    per_run = run * 8 // bits
    packed = block.run(start + position // per_run * run + position % run)
    return (packed >> _i32(position % per_run // run * bits)) & block.ones * ((1 << bits) - 1)


def _q4_0(block: Block, position: Size) -> Weights:
    return Weights(_fields(block, 0, position, 4, 16), _unit(block, 0))


def _q4_1(block: Block, position: Size) -> Weights:
    return _q4_0(block, position)._replace(offset=_unit(block, 1))


def _q5_0(block: Block, position: Size) -> Weights:
    levels = _fields(block, 4, position, 4, 16) | (block.flags(position) << 4)
    return Weights(levels, _unit(block, 0))


def _q5_1(block: Block, position: Size) -> Weights:
    return _q5_0(block, position)._replace(offset=_unit(block, 1))


def _q8_0(block: Block, position: Size) -> Weights:
    return Weights(block.run(position) ^ block.ones * 128, _unit(block, 0))


def _with_factors(block: Block, position: Size, levels: Scalar) -> Weights:
    """Eight groups of 32 levels, each with a 6-bit factor for the scale and one for the offset."""
    group = position // 32

    def scaled(unit: int) -> Scalar:
        # The last four groups have a nibble each, and borrow the top bits of the first four.
        own, nibble = block.byte(4 * unit + group % 4), block.byte(8 + group % 4) >> 4 * unit
        borrowing = (nibble & 15) | ((own >> 2) & 48)
        factor = scalar.select(scalar.nonnegative(group - 4), borrowing, own & 63)
        return (-_unit(block, unit) if unit else _unit(block, unit)) * factor.convert(DType.float32)

    return Weights(levels, scaled(0), scaled(1))


def _q4_k(block: Block, position: Size) -> Weights:
    return _with_factors(block, position, _fields(block, 12, position, 4, 32))


def _q5_k(block: Block, position: Size) -> Weights:
    levels = _fields(block, 44, position, 4, 32) | (_fields(block, 12, position, 1, 32) << 4)
    return _with_factors(block, position, levels)


def _q6_k(block: Block, position: Size) -> Weights:
    levels = _fields(block, 0, position, 4, 64) | (_fields(block, 128, position, 2, 32) << 4)
    signed = (block.byte(192 + position // 16) << 24) >> 24
    return Weights(levels, _unit(block, 0) * signed.convert(DType.float32))


FORMATS = {
    "Q4_0": Format(_q4_0, 32, words=4, bias=8),
    "Q4_1": Format(_q4_1, 32, words=4, units=2),
    "Q5_0": Format(_q5_0, 32, words=5, bias=16, has_flags=True),
    "Q5_1": Format(_q5_1, 32, words=5, units=2, has_flags=True),
    "Q8_0": Format(_q8_0, 32, words=8, bias=128, has_wide_levels=True),
    "Q4_K": Format(_q4_k, 256, words=35, units=2),
    "Q5_K": Format(_q5_k, 256, words=43, units=2),
    "Q6_K": Format(_q6_k, 256, words=52, bias=32, group=16, units_last=True),
}
