"""The sides of a product of bytes or of bf16s, as a register tile reads them.

The tile broadcasts its scalars straight from memory, so they are copied for it: widened, or as
words that hold several terms each. The rows of a packed panel are interleaved into such words too.
"""

import math
from dataclasses import replace

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory
from opweave.dtypes import DType
from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.arithmetic import memory_type
from opweave.lowering.codegen.builder import Reg, Word
from opweave.lowering.cpu.codegen.code import SPARE_BYTES
from opweave.lowering.cpu.codegen.dots import dot, dot_of_halves, dot_of_shorts, dot_of_signed
from opweave.lowering.cpu.codegen.evaluator import Place
from opweave.lowering.cpu.codegen.frame import Frame, Ranges
from opweave.lowering.cpu.codegen.tile import Tile
from opweave.lowering.cpu.schedules.products import MOST_ROWS, Product
from opweave.passes.analysis.products import SMALL_BYTE
from opweave.passes.weights.panels import EACH_BYTE

_SIGN = 128  # Flipping it adds as much to a signed byte, which makes it unsigned.


def multiply_add(frame: Frame, product: Product, factor: Reg, vector: Reg, total: Reg) -> Reg:
    if product.terms == 1:
        return frame.code.multiply_add(factor, vector, total)
    if product.terms == 2 and product.stage.target.dtype.is_float():
        return dot_of_halves(frame.code, total, vector, factor)
    if product.terms == 2:
        return dot_of_shorts(frame.code, frame.machine, total, vector, factor)
    if product.scalars.dtype is product.vectors.dtype:
        return dot_of_signed(frame.code, total, vector, factor)
    sides = (vector, factor) if product.vectors.dtype is DType.uint32 else (factor, vector)
    is_small = product.is_small and not frame.machine.has("dotprod")
    return dot(frame.code, frame.machine, total, *sides, most=127 if is_small else 255)


def _as_term(part: Reg, product: Product, terms: int) -> Reg:
    """A row of a panel, as wide as its share of a word."""
    code, dtype = part.code, product.vectors.dtype
    if product.is_small:
        part = code.apply("arith.maxsi", part, code.like(-SMALL_BYTE, part))
        return code.apply("arith.minsi", part, code.like(SMALL_BYTE, part))
    if terms == 2 and dtype.bits == 8:
        return part.to("i16", "arith.extsi" if dtype is DType.int8 else "arith.extui")
    return part


def _as_words(parts: list[Reg]) -> Reg:
    """Word `i` has element `i` of each part, with the first lowest."""
    while len(parts) > 1:
        code, lanes, wider = parts[0].code, parts[0].lanes, f"i{64 // len(parts)}"
        picks = [i + side * lanes for i in range(lanes) for side in (0, 1)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [
            code.pure("vector.bitcast", wider, lanes, [code.shuffle(a, b, picks)]) for a, b in pairs
        ]
    return parts[0]


class NarrowSides:
    """For one block of the sum, of at most `step` terms. `product` and `ranges` read the copies."""

    def __init__(self, tile: Tile, product: Product, ranges: Ranges, step: int, terms: int) -> None:
        self.tile, self.frame, self.code = tile, tile.frame, tile.code
        (self.summed,), self.row = product.stage.inner, product.row
        self.start, self.stop = ranges[self.summed]
        self.source = product.scalars.args[0] if terms > 1 else product.scalars
        if terms == 2 and self.source.dtype.is_integral():
            self.source = self.source.cast(DType.int16)
        are_signed = self.source.dtype is product.vectors.dtype is DType.int8
        self.flips = are_signed and self.frame.machine.is_x86  # It has no dot of signed bytes.
        self.top, self.words = Loop.named("first", MOST_ROWS), Loop.named("word", step // terms)
        self.width = self.frame.machine.lanes * terms
        self.pitch = -(-step // 64) * 64 + 16 * terms  # Rows do not meet in a set of the cache.
        self.copies = self.frame.scratch(MOST_ROWS * self.pitch, memory_type(self.source.dtype))
        word = DType.uint32 if self.flips or self.source.dtype is DType.uint8 else DType.int32
        copied = Memory(word if terms > 1 else self.source.dtype, (1,))
        row = self.row.dim - self.top.dim if self.row else 0
        offset = row * (self.pitch // terms) + self.words.dim
        self.frame.places[copied] = Place(self.copies, memory_type(copied.dtype), offset)
        self.product = replace(product, scalars=scalar.load(copied, [offset]), terms=terms)
        if terms == 1:
            own = self.summed.dim - (front := Loop.named("front", self.summed.extent)).dim
            self.frame.values[front] = self.start
            place = replace(self.frame.places[copied], offset=row * self.pitch + own)
            self.frame.places[copied], self.ranges = place, ranges
            return
        count = (self.stop - self.start + terms - 1) // terms
        self.ranges = {**ranges, self.words: (0, count)}
        self._interleave(product, step, terms, count)

    def _interleave(self, product: Product, step: int, terms: int, count: Word) -> None:
        frame, code, tile, lanes = self.frame, self.code, self.tile, self.frame.machine.lanes
        panel = frame.places[product.vectors.detail]
        is_unsigned = product.vectors.dtype is DType.uint8
        words, sums = (
            Memory(DType.uint32 if is_unsigned else DType.int32, (1,)),
            Memory(DType.int32, (1,)),
        )
        frame.places[words] = tile.rows(step // terms, self.words.dim, "i32")
        frame.places[sums] = tile.rows(1, 0, "i32")
        width = math.gcd(tile.block, max(lanes, 16))  # Bytes are read 16 or more at a time.
        totals = [code.variable(0, "i32", width) for _ in range(0, tile.block, width)]
        first, last = tile.span()
        run = SPARE_BYTES // product.vectors.dtype.size_in_bytes  # The columns that the zeros span.
        is_whole = is_multiple(self.summed.extent, terms)
        with code.loop(0, count) as word:
            # What was not packed, past the last term or the last column, counts as 0.
            rows = [code.word(word * terms + term) for term in range(terms)]
            for column, total in zip(range(0, tile.block, width), totals, strict=True):
                parts, within = [], column % run
                for term, row in enumerate(rows):
                    at = row * tile.block + (column - within)
                    start = code.offset(panel.pointer, at, panel.element)
                    if term and not is_whole:
                        start = code.select(row < self.stop - self.start, start, code.zeros)
                    place = code.offset(start, within, panel.element)
                    if not is_multiple(tile.lane.extent, tile.block):
                        place = code.select(code.word(first + column) < last, place, code.zeros)
                    parts.append(_as_term(code.load(place, panel.element, width), product, terms))
                value = _as_words(parts)
                code.store(
                    value,
                    code.offset(frame.places[words].pointer, word * tile.block + column, "i32"),
                )
                if self.flips:
                    ones = code.like(EACH_BYTE, value)
                    total.set(dot(code, frame.machine, total.get(), ones, value, most=127))
        for column, total in zip(range(0, tile.block, width), totals, strict=True):
            code.store(total.get() * -_SIGN, code.offset(frame.places[sums].pointer, column, "i32"))
        self.product = replace(
            self.product,
            stage=replace(
                product.stage, inner=(self.words,), loops=(*product.stage.outer, self.words)
            ),
            vectors=scalar.load(words, [tile.lane.dim]),
            initial=scalar.load(sums, [tile.lane.dim]) if self.flips else None,
        )

    def copy(self, top: Word, bottom: Word) -> None:
        """Copies the scalars of the rows of one register tile."""
        frame, code, width = self.frame, self.code, self.width
        element, frame.values[self.top] = memory_type(self.source.dtype), top
        whole = is_multiple(self.summed.extent, width) and is_multiple(
            self.words.extent * self.product.terms, width
        )
        with code.loop(top, bottom) as row:
            frame.values.update({self.row: row} if self.row else {})
            line = code.offset(self.copies, (row - top) * self.pitch - self.start, element)
            for lanes in frame.vectors(
                self.summed, self.start, self.stop, width, whole, aligned=False
            ):
                value = code.spread(frame.at(lanes).scalar(self.source), width)
                value = value ^ _SIGN if self.flips else value
                value = code.select(lanes.mask, value, 0) if lanes.mask else value
                code.store(value, code.offset(line, frame.values[self.summed], element))
