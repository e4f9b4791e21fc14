"""Reverse mode: replay a block, then pull cotangents back through its ops in reverse order.

Only straight-line code keeps its intermediates. A branch is computed again in the backward pass,
and so is a loop's body, from the state that `loops` saves.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import expansion_of
from opweave.dialect.core.definition import Composite, Tangents
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dialect.core.promotion import dense
from opweave.errors import DerivativeError
from opweave.passes.autodiff import loops
from opweave.passes.autodiff.linearity import check_linear
from opweave.passes.autodiff.replay import Replay, no_rule
from opweave.passes.autodiff.trail import Pullback, Trail


def check_captures(op: Op, varied: set[Value]) -> None:
    if any(x in varied for x in op.captures):
        raise DerivativeError(
            f"the {op.definition.name} function {op.name} captures a value that is being "
            "differentiated",
            "Pass it as an argument, so that the rule can account for it.",
            op.source,
        )


class Linearization(Trail):
    """Emits each op, and records how to pull cotangents back through it."""

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not any(x in self.varied for x in op.results):
            return self.plain().visit(op, operands)
        definition, active = (
            op.definition,
            [x for x in dict.fromkeys(op.inputs) if x in self.varied],
        )
        if definition in (ops.call_op, ops.tiled) or (
            isinstance(definition, Composite) and not (definition.vjp_rule or definition.jvp_rule)
        ):
            results, pullback = self._through(op, operands, active, self.is_repeat)
        elif definition is ops.while_op:
            results, pullback = loops.linearize_loop(self, op, operands)
        elif definition is ops.custom_vjp:
            results, pullback = self._by_custom_rule(op, operands)
        elif definition is ops.custom_jvp:
            results, pullback = self._by_custom_tangents(op, operands)
        elif definition is ops.cond_op:
            results, pullback = (
                self.plain().visit(op, operands),
                lambda g: self._pull_cond(op, active, g),
            )
        elif definition is ops.checkpoint:
            results, pullback = (
                self.plain().visit(op, operands),
                lambda g: self._pull_checkpoint(op, active, g),
            )
        else:
            results = self.plain().visit(op, operands)
            made = scope.blocks[-1].ops[-1]
            pullback = lambda g: self._pull_by_rule(op, made, active, g)  # noqa: E731
        self.trail.append((op, pullback))
        return results

    def _through(
        self, op: Op, operands: Sequence[Value], active: list[Value], is_repeat: bool
    ) -> tuple[Sequence[Value], Pullback]:
        """Differentiates what the op is made of."""
        block = op.regions[0] if op.regions else expansion_of(op)
        outer = dict(zip(block.args, op.operands, strict=True))
        run = self.inner([*active, *(x for x in block.args if outer[x] in self.varied)], is_repeat)
        results = run.forward(block, operands)
        return results, lambda g: [(outer.get(x, x), d) for x, d in run.backward(block, g).items()]

    def _pull_by_rule(
        self, op: Op, made: Op, active: list[Value], given: Tangents
    ) -> Iterable[tuple[Value, Value | None]]:
        rule = op.definition.vjp_rule
        found = rule(made, *given) if rule else self._transposed_jvp(op, made, given)
        if found is not NotImplemented:
            return zip(op.operands, found, strict=True)
        if isinstance(op.definition, Composite):
            return self._through(op, made.operands, active, is_repeat=True)[1](given)
        # A buffer is left only where a host callback writes to it.
        writers = (
            o
            for o in op.results[0].block.ops
            if "callback" in o.definition.name and set(o.operands) & set(op.operands)
        )
        raise no_rule(next(writers, op) if op.definition is ops.buffer_load else op)

    def _transposed_jvp(self, op: Op, made: Op, given: Tangents) -> Any:
        """A JVP is linear in its tangents, so its own VJP at any point is that of the op."""
        if (rule := op.definition.jvp_rule) is None:
            return NotImplemented
        varied = [i for i, x in enumerate(op.operands) if x in self.varied]
        primals = [made.operands[i] for i in varied]

        def spread(values: Sequence[Value]) -> list[Value | None]:
            return [*map(dict(zip(varied, values, strict=True)).get, range(len(op.operands)))]

        def pushed(*tangents: Value) -> list[Value]:
            found = rule(made, *spread(tangents))
            return [*map(dense, [found] if isinstance(found, Value) else found, made.results)]

        block = graph.build([x.type for x in primals], pushed)
        _, pullback = linearize(block, [*map(ops.zeros_like, primals)], range(len(varied)), True)
        return spread(pullback(given))

    def _pull_cond(
        self, op: Op, active: list[Value], given: Tangents
    ) -> Iterable[tuple[Value, Value]]:
        so_far = {x: self.totals.pop(x) for x in active if x in self.totals}

        def branch(region: Block) -> Block:
            def body() -> list[Value]:
                run = self.inner(active)
                run.forward(region)
                found = run.backward(region, given, so_far)
                return [dense(found.get(x), self[x]) for x in active]

            return graph.build([], body)

        return zip(active, ops.cond_op(self[op.operands[0]], *map(branch, op.regions)), strict=True)

    def _pull_checkpoint(
        self, op: Op, active: list[Value], given: Tangents
    ) -> Iterable[tuple[Value, Value]]:
        run, after = self.inner(active, frugal=True), [g for g in given if g is not None][:1]
        run.values = {x: self[x] for x in op.captures} | {
            x: ops.barrier(self[x], after) for x in active
        }
        run.forward(op.regions[0])
        return run.backward(op.regions[0], given).items()

    def _by_custom_rule(self, op: Op, operands: list[Value]) -> tuple[Sequence[Value], Pullback]:
        check_captures(op, self.varied)
        _, forward, backward = op.regions
        outputs = self.plain().inline(forward, operands)
        results, residuals = outputs[: len(op.results)], outputs[len(op.results) :]

        def pullback(given: Tangents) -> Iterable[tuple[Value, Value]]:
            cotangents = [
                dense(g, x) for g, x in zip(given, results, strict=True) if x.dtype.is_inexact()
            ]
            found = Replay(self.values, False).inline(backward, [*residuals, *cotangents])
            return zip((x for x in op.operands if x.dtype.is_inexact()), found, strict=True)

        return results, pullback

    def _by_custom_tangents(
        self, op: Op, operands: list[Value]
    ) -> tuple[Sequence[Value], Pullback]:
        """The rule runs on tangents of zero, and is transposed in them."""
        check_captures(op, self.varied)
        rule, count = op.regions[1], len(op.results)
        floats = [x for x in op.operands if x.dtype.is_inexact()]
        tangents = dict(zip(rule.args[len(operands) :], floats, strict=True))
        check_linear(op.name, rule, tangents)
        run = self.inner([t for t, x in tangents.items() if x in self.varied], self.is_repeat)
        outputs = run.forward(rule, [*operands, *(ops.zeros_like(self[x]) for x in floats)])

        def pullback(given: Tangents) -> Iterable[tuple[Value, Value | None]]:
            seeds = [g for g, x in zip(given, op.results, strict=True) if x.dtype.is_inexact()]
            found = run.backward(rule, [*[None] * count, *seeds])
            return [(x, found.get(t)) for t, x in tangents.items()]

        return outputs[:count], pullback


def linearize(
    block: Block, args: Sequence[Value], wrt: Sequence[int], is_repeat: bool = False
) -> tuple[list[Value], Callable[[Tangents], list[Value]]]:
    """Emits `block`, and returns its outputs and what emits the cotangents of `wrt`."""
    run = Linearization({}, [block.args[i] for i in wrt], is_repeat)

    def pullback(cotangents: Tangents) -> list[Value]:
        found = run.backward(block, cotangents)
        return [dense(found.get(block.args[i]), args[i]) for i in wrt]

    return run.forward(block, args), pullback
