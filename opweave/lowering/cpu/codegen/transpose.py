"""The transposition of 32-bit elements that kernels share, done in registers."""

from collections.abc import Sequence
from typing import Any

from opweave.lowering.codegen.builder import POINTER, Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.runtime.cpu.machine import Machine

TRANSPOSE = "opweave_transpose"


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


def transpose(code: Code, side: int, arguments: Sequence[Reg]) -> None:
    """`target[c * target_stride + r] = source[r * source_stride + c]`, for `rows` and `columns`."""
    source, source_stride, target, target_stride, rows, columns = arguments
    with code.loop(0, rows, side) as row, code.loop(0, columns, side) as column:
        reading = code.offset(source, row * source_stride + column, "f32")
        writing = code.offset(target, column * target_stride + row, "f32")
        with code.when((rows - row >= side) & (columns - column >= side)) as otherwise:
            block = [
                code.load(code.offset(reading, source_stride * i, "f32"), "f32", side)
                for i in range(side)
            ]
            for i, vector in enumerate(_turn(code, block)):
                code.store(vector, code.offset(writing, target_stride * i, "f32"))
        with otherwise():
            mask = code.first_lanes(rows - row, side)
            places = code.lane_numbers("i64", side) * source_stride
            with code.loop(0, code.minimum(columns - column, side)) as i:
                gathered = code.load(
                    code.offset(code.offset(reading, i, "f32"), places, "f32"), "f32", mask=mask
                )
                code.store(gathered, code.offset(writing, target_stride * i, "f32"), mask)


def emit_transpose(module: Any, machine: Machine) -> None:
    code = Code(module, TRANSPOSE, [POINTER, "i64", POINTER, "i64", "i64", "i64"])
    transpose(code, machine.lanes, code.args)
    code.finish()
