"""A pass from one rule of the user's own."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import DEFINITIONS, Rule
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Op, Value
from opweave.errors import DTypeError
from opweave.passes.registry import function_pass
from opweave.passes.simplify.rewriting import Rules, rewrite_once


def register_rewrite(name: str) -> Callable[[Rule], Rule]:
    """Makes a pass of a function that is shown each value, and returns its replacement or None.

    The values come in the order in which they are computed, and a replacement is not shown again.
    As for `register_pass`, the function's other parameters are the pass's options.
    """

    def register(rule: Rule) -> Rule:
        @function_pass(name)
        @functools.wraps(rule)
        def run(function: Function, **options: Any) -> Function:
            rules = Rules()

            @rules.rule(*DEFINITIONS.values())
            def _(op: Op) -> Value | None:
                is_plain = len(op.results) == 1 and not op.effects
                return _in_place_of(op, rule(op.result, **options)) if is_plain else None

            with graph.isolated():
                return replace(function, body=rewrite_once(function.body, rules)[0])

        return rule

    return register


def _in_place_of(op: Op, found: Any) -> Value | None:
    if found is None or found is op.result:
        return None
    value = promotion.conform(promotion.as_value(found, op.result.dtype), op.result.shape)
    if value.type != op.result.type:
        raise DTypeError(f"a rewrite gives {value.type} in place of {op.result.type}")
    return value
