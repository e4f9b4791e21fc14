"""MAX's names for the kinds of dims."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from opweave.dims import Dim, Size, as_size, symbol_name
from opweave.errors import ArgumentError

DimLike: TypeAlias = int | str | Dim | np.integer
ShapeLike: TypeAlias = Iterable[DimLike]


class _Kind(type):
    """A dim is an int or a `Dim`, so `isinstance` has to look at how it is written."""

    def __instancecheck__(cls, x: Any) -> bool:
        if isinstance(x, Dim):
            return cls is (SymbolicDim if symbol_name(x) else AlgebraicDim)
        return cls is StaticDim and type(x) is int

    def __call__(cls, value: DimLike) -> Size:
        if not isinstance(size := as_size(value), cls):
            raise ArgumentError(f"{value!r} does not make a {cls.__name__}")
        return size


class StaticDim(metaclass=_Kind):
    """A size that is known, and so is a plain int."""


class SymbolicDim(metaclass=_Kind):
    """A `Dim` that is one name."""


class AlgebraicDim(metaclass=_Kind):
    """A `Dim` that is an expression."""
