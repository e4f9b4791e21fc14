"""Products of f16 tiles by Vulkan's cooperative matrices, with sums in f32."""

import itertools
from typing import cast

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dialect.scalar import Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.lowering.builder import Reg
from opweave.lowering.gpu import spirv
from opweave.lowering.gpu.frame import Frame
from opweave.lowering.gpu.tiles import MultiplyAdds, Panel, Totals
from opweave.lowering.gpu.vulkan import VulkanCode
from opweave.runtime.gpu.target import Target

SIDE, DEPTH, PADDING = 64, 16, 8


class CooperativeMatrices(MultiplyAdds):
    """Each of four subgroups has a quarter of the tile.

    No thread knows which results it holds, so they are dealt out again through shared memory.
    """

    @staticmethod
    def fits(dtype: DType, target: Target) -> bool:
        has_room = target.shared_bytes >= 2**15 and 32 <= 4 * target.subgroup <= target.most_threads
        return bool(target.matrix) and dtype is DType.float16 and has_room

    def __init__(self, frame: Frame, dtype: DType, rows: int) -> None:
        super().__init__(frame, dtype, rows, lanes=8, depth=DEPTH)
        self.code = cast(VulkanCode, frame.code)
        self.code.needs.add(spirv.MATRICES)
        self._height, self._width, self._step = height, width, step = frame.target.matrix
        self._types = [
            f'!gpu.mma_matrix<{a}x{b}x{element}, "{use}Op">'
            for a, b, element, use in [
                (height, step, "f16", "A"),
                (step, width, "f16", "B"),
                (height, width, "f32", "C"),
            ]
        ]
        self._stored = f"!spirv.coopmatrix<{height}x{width}xf32, Subgroup, MatrixAcc>"
        y, x, _ = frame.split(frame.thread, [2, 2, frame.target.subgroup])
        self._rows = [y * (SIDE // 2) + i for i in range(0, SIDE // 2, height)]
        self._columns = [x * (SIDE // 2) + i for i in range(0, SIDE // 2, width)]

    def panel(self, role: str, length: int, along_depth: bool, buffers: int = 1) -> Panel:
        count = buffers * DEPTH * (length + PADDING)
        return Panel(self.frame.shared(role, self.dtype, count, "f16"), length, False, 0, buffers)

    def offset(self, panel: Panel, position: Size, depth: Size) -> Size:
        return panel.start + depth * (panel.length + PADDING) + position

    def _cast(self, matrix: Reg, kind: str) -> Reg:
        """Variables hold SPIR-V's type, which the `gpu` dialect's is converted to."""
        return self.code.effect("builtin.unrealized_conversion_cast", [matrix], kind)

    def zeros(self, columns: int) -> Totals:
        zero = self.code.constant(0, "f32")
        matrix = self.code.effect("gpu.subgroup_mma_constant_matrix", [zero], self._types[2])
        initial = self._cast(matrix, self._stored)
        return [[self.code.variable(initial) for _ in self._columns] for _ in self._rows]

    def _load(self, panel: Panel, side: int, position: Size, depth: int) -> Reg:
        index = self.code.subscript(self.frame.index(self.offset(panel, position, depth), "i32"))
        return self.code.effect(
            "gpu.subgroup_mma_load_matrix",
            [self.frame.places[panel.memory].start, index],
            self._types[side],
            leadDimension=mlir.attribute(f"{panel.length + PADDING} : index"),
            **({} if side else {"transpose": ir.UnitAttr.get()}),
        )

    def multiply(self, a: Panel, b: Panel, totals: Totals) -> None:
        for depth in range(0, DEPTH, self._step):
            lefts = [self._load(a, 0, row, depth) for row in self._rows]
            rights = [self._load(b, 1, column, depth) for column in self._columns]
            pairs = itertools.product(lefts, rights)
            for (left, right), total in zip(pairs, itertools.chain(*totals), strict=True):
                operands = [left, right, self._cast(total.get(), self._types[2])]
                made = self.code.effect("gpu.subgroup_mma_compute", operands, self._types[2])
                total.set(self._cast(made, self._stored))

    def results(self, totals: Totals) -> list[list[Scalar]]:
        frame, code = self.frame, self.code
        tile = frame.shared("results", DType.float32, SIDE * SIDE)
        corners = itertools.product(self._rows, self._columns)
        for (row, column), total in zip(corners, itertools.chain(*totals), strict=True):
            index = code.subscript(frame.index(row * SIDE + column, "i32"))
            operands = [self._cast(total.get(), self._types[2]), frame.places[tile].start, index]
            stride = mlir.attribute(f"{SIDE} : index")
            code.effect("gpu.subgroup_mma_store_matrix", operands, leadDimension=stride)
        code.barrier()
        starts, run = self.own_columns(SIDE)
        columns = [first + i for first in starts for i in range(run)]
        found = (frame.read(tile, [row * SIDE + x for x in columns]) for row in self.own_rows())
        return [[frame.held(x, DType.float32) for x in row] for row in found]
