"""`grad`, `vjp`, `jvp` and the Jacobians, with JAX's signatures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from opweave.dialect import graph, ops, promotion
from opweave.dialect.definition import named
from opweave.dialect.graph import scope
from opweave.dialect.value import Value
from opweave.dsl import graphs
from opweave.dsl.mapping import vmap
from opweave.dsl.staging import Staged, anywhere, differentiating, flatten, name_of
from opweave.errors import ArgumentError, DerivativeError, DTypeError, ShapeError
from opweave.passes.autodiff.forward import push
from opweave.passes.autodiff.reverse import linearize
from opweave.runtime.array import Buffer, to_numpy
from opweave.runtime.executable import is_python_scalar

Function = Callable[..., Any]


def _stage(
    fun: Function, primals: Sequence[Any], has_aux: bool, labels: Sequence[int] = ()
) -> tuple[list[Value], optree.PyTreeSpec, Staged]:
    """Traces `fun` so that its results are always a pair, of which the second is auxiliary."""
    args, tree = flatten(tuple(primals))
    for x, (position, *path) in zip(args, tree.paths(), strict=True):
        if not x.dtype.is_float():
            label = f"{labels[position] if labels else position}" + "".join(
                f"[{key!r}]" for key in path
            )
            raise DerivativeError(
                f"argument {label} of {name_of(fun)} is {x.type}, but only floats can be differentiated",
                "Convert it to a float, or leave it out with argnums.",
            )

    def paired(*leaves: Value) -> Any:
        result = fun(*tree.unflatten(leaves))
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError(f"with has_aux, {name_of(fun)} must return a pair, (output, aux)")
        return tuple(result) if has_aux else (result, None)

    with differentiating():
        return args, tree, Staged.of(paired, [x.type for x in args])


def _seeds(
    given: Any, tree: optree.PyTreeSpec, like: Sequence[Value], what: str
) -> list[Value | None]:
    """The tangents or cotangents for `like`, checked. Those of integers are ignored."""
    if isinstance(given, list | tuple) and tree.type in (list, tuple):
        given = tree.type(given)
    try:
        leaves = tree.flatten_up_to(given)
    except ValueError:
        raise ArgumentError(
            f"the {what}s must be nested as {tree}, not {optree.tree_structure(given)}"
        ) from None
    seeds: list[Value | None] = []
    for leaf, x in zip(leaves, like, strict=False):
        seed = (
            promotion.as_value(leaf, x.dtype) if x.dtype.is_float() and leaf is not None else None
        )
        if seed is not None and seed.type != x.tensor_type:
            error = DTypeError if seed.shape == x.shape else ShapeError
            raise error(f"the {what} of {x.type} must have that type, but is {seed.type}")
        seeds.append(seed)
    return seeds


def _vjp(
    fun: Function, primals: Sequence[Any], has_aux: bool, labels: Sequence[int] = ()
) -> tuple[Any, Function, Any]:
    args, tree, staged = _stage(fun, primals, has_aux, labels)
    outputs, pull = linearize(staged.pure.block, staged.pure.operands(args), range(len(args)))
    output, aux = staged.tree.unflatten(staged.pure.finish(args, outputs))

    def pullback(cotangent: Any) -> Any:
        with named("vjp"):
            graph.check_visible(outputs)
            seeds = _seeds(cotangent, staged.tree.child(0), outputs, "cotangent")
        return tree.unflatten(pull([*seeds, *[None] * (len(outputs) - len(seeds))]))

    return output, pullback, aux


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and the function from its cotangent to a tuple of the primals' cotangents.

    With `has_aux`, `fun` returns `(output, aux)`, and `aux` comes back as a third result. Outside a
    graph the pullback is a graph of its own, which computes `fun` again.
    """
    if scope.blocks:
        return _vjp(fun, primals, has_aux)[: 2 + has_aux]

    def snapshot(x: Any) -> Any:
        return x if is_python_scalar(x) else np.array(to_numpy(x))

    def restored(kept: Any, original: Any) -> Any:
        return Buffer(kept) if isinstance(original, Buffer) else kept

    kept = optree.tree_map(snapshot, primals)
    output, aux = graphs.graph(lambda args: _vjp(fun, args, has_aux)[::2])(primals)
    backward = graphs.graph(lambda args, cotangent: _vjp(fun, args, has_aux)[1](cotangent))

    def pullback(cotangent: Any) -> Any:
        return backward(optree.tree_map(restored, kept, primals), cotangent)

    return (output, pullback, aux)[: 2 + has_aux]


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
    args, tree, staged = _stage(fun, primals, has_aux)
    with named("jvp"):
        seeds = _seeds(tangents, tree, args, "tangent")
    pure, count = staged.pure, staged.tree.child(0).num_leaves
    wanted = [i < count for i in range(len(pure.block.outputs))]
    outputs, found = push(
        pure.block, pure.operands(args), [*seeds, *[None] * len(pure.captured)], wanted
    )
    output, aux = staged.tree.unflatten(pure.finish(args, outputs))
    return (output, staged.tree.child(0).unflatten(found[:count]), aux)[: 2 + has_aux]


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
    """A function that gives `fun`'s rank-0 float result, and its gradient in the arguments `argnums`.

    With `has_aux`, `fun` returns `(loss, aux)`, and the result is `((loss, aux), gradient)`.
    """

    def both(*args: Any, **kwargs: Any) -> Any:
        chosen, primals, positions = _partial(fun, argnums, args, kwargs)
        loss, pullback, aux = _vjp(chosen, primals, has_aux, positions)
        if not isinstance(loss, Value) or loss.rank or not loss.dtype.is_float():
            found = optree.tree_map(lambda x: x.type, loss)
            several = "If the second result is auxiliary, pass has_aux=True."
            reduce = "Reductions keep their axes, so write ops.reshape(ops.sum(x, axis=None), [])."
            hint = several if not isinstance(loss, Value) else reduce * bool(loss.rank)
            raise DerivativeError(
                f"a gradient needs a scalar float loss, but {name_of(fun)} returns {found}", hint
            )
        return (loss, aux) if has_aux else loss, _per_argnums(argnums, pullback(1.0))

    return anywhere(both, fun)


def grad(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `fun`, and with `has_aux` the pair `(gradient, aux)`."""
    both = value_and_grad(fun, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return anywhere(gradient, fun)


def _over_basis(linear: Function, leaves: Sequence[Value], chosen: int) -> Any:
    """`linear` of each unit vector of one leaf. Each result has that leaf's shape in front."""
    x, count = leaves[chosen], leaves[chosen].type.size
    basis = ops.cast(ops.iota([count, count], 0) == ops.iota([count, count], 1), x.dtype)
    rows = vmap(lambda unit: linear([unit if i == chosen else None for i in range(len(leaves))]))
    stacked = rows(ops.reshape(basis, [count, *x.shape]))
    return optree.tree_map(lambda y: ops.reshape(y, [*x.shape, *y.shape[1:]]), stacked)


def jacrev(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the Jacobian a row at a time, shaped as the output and then the input."""

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals, positions = _partial(fun, argnums, args, kwargs)
        output, pullback, aux = _vjp(chosen, primals, has_aux, positions)
        leaves, tree = flatten(output)
        if integer := [x.type for x in leaves if not x.dtype.is_float()]:
            raise DerivativeError(
                f"a Jacobian needs float results, but {name_of(fun)} returns {integer[0]}"
            )
        blocks = (
            _over_basis(lambda units: pullback(tree.unflatten(units)), leaves, i)
            for i in range(len(leaves))
        )
        found = tree.unflatten([_per_argnums(argnums, block) for block in blocks])
        return (found, aux) if has_aux else found

    return anywhere(jacobian, fun)


def jacfwd(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the Jacobian a column at a time, shaped as `jacrev` gives it."""

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals, _ = _partial(fun, argnums, args, kwargs)
        leaves, tree = flatten(tuple(primals))

        def column(units: Sequence[Value | None]) -> Any:
            return jvp(chosen, tree.unflatten(leaves), tree.unflatten(units), has_aux)[1]

        def joined(*blocks: Value) -> Any:
            moved = [
                ops.permute(block, [*range(x.rank, block.rank), *range(x.rank)])
                for block, x in zip(blocks, leaves, strict=True)
            ]
            return _per_argnums(argnums, tree.unflatten(moved))

        found = optree.tree_map(
            joined, *(_over_basis(column, leaves, i) for i in range(len(leaves)))
        )
        return (found, chosen(*primals)[1]) if has_aux else found

    return anywhere(jacobian, fun)


def hessian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the second derivatives, by forward mode over reverse."""
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)
