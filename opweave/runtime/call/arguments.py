"""The slow path of a call: checks and converts arguments that the native entry point refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweave import dims
from opweave.dtypes import DType, integer_range
from opweave.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from opweave.runtime.call.convention import Convention, is_python_scalar
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.memory.array import in_place, is_mutable, row_major
from opweave.runtime.plan import Layout, Plan


def as_array(name: str, leaf: Any) -> Any:
    """An argument as a NumPy array or as a GPU's, without a copy."""
    if not (isinstance(leaf, complex) or hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")):
        raise ArgumentError(
            f"the argument {name} is a {type(leaf).__name__}, not an array or a number",
            "To pass it as a Python value, name it in static_argnames.",
        )
    return in_place(leaf)


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Resident) and isinstance(b, Resident):
        return a.overlaps(b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


@dataclass(frozen=True)
class Expected:
    """The arguments that one plan takes."""

    plan: Plan
    convention: Convention
    gpu: Gpu | None

    def conform(self, leaves: Sequence[Any]) -> list[Any]:
        """The arguments as the plan takes them, or the error that says why they cannot be."""
        plan, labels = self.plan, self.convention.labels
        inputs = zip(
            labels, leaves, plan.inputs, plan.buffers, self.convention.scalars, strict=True
        )
        places = zip(labels, inputs, plan.on_gpu("argument"), strict=True)
        values = [self._placed(label, self._conform_one(*x), on_gpu) for label, x, on_gpu in places]
        self._check_sizes(values)
        return self._unaliased(values)

    def _check_sizes(self, values: Sequence[Any]) -> None:
        """Each named dim takes its size from the first argument that has it."""
        plan, labels = self.plan, self.convention.labels
        shapes = [
            (label, x, layout)
            for label, x, layout in zip(labels, values, plan.inputs, strict=True)
            if layout.shape
        ]
        sizes: dict[str, int] = {}
        for _, x, layout in shapes:
            sizes = {
                str(size): n
                for size, n in zip(layout.shape, x.shape, strict=True)
                if dims.symbol_name(size)
            } | sizes
        for label, x, layout in shapes:
            if tuple(dims.bind(size, sizes) for size in layout.shape) != x.shape:
                known = ", ".join(
                    f"{name} is {sizes[name]}" for name in sorted(dims.symbols(*layout.shape))
                )
                raise ShapeError(
                    self._mismatch(label, x, layout), f"Here {known}." if known else ""
                )

    def _unaliased(self, values: Sequence[Any]) -> list[Any]:
        labels = self.convention.labels
        buffers = [(label, x) for label, x in zip(labels, values, strict=True) if is_mutable(x)]
        for i, (label, buffer) in enumerate(buffers):
            if twin := next((other for other, x in buffers[:i] if x is buffer), None):
                raise ArgumentError(
                    f"{self.convention.name}: one buffer is passed as both {twin} and {label}"
                )
            shared = (other for other, x in buffers[:i] if _overlap(x._data, buffer._data))
            if twin := next(shared, None):
                raise ArgumentError(
                    f"{self.convention.name}: the buffers {twin} and {label} overlap in memory"
                )
        # An input that is a view of a buffer must not see that buffer's stores.
        return [x.copy() if any(_overlap(x, b._data) for _, b in buffers) else x for x in values]

    def _placed(self, label: str, value: Any, on_gpu: bool) -> Any:
        """A tensor where the entry point can take it. A buffer cannot be moved."""
        gpu = self.gpu if on_gpu else None
        if is_mutable(value) and value._device_name != (name := gpu.name if gpu else "cpu"):
            raise DeviceError(
                f"{self.convention.name}: the buffer {label} is on {value._device_name}, "
                f"not {name}",
                f"Make it with dsl.Buffer(array, device={name!r}).",
            )
        is_there = isinstance(value, Resident) and value.gpu is gpu
        return (
            row_major(value) if isinstance(value, np.ndarray | Resident) and not is_there else value
        )

    def _mismatch(self, label: str, found: Any, layout: Layout) -> str:
        given = Layout(DType.from_numpy(found.dtype), found.shape)
        return f"{self.convention.name}: the argument {label} must be {layout}, but is {given}"

    def _conform_one(
        self, label: str, leaf: Any, layout: Layout, is_buffer: bool, scalar: type | None
    ) -> Any:
        name = self.convention.name
        if is_mutable(leaf) != is_buffer:
            raise ArgumentError(
                f"{name}: the argument {label} must {'' if is_buffer else 'not '}be a dsl.Buffer"
            )
        if is_python_scalar(leaf) or type(leaf) is complex:
            array = np.asarray(leaf) if layout.shape else self._number(label, leaf, layout.dtype)
        else:
            array = leaf._data if is_buffer else as_array(label, leaf)
        if array.ndim != len(layout.shape):
            raise ShapeError(self._mismatch(label, array, layout))
        if DType.from_numpy(array.dtype) is not layout.dtype:
            raise DTypeError(self._mismatch(label, array, layout))
        return leaf if is_buffer else np.asarray(array).item() if scalar else array

    def _number(self, label: str, number: Any, dtype: DType) -> Any:
        """A Python scalar as a rank-0 array. It may become a wider kind, but never a narrower."""
        if isinstance(number, complex) and dtype.is_complex():
            return np.array(number, dtype.to_numpy())
        is_of_kind = isinstance(number, bool if dtype is DType.bool else int)
        low, high = integer_range(dtype)
        fits = isinstance(number, float) or (isinstance(number, int) and low <= number <= high)
        if (dtype.is_inexact() or is_of_kind) and fits:
            return np.array(number, dtype.to_numpy())
        raise DTypeError(
            f"{self.convention.name}: the argument {label} is {number}, which does not fit {dtype}"
        )
