"""The native call path: a CPython function that checks arguments, runs a plan and wraps results.

It is written once, and reads a table (`runtime.abi.Call`) that describes the entry point. If an
argument is not exactly what the plan takes it returns None, and Python finds out why.
"""

from typing import Any

from opweave.lowering.codegen.builder import POINTER, Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.support.allocator import RELEASE, is_null
from opweave.lowering.cpu.support.callbacks import call_python
from opweave.runtime.abi import Call, Caller, Input

# Word offsets in CPython's and NumPy's objects, which their stable ABIs fix.
_TYPE, _PAYLOAD = 1, 2  # The payload is a float's value, an ndarray's data or our one slot.
_RANK, _SHAPE, _DTYPE, _FLAGS = 3, 4, 7, 8
_CONTIGUOUS, _ALIGNED, _WRITABLE = 0x1, 0x100, 0x400


class _Call:
    def __init__(self, module: Any) -> None:
        self.code = code = Code(
            module, "opweave_call", [POINTER, POINTER, "i64"], POINTER, lift=False
        )
        owner, self.objects, self.given = code.args
        self.table = code.field(owner, _PAYLOAD, POINTER)
        self.count = self.header(Call.INPUTS)
        self.arguments, self.scalars, self.lengths = (code.stack(self.count + 1) for _ in range(3))
        self.sizes = code.stack(self.header(Call.SIZES) + 1)
        self.results = code.stack(self.header(Call.RESULT_WORDS) + 1)
        self.cursor = code.variable(code.offset(self.table, Call.END))
        self.fits = code.variable(self.given.eq(self.count))

    def header(self, field: Call, element: str = "i64") -> Reg:
        return self.code.field(self.table, field, element)

    def demand(self, condition: Reg) -> None:
        self.fits.set(self.fits.get() & condition)

    def read_arguments(self) -> None:
        code = self.code
        with code.loop(0, self.header(Call.SIZES)) as i:
            code.set_field(self.sizes, i, -1)
        with code.loop(0, self.count) as i, code.when(self.fits.get()):
            entry, given = self.cursor.get(), code.field(self.objects, i, POINTER)
            kind, rank = code.field(entry, 0), code.field(entry, 2)
            self.cursor.set(code.offset(entry, rank + 3))
            with code.when(kind >= Input.FLOAT) as otherwise:
                self._read_scalar(i, given, kind, code.field(entry, 1))
            with otherwise():
                self._read_array(i, given, kind, entry)

    def _read_scalar(self, i: Reg, given: Reg, kind: Reg, type_: Reg) -> None:
        code, slot = self.code, self.code.offset(self.scalars, i)
        self.demand(code.field(given, _TYPE).eq(type_))
        code.set_field(self.arguments, i, slot)
        code.set_field(self.lengths, i, 0)
        code.store(
            given.to("i64", "llvm.ptrtoint").eq(self.header(Call.TRUE)).to("i64", "arith.extui"),
            slot,
        )
        with code.when(self.fits.get() & kind.eq(Input.FLOAT)):
            code.store(code.field(given, _PAYLOAD), slot)
        with code.when(self.fits.get() & kind.eq(Input.INT)):
            overflow = code.stack(1)
            code.store(
                code.call("PyLong_AsLongLongAndOverflow", given, overflow, returns="i64"), slot
            )
            self.demand(code.load(overflow, "i32").eq(0))

    def _read_array(self, i: Reg, given: Reg, kind: Reg, entry: Reg) -> None:
        code, is_buffer = self.code, kind.eq(Input.BUFFER)
        type_, array = code.field(given, _TYPE), code.variable(given)
        with code.when(
            type_.eq(code.select(is_buffer, self.header(Call.BUFFER), self.header(Call.ARRAY)))
        ) as otherwise:
            array.set(code.field(given, _PAYLOAD, POINTER))
            self.demand(~is_null(array.get()))
            with code.when(self.fits.get()):  # Otherwise it is in a GPU's memory.
                self.demand(code.field(array.get(), _TYPE).eq(self.header(Call.NDARRAY)))
        with otherwise():
            self.demand(~is_buffer & type_.eq(self.header(Call.NDARRAY)))
        with code.when(self.fits.get()):
            found, rank = array.get(), code.field(entry, 2)
            self.demand(code.field(found, _DTYPE).eq(code.field(entry, 1)))
            self.demand(code.field(found, _RANK, "i32").to("i64", "arith.extsi").eq(rank))
            self.demand((code.field(found, _FLAGS, "i32") & _CONTIGUOUS).ne(0))
            length = code.variable(
                code.field(code.field(found, _DTYPE, POINTER), 5)
            )  # The item size.
            with code.loop(0, code.select(self.fits.get(), rank, 0)) as axis:
                size, wanted = (
                    code.field(code.field(found, _SHAPE, POINTER), axis),
                    code.field(entry, axis + 3),
                )
                length.set(length.get() * size)
                with code.when(wanted < 0) as otherwise:
                    before = code.field(self.sizes, ~wanted)
                    self.demand((before < 0) | before.eq(size))
                    code.set_field(self.sizes, ~wanted, size)
                with otherwise():
                    self.demand(size.eq(wanted))
            # Kernels may read the first element of even an empty tensor.
            data = code.select(
                length.get().eq(0),
                code.offset(self.scalars, i),
                code.field(found, _PAYLOAD, POINTER),
            )
            code.set_field(self.arguments, i, data)
            code.set_field(self.lengths, i, length.get())
            code.set_field(self.scalars, i, kind)

    def refuse_overlaps(self) -> None:
        """No other argument may share a buffer's memory."""
        code = self.code
        with (
            code.when(self.fits.get() & self.header(Call.HAS_BUFFERS).ne(0)),
            code.loop(0, self.count) as i,
        ):
            start, length = code.field(self.arguments, i), code.field(self.lengths, i)
            with (
                code.when((length > 0) & code.field(self.scalars, i).eq(Input.BUFFER)),
                code.loop(0, self.count) as j,
            ):
                other = code.field(self.arguments, j)
                self.demand(
                    i.eq(j)
                    | (other >= start + length)
                    | (other + code.field(self.lengths, j) <= start)
                )

    def run(self) -> Reg:
        code = self.code
        code.set_field(self.table, Call.CALLS, self.header(Call.CALLS) + 1)
        entry, weights = self.header(Call.ENTRY, POINTER), self.header(Call.WEIGHTS, POINTER)
        thread, caller = code.call("PyEval_SaveThread", returns=POINTER), code.stack(len(Caller))
        code.set_field(caller, Caller.THREAD, thread)
        code.set_field(caller, Caller.CALLBACK, self.header(Call.CALLBACK))
        code.set_field(caller, Caller.DUE, 0)
        status = code.call(
            entry, self.arguments, weights, self.sizes, self.results, caller, returns="i64"
        )
        code.call("PyEval_RestoreThread", thread)
        return status

    def report(self, status: Reg) -> None:
        """Sets the exception: the one that a Python function raises, or one that is set already."""
        code, pending = self.code, self.code.stack(3)
        parts = [code.offset(pending, i) for i in range(3)]
        code.call("PyErr_Fetch", *parts)
        function, sizes = (
            self.header(Call.ON_FAILURE, POINTER),
            self.sizes.to("i64", "llvm.ptrtoint"),
        )
        with code.when(call_python(code, function, status, sizes)) as otherwise:
            for part in parts:
                code.call("Py_DecRef", code.load(part, POINTER))
        with otherwise():
            code.call("PyErr_Restore", *(code.load(part, POINTER) for part in parts))

    def wrap_results(self) -> Reg:
        """The result, or null if Python or NumPy refuses to make a part of it."""
        code, count = self.code, self.header(Call.RESULTS)
        bare, result = self.header(Call.BARE).ne(0), code.variable(0, POINTER)
        with code.when(~bare):
            result.set(code.call("PyTuple_New", count, returns=POINTER))
        position = code.variable(self.results)
        with code.loop(0, count) as i:
            entry, written = self.cursor.get(), position.get()
            self.cursor.set(code.offset(entry, 2))
            position.set(code.offset(written, code.field(entry, 1) + 1))
            with code.when(bare | ~is_null(result.get())) as after_a_failure:
                wrapped = self._wrap(code.field(entry, 0, POINTER), code.field(entry, 1), written)
                with code.when(bare | is_null(wrapped)) as otherwise:
                    with code.when(~bare):
                        code.call("Py_DecRef", result.get())
                    result.set(wrapped)
                with otherwise():
                    code.call("PyTuple_SetItem", result.get(), i, wrapped, returns="i32")
            with after_a_failure():
                code.call(RELEASE, code.load(written, POINTER))
        return result.get()

    def _wrap(self, dtype: Reg, rank: Reg, written: Reg) -> Reg:
        """An `Array` around an ndarray, whose base gives the block back when it is collected."""
        code, null, block = self.code, self.code.word(0, POINTER), self.code.load(written, POINTER)
        array, wrapped = code.variable(null), code.variable(null)
        drop = code.function_address("opweave_drop", [POINTER])
        base = code.call("PyCapsule_New", block, null, drop, returns=POINTER)
        with code.when(is_null(base)) as otherwise:
            code.call(RELEASE, block)
        with otherwise():
            code.call("Py_IncRef", dtype)
            flags = code.word(_CONTIGUOUS | _ALIGNED | _WRITABLE, "i32")
            shape = rank.to("i32", "arith.trunci"), code.offset(written, 1)
            new, kind = (self.header(field, POINTER) for field in (Call.NEW_ARRAY, Call.NDARRAY))
            array.set(
                code.call(new, kind, dtype, *shape, null, block, flags, null, returns=POINTER)
            )
        with code.when(is_null(array.get())) as otherwise:
            code.call("Py_DecRef", base)
        with otherwise():
            code.call(self.header(Call.SET_BASE, POINTER), array.get(), base, returns="i32")
            kind = self.header(Call.ARRAY, POINTER)
            wrapped.set(code.call("PyType_GenericAlloc", kind, 0, returns=POINTER))
            with code.when(is_null(wrapped.get())) as made:
                code.call("Py_DecRef", array.get())
            with made():
                code.set_field(wrapped.get(), _PAYLOAD, array.get())
        return wrapped.get()


def emit_call(module: Any) -> None:
    drop = Code(module, "opweave_drop", [POINTER])
    drop.call(
        RELEASE,
        drop.call("PyCapsule_GetPointer", *drop.args, drop.word(0, POINTER), returns=POINTER),
    )
    drop.finish()

    call = _Call(module)
    code, result = call.code, call.code.variable(call.header(Call.NONE, POINTER))
    call.read_arguments()
    call.refuse_overlaps()
    with code.when(call.fits.get()) as otherwise:
        status = call.run()
        with code.when(status.eq(0)) as failed:
            result.set(call.wrap_results())
        with failed():
            call.report(status)
            result.set(0)
    with otherwise():
        code.call("Py_IncRef", result.get())
    code.finish(result.get())
