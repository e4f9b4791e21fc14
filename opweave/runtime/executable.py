"""A compiled graph, ready to call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from opweave import dims
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.runtime import abi, weights
from opweave.runtime.array import Buffer, row_major, to_numpy
from opweave.runtime.entry import Entry
from opweave.runtime.machine import Library
from opweave.runtime.plan import Layout, Program
from opweave.runtime.profile import Event


def is_python_scalar(x: Any) -> bool:
    return isinstance(x, bool | int | float) and not isinstance(x, np.generic)


def as_array(name: str, leaf: Any) -> Any:
    """An argument as a NumPy array, without a copy."""
    if not (hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")):
        raise ArgumentError(
            f"the argument {name} is a {type(leaf).__name__}, not an array or a number",
            "To pass it as a Python value, name it in static_argnames.",
        )
    return to_numpy(leaf)


@dataclass(frozen=True)
class Convention:
    """How Python's arguments and results map to the flat ones of a plan."""

    name: str
    arguments: optree.PyTreeSpec
    results: optree.PyTreeSpec
    labels: tuple[str, ...]  # Each input, as the user would name it.
    scalars: tuple[type | None, ...]  # The type of each input that is a Python scalar.


class Executable:
    """One compiled signature of a graph. It takes the arguments that are not static."""

    def __init__(
        self,
        program: Program,
        support: Library,
        convention: Convention,
        sources: Mapping[str, weights.Weight],
        events: list[Event] | None = None,
    ) -> None:
        self._program, self._convention, self._plan = program, convention, program.plans[0]
        library = Library(
            program.images, [abi.entry_symbol(plan.name) for plan in program.plans], support
        )
        preparers = {plan.name: Entry(plan, library, support).call for plan in program.plans[1:]}
        forms = [
            weights.prepared(
                w.prepared_by, [sources[name] for name in w.names], preparers[w.prepared_by]
            )
            if w.prepared_by
            else sources[w.names[0]].plain()
            for w in self._plan.weights
        ]
        results = convention.results
        self._entry = Entry(
            self._plan, library, support, forms, convention.scalars, results.is_leaf(), events
        )
        self._is_plain = results.is_leaf() or (results.type is tuple and results.is_one_level())
        # An axis such as "n + 1" has a condition that only `_conform` checks.
        self._has_conditions = any(not size.isidentifier() for size in self._plan.sizes)
        takes_leaves = convention.arguments.is_one_level() and not self._has_conditions
        self._direct = self._entry.call if takes_leaves and self._is_plain else None

    @property
    def kernels(self) -> list[str]:
        """The name of each kernel that a call launches, in order. Equal kernels have one name."""
        return [launch.kernel for launch in self._plan.launches()]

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
        if found != expected:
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
        values = [self._conform_one(*each) for each in inputs]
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
        return [
            x.copy()
            if isinstance(x, np.ndarray)
            and any(np.may_share_memory(x, b._data) for _, b in buffers)
            else x
            for x in values
        ]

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
        return leaf if is_buffer else array.item() if scalar else row_major(array)
