"""`grad`, `vjp`, `jvp` and the Jacobians, with JAX's signatures."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from opweave import dims, trees
from opweave.dialect import ops
from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.definition import named
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Value
from opweave.dims import Size
from opweave.dsl import graphs
from opweave.dsl.transforms.staging import Staged, anywhere, differentiating, flatten, name_of
from opweave.dsl.transforms.vectorizing import vmap
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DerivativeError, DTypeError, ShapeError
from opweave.passes.autodiff.forward import push
from opweave.passes.autodiff.reverse import linearize
from opweave.runtime.call import nests
from opweave.runtime.call.convention import is_python_scalar
from opweave.runtime.memory.array import Buffer, is_mutable, to_numpy

Function = Callable[..., Any]


@dataclass
class _Traced:
    """A function that gives a pair, of which the second is auxiliary. Python floats go in and come
    out as their f64 twins, so that neither they nor their derivatives are rounded.
    """

    args: list[Value]  # As they were given.
    tree: optree.PyTreeSpec
    outputs: list[Value]  # As the function gave them.
    staged: Staged

    def __post_init__(self) -> None:
        self.operands = self.staged.pure.operands([*map(python_floats.wide, self.args)])

    def finish(self, outputs: Sequence[Value]) -> Any:
        results = self.staged.pure.finish(self.args, outputs)
        return self.staged.tree.unflatten([*map(python_floats.like, self.outputs, results)])


def _stage(
    fun: Function, primals: Sequence[Any], has_aux: bool, labels: Sequence[int] = ()
) -> _Traced:
    args, tree = flatten(tuple(primals))
    for x, (position, *path) in zip(args, tree.paths(), strict=True):
        if not x.dtype.is_inexact():
            label = nests.label(str(labels[position] if labels else position), path)
            raise DerivativeError(
                f"argument {label} of {name_of(fun)} is {x.type}, which has no derivative",
                "Convert it to a float, or leave it out with argnums.",
            )

    outputs: list[Value] = []

    def paired(*leaves: Value) -> Any:
        result = fun(*tree.unflatten([*map(python_floats.like, args, leaves)]))
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError(f"with has_aux, {name_of(fun)} must return a pair, (output, aux)")
        found, structure = flatten(tuple(result) if has_aux else (result, None))
        outputs.extend(found)
        return structure.unflatten([*map(python_floats.wide, found)])

    with differentiating():
        return _Traced(
            args, tree, outputs, Staged.of(paired, [python_floats.wide(x).type for x in args])
        )


def _leaves_for(tree: optree.PyTreeSpec, given: Any, what: str) -> list[Any]:
    """What `given` has in place of each leaf of `tree`. None stands for zeros."""
    if isinstance(given, list | tuple) and tree.type in (list, tuple):
        given = tree.type(given)
    with contextlib.suppress(ValueError):
        leaves: list[Any] = tree.flatten_up_to(given)
        if not any(isinstance(leaf, tuple | list | dict) for leaf in leaves):
            return leaves
    found = trees.structure(given)
    raise ArgumentError(f"the {what}s must be nested as {tree}, not {found}")


def _seeds(
    given: Any, tree: optree.PyTreeSpec, like: Sequence[Value], what: str
) -> list[Value | None]:
    """The tangents or cotangents for `like`, checked. Those of integers are ignored."""
    leaves = _leaves_for(tree, given, what)
    seeds: list[Value | None] = []
    for leaf, x in zip(leaves, like, strict=False):
        seed = promotion.beside_wide(leaf, x) if x.dtype.is_inexact() and leaf is not None else None
        wanted = x.tensor_type.cast(DType.float64) if x.twin else x.tensor_type
        if seed is not None and seed.type != wanted:
            error = DTypeError if seed.shape == x.shape else ShapeError
            raise error(f"the {what} of {x.type} must have that type, but is {seed.type}")
        seeds.append(seed)
    return seeds


def _vjp(
    fun: Function,
    primals: Sequence[Any],
    has_aux: bool,
    labels: Sequence[int] = (),
    is_repeat: bool = False,
) -> tuple[Any, Function, Any]:
    traced = _stage(fun, primals, has_aux, labels)
    args, staged = traced.args, traced.staged
    outputs, pull = linearize(staged.pure.block, traced.operands, range(len(args)), is_repeat)
    output, aux = traced.finish(outputs)

    def pullback(cotangent: Any) -> Any:
        with named("vjp"):
            graph.check_visible(outputs)
            seeds = _seeds(cotangent, staged.tree.child(0), traced.outputs, "cotangent")
        found = pull([*seeds, *[None] * (len(outputs) - len(seeds))])
        return traced.tree.unflatten([*map(python_floats.like, args, found)])

    return output, pullback, aux


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and the function from its cotangent to a tuple of the primals' cotangents.

    With `has_aux`, `fun` returns `(output, aux)`, and `aux` comes back as a third result. Outside a
    graph the pullback is a graph of its own, which computes `fun` again.
    """
    if scope.blocks:
        return _vjp(fun, primals, has_aux)[: 2 + has_aux]

    def backward(args: Any, cotangents: Sequence[Value]) -> Any:
        result, pull, _ = _vjp(fun, args, has_aux, is_repeat=True)
        seeds = iter(cotangents)
        return pull(
            trees.map_leaves(lambda y: next(seeds) if y.dtype.is_inexact() else None, result)
        )

    def pullback(cotangent: Any) -> Any:
        given = _leaves_for(tree, cotangent, "cotangent")
        return compiled(
            trees.map_leaves(_copy, kept), [_or_zeros(given[i], leaves[i]) for i in floats]
        )

    kept = trees.map_leaves(_copy, primals)
    output, aux = graphs.graph(lambda args: _vjp(fun, args, has_aux)[::2])(primals)
    leaves, tree = trees.flatten(output)
    floats = [i for i, y in enumerate(leaves) if DType.from_numpy(y.dtype).is_inexact()]
    # Compiled now, while whatever `fun` closes over still has the values that it had above.
    compiled = graphs.graph(backward).compile(kept, [leaves[i] for i in floats])
    return (output, pullback, aux)[: 2 + has_aux]


def _copy(x: Any) -> Any:
    if is_python_scalar(x):
        return x
    return Buffer(x) if is_mutable(x) else np.array(to_numpy(x))


def _or_zeros(cotangent: Any, output: Any) -> Any:
    return np.zeros_like(output) if cotangent is None else cotangent


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """`fun(*primals)`, and its derivative in the direction of `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentError(
            "jvp: primals and tangents must be tuples or lists, with one entry per argument"
        )
    if not scope.blocks:
        return graphs.graph(lambda p, t: jvp(fun, p, t, has_aux))(primals, tangents)
    traced = _stage(fun, primals, has_aux)
    with named("jvp"):
        seeds = _seeds(tangents, traced.tree, traced.args, "tangent")
    pure, results = traced.staged.pure, traced.staged.tree.child(0)
    wanted = [i < results.num_leaves for i in range(len(pure.block.outputs))]
    outputs, found = push(
        pure.block, traced.operands, [*seeds, *[None] * len(pure.captured)], wanted
    )
    output, aux = traced.finish(outputs)
    tangent = results.unflatten(
        [*map(python_floats.like, traced.outputs[: results.num_leaves], found)]
    )
    return (output, tangent, aux)[: 2 + has_aux]


def _partial(
    fun: Function, argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, list[Any], list[int]]:
    """`fun` as a function of the chosen arguments, those arguments, and their positions."""
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if any(not isinstance(n, int) or not -len(args) <= n < len(args) for n in numbers):
        raise ArgumentError(
            f"argnums is {argnums}, but {name_of(fun)} got {len(args)} positional arguments"
        )
    positions = [n % len(args) for n in numbers]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"argnums repeats an argument: {argnums}")

    def chosen(*values: Any) -> Any:
        replaced = dict(zip(positions, values, strict=True))
        return fun(*(replaced.get(i, x) for i, x in enumerate(args)), **kwargs)

    chosen.__name__ = name_of(fun)
    return chosen, [args[i] for i in positions], positions


def _per_argnums(argnums: int | Sequence[int], values: Sequence[Any]) -> Any:
    return tuple(values) if isinstance(argnums, Sequence) else values[0]


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives `fun`'s rank-0 float result, and its gradient in `argnums`.

    With `has_aux`, `fun` returns `(loss, aux)`, and the result is `((loss, aux), gradient)`.
    """

    def both(*args: Any, **kwargs: Any) -> Any:
        chosen, primals, positions = _partial(fun, argnums, args, kwargs)
        loss, pullback, aux = _vjp(chosen, primals, has_aux, positions)
        if not isinstance(loss, Value) or loss.rank or not loss.dtype.is_float():
            found = trees.map_leaves(lambda x: x.type, loss)
            several = "If the second result is auxiliary, pass has_aux=True."
            reduce = "Reductions keep their axes, so write ops.reshape(ops.sum(x, axis=None), [])."
            hint = several if not isinstance(loss, Value) else reduce * bool(loss.rank)
            raise DerivativeError(
                f"a gradient needs a scalar float loss, but {name_of(fun)} returns {found}", hint
            )
        return (loss, aux) if has_aux else loss, _per_argnums(argnums, pullback(1.0))

    return anywhere(both, fun)


def grad(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `fun`, or with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(fun, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return anywhere(gradient, fun)


def _over_basis(linear: Function, leaves: Sequence[Value]) -> tuple[list[Any], Any]:
    """Maps `linear`, which gives a result and something shared, over the unit vectors of `leaves`.

    Returns for each leaf the results with its shape in front, and the shared part.
    """
    sizes = [x.type.size for x in leaves]
    count, parts = dims.total(sizes), list(zip(leaves, ops.offsets_of(sizes), sizes, strict=False))
    basis = [
        ops.reshape(
            ops.cast(ops.iota([count, n], 0) == ops.iota([count, n], 1) + at, x.dtype),
            [count, *x.shape],
        )
        for x, at, n in parts
    ]
    stacked, shared = vmap(linear, out_axes=(0, None), axis_size=count)(basis)

    def block(x: Value, at: Size, n: Size) -> Any:
        return trees.map_leaves(
            lambda y: ops.reshape(ops.narrow(y, 0, at, n), [*x.shape, *y.shape[1:]]), stacked
        )

    return [block(*part) for part in parts], shared


def jacrev(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the Jacobian by rows, shaped as the output and then the input."""

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals, positions = _partial(fun, argnums, args, kwargs)
        output, pullback, aux = _vjp(chosen, primals, has_aux, positions)
        leaves, tree = flatten(output)
        if integer := [x.type for x in leaves if not x.dtype.is_float()]:
            raise DerivativeError(
                f"a Jacobian needs float results, but {name_of(fun)} returns {integer[0]}"
            )
        blocks, _ = _over_basis(lambda units: (pullback(tree.unflatten(units)), None), leaves)
        found = tree.unflatten([_per_argnums(argnums, block) for block in blocks])
        return (found, aux) if has_aux else found

    return anywhere(jacobian, fun)


def jacfwd(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the Jacobian a column at a time, shaped as `jacrev` gives it."""

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals, _ = _partial(fun, argnums, args, kwargs)
        leaves, tree = flatten(tuple(primals))
        if refused := [x.type for x in leaves if x.dtype.is_complex()]:
            raise DerivativeError(
                f"jacfwd needs real arguments, but {name_of(fun)} gets {refused[0]}",
                "Pass the real and the imaginary part on their own.",
            )

        def column(units: Sequence[Value]) -> Any:
            output, *rest = jvp(chosen, tree.unflatten(leaves), tree.unflatten(units), has_aux)
            return rest[0], (output, rest[1:])

        def joined(_: Value, *blocks: Value) -> Any:
            moved = [
                ops.permute(block, [*range(x.rank, block.rank), *range(x.rank)])
                for block, x in zip(blocks, leaves, strict=True)
            ]
            return _per_argnums(argnums, tree.unflatten(moved))

        blocks, (output, aux) = _over_basis(column, leaves)
        found = trees.map_leaves(joined, output, *blocks)
        return (found, *aux) if has_aux else found

    return anywhere(jacobian, fun)


def hessian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the second derivatives, by forward mode over reverse."""
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)
