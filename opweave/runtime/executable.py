"""A compiled graph, ready to call."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optree

from opweave import dims
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from opweave.runtime import nests
from opweave.runtime.array import Buffer, in_place, row_major
from opweave.runtime.atomic import PathLike
from opweave.runtime.convention import Convention
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.linking import Linked
from opweave.runtime.plan import Layout
from opweave.runtime.profile import Event
from opweave.runtime.saved import saving
from opweave.runtime.saved.portable import compiler


def is_python_scalar(x: Any) -> bool:
    return isinstance(x, bool | int | float) and not isinstance(x, np.generic)


def as_array(name: str, leaf: Any) -> Any:
    """An argument as a NumPy array or as a GPU's, without a copy."""
    if not (hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")):
        raise ArgumentError(
            f"the argument {name} is a {type(leaf).__name__}, not an array or a number",
            "To pass it as a Python value, name it in static_argnames.",
        )
    return in_place(leaf)


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Resident) and isinstance(b, Resident):
        return a.overlaps(b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


class Executable:
    """One compiled signature of a graph. It takes the arguments that are not static."""

    def __init__(
        self,
        linked: Linked,
        convention: Convention,
        forms: Sequence[Any],
        contents: Callable[[], saving.Contents],
        events: list[Event] | None = None,
    ) -> None:
        self._linked, self._convention, self._plan = linked, convention, linked.program.plans[0]
        self._contents, results = contents, convention.results
        self._entry = linked.entry(self._plan, forms, convention.scalars, results.is_leaf(), events)
        self._is_plain = results.is_leaf() or (results.type is tuple and results.is_one_level())
        # An axis such as "n + 1" has a condition that only `_conform` checks.
        self._has_conditions = any(not size.isidentifier() for size in self._plan.sizes)
        takes_leaves = convention.arguments.is_one_level() and not self._has_conditions
        self._direct = self._entry.call if takes_leaves and self._is_plain else None

    @property
    def kernels(self) -> list[str]:
        """The name of each kernel that a call launches, in order. Equal kernels have one name."""
        return [launch.kernel for launch in self._plan.launches()]

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The `dtype` and `shape` of each tensor that it takes, nested as the arguments are."""
        return tuple(self._convention.arguments.unflatten(self._plan.inputs))

    @property
    def device(self) -> str:
        """`"cpu"`, or the GPU that it uses, such as `"vulkan:0"`."""
        return self._linked.gpu.name if self._linked.gpu else "cpu"

    def save(self, path: PathLike, target: str | None = None) -> None:
        """Writes the file that `opweave.runtime.load` reads. On failure, an old file stays whole.

        `target` names a CPU, such as `"x86-64-v3"`, to compile for in place of this one.
        """
        contents = self._contents()
        if target is not None:
            contents = compiler("a target needs new code").retarget(contents, target)
        saving.save(path, contents)

    def export(self, path: PathLike, target: str = "host") -> None:
        """Writes an object file such as `model.o`, which needs no Python, and its `model.h`."""
        compiler("an object file needs new code").export(self._contents(), Path(path), target)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, layouts)) for layouts in (self._plan.inputs, self._plan.outputs)
        )
        return f"<Executable {self._convention.name}({inputs}) -> ({outputs})>"

    def __call__(self, *args: Any) -> Any:
        if self._direct and (result := self._direct(*args)) is not None:
            return result
        expected, name = self._convention.arguments, self._convention.name
        if len(args) != expected.num_children:
            raise ArgumentError(
                f"{name} takes {expected.num_children} arguments, but got {len(args)}"
            )
        leaves, found = optree.tree_flatten(args)
        if not nests.alike(found, expected):
            raise ArgumentError(
                f"{name} was compiled for arguments like {expected}, but got {found}"
            )
        return self._run(leaves)

    def _try(self, leaves: Sequence[Any]) -> tuple[Any] | None:
        """The result, if the arguments fit as they are."""
        results = None if self._has_conditions else self._entry.call(*leaves)
        return None if results is None else (self._structured(results),)

    def _run(self, leaves: Sequence[Any]) -> Any:
        done = self._try(leaves)
        return done[0] if done else self._structured(self._entry.call(*self._conform(leaves)))

    def _structured(self, results: Any) -> Any:
        assert results is not None, "the native call path refused arguments that Python accepted"
        return results if self._is_plain else self._convention.results.unflatten(results)

    def _conform(self, leaves: Sequence[Any]) -> list[Any]:
        """The arguments as the plan takes them, or the error that says why they cannot be."""
        plan, labels = self._plan, self._convention.labels
        inputs = zip(
            labels, leaves, plan.inputs, plan.buffers, self._convention.scalars, strict=True
        )
        places = zip(labels, inputs, plan.on_gpu("argument"), strict=True)
        values = [self._placed(label, self._conform_one(*x), on_gpu) for label, x, on_gpu in places]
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
        buffers = [
            (label, x) for label, x in zip(labels, values, strict=True) if isinstance(x, Buffer)
        ]
        for i, (label, buffer) in enumerate(buffers):
            if twin := next((other for other, x in buffers[:i] if x is buffer), None):
                raise ArgumentError(
                    f"{self._convention.name}: one buffer is passed as both {twin} and {label}"
                )
        # An input that is a view of a buffer must not see that buffer's stores.
        return [x.copy() if any(_overlap(x, b._data) for _, b in buffers) else x for x in values]

    def _placed(self, label: str, value: Any, on_gpu: bool) -> Any:
        """A tensor where the entry point can take it. A buffer cannot be moved."""
        gpu = self._linked.gpu if on_gpu else None
        if isinstance(value, Buffer) and value._device_name != (name := gpu.name if gpu else "cpu"):
            raise DeviceError(
                f"{self._convention.name}: the buffer {label} is on {value._device_name}, "
                f"not {name}",
                f"Make it with dsl.Buffer(array, device={name!r}).",
            )
        is_there = isinstance(value, Resident) and value.gpu is gpu
        return (
            row_major(value) if isinstance(value, np.ndarray | Resident) and not is_there else value
        )

    def _mismatch(self, label: str, found: Any, layout: Layout) -> str:
        given = Layout(DType.from_numpy(found.dtype), found.shape)
        return f"{self._convention.name}: the argument {label} must be {layout}, but is {given}"

    def _conform_one(
        self, label: str, leaf: Any, layout: Layout, is_buffer: bool, scalar: type | None
    ) -> Any:
        name, dtype = self._convention.name, layout.dtype.to_numpy()
        if isinstance(leaf, Buffer) != is_buffer:
            raise ArgumentError(
                f"{name}: the argument {label} must {'' if is_buffer else 'not '}be a dsl.Buffer"
            )
        if is_python_scalar(leaf) and not layout.shape:
            try:
                if not layout.dtype.is_float() and (
                    isinstance(leaf, float)
                    or (layout.dtype is DType.bool and not isinstance(leaf, bool))
                ):
                    raise OverflowError
                array = np.array(leaf, dtype)
            except OverflowError:
                raise DTypeError(
                    f"{name}: the argument {label} is {leaf}, which does not fit {layout.dtype}"
                ) from None
        else:
            array = (
                leaf._data
                if is_buffer
                else np.asarray(leaf)
                if is_python_scalar(leaf)
                else as_array(label, leaf)
            )
        if array.ndim != len(layout.shape):
            raise ShapeError(self._mismatch(label, array, layout))
        if DType.from_numpy(array.dtype) is not layout.dtype:
            raise DTypeError(self._mismatch(label, array, layout))
        return leaf if is_buffer else np.asarray(array).item() if scalar else array
