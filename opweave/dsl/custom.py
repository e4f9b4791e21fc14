"""Kernels of the user's own: how they are registered, and the ops that call them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opweave.devices import DeviceRef
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import Composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.custom import kernels
from opweave.dialect.ops.custom.kernel_body import max_over, min_over, sum_over
from opweave.dialect.ops.custom.kernels import CustomKernel
from opweave.dsl.max.kernels import BUILT_IN, call_built_in
from opweave.errors import ArgumentError, DeviceError

__all__ = [
    "custom",
    "inplace_custom",
    "max_over",
    "min_over",
    "register_callback",
    "register_kernel",
    "sum_over",
]


def _registrar(name: str, on_host: bool) -> Callable[[Callable[..., Any]], CustomKernel]:
    if not isinstance(name, str) or not name:
        raise ArgumentError(
            f"a kernel is registered under a name, not under {name!r}",
            f'Write @dsl.register_{"callback" if on_host else "kernel"}("name").',
        )

    def register(function: Callable[..., Any]) -> CustomKernel:
        if not callable(function):
            raise ArgumentError(f"the kernel {name} must be a function, not {function!r}")
        return kernels.register(CustomKernel(name, function, on_host))

    return register


def register_kernel(name: str) -> Callable[[Callable[..., Any]], CustomKernel]:
    """Registers `function(at, *operands, **parameters)`, which computes the element at `at`.

    It loads elements (`x[i, j + 1]`), and combines them with elementwise ops, `ops.sum_over`,
    `ops.max_over` and `ops.min_over`. It is compiled and differentiated with its graph.
    """
    return _registrar(name, on_host=False)


def register_callback(name: str) -> Callable[[Callable[..., Any]], CustomKernel]:
    """Registers `function(*arrays, **parameters)`, which Python runs whenever the graph does.

    It returns a NumPy array for each result. Whatever it raises reaches the graph's caller.
    """
    return _registrar(name, on_host=True)


def _listed(what: str, items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str) or hasattr(items, "shape"):
        raise ArgumentError(f"{what} must be a list, not {items!r}")
    return list(items)


def _emit(
    op: Composite[list[Value]], name: str, device: Any, values: Any, out_types: Any, parameters: Any
) -> list[Value]:
    place = graph.scope.device if device is None else DeviceRef.from_device(device)
    with graph.changed(device=place):
        operands = [promotion.as_value(x) for x in _listed("values", values)]
    if device is None and operands:
        place = operands[0].device
    if op is kernels.custom_op and any(x.is_buffer for x in operands):
        raise ArgumentError(
            f"{name} is given a buffer", "Use ops.inplace_custom, or pass ops.buffer_load of it."
        )
    types = [
        TensorType.parse(type_, place) if isinstance(type_, str) else type_
        for type_ in _listed("out_types", out_types)
    ]
    if not all(isinstance(type_, TensorType) for type_ in types):
        raise ArgumentError(f"out_types must be a list of TensorType, not {out_types!r}")
    types = [type_._placed(place) for type_ in types]
    if op is kernels.custom_op and name in BUILT_IN and name not in kernels.KERNELS:
        with graph.changed(device=place):
            return call_built_in(name, operands, types, {} if parameters is None else parameters)
    for type_ in (*(x.type for x in operands), *types):
        if type_.device != place:
            raise DeviceError(f"{name} runs on {place}, but a {type_} is on {type_.device}")
    with graph.changed(device=place):
        text = kernels.encode_parameters({} if parameters is None else parameters)
        return op(operands, name, types, text)


@wrapper
def custom(
    name: str,
    device: DeviceRef | None,
    values: Iterable[Any],
    out_types: Iterable[TensorType | str],
    parameters: Mapping[str, Any] | None = None,
) -> list[Value]:
    """Calls a registered kernel or host callback, and returns a tensor for each of `out_types`.

    `parameters` are its keyword arguments. Without `device`, it runs where its operands are.
    MAX's `rms_norm` and `group_norm` need no registration.
    """
    return _emit(kernels.custom_op, name, device, values, out_types, parameters)


@wrapper
def inplace_custom(
    name: str,
    device: DeviceRef | None,
    values: Iterable[Any],
    out_types: Iterable[TensorType | str] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> list[Value]:
    """Like `custom`, but in program order, and updating the buffers among `values`.

    A kernel returns each buffer's new element before its results. A callback writes to its arrays.
    """
    types = [] if out_types is None else out_types
    return _emit(kernels.inplace_custom_op, name, device, values, types, parameters)
