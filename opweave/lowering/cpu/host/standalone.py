"""One object file that needs only the C library: kernels, plan, weights, allocator and threads."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from opweave import dims
from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.errors import ArgumentError
from opweave.kernel.stages import Kernel
from opweave.lowering.codegen.builder import POINTER, Reg
from opweave.lowering.cpu.codegen.code import Code, llvm_ir
from opweave.lowering.cpu.codegen.evaluator import Evaluator
from opweave.lowering.cpu.codegen.transpose import emit_transpose
from opweave.lowering.cpu.host.backend import HostBackend
from opweave.lowering.cpu.host.entry import emit_host
from opweave.lowering.cpu.host.header import input_dims
from opweave.lowering.cpu.support.allocator import RELEASE, emit_allocator, is_null
from opweave.lowering.cpu.support.callbacks import POLL
from opweave.lowering.cpu.support.pool import emit_locks, emit_pool, emit_start
from opweave.runtime.abi import OUT_OF_MEMORY, entry_symbol, kernel_symbol
from opweave.runtime.memory.array import ALIGNMENT
from opweave.runtime.memory.weights import Data
from opweave.runtime.plan import LARGEST_DIM, Plan

MOST_WEIGHT_BYTES = 2**31 - 2**27  # Code reaches its data by 32-bit offsets.

_WEIGHTS = "opweave_weights"
_MARK = xxhash.xxh3_128_hexdigest(b"the weights follow").encode().ljust(ALIGNMENT, b".")


def _result_slots(code: Code, plan: Plan, outputs: Reg) -> list[Reg]:
    starts = itertools.accumulate((1 + len(x.shape) for x in plan.outputs[:-1]), initial=0)
    return [code.offset(outputs, start) for start in starts][: len(plan.outputs)]


def _buffer_overlaps(code: Code, plan: Plan, arguments: Reg, lengths: Reg) -> Reg:
    """Whether a buffer shares a byte with another input, which would then see its stores."""
    found, count = code.variable(0), len(plan.inputs)
    is_buffer = code.global_data("opweave_is_buffer", np.array(plan.buffers, "<i8").tobytes())
    with code.loop(0, count) as i, code.when(code.field(is_buffer, i).ne(0)):
        with code.loop(0, count) as j:
            gap = code.field(arguments, j) - code.field(arguments, i)
            shared = code.minimum(code.field(lengths, i), gap + code.field(lengths, j))
            with code.when((shared > code.maximum(gap, 0)) & j.ne(i)):
                found.set(1)
    return found.get().ne(0)


def _emit_run(module: Any, name: str, plan: Plan, offsets: Sequence[int]) -> None:
    code = Code(module, name, [POINTER, POINTER], "i32", lift=False)
    (inputs, outputs), fits = code.args, code.word(1, "i1")
    arguments, lengths, weights, sizes = (
        code.stack(len(listed) + 1)
        for listed in (plan.inputs, plan.inputs, plan.weights, plan.sizes)
    )
    values: dict[Any, Any] = {}
    for word, dim in enumerate(input_dims(plan), len(plan.inputs)):
        values[dims.Symbol.intern(dim)] = value = code.field(inputs, word)
        code.set_field(sizes, plan.sizes.index(dim), value)
    data = code.global_data(_WEIGHTS, _MARK)
    for number, layout in enumerate(plan.inputs):
        given, is_empty = code.field(inputs, number, POINTER), code.word(0, "i1")
        length = code.word(layout.dtype.size_in_bytes)
        for size in layout.shape:
            count = code.word(Evaluator(code, values).index(size))
            fits &= (count >= 0) & (count < LARGEST_DIM)
            is_empty |= count.eq(0)
            length *= count
        code.set_field(lengths, number, length)
        fits &= is_empty | ~is_null(given)
        # Kernels may read the first element of even an empty tensor.
        code.set_field(arguments, number, code.select(is_empty, arguments, given))
    for number, offset in enumerate(offsets):
        code.set_field(weights, number, code.offset(data, len(_MARK) + offset, "i8"))
    status = code.variable(len(plan.failures) + 1)
    if any(plan.buffers) and len(plan.inputs) > 1:
        overlaps = fits & _buffer_overlaps(code, plan, arguments, lengths)
        status.set(code.select(overlaps, len(plan.failures) + 2, status.get()))
        fits &= ~overlaps
    with code.when(fits):
        entry, caller = entry_symbol(plan.name), code.word(0, POINTER)
        status.set(code.call(entry, arguments, weights, sizes, outputs, caller, returns="i64"))
    with code.when(status.get().ne(0)):
        for slot in _result_slots(code, plan, outputs):
            code.store(0, slot)
    code.finish(status.get().to("i32", "arith.trunci"))


def _emit_free(module: Any, name: str, plan: Plan) -> None:
    code = Code(module, name, [POINTER])
    for slot in _result_slots(code, plan, *code.args):
        code.call(RELEASE, code.load(slot, POINTER))
        code.store(0, slot)
    code.finish()


def _emit_error(module: Any, name: str, plan: Plan) -> None:
    messages = [
        "out of memory",
        "no error",
        *(
            f"{x.source.file}:{x.source.line}: {x.message}" if x.source else x.message
            for x in plan.failures
        ),
        "a size is negative or too large, or an input is null",
        "a buffer overlaps another input",
        "unknown status",
    ]
    texts = [message.encode(errors="replace") + b"\0" for message in messages]
    starts = np.cumsum([0, *map(len, texts)], dtype="<i8")
    code = Code(module, name, ["i32"], POINTER)
    row, last = code.args[0].to("i64", "arith.extsi") - OUT_OF_MEMORY, len(texts) - 1
    row = code.select((row >= 0) & (row < last), row, last)
    start = code.field(code.global_data("opweave_message_starts", starts.tobytes()), row)
    code.finish(code.offset(code.global_data("opweave_messages", b"".join(texts)), start, "i8"))


def _hide(module: Any) -> None:
    """Makes all that is defined so far local, so that a program can link several graphs."""
    for op in module.body.operations:
        if op.operation.name == "llvm.mlir.global" or len(op.regions[0].blocks):
            name = "llvm.linkage" if op.operation.name == "func.func" else "linkage"
            op.attributes[name] = mlir.attribute("#llvm.linkage<internal>")


@mlir.active()
def compile_object(
    name: str,
    kernels: Mapping[str, Kernel],
    plan: Plan,
    forms: Sequence[Data],
    backend: HostBackend,
) -> list[Any]:
    """The pieces of an object file that defines what `header` declares."""
    pieces = [form.reshape(-1).view(np.uint8).data for form in forms]
    gaps = [bytes(ALIGNMENT - piece.nbytes % ALIGNMENT) for piece in pieces]
    *offsets, total = itertools.accumulate(
        (piece.nbytes + len(gap) for piece, gap in zip(pieces, gaps, strict=True)), initial=0
    )
    if total > MOST_WEIGHT_BYTES:
        raise ArgumentError(
            f"an object file holds {MOST_WEIGHT_BYTES:,} bytes of weights at most, not {total:,}",
            "Pass the largest ones as arguments.",
        )
    module, machine = ir.Module.create(), backend.machine
    for emit in (emit_allocator, emit_pool, emit_transpose):
        emit(module, machine)
    codes = {
        kernel: backend.emit_kernel(module, kernel_symbol(kernel), kernels[kernel])[0]
        for kernel in dict.fromkeys(launch.kernel for launch in plan.launches())
    }
    Code(module, POLL, [POINTER], "i64").finish(0)  # Signals are the C program's own affair.
    emit_host(module, plan, codes)
    emit_locks(module)
    _hide(module)
    _emit_run(module, f"{name}_run", plan, offsets)
    _emit_free(module, f"{name}_free", plan)
    _emit_error(module, f"{name}_error", plan)
    emit_start(module, f"{name}_start_threads")
    # Weights would be slow to pass through two IRs as text, so LLVM only leaves room for them.
    mark, room = f"[{len(_MARK)} x i8]", f"[{total} x i8]"
    definition = (
        f"@{_WEIGHTS} = internal externally_initialized constant <{{ {mark}, {room} }}> "
        f'<{{ {mark} c"{_MARK.decode()}", {room} zeroinitializer }}>, align {ALIGNMENT}'
    )
    image = machine.compile(re.sub(f"(?m)^@{_WEIGHTS} = .*$", definition, llvm_ir(module)))
    start, whole = image.index(_MARK) + len(_MARK), memoryview(image)
    return [
        whole[:start],
        *itertools.chain(*zip(pieces, gaps, strict=True)),
        whole[start + total :],
    ]
