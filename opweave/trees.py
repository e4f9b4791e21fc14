"""Takes nests of tuples, lists, dicts, named tuples and dataclasses apart, by way of optree.

A dataclass needs no registration. A field with `metadata={"static": True}` is part of the
structure, as in JAX, and every other field holds leaves.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import optree

Kind = TypeVar("Kind", bound=type[Any])

_NAMESPACE = "opweave"  # So that the user's own calls of optree are as they were.


@functools.lru_cache(maxsize=1024)
def _is_new_container(kind: type) -> bool:
    is_tensor = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    is_ours = kind.__module__.startswith("opweave.")
    return dataclasses.is_dataclass(kind) and not (is_tensor or is_ours)


def _register(kind: Any) -> None:
    fields = dataclasses.fields(kind)
    static = tuple(field.name for field in fields if field.metadata.get("static"))
    dynamic = tuple(field.name for field in fields if field.name not in static)

    def take_apart(x: Any) -> tuple[Any, ...]:
        return [getattr(x, n) for n in dynamic], tuple(getattr(x, n) for n in static), dynamic

    def put_together(fixed: tuple[Any, ...], children: Iterable[Any]) -> Any:
        made = object.__new__(kind)  # Its own checks would meet traced values, axes or types.
        for name, value in zip((*static, *dynamic), (*fixed, *children), strict=True):
            object.__setattr__(made, name, value)
        return made

    with contextlib.suppress(ValueError):  # Another thread was first.
        optree.register_pytree_node(kind, take_apart, put_together, namespace=_NAMESPACE)


def like_tuple(kind: Kind) -> Kind:
    """Has a subclass of `tuple` taken apart, and put together as a plain tuple."""
    optree.register_pytree_node(
        kind, lambda x: (x, None), lambda _, items: tuple(items), namespace=_NAMESPACE
    )
    return kind


def flatten(tree: Any, **options: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    found, structure = optree.tree_flatten(tree, namespace=_NAMESPACE, **options)
    new = [kind for kind in {*map(type, found)} if _is_new_container(kind)]
    if not (
        new := [x for x in new if not optree.register_pytree_node.get(x, namespace=_NAMESPACE)]
    ):
        return found, structure
    for kind in new:
        _register(kind)
    return flatten(tree, **options)


def leaves(tree: Any, **options: Any) -> list[Any]:
    return flatten(tree, **options)[0]


def structure(tree: Any) -> optree.PyTreeSpec:
    return flatten(tree)[1]


def with_paths(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    found, spec = flatten(tree)
    return list(zip(spec.paths(), found, strict=True))


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree` with `function` of each leaf, and of what `others` have in its place."""
    found, spec = flatten(tree)
    return spec.unflatten([*map(function, found, *map(spec.flatten_up_to, others))])
