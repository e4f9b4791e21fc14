"""Functions, and the scope that new ops are appended to while tracing and in passes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from opweave.devices import CPU, DeviceRef
from opweave.dialect.core.nodes import Block, Op, OpKind, Value
from opweave.dialect.core.types import Type
from opweave.errors import Source, TraceError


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

    def devices(self) -> set[DeviceRef]:
        """Those that any of its values is on."""
        results = (x for op in self.body.walk() for x in op.results)
        return {x.device for x in (*self.body.args, *results)}


class _Scope(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []  # Open, outermost first.
        self.source: Source | None = None  # Replaces the user's running line.
        self.device = CPU
        self.recorder: Any = None  # What turns captured arrays into weights, while tracing.
        self.graphs: tuple[Any, ...] = ()  # Those that are being traced, outermost first.
        self.derivatives = 0  # How many are being taken of the code that is running.
        self.finds_nans = False  # Whether graphs stop at the first op that makes a NaN.
        self.in_pattern = False  # Whether ops describe what to look for, and emit nothing.
        self.static_windows = False  # In a loop or a transform, where `x[i : i + 2]` has length 2.


scope = _Scope()


@contextmanager
def with_fields(holder: Any, fields: dict[str, Any]) -> Iterator[None]:
    """Sets fields of an object for a while."""
    before = {name: getattr(holder, name) for name in fields}
    vars(holder).update(fields)
    try:
        yield
    finally:
        vars(holder).update(before)


def changed(**fields: Any) -> AbstractContextManager[None]:
    """Sets fields of the scope for a while."""
    return with_fields(scope, fields)


def at(op: Op) -> Any:
    """A context in which new ops take the line and the device of `op`."""
    values = op.results or op.operands
    return changed(source=op.source, device=values[0].device if values else scope.device)


def at_derivative(op: Op) -> Any:
    """`at`, for the ops of a derivative. In a search for NaNs, their line says so."""
    source = op.source
    if source and scope.finds_nans:
        within = f"the derivative of {op.definition.name}, in {source.function}"
        source = source._replace(function=within)
    return changed(source=source, device=op.results[0].device)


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


def producer(value: Value, *definitions: OpKind) -> Op | None:
    """The op that made `value`, if it is one of `definitions`."""
    return value.op if value.op and value.op.definition in definitions else None
