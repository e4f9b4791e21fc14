"""Python's view of `ow` IR, and the scope that new ops are appended to.

Tracing and passes both build these objects by calling ops. `convert` turns them into MLIR and
back, so a pass never holds a handle that MLIR could free.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from opweave import dims
from opweave.devices import CPU, DeviceRef
from opweave.dialect.types import Type
from opweave.dialect.value import Value
from opweave.errors import Source, TraceError

if TYPE_CHECKING:
    from opweave.dialect.definition import Definition


class Op:
    """One operation. Its parameters are also attributes: `op.axis`."""

    def __init__(
        self,
        definition: Definition[Any],
        operands: Sequence[Value],
        attrs: dict[str, Any],
        regions: Sequence[Block],
        types: Sequence[Type],
        source: Source | None,
        block: Block,
    ) -> None:
        self.definition, self.attrs, self.source = definition, attrs, source
        self.operands, self.regions = tuple(operands), tuple(regions)
        self.results = tuple([Value(type_, block, self) for type_ in types])
        block.ops.append(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.attrs[name]
        except KeyError:
            raise AttributeError(f"ow.{self.definition.name} has no attribute {name}") from None

    def __repr__(self) -> str:
        return f"<ow.{self.definition.name} {self.attrs}>"

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @functools.cached_property
    def captures(self) -> tuple[Value, ...]:
        """The values from outside that the regions use."""
        return tuple(dict.fromkeys(v for region in self.regions for v in region.captures()))

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands + self.captures if self.regions else self.operands

    @functools.cached_property
    def effects(self) -> frozenset[str]:
        """Its own effects and those inside it. A dim that a region binds stays in there."""
        inside = {e for region in self.regions for op in region.ops for e in op.effects}
        own = {self.definition.effect} - {""} | ({"bind"} if self.binds else set())
        return frozenset(own | inside - {"bind"})

    @functools.cached_property
    def binds(self) -> set[str]:
        """The data-dependent dims that get their value here."""
        return self.definition.binds(self)

    def forget_regions(self) -> None:
        """Drops what was worked out from the regions, after they were edited."""
        for name in ("captures", "effects"):
            vars(self).pop(name, None)

    def key(self) -> tuple[Any, ...]:
        """Equal for two ops that do the same to their operands, regions aside."""
        # By spelling, because 0.0, -0.0, 0 and False are all equal in Python.
        spelled = (
            (v.dtype.name, v.shape, v.tobytes()) if isinstance(v, np.ndarray) else repr(v)
            for v in self.attrs.values()
        )
        return self.definition.name, *spelled

    def symbols(self) -> set[str]:
        """The dims that the result types and the parameters mention."""
        values = [x for v in self.attrs.values() for x in (v if isinstance(v, tuple) else [v])]
        sizes = [size for result in self.results for size in result.shape]
        return dims.symbols(*sizes, *(x for x in values if isinstance(x, dims.Dim)))

    def again(self, *operands: Value, **changes: Any) -> Any:
        """The same op on other operands, and with some parameters changed."""
        results = self.definition.emit(operands, self.attrs | changes, self.regions)
        return results[0] if len(results) == 1 else results


class Block:
    """Arguments, ops in order, and the values that are yielded or returned."""

    def __init__(self, types: Sequence[Type] = ()) -> None:
        self.args = [Value(type_, self) for type_ in types]
        self.ops: list[Op] = []
        self.outputs: list[Value] = []

    @property
    def types(self) -> list[Type]:
        return [value.type for value in self.outputs]

    def captures(self) -> list[Value]:
        used = [value for op in self.ops for value in op.inputs] + self.outputs
        return list(dict.fromkeys(value for value in used if value.block is not self))

    def fingerprint(self, numbers: dict[Value, int] | None = None) -> tuple[Any, ...]:
        """Equal for two self-contained blocks that compute the same, wherever they came from."""
        known = {} if numbers is None else numbers
        parts: list[Any] = [repr([argument.type for argument in self.args])]
        known.update({argument: len(known) + i for i, argument in enumerate(self.args)})
        for op in self.ops:
            regions = tuple(region.fingerprint(known) for region in op.regions)
            parts.append((op.key(), tuple(known[x] for x in op.operands), regions))
            known.update({result: len(known) + i for i, result in enumerate(op.results)})
        return *parts, tuple(known[x] for x in self.outputs)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(frozen=True)
class WeightSource:
    """Where a weight argument comes from: a named array, or a function of some, run once."""

    names: tuple[str, ...]
    prepared_by: str | None = None


@dataclass
class Function:
    """A `func.func` of `ow` ops. Its last arguments are the weights."""

    name: str
    body: Block
    weights: list[WeightSource] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return self.body.args[: len(self.body.args) - len(self.weights)]


class _Scope(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []  # Open, outermost first.
        self.source: Source | None = None  # Replaces the user's running line.
        self.device = CPU
        self.recorder: Any = None  # What turns captured arrays into weights, while tracing.
        self.static_windows = False  # In a loop or a transform, where `x[i : i + 2]` has length 2.


scope = _Scope()


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Sets fields of the scope for a while."""
    before = {name: getattr(scope, name) for name in fields}
    vars(scope).update(fields)
    try:
        yield
    finally:
        vars(scope).update(before)


def at(op: Op) -> Any:
    """A context in which new ops take the line and the device of `op`."""
    values = op.results or op.operands
    return changed(source=op.source, device=values[0].device if values else scope.device)


def isolated(
    device: DeviceRef = CPU, recorder: Any = None, blocks: list[Block] | None = None
) -> Any:
    """A context in which only `blocks` are open, so that nothing outside can be captured."""
    opened = [] if blocks is None else blocks
    return changed(
        blocks=opened, device=device, recorder=recorder, source=None, static_windows=False
    )


def build(types: Sequence[Type], body: Callable[..., Sequence[Value]]) -> Block:
    """A block with what `body` emits when called on its arguments."""
    block = Block(types)
    scope.blocks.append(block)
    try:
        block.outputs = list(body(*block.args[: len(types)]))
        check_visible(block.outputs)
    finally:
        scope.blocks.pop()
    return block


def inside(block: Block) -> Any:
    """A context in which ops are added to the end of a region that is built already."""
    return changed(blocks=[*scope.blocks, block])


def current_block() -> Block:
    if not scope.blocks:
        raise TraceError("ops can be used only while a graph is traced", "Use @dsl.graph.")
    return scope.blocks[-1]


def check_visible(values: Sequence[Value]) -> None:
    for value in values:
        if value.block not in scope.blocks:
            made = f" It was made at\n{value.op.source}" if value.op and value.op.source else ""
            raise TraceError(
                f"a traced {value.type} was used outside its trace",
                f"Return it from the graph, branch or loop body that computes it.{made}",
            )


def producer(value: Value, *definitions: Definition[Any]) -> Op | None:
    """The op that made `value`, if it is one of `definitions`."""
    return value.op if value.op and value.op.definition in definitions else None
