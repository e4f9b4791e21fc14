"""The nesting of arguments and results: as JSON values, and as names for the leaves."""

import collections
from collections.abc import Iterable
from typing import Any

import optree

from opweave.errors import ArgumentError

MOST_DEPTH = 100

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "ordered_dict": collections.OrderedDict}
_NAMES: dict[type, str] = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}


def describe(tree: optree.PyTreeSpec) -> Any:
    """A leaf is 0, None is null, and a container is `[kind, contents]`."""
    for node in _nodes(tree):
        if node.type not in (None, type(None), *_NAMES) and not optree.is_namedtuple(node.type):
            raise ArgumentError(
                f"a {node.type.__name__} cannot be saved as an argument or a result",
                "Use tuples, named tuples, lists and dicts.",
            )
    return _described(tree.unflatten([0] * tree.num_leaves))


def _nodes(tree: optree.PyTreeSpec, depth: int = 0) -> list[optree.PyTreeSpec]:
    if depth > MOST_DEPTH:
        raise ArgumentError(f"saved arguments and results may nest {MOST_DEPTH} deep at most")
    return [tree, *(node for child in tree.children() for node in _nodes(child, depth + 1))]


def _described(nest: Any) -> Any:
    if optree.is_namedtuple(nest):
        return ["named_tuple", [type(nest).__name__, nest._fields, [*map(_described, nest)]]]
    if isinstance(nest, dict):
        return [_NAMES[type(nest)], [[_key(k), _described(v)] for k, v in nest.items()]]
    return [_NAMES[type(nest)], [*map(_described, nest)]] if type(nest) in _NAMES else nest


def _key(key: Any) -> Any:
    if type(key) is tuple:
        return [*map(_key, key)]
    if type(key) not in (str, int, float, bool, type(None)):
        raise ArgumentError(
            f"the key {key!r} cannot be saved", "Use strings, numbers or tuples of those."
        )
    return key


def rebuild(description: Any) -> optree.PyTreeSpec:
    """What `describe` was given, except that each named tuple gets a new class."""
    return optree.tree_structure(_rebuilt(description, 0))


def _rebuilt(description: Any, depth: int) -> Any:
    if description in (0, None):
        return description
    if depth > MOST_DEPTH:
        raise ValueError(f"arguments or results nest more than {MOST_DEPTH} deep")
    kind, contents = description
    if kind == "named_tuple":
        name, fields, items = contents
        made = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
        return made(*(_rebuilt(item, depth + 1) for item in items))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((_hashable(k), _rebuilt(v, depth + 1)) for k, v in contents)
    return _SEQUENCES[kind](_rebuilt(item, depth + 1) for item in contents)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def alike(a: optree.PyTreeSpec, b: optree.PyTreeSpec) -> bool:
    """Whether they are equal but for the classes of named tuples, which a file cannot hold."""
    if a == b or a.num_children != b.num_children:
        return bool(a == b)
    if optree.is_namedtuple(a.type) and optree.is_namedtuple(b.type):
        same = optree.namedtuple_fields(a.type) == optree.namedtuple_fields(b.type)
    else:
        same = a.one_level() == b.one_level()
    return same and all(map(alike, a.children(), b.children()))


def label(name: str, path: Iterable[Any]) -> str:
    """A leaf of the nest `name`, as Python would index it: `params['w'][0]`."""
    return name + "".join(f"[{key!r}]" for key in path)


def output_names(results: optree.PyTreeSpec) -> list[str]:
    """A name for each result: `output0`, `output1.loss`, or `logits` for a key of a dict."""
    paths = [path or (0,) for path in results.paths()]
    return ["output" * (not isinstance(p[0], str)) + ".".join(map(str, p)) for p in paths]


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with its position added to any that is taken."""
    found: dict[str, None] = {}
    for number, name in enumerate(names):
        while name in found:
            name += f"_{number}"
        found[name] = None
    return list(found)
