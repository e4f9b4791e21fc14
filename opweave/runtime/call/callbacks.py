"""Host functions, which a running graph calls by name."""

import ctypes
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opweave import dims
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.runtime.memory.array import to_numpy
from opweave.runtime.plan import HostFunction, Layout, Plan
from opweave.runtime.profile import Event

_WORDS = ctypes.POINTER(ctypes.c_int64)


def _print(*values: Any, label: str, text: str) -> None:
    print(f"{label} = {values[0] if values else text}", flush=True)


# Each takes NumPy arrays and keyword parameters, and returns an array, several, or None.
HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {"opweave.print": _print}


def _view(address: int, layout: Layout, sizes: Mapping[str, int]) -> Any:
    shape = [int(dims.bind(size, sizes)) for size in layout.shape]
    length = int(dims.product(shape)) * layout.dtype.size_in_bytes
    memory = (ctypes.c_byte * length).from_address(address)
    return np.frombuffer(memoryview(memory), layout.dtype.to_numpy()).reshape(shape)


def run_function(function: HostFunction, addresses: Any, sizes: Mapping[str, int]) -> None:
    name, source = function.name, function.source
    if name not in HOST_FUNCTIONS:
        raise ArgumentError(f"no host callback is registered as {name!r}", source=source)
    views = [
        _view(addresses[i], x, sizes) for i, x in enumerate(function.inputs + function.outputs)
    ]
    # The function may keep what it is given, and the graph's memory does not last.
    inputs = [view.copy() for view in views[: len(function.inputs)]]
    returned = HOST_FUNCTIONS[name](*inputs, **json.loads(function.parameters))
    for view, given, writable in zip(views, inputs, function.writable, strict=False):
        if writable:
            view[...] = given
    results = (
        [] if returned is None else returned if isinstance(returned, tuple | list) else [returned]
    )
    if len(results) != len(function.outputs):
        raise ArgumentError(
            f"{name} returned {len(results)} results, not {len(function.outputs)}", source=source
        )
    for view, result in zip(views[len(inputs) :], map(to_numpy, results), strict=True):
        if result.shape != view.shape or result.dtype != view.dtype:
            error = DTypeError if result.shape == view.shape else ShapeError
            found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (result, view))
            raise error(f"{name} returned {found}, not {wanted}", source=source)
        view[...] = result


def dispatcher(plan: Plan, events: list[Event] | None) -> Callable[[int, int, int], None]:
    """What native code calls to run the host functions of `plan`, and to log timed launches."""
    launches = plan.launches()

    def dispatch(number: int, words_at: int, sizes_at: int) -> None:
        words, sizes = ctypes.cast(words_at, _WORDS), ctypes.cast(sizes_at, _WORDS)
        known = {name: sizes[i] for i, name in enumerate(plan.sizes)}
        if number >= 0:
            run_function(plan.functions[number], words, known)
        elif events is not None:
            start, end = (words[i] * 10**9 + words[i + 1] for i in (0, 2))
            events.append(Event.of(launches[~number], start, end, known))

    return dispatch
