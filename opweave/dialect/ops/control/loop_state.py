"""The state of a loop whose first values may be Python numbers.

Such a number takes the dtype that the body gives it. A float that meets no tensor there stays a
Python float, so the loop carries its f64 twin too.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.definition import named
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.types import Type
from opweave.dtypes import DType
from opweave.errors import ShapeError

Body = Callable[..., tuple[Sequence[Any], Sequence[Value]]]  # Gives the next state, and the rest.


class LoopState:
    """Traces `body(*others, *state)` until the dtypes of the state are settled.

    `body` then takes the others, the state and its twins, and gives the state, its twins and the
    rest.
    """

    def __init__(
        self, name: str, given: Sequence[Any], body: Body, others: Sequence[Type] = ()
    ) -> None:
        self._name = name
        with named(name):
            self._first = [promotion.as_value(x) for x in given]
        self._numbers = {
            i: x for i, x in enumerate(given) if promotion.is_weak(x) or self._first[i].twin
        }
        self._is_settled = False
        while not self._is_settled:
            self.body = self._trace(body, others)
        self._twinned = [i for i, x in enumerate(self._first) if x.twin]
        self.initial = [*self._first, *(python_floats.wide(self._first[i]) for i in self._twinned)]

    def joined(self, values: Sequence[Value]) -> list[Value]:
        """The state as the user's functions see it, from values in the places of `initial`."""
        count = len(self._first)
        pair = list(values[:count]), dict(zip(self._twinned, values[count:], strict=False))
        return list(python_floats.joined(pair))

    def _trace(self, body: Body, others: Sequence[Type]) -> Block:
        def traced(*args: Value) -> list[Value]:
            state = args[len(others) :]
            for x, first in zip(state, self._first, strict=True):
                if first.twin:
                    python_floats.paired(x, Value(x.type.cast(DType.float64), x.block))
            with graph.changed(static_windows=True):
                returned, rest = body(*args)
            if len(returned) != len(state):
                raise ShapeError(
                    f"{self._name}: the body gives {len(returned)} values, not {len(state)}"
                )
            after = [*map(promotion.in_place_of, returned, state)]
            # Emitted first, since that may be what asks for the twins of the state.
            wide = {i: python_floats.wide(x) for i, x in enumerate(after) if state[i].twin}
            with graph.changed(blocks=graph.scope.blocks[:-1]):
                self._settle(state, after)
            carried = [i for i, x in enumerate(self._first) if x.twin and self._is_settled]
            graph.current_block().args += [python_floats.wide(state[i]) for i in carried]
            return [*after, *(wide[i] for i in carried), *rest]

        return graph.build([*others, *(x.type for x in self._first)], traced)

    def _settle(self, before: Sequence[Value], after: Sequence[Value]) -> None:
        """Makes a tensor of each number that has met one. The trace stands if it could not tell."""
        self._is_settled = True
        for i, number in list(self._numbers.items()):
            old, new = before[i], after[i]
            if new.dtype is old.dtype and (new.twin or not old.twin):
                continue
            if new.twin and promotion.is_weak(number):  # An integer has become a float.
                self._first[i] = promotion.as_number(number, new.dtype)
            else:
                self._first[i] = python_floats.as_tensor(promotion.as_value(number, new.dtype))
                del self._numbers[i]
            twin_was_used = old.twin is not None and old.twin.made is not None
            self._is_settled &= new.dtype is old.dtype and not twin_was_used
