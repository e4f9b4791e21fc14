"""The instructions of Intel's matrix unit, and the layouts that they read.

It has eight registers of 16 rows of 64 bytes. Four hold a square of sums, and two each side. A side
has a *plane* for each of its pieces.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from opweave.lowering.codegen.builder import Reg, Word
from opweave.lowering.cpu.codegen.code import LINE
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.schedules.matrix_tiles import SIDE, Operands

_CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
_STEP = 2 * 16 * LINE  # The bytes of a plane that two registers hold.
_BIAS, _FRACTION = 127, 23  # Of an f32's exponent, and the bits below that.


@contextmanager
def matrix_unit(frame: Frame) -> Iterator[Reg]:
    """Sets the registers up, and gives whether this process may use them."""
    code = frame.code
    with code.when(is_allowed := code.request_matrix_unit()):
        code.assembly("ldtilecfg ($0)", code.table(_CONFIGURATION))
    yield is_allowed
    with code.when(is_allowed):
        code.assembly("tilerelease")


class _Planes:
    """`count` blocks of `size` bytes, and the range of the magnitudes that were split for them."""

    def __init__(
        self, frame: Frame, operands: Operands, pieces: int, count: int, size: int
    ) -> None:
        self.code, self.operands, self.pieces, self.size = frame.code, operands, pieces, size
        self.memory = frame.scratch(count * size, "i8")
        self._least, self._most = (self.code.variable(0, "i32", SIDE // 2) for _ in range(2))

    def forget_range(self) -> None:
        self._least.set(-1)
        self._most.set(0)

    def clear(self, block: Word) -> None:
        with self.code.loop(block * self.size, (block + 1) * self.size, LINE) as at:
            self.code.store(
                self.code.constant(0, "i8", LINE), self.code.offset(self.memory, at, "i8")
            )

    def _note_range(self, bits: Reg) -> None:
        code, width = self.code, self._most.lanes
        for first in range(0, bits.lanes, width):
            size = code.shuffle(bits, bits, range(first, first + width)) & 2**31 - 1
            self._least.set(
                code.apply("arith.minui", self._least.get(), size - 1)
            )  # 0 wraps round.
            self._most.set(code.apply("arith.maxui", self._most.get(), size))

    def _split(self, x: Reg) -> list[Reg]:
        """Each piece is the high half of a word, whose low half is 0."""
        self._note_range(bits := x.to("i32", "arith.bitcast"))
        pieces = []
        for _ in range(self.pieces - 1):
            pieces.append((bits + 2**15) & -(2**16))
            x = self.code.apply("arith.subf", x, pieces[-1].to("f32", "arith.bitcast"))
            bits = x.to("i32", "arith.bitcast")
        return [*pieces, bits]

    def exponents(self) -> tuple[Reg, Reg]:
        """Of the least magnitude that is not 0, and of the greatest."""
        least, most = (
            self.code.fold_lanes(x.get(), functools.partial(self.code.apply, how))
            for x, how in ((self._least, "arith.minui"), (self._most, "arith.maxui"))
        )
        return (least >> _FRACTION) - _BIAS, (most >> _FRACTION) - _BIAS


class Strip(_Planes):
    """`SIDE` rows of the scalars. Each plane is a matrix, with the terms along its rows."""

    def __init__(self, frame: Frame, operands: Operands, steps: int) -> None:
        self.pitch = (
            (steps + 1) | 1
        ) * LINE  # Odd, so that rows do not meet in a set of the cache.
        super().__init__(
            frame, operands, operands.pieces[0], 1, operands.pieces[0] * SIDE * self.pitch
        )

    def store(self, terms: Reg, row: Word, position: Word) -> None:
        code, pieces = self.code, [terms]
        if self.operands.are_split:
            halves = (
                code.pure("vector.bitcast", "i16", 2 * x.lanes, [x]) for x in self._split(terms)
            )
            pieces = [code.shuffle(x, x, range(1, x.lanes, 2)) for x in halves]
        for number, piece in enumerate(pieces):
            line = code.offset(self.memory, (row + number * SIDE) * self.pitch, "i8")
            code.store(piece, code.offset(line, position, piece.element))


class Columns(_Planes):
    """Blocks of `SIDE` columns of the vectors. A word holds consecutive terms of a column."""

    def __init__(self, frame: Frame, operands: Operands, steps: int, count: int) -> None:
        super().__init__(
            frame, operands, operands.pieces[1], count, operands.pieces[1] * steps * _STEP
        )

    def store(self, row: Reg, column: Word, position: Word) -> None:
        """The terms of a word come in order, and each is added to those before it."""
        code, terms = self.code, self.operands.terms
        word, place = (
            code.word(position % terms // (terms // 16)),
            code.word(position % (terms // 16)),
        )
        shift = (place * (512 // terms)).to("i32", "arith.trunci")
        if self.operands.are_split:
            pieces = [x >> 16 - shift for x in self._split(row)]
        else:
            pieces = [row.to("i32", "arith.extui") << shift]
        first = position // terms * self.pieces * _STEP + word * 2 * LINE
        first += column // SIDE * self.size + column % SIDE * 4
        for number, piece in enumerate(pieces):
            at = code.offset(self.memory, first + number * _STEP, "i8")
            code.store(
                code.load(code.select(place.ne(0), at, code.zeros), "i32", row.lanes) | piece, at
            )


def is_in_range(scalars: tuple[Reg, Reg], vectors: tuple[Reg, Reg]) -> Reg:
    """Whether numbers with these exponents lose nothing by being split.

    The unit takes a subnormal piece or product for 0, and the pieces of an infinity are NaN.
    """
    lows, highs = ([a, b, a + b] for a, b in zip(scalars, vectors, strict=True))
    return functools.reduce(operator.and_, [*(x >= -100 for x in lows), *(x <= 110 for x in highs)])


def _step(strip: Strip) -> str:
    """`$0` and `$2` are the two sides, and `$1` and `$3` the bytes between their rows."""
    operands, lines, loaded = strip.operands, [], dict[int, str]()
    products = [(a, b, i, j) for a, b in operands.pairs for i in (0, 1) for j in (0, 1)]
    # If another thread shares the core, the unit waits long for what is not in the level 1 cache.
    ahead = [f"{row * strip.pitch + LINE}($0)" for row in range(operands.pieces[0] * SIDE)]
    size = operands.pieces[1] * _STEP
    ahead += [f"{at}($2)" for at in range(size, 2 * size, LINE)]
    for number, (a, b, i, j) in enumerate(products):
        left, right = (
            f"{(a * SIDE + i * 16) * strip.pitch}($0,$1)",
            f"{b * _STEP + j * LINE}($2,$3)",
        )
        for register, place in ((4 + i, left), (6 + j, right)):
            if loaded.get(register) != place:
                lines.append(f"tileloadd {place}, %tmm{register}")
                loaded[register] = place
        lines.append(f"{operands.instruction} %tmm{6 + j}, %tmm{4 + i}, %tmm{2 * i + j}")
        lines += [f"prefetcht0 {x}" for x in ahead[number :: len(products)] if len(products) > 4]
    return "\n".join(lines)


def multiply(
    strip: Strip, columns: Columns, block: Word, steps: Word, sums: Reg, pitch: int
) -> None:
    """Writes a square of `sums`, whose rows are `pitch` bytes apart."""
    code = strip.code
    code.assembly("\n".join(f"tilezero %tmm{number}" for number in range(4)))
    with code.loop(0, steps) as step:
        left = code.offset(strip.memory, step * LINE, "i8")
        right = code.offset(
            columns.memory, block * columns.size + step * columns.pieces * _STEP, "i8"
        )
        code.assembly(_step(strip), left, strip.pitch, right, 2 * LINE)
    stores = (f"tilestored %tmm{n}, {n // 2 * 16 * pitch + n % 2 * LINE}($0,$1)" for n in range(4))
    code.assembly("\n".join(stores), sums, pitch)
