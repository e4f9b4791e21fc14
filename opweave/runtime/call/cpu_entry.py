"""Makes a Python function of a compiled plan, through the native call path."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.runtime import abi, mpi
from opweave.runtime.abi import Call, Input
from opweave.runtime.call import callbacks
from opweave.runtime.cpu.machine import Library
from opweave.runtime.cpython import capsule_pointer, python_function
from opweave.runtime.memory.array import Array, Buffer
from opweave.runtime.memory.weights import Data
from opweave.runtime.plan import Plan
from opweave.runtime.profile import Event

_SCALAR_KINDS = {float: Input.FLOAT, int: Input.INT, bool: Input.BOOL}
_METH_FASTCALL = 0x80
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # Positions in NumPy's table of C functions.


@functools.cache
def _numpy_api() -> Any:
    table = capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.cast(table, ctypes.POINTER(ctypes.c_int64))


@functools.cache
def _method_definition(call: int) -> Any:
    name = ctypes.create_string_buffer(b"opweave_call")
    return (ctypes.c_int64 * 4)(ctypes.addressof(name), call, _METH_FASTCALL, 0), name


def _on_failure(plan: Plan, status: int, sizes: int) -> None:
    mpi.count_failure(plan)
    if status == abi.PYTHON_RAISED:
        return  # The call path has that exception, and raises it.
    if status == abi.OUT_OF_MEMORY:
        raise MemoryError(f"{plan.name} needs more memory than could be allocated")
    values = (ctypes.c_int64 * len(plan.sizes)).from_address(sizes)
    raise plan.failures[status - 1].error(dict(zip(plan.sizes, values, strict=True)))


class _Table(np.ndarray):
    """The native function owns its table, and through it everything that the table points to."""

    keeps: Any


class Entry:
    """`call(*leaves)` gives a tuple of results, one if `bare`, or None if an argument does not fit.

    `scalars` has the Python type of each input that is passed as a Python scalar.
    """

    def __init__(
        self,
        plan: Plan,
        library: Library,
        support: Library,
        weights: Sequence[Data] = (),
        scalars: Sequence[type | None] = (),
        bare: bool = True,
        events: list[Event] | None = None,
    ) -> None:
        addresses = np.array([weight.ctypes.data for weight in weights], np.uint64)
        callback = (
            callbacks.dispatcher(plan, events) if plan.functions or events is not None else None
        )
        on_failure = functools.partial(_on_failure, plan)
        header = {
            Call.ENTRY: library.addresses[abi.entry_symbol(plan.name)],
            Call.WEIGHTS: addresses.ctypes.data,
            Call.CALLBACK: id(callback),
            Call.ON_FAILURE: id(on_failure),
            Call.INPUTS: len(plan.inputs),
            Call.SIZES: len(plan.sizes),
            Call.RESULTS: len(plan.outputs),
            Call.RESULT_WORDS: sum(1 + len(output.shape) for output in plan.outputs),
            Call.BARE: bare,
            Call.HAS_BUFFERS: any(plan.buffers),
            Call.NDARRAY: id(np.ndarray),
            Call.ARRAY: id(Array),
            Call.BUFFER: id(Buffer),
            Call.NEW_ARRAY: _numpy_api()[_NEW_FROM_DESCR],
            Call.SET_BASE: _numpy_api()[_SET_BASE_OBJECT],
            Call.NONE: id(None),
            Call.TRUE: id(True),
        }
        words = [header.get(Call(field), 0) for field in range(Call.END)]
        for layout, is_buffer, scalar in zip(
            plan.inputs, plan.buffers, scalars or [None] * len(plan.inputs), strict=True
        ):
            if scalar:
                words += [_SCALAR_KINDS[scalar], id(scalar), 0]
            else:
                words += [
                    Input.BUFFER if is_buffer else Input.TENSOR,
                    id(layout.dtype.to_numpy()),
                    len(layout.shape),
                ]
                words += [
                    n if isinstance(n, int) else -1 - plan.sizes.index(str(n)) for n in layout.shape
                ]
        words += [
            word
            for output in plan.outputs
            for word in (id(output.dtype.to_numpy()), len(output.shape))
        ]
        self._table = np.array(words, np.int64).view(_Table)
        self._table.keeps = (library, weights, addresses, callback, on_failure)
        new = python_function(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        definition, _ = _method_definition(support.addresses["opweave_call"])
        self.call: Callable[..., Any] = new(ctypes.addressof(definition), self._table, None)

    @property
    def calls(self) -> int:
        return int(self._table[Call.CALLS])
