"""Takes nests of tuples, lists, dicts, named tuples and dataclasses apart, by way of optree.

A dataclass needs no registration. A field with `metadata={"static": True}` is part of the
structure, as in JAX, and every other field holds leaves.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import optree

from opweave.errors import ArgumentError

Kind = TypeVar("Kind", bound=type[Any])

_NAMESPACE = "opweave"  # So that the user's own calls of optree are as they were.


def nuances(value: Any) -> object:
    """What `==` overlooks but a trace can tell: 1 from 1.0 and 0.0 from -0.0, at any depth."""
    if isinstance(value, float | np.floating):
        return type(value), math.copysign(1, value)
    if isinstance(value, complex | np.complexfloating):
        return type(value), nuances(value.real), nuances(value.imag)
    if isinstance(value, tuple):
        return type(value), *map(nuances, value)
    if isinstance(value, frozenset):
        return frozenset((x, nuances(x)) for x in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        compared = (field.name for field in dataclasses.fields(value) if field.compare)
        return type(value), *(nuances(getattr(value, name)) for name in compared)
    return type(value)


@dataclasses.dataclass(frozen=True)
class _Fields:
    """What a dataclass adds to a structure."""

    dynamic: tuple[str, ...]
    static: tuple[tuple[str, Any], ...]
    nuances: object

    def __repr__(self) -> str:
        return ", ".join([*self.dynamic, *(f"{name}={value!r}" for name, value in self.static)])


@functools.lru_cache(maxsize=1024)
def _is_new_container(kind: type) -> bool:
    is_tensor = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    is_ours = kind.__module__.startswith("opweave.")
    return dataclasses.is_dataclass(kind) and not (is_tensor or is_ours)


def _register(kind: Any) -> None:
    fields = dataclasses.fields(kind)
    names = [field.name for field in fields]
    static = {field.name for field in fields if field.metadata.get("static")}

    def take_apart(x: Any) -> tuple[Any, ...]:
        present = [name for name in names if hasattr(x, name)]  # `init=False` may leave one out.
        dynamic = tuple(name for name in present if name not in static)
        fixed = tuple((name, getattr(x, name)) for name in present if name in static)
        try:
            hash(fixed)  # A list could change after the code for it was compiled.
        except TypeError as error:
            raise ArgumentError(
                f"the static fields of {kind.__name__} must be hashable ({error})"
            ) from None
        return [getattr(x, n) for n in dynamic], _Fields(dynamic, fixed, nuances(fixed)), dynamic

    def put_together(held: _Fields, children: Iterable[Any]) -> Any:
        made = object.__new__(kind)  # Its own checks would meet traced values, axes or types.
        for name, value in (*held.static, *zip(held.dynamic, children, strict=True)):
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


def _dataclasses_in(spec: optree.PyTreeSpec) -> list[optree.PyTreeSpec]:
    own = [spec.one_level()] if dataclasses.is_dataclass(spec.type) else []
    return own + [node for child in spec.children() for node in _dataclasses_in(child)]


def interchangeable(a: optree.PyTreeSpec, b: optree.PyTreeSpec) -> bool:
    """A list may stand for a tuple, but a dataclass keeps its class and its static fields."""
    return bool(a.paths() == b.paths() and _dataclasses_in(a) == _dataclasses_in(b))


def with_paths(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    found, spec = flatten(tree)
    return list(zip(spec.paths(), found, strict=True))


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree` with `function` of each leaf, and of what `others` have in its place."""
    found, spec = flatten(tree)
    return spec.unflatten([*map(function, found, *map(spec.flatten_up_to, others))])
