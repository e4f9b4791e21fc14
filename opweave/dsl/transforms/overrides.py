"""Telling reverse mode how to treat a function: `custom_vjp` and `checkpoint`."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import optree

from opweave.dialect import ops
from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.promotion import as_values
from opweave.dsl.tracing import trace_block
from opweave.dsl.transforms.staging import anywhere, flatten, name_of
from opweave.errors import ArgumentError, DerivativeError
from opweave.runtime.call.convention import is_python_scalar


def checkpoint(
    fun: Callable[..., Any], *, static_argnums: int | Sequence[int] = ()
) -> Callable[..., Any]:
    """`fun`, computed again in the backward pass instead of keeping its intermediates.

    A loop inside it saves about the square root of its trips' state. Python values stay as they
    are inside a graph, so `static_argnums` is only for JAX's sake.
    """

    def marked(*args: Any, **kwargs: Any) -> Any:
        with graph.changed(static_windows=True):
            block, tree = trace_block(
                lambda: python_floats.split(as_values(fun(*args, **kwargs))), []
            )
        return python_floats.joined(tree.unflatten(ops.checkpoint(block)))

    return anywhere(marked, fun)


class _Nesting(threading.local):
    rules = 0  # How many rules are being traced, one inside another.


_nesting = _Nesting()


class CustomVJP:
    """A function with its own reverse-mode rule, which `defvjp` gives."""

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._name, self._nondiff = fun, name_of(fun), sorted(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        self._compiled = anywhere(lambda *args, **kwargs: fun(*args, **kwargs), fun)

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(output, residuals)`. `bwd(*nondiff_args, residuals, cotangent)`
        gives a tuple with a cotangent, or None, for each other argument.
        """
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not scope.blocks:
            return self._compiled(*args, **kwargs)
        if self._rules is None and scope.derivatives:
            raise DerivativeError(
                f"the custom_vjp function {self._name} has no rule", "Call its defvjp."
            )
        # A rule often calls its own function, and each derivative that is taken uses one level.
        if self._rules is None or _nesting.rules > scope.derivatives:
            return self._fun(*args, **kwargs)
        bound = inspect.signature(self._fun).bind(*args, **kwargs)
        bound.apply_defaults()
        fwd, bwd = self._rules
        fun, fwd = (functools.partial(f, **bound.kwargs) for f in (self._fun, fwd))
        with graph.changed(static_windows=True):
            return self._emit(bound.args, fun, fwd, bwd)

    def _emit(
        self,
        args: Sequence[Any],
        fun: Callable[..., Any],
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
    ) -> Any:
        fixed = [args[i] for i in self._nondiff]
        every, tree = optree.tree_flatten(
            tuple(x for i, x in enumerate(args) if i not in self._nondiff)
        )
        # Python numbers stay as they are, and so keep taking the dtype of what they meet.
        given = {i: promotion.as_value(x) for i, x in enumerate(every) if not is_python_scalar(x)}
        values = {i: python_floats.wide(x) for i, x in given.items()}
        types = [x.tensor.type for x in values.values()]

        def on_leaves(function: Callable[..., Any], leaves: Sequence[Value]) -> Any:
            replaced = dict(
                zip(values, map(python_floats.like, given.values(), leaves), strict=True)
            )
            rest = iter(tree.unflatten([replaced.get(i, x) for i, x in enumerate(every)]))
            return function(*(x if i in self._nondiff else next(rest) for i, x in enumerate(args)))

        outputs: list[Value] = []  # As the function gives them. Python floats leave it as f64.
        kept: list[Any] = []

        def primal(*leaves: Value) -> Any:
            outputs.extend(optree.tree_leaves(returned := as_values(on_leaves(fun, leaves))))
            return optree.tree_map(python_floats.wide, returned)

        body, results = trace_block(primal, types)

        def forward(*leaves: Value) -> list[Value]:
            pair = on_leaves(fwd, leaves)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ArgumentError(
                    f"the forward rule of {self._name} must return (output, residuals)"
                )
            if (found := optree.tree_structure(pair[0])).paths() != results.paths():
                raise ArgumentError(
                    f"the forward rule of {self._name} gives {found}, not {results}"
                )
            kept.extend(optree.tree_flatten(pair[1]))
            residuals = [python_floats.wide(x) for x in kept[0] if isinstance(x, Value)]
            return [*map(promotion.beside_wide, flatten(pair[0])[0], outputs), *residuals]

        def backward(*operands: Value) -> list[Value]:
            rest = iter(operands)
            residuals = kept[1].unflatten(
                [python_floats.like(x, next(rest)) if isinstance(x, Value) else x for x in kept[0]]
            )
            seeds = [
                python_floats.like(x, next(rest)) if x.dtype.is_float() else None for x in outputs
            ]
            return self._cotangents(bwd(*fixed, residuals, results.unflatten(seeds)), tree, given)

        _nesting.rules += 1
        try:
            first = graph.build(types, forward)
            floats = [type_ for type_ in body.types if type_.dtype.is_float()]
            second = graph.build([*first.types[len(body.outputs) :], *floats], backward)
        finally:
            _nesting.rules -= 1
        found = ops.custom_vjp([*values.values()], body, first, second, self._name)
        return results.unflatten([*map(python_floats.like, outputs, found)])

    def _cotangents(
        self, returned: Any, tree: optree.PyTreeSpec, values: dict[int, Value]
    ) -> list[Value]:
        if not isinstance(returned, tuple | list) or len(returned) != tree.num_children:
            raise ArgumentError(
                f"the backward rule of {self._name} must return {tree.num_children} cotangents"
            )
        leaves: list[Any] = []
        for part, structure in zip(returned, tree.children(), strict=True):
            leaves += (
                [None] * structure.num_leaves if part is None else structure.flatten_up_to(part)
            )
        return [
            promotion.beside_wide(ops.zeros_like(x) if leaves[i] is None else leaves[i], x)
            for i, x in values.items()
            if x.dtype.is_float()
        ]


def custom_vjp(fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> CustomVJP:
    """`fun`, with the rule that `.defvjp(fwd, bwd)` gives. Forward mode transposes it."""
    return CustomVJP(fun, nondiff_argnums)
