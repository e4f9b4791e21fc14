"""The instructions that add several products to each lane: four of bytes, or two of 16 bits."""

from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.codegen.shuffles import joined
from opweave.passes.weights.panels import EACH_BYTE
from opweave.runtime.cpu.machine import Machine

_BYTEWISE = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}
_PAIRWISE = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}


def _bytes(x: Reg) -> Reg:
    return x.code.pure("vector.bitcast", "i8", 4 * x.lanes, [x])


def _in_register(
    code: Code, machine: Machine, total: Reg, unsigned: Reg, signed: Reg, small: bool
) -> Reg | None:
    lanes, bits, operands = total.lanes, 32 * total.lanes, (_bytes(unsigned), _bytes(signed))
    if machine.has_vnni:
        return code.computed(f"llvm.x86.avx512.vpdpbusd.{bits}", "i32", lanes, total, *operands)
    if machine.has("i8mm"):
        return code.computed("llvm.aarch64.neon.usdot", "i32", lanes, total, *operands)
    if not (machine.has("avx2") or machine.has("dotprod")):
        return None
    if not small:  # x86 would saturate its sums of pairs, and Arm would take the top bit as a sign.
        low = _in_register(code, machine, total, unsigned & 127 * EACH_BYTE, signed, True)
        top, zero = (unsigned >> 7) & EACH_BYTE, code.like(0, total)
        high = _in_register(code, machine, zero, top, signed, True)
        return low and high and low + (high << 7)
    if machine.has("dotprod"):
        return code.computed("llvm.aarch64.neon.sdot", "i32", lanes, total, *operands)
    pairs = code.computed(_BYTEWISE[bits], "i16", 2 * lanes, *operands)
    return total + code.computed(_PAIRWISE[bits], "i32", lanes, pairs, code.like(1, pairs))


def _by_shifts(code: Code, total: Reg, unsigned: Reg, signed: Reg) -> Reg:
    for shift in range(0, 32, 8):
        factor = code.apply("arith.shrsi", signed << 24 - shift, code.like(24, signed))
        total += ((unsigned >> shift) & 255) * factor
    return total


def dot(code: Code, machine: Machine, total: Reg, unsigned: Reg, signed: Reg, small: bool) -> Reg:
    lanes, width = max(x.lanes for x in (total, unsigned, signed)), machine.lanes
    parts: list[Reg] = []
    for first in range(0, lanes - width + 1, width):
        picks = range(first, first + width)
        a, b, c = (
            code.shuffle(x, x, picks) if x.lanes > width else code.spread(x, width)
            for x in (total, unsigned, signed)
        )
        if part := _in_register(code, machine, a, b, c, small):
            parts.append(part)
    return joined(parts) if parts else _by_shifts(code, total, unsigned, signed)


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
