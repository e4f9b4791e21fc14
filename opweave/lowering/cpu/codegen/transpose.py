"""The transposition that kernels share, done in registers."""

from collections.abc import Sequence
from typing import Any

from opweave.lowering.codegen.builder import POINTER, Reg, Word, bytes_of
from opweave.lowering.cpu.codegen.code import Code
from opweave.runtime.cpu.machine import Machine

TRANSPOSE = "opweave_transpose"
AHEAD_BYTES = 256  # Along each row of the source.
ELEMENTS = {1: "i8", 2: "i16", 4: "f32", 8: "f64"}  # What stands for any type of that many bytes.


def side_of(element: str, machine: Machine) -> int:
    """Of the square that is turned at once."""
    return {"i8": 16, "i16": max(machine.lanes, 8)}.get(
        element, 4 * machine.lanes // bytes_of(element)
    )


def _turn(code: Code, vectors: list[Reg]) -> list[Reg]:
    """Interleaving the two halves of the rows, once for each bit of the width, transposes them."""
    count = len(vectors)
    half = count // 2
    low = [i // 2 + count * (i % 2) for i in range(count)]
    for _ in range(count.bit_length() - 1):
        vectors = [
            code.shuffle(vectors[i], vectors[i + half], [pick + start for pick in low])
            for i in range(half)
            for start in (0, half)
        ]
    return vectors


def transpose(code: Code, element: str, side: int, square: Reg, arguments: Sequence[Reg]) -> None:
    """`target[c * target_stride + r] = source[r * source_stride + c]`, for `rows` and `columns`.

    A block that is not full is turned in the memory `square`.
    """
    source, source_stride, target, target_stride, rows, columns = arguments

    def line(start: Reg, step: Word, number: Word) -> Reg:
        return code.offset(start, step * number, element)

    with code.loop(0, rows, side) as row, code.loop(0, columns, side) as column:
        reading = code.offset(source, row * source_stride + column, element)
        writing = code.offset(target, column * target_stride + row, element)
        is_part = (rows - row < side) | (columns - column < side)
        with code.when(is_part), code.loop(0, side) as i:
            mask = code.first_lanes(columns - column, side)
            at = line(reading, source_stride, code.minimum(i, rows - row - 1))
            code.store(code.load(at, element, side, mask), line(square, side, i))
        start, step = (
            code.select(is_part, square, reading),
            code.select(is_part, side, source_stride),
        )
        for i in range(side):
            code.prefetch(line(start, step, i), 1, level=1, ahead=AHEAD_BYTES)
        block = [code.load(line(start, step, i), element, side) for i in range(side)]
        start, step = (
            code.select(is_part, square, writing),
            code.select(is_part, side, target_stride),
        )
        for i, vector in enumerate(_turn(code, block)):
            code.store(vector, line(start, step, i))
        with code.when(is_part), code.loop(0, code.minimum(columns - column, side)) as i:
            turned = code.load(line(square, side, i), element, side)
            code.store(turned, line(writing, target_stride, i), code.first_lanes(rows - row, side))


def emit_transpose(module: Any, machine: Machine) -> None:
    for size, element in ELEMENTS.items():
        code = Code(module, f"{TRANSPOSE}{size}", [POINTER, "i64", POINTER, "i64", "i64", "i64"])
        side = side_of(element, machine)
        transpose(code, element, side, code.stack(side * side, element, 64), code.args)
        code.finish()
