"""Forward mode: each op is followed by the ops that compute its results' tangents."""

from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner, expansion_of
from opweave.dialect.core.definition import Composite, Tangents
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dialect.core.promotion import dense
from opweave.passes.analysis.dependence import depends, influences
from opweave.passes.autodiff.replay import Replay, no_rule
from opweave.passes.autodiff.reverse import Linearization, check_captures

Pushed = tuple[Sequence[Value], Tangents]


class _Pusher(Cloner):
    """`tangents` is keyed by the values of the block that is read. A zero has no entry."""

    def __init__(self) -> None:
        super().__init__()
        self.tangents: dict[Value, Value | None] = {}
        self.active: set[Value] = set()

    def run(
        self, block: Block, args: Sequence[Value], tangents: Tangents, wanted: Sequence[bool]
    ) -> Pushed:
        """The outputs, and their tangents where they are `wanted`."""
        self.tangents.update(zip(block.args, tangents, strict=True))
        sources = [x for x in (*block.args, *block.captures()) if self.tangents.get(x) is not None]
        useful = influences(
            block, (x for x, want in zip(block.outputs, wanted, strict=True) if want)
        )
        outer, self.active = self.active, depends(block, sources, smoothly=True)
        self.active -= {x for op in block.ops if not useful & set(op.results) for x in op.results}
        outputs = self.inline(block, args)
        self.active = outer
        return outputs, [self.tangents.get(x) for x in block.outputs]

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        flags = [x in self.active for x in op.results]
        if not any(flags):
            self.tangents.update(dict.fromkeys(op.results))
            return Replay(self.values, is_repeat=False).visit(op, operands)
        results, tangents = self._push(
            op, operands, [self.tangents.get(x) for x in op.operands], flags
        )
        self.tangents.update(zip(op.results, tangents, strict=True))
        return results

    def _push(self, op: Op, operands: list[Value], tangents: Tangents, flags: list[bool]) -> Pushed:
        definition = op.definition
        if definition is ops.custom_vjp:
            return self._by_transposing(op, operands, tangents)
        if definition is ops.custom_jvp:
            return self._by_custom_rule(op, operands, tangents)
        if definition in (ops.cond_op, ops.checkpoint, ops.while_op):
            return self._with_regions(op, operands, tangents, flags)
        if definition in (ops.call_op, ops.tiled):
            return self.run(op.regions[0], [], [], flags)
        if definition.jvp_rule:
            results = self.copy(op, operands)
            if all(tangent is None for tangent in tangents):
                return results, [None] * len(results)
            with graph.at_derivative(made := scope.blocks[-1].ops[-1]):
                found = definition.jvp_rule(made, *tangents)
            if found is not NotImplemented:
                return results, found if isinstance(found, list | tuple) else [found]
            del scope.blocks[-1].ops[scope.blocks[-1].ops.index(results[0].op) :]  # type: ignore[arg-type]
        if isinstance(definition, Composite):
            return self.run(expansion_of(op), operands, tangents, flags)
        raise no_rule(op)

    def _with_regions(
        self, op: Op, operands: list[Value], tangents: Tangents, flags: list[bool]
    ) -> Pushed:
        """Each active result gets a second one, and in a loop a second piece of state."""
        loops, count = op.definition is ops.while_op, len(op.results)
        extra = (
            [dense(t, x) for t, x, flag in zip(tangents, operands, flags, strict=True) if flag]
            if loops
            else []
        )

        def spread(values: Sequence[Value]) -> list[Value | None]:
            rest = iter(values)
            return [next(rest) if flag else None for flag in flags]

        def doubled(region: Block) -> Block:
            def body(*args: Value) -> Sequence[Value]:
                if loops and region is op.regions[0]:
                    return Replay(self.values, is_repeat=False).inline(region, args[:count])
                outputs, found = self.run(
                    region, args[:count], spread(args[count:]) if loops else [], flags
                )
                return [
                    *outputs,
                    *(
                        dense(t, x)
                        for t, x, flag in zip(found, outputs, flags, strict=True)
                        if flag
                    ),
                ]

            return graph.build([x.type for x in (*region.args, *extra)], body)

        results = op.definition.emit([*operands, *extra], op.attrs, [*map(doubled, op.regions)])
        return results[:count], spread(results[count:])

    def _by_custom_rule(self, op: Op, operands: list[Value], tangents: Tangents) -> Pushed:
        check_captures(op, {x for x in op.captures if self.tangents.get(x) is not None})
        pairs, count = zip(tangents, operands, strict=True), len(op.results)
        given = [dense(t, x) for t, x in pairs if x.dtype.is_inexact()]
        outputs = Replay(self.values, is_repeat=False).inline(op.regions[1], [*operands, *given])
        found = iter(outputs[count:])
        return outputs[:count], [next(found) if x.dtype.is_inexact() else None for x in op.results]

    def _by_transposing(self, op: Op, operands: list[Value], tangents: Tangents) -> Pushed:
        """A backward rule is linear in its cotangents, so its own VJP is the JVP."""
        check_captures(op, {x for x in op.captures if self.tangents.get(x) is not None})
        _, forward, backward = op.regions
        outputs = Replay(self.values, is_repeat=False).inline(forward, operands)
        results, residuals = outputs[: len(op.results)], outputs[len(op.results) :]
        cotangents = backward.args[len(residuals) :]
        run = Linearization(self.values, cotangents, is_repeat=True)
        run.forward(backward, [*residuals, *map(ops.zeros_like, cotangents)])
        found = run.backward(
            backward, [t for t, x in zip(tangents, operands, strict=True) if x.dtype.is_inexact()]
        )
        floats = iter(cotangents)
        return results, [found.get(next(floats)) if x.dtype.is_inexact() else None for x in results]


def push(
    block: Block, args: Sequence[Value], tangents: Tangents, wanted: Sequence[bool]
) -> tuple[Sequence[Value], list[Value]]:
    """Emits `block`, and returns its outputs and their tangents, valid where `wanted`."""
    outputs, found = _Pusher().run(block, args, tangents, wanted)
    return outputs, [*map(dense, found, outputs)]
