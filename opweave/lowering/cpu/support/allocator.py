"""The allocator of results and temporaries. It keeps large blocks, so calls take no page faults.

A block is 64-byte aligned, and the words before it hold what `malloc` gave, its capacity and the
next free block. Large capacities are rounded up to one of four sizes between powers of two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opweave.dialect import mlir
from opweave.lowering.codegen.builder import POINTER, Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.runtime.cpu.machine import Machine

RESERVE, RELEASE = "opweave_reserve", "opweave_release"

SMALL = 2**16  # `malloc` recycles these well by itself.
HUGE_PAGE = 2**21
MOST_KEPT = 2**30
KEPT_PAST_A_MISS = 2**28  # With more than this unused when nothing fits, the sizes have moved on.
_MADV_HUGEPAGE = 14

HEADER_BYTES = 24
_ORIGIN, _CAPACITY, _NEXT = -1, -2, -3
_LOCK, _KEPT, _LISTS, _CLASSES = 0, 1, 8, 256


def _heap(code: Code) -> Reg:
    return code.global_data("opweave_heap", bytes(8 * (_LISTS + _CLASSES)), constant=False)


@contextmanager
def _locked(code: Code) -> Iterator[Reg]:
    heap = _heap(code)
    with code.repeat_while(lambda: code.atomic("swap", heap, 1).ne(0)):
        code.call("sched_yield", returns="i32")
    yield heap
    code.atomic("swap", heap, 0)


def is_null(pointer: Reg) -> Reg:
    return pointer.to("i64", "llvm.ptrtoint").eq(0)


def _size_class(code: Code, size: Reg) -> tuple[Reg, Reg]:
    """The free list for a large size, and the capacity of the blocks on it."""
    zeros = code.pure(
        "llvm.intr.ctlz", "i64", 0, [size - 1], is_zero_poison=mlir.attribute("false")
    )
    shift = 61 - zeros
    quarters = ((size - 1) >> shift) + 1
    return code.offset(_heap(code), shift * 4 + quarters + (_LISTS - 5)), quarters << shift


def mark_as_mapped(code: Code, block: Reg, origin: Reg, length: Reg) -> None:
    """Lets a block that lies in a mapping of its own be released like any other."""
    code.set_field(block, _ORIGIN, origin)
    code.set_field(block, _CAPACITY, 0 - length)


def _emit_release(module: Any) -> None:
    code = Code(module, RELEASE, [POINTER])
    (block,) = code.args
    with code.when(~is_null(block)):
        capacity, kept = code.field(block, _CAPACITY), code.variable(0, "i1")
        with (
            code.when(capacity > SMALL),
            _locked(code) as heap,
            code.when(code.field(heap, _KEPT) < MOST_KEPT),
        ):
            free_list, _ = _size_class(code, capacity)
            code.set_field(block, _NEXT, code.load(free_list, POINTER))
            code.store(block, free_list)
            code.set_field(heap, _KEPT, code.field(heap, _KEPT) + capacity)
            kept.set(1)
        with code.when(capacity < 0):
            code.call("munmap", code.field(block, _ORIGIN, POINTER), 0 - capacity, returns="i32")
        with code.when(~kept.get() & (capacity >= 0)):
            code.call("free", code.field(block, _ORIGIN, POINTER))
    code.finish()


def _take_kept(code: Code, slot: Reg, free_list: Reg, capacity: Reg) -> None:
    with _locked(code) as heap:
        found = code.load(free_list, POINTER)
        with code.when(~is_null(found)):
            code.store(code.field(found, _NEXT, POINTER), free_list)
            code.set_field(heap, _KEPT, code.field(heap, _KEPT) - capacity)
            code.store(found, slot)
        with code.when(is_null(found) & (code.field(heap, _KEPT) > KEPT_PAST_A_MISS)):
            code.set_field(heap, _KEPT, 0)
            with code.loop(_LISTS, _LISTS + _CLASSES) as other:
                with code.repeat_while(lambda: ~is_null(code.field(heap, other, POINTER))):
                    block = code.field(heap, other, POINTER)
                    code.set_field(heap, other, code.field(block, _NEXT, POINTER))
                    code.call("free", code.field(block, _ORIGIN, POINTER))


def _allocate(code: Code, machine: Machine, slot: Reg, size: Reg, capacity: Reg) -> None:
    alignment = code.select(size >= HUGE_PAGE, HUGE_PAGE, 64)
    origin = code.call("malloc", capacity + alignment + 64, returns=POINTER)
    with code.when(~is_null(origin)):
        address = origin.to("i64", "llvm.ptrtoint")
        start = (address + alignment + (HEADER_BYTES - 1)) & (0 - alignment)
        block = code.offset(origin, start - address, "i8")
        if "linux" in machine.triple:
            with code.when(size >= HUGE_PAGE):
                code.call(
                    "madvise",
                    block,
                    size & -HUGE_PAGE,
                    code.word(_MADV_HUGEPAGE, "i32"),
                    returns="i32",
                )
        code.set_field(block, _ORIGIN, origin)
        code.set_field(block, _CAPACITY, capacity)
        code.store(block, slot)


def _emit_reserve(module: Any, machine: Machine) -> None:
    """`bool reserve(void **slot, size)` leaves a block of that size in `slot`."""
    code = Code(module, RESERVE, [POINTER, "i64"], "i1")
    slot, size = code.args
    held, enough = code.load(slot, POINTER), code.variable(0, "i1")
    with code.when(~is_null(held)):
        enough.set(code.field(held, _CAPACITY) >= size)
    with code.when(~enough.get()):
        code.call(RELEASE, held)
        code.store(0, slot)
        capacity = code.variable(size)
        with code.when(size > SMALL):
            free_list, rounded = _size_class(code, size)
            capacity.set(rounded)
            _take_kept(code, slot, free_list, rounded)
        with code.when(is_null(code.load(slot, POINTER))):
            _allocate(code, machine, slot, size, capacity.get())
    code.finish(~is_null(code.load(slot, POINTER)))


def emit_allocator(module: Any, machine: Machine) -> None:
    _emit_release(module)
    _emit_reserve(module, machine)
