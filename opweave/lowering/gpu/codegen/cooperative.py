"""Products of f16 tiles by Vulkan's cooperative matrices, with sums in f32."""

import itertools
from typing import Any, cast

from opweave.dialect import mlir
from opweave.dialect.core.scalar import Memory, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.frame import Frame
from opweave.lowering.gpu.codegen.tiles import MultiplyAdds, Panel, Totals
from opweave.lowering.gpu.targets import spirv
from opweave.lowering.gpu.targets.vulkan import VulkanCode

SIDE, DEPTH, PADDING = 64, 16, 8


class CooperativeMatrices(MultiplyAdds):
    """Each of four subgroups has a quarter of the tile.

    No thread knows which results it holds, so they are dealt out again through shared memory.
    """

    def __init__(self, frame: Frame, dtype: DType, rows: int) -> None:
        super().__init__(frame, dtype, rows, lanes=8, depth=DEPTH)
        self.code = cast(VulkanCode, frame.code)
        self.code.needs.add(spirv.MATRICES)
        height, width, self._step = frame.target.matrix
        self._left = f"!spirv.coopmatrix<{height}x{self._step}xf16, Subgroup, MatrixA>"
        self._right = f"!spirv.coopmatrix<{self._step}x{width}xf16, Subgroup, MatrixB>"
        self._sum = f"!spirv.coopmatrix<{height}x{width}xf32, Subgroup, MatrixAcc>"
        y, x, _ = frame.split(frame.thread, [2, 2, frame.target.subgroup])
        self._rows = [y * (SIDE // 2) + i for i in range(0, SIDE // 2, height)]
        self._columns = [x * (SIDE // 2) + i for i in range(0, SIDE // 2, width)]

    def panel(self, role: str, length: int, along_depth: bool, buffers: int = 1) -> Panel:
        count = buffers * DEPTH * (length + PADDING)
        return Panel(self.frame.shared(role, self.dtype, count, "f16"), length, False, 0, buffers)

    def offset(self, panel: Panel, position: Size, depth: Size) -> Size:
        return panel.start + depth * (panel.length + PADDING) + position

    def zeros(self, columns: int) -> Totals:
        zero = self.code.effect(
            "spirv.CompositeConstruct", [self.code.constant(0, "f32")], self._sum
        )
        return [[self.code.variable(zero) for _ in self._columns] for _ in self._rows]

    def _corner(self, memory: Memory, offset: Size) -> Reg:
        return self.code.slot(self.frame.places[memory], self.frame.index(offset, "i32"))

    def _load(self, panel: Panel, position: Size, depth: int, kind: str, order: str) -> Reg:
        corner = self._corner(panel.memory, self.offset(panel, position, depth))
        operands = [corner, self.code.constant(panel.length + PADDING, "i32")]
        return self.code.effect("spirv.KHR.CooperativeMatrixLoad", operands, kind, **_layout(order))

    def multiply(self, a: Panel, b: Panel, totals: Totals) -> None:
        for depth in range(0, DEPTH, self._step):
            lefts = [self._load(a, y, depth, self._left, "Column") for y in self._rows]
            rights = [self._load(b, x, depth, self._right, "Row") for x in self._columns]
            pairs = itertools.product(lefts, rights)
            for pair, total in zip(pairs, itertools.chain(*totals), strict=True):
                operands = [*pair, total.get()]
                total.set(
                    self.code.effect("spirv.KHR.CooperativeMatrixMulAdd", operands, self._sum)
                )

    def results(self, totals: Totals) -> list[list[Scalar]]:
        frame, code = self.frame, self.code
        tile = frame.shared("results", DType.float32, SIDE * SIDE)
        corners = itertools.product(self._rows, self._columns)
        for (y, x), total in zip(corners, itertools.chain(*totals), strict=True):
            operands = [self._corner(tile, y * SIDE + x), total.get(), code.constant(SIDE, "i32")]
            code.effect("spirv.KHR.CooperativeMatrixStore", operands, **_layout("Row"))
        code.barrier()
        starts, run = self.own_columns(SIDE)
        columns = [first + i for first in starts for i in range(run)]
        found = (frame.read(tile, [row * SIDE + x for x in columns]) for row in self.own_rows())
        return [[frame.held(x, DType.float32) for x in row] for row in found]


def _layout(order: str) -> dict[str, Any]:
    return {"matrix_layout": mlir.attribute(f"#spirv.coop_matrix_layout_khr<{order}Major>")}
