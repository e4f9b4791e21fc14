"""What the function transforms share: tracing a function apart, and working outside a graph too."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import optree

from opweave import trees
from opweave.dialect.core import promotion
from opweave.dialect.core.graph import changed, scope
from opweave.dialect.core.nodes import Value
from opweave.dsl import tracing
from opweave.dsl.transforms.retracing import Retraced
from opweave.errors import ArgumentError
from opweave.passes.autodiff.functions import prepare
from opweave.passes.simplify.buffers import Pure


def differentiating() -> Any:
    return changed(derivatives=scope.derivatives + 1)


def flatten(tree: Any) -> tuple[list[Value], optree.PyTreeSpec]:
    leaves, structure = trees.flatten(tree)
    return [promotion.as_value(leaf) for leaf in leaves], structure


def name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise ArgumentError(f"expected a function, got {function!r}")
    return getattr(function, "__name__", type(function).__name__)


@dataclass
class Staged:
    """A function that was traced apart from the graph, for a transform to emit."""

    pure: Pure
    tree: optree.PyTreeSpec

    @staticmethod
    def of(function: Callable[..., Any], types: Sequence[Any]) -> "Staged":
        with changed(static_windows=True):
            block, tree = tracing.trace_block(function, types)
        return Staged(prepare(block), tree)


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or _is_array(leaf)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")


def _is_settings(x: Any) -> bool:
    """Whether it is a hashable dataclass with no array, which stays a Python value as a whole."""
    return is_dataclass(x) and isinstance(x, Hashable) and not any(map(_is_array, trees.leaves(x)))


def anywhere(traced: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A transformed function. Inside a graph it is traced in place, and outside it is compiled.

    There, as in JAX, it sees what its closure holds at each call, and an argument that is no array
    and no float stays a Python value.
    """
    functools.update_wrapper(traced, original, updated=())
    traced.__name__ = name_of(original)
    compiled = Retraced(traced)

    def with_statics(tensors: dict[int, Any], tree: Any, statics: tuple[Any, ...]) -> Any:
        leaves = tensors | {position: leaf for position, _, leaf in statics}
        args, kwargs = tree.unflatten([leaves[i] for i in range(len(leaves))])
        return traced(*args, **kwargs)

    specialized = Retraced(with_statics, ("tree", "statics"))

    @functools.wraps(traced)
    def run(*args: Any, **kwargs: Any) -> Any:
        if scope.blocks:
            return traced(*args, **kwargs)
        leaves, tree = trees.flatten((args, kwargs), is_leaf=_is_settings)
        tensors = {i: leaf for i, leaf in enumerate(leaves) if _is_tensor(leaf)}
        statics = tuple((i, type(leaf), leaf) for i, leaf in enumerate(leaves) if i not in tensors)
        return specialized(tensors, tree, statics) if statics else compiled(*args, **kwargs)

    for method in ("mlir", "draw", "compile", "cache_info", "profile"):
        setattr(run, method, getattr(compiled, method))
    return run
