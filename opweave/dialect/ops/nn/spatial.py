"""Parameters with an entry for each spatial axis, as convolutions, pools and resizing take."""

import numbers
from collections.abc import Sequence
from typing import Annotated, Any

from opweave.dialect.core.types import Shape
from opweave.dims import Dim
from opweave.errors import ArgumentError, ShapeError


def _integers(value: Any, rank: int) -> int | tuple[int, ...]:
    if isinstance(value, numbers.Integral):
        return int(value)
    listed = hasattr(value, "__len__") and getattr(value, "ndim", 1) == 1
    if listed and all(isinstance(item, numbers.Integral) for item in value):
        return tuple(map(int, value))
    raise ArgumentError(f"expected an integer or one for each spatial axis, not {value!r}")


PerAxis = Annotated[int | Sequence[int], _integers]  # One integer stands for every spatial axis.


def per_axis(value: PerAxis, count: int, name: str, least: int = 1) -> tuple[int, ...]:
    """`count` integers, none of them below `least`."""
    listed = (value,) * count if isinstance(value, int) else tuple(value)
    if len(listed) != count:
        raise ShapeError(f"{name} needs {count} entries, not {len(listed)}")
    if min(listed) < least:
        raise ArgumentError(f"{name} must be at least {least}, not {value}")
    return listed


def spatial_sizes(sizes: Any, rank: int) -> Shape:
    """A size for each spatial axis. One alone stands for all."""
    if rank < 3:
        raise ShapeError(f"the input must be [batch, *spatial, channels], but has rank {rank}")
    found = Shape([sizes] * (rank - 2) if isinstance(sizes, int | str | Dim) else sizes)
    if len(found) != rank - 2:
        raise ShapeError(f"the input has {rank - 2} spatial axes, but {found} has {len(found)}")
    return found


SpatialSizes = Annotated[Shape, spatial_sizes]
