"""The instructions that add several products to each lane: four of bytes, or two of 16 bits."""

from collections.abc import Sequence
from typing import NamedTuple

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Index, Rewriter, Scalar
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.codegen.shuffles import joined
from opweave.passes.weights.panels import EACH_BYTE
from opweave.runtime.cpu.machine import Machine

_BYTEWISE = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}
_SHUFFLES = {
    128: "llvm.aarch64.neon.tbl1.v16i8",
    256: "llvm.x86.avx2.pshuf.b",
    512: "llvm.x86.avx512.pshuf.b.512",
}
_PAIRWISE = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}


def _bytes(x: Reg) -> Reg:
    return x.code.pure("vector.bitcast", "i8", 4 * x.lanes, [x])


class _Sum(NamedTuple):
    """One register of sums: `total`, and on x86 what 16-bit lanes hold and have room for."""

    total: Reg
    pairs: Reg | None = None
    room: int = 0

    def whole(self, code: Code) -> Reg:
        if self.pairs is None:
            return self.total
        lanes, ones = self.total.lanes, code.like(1, self.pairs)
        return self.total + code.computed(_PAIRWISE[32 * lanes], "i32", lanes, self.pairs, ones)


def _nibbles(x: Scalar, shift: int) -> Scalar:
    if x.op == "lookup":
        return scalar.lookup(x.args[0], tuple(entry >> shift & 15 for entry in x.detail))
    return x >> shift & 15 * EACH_BYTE


class ByNibbles(Rewriter):
    """Splits each dot that would saturate in `_by_pairs`. Rows share the work of splitting."""

    def __init__(self) -> None:
        super().__init__()
        self._halves: dict[Scalar, list[Scalar]] = {}

    def rebuilt(self, node: Scalar, args: Sequence[Scalar], at: Index) -> Scalar:
        if node.op != "dot" or node.detail <= 127:
            return super().rebuilt(node, args, at)
        total, unsigned, signed = args
        sums = zip(self._halves.get(total, [total, total.like(0)]), (0, 4), strict=True)
        low, high = halves = [scalar.dot(x, _nibbles(unsigned, i), signed, 15) for x, i in sums]
        self._halves[whole := low + (high << 4)] = halves
        return whole


def adds_pairs(machine: Machine) -> bool:
    return machine.has("avx2") and not machine.has_vnni


def _by_pairs(code: Code, sums: _Sum, unsigned: Reg, signed: Reg, most: int) -> _Sum:
    """x86 adds two products in 16 bits. Small ones go on adding up there, which is quicker."""
    assert most <= 127, "larger bytes saturate, so `ByNibbles` must split them"
    name, lanes, needed = _BYTEWISE[32 * signed.lanes], 2 * signed.lanes, 2 * most * 128
    new = code.computed(name, "i16", lanes, _bytes(unsigned), _bytes(signed))
    if sums.pairs is None or needed > sums.room:
        return _Sum(sums.whole(code), new, 2**15 - needed)
    # Left alone, LLVM finishes one sum before the next, and spills the operands that they share.
    return _Sum(sums.total, code.pinned(sums.pairs + new), sums.room - needed)


def _in_register(
    code: Code, machine: Machine, sums: _Sum, unsigned: Reg, signed: Reg, most: int
) -> _Sum:
    total, lanes = sums.total, sums.total.lanes
    if adds_pairs(machine):
        return _by_pairs(code, sums, unsigned, signed, most)
    if machine.is_x86 or machine.has("i8mm"):
        name = f"x86.avx512.vpdpbusd.{32 * lanes}" if machine.is_x86 else "aarch64.neon.usdot"
    elif most > 127:  # Arm takes the top bit as a sign, so 128 is taken away and made up for.
        ones, zero = code.like(EACH_BYTE, total), code.like(0, total)
        total += dot_of_signed(code, zero, ones, signed) << 7
        return _Sum(dot_of_signed(code, total, unsigned ^ 128 * EACH_BYTE, signed))
    else:
        return _Sum(dot_of_signed(code, total, unsigned, signed))
    return _Sum(
        code.computed(f"llvm.{name}", "i32", lanes, total, _bytes(unsigned), _bytes(signed))
    )


def _by_shifts(code: Code, total: Reg, unsigned: Reg, signed: Reg) -> Reg:
    for shift in range(0, 32, 8):
        factor = code.apply("arith.shrsi", signed << 24 - shift, code.like(24, signed))
        total += ((unsigned >> shift) & 255) * factor
    return total


def _registers(code: Code, x: Reg, lanes: int, width: int) -> list[Reg]:
    picks = (range(first, first + width) for first in range(0, lanes, width))
    return [
        code.shuffle(x, x, each) if x.lanes > width else code.spread(x, width) for each in picks
    ]


def dot(code: Code, machine: Machine, total: Reg, unsigned: Reg, signed: Reg, most: int) -> Reg:
    """A dot onto the result of another goes on from that one's parts. LLVM drops what is unused."""
    lanes, width = max(x.lanes for x in (total, unsigned, signed)), machine.lanes
    if lanes < width or not any(map(machine.has, ("avx2", "dotprod", "i8mm"))):
        return _by_shifts(code, total, unsigned, signed)
    sums = code.parts_of_dots.get(total) or [*map(_Sum, _registers(code, total, lanes, width))]
    sides = zip(sums, *(_registers(code, x, lanes, width) for x in (unsigned, signed)), strict=True)
    sums = [_in_register(code, machine, so_far, a, b, most) for so_far, a, b in sides]
    result = joined([each.whole(code) for each in sums])
    code.parts_of_dots[result] = sums
    return result


def dot_of_signed(code: Code, total: Reg, a: Reg, b: Reg) -> Reg:
    """`total` plus the products of the four i8s in each word, for an Arm CPU with dot products."""
    sides = zip(*(_registers(code, x, total.lanes, 4) for x in (total, a, b)), strict=True)
    name = "llvm.aarch64.neon.sdot"
    return joined([code.computed(name, "i32", 4, z, _bytes(x), _bytes(y)) for z, x, y in sides])


def lookup(code: Code, machine: Machine, codes: Reg, table: tuple[int, ...]) -> Reg | None:
    """By one shuffle of bytes, if the CPU has that."""
    width = machine.lanes
    if codes.lanes < width or (machine.is_x86 and not machine.has("avx2")):
        return None
    entries = bytes(table).ljust(16, b"\0")
    words = [
        code.word(int.from_bytes(entries[i : i + 4], "little", signed=True), "i32")
        for i in range(0, 16, 4)
    ]
    held = _bytes(code.pure("vector.from_elements", "i32", width, words * (width // 4)))
    found = (
        code.computed(_SHUFFLES[32 * width], "i8", 4 * width, held, _bytes(part))
        for part in _registers(code, codes, codes.lanes, width)
    )
    return joined([code.pure("vector.bitcast", "i32", width, [part]) for part in found])


def dot_of_halves(code: Code, total: Reg, a: Reg, b: Reg) -> Reg:
    """`total` plus the products of the two bf16s in each word, for a CPU with AVX512-BF16."""
    parts = []
    for first in range(0, total.lanes, 16):
        so_far, *words = (code.shuffle(x, x, range(first, first + 16)) for x in (total, a, b))
        halves = (code.pure("vector.bitcast", "bf16", 32, [x]) for x in words)
        parts.append(code.computed("llvm.x86.avx512bf16.dpbf16ps.512", "f32", 16, so_far, *halves))
    return joined(parts)


def dot_of_shorts(code: Code, machine: Machine, total: Reg, a: Reg, b: Reg) -> Reg:
    """`total` plus the products of the two i16s in each word, for a CPU with AVX2."""
    parts, lanes = [], machine.lanes
    for first in range(0, total.lanes, lanes):
        so_far, *words = (code.shuffle(x, x, range(first, first + lanes)) for x in (total, a, b))
        shorts = (code.pure("vector.bitcast", "i16", 2 * lanes, [x]) for x in words)
        parts.append(so_far + code.computed(_PAIRWISE[32 * lanes], "i32", lanes, *shorts))
    return joined(parts)
