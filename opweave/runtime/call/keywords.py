"""The names by which an executable takes its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import Signature
from typing import Any, Self

import optree

from opweave.errors import ArgumentError
from opweave.runtime.call import nests


@dataclass(frozen=True)
class Keywords:
    names: tuple[str | None, ...]  # For each argument. One of `*args`, or before `/`, has none.
    positional: int  # How many of the first ones may come by position.

    @classmethod
    def of_call(cls, signature: Signature, places: Sequence[int | str]) -> Self:
        """For the arguments that a call had at these positions and keywords."""
        listed = signature.parameters.values()
        at = {i: p.name for i, p in enumerate(listed) if p.kind is p.POSITIONAL_OR_KEYWORD}
        names = tuple(at.get(place) if isinstance(place, int) else place for place in places)
        named = [place for place in places if isinstance(place, str)]
        # They are kept sorted. A caller who expects the function's order would mix them up.
        in_order = len(named) < 2 or named == [p.name for p in listed if p.name in named]
        return cls(names, len(names) if in_order else len(names) - len(named))

    @classmethod
    def of_labels(cls, arguments: optree.PyTreeSpec, labels: Sequence[str]) -> Self:
        """For a file that names only its tensors, as in `params['w']`."""
        places = {
            label.removesuffix(nests.label("", rest)): first
            for label, (first, *rest) in zip(labels, arguments.paths(), strict=True)
        }
        at = {place: name for name, place in places.items() if name.isidentifier()}
        return cls(tuple(map(at.get, range(arguments.num_children))), arguments.num_children)

    def __str__(self) -> str:
        words = [name or f"<{position}>" for position, name in enumerate(self.names)]
        if self.positional < len(words):
            words.insert(self.positional, "*")
        return f"({', '.join(words)})"

    def bind(
        self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """The arguments of a call, in order."""
        rest, call = self.names[len(args) :], f"{function}{self}"
        hint = "An executable takes the arguments that it was compiled for, except static ones."
        if len(args) > len(self.names) or (rest and not kwargs):
            raise ArgumentError(
                f"{function} takes {len(self.names)} arguments, but got {len(args)}",
                f"Call it as {call}. {hint}",
            )
        if len(args) > self.positional:
            names = ", ".join(map(str, self.names[self.positional :]))
            raise ArgumentError(f"{call} takes {names} by keyword only")
        for name in kwargs:
            if name not in self.names:
                raise ArgumentError(f"{call} has no argument {name!r}", hint)
            if name not in rest:
                raise ArgumentError(f"{call} got {name!r} both by position and by keyword", hint)
        for position, wanted in enumerate(rest, len(args)):
            if wanted not in kwargs:
                which = repr(wanted) if wanted else f"<{position}>, which has no keyword"
                raise ArgumentError(f"{call} is missing the argument {which}")
        return *args, *(kwargs[name] for name in rest if name is not None)
