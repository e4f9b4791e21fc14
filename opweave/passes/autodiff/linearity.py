"""Finds the arithmetic that keeps a rule from being linear in its tangents."""

from collections.abc import Iterable, Sequence

from opweave.dialect import ops
from opweave.dialect.core.cloning import expansion_of
from opweave.dialect.core.definition import Composite
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.errors import DerivativeError

_LINEAR = (ops.add, ops.sub, ops.negate, ops.cast, ops.where)


def _is_linear(op: Op, varies: Sequence[bool]) -> bool:
    """An op that is not known to be otherwise counts as linear."""
    if op.definition in (ops.mul, ops.contract, ops.fma):
        return not all(varies[:2])
    if op.definition is ops.div:
        return not varies[1]
    if isinstance(op.definition, Elementwise):
        return op.definition in _LINEAR
    return op.definition not in (ops.reduce_max, ops.reduce_min)


def _follow(block: Block, tangents: Iterable[Value]) -> dict[Value, Op | None]:
    """For values that vary with the tangents, the first op on the way that is not linear.

    The trail ends at a region or an opaque op of several results, since some may not vary.
    """
    found: dict[Value, Op | None] = dict.fromkeys(tangents)
    for op in block.ops:
        varies = [x in found for x in op.operands]
        if op.regions or not any(varies):
            continue
        earlier = next(filter(None, map(found.get, op.operands)), None)
        definition = op.definition
        if isinstance(definition, Composite) and not (definition.jvp_rule or definition.vjp_rule):
            body = expansion_of(op)
            inner = _follow(body, (x for x, flag in zip(body.args, varies, strict=True) if flag))
            pairs = zip(op.results, body.outputs, strict=True)
            found |= {x: earlier or (inner[y] and op) for x, y in pairs if y in inner}
        elif len(op.results) == 1:
            found[op.result] = earlier or (None if _is_linear(op, varies) else op)
    return found


def check_linear(name: str, rule: Block, tangents: Iterable[Value]) -> None:
    """Transposing any other rule would give its slope at zero, with no warning."""
    if op := next(filter(None, map(_follow(rule, tangents).get, rule.outputs)), None):
        raise DerivativeError(
            f"the rule of {name} is not linear in its tangents, because of {op.definition.name}",
            "Reverse mode transposes the rule. To change a gradient otherwise, use custom_vjp.",
            op.source,
        )
