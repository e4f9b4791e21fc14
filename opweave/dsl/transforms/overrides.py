"""Telling derivatives how to treat a function: `custom_jvp`, `custom_vjp` and `checkpoint`."""

import abc
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opweave import trees
from opweave.dialect import ops
from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.promotion import as_values
from opweave.dsl.tracing import trace_block
from opweave.dsl.transforms.staging import anywhere, name_of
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


def _is_number(x: Any) -> bool:
    return is_python_scalar(x) or type(x) is complex


def _check_keywords(function: str, bound: inspect.BoundArguments) -> None:
    """A JVP rule gets positional arguments alone, and would compute with the others' defaults."""
    kinds = {name: parameter.kind for name, parameter in bound.signature.parameters.items()}
    for name in bound.kwargs:
        if kinds.get(name) is not inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise ArgumentError(
                f"the rule of {function} would not see the keyword-only argument {name}",
                "Make it a positional parameter.",
            )


class _Call:
    """One call of a function that has a rule of its own, with the function traced.

    Python numbers stay as they are, and so keep taking the dtype of what they meet.
    """

    def __init__(
        self, fun: Callable[..., Any], bound: inspect.BoundArguments, nondiff: Sequence[int]
    ) -> None:
        self.args, self.keywords = bound.args, bound.kwargs
        if wrong := [i for i in nondiff if not -len(self.args) <= i < len(self.args)]:
            raise ArgumentError(f"{name_of(fun)} has no argument {wrong[0]} for nondiff_argnums")
        self.nondiff = nondiff = sorted({i % len(self.args) for i in nondiff})
        self.fixed = [self.args[i] for i in nondiff]
        self.every, self.tree = trees.flatten(
            tuple(x for i, x in enumerate(self.args) if i not in nondiff)
        )
        self.given = {
            i: promotion.as_value(x) for i, x in enumerate(self.every) if not _is_number(x)
        }
        self.operands = [*map(python_floats.wide, self.given.values())]
        self.types = [x.tensor.type for x in self.operands]
        self.outputs: list[Value] = []  # As the function gives them. Python floats leave as f64.

        def primal(*leaves: Value) -> Any:
            self.outputs.extend(trees.leaves(returned := as_values(self.apply(fun, leaves))))
            return trees.map_leaves(python_floats.wide, returned)

        self.body, self.results = trace_block(primal, self.types)

    def nested(self, leaves: Sequence[Value], numbers: Sequence[Any]) -> Any:
        """The arguments that are differentiated, from one value for each operand."""
        found = map(python_floats.like, self.given.values(), leaves)
        replaced = dict(zip(self.given, found, strict=True))
        return self.tree.unflatten([replaced.get(i, x) for i, x in enumerate(numbers)])

    def apply(self, function: Callable[..., Any], leaves: Sequence[Value]) -> Any:
        rest = iter(self.nested(leaves, self.every))
        args = (x if i in self.nondiff else next(rest) for i, x in enumerate(self.args))
        return function(*args, **self.keywords)

    def like_outputs(self, nest: Any, rule: str) -> list[Value]:
        """What a rule gives in the place of each output."""
        leaves, found = trees.flatten(nest)
        if not trees.interchangeable(found, self.results):
            raise ArgumentError(f"{rule} gives {found}, not {self.results}")
        return [*map(promotion.beside_wide, leaves, self.outputs)]

    def tangents(self, nest: Any, rule: str) -> list[Value]:
        """Those of the outputs that have one. None is zero, and so is a Python 0."""
        leaves, paths = dict(trees.with_paths(nest)), self.results.paths()
        if leaves.keys() - paths or len(trees.leaves(nest, none_is_leaf=True)) < len(paths):
            found = trees.structure(nest)
            raise ArgumentError(f"{rule} gives the tangent {found}, not {self.results}")
        given = (leaves.get(path, 0) for path in paths)
        return [
            promotion.beside_wide(ops.zeros_like(y) if _is_number(t) and t == 0 else t, y)
            for t, y in zip(given, self.outputs, strict=True)
            if y.dtype.is_inexact()
        ]

    def finish(self, results: Sequence[Value]) -> Any:
        return self.results.unflatten([*map(python_floats.like, self.outputs, results)])


class _Overridden(abc.ABC):
    """A function with a derivative rule of its own."""

    mode: str

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._name = fun, name_of(fun)
        self._nondiff = [nondiff_argnums] if isinstance(nondiff_argnums, int) else nondiff_argnums
        self._rules: tuple[Callable[..., Any], ...] = ()
        self._compiled = anywhere(lambda *args, **kwargs: fun(*args, **kwargs), fun)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not scope.blocks:
            return self._compiled(*args, **kwargs)
        if not self._rules and scope.derivatives:
            raise DerivativeError(
                f"the custom_{self.mode} function {self._name} has no rule",
                f"Call its def{self.mode}.",
            )
        # A rule often calls its own function, and each derivative that is taken uses one level.
        if not self._rules or _nesting.rules > scope.derivatives:
            return self._fun(*args, **kwargs)
        try:
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self._name}: {error}") from None
        if self.mode == "jvp":
            _check_keywords(self._name, bound)
        bound.apply_defaults()
        with graph.changed(static_windows=True):
            call = _Call(self._fun, bound, self._nondiff)
            with graph.with_fields(_nesting, {"rules": _nesting.rules + 1}):
                return call.finish(self._emit(call, *self._rules))

    @abc.abstractmethod
    def _emit(self, call: _Call, *rules: Callable[..., Any]) -> list[Value]: ...

    def _pair(self, returned: Any, rule: str, second: str) -> Sequence[Any]:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentError(f"{rule} must return (output, {second})")
        return returned


class CustomJVP(_Overridden):
    """A function with its own forward-mode rule, which `defjvp` gives."""

    mode = "jvp"

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(*nondiff_args, primals, tangents)` gives `(output, tangent)`.

        The tangent must be linear in `tangents`.
        """
        self._rules = (rule,)
        return rule

    def defjvps(self, *rules: Callable[..., Any] | None) -> None:
        """One `rule(tangent, output, *primals)` for each argument, or None for a constant one."""
        if self._nondiff:
            raise ArgumentError("defjvps does not go with nondiff_argnums", "Use defjvp.")

        def summed(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            if len(rules) != len(primals):
                raise ArgumentError(
                    f"{self._name} has {len(primals)} arguments, but defjvps got {len(rules)} rules"
                )
            output, pairs = self(*primals), zip(rules, tangents, strict=True)
            terms = [rule(tangent, output, *primals) for rule, tangent in pairs if rule]
            return output, trees.map_leaves(
                lambda y, *ts: sum(ts, ops.zeros_like(y)), output, *terms
            )

        self.defjvp(summed)

    def _emit(self, call: _Call, *rules: Callable[..., Any]) -> list[Value]:
        count, name = len(call.types), f"the rule of {self._name}"

        def rule(*values: Value) -> list[Value]:
            primals, rest = values[:count], iter(values[count:])
            tangents = [next(rest) if x.dtype.is_inexact() else ops.zeros_like(x) for x in primals]
            zeros = [0 if isinstance(x, int) else 0.0 for x in call.every]
            nests = call.nested(primals, call.every), call.nested(tangents, zeros)
            output, tangent = self._pair(rules[0](*call.fixed, *nests), name, "tangent")
            return [*call.like_outputs(output, name), *call.tangents(tangent, name)]

        floats = [type_ for type_ in call.types if type_.dtype.is_inexact()]
        block = graph.build([*call.types, *floats], rule)
        return ops.custom_jvp(call.operands, call.body, block, self._name)


class CustomVJP(_Overridden):
    """A function with its own reverse-mode rule, which `defvjp` gives."""

    mode = "vjp"

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(output, residuals)`. `bwd(*nondiff_args, residuals, cotangent)`
        gives a tuple with a cotangent, or None, for each other argument.
        """
        self._rules = fwd, bwd

    def _emit(self, call: _Call, *rules: Callable[..., Any]) -> list[Value]:
        (fwd, bwd), name = rules, f"the forward rule of {self._name}"
        kept: list[Any] = []

        def forward(*leaves: Value) -> list[Value]:
            output, saved = self._pair(call.apply(fwd, leaves), name, "residuals")
            kept.extend(trees.flatten(saved))
            residuals = [python_floats.wide(x) for x in kept[0] if isinstance(x, Value)]
            return [*call.like_outputs(output, name), *residuals]

        def backward(*operands: Value) -> list[Value]:
            rest = iter(operands)
            residuals = kept[1].unflatten(
                [python_floats.like(x, next(rest)) if isinstance(x, Value) else x for x in kept[0]]
            )
            seeds = [
                python_floats.like(x, next(rest)) if x.dtype.is_inexact() else None
                for x in call.outputs
            ]
            return self._cotangents(
                bwd(*call.fixed, residuals, call.results.unflatten(seeds)), call
            )

        first = graph.build(call.types, forward)
        floats = [type_ for type_ in call.body.types if type_.dtype.is_inexact()]
        second = graph.build([*first.types[len(call.outputs) :], *floats], backward)
        return ops.custom_vjp(call.operands, call.body, first, second, self._name)

    def _cotangents(self, returned: Any, call: _Call) -> list[Value]:
        if not isinstance(returned, tuple | list) or len(returned) != call.tree.num_children:
            raise ArgumentError(
                f"the backward rule of {self._name} must return {call.tree.num_children} cotangents"
            )
        leaves: list[Any] = []
        for part, structure in zip(returned, call.tree.children(), strict=True):
            leaves += (
                [None] * structure.num_leaves if part is None else structure.flatten_up_to(part)
            )
        return [
            promotion.beside_wide(ops.zeros_like(x) if leaves[i] is None else leaves[i], x)
            for i, x in call.given.items()
            if x.dtype.is_inexact()
        ]


def custom_jvp(fun: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> CustomJVP:
    """`fun`, with the rule that `.defjvp(rule)` gives. Reverse mode transposes it."""
    return CustomJVP(fun, nondiff_argnums)


def custom_vjp(fun: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> CustomVJP:
    """`fun`, with the rule that `.defvjp(fwd, bwd)` gives. Forward mode transposes it."""
    return CustomVJP(fun, nondiff_argnums)
