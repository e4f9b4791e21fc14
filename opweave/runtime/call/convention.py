"""How Python's arguments and results map to the flat ones of a plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from opweave.dtypes import DType
from opweave.runtime.call.keywords import Keywords

# The dtype in which each kind of Python scalar is passed.
WIDE = {bool: DType.bool, int: DType.int64, float: DType.float64}


def is_python_scalar(x: Any) -> bool:
    return isinstance(x, bool | int | float) and not isinstance(x, np.generic)


@dataclass(frozen=True)
class Convention:
    name: str
    arguments: optree.PyTreeSpec
    results: optree.PyTreeSpec
    labels: tuple[str, ...]  # Each input, as the user would name it.
    scalars: tuple[type | None, ...]  # The type of each input that is a Python scalar.
    keywords: Keywords

    def check(self, inputs: Sequence[Any], results: int) -> None:
        """Raises unless it suits a function with inputs of these types, and that many results."""
        counts = {len(inputs), self.arguments.num_leaves, len(self.labels), len(self.scalars)}
        if (
            self.arguments.type is not tuple
            or len(counts) > 1
            or len(self.keywords.names) != self.arguments.num_children
            or self.results.num_leaves != results
            or any(
                kind and (x.shape or x.dtype is not WIDE[kind])
                for kind, x in zip(self.scalars, inputs, strict=True)
            )
        ):
            raise ValueError(f"the signature of {self.name} does not match its program")
