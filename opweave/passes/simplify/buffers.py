"""Turns buffers into values, which is the form that derivatives and batching work on."""

from collections.abc import Sequence
from dataclasses import dataclass

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner, expansion_of
from opweave.dialect.core.definition import Composite
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.errors import ArgumentError, DerivativeError
from opweave.passes.analysis.traits import CUSTOM_RULES


def _written(block: Block) -> set[Value]:
    writers = (op for op in block.walk() if op.definition.effect == "write")
    return {
        x for op in writers for x in op.operands if x.is_buffer and op.definition.name != "print"
    }


class _Functionalizer(Cloner):
    """A buffer maps to itself. `contents` has what it holds at the point that is being emitted."""

    def __init__(self) -> None:
        super().__init__()
        self.contents: dict[Value, Value] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        definition = op.definition
        if definition is ops.buffer_create:
            self.contents[op.result] = ops.zeros_like(op.result)
            return op.results
        if definition is ops.buffer_load:
            return [self.contents[operands[0]]]
        if definition is ops.buffer_store:
            self.contents[operands[0]] = operands[1]
            return []
        if definition is ops.call_op:
            return self.inline(op.regions[0])
        if op.regions:
            return self._with_regions(op, operands)
        if not any(x.is_buffer for x in operands):
            return self.copy(op, operands)
        if definition.name == "print":
            return self.copy(op, [self.contents[operands[0]]])
        if isinstance(definition, Composite):
            return self.inline(expansion_of(op), operands)
        return self._on_copies(op, operands)

    def _on_copies(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """A host callback needs real buffers."""
        copies = {x: ops.buffer_create(x.type) for x in operands if x.is_buffer}
        for buffer, copy in copies.items():
            ops.buffer_store(copy, self.contents[buffer])
        results = self.copy(op, [copies.get(x, x) for x in operands])
        self.contents |= {buffer: ops.buffer_load(copy) for buffer, copy in copies.items()}
        return results

    def _with_regions(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Each buffer that the regions write becomes one more result, and in a loop more state."""
        written = [_written(region) for region in op.regions]
        changed = [self[x] for x in op.captures if any(x in found for found in written)]
        loops = op.definition is ops.while_op
        if (loops and written[0] & set(op.captures)) or (op.definition in CUSTOM_RULES and changed):
            where = "a loop's predicate" if loops else f"a {op.definition.name} function"
            raise DerivativeError(
                f"cannot transform {where} that stores to a buffer", source=op.source
            )
        before = dict(self.contents)

        def threaded(region: Block) -> Block:
            def body(*args: Value) -> list[Value]:
                count = len(region.args)
                self.contents = before | dict(zip(changed, args[count:], strict=False))
                outputs = self.inline(region, args[:count])
                is_predicate = loops and region is op.regions[0]
                return outputs if is_predicate else [*outputs, *(self.contents[x] for x in changed)]

            state = [x.tensor_type for x in changed if loops]
            return graph.build([*(x.type for x in region.args), *state], body)

        regions = [threaded(region) for region in op.regions]
        results = op.definition.emit(
            [*operands, *(before[x] for x in changed if loops)], op.attrs, regions
        )
        self.contents = before | dict(zip(changed, results[len(op.results) :], strict=True))
        return results[: len(op.results)]


@dataclass
class Pure:
    """A block that has tensors where the original had buffers.

    Its arguments are the original's, then the contents of the `captured` buffers. Its outputs are
    the original's, then the last contents of the arguments at the positions `written`.
    """

    block: Block
    captured: list[Value]
    written: list[int]

    def operands(self, args: Sequence[Value]) -> list[Value]:
        given = [*args, *self.captured]
        if any(sum(x is given[position] for x in given) > 1 for position in self.written):
            raise ArgumentError("a transformed function stores to a buffer that it gets twice")
        return [ops.buffer_load(x) if x.is_buffer else x for x in given]

    def finish(self, args: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
        """Stores to the buffers, and returns the original's outputs."""
        count, given = len(outputs) - len(self.written), [*args, *self.captured]
        for position, contents in zip(self.written, outputs[count:], strict=True):
            ops.buffer_store(given[position], contents)
        return list(outputs[:count])


def without_buffers(block: Block) -> Pure:
    captured = [x for x in block.captures() if x.is_buffer]
    originals, written = [*block.args, *captured], list[int]()

    def body(*args: Value) -> list[Value]:
        pass_ = _Functionalizer()
        pairs = list(zip(originals, args, strict=True))
        pass_.contents = {old: new for old, new in pairs if old.is_buffer}
        outputs = pass_.inline(
            block, [old if old.is_buffer else new for old, new in pairs[: len(block.args)]]
        )
        written.extend(
            i for i, (old, new) in enumerate(pairs) if pass_.contents.get(old, new) is not new
        )
        return [*outputs, *(pass_.contents[originals[i]] for i in written)]

    return Pure(graph.build([x.tensor_type for x in originals], body), captured, written)
