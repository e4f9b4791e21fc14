"""`jit`, derivatives and `vmap`, with JAX's signatures. They hand their function arrays."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave import dsl, trees
from opweave.dsl import Value, ops
from opweave.errors import ArgumentError
from opweave.numpy.arguments import NUMBERS, operand
from opweave.numpy.arrays import is_tracing, ndarray, wrap
from opweave.numpy.eager import run

__all__ = [
    "checkpoint", "custom_jvp", "custom_vjp", "debug_nans", "grad", "hessian", "jacfwd", "jacobian",
    "jacrev", "jit", "jvp", "stop_gradient", "tree_leaves", "tree_map", "value_and_grad", "vjp",
    "vmap",
]  # fmt: skip

Function = Callable[..., Any]

debug_nans, tree_leaves, tree_map = dsl.debug_nans, trees.leaves, trees.map_leaves


def _as_array(x: Any) -> Any:
    """A tensor as an array of its own. Anything else stays as it is."""
    if type(x) is ndarray:
        made = wrap(x._data)
        made._is_weak = x._is_weak
        return made
    if type(x) is Value and x.twin:  # It is made of Python floats.
        return operand(x if x.is_weak else ops.cast(x, dsl.DType.float64))
    return operand(x) if isinstance(x, Value | dsl.Array | np.ndarray) else x


def as_arrays(nest: Any) -> Any:
    return trees.map_leaves(_as_array, nest)


def as_values(nest: Any) -> Any:
    return trees.map_leaves(lambda x: operand(x)._traced(), nest)


def _on_values(function: Function) -> Function:
    """`function` for the DSL to trace."""
    if not callable(function):
        raise ArgumentError(f"expected a function, got {function!r}")

    @functools.wraps(function, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        return as_values(function(*as_arrays(args), **as_arrays(kwargs)))

    return traced


def _with_arrays(nest: Any) -> Any:
    """What is differentiated: a Python number in it becomes an array of NumPy's default dtype."""
    return trees.map_leaves(lambda x: operand(x) if type(x) in NUMBERS else x, nest)


def _numbers(given: int | Sequence[int] | None) -> Sequence[int]:
    return () if given is None else (given,) if isinstance(given, int) else given


class Jitted:
    """A function that is compiled once for each signature: dtypes, shapes and static values."""

    def __init__(
        self, fun: Function, numbers: Sequence[int], names: Sequence[str], device: Any
    ) -> None:
        functools.update_wrapper(self, _on_values(fun).__wrapped__, updated=())  # type: ignore[attr-defined]
        self._function, self._device, self._graphs = fun, device, dict[Any, Any]()
        self._statics: set[int | str] = {*numbers, *names}
        parameters = list(inspect.signature(fun).parameters.values()) if self._statics else []
        for position, parameter in enumerate(parameters):
            if (
                parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                and {position, parameter.name} & self._statics
            ):
                self._statics |= {position, parameter.name}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if unknown := [x for x in names if not takes_any and x not in (p.name for p in parameters)]:
            raise ArgumentError(
                f"static_argnames has {unknown[0]!r}, but the function has no such parameter"
            )

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._function(*args, **kwargs)
        graph, leaves = self._graph_for(args, kwargs)
        results, assigned = graph(*[x._data if type(x) is ndarray else x for x in leaves])
        for position, contents in assigned.items():
            _store(leaves[position], contents)
        return trees.map_leaves(_from_graph, results)

    def graph(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        """The `dsl.graph` for such a call and its arguments, for `mlir`, `profile` or `compile`."""
        graph, leaves = self._graph_for(args, kwargs)
        return graph, [x._data if type(x) is ndarray else x for x in leaves]

    def _graph_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        fixed: dict[int | str, Any] = {}
        if self._statics:
            given = [*enumerate(args), *kwargs.items()]
            fixed = {
                k: x
                for k, x in given
                if k in self._statics or (type(k) is int and k - len(args) in self._statics)
            }
            args = [None if i in fixed else x for i, x in enumerate(args)]
            kwargs = {name: x for name, x in kwargs.items() if name not in fixed}
        leaves, tree = trees.flatten((args, kwargs))
        are_complex = tuple([type(x) is complex for x in leaves])
        key = tree, are_complex, *[(place, trees.nuances(x), x) for place, x in fixed.items()]
        try:
            if key not in self._graphs:
                self._graphs[key] = self._new_graph(tree, fixed, are_complex)
        except TypeError as error:
            raise ArgumentError(f"a static argument must be hashable ({error})") from None
        return self._graphs[key], leaves

    def _new_graph(
        self, tree: Any, fixed: dict[int | str, Any], are_complex: Sequence[bool]
    ) -> Any:
        def flat(*values: Value) -> Any:
            arrays = as_arrays(list(values))
            for x, is_complex in zip(arrays, are_complex, strict=True):
                x._is_weak |= is_complex
            before, (args, kwargs) = [x._data for x in arrays], tree.unflatten(arrays)
            args = [fixed.get(i, x) for i, x in enumerate(args)]
            kwargs |= {name: x for name, x in fixed.items() if type(name) is str}
            results = as_values(self._function(*args, **kwargs))
            return results, {
                i: x._traced() for i, x in enumerate(arrays) if x._data is not before[i]
            }

        flat.__name__ = getattr(self._function, "__name__", "jitted")
        return dsl.graph(flat, device=self._device)


def _from_graph(result: dsl.Array) -> ndarray:
    data = result._data
    return wrap(data if type(data) is np.ndarray else np.asarray(data))


def _store(argument: Any, contents: dsl.Array) -> None:
    """An assignment to an argument reaches the caller, as it does without `jit`."""
    argument[...] = _from_graph(contents) if type(argument) is ndarray else np.asarray(contents)


def jit(
    fun: Function | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: Any = None,
    donate_argnames: Any = None,
    device: Any = None,
) -> Any:
    """`fun`, compiled as a whole, for `device` if one is given. No argument is ever donated."""
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames or ()
    make = functools.partial(
        Jitted, numbers=_numbers(static_argnums), names=names, device=device or "cpu"
    )
    return make if fun is None else make(fun)


def _differentiating(transform: Function) -> Function:
    @functools.wraps(transform)
    def ours(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
        derivative = transform(_on_values(fun), argnums, has_aux)

        @functools.wraps(fun, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            chosen = {n % len(args) for n in _numbers(argnums) if args and isinstance(n, int)}
            given = [_with_arrays(x) if i in chosen else x for i, x in enumerate(args)]
            return as_arrays(derivative(*given, **kwargs))

        return call

    return ours


grad, value_and_grad = map(_differentiating, (dsl.grad, dsl.value_and_grad))
jacfwd, jacrev, hessian = map(_differentiating, (dsl.jacfwd, dsl.jacrev, dsl.hessian))
jacobian = jacrev


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """`fun(*primals)`, and its derivative in the direction of `tangents`."""
    return as_arrays(dsl.jvp(_on_values(fun), _with_arrays(primals), tangents, has_aux))


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and the function from its cotangent to a tuple of theirs."""
    output, pullback, *aux = dsl.vjp(_on_values(fun), *_with_arrays(primals), has_aux=has_aux)
    return as_arrays(output), lambda cotangent: as_arrays(pullback(cotangent)), *as_arrays(aux)


def _giving_arrays(function: Function, original: Function) -> Function:
    return functools.wraps(original, updated=())(
        lambda *args, **kwargs: as_arrays(function(*args, **kwargs))
    )


def vmap(fun: Function, in_axes: Any = 0, out_axes: Any = 0, axis_size: Any = None) -> Function:
    """A function that maps `fun` over an axis of its arguments."""
    return _giving_arrays(dsl.vmap(_on_values(fun), in_axes, out_axes, axis_size), fun)


def checkpoint(fun: Function, *, static_argnums: int | Sequence[int] = ()) -> Function:
    """`fun`, computed again in the backward pass instead of keeping its intermediates."""
    marked = _giving_arrays(dsl.checkpoint(_on_values(fun)), fun)
    return functools.wraps(fun, updated=())(
        lambda *args, **kwargs: (marked if is_tracing() else fun)(*args, **kwargs)
    )


def stop_gradient(x: Any) -> Any:
    """A nest of arrays, as constants for every derivative."""
    return trees.map_leaves(lambda leaf: run(ops.stop_gradient, operand(leaf)), x)


def _as_rule(rule: Function) -> Function:
    """Its results are left to the DSL, since a number among them takes the dtype of its place."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        found = rule(*as_arrays(args), **as_arrays(kwargs))
        return trees.map_leaves(lambda x: x._traced() if type(x) is ndarray else x, found)

    return traced


class _Overridden:
    def __init__(self, make: Function, fun: Function, nondiff_argnums: Sequence[int]) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._function, self._traced_form = fun, make(_on_values(fun), nondiff_argnums)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return self._function(*args, **kwargs)
        return as_arrays(self._traced_form(*args, **kwargs))


class custom_jvp(_Overridden):  # noqa: N801
    """`fun` with its own forward-mode rule, as `dsl.custom_jvp`."""

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(dsl.custom_jvp, fun, nondiff_argnums)

    def defjvp(self, rule: Function) -> Function:
        self._traced_form.defjvp(_as_rule(rule))
        return rule

    def defjvps(self, *rules: Function | None) -> None:
        self._traced_form.defjvps(*(rule and _as_rule(rule) for rule in rules))


class custom_vjp(_Overridden):  # noqa: N801
    """`fun` with its own reverse-mode rule, as `dsl.custom_vjp`."""

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(dsl.custom_vjp, fun, nondiff_argnums)

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        self._traced_form.defvjp(_as_rule(fwd), _as_rule(bwd))
