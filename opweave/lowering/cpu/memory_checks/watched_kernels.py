"""A copy of a kernel, which the checking mode runs to find loads of bytes that nothing wrote.

It has the kernel's schedule. Each byte that it may access has a *shadow* a fixed distance on, which
is 0 once the byte is written. The words before its `args` hold that distance and its verdict.
"""

from __future__ import annotations

from typing import Any

from opweave import dims
from opweave.dims import Size
from opweave.lowering.codegen.builder import Reg, Word, bytes_of
from opweave.lowering.cpu.codegen.code import LINE, SPARE_BYTES, Code
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.transpose import ELEMENTS, side_of, transpose

DISTANCE, VERDICT = -1, -2
GAP = 4 * LINE  # Unset bytes after each tensor and temporary: the widest vector.


def _bits_of(element: str) -> str:
    return f"i{8 * bytes_of(element)}"


class _WatchedCode(Code):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._distance = self.field(self.args[0], DISTANCE)
        self._has_read_unset = self.variable(0, "i1")

    def field(self, record: Reg, word: Word, element: str = "i64") -> Reg:
        if record is self.args[0]:  # The arguments have no shadow.
            return super().load(self.offset(record, word), element)
        return super().field(record, word, element)

    def _shadow(self, pointer: Reg) -> Reg:
        return self.offset(pointer, self.spread(self._distance, pointer.lanes), "i8")

    def load(
        self,
        pointer: Reg,
        element: str = "i64",
        lanes: int = 0,
        mask: Reg | None = None,
        constant: bool = False,
    ) -> Reg:
        shadow = super().load(self._shadow(pointer), _bits_of(element), lanes, mask, constant)
        self._has_read_unset.set(self._has_read_unset.get() | self.any_lane(shadow.ne(0)))
        return super().load(pointer, element, lanes, mask, constant)

    def store(self, value: Word, pointer: Reg, mask: Reg | None = None) -> None:
        value = self.word(value)
        written = self.constant(0, _bits_of(value.element), value.lanes)
        super().store(written, self._shadow(pointer), mask)
        super().store(value, pointer, mask)

    def request_matrix_unit(self) -> Reg:
        """Its loads and stores would pass the shadow by."""
        return self.word(0, "i1")

    def finish(self, result: Word | None = None) -> None:
        with self.when(self._has_read_unset.get()):
            super().store(1, self.offset(self.args[0], VERDICT))
        super().finish(result)


class WatchedFrame(Frame):
    code_type = _WatchedCode

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        code = self.code  # Its spare memory needs a shadow too.
        code.zeros, code.sink = self.scratch(SPARE_BYTES, "i8"), self.scratch(1, "i64")
        code.store(code.constant(0, "i8", SPARE_BYTES), code.zeros)

    def scratch(self, count: Size, element: str) -> Reg:
        """Never on the stack, which has no shadow."""
        return self.take_scratch(dims.ceil_divide(count * bytes_of(element) + GAP, LINE))

    def transpose(self, size: int, *arguments: Word) -> None:
        side = side_of(element := ELEMENTS[size], self.machine)
        square = self.scratch(side * side, element)
        transpose(self.code, element, side, square, [*map(self.code.word, arguments)])
