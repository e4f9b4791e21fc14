"""How each ATen op is written in `ops`. Importing a family's file adds its lowerings."""

from opweave.frontends.pytorch.lowerings import (
    attention,
    complex_numbers,
    control,
    convolutions,
    creation,
    distances,
    indexing,
    norms,
    padding,
    pointwise,
    pools,
    products,
    randomness,
    reductions,
    views,
)
from opweave.frontends.pytorch.lowerings.registry import LOWERINGS, TAKES_COMPLEX, Call
from opweave.frontends.pytorch.lowerings.shaping import as_dtype, respelled

__all__ = ["LOWERINGS", "TAKES_COMPLEX", "Call", "as_dtype", "respelled"]

_REGISTERED = (
    attention, complex_numbers, control, convolutions, creation, distances, indexing, norms,
    padding, pointwise, pools, products, randomness, reductions, views,
)  # fmt: skip
