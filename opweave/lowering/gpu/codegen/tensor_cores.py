"""Products of f16 and bf16 tiles on NVIDIA's tensor cores, with sums in f32.

A panel keeps its operand's order. It is made of lines of 64 halves, whose eight vectors are
permuted by the line's number, so that neither rows nor columns meet in a bank.
"""

import itertools
from collections.abc import Sequence
from typing import cast

from opweave.dialect.core.scalar import TRUE, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.evaluator import windows
from opweave.lowering.gpu.codegen.frame import Frame
from opweave.lowering.gpu.codegen.tiles import Engine, Panel, Totals
from opweave.lowering.gpu.schedules.products import LINE, VECTOR
from opweave.lowering.gpu.targets.cuda import CudaCode

WARP = 32
STEP = 16  # The depth of one instruction, and the rows that it gives a warp.


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


class Warps(Engine):
    """`mma.sync`, from sm_80 on. The warps form a grid that is `across` wide."""

    depth, lanes = LINE, 4

    def __init__(self, frame: Frame, dtype: DType, rows: int, across: int = 1) -> None:
        super().__init__(frame, dtype, rows)
        self.code, self.across = cast(CudaCode, frame.code), across
        down = frame.threads // WARP // across
        self._y, self._x, self._lane = frame.split(frame.thread, [down, across, WARP])
        self._height = rows // down

    def own_rows(self) -> list[Size]:
        first = self._y * self._height + self.frame.split(self._lane, [8, 4])[0]
        return [first + row for row in range(0, self._height, 8)]

    def own_columns(self, columns: int) -> tuple[list[Size], int]:
        width = columns // self.across
        first = self._x * width + 2 * self.frame.split(self._lane, [8, 4])[1]
        return [first + column for column in range(0, width, 8)], 2

    def panel(self, role: str, length: int, along_depth: bool, buffers: int = 1) -> Panel:
        memory = self.frame.shared(role, self.dtype, buffers * length * LINE, alignment=1024)
        return Panel(memory, length, along_depth, 0, buffers)

    def offset(self, panel: Panel, position: Size, depth: Size) -> Size:
        frame = self.frame
        line, along = (position, depth) if panel.along_depth else (depth, position)
        block, vector, element = frame.split(along, [0, LINE // VECTOR, VECTOR])
        a, b = (frame.index(x, "i32") for x in (vector, frame.split(line, [0, 8])[1]))
        swizzled = frame.name(self.code.word(a, "i32") ^ b, LINE // VECTOR)
        return panel.start + (block * self.depth + line) * LINE + swizzled * VECTOR + element

    def _address(self, panel: Panel, offset: Size) -> Reg:
        ((base, fixed, _),) = windows([offset], "i16")
        return self.code.address(
            self.frame.places[panel.memory], self.frame.index(base, "i32"), fixed
        )

    def _copies(self, panel: Panel, offset: Size, values: Sequence[Scalar]) -> bool:
        frame, first = self.frame, values[0]
        if any(x.op != "load" or x.args != first.args for x in values):
            return False
        offsets = [x.indices[0] for x in values]
        base, fixed, count = next(windows(offsets, "i16"))
        if count != VECTOR or offsets != [base + fixed + i for i in range(VECTOR)]:
            return False
        guard = first.args[0] if first.args else TRUE
        source = self.code.address(
            frame.places[first.detail], *frame.offset(first.detail, base, fixed, guard)
        )
        # What is not read is filled with zeros.
        size = self.code.select(frame.scalar(guard), self.code.constant(16, "i32"), 0)
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        self.code.assembly(text, [self._address(panel, offset), source, size])
        return True

    def commit(self) -> None:
        self.code.assembly("cp.async.commit_group;")

    def publish(self, pending: int = 0) -> None:
        self.code.assembly(f"cp.async.wait_group {pending};")
        super().publish()

    @property
    def _types(self) -> str:
        return "f32.bf16.bf16" if self.dtype is DType.bfloat16 else "f32.f16.f16"

    def _fragment(self, panel: Panel, position: Size, depth: int) -> list[Reg]:
        """A square of 16, as four squares of 8: down the positions, and then along the depth."""
        deeper, lower, line = self.frame.split(self._lane, [2, 2, 8])
        at = position + 8 * lower, depth + 8 * deeper
        at = (at[0] + line, at[1]) if panel.along_depth else (at[0], at[1] + line)
        form = "x4" if panel.along_depth else "x4.trans"
        text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {_registers(0, 4)}, [$4];"
        return self.code.assembly(
            text, [self._address(panel, self.offset(panel, *at))], ["i32"] * 4
        )

    def multiply(self, a: Panel, b: Panel, totals: Totals) -> None:
        width, operands = b.length // self.across, ((0, 4), (8, 4), (12, 2), (0, 4))
        text = f"mma.sync.aligned.m16n8k16.row.col.{self._types}.f32 "
        text += ", ".join(itertools.starmap(_registers, operands)) + ";"
        for depth in range(0, self.depth, STEP):
            lefts = [
                self._fragment(a, self._y * self._height + row, depth)
                for row in range(0, self._height, STEP)
            ]
            for column in range(0, width, STEP):
                right = self._fragment(b, self._x * width + column, depth)
                for (i, left), half in itertools.product(enumerate(lefts), range(2)):
                    first = column // 4 + 2 * half
                    cells = [x for row in totals[2 * i : 2 * i + 2] for x in row[first : first + 2]]
                    inputs = [*(x.get() for x in cells), *left, *right[half::2]]
                    made = self.code.assembly(text, inputs, ["f32"] * 4, tied=True)
                    for cell, value in zip(cells, made, strict=True):
                        cell.set(value)


class Warpgroups(Warps):
    """`wgmma`, on sm_90 alone. Four warps multiply 64 rows, and read the panels themselves."""

    lag = 1

    def publish(self, pending: int = 0) -> None:
        self.code.assembly(f"cp.async.wait_group {pending};\nfence.proxy.async.shared::cta;")
        self.code.barrier()

    def _descriptor(self, panel: Panel, position: Size, depth: int) -> Reg:
        """The address, the bytes between blocks of 64 and between 8 lines, and the swizzle."""
        offset = panel.start + position * LINE + depth * (1 if panel.along_depth else LINE)
        address = ((self._address(panel, offset) & 0x3FFFF) >> 4).to("i64", "arith.extui")
        return address | (2 * LINE * self.depth >> 4) << 16 | (2 * LINE * 8 >> 4) << 32 | 1 << 62

    def _update(self, text: str, totals: Totals, inputs: Sequence[Reg] = ()) -> None:
        starts = range(0, len(totals[0]), 2)
        cells = [x for first in starts for row in totals for x in row[first : first + 2]]
        values = [*(x.get() for x in cells), *inputs]
        made = self.code.assembly(text, values, ["f32"] * len(cells), tied=True)
        for cell, value in zip(cells, made, strict=True):
            cell.set(value)

    def multiply(self, a: Panel, b: Panel, totals: Totals) -> None:
        count, group = b.length // 2, self.frame.split(self._y, [0, 4])[0]
        lines, descriptors = ["wgmma.fence.sync.aligned;"], list[Reg]()
        for depth in range(0, self.depth, STEP):
            first = 2 * count + len(descriptors)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{b.length}k16.{self._types} "
                f"{_registers(0, count)}, ${first}, ${first + 1}, 1, 1, 1, "
                f"{int(not a.along_depth)}, {int(not b.along_depth)};"
            )
            descriptors += [self._descriptor(a, group * 64, depth), self._descriptor(b, 0, depth)]
        self._update("\n".join([*lines, "wgmma.commit_group.sync.aligned;"]), totals, descriptors)

    def wait(self, totals: Totals, pending: int = 0) -> None:
        self._update(f"wgmma.wait_group.sync.aligned {pending};", totals)
