"""How a running plan gets back into Python: to call a host function, and to handle signals.

Each takes the `abi.Caller` record and gives a status. An exception stays set in the thread's state
while the plan unwinds.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opweave.lowering.codegen.builder import POINTER, Reg, Word
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.support.allocator import is_null
from opweave.runtime.abi import PYTHON_RAISED, Caller

CALLBACK, POLL = "opweave_callback", "opweave_poll"
POLL_NANOSECONDS = 10**8  # Taking the GIL from a busy thread can cost 5 ms.


@contextmanager
def _with_gil(code: Code, caller: Reg) -> Iterator[None]:
    code.call("PyEval_RestoreThread", code.field(caller, Caller.THREAD, POINTER))
    yield
    code.call("PyEval_SaveThread", returns=POINTER)


def call_python(code: Code, function: Reg, *words: Word) -> Reg:
    """Calls a Python function on integers, for its effects, and gives whether it raised."""
    objects = [code.call("PyLong_FromLongLong", word, returns=POINTER) for word in words]
    listed, result = code.stack(len(words)), code.variable(0, POINTER)
    all_made = code.word(1, "i1")
    for i, made in enumerate(objects):
        code.set_field(listed, i, made)
        all_made &= ~is_null(made)
    with code.when(all_made):
        arguments = listed, len(words), code.word(0, POINTER)
        result.set(code.call("PyObject_Vectorcall", function, *arguments, returns=POINTER))
    for owned in (*objects, result.get()):
        code.call("Py_DecRef", owned)
    return is_null(result.get())


def _emit_callback(module: Any) -> None:
    """`i64 callback(caller, number, i64 *addresses, i64 *sizes)`."""
    code = Code(module, CALLBACK, [POINTER, "i64", POINTER, POINTER], "i64", lift=False)
    caller, number, *tables = code.args
    with _with_gil(code, caller):
        function = code.field(caller, Caller.CALLBACK, POINTER)
        raised = call_python(
            code, function, number, *(x.to("i64", "llvm.ptrtoint") for x in tables)
        )
    code.finish(code.select(raised, PYTHON_RAISED, 0))


def _emit_poll(module: Any) -> None:
    """`i64 poll(caller)` runs the handlers of pending signals, if it is time to."""
    code = Code(module, POLL, [POINTER], "i64", lift=False)
    (caller,), clock, status = code.args, code.stack(2), code.variable(0)
    code.call("clock_gettime", code.word(time.CLOCK_MONOTONIC, "i32"), clock, returns="i32")
    now, due = code.field(clock, 0) * 10**9 + code.field(clock, 1), code.field(caller, Caller.DUE)
    with code.when(now >= due):
        code.set_field(caller, Caller.DUE, now + POLL_NANOSECONDS)
        with code.when(due.ne(0)), _with_gil(code, caller):  # The first poll starts the clock.
            handled = code.call("PyErr_CheckSignals", returns="i32").eq(0)
            status.set(code.select(handled, 0, PYTHON_RAISED))
    code.finish(status.get())


def emit_callbacks(module: Any) -> None:
    _emit_callback(module)
    _emit_poll(module)
